"""The plot of the tree or the trajectory that a simulation was drawn from."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes

from truecounts._io import read_column
from truecounts._io.archive import decode
from truecounts._simulation.ground_truth import get_group_names, read_simulation
from truecounts._simulation.modes import get_edge_length, parse_newick
from truecounts._simulation.params import Branch
from truecounts._simulation.trajectory import order_branches
from truecounts._utils import fill_docstring

from ._colors import DARK_GRAY, GRAY
from ._figure import AxesLike, PanelGrid, PlotResult, choose_scatter_style, escape_mathtext, estimate_text_width
from ._groups import CellGroups

_MAX_CELLS = 3000
_JITTER = 0.13  # In rows.


class _Edge(NamedTuple):
    """The edge from `parent` to `node`. In a list of edges, parents precede their children."""

    node: Hashable
    parent: Hashable | None
    length: float
    group_name: str | None  # None if the edge has no cells.


class _Segment(NamedTuple):
    """The horizontal line of an edge, in data coordinates."""

    start: float
    end: float
    row: float


def _parse_tree_edges(newick: str) -> list[_Edge]:
    root, *descendants = parse_newick(newick).walk()
    edges = [_Edge(id(root), None, 0, None)]
    for node in descendants:
        group_name = node.unquoted_name if node.is_leaf else None
        edges.append(_Edge(id(node), id(node.ancestor), get_edge_length(node), group_name))
    return edges


def _make_branch_edges(branches: Sequence[Branch]) -> list[_Edge]:
    ordered_branches = [branches[index] for index in order_branches(branches)]
    return [_Edge(branch.name, branch.parent, branch.steps, branch.name) for branch in ordered_branches]


def _count_leaves(edges: list[_Edge]) -> int:
    return len({edge.node for edge in edges} - {edge.parent for edge in edges})


def _draw_edges(ax: Axes, edges: list[_Edge]) -> dict[str, _Segment]:
    """Draw the edges as a phylogram with one row for each leaf, and return the segment of each group."""
    children: dict[Hashable, list[Hashable]] = defaultdict(list)
    depths: dict[Hashable, float] = {None: 0.0}
    for edge in edges:
        children[edge.parent].append(edge.node)
        depths[edge.node] = depths[edge.parent] + edge.length

    # The leaves get consecutive rows in depth-first order.
    rows: dict[Hashable, float] = {}
    stack = children[None][::-1]
    while stack:
        node = stack.pop()
        if children[node]:
            stack += children[node][::-1]
        else:
            rows[node] = len(rows)
    ax.set_ylim(len(rows) - 0.5, -0.7)

    for edge in reversed(edges):
        child_rows = [rows[child] for child in children[edge.node]]
        if child_rows:
            rows[edge.node] = (min(child_rows) + max(child_rows)) / 2
            ax.plot([depths[edge.node]] * 2, [min(child_rows), max(child_rows)], color=GRAY, zorder=0)
        ax.plot([depths[edge.parent], depths[edge.node]], [rows[edge.node]] * 2, color=GRAY, zorder=0)
    return {
        edge.group_name: _Segment(depths[edge.parent], depths[edge.node], rows[edge.node])
        for edge in edges
        if edge.group_name is not None
    }


def _draw_tree(ax: Axes, edges: list[_Edge], labels: Mapping[str, str], groups: CellGroups) -> None:
    colors = dict(zip(groups.names, groups.colors, strict=True))
    for name, (_, end, row) in _draw_edges(ax, edges).items():
        ax.plot(end, row, "o", markersize=9, color=colors.get(name, GRAY))
        ax.annotate(labels[name], (end, row), (9, 0), textcoords="offset points", va="center", color=DARK_GRAY)
    ax.set_xlabel("Distance from the root")


def _draw_trajectory(
    ax: Axes, edges: list[_Edge], labels: Mapping[str, str], groups: CellGroups, pseudotime: np.ndarray
) -> None:
    segments = _draw_edges(ax, edges)
    for name, (start, end, row) in segments.items():
        ax.text((start + end) / 2, row - 1.5 * _JITTER, labels[name], ha="center", va="bottom", size="small")
    cells = groups.sample_cells(_MAX_CELLS, rng=0)
    codes = groups.codes[cells]
    group_rows = np.array([segments[name].row for name in groups.names])
    y = group_rows[codes] + np.random.default_rng(0).uniform(-_JITTER, _JITTER, len(cells))
    ax.scatter(pseudotime[cells], y, c=groups.colors[codes], **choose_scatter_style(len(cells)))
    ax.set_xlabel("Pseudotime (steps)")


@fill_docstring()
def lineage(adata: AnnData, *, ax: AxesLike = None, show: bool | None = None, return_fig: bool = False) -> PlotResult:
    """Plot a simulation's tree of groups, or its branches with the cells along them.

    Parameters
    ----------
    adata
        From :func:`truecounts.sim.tree` or :func:`truecounts.sim.trajectory`, or any subset of it.
    {figure}

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.tree(n_cells=90, n_genes=500, tree="((CD4:1,CD8:1):2,B:3);", rng=0)
    >>> ax = tc.pl.lineage(adata, show=False)
    """
    record = read_simulation(adata)
    current_names = get_group_names(adata)
    mode = record.values["mode"]
    if mode not in ("tree", "trajectory"):
        raise ValueError(
            f"`adata` is a {mode!r} simulation, which has no lineage. Use `tc.sim.tree` or `tc.sim.trajectory`."
        )
    arguments = decode(record.params)
    edges = _parse_tree_edges(arguments["tree"]) if mode == "tree" else _make_branch_edges(arguments["branches"])
    edges = [edge._replace(group_name=current_names[edge.group_name]) if edge.group_name else edge for edge in edges]
    groups = CellGroups.from_obs(adata, record.values["label"], "adata")
    unknown_names = [name for name in groups.names if name not in current_names.values()]
    if unknown_names:
        raise ValueError(
            f"obs[{groups.key!r}] contains the labels {unknown_names[:10]}, which are not the simulated groups. "
            "Restore the column with `tc.sim.redraw`."
        )
    sizes = dict(zip(groups.names, np.bincount(groups.codes), strict=True))
    group_names = [edge.group_name for edge in edges if edge.group_name]
    labels = {name: f"{escape_mathtext(name)} (n = {sizes.get(name, 0):,})" for name in group_names}

    n_rows = _count_leaves(edges)
    if mode == "tree":
        grid = PanelGrid.create(ax, 1, (3.2, 0.9 + 0.3 * n_rows), extra_width=estimate_text_width(labels.values()))
        _draw_tree(grid.axes[0], edges, labels, groups)
    else:
        pseudotime = read_column(adata, "obs", "pseudotime", "adata").to_numpy()
        grid = PanelGrid.create(ax, 1, (6, 0.9 + 0.75 * n_rows))
        _draw_trajectory(grid.axes[0], edges, labels, groups, pseudotime)
    grid.axes[0].set_yticks([])
    grid.axes[0].spines["left"].set_visible(False)
    return grid.show_or_return(show, return_fig)
