"""The posterior mean of each entry's rate, given its count."""

import numpy as np
from scipy import sparse, special

from truecounts._utils import kernel

from .likelihood import Parameters, Scalar, interpolate_table
from .tables import DISPERSIONS, MIN_LOG_MEAN

# The prior probability of an outlier count, per molecule. Real genes have some, even if the fitted sample has none.
_OUTLIER_PROBABILITY = 1e-3
_ZERO = np.float32(0)
_ONE = np.float32(1)
_MIN_LOG_MEAN = np.float32(MIN_LOG_MEAN)


def compute_outlier_probabilities(counts: np.ndarray, means: np.ndarray, dispersions: np.ndarray | float) -> np.ndarray:
    """Return the posterior probability that each count comes from a log-uniform rate, not the gamma distribution."""
    counts = counts.astype(float)
    means = means.astype(float) + 1e-30
    sizes = 1 / dispersions
    log_coefficients = -special.betaln(counts, sizes)  # Includes a factor of `counts`, the inverse log-uniform density.
    log_ratios = log_coefficients - sizes * np.log1p(means / sizes) - counts * np.log1p(sizes / means)
    return special.expit(np.log(_OUTLIER_PROBABILITY * np.minimum(means, 1)) - log_ratios)


@kernel
def fill_zero_estimates(
    log_means: np.ndarray,
    cells: Parameters,
    genes: Parameters,
    zero_table: np.ndarray,
    depth_ratios: np.ndarray,
    is_flat: np.ndarray,
    min_value: Scalar,
    clipped: np.ndarray,
) -> None:
    """Overwrite `log_means` with the values of `zero_table`, as if every count were zero.

    Parameters
    ----------
    log_means
        Shape `(n_cells, n_genes)`.
    cells, genes
        The parameters of the rows and of the columns.
    zero_table
        A flattened lookup table.
    depth_ratios, is_flat
        A flat gene is evaluated at the cell's depth divided by its depth ratio, and then multiplied by that ratio.
    min_value
        Values of `zero_table` below it become 0.
    clipped
        Scratch space of shape `(n_genes,)`.
    """
    gene_bounds = genes.upper_bounds
    gene_lookups = genes.lookup_indices
    for cell in range(len(log_means)):
        values = log_means[cell]
        cell_bound = cells.upper_bounds[cell]
        cell_lookup = cells.lookup_indices[cell]
        depth_ratio = depth_ratios[cell]
        log_ratio = np.log(depth_ratio)
        for gene in range(len(values)):
            clipped[gene] = min(values[gene], cell_bound + gene_bounds[gene]) - (log_ratio if is_flat[gene] else _ZERO)
        for gene in range(len(values)):
            values[gene] = interpolate_table(zero_table, cell_lookup + gene_lookups[gene], clipped[gene])
        for gene in range(len(values)):
            is_filled = (values[gene] >= min_value) & (clipped[gene] > _MIN_LOG_MEAN)
            scale = depth_ratio if is_flat[gene] else _ONE
            values[gene] = values[gene] * scale if is_filled else _ZERO


@kernel
def _fill_nonzero_estimates(
    log_means: np.ndarray,
    counts: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    cells: Parameters,
    genes: Parameters,
    dispersions: np.ndarray,
    depth_ratios: np.ndarray,
    is_flat: np.ndarray,
    means: np.ndarray,
    estimates: np.ndarray,
) -> None:
    """Fill the prior mean and the gamma posterior's mean of each stored entry."""
    for cell in range(len(log_means)):
        for entry in range(np.uint32(indptr[cell]), np.uint32(indptr[cell + 1])):
            gene = np.uint32(indices[entry])
            mean = np.exp(min(log_means[cell, gene], cells.upper_bounds[cell] + genes.upper_bounds[gene]))
            scale = depth_ratios[cell] if is_flat[gene] else _ONE
            means[entry] = mean
            estimates[entry] = mean * (scale + dispersions[gene] * counts[entry]) / (scale + dispersions[gene] * mean)


def estimate_nonzero_rates(
    log_means: np.ndarray,
    counts: sparse.csr_array,
    cells: Parameters,
    genes: Parameters,
    depth_ratios: np.ndarray,
    is_flat: np.ndarray,
) -> np.ndarray:
    """Return the posterior mean at each stored entry of `counts`. The parameters are as in `fill_zero_estimates`."""
    dispersions = DISPERSIONS[genes.lookup_indices].astype(np.float32)
    means, estimates = np.empty((2, counts.nnz), np.float32)
    _fill_nonzero_estimates(
        log_means,
        counts.data,
        counts.indices,
        counts.indptr,
        cells,
        genes,
        dispersions,
        depth_ratios,
        is_flat,
        means,
        estimates,
    )
    high = np.flatnonzero(counts.data > 1 + 2 * means)
    probabilities = compute_outlier_probabilities(counts.data[high], means[high], dispersions[counts.indices[high]])
    estimates[high] += probabilities * (counts.data[high] - estimates[high])
    return estimates
