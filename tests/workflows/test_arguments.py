"""The forms of arguments and objects that users of scanpy pass."""

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from synthetic import simulate_populations, to_dense

import truecounts as tc

pytestmark = pytest.mark.filterwarnings("ignore:.*[Zz]arr")


@pytest.fixture
def adata():
    plt.switch_backend("agg")
    adata = simulate_populations()
    adata.obs["sample"] = np.resize(["s10", "s2"], 150)
    adata.obs["label_sample"] = adata.obs["label"].astype(str) + "_" + adata.obs["sample"]
    yield adata
    plt.close("all")


def test_several_groupby_columns_are_combined_in_natural_order(adata):
    from_one_column = tc.pp.denoise(adata, groupby="label_sample", copy=True)
    from_two_columns = tc.pp.denoise(adata, groupby=("label", "sample"), copy=True)
    np.testing.assert_array_equal(from_one_column.layers["denoised"], from_two_columns.layers["denoised"])
    assert list(tc.sim.fit(adata, groupby=["label", "sample"]).sizes)[:2] == ["type0_s2", "type0_s10"]
    tc.tl.coexpression(adata, groupby=["label", "sample"], group=("type0", "s2"), key_added="two_columns")
    tc.tl.coexpression(adata, groupby="label_sample", group="type0_s2", key_added="one_column")
    assert (adata.varp["one_column"] != adata.varp["two_columns"]).nnz == 0
    ax = tc.pl.dotplot(from_two_columns, "gene1", groupby=["label", "sample"], key="denoised", show=False)
    assert len(ax.get_yticklabels()) == 6


@pytest.mark.parametrize("collection", [set, tuple, np.array, pd.Index, pd.Series, iter, dict.fromkeys])
def test_covariates_accept_any_collection(adata, collection, tmp_path):
    expected = tc.pp.denoise(adata, groupby="label", covariates="sample", copy=True).layers["denoised"]
    tc.pp.denoise(adata, groupby="label", covariates=collection(["sample"]))
    np.testing.assert_array_equal(adata.layers["denoised"], expected)
    adata.write_h5ad(tmp_path / "cells.h5ad")


def test_embedding_is_clustered_without_genes():
    embedding = np.random.default_rng(0).normal(size=(300, 5)) + 9 * np.eye(5)[np.arange(300) % 3]
    adata = ad.AnnData(obsm={"X_scVI": embedding})
    tc.tl.consensus_cluster(adata, use_rep="X_scVI")
    assert adata.obs["consensus"].value_counts().tolist() == [100] * 3


def test_r_color_names_are_accepted(adata):
    adata.uns["label_colors"] = ["grey80", "gold2", "firebrick3"]
    tc.pp.impute_pblr(adata, groupby="label")
    legend = tc.pl.imputed_scatter(adata, "gene1", "gene2", color="label", show=False)[1].get_legend()
    assert [to_hex(patch.get_facecolor()) for patch in legend.get_patches()] == ["#cccccc", "#eec800", "#cd2727"]


def test_mask_var_applies_to_choice_of_cluster_count():
    three_populations = simulate_populations(effect=2.5)
    two_populations = simulate_populations((75, 75), effect=2.5, seed=1)
    adata = ad.AnnData(np.hstack([to_dense(three_populations.X), to_dense(two_populations.X)]))
    tc.tl.consensus_cluster(adata, method="nmf", mask_var=np.arange(400) >= 200)
    assert adata.obs["consensus"].nunique() == 2


@pytest.mark.parametrize("newick", ["((a,b),c);\n", "(('a:1','b)'),c);", "((a[&&NHX:S=x],b[x:1]),c:1[&&NHX:S=y]);"])
def test_newick_with_newlines_quotes_and_comments_is_parsed(newick):
    actual = tc.sim.tree(30, 50, tree=newick, rng=0)
    expected = tc.sim.tree(30, 50, tree="((a:1,b:1):1,c:1);", rng=0)
    np.testing.assert_array_equal(to_dense(actual.X), to_dense(expected.X))


def test_every_reader_accepts_object_from_read_lazy(tmp_path):
    plt.switch_backend("agg")
    adata = tc.sim.trajectory(90, 120, conditions=[tc.sim.Condition(n_genes=5)], batches=2, rng=0)
    adata.raw = adata.copy()
    adata.obsm["X_umap"] = np.random.default_rng(0).normal(size=(90, 2))
    tc.tl.consensus_cluster(adata)
    tc.pp.impute_pblr(adata)
    tc.tl.coexpression(adata, n_top_genes=20)
    adata.write_zarr(tmp_path / "cells.zarr")
    lazy = ad.experimental.read_lazy(tmp_path / "cells.zarr")
    genes = ["gene1", "gene2"]
    for reader in [
        lambda data: tc.get.imputed(data, genes).X,
        lambda data: tc.get.coexpression(data)["zscore"],
        lambda data: tc.get.true_means(data, groupby="branch"),
        lambda data: tc.get.true_markers(data, of="condition")["fold_change"],
        lambda data: tc.get.true_markers(data)["fold_change"],
        tc.get.true_coexpression,
        tc.get.true_dropout,
        lambda data: tc.get.true_abundance(data)["fraction"],
        lambda data: to_dense(tc.sim.redraw(data).X),
        lambda data: to_dense(tc.sim.observe(data, noise=tc.sim.Sequencing(), rng=0, copy=True).layers["observed"]),
        lambda data: tc.metrics.squared_error(data, layer="pblr"),
        lambda data: tc.metrics.gene_correlation(data, mask_var="is_de"),
        lambda data: tc.metrics.ari(data, truth="branch"),
        lambda data: tc.metrics.pos(data, pseudotime="step"),
        lambda data: tc.metrics.lisi(data, use_rep="X_umap"),
        lambda data: tc.metrics.realism(data, data),
        lambda data: tc.tl.benchmark(data, methods="pblr")["value"],
        lambda data: to_dense(tc.pp.impute_pblr(data, groupby="branch", use_raw=True, copy=True).layers["pblr"]),
    ]:
        np.testing.assert_allclose(reader(lazy), reader(adata), rtol=1e-3, atol=1e-5)
    for plot in tc.pl.consensus, tc.pl.cluster_evidence, tc.pl.zeros, tc.pl.coexpression, tc.pl.lineage:
        assert plot(lazy, return_fig=True).axes
    assert tc.pl.imputed_embedding(lazy, genes, return_fig=True).axes
    assert tc.pl.dotplot(lazy, genes, groupby="branch", return_fig=True).axes
    plt.close("all")
