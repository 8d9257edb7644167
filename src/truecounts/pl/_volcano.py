"""Volcano plots of differential expression."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from truecounts._io import to_name_list
from truecounts._utils import check_integer, fill_docstring
from truecounts._utils.validation import OPEN_UNIT_INTERVAL

from ._colors import BLUE, DARK_GRAY, GRAY, RED
from ._figure import AxesLike, PanelGrid, PlotResult, escape_mathtext
from ._tables import check_table

_REQUIRED_COLUMNS = ["group", "gene", "condition", "log2_fold_change", "pvalue", "fdr"]
_MIN_PVALUE = 1e-300
# In fractions of the panel.
_LABEL_SPACING = 0.065
_LABEL_RANGE = 0.04, 0.9
_CHARACTER_WIDTH = 0.021
_MAX_MARGIN = 0.27


def _spread_positions(targets: np.ndarray) -> np.ndarray:
    """Return heights near the descending `targets` that are far enough apart for labels."""
    lowest, highest = _LABEL_RANGE
    offsets = np.arange(len(targets)) * min(_LABEL_SPACING, (highest - lowest) / max(len(targets), 1))
    return np.minimum.accumulate((targets + offsets).clip(lowest + offsets.max(initial=0), highest)) - offsets


def _add_labels(ax: Axes, rows: pd.DataFrame, margin: float) -> None:
    """Name the genes in a column at each side of the panel, with a line to each point."""
    is_up = rows["log2_fold_change"] > 0
    for in_side, x, alignment, anchor in (~is_up, margin, "right", 1), (is_up, 1 - margin, "left", 0):
        side = rows[in_side].sort_values("height", ascending=False)
        heights = _spread_positions(side["height"].to_numpy() / ax.get_ylim()[1])
        for row, height in zip(side.itertuples(), heights, strict=True):
            ax.annotate(
                escape_mathtext(row.gene),
                (row.log2_fold_change, row.height),
                (x, height),
                textcoords="axes fraction",
                ha=alignment,
                va="center",
                size="x-small",
                style="italic",
                arrowprops={"arrowstyle": "-", "color": GRAY, "linewidth": 0.4, "shrinkA": 0, "relpos": (anchor, 0.5)},
            )


def _draw_panel(ax: Axes, rows: pd.DataFrame, fdr: float, labeled_rows: pd.DataFrame, max_height: float) -> None:
    effects = rows["log2_fold_change"]
    is_significant = rows["fdr"] < fdr
    is_down = is_significant & (effects < 0)
    is_up = is_significant & (effects > 0)
    for mask, color, size in (~is_significant, GRAY, 4), (is_down, BLUE, 8), (is_up, RED, 8):
        ax.scatter(effects[mask], rows["height"][mask], size, color, linewidths=0, rasterized=True)
    ax.text(0.02, 1, f"{is_down.sum():,} down", color=BLUE, transform=ax.transAxes, va="top", size="small")
    ax.text(0.98, 1, f"{is_up.sum():,} up", color=RED, ha="right", transform=ax.transAxes, va="top", size="small")

    max_length = max((len(str(gene)) for gene in labeled_rows["gene"]), default=0)
    margin = min(0.02 + _CHARACTER_WIDTH * max_length, _MAX_MARGIN)
    if is_significant.any():
        threshold = rows["height"][is_significant].min()
        ax.axhline(threshold, margin, 1 - margin, color=DARK_GRAY, linewidth=0.5, linestyle="--", zorder=0)
    x_limit = (effects.abs().max() or 1) / (0.94 - 2 * margin)
    ax.set(xlim=(-x_limit, x_limit), ylim=(0, 1.14 * max(max_height, 2)))
    ax.set(xlabel="log$_2$ fold change", ylabel="$-$log$_{10}$ p-value")
    _add_labels(ax, labeled_rows, margin)


@fill_docstring()
def volcano(
    table: pd.DataFrame,
    *,
    fdr: float = 0.05,
    n_genes: int = 10,
    genes: str | Sequence[str] | None = None,
    ax: AxesLike = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Plot each gene's p-value against its fold change, with a panel for each group and condition.

    Parameters
    ----------
    table
        From :func:`truecounts.tl.compare_expression`, or some of its rows.
    fdr
        Genes with a lower `fdr` are colored and counted. A dashed line marks the least significant of them.
    n_genes
        The number of the most significant genes to name in each panel.
    genes
        Name these genes instead, whether or not they are significant.
    {figure}

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=1200, n_genes=500, conditions=[tc.sim.Condition("treated")], n_samples=4, rng=0)
    >>> table = tc.tl.compare_expression(adata, "condition", sample_key="donor", groupby="group")
    >>> axes = tc.pl.volcano(table, show=False)
    """
    check_table(table, _REQUIRED_COLUMNS, "tc.tl.compare_expression")
    fdr = OPEN_UNIT_INTERVAL.check(fdr, "fdr")
    n_genes = check_integer(n_genes, "n_genes", minimum=0)
    gene_names = to_name_list(genes)
    unknown_genes = [gene for gene in gene_names if not (table["gene"] == gene).any()]
    if unknown_genes:
        raise KeyError(f"`genes`: {unknown_genes} have no row in `table`. They are misspelled, or were not tested.")

    table = table.assign(height=-np.log10(np.maximum(table["pvalue"].to_numpy(float), _MIN_PVALUE)))
    panels = table.groupby(["condition", "group"], observed=True)
    has_several_conditions = table["condition"].nunique() > 1
    grid = PanelGrid.create(ax, panels.ngroups, (3.3, 3.1))
    for panel, ((condition, group), rows) in zip(grid.axes, panels, strict=True):
        if genes is None:
            labeled_rows = rows[rows["fdr"] < fdr].nsmallest(n_genes, "pvalue")
        else:
            labeled_rows = rows[rows["gene"].isin(gene_names)]
        _draw_panel(panel, rows, fdr, labeled_rows, table["height"].max())
        panel.set_title(escape_mathtext(f"{group}: {condition}" if has_several_conditions else group), size="medium")
    return grid.show_or_return(show, return_fig)
