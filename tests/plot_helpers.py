"""Helpers for the tests of `pl`, which read the artists of a plot and compare them with the AnnData."""

import numpy as np
from matplotlib.text import Text

import truecounts as tc

GENES = ["gene3", "gene1", "gene40"]
# Invalid mathtext, a label that legends hide by default, and non-ASCII characters.
SPECIAL_LABELS = [r"$\bad$ a/b", "_hidden", "Müller β"]


def run_analysis(adata, **impute_options):
    """Add an embedding, a clustering, an imputed layer and co-expression to `adata`, and return it."""
    adata.obsm["X_umap"] = np.random.default_rng(0).normal(size=(adata.n_obs, 2))
    tc.tl.consensus_cluster(adata)
    tc.pp.impute_pblr(adata, groupby="group", **impute_options)
    tc.tl.coexpression(adata, groupby="group")
    return adata


def render_texts(figure):
    """Render `figure` and return its texts. Rendering raises on invalid mathtext, and warns if the layout collapses."""
    figure.canvas.draw()
    return {text.get_text().replace(r"\$", "$") for text in figure.findobj(Text)}
