"""The plot that compares simulated data with reference data."""

from collections.abc import Mapping
from itertools import cycle, islice

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter

from truecounts._utils import Seed, fill_docstring
from truecounts.metrics import realism_summaries

from ._colors import BLUE, GRAY, GREEN, ORANGE, PURPLE, RED
from ._figure import AxesLike, PanelGrid, PlotResult, add_legend, choose_scatter_style, estimate_text_width

_SUMMARY_LABELS = {
    "gene_mean": "Mean count of a gene",
    "gene_variance": "Variance of a gene",
    "gene_detection": "Fraction of cells with a gene",
    "gene_correlation": "Correlation of two genes",
    "cell_depth": "Counts in a cell",
    "cell_detection": "Fraction of genes in a cell",
    "cell_correlation": "Correlation of two cells",
}
_LOG_SCALE_SUMMARIES = "gene_mean", "gene_variance", "cell_depth"
_SIMULATION_COLORS = BLUE, RED, GREEN, PURPLE, ORANGE
_N_COLUMNS = 4
_MIN_BINS = 8
_MAX_BINS = 40
_MIN_DECADES = 1.7  # A shorter log axis has too few powers of ten, and gets ticks between them.


def _draw_histograms(ax: Axes, samples: list[np.ndarray], colors: list[str], *, log_scale: bool) -> None:
    """Draw the first sample as a filled histogram, and the others as outlines with the same bins."""
    if log_scale:
        samples = [np.log10(values[values > 0]) for values in samples]
    n_bins = int(np.clip(np.sqrt(len(samples[0])), _MIN_BINS, _MAX_BINS))
    edges = np.histogram_bin_edges(np.concatenate(samples), n_bins)
    drawn_edges = 10**edges if log_scale else edges
    for index, (values, color) in enumerate(zip(samples, colors, strict=True)):
        fractions = np.histogram(values, edges)[0] / max(len(values), 1)
        if index == 0:
            ax.stairs(fractions, drawn_edges, color=color, fill=True, alpha=0.6)
        else:
            ax.stairs(fractions, drawn_edges, color=color, linewidth=1.4)
    if log_scale:
        ax.set_xscale("log")
        ax.xaxis.set_minor_formatter(NullFormatter())
        n_decades = np.ptp(edges)
        if n_decades < _MIN_DECADES:
            ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if n_decades < 1.2 else (1, 3)))
            ax.xaxis.set_major_formatter("{x:,g}")


@fill_docstring()
def realism(
    real: AnnData,
    simulated: AnnData | Mapping[str, AnnData],
    *,
    layer: str | None = None,
    simulated_layer: str | None = None,
    use_raw: bool | None = False,
    input_scale: str = "auto",
    rng: Seed = 0,
    ax: AxesLike = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Plot the distributions that :func:`truecounts.metrics.realism` compares, and the mean-variance relation.

    Parameters
    ----------
    real
        The real counts.
    simulated
        A simulation, or several by name.
    layer, use_raw, input_scale
        Where the real counts are, and on what scale.
    simulated_layer
        Where the simulated counts are, if not in `X`.
    rng
        Seeds the sampling of cells for the correlations.
    {figure}

    Examples
    --------
    >>> import truecounts as tc
    >>> real = tc.sim.single(n_cells=100, n_genes=200, noise=None, rng=0)
    >>> axes = tc.pl.realism(real, tc.sim.like(real, rng=0), show=False)
    """
    simulations = simulated if isinstance(simulated, Mapping) else {"Simulated": simulated}
    summaries = [realism_summaries(real, layer=layer, use_raw=use_raw, input_scale=input_scale, rng=rng)]
    summaries += [realism_summaries(adata, layer=simulated_layer, rng=rng) for adata in simulations.values()]
    colors = [GRAY, *islice(cycle(_SIMULATION_COLORS), len(simulations))]
    names = ["Real", *simulations]

    grid = PanelGrid.create(
        ax, len(_SUMMARY_LABELS) + 1, (2.4, 2.2), max_columns=_N_COLUMNS, extra_width=0.6 + estimate_text_width(names)
    )
    *histogram_panels, scatter_panel = grid.axes
    for panel, (name, label) in zip(histogram_panels, _SUMMARY_LABELS.items(), strict=True):
        samples = [summary[name] for summary in summaries]
        _draw_histograms(panel, samples, colors, log_scale=name in _LOG_SCALE_SUMMARIES)
        panel.set_xlabel(label)
    for panel in histogram_panels[::_N_COLUMNS]:
        panel.set_ylabel("Fraction")
    for summary, color in zip(summaries, colors, strict=True):
        means = summary["gene_mean"]
        variances = summary["gene_variance"]
        style = choose_scatter_style(3 * len(means))
        scatter_panel.scatter(means[variances > 0], variances[variances > 0], color=color, alpha=0.5, **style)
    scatter_panel.set(xscale="log", yscale="log", xlabel="Mean count of a gene", ylabel="Variance")
    handles = [Patch(color=GRAY, alpha=0.6), *(Line2D([], [], color=color) for color in colors[1:])]
    add_legend(grid.axes[_N_COLUMNS - 1], handles, names, loc="upper left", bbox_to_anchor=(1, 1), handlelength=1.2)
    return grid.show_or_return(show, return_fig)
