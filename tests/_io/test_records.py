"""After any operation on the AnnData, a stored result is either correct or rejected."""

import tracemalloc

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scanpy as sc
from synthetic import log_normalize_copy, simulate_populations, to_dense

import truecounts as tc

parametrize_imputers = pytest.mark.parametrize("impute", [tc.pp.impute_pblr, tc.pp.denoise])

READERS = [
    lambda adata: tc.get.true_means(adata).to_numpy(),
    lambda adata: tc.get.imputed(adata, ["gene1", "gene5"]).X,
    lambda adata: tc.metrics.squared_error(adata, layer="pblr"),
    lambda adata: tc.pl.consensus(adata, show=False).images[0].get_array(),
    lambda adata: tc.pl.zeros(adata, show=False).lines[1].get_ydata(),
]


@pytest.fixture(autouse=True)
def _use_agg_backend():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def make_adata_without_layers():
    adata = simulate_populations()
    del adata.layers["truth"], adata.layers["rates"]
    return adata


def make_analyzed_simulation(seed):
    adata = tc.sim.groups(90, 120, rng=seed)
    tc.tl.consensus_cluster(adata)
    tc.pp.impute_pblr(adata, groupby="group")
    tc.tl.coexpression(adata, n_top_genes=20)
    return adata


def subset_and_scale(adata):
    """Set `.raw`, subset the genes and scale them, as scanpy's tutorial does."""
    adata.raw = adata.copy() if adata.raw is None else adata.raw.to_adata()
    adata = adata[:, 60:].copy()
    adata.X = to_dense(adata.X)
    sc.pp.scale(adata, max_value=10)
    return adata


@pytest.mark.parametrize("merge", [None, "same", "unique", "first", "only"])
@pytest.mark.parametrize("join", ["inner", "outer"])
def test_records_are_rejected_after_concatenating_different_objects(merge, join):
    objects = [make_analyzed_simulation(seed) for seed in (0, 1)]
    concatenated = ad.concat(objects, merge=merge, uns_merge=merge, join=join, index_unique="-")
    if "pblr" not in concatenated.uns:  # A layer without a record is valid input, and is scored on the scale of `X`.
        del concatenated.layers["pblr"]
    for reader in [*READERS, tc.get.coexpression]:
        with pytest.raises((ValueError, KeyError), match=r"[Rr]un|again|scale|no layer|'pblr'"):
            reader(concatenated)


def test_records_are_valid_after_concatenating_subsets_of_one_object():
    adata = make_analyzed_simulation(0)
    concatenated = ad.concat([adata[:30], adata[30:]], merge="same", uns_merge="same")
    for reader in READERS:
        np.testing.assert_allclose(reader(concatenated), reader(adata))


@parametrize_imputers
@pytest.mark.parametrize("stage", ["before normalization", "before raw", "after raw", "after scaling"])
def test_genes_of_raw_are_available_after_subsetting_and_scaling(impute, stage):
    genes = ["gene3", "gene100"]
    adata = make_adata_without_layers()
    if stage != "before normalization":
        adata = log_normalize_copy(adata)
    expected = impute(adata, groupby="label", key_added="pblr", copy=True)[:, genes]

    if stage == "after raw":
        adata.raw = adata.copy()
    if stage != "after scaling":
        impute(adata, groupby="label", key_added="pblr")
    if stage == "before normalization":
        adata = log_normalize_copy(adata)
    adata = subset_and_scale(adata)
    if stage == "after scaling":
        impute(adata, groupby="label", key_added="pblr", use_raw=True)

    actual = tc.get.imputed(adata, genes)
    np.testing.assert_allclose(actual.X, to_dense(expected.layers["pblr"]), rtol=1e-3)
    np.testing.assert_allclose(actual.layers["observed"], to_dense(expected.X), rtol=1e-5)
    assert len(tc.pl.imputed_scatter(adata, *genes, show=False)) == 2
    assert len(tc.pl.zeros(adata, show=False).collections[0].get_offsets()) > 190


@pytest.mark.parametrize("use_raw", [False, True])
def test_renamed_and_reordered_genes_keep_their_values(use_raw):
    adata = make_adata_without_layers()
    adata.raw = adata.copy()
    expected_observed = to_dense(adata.X[:, [5]])
    tc.pp.impute_pblr(adata, groupby="label", use_raw=use_raw, lazy=True)
    expected_imputed = to_dense(adata.layers["pblr"])[:, [5]]
    adata.var.index = adata.var_names[::-1]
    actual = tc.get.imputed(adata[::-1, ::-1][:, 100:], "gene194")
    np.testing.assert_array_equal(actual.layers["observed"], expected_observed[::-1])
    np.testing.assert_allclose(actual.X, expected_imputed[::-1], rtol=1e-4)


@parametrize_imputers
def test_rescaled_input_or_layer_gives_original_scale_or_error(impute):
    adata = tc.sim.groups(200, 300, rng=0)
    impute(adata, groupby="group", key_added="pblr")
    expected = tc.get.imputed(adata, "gene4")
    expected_error = tc.metrics.squared_error(adata, layer="pblr")

    adata = log_normalize_copy(adata)
    assert tc.metrics.squared_error(adata, layer="pblr") == expected_error

    adata.layers["pblr"] = adata.layers["pblr"] * 2
    actual = tc.get.imputed(adata, "gene4")
    np.testing.assert_allclose(actual.X, expected.X, rtol=1e-4)
    np.testing.assert_array_equal(actual.layers["observed"], expected.layers["observed"])
    with pytest.raises(ValueError, match="transformed"):
        tc.metrics.squared_error(adata, layer="pblr")

    adata.X = tc.sim.groups(200, 300, rng=1).X
    with pytest.raises(ValueError, match="no longer in"):
        tc.get.imputed(adata, "gene4")


def test_zeros_plot_uses_stored_input_scale():
    adata = simulate_populations()
    adata.X = np.log2(1 + adata.layers["rates"] * (adata.layers["truth"] > 0))
    tc.pp.impute_pblr(adata, groupby="label", input_scale="log2p1")
    assert len(tc.pl.zeros(adata, show=False).lines) == 2


def test_second_call_removes_stale_fields():
    adata = make_adata_without_layers()
    tc.pp.impute_pblr(adata, method="admm")
    tc.pp.impute_pblr(adata, groupby="pblr_population")
    assert "pblr_population" in adata.obs
    assert "pblr_selected" not in adata.var
    tc.pp.impute_pblr(adata)
    tc.pp.impute_pblr(adata, groupby="label")
    assert "pblr_population" not in adata.obs
    with pytest.raises(ValueError, match="would overwrite the imputation"):
        tc.tl.consensus_cluster(adata, key_added="pblr")


def test_ground_truth_uses_renamed_groups():
    adata = tc.sim.tree(90, 300, noise=tc.sim.Dropout(mid={"a": 0, "b": 1, "c": 2}), rng=0)
    markers = tc.get.true_markers(adata)
    coexpression = tc.get.true_coexpression(adata, group="a")
    dropout = tc.get.true_dropout(adata)
    adata.obs["group"] = adata.obs["group"].cat.rename_categories({"a": "b", "b": "a"})
    assert set(tc.get.true_markers(adata).query("group == 'b'")["gene"]) == set(markers.query("group == 'a'")["gene"])
    assert tc.get.true_coexpression(adata, group="b").equals(coexpression)
    assert tc.get.true_dropout(adata).equals(dropout)
    assert tc.pl.lineage(adata, show=False).texts[0].get_text() == "b (n = 27)"


def test_reading_one_gene_does_not_convert_entire_layer():
    adata = simulate_populations((1500,), 1000, depth=3000)
    adata.X = to_dense(adata.X)
    tc.pp.denoise(adata, groupby="label", key_added="pblr")
    tc.get.imputed(adata, "gene1")  # Compiles the kernels.
    tracemalloc.start()
    tc.get.imputed(adata, "gene2")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < adata.X.nbytes / 4


def test_redraw_warns_if_numpy_draws_different_counts(monkeypatch):
    adata = tc.sim.single(20, 100, noise=tc.sim.Sequencing(output="reads"), rng=0)

    class ChangedGenerator(np.random.Generator):
        """A generator whose binomial stream differs, as it may in another NumPy release."""

        def binomial(self, n, p):
            self.random()
            return super().binomial(n, p)

    monkeypatch.setattr(np.random, "default_rng", lambda seed: ChangedGenerator(np.random.PCG64(seed)))
    with pytest.warns(UserWarning, match=f"NumPy {np.__version__}"):
        tc.sim.redraw(adata)
