from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from anndata import AnnData
from scipy import sparse
from synthetic import log_normalize_copy, simulate_populations, to_dense

import truecounts as tc
from truecounts._count_model.model import CountModel


def impute_to_dense(adata, **options):
    return to_dense(tc.pp.impute_pblr(adata, groupby="label", copy=True, **options).layers["pblr"])


@pytest.mark.parametrize("base", [None, 2])
def test_layer_is_on_input_scale(base):
    adata = simulate_populations()
    normalized = log_normalize_copy(adata, base=base)
    scale_factors = 1e4 / to_dense(adata.X).sum(axis=1, keepdims=True)
    log_base = np.log(base or np.e)
    tc.pp.impute_pblr(normalized, groupby="label")
    expected = np.log1p(impute_to_dense(adata) * scale_factors) / log_base
    np.testing.assert_allclose(to_dense(normalized.layers["pblr"]), expected, rtol=2e-3)
    expected_cutoff = np.log1p(np.median(scale_factors) / 2) / log_base
    assert normalized.uns["pblr"]["expression_cutoff"] == pytest.approx(expected_cutoff)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_observed_values_retain_full_precision(dtype):
    adata = simulate_populations()
    adata.X = adata.X.astype(dtype)
    if dtype is np.float64:
        adata.X = log_normalize_copy(AnnData(adata.X)).X
    else:
        adata.X.data[0] = 2**24 + 1  # The smallest integer that float32 cannot represent.
    observed = to_dense(adata.X)
    np.testing.assert_array_equal(impute_to_dense(adata)[observed > 0], observed[observed > 0])


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("function", [tc.pp.impute_pblr, tc.pp.denoise])
def test_mask_limits_layer_but_not_fit(function, container):
    adata = simulate_populations()
    adata.X = container(to_dense(adata.X))
    mask = np.arange(200) % 3 == 0
    function(adata, groupby="label", key_added="unmasked")
    function(adata, groupby="label", key_added="masked", mask_var=mask)
    expected = np.where(mask, to_dense(adata.layers["unmasked"]), to_dense(adata.X))
    np.testing.assert_allclose(to_dense(adata.layers["masked"]), expected, rtol=1e-5)
    assert type(adata.layers["masked"]) is type(adata.X)


def test_use_raw_fits_all_genes_and_writes_retained_genes():
    adata = simulate_populations()
    expected = impute_to_dense(adata)
    adata.raw = adata
    genes = [150, 3, 77]
    np.testing.assert_allclose(impute_to_dense(adata[:, genes], use_raw=True), expected[:, genes], rtol=1e-5)


def test_insufficient_memory_raises_before_fit(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1e4))
    monkeypatch.setattr(CountModel, "fit", None)
    with pytest.raises(MemoryError, match=r"mask_var.*lazy"):
        tc.pp.impute_pblr(simulate_populations())


@pytest.mark.parametrize("min_value", [0.0, 0.05, 0.5])
def test_skipping_rare_genes_of_sparse_layer_omits_no_value(min_value):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=300)
    rates = np.geomspace(0.002, 3, 300) * np.where(rng.random((3, 300)) < 0.1, 8, 1)
    counts = rng.poisson(rng.lognormal(0, 1, (300, 1)) * rates[labels]).astype(np.float32)
    dense_result, sparse_result = (
        impute_to_dense(AnnData(values, obs={"label": labels}), min_value=min_value)
        for values in (counts, sparse.csr_array(counts))
    )
    assert np.mean(~np.isclose(sparse_result, dense_result, rtol=1e-4)) < 1e-4
