"""Empirical Bayes estimation of each gene's dispersion on the grid `DISPERSIONS`."""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from truecounts._stats import compute_grid_posterior
from truecounts._stats.negative_binomial import compute_log_binomial_coefficients
from truecounts._utils import kernel, thread_map

from .likelihood import (
    MAX_GRID_POSITION,
    NO_OFFSETS,
    Likelihood,
    Offsets,
    Parameters,
    get_grid_position,
    make_row_blocks,
)
from .tables import (
    BIN_WIDTH,
    DISPERSIONS,
    LOG_MEANS,
    MIN_LOG_MEAN,
    N_BINS,
    N_DISPERSIONS,
    NO_DROPOUT,
    tabulate_log_zero_probability,
)

INITIAL_DISPERSION_INDEX = 8  # A dispersion of about 1/3.
_HALF = np.float32(0.5)
_ONE = np.float32(1)


class DispersionEstimate(NamedTuple):
    """The estimated dispersion of each gene."""

    indices: np.ndarray  # The posterior mean index into `DISPERSIONS`, rounded.
    added_variances: np.ndarray  # The variance that the uncertainty of the estimate adds to the gene's log rates.


@kernel
def _fill_histograms(
    log_means: np.ndarray,
    counts: np.ndarray,
    count_positions: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    gene_bounds: np.ndarray,
    cell_bounds: np.ndarray,
    first_bins: np.ndarray,
    bins: np.ndarray,
    entry_histograms: np.ndarray,
    nonzero_histograms: np.ndarray,
) -> None:
    """Fill two sets of histograms that are sufficient statistics for each gene's dispersion.

    The first counts all entries, and then the nonzero entries, by dropout group and nearest log mean. The second is
    interpolated: the number of nonzero entries by log mean, their sum by log mean, and their number by log count.
    `first_bins` has the first bin of each cell's dropout group. `log_means` and `bins` are overwritten.
    """
    nonzero_start = np.uint32(entry_histograms.shape[1] // 2)
    for gene in range(len(log_means)):
        positions = log_means[gene]
        histogram = entry_histograms[gene]
        gene_bound = gene_bounds[gene]
        for cell in range(len(positions)):
            positions[cell] = get_grid_position(min(positions[cell], gene_bound + cell_bounds[cell]))
            bins[cell] = first_bins[cell] + np.int32(positions[cell] + _HALF)
        for cell in range(len(positions)):
            histogram[bins[cell]] += 1
        for entry in range(np.uint32(indptr[gene]), np.uint32(indptr[gene + 1])):
            index = np.uint32(indices[entry])
            histogram[nonzero_start + bins[index]] += 1
            for statistic in range(3):
                position = count_positions[entry] if statistic == 2 else positions[index]
                weight = counts[entry] if statistic == 1 else _ONE
                lower_bin = np.uint32(np.int32(position))
                upper_weight = weight * (position - np.float32(lower_bin))
                nonzero_histograms[gene, statistic, lower_bin] += weight - upper_weight
                nonzero_histograms[gene, statistic, lower_bin + np.uint32(1)] += upper_weight


@cache
def _tabulate_nonzero_weights() -> np.ndarray:
    """Return the three summands of the negative binomial log PMF that multiply the histograms of nonzero entries."""
    values = np.exp(LOG_MEANS)[:, None]
    sizes = 1 / DISPERSIONS
    log_coefficients = compute_log_binomial_coefficients(values[:, 0], DISPERSIONS)
    return np.vstack([-sizes * np.log1p(values / sizes), -np.log1p(sizes / values), log_coefficients], dtype=np.float32)


@cache
def _tabulate_detection_probability() -> np.ndarray:
    """Return the probability of a nonzero count without dropout."""
    return -np.expm1(tabulate_log_zero_probability(np.array([NO_DROPOUT])))


def compute_dispersion_log_likelihoods(
    counts: sparse.csc_array,
    cells: Parameters,
    genes: Parameters,
    likelihood: Likelihood,
    offsets: Offsets = NO_OFFSETS,
) -> np.ndarray:
    """Return each gene's log-likelihood at each dispersion, with shape `(n_genes, N_DISPERSIONS)`.

    The probability that a nonzero count escapes dropout is approximated as independent of the count.
    """
    log_zero = likelihood.log_zero_probability
    log_retention = np.log(np.maximum(-np.expm1(log_zero), 1e-30) / _tabulate_detection_probability())
    # Every entry is first counted as a zero, and that summand is then subtracted for the nonzero entries.
    entry_weights = np.vstack([log_zero, log_retention - log_zero]).transpose(0, 2, 1).reshape(-1, N_DISPERSIONS)
    first_bins = cells.lookup_indices // N_DISPERSIONS * N_BINS

    def process_block(block: slice) -> np.ndarray:
        log_means = genes.coordinates[block] @ cells.coordinates.T
        offsets.add_to(log_means, block, genes_as_rows=True)
        indptr = counts.indptr[block.start : block.stop + 1]
        entries = slice(indptr[0], indptr[-1])
        entry_histograms = np.zeros((len(log_means), len(entry_weights)), np.int32)
        nonzero_histograms = np.zeros((len(log_means), 3, N_BINS), np.float32)
        _fill_histograms(
            log_means,
            counts.data[entries],
            np.clip((np.log(counts.data[entries]) - MIN_LOG_MEAN) / BIN_WIDTH, 0, MAX_GRID_POSITION),
            counts.indices[entries],
            indptr - indptr[0],
            genes.upper_bounds[block],
            cells.upper_bounds,
            first_bins,
            np.empty(len(first_bins), np.uint32),
            entry_histograms,
            nonzero_histograms,
        )
        entry_terms = entry_histograms.astype(np.float32) @ entry_weights
        return entry_terms + nonzero_histograms.reshape(len(log_means), -1) @ _tabulate_nonzero_weights()

    n_cells, n_genes = counts.shape
    return np.vstack(thread_map(process_block, make_row_blocks(n_genes, max(n_cells, len(entry_weights)))))


def estimate_dispersions(
    counts: sparse.csc_array,
    cells: Parameters,
    genes: Parameters,
    likelihood: Likelihood,
    offsets: Offsets = NO_OFFSETS,
) -> DispersionEstimate:
    """Estimate each gene's dispersion, under a prior that is estimated from genes with similar intercepts."""
    log_likelihoods = compute_dispersion_log_likelihoods(counts, cells, genes, likelihood, offsets)
    posterior, _ = compute_grid_posterior(log_likelihoods, genes.intercepts)
    indices = np.rint(posterior @ np.arange(N_DISPERSIONS)).astype(np.int32)
    added_variances = np.maximum(posterior @ np.log1p(DISPERSIONS) - np.log1p(DISPERSIONS[indices]), 0)
    return DispersionEstimate(indices, added_variances)
