"""Heatmaps of estimated and true correlations between genes."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Literal

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from scipy.cluster import hierarchy
from scipy.spatial import distance

from truecounts._coexpression.significance import find_significant_pairs
from truecounts._coexpression.stored_result import StoredCoexpression
from truecounts._io import find_genes, find_record_keys, read_labels
from truecounts._utils import check_integer, fill_docstring
from truecounts.get import true_coexpression

from ._colors import DARK_GRAY
from ._figure import LINE_HEIGHT, AxesLike, PanelGrid, PlotResult, escape_mathtext, estimate_text_width

_MAX_LABELED_GENES = 60  # The names of more genes are illegible.
_N_TOP_PARTNERS = 5  # Genes are ranked by the sum over this many partners, so that modules precede isolated pairs.


def _read_results(adata: AnnData, key: str | Sequence[str] | Mapping[str, str]) -> dict[str, StoredCoexpression]:
    """Return the results that `key` names, under the titles of their panels."""
    if isinstance(key, str):
        stored = StoredCoexpression(adata, key)
        return {f"Estimate ({stored.record.params['method']})": stored}
    keys_by_title = key if isinstance(key, Mapping) else {name: name for name in key}
    if not keys_by_title:
        raise ValueError(f"key={key!r} is empty. Name at least one result of `tc.tl.coexpression`.")
    return {title: StoredCoexpression(adata, name) for title, name in keys_by_title.items()}


def _compute_true_correlations(stored: StoredCoexpression, genes: np.ndarray) -> np.ndarray:
    """Return the simulation's correlations among `genes`, for the cells and on the scale of the estimate."""
    adata = stored.adata
    params = stored.record.params
    if "group" in params:
        cell_mask = stored.record.cell_arrays.get("used")
        if cell_mask is None:  # Format 1 does not store the cells.
            groups = read_labels(adata, params["groupby"])
            cell_mask = np.take(groups.names, groups.codes) == params["group"]
        adata = adata[cell_mask]
        if not adata.n_obs:
            raise ValueError(
                f"`adata` has none of the cells of group={params['group']!r} that key={stored.key!r} was estimated "
                "from, so their true correlations are unknown. Pass `truth=False`."
            )
    scale: Literal["latent", "copula"] = "latent" if params["method"] == "latent" else "copula"
    return true_coexpression(adata, adata.var_names[genes], scale=scale).to_numpy()


def _find_tested_genes(adata: AnnData, genes: Sequence[str], tested_genes: np.ndarray) -> np.ndarray:
    """Return the indices of `genes` in `adata.var`, and reject those that were not tested."""
    gene_indices = find_genes(adata.var_names, genes)
    untested_names = list(adata.var_names[np.setdiff1d(gene_indices, tested_genes)])
    if untested_names:
        raise KeyError(
            f"`genes` contains {untested_names[:10]}, which were not tested. "
            "Include them in `mask_var` of `tc.tl.coexpression`."
        )
    return gene_indices


def _select_top_genes(stored: StoredCoexpression, genes: np.ndarray, n_genes: int, *, truth: bool) -> np.ndarray:
    """Return the `n_genes` of `genes` with the strongest evidence of correlation, ordered by average linkage."""
    correlations = _compute_true_correlations(stored, genes) if truth else stored.read_correlations(genes)
    # The largest estimates belong to rarely detected genes and are mostly noise, so z-scores are preferred.
    evidence = np.abs(stored.read_zscores(genes) if stored.has_zscores and not truth else correlations)
    np.fill_diagonal(evidence, 0)
    scores = np.sort(evidence, axis=1)[:, -_N_TOP_PARTNERS:].sum(axis=1)
    top_indices = np.argsort(-scores, kind="stable")[:n_genes]
    linkage = hierarchy.linkage(distance.pdist(correlations[np.ix_(top_indices, top_indices)]), "average")
    return genes[top_indices[hierarchy.leaves_list(linkage)]]


def _mark_significant_pairs(ax: Axes, stored: StoredCoexpression, genes: np.ndarray) -> None:
    """Draw a dot on each significant pair of `genes`. The FDR is controlled over all tested pairs."""
    is_significant = find_significant_pairs(stored.read_zscores(stored.tested_genes))
    indices = np.searchsorted(stored.tested_genes, genes)
    rows, columns = np.nonzero(is_significant[np.ix_(indices, indices)])
    ax.scatter(columns, rows, s=2, color=DARK_GRAY, linewidths=0)


@fill_docstring()
def coexpression(
    adata: AnnData,
    genes: Sequence[str] | None = None,
    *,
    key: str | Sequence[str] | Mapping[str, str] = "coexpression",
    truth: bool | None = None,
    n_genes: int = 30,
    ax: AxesLike = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Plot heatmaps of co-expression: one or several estimates, and for a simulation the truth beside them.

    The truth is on the scale of the first estimate. A dot marks a pair that is significant at 5% FDR.

    Parameters
    ----------
    adata
        After :func:`truecounts.tl.coexpression`.
    genes
        Tested genes, in the order to draw them. By default the most clearly correlated in the first panel.
    key
        The `key_added` of one or several such calls, or a mapping from titles to them.
    truth
        Whether to start with :func:`truecounts.get.true_coexpression`, for the cells of the first estimate.
        By default, if `adata` is a simulation.
    n_genes
        The number of genes to select if `genes` is None.
    {figure}

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.single(n_cells=300, n_genes=100, coexpression=[tc.sim.Module(10, 0.7)], rng=0)
    >>> tc.tl.coexpression(adata)
    >>> truth, estimate = tc.pl.coexpression(adata, show=False)
    """
    results = _read_results(adata, key)
    first_result = next(iter(results.values()))
    if truth is None:
        truth = bool(find_record_keys(adata, "simulation"))
    tested_genes = reduce(np.intersect1d, [stored.tested_genes for stored in results.values()])
    if genes is not None:
        gene_indices = _find_tested_genes(adata, genes, tested_genes)
    elif len(tested_genes) < 2:
        raise ValueError(
            f"A heatmap needs two genes, but {len(tested_genes)} were tested in every result of key={key!r}. "
            "Compute the results with the same `mask_var`."
        )
    else:
        n_genes = check_integer(n_genes, "n_genes", minimum=2)
        gene_indices = _select_top_genes(first_result, tested_genes, n_genes, truth=truth)
    heatmaps = [("Truth", _compute_true_correlations(first_result, gene_indices))] if truth else []
    heatmaps += [(title, stored.read_correlations(gene_indices)) for title, stored in results.items()]

    has_labels = len(gene_indices) <= _MAX_LABELED_GENES
    labels = [escape_mathtext(name) for name in adata.var_names[gene_indices]] if has_labels else []
    size = max(2.6, 0.7 * LINE_HEIGHT * len(labels))
    label_width = 0.85 * estimate_text_width([*labels, ""])
    grid = PanelGrid.create(
        ax, len(heatmaps), (size, size + label_width + 0.4), max_columns=len(heatmaps), extra_width=label_width + 0.9
    )
    for panel, (title, correlations) in zip(grid.axes, heatmaps, strict=True):
        image = panel.imshow(correlations, cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest")
        panel.set_xticks(range(len(labels)), labels, rotation=90, style="italic", size="x-small")
        panel.set(title=escape_mathtext(title), yticks=[], xlabel="" if labels else f"{len(gene_indices):,} genes")
        panel.spines[:].set_visible(True)
        panel.tick_params(length=0)
    for panel, stored in zip(grid.axes[-len(results) :], results.values(), strict=True):
        if stored.has_zscores and has_labels:
            _mark_significant_pairs(panel, stored, gene_indices)
    grid.axes[0].set_yticks(range(len(labels)), labels, style="italic", size="x-small")
    grid.add_colorbar(image, "Correlation", ticks=[-1, -0.5, 0, 0.5, 1])
    return grid.show_or_return(show, return_fig)
