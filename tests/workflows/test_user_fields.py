"""A function that writes under a name that the user has already used keeps the user's values under another name."""

import numpy as np
import pandas as pd
import pytest
from synthetic import simulate_populations

import truecounts as tc


def run_ingest(adata):
    reference = simulate_populations(seed=0)
    tc.pp.denoise(reference, groupby="label")
    tc.tl.ingest(adata, reference, key="denoised")


def run_cut_clusters(adata):
    tc.tl.consensus_cluster(adata)
    tc.tl.cut_clusters(adata, n_clusters=2)


def run_gene_modules(adata):
    tc.tl.coexpression(adata)
    tc.tl.gene_modules(adata)


def run_markers(adata):
    adata.obs["code"] = adata.obs["label"].cat.codes
    tc.tl.markers(adata, "code")


@pytest.mark.parametrize(
    ("run", "slot", "name"),
    [
        (run_ingest, "obs", "label"),
        (tc.tl.consensus_cluster, "obs", "consensus_confidence"),
        (run_cut_clusters, "obs", "consensus_2"),
        (lambda adata: tc.tl.test_clusters(adata, "label"), "obs", "label_tested"),
        (run_markers, "obs", "markers_group"),
        (tc.tl.coexpression, "var", "coexpression_tested"),
        (run_gene_modules, "var", "gene_module"),
        (run_gene_modules, "obs", "gene_module_0"),
    ],
)
def test_column_is_backed_up_once_and_logged(run, slot, name, caplog):
    adata = simulate_populations()
    user_values = np.resize(["curated A", "curated B"], len(getattr(adata, slot)))
    getattr(adata, slot)[name] = user_values
    for _ in range(2):
        run(adata)
    table = getattr(adata, slot)
    assert list(table.filter(like="_original")) == [f"{name}_original"]
    assert list(table[f"{name}_original"]) == list(user_values)
    assert not table[name].isin(user_values).any()
    assert caplog.text.count(f"is kept as {slot}['{name}_original']") == 1


def test_backup_keeps_the_colors_and_overwrites_no_earlier_backup():
    adata = simulate_populations()
    adata.obs["consensus"] = pd.Categorical(np.resize(["A", "B"], adata.n_obs))
    adata.obs["consensus_original"] = "earlier"
    adata.uns["consensus_colors"] = ["red", "blue"]
    tc.tl.consensus_cluster(adata)
    assert set(adata.obs["consensus_original"]) == {"earlier"}
    assert set(adata.obs["consensus_original_2"]) == {"A", "B"}
    assert adata.uns["consensus_original_2_colors"] == ["red", "blue"]
    assert "consensus_colors" not in adata.uns


def test_layer_and_uns_entry_are_backed_up():
    adata = simulate_populations()
    adata.layers["denoised"] = adata.layers["rates"].copy()
    adata.uns["denoised"] = {"tool": "another"}
    tc.pp.denoise(adata, groupby="label")
    np.testing.assert_array_equal(adata.layers["denoised_original"], adata.layers["rates"])
    assert adata.uns["denoised_original"] == {"tool": "another"}


def test_column_with_identical_values_is_not_backed_up():
    adata = simulate_populations()
    adata.obs["consensus"] = tc.tl.consensus_cluster(adata, copy=True).obs["consensus"]
    tc.tl.consensus_cluster(adata)
    assert "consensus_original" not in adata.obs
