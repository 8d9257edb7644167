"""The plot of each gene's fraction of zeros against its mean, with the fit of an imputation method."""

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes

from truecounts._imputation.count_model_imputer import predict_zero_fractions
from truecounts._imputation.stored_result import StoredImputation
from truecounts._io import CountMatrix, Record, read_counts
from truecounts._io.annotations import get_current_names
from truecounts._io.verification import get_input_columns
from truecounts._pblr.boundaries import compute_gene_bounds
from truecounts._pblr.imputation import iter_blocks
from truecounts._pblr.input import PBLRInput
from truecounts._stats import count_detections, select_evenly_spaced
from truecounts._utils import fill_docstring, logger

from ._colors import DARK_GRAY, GRAY, RED
from ._figure import AxesLike, PanelGrid, PlotResult, choose_scatter_style, escape_mathtext

# These are enough for smooth curves.
_MAX_CURVE_CELLS = 1000
_MAX_CURVE_GENES = 4000
_MAX_CURVE_BINS = 25
_MIN_GENES_PER_BIN = 20


def _read_observed_counts(
    adata: AnnData, stored: StoredImputation | None, *, layer: str | None, use_raw: bool | None, input_scale: str
) -> tuple[CountMatrix, np.ndarray]:
    """Return the counts, and each of their genes' column in the input of `stored`, or -1 if it has none.

    The columns are empty if `stored` is None or does not describe its input.
    """
    if stored is not None and layer is None and not use_raw:
        if input_scale == "auto":
            return stored.read_counts()
        layer = stored.record.params.get("layer")
        use_raw = stored.record.params["use_raw"]
    counts = read_counts(adata, layer, use_raw, input_scale)
    if stored is None or "input" not in stored.record.values:
        return counts, np.empty(0)
    return counts, get_input_columns(stored.record, counts.source)


def _compute_model_curve(
    record: Record, gene_means: np.ndarray, input_columns: np.ndarray, cells: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean count and the predicted fraction of zeros in `cells`, for bins of genes with similar means."""
    genes = np.flatnonzero((gene_means > 0) & (input_columns >= 0))
    genes = select_evenly_spaced(genes[np.argsort(gene_means[genes], kind="stable")], _MAX_CURVE_GENES)
    zero_fractions = predict_zero_fractions(record, cells, input_columns[genes])
    log_means = np.log(gene_means[genes])
    # The bins have equal widths on the log axis, and are merged where they would contain too few genes.
    lower_edges = np.linspace(log_means[0], log_means[-1], _MAX_CURVE_BINS, endpoint=False)
    min_bin_size = np.clip(len(genes) // _MAX_CURVE_BINS, 1, _MIN_GENES_PER_BIN)
    bin_starts = np.searchsorted(log_means, lower_edges).clip(max=len(genes) - min_bin_size)
    bin_starts = np.unique(bin_starts // min_bin_size * min_bin_size)
    bin_sizes = np.diff(bin_starts, append=len(genes))
    bin_means = np.exp(np.add.reduceat(log_means, bin_starts) / bin_sizes)
    return bin_means, np.add.reduceat(zero_fractions, bin_starts) / bin_sizes


def _draw_zero_fractions(ax: Axes, counts: CountMatrix, record: Record | None, input_columns: np.ndarray) -> None:
    """Draw the genes, the Poisson expectation and, if `record` has a count model, its prediction."""
    n_cells = counts.shape[0]
    gene_means = counts.gene_totals / n_cells
    zero_fractions = 1 - counts.sum(count_detections) / n_cells
    is_detected = gene_means > 0
    style = choose_scatter_style(is_detected.sum())
    ax.scatter(gene_means[is_detected], zero_fractions[is_detected], color=GRAY, alpha=0.7, label="Genes", **style)

    cells = select_evenly_spaced(np.argsort(counts.depth), _MAX_CURVE_CELLS)
    size_factors = counts.depth[cells] / counts.depth.mean()
    curve_means = np.geomspace(gene_means[is_detected].min(), gene_means.max(), 200)
    poisson_fractions = np.exp(-np.outer(curve_means, size_factors)).mean(axis=1)
    ax.plot(curve_means, poisson_fractions, "--", color=DARK_GRAY, linewidth=1.2, label="Sampling alone (Poisson)")
    if record is not None and "model" not in record.values:
        logger.info(f"{record.key!r} was stored by an earlier release. Impute again to draw the model's curve.")
    elif record is not None:
        label = f"Count model, {'with' if record.values['dropout'] else 'no'} dropout"
        ax.plot(*_compute_model_curve(record, gene_means, input_columns, cells), color=RED, label=label)
    ax.set(xscale="log", xlabel="Mean count", ylabel="Fraction of zeros", ylim=(-0.03, 1.03))
    ax.legend(frameon=False, fontsize="small", loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0)


def _draw_block_bounds(ax: Axes, log_expression: np.ndarray, boundary: str | None) -> None:
    """Draw the genes of one block of the ADMM method, with their upper bounds unless `boundary` is None."""
    zero_fractions, nonzero_means, upper_bounds = compute_gene_bounds(log_expression, boundary)
    genes = np.flatnonzero((zero_fractions > 0) & (zero_fractions < 1))
    genes = genes[np.argsort(zero_fractions[genes])]
    style = choose_scatter_style(4 * len(genes))
    ax.scatter(nonzero_means[genes], zero_fractions[genes], color=GRAY, alpha=0.7, label="Genes", **style)
    if boundary is not None:
        ax.plot(upper_bounds[genes], zero_fractions[genes], color=RED, linewidth=1.2, label="Upper bound")
    ax.set(xlabel="Mean nonzero log10(x + 1)", ylabel="Fraction of zeros", ylim=(-0.03, 1.03))


def _plot_admm_blocks(ax: AxesLike, counts: CountMatrix, record: Record, input_columns: np.ndarray) -> PanelGrid:
    """Draw one panel for each block of the ADMM method that has genes."""
    record.require_current("a plot of its boundaries")
    boundary = str(record.values["boundary"])
    populations = record.cell_arrays["population"]
    population_key = record.params.get("groupby", f"{record.key}_population")
    names = get_current_names(counts.source.adata, population_key, populations, list(record.values["populations"]))
    genes = np.flatnonzero(input_columns >= 0)
    pblr_input = PBLRInput.from_counts(counts, normalize_depth=bool(record.params["normalize_depth"]))
    log_expression = pblr_input.read_log_expression(genes)

    # A subset of the cells can lack some populations.
    remaining_populations, codes = np.unique(populations, return_inverse=True)
    titles = [f"{escape_mathtext(names[population])}: selected genes" for population in remaining_populations]
    titles.append("All cells: other genes")
    blocks = iter_blocks(codes, record.values["selected"][input_columns[genes]])
    titled_blocks = [
        (title, np.ix_(block_cells, block_genes))
        for title, (block_cells, block_genes) in zip(titles, blocks, strict=True)
        if len(block_genes)
    ]
    grid = PanelGrid.create(ax, len(titled_blocks), (2.8, 2.7))
    for panel, (title, block_index) in zip(grid.axes, titled_blocks, strict=True):
        _draw_block_bounds(panel, log_expression[block_index], None if boundary == "none" else boundary)
        panel.set_title(title, size="medium")
    grid.axes[0].legend(frameon=False, fontsize="small", loc="upper right", handlelength=1)
    return grid


@fill_docstring()
def zeros(
    adata: AnnData,
    *,
    key: str | None = "pblr",
    layer: str | None = None,
    use_raw: bool | None = False,
    input_scale: str = "auto",
    ax: AxesLike = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Plot each gene's fraction of zeros against its mean, with the count model's curve or PBLR's boundaries.

    Genes on the dashed curve have only the zeros that sampling explains at these cells' depths. Those above it vary
    between cells, or drop out. After `method="admm"`, each block has a panel with its upper bounds instead.

    Parameters
    ----------
    {counts}
    key
        The `key_added` of :func:`truecounts.pp.impute_pblr` or :func:`truecounts.pp.denoise`, or None for no fit.
    layer, use_raw, input_scale
        Where the observed counts are, and on what scale. By default, the input of that call.
    {figure}

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=200, n_genes=500, rng=0)
    >>> tc.pp.impute_pblr(adata, groupby="group")
    >>> ax = tc.pl.zeros(adata, show=False)
    """
    stored = None if key is None else StoredImputation(adata, key)
    record = None if stored is None else stored.record
    counts, input_columns = _read_observed_counts(adata, stored, layer=layer, use_raw=use_raw, input_scale=input_scale)
    if record is not None and record.params.get("method") == "admm":
        grid = _plot_admm_blocks(ax, counts, record, input_columns)
    else:
        grid = PanelGrid.create(ax, 1, (4.2, 3.8))
        _draw_zero_fractions(grid.axes[0], counts, record, input_columns)
    return grid.show_or_return(show, return_fig)
