import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scanpy as sc
from synthetic import log_normalize_copy, simulate_populations, to_dense

import truecounts as tc

GENES = ["gene9", "gene2", "gene30"]


def fail_on_compute(block):
    raise AssertionError("The lazy layer was computed.")


@pytest.mark.parametrize("function", [tc.pp.impute_pblr, tc.pp.denoise])
@pytest.mark.parametrize("preprocess", [lambda adata: adata, log_normalize_copy])
def test_model_reproduces_layer_after_subsetting_and_saving(tmp_path, function, preprocess):
    adata = preprocess(simulate_populations(dropout=True, depth=2000))
    function(adata, groupby="label", key_added="result", mask_var=adata.var_names != "gene2")
    expected = to_dense(adata[10:90, GENES].layers["result"])
    del adata.layers["result"]
    adata[10:90, :50].copy().write_h5ad(tmp_path / "subset.h5ad")
    result = tc.get.imputed(ad.read_h5ad(tmp_path / "subset.h5ad"), GENES, key="result")
    np.testing.assert_allclose(result.X, expected, rtol=1e-4)
    np.testing.assert_array_equal(result.layers["observed"], to_dense(adata[10:90, GENES].X))
    assert list(result.var_names) == GENES


def test_lazy_layer_is_reproduced_without_computing_it_and_after_normalization():
    adata = simulate_populations()
    tc.pp.impute_pblr(adata, groupby="label", lazy=True)
    layer = adata.layers["pblr"]
    expected = to_dense(layer)[:, [9, 2, 30]]
    adata.layers["pblr"] = layer.map_blocks(fail_on_compute, meta=layer._meta)
    np.testing.assert_allclose(tc.get.imputed(adata, GENES).X, expected, rtol=1e-4)
    adata.layers["pblr"] = layer
    sc.pp.normalize_total(adata)
    np.testing.assert_array_equal(tc.get.imputed(adata, GENES).X, expected)


@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize("function", [tc.pp.impute_pblr, tc.pp.denoise])
@pytest.mark.parametrize("interval", [0.5, 0.9])
def test_intervals_have_nominal_coverage(function, dropout, interval):
    adata = simulate_populations((300, 300), 300, depth=1500, dropout=dropout)
    function(adata, groupby="label", key_added="result")
    result = tc.get.imputed(adata, adata.var_names, key="result", interval=interval)
    rates = adata.layers["rates"]
    is_covered = (result.layers["low"] <= rates) & (rates <= result.layers["high"])
    is_zero = to_dense(adata.X) == 0
    assert is_covered[is_zero].mean() == pytest.approx(interval, abs=0.06)
    assert is_covered[~is_zero].mean() == pytest.approx(interval, abs=0.06)


def test_bounds_are_on_layer_scale_and_are_plotted():
    adata = simulate_populations()
    normalized = log_normalize_copy(adata)
    tc.pp.denoise(adata, groupby="label")
    tc.pp.denoise(normalized, groupby="label")
    count_bounds = tc.get.imputed(adata, ["gene1", "gene2"], key="denoised", interval=0.9).layers["high"]
    log_bounds = tc.get.imputed(normalized, ["gene1", "gene2"], key="denoised", interval=0.9).layers["high"]
    totals = to_dense(adata.X).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(log_bounds, np.log1p(count_bounds * 1e4 / totals), rtol=2e-3)

    axes = tc.pl.imputed_scatter(normalized, "gene1", "gene2", key="denoised", interval=0.9, show=False)
    error_bars = np.array(axes[1].collections[1].get_segments())
    assert np.isin(error_bars[:, 1, 0], log_bounds[:, 0]).all()
    plt.close("all")


def test_invalid_interval_raises():
    adata = tc.pp.impute_pblr(simulate_populations(), groupby="label", method="admm", copy=True)
    with pytest.raises(ValueError, match=r"`interval=0\.9` needs a count model"):
        tc.get.imputed(adata, "gene1", interval=0.9)
    with pytest.raises(ValueError, match="between 0 and 1"):
        tc.get.imputed(adata, "gene1", interval=90)


def test_error_messages_name_the_fix():
    adata = simulate_populations()
    with pytest.raises(KeyError, match="impute_pblr"):
        tc.get.imputed(adata, GENES)
    tc.pp.impute_pblr(adata, groupby="label")
    with pytest.raises(KeyError, match="'unknown'"):
        tc.get.imputed(adata, "unknown")
    adata.uns["pblr"]["format_version"] = 3
    with pytest.raises(ValueError, match="Upgrade"):
        tc.get.imputed(adata, GENES)
