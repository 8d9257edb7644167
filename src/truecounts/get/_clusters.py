"""A tree of clusters as a table."""

import pandas as pd
from anndata import AnnData

from truecounts._cluster.stored_tree import StoredTree
from truecounts._utils import fill_docstring

_COLUMNS = {
    "n_clusters": int,
    "left": str,
    "right": str,
    "n_left": int,
    "n_right": int,
    "support": float,
    "pvalue": float,
    "distinct": bool,
    "in_level": bool,
    "markers": str,
}


@fill_docstring()
def cluster_tree(adata: AnnData, *, key: str = "consensus", gene_symbols: str | None = None) -> pd.DataFrame:
    """Return the splits of a tree of clusters from the top down, with the evidence for each.

    Parameters
    ----------
    adata
        After :func:`truecounts.tl.consensus_cluster` or :func:`truecounts.tl.test_clusters`.
    key
        The name of that call's results.
    gene_symbols
        The column of `var` with the names of the markers.

    Returns
    -------
    A row for each split, so none if there is one leaf:

    `n_clusters`
        The level at which it appears, for :func:`truecounts.tl.cut_clusters`.
    `left`, `right`, `n_left`, `n_right`
        The clusters of `obs[key]` on each side, and their cells.
    `support`
        The fraction of runs that separate a cell of one side from a cell of the other. Missing for tested labels.
    `pvalue`, `distinct`
        Whether a dip in density separates the sides where they come closest, at p < 0.01. Otherwise the split is a cut
        through a continuum, which may still be useful, or there are too few cells to tell. The p-values of a consensus
        are adjusted for the false discovery rate among the splits of one recursive step.
    `in_level`
        Whether `obs[key]` makes this split.
    `markers`
        The top genes of the left side, `" | "`, and those of the right.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=300, n_genes=1000, coexpression=False, rng=0)
    >>> tc.tl.consensus_cluster(adata)
    >>> tc.get.cluster_tree(adata)["distinct"].sum()
    np.int64(2)
    """
    stored = StoredTree(adata, key)
    leaf_clusters = stored.get_leaf_clusters()
    support = stored.get_support()
    markers = stored.get_markers(gene_symbols)
    rows = []
    for merge, (left, right) in enumerate(stored.tree.iter_subtrees()):
        row = {
            "n_clusters": stored.tree.n_leaves - merge,
            "left": stored.name_subtree(left, leaf_clusters),
            "right": stored.name_subtree(right, leaf_clusters),
            "n_left": stored.leaf_sizes[left].sum(),
            "n_right": stored.leaf_sizes[right].sum(),
            "support": support[merge],
            "pvalue": stored.pvalues[merge],
            "distinct": stored.is_significant[merge],
            "in_level": len({leaf_clusters[leaf] for leaf in left + right} - {""}) > 1,
            "markers": " | ".join(map(", ".join, markers[merge])) if any(markers[merge]) else "",
        }
        rows.append(row)
    return pd.DataFrame(rows[::-1], columns=list(_COLUMNS)).astype(_COLUMNS)
