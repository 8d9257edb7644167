import logging

import anndata as ad
import cloudpickle
import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import truecounts as tc
from truecounts._coexpression import ranks

METHODS_WITH_PVALUES = "latent", "pearson", "spearman", "kendall"
METHODS = *METHODS_WITH_PVALUES, "cosine"
VARP_KEYS = "coexpression", "coexpression_zscores"


def make_adata(n_cells=300, n_genes=40):
    """Return genes of decreasing mean, which are independent except that the first two have equal expression."""
    rng = np.random.default_rng(0)
    expression = rng.gamma(2, 0.5, (n_cells, n_genes))
    expression[:, 1] = expression[:, 0]
    counts = rng.poisson(expression * rng.lognormal(0, 0.4, (n_cells, 1)) * np.linspace(4, 0.5, n_genes))
    adata = ad.AnnData(sparse.csr_matrix(counts, dtype=np.float32))
    adata.obs["type"] = pd.Categorical(np.arange(n_cells) % 3)
    return adata


def log_normalize(adata):
    counts = adata.X.toarray()
    return ad.AnnData(np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True)), obs=adata.obs)


def compute_matrices(adata, **options):
    """Return the correlations and any z-scores, stacked in one dense array."""
    result = tc.tl.coexpression(adata, copy=True, **options)
    return np.array([result.varp[key].toarray() for key in VARP_KEYS if key in result.varp])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_result_covers_the_selected_genes_that_vary():
    adata = make_adata(n_cells=2000)
    adata.X = adata.X.multiply(np.arange(40) != 4).tocsr()
    assert tc.tl.coexpression(adata, mask_var=np.arange(40) < 10) is None
    is_tested = adata.var["coexpression_tested"].to_numpy()
    assert np.flatnonzero(is_tested).tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 9]
    np.testing.assert_array_equal(adata.varp["coexpression"].diagonal(), is_tested)
    for key in VARP_KEYS:
        values = adata.varp[key].toarray()
        np.testing.assert_array_equal(values, values.T)
        assert not values[~is_tested].any()
    assert adata.varp["coexpression"][0, 1] > 0.8


def test_default_genes_are_highly_variable_or_else_highest_expressed():
    adata = make_adata()
    tc.tl.coexpression(adata, n_top_genes=5)
    gene_totals = np.ravel(adata.X.sum(axis=0))
    assert set(np.flatnonzero(adata.var["coexpression_tested"])) == set(np.argsort(-gene_totals)[:5])
    adata.var["highly_variable"] = np.arange(40) % 4 == 0
    tc.tl.coexpression(adata)
    np.testing.assert_array_equal(adata.var["coexpression_tested"], adata.var["highly_variable"])


@pytest.mark.parametrize(("n_top_genes", "expected"), [(None, 12), (50, 50)])
def test_n_top_genes_overrides_highly_variable(n_top_genes, expected):
    adata = make_adata(n_cells=100, n_genes=200)
    adata.var["highly_variable"] = np.arange(200) < 12
    tc.tl.coexpression(adata, n_top_genes=n_top_genes)
    assert adata.var["coexpression_tested"].sum() == expected


@pytest.mark.parametrize("method", METHODS)
def test_group_matches_subsetting(method):
    adata = make_adata()
    expected = compute_matrices(adata[adata.obs["type"] == 1], method=method)
    assert_close(compute_matrices(adata, method=method, groupby="type", group=1), expected)


@pytest.mark.parametrize("method", METHODS)
def test_containers_give_the_same_result(method, tmp_path):
    adata = make_adata()
    options = {"method": method, "mask_var": np.arange(40) % 2 == 0}
    expected = compute_matrices(adata, **options)
    dense = adata.X.toarray()
    lazy = da.from_array(dense, chunks=(70, 25))
    for matrix in (dense.astype(np.uint16), adata.X.tocsc(), lazy, lazy.map_blocks(sparse.csr_matrix)):
        assert_close(compute_matrices(ad.AnnData(matrix), **options), expected)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    backed = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    tc.tl.coexpression(backed, **options)
    backed.file.close()
    assert_close(backed.varp["coexpression"].toarray(), expected[0])


def test_dask_chunks_are_batched_and_tasks_are_picklable():
    def run_pickled_graph(graph, keys, **_):
        return dask.get(cloudpickle.loads(cloudpickle.dumps(graph)), keys)

    adata = make_adata(n_cells=10_000)
    lazy = ad.AnnData(da.from_array(adata.X.toarray(), chunks=(900, -1)), obs=adata.obs)
    with dask.config.set(scheduler=run_pickled_graph):
        assert_close(compute_matrices(lazy, groupby="type"), compute_matrices(adata, groupby="type"))


@settings(derandomize=True, deadline=None, max_examples=10)
@given(seed=st.integers(0, 1000), method=st.sampled_from(METHODS_WITH_PVALUES))
def test_result_is_invariant_to_the_order_of_cells_and_genes(seed, method):
    adata = make_adata(n_cells=120)
    rng = np.random.default_rng(seed)
    cells = rng.permutation(120)
    genes = rng.permutation(40)
    expected = compute_matrices(adata, method=method, groupby="type")[:, genes][:, :, genes]
    assert_close(compute_matrices(adata[cells][:, genes], method=method, groupby="type"), expected)


def test_normalized_values_give_the_result_of_their_counts():
    adata = make_adata(n_genes=150)
    assert_close(compute_matrices(log_normalize(adata)), compute_matrices(adata))


def test_depth_comes_from_the_remaining_genes_or_from_depth_key():
    adata = make_adata(n_cells=2000, n_genes=400)
    adata.obs["total"] = np.ravel(adata.X.sum(axis=1))
    retained_mask = np.arange(400) >= 300
    for options in ({}, {"depth_key": "total"}):
        expected = compute_matrices(adata[:, retained_mask], **options)
        assert_close(compute_matrices(log_normalize(adata)[:, retained_mask], **options), expected)
    assert compute_matrices(adata[:, :2], depth_key="total")[0, 0, 1] > 0.8


def test_use_raw_takes_depth_from_raw_and_genes_from_var():
    adata = make_adata()
    genes = [7, 1, 0]
    expected = compute_matrices(adata, mask_var=np.isin(np.arange(40), genes))
    adata.raw = adata.copy()
    assert_close(compute_matrices(adata[:, genes], use_raw=True), expected[:, genes][:, :, genes])


def test_imputed_values_have_no_pvalues(caplog):
    adata = make_adata()
    tc.pp.impute_pblr(adata, key_added="imputed")
    # These values are integers, so only the record identifies them as imputed.
    adata.layers["imputed"] = np.maximum(adata.X.toarray(), 1)
    adata.layers["smoothed"] = 0.7 * adata.X.toarray() + 0.3 * np.random.default_rng(0).gamma(5, 10, adata.shape)
    for layer in ("imputed", "smoothed"):
        tc.tl.coexpression(adata, method="pearson")
        assert "coexpression_zscores" in adata.varp
        caplog.clear()
        with caplog.at_level(logging.INFO, "truecounts"):
            tc.tl.coexpression(adata, method="pearson", layer=layer)
        assert "coexpression_zscores" not in adata.varp
        assert "no p-values" in caplog.text
        np.testing.assert_allclose(adata.varp["coexpression"].toarray(), np.corrcoef(adata.layers[layer].T), atol=1e-5)
        with pytest.raises(ValueError, match=r"imputed values|imputation"):
            tc.tl.coexpression(adata, layer=layer)


def test_pooling_is_logged(caplog):
    with caplog.at_level(logging.INFO, "truecounts"):
        tc.tl.coexpression(make_adata())
    assert "pooling all cells" in caplog.text


@pytest.mark.parametrize(
    ("transform", "options", "error", "message"),
    [
        (None, {"method": "mutual"}, ValueError, "method"),
        (None, {"group": 1}, ValueError, "needs `groupby`"),
        (None, {"groupby": "type", "group": "T"}, ValueError, "`group` must be one of"),
        (None, {"groupby": "type", "method": "cosine"}, ValueError, "cosine.*groupby='type'"),
        (None, {"batch_key": "type", "method": "cosine"}, ValueError, "cosine.*batch_key='type'"),
        (None, {"mask_var": np.arange(40) == 0}, ValueError, "two genes"),
        (None, {"n_top_genes": 1}, ValueError, "n_top_genes"),
        (None, {"depth_key": "type"}, ValueError, "positive"),
        (None, {"depth_key": "size"}, KeyError, "no column"),
        (None, {"depth_key": "type", "method": "pearson"}, ValueError, "as they are"),
        (None, {"method": "pearson", "input_scale": "logged"}, ValueError, "input_scale"),
        (None, {"method": "pearson", "use_raw": True}, ValueError, "not set"),
        (lambda counts: counts[:2], {}, ValueError, "3 cells"),
        (lambda counts: counts[:, :2], {}, ValueError, "distinguish depth"),
        (lambda counts: np.tile(counts[0], (9, 1)), {}, ValueError, "vary"),
        (lambda counts: counts - 1, {}, ValueError, "negative"),
        (lambda counts: np.where(counts == 3, np.nan, counts), {"method": "spearman"}, ValueError, "NaN"),
        (lambda counts: counts[:3] * [[1], [1e3], [1e6]], {}, ValueError, "similar depth"),
    ],
)
def test_invalid_input_raises_and_writes_nothing(transform, options, error, message):
    adata = make_adata() if transform is None else ad.AnnData(transform(make_adata().X.toarray()))
    with pytest.raises(error, match=message):
        tc.tl.coexpression(adata, **options)
    assert not adata.varp
    assert not adata.uns
    assert adata.var.columns.empty


def test_kendall_raises_above_the_operation_limit(monkeypatch):
    monkeypatch.setattr(ranks, "_MAX_KENDALL_OPERATIONS", 1000)
    with pytest.raises(ValueError, match="spearman"):
        tc.tl.coexpression(make_adata(), method="kendall")


def test_too_many_genes_raise_memory_error():
    adata = ad.AnnData(sparse.csr_matrix(np.arange(3_000_000).reshape(3, -1) % 1001 == 0, dtype=float))
    with pytest.raises(MemoryError, match="mask_var"):
        tc.tl.coexpression(adata, n_top_genes=1_000_000)
