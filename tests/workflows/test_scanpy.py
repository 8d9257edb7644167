"""scanpy's functions accept the fields that truecounts writes."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import scanpy as sc
from scipy.spatial.distance import pdist, squareform

import truecounts as tc

# scanpy triggers deprecation warnings in its own dependencies.
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::PendingDeprecationWarning", "ignore::FutureWarning"
)


@pytest.fixture(autouse=True)
def _use_agg_backend():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def preprocess_adata(adata):
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.pca(adata, n_comps=10)
    sc.pp.neighbors(adata, method="gauss")  # UMAP's kernels take long to compile.
    return adata


@pytest.fixture(scope="module")
def adata():
    adata = preprocess_adata(tc.sim.groups(240, 400, params=tc.sim.Params(n_markers=30, fold_change=6), rng=0))
    adata.raw = adata.copy()
    adata.obsm["X_umap"] = adata.obsm["X_pca"][:, :2]
    tc.tl.consensus_cluster(adata)
    tc.pp.impute_pblr(adata, groupby="consensus")
    tc.pp.denoise(adata, groupby="consensus")
    return adata


@pytest.fixture(scope="module")
def genes(adata):
    return list(tc.get.true_markers(adata).sort_values("base_mean")["gene"][40:44])


@pytest.mark.parametrize("layer", ["pblr", "denoised"])
def test_scanpy_plots_show_imputed_layer(adata, genes, layer):
    values = adata.to_df(layer)[genes]
    options = {"layer": layer, "use_raw": False}
    assert not np.allclose(values, adata.to_df()[genes])
    ax = sc.pl.umap(adata, color=genes[0], show=False, **options)
    np.testing.assert_allclose(np.sort(ax.collections[0].get_array()), np.sort(values[genes[0]]))
    image = sc.pl.heatmap(adata, genes, "consensus", show=False, **options)["heatmap_ax"].images[0]
    np.testing.assert_allclose(np.sort(image.get_array(), axis=0), np.sort(values, axis=0))
    plot = sc.pl.matrixplot(adata, genes, "consensus", return_fig=True, **options)
    plot.make_figure()
    np.testing.assert_allclose(plot.values_df, values.groupby(adata.obs["consensus"], observed=True).mean(), rtol=1e-5)
    ax = sc.pl.violin(adata, genes[0], groupby="consensus", show=False, **options)
    plotted_values = np.concatenate([collection.get_offsets()[:, 1] for collection in ax.collections[-3:]])
    np.testing.assert_allclose(np.sort(plotted_values), np.sort(values[genes[0]]))


@pytest.mark.parametrize("layer", ["pblr", "denoised"])
def test_scanpy_pca_accepts_imputed_layer(adata, layer):
    result = sc.pp.pca(adata, n_comps=2, layer=layer, copy=True)
    variances = np.linalg.eigvalsh(np.cov(adata.to_df(layer), rowvar=False))[::-1][:2]
    np.testing.assert_allclose(result.uns["pca"]["variance"], variances, rtol=1e-3)


def test_scanpy_plots_genes_of_lazy_layer(adata, genes):
    lazy = tc.pp.impute_pblr(adata, groupby="consensus", lazy=True, copy=True)
    ax = sc.pl.umap(tc.get.imputed(lazy, genes), color=genes[0], show=False)
    np.testing.assert_allclose(
        np.sort(ax.collections[0].get_array()), np.sort(adata.to_df("pblr")[genes[0]]), atol=1e-4
    )


def test_rank_genes_groups_finds_true_markers_of_clusters(adata):
    sc.tl.rank_genes_groups(adata, "consensus", method="t-test")
    for cluster, cells in adata.obs.groupby("consensus", observed=True):
        top_genes = adata.uns["rank_genes_groups"]["names"][cluster][:10]
        assert set(adata.var.loc[top_genes, "marker_of"]) == {cells["group"].mode()[0]}


@pytest.fixture(scope="module")
def trajectory():
    return preprocess_adata(tc.sim.trajectory(400, 600, coexpression=False, noise=None, rng=0))


def test_dpt_recovers_simulated_pseudotime(trajectory):
    trajectory.uns["iroot"] = int(trajectory.obs["pseudotime"].argmin())
    sc.tl.diffmap(trajectory)
    sc.tl.dpt(trajectory)
    assert trajectory.obs["dpt_pseudotime"].corr(trajectory.obs["pseudotime"], method="spearman") > 0.8


def test_paga_connects_adjacent_clusters_of_trajectory(trajectory):
    tc.tl.consensus_cluster(trajectory, n_clusters=5)
    sc.tl.paga(trajectory, groups="consensus")
    # PAGA must connect each cluster to its nearest cluster in true mean expression.
    distances = squareform(pdist(np.log(tc.get.true_means(trajectory, groupby="consensus"))))
    is_connected = trajectory.uns["paga"]["connectivities_tree"].toarray() > 0
    assert (is_connected | is_connected.T)[range(5), np.argsort(distances)[:, 1]].all()
