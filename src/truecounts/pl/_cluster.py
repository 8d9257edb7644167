"""Plots of the stability of a consensus clustering."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.cluster import hierarchy
from scipy.spatial import distance

from truecounts._cluster.unimodality_test import SIGNIFICANCE_LEVEL
from truecounts._io import Record, read_record
from truecounts._utils import Seed, check_integer, fill_docstring, require_memory

from ._colors import BLUE, GRAY, RED
from ._figure import (
    LINE_HEIGHT,
    AxesLike,
    PanelGrid,
    PlotResult,
    escape_mathtext,
    estimate_text_width,
    format_cell_count,
    remove_frame,
)
from ._groups import CellGroups

_BYTES_PER_CELL_PAIR = 60  # The distances, and matplotlib's copies of the image.
_HEATMAP_SIZE = 4.4  # In inches.
_N_EXTRA_CLUSTERS = 10  # The evidence is drawn up to this many clusters beyond the selected number.
_NMF_TITLES = {"symnmf": "SymNMF", "inmf": "INMF"}


def _read_clustering_record(adata: AnnData, key: str) -> Record:
    return read_record(adata, key, "clustering", obs=[key, f"{key}_confidence"], obsm=f"{key}_runs")


def _compute_consensus_matrix(run_labels: np.ndarray, clusters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the co-association matrix of `run_labels` (cells x runs), and the order of the cells in it.

    The cells are ordered by cluster, and within each cluster by average linkage.
    """
    distances = distance.pdist(run_labels, "hamming")
    order = hierarchy.leaves_list(hierarchy.linkage(distances, "average")) if len(distances) else np.zeros(1, int)
    order = order[np.argsort(clusters[order], kind="stable")]
    return 1 - distance.squareform(distances)[np.ix_(order, order)], order


def _select_nonoverlapping_labels(positions: np.ndarray, min_distance: float) -> list[int]:
    """Return the indices of the increasing `positions` that are at least `min_distance` from the last selected one."""
    selected_indices = [0]
    for index, position in enumerate(positions):
        if position - positions[selected_indices[-1]] >= min_distance:
            selected_indices.append(index)
    return selected_indices


@fill_docstring()
def consensus(
    adata: AnnData,
    *,
    key: str = "consensus",
    color: str | None = None,
    max_cells: int = 800,
    rng: Seed = 0,
    ax: AxesLike = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Plot the consensus matrix: the fraction of runs that assign two cells to the same cluster.

    Solid blocks are stable clusters. Shading between two blocks means that some runs merge them.

    Parameters
    ----------
    {clustered}
    color
        Labels in `obs`, such as known types or batches, to draw above the cells.
    max_cells, rng
        Larger datasets are subsampled to about `max_cells` cells, with rare clusters oversampled.
    {figure}

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=200, n_genes=500, rng=0)
    >>> tc.tl.consensus_cluster(adata)
    >>> ax = tc.pl.consensus(adata, color="group", show=False)
    """
    _read_clustering_record(adata, key)
    clusters = CellGroups.from_obs(adata, key, "key")
    color_groups = None if color is None else CellGroups.from_obs(adata, color, "color")
    cells = clusters.sample_cells(check_integer(max_cells, "max_cells", minimum=2), rng)
    require_memory(_BYTES_PER_CELL_PAIR * len(cells) ** 2, f"A heatmap of {len(cells):,} cells", "Lower `max_cells`.")
    run_labels = np.asarray(adata.obsm[f"{key}_runs"])[cells]
    consensus_matrix, order = _compute_consensus_matrix(run_labels, clusters.codes[cells])
    cells = cells[order]

    extra_width = estimate_text_width(clusters.names) + (color_groups.legend_width if color_groups else 0)
    grid = PanelGrid.create(ax, 1, (_HEATMAP_SIZE, _HEATMAP_SIZE + 0.4), extra_width=extra_width)
    (panel,) = grid.axes
    image = panel.imshow(consensus_matrix, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    remove_frame(panel)
    edges = clusters.compute_edges(cells)
    centers = (edges[:-1] + edges[1:]) / 2
    labeled_clusters = _select_nonoverlapping_labels(centers, len(cells) * LINE_HEIGHT / _HEATMAP_SIZE)
    tick_labels = [escape_mathtext(clusters.names[index]) for index in labeled_clusters]
    panel.set_yticks(centers[labeled_clusters], tick_labels, x=-0.04)
    panel.set(xticks=[], xlabel=format_cell_count(len(cells), adata.n_obs), ylabel=escape_mathtext(key))
    clusters.add_color_strip(panel, cells, (-0.04, 0, 0.03, 1))
    (color_groups or clusters).add_color_strip(panel, cells, (0, 1.01, 1, 0.03))
    if color_groups:
        color_groups.add_legend(panel)
    grid.add_colorbar(image, "Fraction of runs that agree", location="bottom", shrink=0.5, aspect=22)
    return grid.show_or_return(show, return_fig)


def _draw_evidence_curve(ax: Axes, values: np.ndarray, *, min_clusters: int, n_clusters: int, ylabel: str) -> None:
    """Draw `values` against the number of clusters, which starts at `min_clusters`, and mark `n_clusters`."""
    values = np.asarray(values)[: n_clusters + _N_EXTRA_CLUSTERS]
    ax.plot(min_clusters + np.arange(len(values)), values, "o-", color=BLUE, markersize=4, linewidth=1)
    ax.axvline(n_clusters, color=RED, linewidth=1, zorder=0, label=f"K = {n_clusters}, the present level")
    x_max = max(min_clusters + len(values), n_clusters + 1)
    ax.set(xlabel="Number of clusters", ylabel=ylabel, ylim=(0, None), xlim=(0.5, x_max))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))


def _draw_split_support(ax: Axes, record_values: Mapping[str, Any], n_clusters: int) -> None:
    """Draw the support of each split from the root down, and mark the splits that reject unimodality."""
    tree = record_values.get("tree", {})
    # Format 1 has only the merge heights, which can exceed 1 by the term that breaks ties.
    support = np.asarray(tree["support"])[::-1] if tree else np.minimum(record_values["merge_heights"], 1)
    _draw_evidence_curve(
        ax, support, min_clusters=2, n_clusters=n_clusters, ylabel="Fraction of runs that make this split"
    )
    if tree:
        pvalues = np.asarray(tree["pvalues"])[::-1][: n_clusters + _N_EXTRA_CLUSTERS]
        significant = np.flatnonzero(pvalues < SIGNIFICANCE_LEVEL)
        ax.lines[0].set(markerfacecolor="white", markersize=6, label="Not distinct")
        ax.plot(significant + 2, support[significant], "o", color=BLUE, markersize=6, label="Distinct")
    ax.set_ylim(0, 1.08)
    is_noise = n_clusters == 1 and record_values["structure_ratio"] < record_values["noise_ratio"]
    ax.set_title("The cells differ no more than noise" if is_noise else "How far does the evidence go?", size="medium")
    ax.legend(fontsize="small", edgecolor="none")


def _draw_singular_values(ax: Axes, record_values: Mapping[str, Any], n_clusters: int) -> None:
    ylabel = "Singular value of the consensus"
    _draw_evidence_curve(ax, record_values["singular_values"], min_clusters=1, n_clusters=n_clusters, ylabel=ylabel)
    ax.legend(fontsize="small", edgecolor="none")


def _draw_cophenetic_correlations(ax: Axes, record_values: Mapping[str, Any], n_clusters: int) -> None:
    """Draw a bar for each factorization, and highlight those whose consensus was used."""
    selected_name = record_values["winner"]
    colors = [BLUE if selected_name in (name, "mean") else GRAY for name in _NMF_TITLES]
    correlations = [record_values["cophenetic"][name] for name in _NMF_TITLES]
    bars = ax.bar(list(_NMF_TITLES.values()), correlations, 0.6, color=colors)
    ax.bar_label(bars, fmt="%.3f", size="small")
    ax.set(ylabel="Cophenetic correlation", ylim=(0, 1.1))
    ax.set_title(f"K = {n_clusters}, from {_NMF_TITLES.get(selected_name, 'the mean of both')}", size="medium")


def _draw_confidence(ax: Axes, confidences: np.ndarray, clusters: CellGroups) -> None:
    """Draw the median and the central 50% and 90% intervals of each cluster's confidences."""
    for code, color in enumerate(clusters.colors):
        values = confidences[clusters.codes == code]
        if np.isnan(values).all():  # The cluster is outside `restrict_to`.
            continue
        p5, p25, median, p75, p95 = np.percentile(values, [5, 25, 50, 75, 95])
        ax.hlines([code, code], [p5, p25], [p95, p75], color=color, linewidths=[1.2, 6])
        ax.plot(median, code, "o", markersize=6, markerfacecolor="white", markeredgecolor=color)
    sizes = np.bincount(clusters.codes)
    labels = [f"{escape_mathtext(name)} (n = {size:,})" for name, size in zip(clusters.names, sizes, strict=True)]
    ax.set_yticks(range(len(labels)), labels)
    ax.set_title("How certain are the labels?", size="medium")
    ax.set(xlabel="Confidence (median, 50%, 90% of cells)", xlim=(0, 1.04), ylim=(len(labels) - 0.5, -0.5))


@fill_docstring()
def cluster_evidence(
    adata: AnnData, *, key: str = "consensus", ax: AxesLike = None, show: bool | None = None, return_fig: bool = False
) -> PlotResult:
    """Plot the evidence for the number of clusters, K, and the confidence of each cluster's cells.

    For the default method, the first panel shows the fraction of runs that make each further split, and whether a
    density dip separates its two subtrees. For `"snn"` it shows the singular values, and for `"nmf"`, which is given
    K, the cophenetic correlations. The second panel shows `obs[key + "_confidence"]`.

    Parameters
    ----------
    {clustered}
    {figure}

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=200, n_genes=500, rng=0)
    >>> tc.tl.consensus_cluster(adata)
    >>> evidence, confidence = tc.pl.cluster_evidence(adata, show=False)
    """
    record = _read_clustering_record(adata, key)
    clusters = CellGroups.from_obs(adata, key, "key")
    n_clusters = len(clusters.names)
    confidences = np.asarray(adata.obs[f"{key}_confidence"], float)
    panel_size = (3.7, max(3.1, 0.8 + LINE_HEIGHT * n_clusters))
    grid = PanelGrid.create(ax, 2, panel_size, extra_width=estimate_text_width(clusters.names))
    evidence_panel, confidence_panel = grid.axes
    if record.params["method"] == "nmf":
        _draw_cophenetic_correlations(evidence_panel, record.values, n_clusters)
    elif record.params["method"] == "snn":
        _draw_singular_values(evidence_panel, record.values, n_clusters)
    else:
        _draw_split_support(evidence_panel, record.values, n_clusters)
    _draw_confidence(confidence_panel, confidences, clusters)
    return grid.show_or_return(show, return_fig)
