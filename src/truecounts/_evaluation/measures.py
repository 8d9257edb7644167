"""Transforms, correlations and distances on arrays, shared by the benchmark and `truecounts.metrics`."""

import numpy as np
from scipy import sparse, stats
from scipy.spatial.distance import pdist

from truecounts._stats import compute_midranks
from truecounts._utils.types import DenseOrCSR

# The norms of a symmetric matrix. As in the ESCO paper, "frobenius" is the mean of the squared entries.
MATRIX_NORMS = {
    "frobenius": lambda matrix: np.mean(np.square(matrix)),
    "spectral": lambda matrix: np.abs(np.linalg.eigvalsh(matrix)).max(),
    "row_sum": lambda matrix: np.abs(matrix).sum(axis=1).max(),
}

_CONSTANT_TOLERANCE = 1e-11  # A variance below this fraction of the mean square is rounding error.


def compute_paired_sums(x: sparse.sparray, y: sparse.sparray) -> np.ndarray:
    """Return the sufficient statistics for correlating each column of `x` with the same column of `y`.

    The result has shape `(6, n_columns)`: n, Σx, Σy, Σx², Σy² and Σxy. It is additive over blocks of rows.
    """
    n_rows, n_columns = x.shape
    sums = [terms.sum(axis=0) for terms in (x, y, x**2, y**2, x * y)]
    return np.stack([np.full(n_columns, n_rows), *sums])


def correlate_from_sums(paired_sums: np.ndarray) -> np.ndarray:
    """Return Pearson correlations from `compute_paired_sums`, with NaN where either column is constant."""
    n_rows = paired_sums[0]
    sums = paired_sums[1:3]
    sums_of_squares = paired_sums[3:5]
    centered_squares = sums_of_squares - sums**2 / n_rows
    centered_squares[centered_squares <= _CONSTANT_TOLERANCE * sums_of_squares] = np.nan
    centered_products = paired_sums[5] - sums.prod(axis=0) / n_rows
    return np.clip(centered_products / np.sqrt(centered_squares.prod(axis=0)), -1, 1)


def compute_paired_spearman(x: DenseOrCSR, y: DenseOrCSR) -> np.ndarray:
    """Return the Spearman correlation of each column of `x` with the same column of `y`."""
    return correlate_from_sums(compute_paired_sums(compute_midranks(x), compute_midranks(y)))


def correlate_distances(embedding: np.ndarray, true_embedding: np.ndarray) -> float:
    """Return the Spearman correlation between the pairwise distances of the rows of two embeddings."""
    return float(compute_paired_spearman(pdist(embedding)[:, None], pdist(true_embedding)[:, None])[0])


def _count_untied_pairs(values: np.ndarray) -> float:
    tie_sizes = np.unique(values, return_counts=True)[1].astype(np.float64)
    return float(len(values) ** 2 - tie_sizes @ tie_sizes) / 2


def compute_kendall_tau(pseudotime: np.ndarray, true_time: np.ndarray) -> float:
    """Return Kendall's tau-b, or 0 if `pseudotime` is constant."""
    return float(stats.kendalltau(pseudotime, true_time).statistic) if _count_untied_pairs(pseudotime) else 0.0


def compute_ordering_score(pseudotime: np.ndarray, true_time: np.ndarray) -> float:
    """Return the concordant minus the discordant pairs, divided by the pairs whose `true_time` differs."""
    # Tau-b has the same numerator, and SciPy computes it in O(n log n) time.
    denominator_ratio = np.sqrt(_count_untied_pairs(pseudotime) / _count_untied_pairs(true_time))
    return float(compute_kendall_tau(pseudotime, true_time) * denominator_ratio)
