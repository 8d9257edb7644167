"""Checks that every plot of an analyzed AnnData must pass."""

from functools import partial

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pytest
from plot_helpers import GENES, SPECIAL_LABELS, render_texts, run_analysis

import truecounts as tc


def make_plot_functions(genes):
    return {
        "consensus": partial(tc.pl.consensus, color="group"),
        "cluster_evidence": tc.pl.cluster_evidence,
        "zeros": tc.pl.zeros,
        "imputed_embedding": partial(tc.pl.imputed_embedding, genes=genes),
        "imputed_scatter": partial(tc.pl.imputed_scatter, x=genes[0], y=genes[1], color="group"),
        "imputed_heatmap": partial(tc.pl.imputed_heatmap, genes=genes, groupby="group"),
        "dotplot": partial(tc.pl.dotplot, genes={genes[0]: genes[:2], "other": genes[2]}, groupby="group"),
        "coexpression": partial(tc.pl.coexpression, genes=genes),
    }


PLOT_FUNCTIONS = make_plot_functions(GENES)


@pytest.fixture(scope="module")
def special_adata(tmp_path_factory):
    """Return 30 cells with special characters in their names, read from a file, with a lazy layer."""
    gene_names = [r"$\no$", "a/b", "β", *(f"gene{number}" for number in range(3, 200))]
    params = tc.sim.Params(mean_shape=3, outlier_prob=0)
    adata = tc.sim.groups(sizes=dict.fromkeys(SPECIAL_LABELS, 10), var_names=gene_names, params=params, rng=0)
    run_analysis(adata, lazy=True)
    layer = adata.layers.pop("pblr")
    path = tmp_path_factory.mktemp("plots") / "special.h5ad"
    adata.write_h5ad(path)
    adata = anndata.read_h5ad(path)
    adata.layers["pblr"] = layer.map_blocks(lambda _: pytest.fail("The lazy layer was computed."), meta=layer._meta)
    return adata


@pytest.mark.parametrize("name", PLOT_FUNCTIONS)
def test_plot_supports_few_cells_special_characters_and_a_lazy_layer(special_adata, name):
    uns_keys = set(special_adata.uns)
    plot = make_plot_functions(list(special_adata.var_names[:3]))[name]
    texts = render_texts(plot(special_adata, return_fig=True))
    if name in ("consensus", "imputed_scatter", "imputed_heatmap", "dotplot"):
        assert set(SPECIAL_LABELS) <= texts
    if name.startswith(("imputed", "dotplot", "coexpression")):
        assert any(r"$\no$" in text for text in texts)
    assert set(special_adata.uns) == uns_keys


@pytest.mark.parametrize("name", [name for name in PLOT_FUNCTIONS if name != "dotplot"])
def test_missing_result_names_its_function_and_opens_no_figure(name):
    adata = tc.sim.groups(30, 50, rng=0)
    adata.obsm["X_umap"] = np.zeros((30, 2))
    with pytest.raises(KeyError, match=r"Run `tc\."):
        PLOT_FUNCTIONS[name](adata)
    assert not plt.get_fignums()


@pytest.mark.parametrize("case", ["one cluster", "view of three cells", "backed", "masked", "raw"])
def test_plots_support_edge_cases(adata, case, tmp_path):
    if case == "one cluster":
        tc.tl.consensus_cluster(adata, n_clusters=1)
    elif case == "view of three cells":
        adata = adata[:3, :50]
    elif case == "backed":
        adata.write_h5ad(tmp_path / "cells.h5ad")
        adata = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    elif case == "masked":
        tc.pp.impute_pblr(adata, groupby="group", mask_var=adata.var_names.isin(GENES[:1]))
    else:
        adata.raw = adata.copy()
        adata = adata[:, :50].copy()
        adata.X = -adata.X
        tc.pp.impute_pblr(adata, groupby="group", use_raw=True)
    for plot in PLOT_FUNCTIONS.values():
        figure = plot(adata, return_fig=True)
        assert all(np.isfinite(ax.viewLim.bounds).all() for ax in figure.axes)
        assert figure.axes[0].has_data()
    if adata.isbacked:
        adata.file.close()
