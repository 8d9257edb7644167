"""The plot of a benchmark's verdicts and metrics."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from truecounts._evaluation import BASELINE
from truecounts._utils import fill_docstring

from ._colors import BLUE, DARK_GRAY, GRAY, RED
from ._figure import AxesLike, PanelGrid, PlotResult, add_legend, escape_mathtext, estimate_text_width
from ._tables import check_table

_REQUIRED_COLUMNS = ["method", "metric", "change", "change_low", "change_high", "outcome", "verdict"]
_METRIC_TITLES = {
    "error_at_zeros": "Error at the zeros",
    "error_at_hidden": "Error at hidden entries",
    "hidden_auroc": "Hidden entries found (AUROC)",
    "error": "Error over all entries",
    "coexpression_error": "Error of correlations",
    "fold_change_error": "Error of fold changes",
    "cluster_ari": "Clusters (ARI)",
    "pseudotime_tau": "Pseudotime (tau)",
    "marker_auroc": "Markers (AUROC)",
    "false_pairs": "False correlations",
    "false_markers": "False markers",
    "false_markers_matched": "False markers, equal depth",
}
_FRACTION_METRICS = "fold_change_error", "false_pairs", "false_markers", "false_markers_matched"
_MIN_FRACTION_LIMIT = 0.1  # On a shorter axis, a negligible change of a fraction would look large.
_MAX_LIMIT_RATIO = 3  # The axis extends to at most this multiple of the largest change that is not "worse".
# The color and marker of each outcome. The markers distinguish them in grayscale.
_OUTCOME_STYLES = {"better": (BLUE, "o"), "same": (GRAY, "s"), "worse": (RED, "X")}


def _check_unique_metrics(table: pd.DataFrame) -> None:
    duplicates = table[table.duplicated(["method", "metric"])]
    if len(duplicates):
        method, metric = duplicates[["method", "metric"]].iloc[0]
        raise ValueError(f"`table` repeats the metric {metric!r} of method {method!r}. Plot one benchmark at a time.")


def _compute_axis_limit(metric: str, rows: pd.DataFrame) -> float:
    """Return the half-width of the x-axis. A much worse method is clipped, so that it does not compress the others."""
    extents = np.maximum(rows["change_low"].abs(), rows["change_high"].abs())
    limit = extents.max()
    other_extents = extents[(rows["outcome"] != "worse") & (extents > 0)]
    if len(other_extents):
        limit = min(limit, _MAX_LIMIT_RATIO * other_extents.max())
    return np.fmax(1.1 * limit, _MIN_FRACTION_LIMIT if metric in _FRACTION_METRICS else 1e-6)


def _draw_metric(ax: Axes, metric: str, rows: pd.DataFrame, methods: list[str]) -> None:
    """Draw each method's change in one metric. A change beyond the axis is drawn at the edge, with its value."""
    rows = rows[rows["outcome"].isin(list(_OUTCOME_STYLES))]
    limit = _compute_axis_limit(metric, rows)
    for row in rows.itertuples():
        color, marker = _OUTCOME_STYLES[row.outcome]
        x = np.clip(row.change, -limit, limit)
        y = methods.index(row.method)
        ax.hlines(y, row.change_low, row.change_high, color=color, linewidth=1.5)
        ax.plot(x, y, marker=marker, color=color, markersize=7, markeredgewidth=0, clip_on=False)
        if x != row.change:
            text = f"{row.change:+.0%}" if metric in _FRACTION_METRICS else f"{row.change:+.2g}"
            ax.text(0.88 * x, y, text, ha="right" if x > 0 else "left", va="center", size="x-small", color=color)
    ax.axvline(0, color=DARK_GRAY, linestyle=":", linewidth=0.8, zorder=0)
    ax.set_title(_METRIC_TITLES.get(metric, escape_mathtext(metric)), size="medium")
    ax.set(xlim=(-limit, limit), ylim=(len(methods) - 0.5, -0.5), yticks=range(len(methods)), yticklabels=[])
    ax.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    if metric in _FRACTION_METRICS:
        ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))


@fill_docstring()
def benchmark(
    table: pd.DataFrame, *, ax: AxesLike = None, show: bool | None = None, return_fig: bool = False
) -> PlotResult:
    """Plot each method's verdict, and each metric's change from no imputation, with its 95% interval.

    Parameters
    ----------
    table
        The result of :func:`truecounts.tl.benchmark`, or some of its rows.
    {figure}

    Examples
    --------
    >>> import truecounts as tc
    >>> table = tc.tl.benchmark(tc.sim.groups(n_cells=200, n_genes=300, rng=0), methods="pblr")
    >>> axes = tc.pl.benchmark(table, show=False)
    """
    check_table(table, _REQUIRED_COLUMNS, "tc.tl.benchmark")
    _check_unique_metrics(table)
    verdicts = table.drop_duplicates("method")
    methods = list(verdicts["method"])
    metrics = list(table["metric"].unique())
    method_labels = [
        "no imputation" if row.method == BASELINE else f"{escape_mathtext(row.method)}: {row.verdict}"
        for row in verdicts.itertuples()
    ]
    n_columns = min(len(metrics), 3 if len(metrics) in (5, 6, 9) else 4)
    grid = PanelGrid.create(
        ax,
        len(metrics),
        (2.2, 0.75 + 0.25 * len(methods)),
        max_columns=n_columns,
        extra_width=estimate_text_width(method_labels) + 1.2,
    )
    for panel, metric in zip(grid.axes, metrics, strict=True):
        _draw_metric(panel, metric, table[table["metric"] == metric], methods)
    # The arrangement of the user's axes is unknown, so each of them gets the labels.
    for panel in grid.axes[::n_columns] if grid.owns_figure else grid.axes:
        panel.set_yticklabels(method_labels, size="medium")
    handles = [Line2D([], [], color=color, marker=marker, linestyle="") for color, marker in _OUTCOME_STYLES.values()]
    outcome_labels = ["better", "slight or\nuncertain", "worse"]
    add_legend(grid.axes[n_columns - 1], handles, outcome_labels, loc="upper left", bbox_to_anchor=(1, 1))
    return grid.show_or_return(show, return_fig)
