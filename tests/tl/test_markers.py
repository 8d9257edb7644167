import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata import AnnData

import truecounts as tc

N_GENES = 600
MARKER_INDICES = np.arange(350, 360)


def simulate_counts(fold_changes, depths):
    rng = np.random.default_rng(0)
    means = np.outer(depths * rng.lognormal(0, 0.3, len(depths)), np.geomspace(0.02, 5, N_GENES)) * fold_changes
    return AnnData(rng.poisson(means * rng.gamma(3, 1 / 3, means.shape)).astype(np.float32))


def simulate_two_groups(labels=("a", "b")):
    """Return 200 cells with the first label, in which `MARKER_INDICES` are four times higher, and 400 others."""
    in_first_group = np.arange(600) < 200
    is_marker = np.isin(np.arange(N_GENES), MARKER_INDICES)
    adata = simulate_counts(np.where(in_first_group[:, None] & is_marker, 4, 1), np.ones(600))
    adata.obs["label"] = pd.Categorical(np.where(in_first_group, *labels))
    return adata


def get_top_indices(table):
    return sorted(table["names"].head(len(MARKER_INDICES)).astype(int))


def plot_with_scanpy(adata):
    """Draw scanpy's dot plot of the markers, and return the labels of its rows."""
    axes = sc.pl.rank_genes_groups_dotplot(adata, key="markers", n_genes=2, dendrogram=False, show=False)
    labels = [label.get_text() for label in axes["mainplot_ax"].get_yticklabels()]
    plt.close("all")
    return labels


# Where one side is much shallower, the test is conservative, because its excess variance may be amplification noise.
@pytest.mark.parametrize(("depth_ratio", "min_rate"), [(1, 0.03), (8, 0.005)])
def test_pvalues_are_valid_for_groups_that_differ_only_in_depth_and_size(depth_ratio, min_rate):
    labels = np.repeat(["deep", "shallow", "small"], [400, 400, 8])
    adata = simulate_counts(1, 0.5 * np.where(labels == "deep", depth_ratio, 1))
    adata.obs["label"] = labels
    tc.tl.markers(adata, "label")
    table = tc.get.markers(adata)
    assert min_rate < (table["pvals"] < 0.05).mean() < 0.07
    assert not (table["pvals_adj"] < 0.05).any()


def test_true_markers_rank_first_with_their_fold_changes_and_detection_rates():
    adata = simulate_two_groups()
    adata.X[0, 5] = 500  # An outlier in one cell is not a marker.
    tc.tl.markers(adata, "label")
    significant = tc.get.markers(adata, "a").query("pvals_adj < 0.001 and scores > 0")
    assert sorted(significant["names"].astype(int)) == list(MARKER_INDICES)
    assert significant["logfoldchanges"].mean() == pytest.approx(2, abs=0.15)
    is_detected = adata[:, significant["names"]].X > 0
    np.testing.assert_allclose(significant["pct_nz_group"], is_detected[:200].mean(axis=0))
    np.testing.assert_allclose(significant["pct_nz_reference"], is_detected[200:].mean(axis=0))


def test_table_matches_that_of_scanpy():
    adata = simulate_two_groups()
    tc.tl.markers(adata, "label")
    expected = sc.get.rank_genes_groups_df(adata, None, key="markers").astype({"group": str})
    pd.testing.assert_frame_equal(tc.get.markers(adata)[expected.columns], expected, check_dtype=False)


def test_batch_key_removes_a_batch_effect_that_is_confounded_with_the_groups():
    labels = np.arange(800) < 400
    batches = labels ^ (np.arange(800) % 5 == 0)
    adata = simulate_counts(np.where(batches[:, None] & (np.arange(N_GENES) % 10 == 0), 3, 1), np.ones(800))
    adata.obs["label"] = labels
    adata.obs["batch"] = batches
    marker_counts = {}
    for batch_key in None, "batch", "label":
        tc.tl.markers(adata, "label", batch_key=batch_key)
        marker_counts[batch_key] = (tc.get.markers(adata, "True")["pvals_adj"] < 0.05).sum()
    assert marker_counts[None] > 30
    assert marker_counts["batch"] == marker_counts["label"] == 0


@pytest.mark.filterwarnings("ignore:.*[Zz]arr")
@pytest.mark.parametrize(("write_method", "read"), [("write_zarr", ad.read_zarr), ("write_h5ad", ad.read_h5ad)])
def test_names_with_slashes_are_saved_and_reloaded(tmp_path, write_method, read):
    adata = simulate_two_groups(("CD4+/CD25 T Reg", "../B"))
    adata.var_names = ["HLA-A/B", *adata.var_names[1:]]
    tc.tl.markers(adata, "label")
    getattr(adata, write_method)(tmp_path / "cells")
    reloaded = read(tmp_path / "cells")
    pd.testing.assert_frame_equal(tc.get.markers(reloaded), tc.get.markers(adata))
    assert get_top_indices(tc.get.markers(reloaded, "CD4+/CD25 T Reg")) == list(MARKER_INDICES)
    assert plot_with_scanpy(reloaded) == ["../B", "CD4+/CD25 T Reg"]


@pytest.mark.parametrize("dtype", [int, "category"])
def test_integer_labels_are_plotted_by_scanpy_and_remain_integers(dtype):
    adata = simulate_two_groups((0, 1))
    adata.obs["label"] = adata.obs["label"].astype(dtype)
    original_labels = adata.obs["label"].copy()
    tc.tl.markers(adata, "label")
    assert plot_with_scanpy(adata) == ["0", "1"]
    assert get_top_indices(tc.get.markers(adata, 0)) == list(MARKER_INDICES)
    pd.testing.assert_series_equal(adata.obs["label"], original_labels)


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_duplicate_gene_names_keep_one_row_for_each_gene():
    adata = simulate_two_groups()
    expected = tc.get.markers(tc.tl.markers(adata, "label", copy=True), "a")
    adata.var_names = np.where(np.isin(np.arange(N_GENES), [0, 350]), "duplicate", adata.var_names)
    tc.tl.markers(adata, "label")
    assert len(sc.get.rank_genes_groups_df(adata, "a", key="markers")) == N_GENES
    pd.testing.assert_frame_equal(tc.get.markers(adata, "a").drop(columns="names"), expected.drop(columns="names"))


@pytest.mark.parametrize("is_reloaded", [False, True])
@pytest.mark.filterwarnings("ignore:The method rename_categories is deprecated")
def test_markers_follow_renamed_categories(tmp_path, is_reloaded):
    adata = simulate_two_groups()
    tc.tl.markers(adata, "label")
    if is_reloaded:
        adata.write_h5ad(tmp_path / "cells.h5ad")
        adata = ad.read_h5ad(tmp_path / "cells.h5ad")
    expected = tc.get.markers(adata, "a").assign(group="T/NK")
    adata.rename_categories("label", ["T/NK", "B"])
    pd.testing.assert_frame_equal(tc.get.markers(adata, "T/NK"), expected)
    assert plot_with_scanpy(adata) == ["T/NK", "B"]
    adata.write_h5ad(tmp_path / "renamed.h5ad")


@pytest.mark.parametrize(("labels", "message"), [(("all", "all"), "nothing to compare"), (("", "b"), "empty label")])
def test_invalid_labels_raise(labels, message):
    with pytest.raises(ValueError, match=message):
        tc.tl.markers(simulate_two_groups(labels), "label")


def test_unknown_group_raises():
    adata = tc.tl.markers(simulate_two_groups(), "label", copy=True)
    with pytest.raises(ValueError, match="group"):
        tc.get.markers(adata, "c")
