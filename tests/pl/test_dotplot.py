import numpy as np
import pytest
import scanpy as sc
from plot_helpers import GENES, render_texts

import truecounts as tc


@pytest.mark.parametrize("impute", [tc.pp.impute_pblr, tc.pp.denoise])
def test_dots_have_observed_sizes_and_imputed_colors(adata, impute):
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    impute(adata, groupby="group", key_added="result")
    genes = [*GENES, GENES[0]]
    dots = tc.pl.dotplot(adata, genes, groupby="group", key="result", show=False).collections[0]
    groups = adata.obs["group"]
    detection_rates = (adata.to_df()[genes] > 0).groupby(groups, observed=True).mean().to_numpy().ravel()
    means = adata.to_df("result")[genes].groupby(groups, observed=True).mean().to_numpy().ravel()
    areas = dots.get_sizes()
    np.testing.assert_allclose(areas / areas.max(), detection_rates / detection_rates.max(), rtol=1e-5)
    np.testing.assert_allclose(dots.get_array(), means, rtol=1e-4)


@pytest.mark.parametrize("case", ["counts", "log", "raw", "imputed layer ignored"])
def test_dots_have_observed_colors_without_an_imputed_layer(adata, case):
    expected = adata.copy()
    sc.pp.normalize_total(expected)
    sc.pp.log1p(expected)
    options = {"key": None} if case == "imputed layer ignored" else {}
    if case == "log":
        adata = expected
    if not options:
        del adata.uns["pblr"], adata.layers["pblr"]
    if case == "raw":
        adata.raw = expected
        adata = adata[:, 100:]
        options["use_raw"] = True
    genes = [*GENES, GENES[0]]
    figure = tc.pl.dotplot(adata, genes, groupby="group", return_fig=True, **options)
    means = expected.to_df()[genes].groupby(expected.obs["group"], observed=True).mean()
    np.testing.assert_allclose(figure.axes[0].collections[0].get_array(), means.to_numpy().ravel(), rtol=1e-4)
    assert any(text.startswith("Observed mean") for text in render_texts(figure))


def test_missing_key_other_than_the_default_raises(adata):
    with pytest.raises(KeyError, match=r"Run `tc\."):
        tc.pl.dotplot(adata, GENES, groupby="group", key="denoised")
