"""The fraction of each cell type in each sample, by condition."""

import numpy as np
import pandas as pd
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from truecounts._utils import fill_docstring
from truecounts._utils.validation import OPEN_UNIT_INTERVAL

from ._colors import BLUE, DARK_GRAY, GRAY, RED
from ._figure import LINE_HEIGHT, AxesLike, PanelGrid, PlotResult, escape_mathtext, estimate_text_width
from ._tables import check_table

_REQUIRED_COLUMNS = ["group", "condition", "log2_fold_change", "fdr"]
_JITTER_WIDTH = 0.36  # In units of the distance between conditions.
_LEVEL_WIDTH = 0.65  # In inches.
_MIN_PANEL_WIDTH = 2.1
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def _draw_samples(ax: Axes, samples: pd.DataFrame, colors: np.ndarray) -> None:
    """Draw a point for each sample, and connect the samples of a donor."""
    donor_paths = [rows[["x", "percent"]].to_numpy() for _, rows in samples.sort_values("x").groupby("donor")]
    paired_paths = [path for path in donor_paths if len(path) > 1]
    ax.scatter(samples["x"], samples["percent"], 16, colors, linewidths=0, alpha=0.85, zorder=2, clip_on=False)
    ax.add_collection(LineCollection(paired_paths, colors=GRAY, linewidths=0.4, zorder=1))
    ax.set_ylim(0, 1.08 * samples["percent"].max())


@fill_docstring()
def abundance(
    table: pd.DataFrame,
    *,
    fdr: float = 0.05,
    ax: AxesLike = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Plot each sample's fraction of cells by condition, with a panel for each group.

    Bars are means, and lines connect the samples of a donor. The fold change above a panel is relative to the unchanged
    types, so a fraction can fall without a change of its own.

    Parameters
    ----------
    table
        From :func:`truecounts.tl.compare_abundance`, or some of its rows.
    fdr
        The samples of a condition with a lower `fdr` are red for an increase, and blue for a decrease.
    {figure}

    Examples
    --------
    >>> import truecounts as tc
    >>> treated = tc.sim.Condition("treated", abundance={"group1": 3})
    >>> adata = tc.sim.groups(n_cells=1200, n_genes=200, conditions=[treated], n_samples=4, rng=0)
    >>> table = tc.tl.compare_abundance(adata, "condition", sample_key="donor", groupby="group")
    >>> axes = tc.pl.abundance(table, show=False)
    """
    check_table(table, _REQUIRED_COLUMNS, "tc.tl.compare_abundance")
    fdr = OPEN_UNIT_INTERVAL.check(fdr, "fdr")
    stored = table.attrs.get("samples")
    if stored is None or not (
        table["group"].isin(stored["groups"]).all()
        and table["condition"].isin(stored["levels"] or [stored["condition_key"]]).all()
    ):
        raise ValueError(
            "`table.attrs['samples']` is missing or has other labels, as after merging, renaming or reading a CSV "
            "file. Pass rows of the result of `tc.tl.compare_abundance`."
        )
    levels = stored["levels"]
    samples = pd.DataFrame({"donor": stored["donors"], "condition": stored["conditions"], "x": stored["conditions"]})
    if levels:
        # A low-discrepancy sequence spreads the donors evenly, and keeps the lines of paired donors parallel.
        samples["x"] += _JITTER_WIDTH * (samples["donor"].factorize()[0] * _GOLDEN_RATIO % 1 - 0.5)

    panels = table.groupby("group", observed=True)
    n_conditions = table["condition"].nunique()
    width = max(_MIN_PANEL_WIDTH, _LEVEL_WIDTH * (len(levels) + 1))
    if n_conditions > 1:
        width = max(width, estimate_text_width(levels) + 1.9)
    rotate_labels = bool(levels) and estimate_text_width(levels) > (width - 0.6) / len(levels)
    height = 2.1 + LINE_HEIGHT * n_conditions + (0.7 * estimate_text_width(levels) if rotate_labels else 0)
    grid = PanelGrid.create(ax, panels.ngroups, (width, height), max_columns=5)
    for panel, (group, rows) in zip(grid.axes, panels, strict=True):
        samples["percent"] = 100 * np.array(stored["fractions"][stored["groups"].index(group)])
        colors = np.full(len(samples), DARK_GRAY, object)
        captions = []
        for row in rows.itertuples():
            if row.fdr < fdr:
                in_condition = samples["condition"] == levels.index(row.condition) if levels else slice(None)
                colors[in_condition] = RED if row.log2_fold_change > 0 else BLUE
            prefix = f"{escape_mathtext(row.condition)}: " if n_conditions > 1 else ""
            captions.append(f"{prefix}log$_2$FC {row.log2_fold_change:+.2f}, FDR {row.fdr:.2g}")
        _draw_samples(panel, samples, colors)
        panel.annotate(
            "\n".join(captions),
            (0.5, 1),
            (0, 3),
            "axes fraction",
            "offset points",
            ha="center",
            va="bottom",
            size="x-small",
        )
        panel.set_title(escape_mathtext(group), size="medium", pad=7 + 1.15 * rcParams["font.size"] * len(captions))
        panel.set_ylabel("Cells (%)")
        if levels:
            means = samples.groupby("condition")["percent"].mean()
            panel.hlines(means, means.index - 0.3, means.index + 0.3, color="black", linewidth=1.2, zorder=3)
            panel.set_xticks(range(len(levels)), map(escape_mathtext, levels))
            for label in panel.get_xticklabels() if rotate_labels else []:
                label.set(rotation=40, ha="right", rotation_mode="anchor")
            panel.set_xlim(-0.5, len(levels) - 0.5)
        else:
            panel.set_xlabel(escape_mathtext(stored["condition_key"]))
    return grid.show_or_return(show, return_fig)
