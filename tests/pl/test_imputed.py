import numpy as np
from plot_helpers import GENES

import truecounts as tc


def read_log_expression(adata):
    """Return log1p of the observed and of the imputed values of `GENES`."""
    subset = adata[:, GENES]
    return np.log1p(subset.X.toarray()), np.log1p(subset.layers["pblr"].toarray())


def test_embedding_draws_both_matrices_on_one_color_scale(adata):
    axes = tc.pl.imputed_embedding(adata, GENES, show=False)
    cell_order = np.argsort(adata.obsm["X_umap"][:, 0])
    for column in range(3):
        collections = [ax.collections[0] for ax in axes[column::3]]
        assert collections[0].get_clim() == collections[1].get_clim()
        for points, expected in zip(collections, read_log_expression(adata), strict=True):
            actual = points.get_array()[np.argsort(points.get_offsets()[:, 0])]
            np.testing.assert_allclose(actual, expected[cell_order, column], rtol=1e-5)


def test_scatter_draws_both_matrices(adata):
    axes = tc.pl.imputed_scatter(adata, *GENES[:2], show=False)
    for ax, expected in zip(axes, read_log_expression(adata), strict=True):
        actual = ax.collections[0].get_offsets()
        np.testing.assert_allclose(np.sort(actual, axis=0), np.sort(expected[:, :2], axis=0), rtol=1e-5)


def test_heatmaps_have_the_same_cells_and_scales(adata):
    observed, imputed = read_log_expression(adata)
    axes = tc.pl.imputed_heatmap(adata, GENES, groupby="group", show=False)
    observed_image, imputed_image = (ax.images[0].get_array() for ax in axes)
    cell_order = np.argsort(adata.obs["group"].cat.codes.to_numpy(), kind="stable")
    np.testing.assert_array_equal(observed_image.T > 0, observed[cell_order] > 0)
    np.testing.assert_array_equal(imputed_image.T > 0, imputed[cell_order] > 0)
    np.testing.assert_array_equal(observed_image[observed_image > 0], imputed_image[observed_image > 0])
