"""Tests of PBLR's clustering and imputation through the public functions."""

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

import truecounts as tc
from truecounts._pblr.admm import complete_block
from truecounts._pblr.boundaries import compute_gene_bounds


def simulate_cell_types(group_sizes):
    """Return three cell types that each upregulate a fifth of the genes, with a dropout rate of 0.25."""
    rng = np.random.default_rng(0)
    groups = np.repeat([0, 1, 2], group_sizes)
    means = rng.lognormal(1, 0.8, 200) * np.where(rng.random((3, 200)) < 0.2, 6, 1)
    truth = rng.poisson(means[groups] * rng.uniform(0.7, 1.4, (len(groups), 1))).astype(np.float32)
    result = ad.AnnData(sparse.csr_matrix(truth * (rng.random(truth.shape) > 0.25)), layers={"true_counts": truth})
    result.obs["group"] = pd.Categorical(groups.astype(str))
    return result


@pytest.fixture
def adata():
    return simulate_cell_types([40, 30, 25])


def impute_admm(adata, **options):
    layer = tc.pp.impute_pblr(adata, groupby="group", method="admm", copy=True, **options).layers["pblr"]
    return layer.toarray() if sparse.issparse(layer) else layer


def test_the_pblr_pipeline_recovers_the_truth_and_can_be_saved(tmp_path):
    # With a third of these cells, `boundary="auto"` selects a worse boundary for a third of the seeds.
    adata = simulate_cell_types([120, 90, 75])
    tc.tl.consensus_cluster(adata, n_clusters=3, method="nmf")
    tc.pp.impute_pblr(adata, groupby="consensus", method="admm", boundary="auto")
    assert tc.metrics.ari(adata) == 1
    assert tc.metrics.squared_error(adata, layer="pblr") < 0.3 * tc.metrics.squared_error(adata)
    assert adata.var["consensus_selected"].equals(adata.var["pblr_selected"])
    assert (adata.layers["pblr"].multiply(adata.X > 0) != adata.X).nnz == 0

    adata.write_h5ad(tmp_path / "result.h5ad")
    saved = ad.read_h5ad(tmp_path / "result.h5ad")
    clustering = saved.uns["consensus"]
    imputation = saved.uns["pblr"]
    assert saved.obsm["consensus_runs"].shape[1] == {"symnmf": 60, "inmf": 20, "mean": 120}[clustering["winner"]]
    assert set(clustering["cophenetic"]) == {"symnmf", "inmf"}
    assert imputation["boundary_errors"][imputation["boundary"]] == min(imputation["boundary_errors"].values())
    assert imputation["converged"].tolist() == [True] * 4
    np.testing.assert_array_equal(tc.get.imputed(saved, ["3", "5"]).X, adata.layers["pblr"][:, [3, 5]].toarray())


@pytest.mark.parametrize("method", ["nmf", "snn"])
def test_the_number_of_clusters_is_estimated(adata, method):
    tc.tl.consensus_cluster(adata, method=method, layer="true_counts")
    assert tc.metrics.ari(adata) > 0.9


def test_snn_on_an_embedding_merges_the_nearest_groups_first(adata):
    centers = np.array([[0, 0], [200, 0], [230, 0]])[adata.obs["group"].cat.codes]
    adata.obsm["X_separated"] = np.random.default_rng(0).normal(centers)
    tc.tl.consensus_cluster(adata, method="snn", use_rep="X_separated", n_clusters=2)
    assert adata.obs["consensus"].tolist() == ["1"] * 40 + ["0"] * 55


CONTAINERS = {
    "dense": lambda counts: counts.astype(np.uint16),
    "csc": sparse.csc_array,
    "dask": lambda counts: da.from_array(counts, chunks=(30, -1)).map_blocks(sparse.csr_matrix),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_containers_give_equal_results(adata, container):
    converted = ad.AnnData(CONTAINERS[container](adata.X.toarray()), obs=adata.obs)
    np.testing.assert_allclose(impute_admm(converted), impute_admm(adata), rtol=1e-5)
    for method in ("nmf", "snn"):
        expected = tc.tl.consensus_cluster(adata, n_clusters=3, method=method, copy=True)
        actual = tc.tl.consensus_cluster(converted, n_clusters=3, method=method, copy=True)
        np.testing.assert_array_equal(actual.obsm["consensus_runs"], expected.obsm["consensus_runs"])


def test_normalized_counts_are_imputed_as_counts(adata):
    scale_factors = 1e4 / adata.X.sum(axis=1).A
    normalized = ad.AnnData(np.log1p(adata.X.toarray() * scale_factors), obs=adata.obs)
    np.testing.assert_allclose(
        np.expm1(impute_admm(normalized)) / scale_factors, impute_admm(adata), rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("normalize_depth", [False, True])
def test_continuous_values_are_log_transformed_on_their_input_scale(adata, normalize_depth):
    values = adata.X.toarray() * np.random.default_rng(0).uniform(5, 15, adata.shape).astype(np.float32)
    depth = values.sum(axis=1, keepdims=True)
    factors = np.median(depth) / depth if normalize_depth else 1
    log_expression = np.log10(values * factors + 1)
    solution = complete_block(log_expression, compute_gene_bounds(log_expression, "simple"))
    expected = (10**solution.values - 1) / factors
    rpkm = ad.AnnData(values, obs=adata.obs.assign(group="all"))
    result = impute_admm(rpkm, boundary="simple", variable_genes=np.ones(200, bool), normalize_depth=normalize_depth)
    np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-3)


def test_masking_or_subsetting_genes_does_not_change_their_values(adata):
    expected = impute_admm(adata)
    mask = np.arange(200) % 3 == 0
    np.testing.assert_allclose(impute_admm(adata, mask_var=mask), np.where(mask, expected, adata.X.toarray()))
    adata.raw = adata
    np.testing.assert_allclose(impute_admm(adata[:, mask], use_raw=True), expected[:, mask])


def test_clustering_selects_genes_within_the_mask(adata):
    mask = np.arange(200) >= 100
    is_variable = np.arange(200) % 2 == 0
    tc.tl.consensus_cluster(adata, method="snn", mask_var=mask, variable_genes=is_variable)
    assert adata.var["consensus_selected"].tolist() == (mask & is_variable).tolist()
    tc.tl.consensus_cluster(adata, method="snn", mask_var=mask, variable_genes="gini")
    assert 0 < adata.var["consensus_selected"].sum() == adata.var["consensus_selected"][mask].sum()


def test_changing_the_method_removes_stale_results(adata):
    tc.pp.impute_pblr(adata, groupby="group")
    tc.pp.impute_pblr(adata, groupby="group", method="admm")
    assert "model" not in adata.uns["pblr"]
    tc.tl.consensus_cluster(adata, method="snn")
    tc.tl.consensus_cluster(adata)
    tc.pp.impute_pblr(adata, groupby="group")
    assert list(adata.var) == ["pblr_flat"]


def test_admm_warns_if_it_does_not_converge(adata):
    with pytest.warns(ConvergenceWarning, match="4 of 4 blocks") as caught:
        tc.pp.impute_pblr(adata, groupby="group", method="admm", max_iter=2)
    assert caught[0].filename == __file__
    assert adata.uns["pblr"]["n_iter"].tolist() == [2] * 4


@pytest.mark.parametrize(
    "counts",
    [
        np.ones((12, 5)),
        np.array([[1, 0], [0, 2], [3, 3]]),
        np.array([[1], [0], [3]]),
        np.vstack([np.zeros(6), np.eye(6), np.full(6, 1e4)]),
    ],
    ids=["identical cells", "two genes", "one gene", "an empty and a deep cell"],
)
def test_degenerate_inputs_give_valid_results(counts):
    adata = ad.AnnData(counts)
    tc.tl.consensus_cluster(adata, method="snn")
    assert adata.obs["consensus"].nunique() == 1
    tc.tl.consensus_cluster(adata, method="nmf", n_clusters=2)
    assert adata.obs["consensus"].nunique() == 2
    assert adata.obs["consensus_confidence"].between(0, 1).all()
    for boundary in ("auto", None):
        tc.pp.impute_pblr(adata, groupby="consensus", method="admm", boundary=boundary)
        assert ((adata.layers["pblr"] >= counts) & (adata.layers["pblr"] <= counts.max())).all()


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (tc.pp.impute_pblr, {"boundary": None}, "does not use `boundary`"),
        (tc.pp.impute_pblr, {"method": "admm", "lazy": True}, "does not use `lazy`"),
        (tc.pp.impute_pblr, {"method": "admm", "covariates": "group"}, "does not use `covariates`"),
        (tc.pp.impute_pblr, {"method": "admm", "boundary": "tight"}, "`boundary` must be one of"),
        (tc.pp.impute_pblr, {"method": "admm", "delta": -1}, "`delta` must be"),
        (tc.pp.impute_pblr, {"method": "admm", "variable_genes": "seurat"}, "'fano', 'gini'"),
        (tc.tl.consensus_cluster, {"variable_genes": "gini"}, "does not use `variable_genes`"),
        (tc.tl.consensus_cluster, {"method": "nmf", "use_rep": "X_pca"}, "does not use `use_rep`"),
        (tc.tl.consensus_cluster, {"method": "nmf", "n_clusters": 96}, "more than the 95 cells"),
        (tc.tl.consensus_cluster, {"method": "snn", "n_clusters": 20}, "distinguishes"),
    ],
)
def test_invalid_options_raise_and_leave_adata_unchanged(adata, function, options, message):
    before = repr(adata)
    with pytest.raises(ValueError, match=message):
        function(adata, **options)
    assert repr(adata) == before


def test_size_limit_errors_name_the_default_method():
    oversized = ad.AnnData(sparse.eye(100_001, 30_001, format="csr"))
    for method in ("nmf", "snn"):
        with pytest.raises(ValueError, match="method='ensemble'"):
            tc.tl.consensus_cluster(oversized, method=method)
    with pytest.raises(ValueError, match="method='count_model'"):
        tc.pp.impute_pblr(oversized, method="admm")
