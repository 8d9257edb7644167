"""The plot of power curves."""

import pandas as pd
from matplotlib.ticker import FuncFormatter, MaxNLocator

from truecounts._utils import check_choice, fill_docstring

from ._colors import BLUE, DARK_GRAY, GRAY, GREEN, ORANGE, PURPLE, RED
from ._figure import AxesLike, PanelGrid, PlotResult, add_legend
from ._tables import check_table

_DESIGN_LABELS = {
    "n_samples": "Samples of each condition",
    "cells_per_sample": "Cells in a sample",
    "depth": "Molecules in a cell",
    "fold_change": "Fold change",
}
_LEGEND_FORMATS = {
    "n_samples": "{:,.0f} samples",
    "cells_per_sample": "{:,.0f} cells",
    "depth": "depth {:,.0f}",
    "fold_change": "{:g}-fold",
}
_REQUIRED_COLUMNS = [*_DESIGN_LABELS, "power", "power_low", "power_high", "fdr"]
_COLORS = BLUE, ORANGE, GREEN, RED, PURPLE, DARK_GRAY
_LINE_STYLES = "-", "--", ":", "-."
_TARGET_POWER = 0.8  # The conventional target, which is drawn as a reference line.


@fill_docstring()
def power(
    table: pd.DataFrame,
    *,
    x: str = "n_samples",
    ax: AxesLike = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Plot the power of each design with its confidence interval, and the realized against the nominal FDR.

    Parameters
    ----------
    table
        From :func:`truecounts.sim.power`.
    x
        A column of the design, or `"cost"`, for which the curves run over `n_samples`.
    {figure}

    Examples
    --------
    >>> import truecounts as tc
    >>> pilot = tc.sim.single(n_cells=300, n_genes=200, n_samples=4, noise=None, rng=0)
    >>> table = tc.sim.power(tc.sim.fit(pilot, sample_key="sample"), cells_per_sample=[50, 500])
    >>> power, fdr = tc.pl.power(table, show=False)
    """
    check_table(table, _REQUIRED_COLUMNS, "tc.sim.power")
    check_choice(x, [name for name in [*_DESIGN_LABELS, "cost"] if name in table], "x")
    # There is one curve for each combination of the other design columns that vary.
    x_design_column = "n_samples" if x == "cost" else x
    curve_columns = [name for name in _DESIGN_LABELS if name != x_design_column and table[name].nunique() > 1]
    table = table.sort_values(x)
    curves = table.groupby(curve_columns) if curve_columns else [((), table)]

    grid = PanelGrid.create(ax, 2, (3.5, 3.1), extra_width=0.9 * len(curve_columns) + 0.4)
    power_panel, fdr_panel = grid.axes
    handles = []
    labels = []
    for index, (curve_values, rows) in enumerate(curves):
        color = _COLORS[index % len(_COLORS)]
        linestyle = _LINE_STYLES[index // len(_COLORS) % len(_LINE_STYLES)]
        power_panel.fill_between(rows[x], rows["power_low"], rows["power_high"], color=color, alpha=0.15, linewidth=0)
        handles += power_panel.plot(rows[x], rows["power"], marker="o", markersize=4, color=color, linestyle=linestyle)
        fdr_panel.plot(rows[x], rows["fdr"], marker="o", markersize=4, color=color, linestyle=linestyle)
        design = zip(curve_columns, curve_values, strict=True)
        labels.append(", ".join(_LEGEND_FORMATS[name].format(value) for name, value in design))

    xlabel = _DESIGN_LABELS.get(x, "Cost")
    power_panel.axhline(_TARGET_POWER, color=GRAY, linewidth=0.8, zorder=0)
    power_panel.set(xlabel=xlabel, ylabel="Power", ylim=(0, 1.02))
    nominal_fdrs = table["nominal_fdr"].unique() if "nominal_fdr" in table else []
    for nominal_fdr in nominal_fdrs:
        fdr_panel.axhline(nominal_fdr, color=DARK_GRAY, linewidth=0.8, linestyle="--", zorder=0)
        fdr_panel.text(
            1.01,
            nominal_fdr,
            "nominal",
            transform=fdr_panel.get_yaxis_transform(),
            va="center",
            size="small",
            rotation=90,
        )
    max_fdr = max(1.1 * table["fdr"].max(), 2 * max(nominal_fdrs, default=0.025))
    fdr_panel.set(xlabel=xlabel, ylabel="Realized false discovery rate", ylim=(0, max_fdr))
    for panel in grid.axes:
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=x != "fold_change"))
        panel.yaxis.set_major_formatter(FuncFormatter(lambda fraction, _: f"{100 * fraction:g}%"))
    if curve_columns:
        add_legend(fdr_panel, handles, labels, loc="upper left", bbox_to_anchor=(1.05, 1))
    return grid.show_or_return(show, return_fig)
