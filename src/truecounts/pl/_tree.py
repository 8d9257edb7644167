"""The plot of a tree of clusters, with the evidence for each split."""

import textwrap
from collections import Counter
from typing import NamedTuple

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from truecounts._cluster.stored_tree import StoredTree
from truecounts._utils import check_integer, fill_docstring

from ._colors import BLUE, DARK_GRAY, GRAY
from ._figure import (
    LINE_HEIGHT,
    AxesLike,
    PanelGrid,
    PlotResult,
    add_legend,
    escape_mathtext,
    estimate_text_width,
    remove_frame,
)

_N_EXTRA_SPLITS = 4
_N_MARKERS = 2
_MAX_NAME_LENGTH = 40
# In inches.
_ROW_HEIGHT = 0.36
_MAX_ANNOTATED_SIZE = 14  # A larger tree is drawn compactly, with markers only beside its tips.
_COMPACT_WIDTH = 4


class _Split(NamedTuple):
    """An internal node of the drawn tree."""

    merge: int  # The index into the merges of the stored tree.
    depth: int
    row: float
    child_rows: list[float]
    separates_clusters: bool  # Whether its cells have more than one label in `obs[key]`.


class _Tip(NamedTuple):
    """A terminal node of the drawn tree. Its row is its index."""

    depth: int
    leaves: list[int]  # The leaves of the stored tree below it.
    markers: list[str]  # Against its sibling.


def _compute_layout(
    stored: StoredTree, leaf_clusters: list[str], markers: list[list[list[str]]], n_tips: int
) -> tuple[list[_Split], list[_Tip]]:
    """Return the splits and tips of the top of the tree, which is drawn down to at most `n_tips` subtrees."""
    first_merge = max(stored.tree.n_leaves - n_tips, 0)
    merges_by_leaves = {
        frozenset(left + right): (merge, left, right)
        for merge, (left, right) in enumerate(stored.tree.iter_subtrees())
        if merge >= first_merge
    }
    splits: list[_Split] = []
    tips: list[_Tip] = []

    def add_subtree(leaves: list[int], depth: int, genes: list[str]) -> float:
        """Add the nodes of a subtree in post-order, and return the row of its root."""
        if frozenset(leaves) not in merges_by_leaves:
            tips.append(_Tip(depth, leaves, genes))
            return len(tips) - 1
        merge, left, right = merges_by_leaves[frozenset(leaves)]
        child_rows = [add_subtree(left, depth + 1, markers[merge][0]), add_subtree(right, depth + 1, markers[merge][1])]
        row = float(np.mean(child_rows))
        clusters = {leaf_clusters[leaf] for leaf in leaves} - {""}
        splits.append(_Split(merge, depth, row, child_rows, separates_clusters=len(clusters) > 1))
        return row

    add_subtree(list(range(stored.tree.n_leaves)), 0, [])
    return splits, tips


def _label_tips(stored: StoredTree, leaf_clusters: list[str], tips: list[_Tip]) -> list[str]:
    """Return a unique label for each tip: its clusters, a number if several tips have the same ones, and its size."""
    names = [stored.name_subtree(tip.leaves, leaf_clusters) or "no cells" for tip in tips]
    names = [textwrap.shorten(name, _MAX_NAME_LENGTH, placeholder=" ...") if ", " in name else name for name in names]
    n_tips = Counter(names)
    n_labeled: Counter[str] = Counter()
    labels = []
    for name, tip in zip(names, tips, strict=True):
        n_labeled[name] += 1
        unique_name = f"{name.removeprefix('part of ')}, part {n_labeled[name]}" if n_tips[name] > 1 else name
        labels.append(f"{unique_name} ({stored.leaf_sizes[tip.leaves].sum():,} cells)")
    return labels


def _draw_split(ax: Axes, split: _Split, *, is_significant: bool, marker_size: float) -> None:
    """Draw the two branches of a split as one line, and its node above all lines."""
    first_row, second_row = split.child_rows
    ax.plot(
        split.depth + np.array([1, 0, 0, 1]),
        [first_row, first_row, second_row, second_row],
        color=DARK_GRAY if split.separates_clusters else GRAY,
        linewidth=1.5 if split.separates_clusters else 1,
    )
    face_color = BLUE if is_significant else "white"
    ax.plot(split.depth, split.row, "o", color=BLUE, markerfacecolor=face_color, markersize=marker_size, zorder=3)


def _annotate_split(ax: Axes, split: _Split, child_markers: list[list[str]], support: float) -> None:
    for row, genes in zip(split.child_rows, child_markers, strict=True):
        text = escape_mathtext(" ".join(genes))
        ax.annotate(text, (split.depth, row), (4, 3), textcoords="offset points", size="x-small", style="italic")
    if np.isfinite(support):
        position = (split.depth, split.row)
        text = f"{support:.0%}"
        ax.annotate(text, position, (-5, -9), textcoords="offset points", size="x-small", ha="right", color=BLUE)


def _add_tree_legend(ax: Axes, key: str) -> None:
    handles = [
        Line2D([], [], color=BLUE, marker="o", linestyle="", markerfacecolor=BLUE),
        Line2D([], [], color=BLUE, marker="o", linestyle="", markerfacecolor="white"),
        Line2D([], [], color=DARK_GRAY),
        Line2D([], [], color=GRAY),
    ]
    labels = ["Distinct", "Not distinct", f"In {escape_mathtext(key)}", "Finer level"]
    add_legend(ax, handles, labels, loc="upper left", bbox_to_anchor=(0, 0), ncols=4)


@fill_docstring()
def cluster_tree(
    adata: AnnData,
    *,
    key: str = "consensus",
    n_clusters: int | None = None,
    gene_symbols: str | None = None,
    ax: AxesLike = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Plot the tree of clusters, with each branch's cells and top markers and each split's evidence.

    Dark branches lead to the clusters of `obs[key]`, and gray ones to finer levels. A filled dot marks a density dip
    between the two subtrees, and a hollow one a cut through a continuum. The percentage beside it is the fraction of
    runs that make that split. A large tree is drawn without percentages, and with markers only beside its tips.

    Parameters
    ----------
    adata
        After :func:`truecounts.tl.consensus_cluster` or :func:`truecounts.tl.test_clusters`.
    key
        The name of that call's results.
    n_clusters
        Draw the tree down to this many clusters. By default, four more than in `obs[key]`.
    gene_symbols
        The column of `var` with the names to show.
    {figure}

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=200, n_genes=500, rng=0)
    >>> tc.tl.consensus_cluster(adata)
    >>> ax = tc.pl.cluster_tree(adata, show=False)
    """
    stored = StoredTree(adata, key)
    leaf_clusters = stored.get_leaf_clusters()
    markers = [[genes[:_N_MARKERS] for genes in pair] for pair in stored.get_markers(gene_symbols)]
    support = stored.get_support()
    if n_clusters is None:
        n_clusters = len(set(leaf_clusters)) + _N_EXTRA_SPLITS
    splits, tips = _compute_layout(stored, leaf_clusters, markers, check_integer(n_clusters, "n_clusters"))
    tip_labels = _label_tips(stored, leaf_clusters, tips)
    tip_depths = [tip.depth for tip in tips]
    max_depth = max(tip_depths)

    marker_texts = [" ".join(genes) for split in splits for genes in markers[split.merge]]
    branch_width = max(0.2 + 0.85 * estimate_text_width(["", *marker_texts]), 0.8)
    width = branch_width * max_depth + 1
    height = _ROW_HEIGHT * len(tips)
    is_annotated = max(width, height) <= _MAX_ANNOTATED_SIZE
    if not is_annotated:
        width = _COMPACT_WIDTH
        height = LINE_HEIGHT * len(tips)
        tip_labels = [f"{label}  {' '.join(tip.markers)}" for label, tip in zip(tip_labels, tips, strict=True)]

    grid = PanelGrid.create(ax, 1, (max(width, 3), height + 0.9), extra_width=estimate_text_width(tip_labels))
    (panel,) = grid.axes
    for split in splits:
        is_significant = stored.is_significant[split.merge]
        _draw_split(panel, split, is_significant=is_significant, marker_size=6 if is_annotated else 3.5)
        if is_annotated:
            _annotate_split(panel, split, markers[split.merge], support[split.merge])
    panel.hlines(range(len(tips)), tip_depths, max_depth + 0.1, color=GRAY, linewidth=0.5, linestyle=":")
    panel.set(xticks=[], xlim=(-0.4, max_depth + 0.1), ylim=(len(tips) - 0.4, -0.8))
    panel.set_yticks(range(len(tips)), map(escape_mathtext, tip_labels))
    panel.yaxis.tick_right()
    remove_frame(panel)
    _add_tree_legend(panel, key)
    return grid.show_or_return(show, return_fig)
