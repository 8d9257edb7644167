import anndata as ad
import dask.array as da
import numpy as np
import pytest
from scipy import sparse, stats

import truecounts as tc

METRICS = [
    tc.metrics.squared_error,
    tc.metrics.cell_correlation,
    tc.metrics.gene_correlation,
    tc.metrics.coexpression_error,
]
CONTAINERS = {
    "dense": np.asarray,
    "csr": sparse.csr_matrix,
    "csc": sparse.csc_array,
    "dask": lambda values: da.from_array(values, chunks=(17, 25)),
    "sparse dask": lambda values: da.from_array(values, chunks=(23, -1)).map_blocks(sparse.csr_matrix),
}


def build_adata(counts, truth):
    return ad.AnnData(np.array(counts), layers={"true_counts": np.array(truth)})


@pytest.fixture
def adata():
    rng = np.random.default_rng(0)
    truth = rng.poisson(rng.gamma(1, 3, 80) * rng.uniform(0.5, 2, (60, 1))).astype(np.float32)
    result = build_adata(truth * (rng.random(truth.shape) > 0.3), truth)
    result.layers["imputed"] = np.where(result.X > 0, result.X, np.float32(0.37))
    return result


def test_squared_error_matches_known_values():
    adata = build_adata([[0, 9, 999], [9, 0, 0]], [[99, 9, 9], [9, 9, 0]])
    assert tc.metrics.squared_error(adata) == pytest.approx(2**2 + 2**2 + 1**2)
    assert tc.metrics.squared_error(adata, mask_var=np.array([False, True, False])) == pytest.approx(1)


def test_correlations_match_known_values():
    # On the log scale: (0, 1, 2) against (1, 0, 2), against (3, 1, 0), and against a constant.
    adata = build_adata([[0, 9, 99]] * 3, [[9, 0, 99], [999, 9, 0], [6, 6, 6]])
    expected = [0.5, -3 / np.sqrt(2 * 14 / 3), np.nan]
    np.testing.assert_allclose(tc.metrics.cell_correlation(adata), expected)
    np.testing.assert_allclose(tc.metrics.gene_correlation(adata.T), expected)
    np.testing.assert_allclose(tc.metrics.cell_correlation(adata, method="spearman"), [0.5, -1, np.nan])


@pytest.mark.parametrize(("norm", "expected"), [("frobenius", 16 / 9), ("spectral", 8**0.5), ("row_sum", 4)])
def test_coexpression_error_matches_known_values(norm, expected):
    # With two cells every correlation is 1 or -1. The third gene changes sign, so two pairs differ by 2.
    adata = build_adata([[1, 1, 8], [4, 4, 2]], [[1, 8, 1], [4, 2, 4]])
    assert tc.metrics.coexpression_error(adata, norm=norm) == pytest.approx(expected)


@pytest.mark.parametrize(("method", "reference"), [("pearson", stats.pearsonr), ("spearman", stats.spearmanr)])
def test_gene_correlation_matches_scipy(adata, method, reference):
    adata.var["selected"] = adata.X.sum(axis=0) > 100
    result = tc.metrics.gene_correlation(adata, method=method, mask_var="selected")
    subset = adata[:, adata.var["selected"]]
    observed = np.log1p(np.asarray(subset.X, float))
    truth = np.log1p(np.asarray(subset.layers["true_counts"], float))
    expected = [reference(observed[:, gene], truth[:, gene]).statistic for gene in range(subset.n_vars)]
    assert list(result.index) == list(subset.var_names)
    np.testing.assert_allclose(result, expected)


def test_cpm_includes_the_genes_outside_the_mask(adata):
    mask = adata.X.sum(axis=0) > 100

    def correlate_genes(counts):
        log_cpm = np.log2(1e6 * counts / counts.sum(axis=1, keepdims=True) + 1)
        return np.corrcoef(log_cpm[:, mask].T)

    expected = np.mean((correlate_genes(adata.X) - correlate_genes(adata.layers["true_counts"])) ** 2)
    assert tc.metrics.coexpression_error(adata, mask_var=mask) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("result_container", CONTAINERS)
@pytest.mark.parametrize("truth_container", CONTAINERS)
def test_containers_give_equal_results(adata, result_container, truth_container):
    true_counts = CONTAINERS[truth_container](adata.layers["true_counts"])
    converted = ad.AnnData(CONTAINERS[result_container](adata.X), layers={"true_counts": true_counts})
    for metric in METRICS:
        np.testing.assert_allclose(metric(converted), metric(adata))


def test_the_truth_can_be_backed(adata, tmp_path):
    adata.X = sparse.csr_matrix(adata.X)
    adata.write_h5ad(tmp_path / "counts.h5ad")
    backed = ad.read_h5ad(tmp_path / "counts.h5ad", backed="r")
    expected = tc.metrics.squared_error(adata)
    assert tc.metrics.squared_error(backed, layer="true_counts", truth=None) == pytest.approx(expected)
    backed.file.close()


@pytest.mark.parametrize("layer", [None, "imputed", "true_counts"])
def test_metrics_are_invariant_to_normalization(adata, layer):
    scale_factors = 1e4 / adata.X.sum(axis=1, keepdims=True)
    normalized = adata.copy()
    normalized.X = np.log1p(adata.X * scale_factors)
    normalized.layers["imputed"] = np.log1p(adata.layers["imputed"] * scale_factors)
    for metric in METRICS:
        np.testing.assert_allclose(metric(normalized, layer=layer), metric(adata, layer=layer), atol=1e-4, rtol=1e-5)
    expected = tc.metrics.gene_correlation(adata, method="spearman")
    np.testing.assert_allclose(tc.metrics.gene_correlation(normalized, method="spearman"), expected)


def test_a_count_layer_keeps_its_scale_after_x_is_normalized(adata):
    tc.pp.impute_pblr(adata)
    expected = [tc.metrics.squared_error(adata, layer=layer) for layer in ("imputed", "pblr")]
    adata.X = np.log1p(adata.X * 1e4 / adata.X.sum(axis=1, keepdims=True))
    assert tc.metrics.squared_error(adata, layer="imputed", input_scale="counts") == expected[0]
    assert tc.metrics.squared_error(adata, layer="pblr") == expected[1]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("layer", ["imputed", "true_counts"])
@pytest.mark.parametrize("value", [-1, np.nan, np.inf])
def test_negative_or_nonfinite_values_raise(adata, metric, layer, value):
    adata.layers[layer][3, 4] = value
    with pytest.raises(ValueError, match=f"{layer}.*negative, NaN or infinite"):
        metric(adata, layer="imputed")


def test_invalid_arguments_raise(adata):
    with pytest.raises(KeyError, match="no layer 'truth'"):
        tc.metrics.squared_error(adata, truth="truth")
    with pytest.raises(ValueError, match="`norm`"):
        tc.metrics.coexpression_error(adata, norm="nuclear")
    with pytest.raises(ValueError, match="`input_scale`"):
        tc.metrics.squared_error(adata, input_scale="log")
