"""A dot plot of observed or imputed means, and observed detection rates."""

from collections.abc import Mapping

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from truecounts._io import ColumnKeys, check_adata, find_genes, read_counts, to_name_list
from truecounts._stats import compute_group_means, compute_size_factors, log_normalize
from truecounts._utils import fill_docstring

from ._colors import DARK_GRAY, GRAY
from ._expression import ExpressionPair, GeneNames
from ._figure import AxesLike, PanelGrid, PlotResult, add_legend, escape_mathtext, estimate_text_width
from ._groups import CellGroups

_DEFAULT_KEY = "pblr"
_DOT_SPACING = 0.28  # In inches.
_MAX_DOT_AREA = 230  # In square points. The dot of a gene that is detected in every cell nearly fills its square.
_LEGEND_FRACTIONS = 0.1, 0.25, 0.5, 1.0


def _read_observed(
    adata: AnnData, genes: GeneNames, layer: str | None, use_raw: bool | None, input_scale: str
) -> ExpressionPair:
    """Return the observed log expression as its own estimate. Counts are normalized to the median depth."""
    gene_sets = genes.values() if isinstance(genes, Mapping) else [genes]
    gene_names = [gene for gene_set in gene_sets for gene in to_name_list(gene_set)]
    if not gene_names:
        raise ValueError("`genes` is empty. Pass at least one of the `var_names`.")
    counts = read_counts(adata, layer, use_raw, input_scale)
    gene_indices = find_genes(counts.var_names, gene_names)
    columns, column_indices = np.unique(gene_indices, return_inverse=True)
    values = counts.source.open_matrix().take(columns=columns).toarray()[:, column_indices]
    if counts.scale.log_base:
        unit = "log expression"
    elif counts.scale.is_normalized:
        unit = "log(1 + expression)"
        values = np.log1p(counts.scale.inverse_transform(values))
    else:
        unit = "log(1 + normalized count)"
        values = log_normalize(values, compute_size_factors(counts.depth))
    return ExpressionPair(list(counts.var_names[gene_indices]), values, values, [], "Observed", unit)


def _add_gene_set_headings(ax: Axes, set_sizes: Mapping[str, int], n_groups: int, *, rotate: bool) -> None:
    """Separate the gene sets with vertical lines, and write their names above them."""
    edges = np.cumsum([0, *set_sizes.values()]) - 0.5
    ax.vlines(edges[1:-1], -0.6, n_groups - 0.4, color=GRAY, linewidth=0.5)
    top_axis = ax.secondary_xaxis("top")
    centers = (edges[:-1] + edges[1:]) / 2
    top_axis.set_xticks(centers, map(escape_mathtext, set_sizes), rotation=90 if rotate else 0, size="small")
    top_axis.tick_params(length=0)


def _add_size_legend(ax: Axes) -> None:
    handles = [
        Line2D([], [], linestyle="", marker="o", markersize=diameter, markeredgewidth=0, color=GRAY)
        for diameter in np.sqrt(_MAX_DOT_AREA * np.array(_LEGEND_FRACTIONS))
    ]
    add_legend(
        ax,
        handles,
        [f"{fraction:.0%}" for fraction in _LEGEND_FRACTIONS],
        title="Cells with\nobserved counts",
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        labelspacing=0.8,
    )


@fill_docstring()
def dotplot(
    adata: AnnData,
    genes: GeneNames,
    *,
    groupby: ColumnKeys,
    key: str | None = _DEFAULT_KEY,
    layer: str | None = None,
    use_raw: bool | None = False,
    input_scale: str = "auto",
    standard_scale: bool = False,
    cmap: str = "Reds",
    ax: AxesLike = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Draw a dot plot whose colors are observed or imputed means, and whose areas are the observed detection rates.

    `sc.pl.dotplot` on an imputed layer would count every imputed zero as a cell that expresses the gene.

    Parameters
    ----------
    {counts}
    genes
        Names in `var_names`, or a mapping from headings to such names.
    groupby
        Labels in `obs`, one row each.
    key
        The `key_added` of :func:`truecounts.pp.impute_pblr` or :func:`truecounts.pp.denoise`, whose estimates give the
        colors. The observed values give them if `key` is None, if nothing is stored under the default key, or if
        `layer` or `use_raw` is set.
    {source}
    standard_scale
        Divide each gene's means by their maximum.
    cmap
        A matplotlib colormap.
    {figure}

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=200, n_genes=500, rng=0)
    >>> tc.pp.impute_pblr(adata, groupby="group")
    >>> ax = tc.pl.dotplot(adata, ["gene0", "gene1", "gene2"], groupby="group", show=False)
    """
    check_adata(adata)
    has_no_default_result = key == _DEFAULT_KEY and key not in adata.uns and key not in adata.layers
    if key is None or has_no_default_result or layer is not None or use_raw:
        expression = _read_observed(adata, genes, layer, use_raw, input_scale)
    else:
        expression = ExpressionPair.from_imputation(adata, genes, key)
    groups = CellGroups.from_obs(adata, groupby)
    means = compute_group_means(expression.estimated, groups.codes)
    detection_rates = compute_group_means(expression.observed > 0, groups.codes)
    if standard_scale:
        means /= means.max(axis=0).clip(min=1e-12)
    n_groups, n_genes = means.shape

    set_sizes = {}
    if isinstance(genes, Mapping):
        set_sizes = {name: 1 if isinstance(gene_set, str) else len(gene_set) for name, gene_set in genes.items()}
    rotate_headings = any(estimate_text_width([name]) > _DOT_SPACING * size for name, size in set_sizes.items())
    height = _DOT_SPACING * max(n_groups, 5) + estimate_text_width(expression.gene_names) + 0.4
    if rotate_headings:
        height += estimate_text_width(set_sizes)
    grid = PanelGrid.create(
        ax, 1, (_DOT_SPACING * n_genes, height), extra_width=estimate_text_width(groups.names) + 2.6
    )
    (panel,) = grid.axes

    rows, columns = np.indices(means.shape).reshape(2, -1)
    areas = _MAX_DOT_AREA * detection_rates.ravel()
    dots = panel.scatter(columns, rows, areas, means.ravel(), cmap=cmap, vmin=0, edgecolors=DARK_GRAY, linewidths=0.3)
    panel.set_xticks(range(n_genes), map(escape_mathtext, expression.gene_names), rotation=90, style="italic")
    panel.set_yticks(range(n_groups), map(escape_mathtext, groups.names))
    panel.set(xlim=(-0.6, n_genes - 0.4), ylim=(n_groups - 0.4, -0.6))
    panel.spines[:].set_visible(True)
    if set_sizes:
        _add_gene_set_headings(panel, set_sizes, n_groups, rotate=rotate_headings)
    _add_size_legend(panel)
    unit = "scaled by gene" if standard_scale else expression.unit
    label = f"{expression.estimate_title} mean,\n{unit}"
    grid.add_colorbar(dots, label, shrink=min(0.9, 6 / n_groups), aspect=12, fraction=1)
    return grid.show_or_return(show, return_fig)
