"""Sums, moments and correlations of the columns of a matrix, optionally within groups of rows."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from truecounts._utils import kernel, make_slices
from truecounts._utils.types import DenseOrCSR

from .rank_tests import compute_midranks
from .sparse import to_dense

# A centered sum of squares below this fraction of the uncentered one is the rounding error of a constant column.
_CANCELLATION_TOLERANCE = 1e-10
_N_FANO_BINS = 20
_CORRELATION_BLOCK_ROWS = 4096  # With this many rows, the product costs far more than accumulating its result.


class Moments(NamedTuple):
    """The means and the residual sums of squares, both of shape `(n_groups, n_columns)`."""

    means: np.ndarray
    sums_of_squares: np.ndarray


@kernel
def _accumulate_column_sums(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    groups: np.ndarray,
    size_factors: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
) -> None:
    for row in range(len(groups)):
        group_sums = sums[groups[row]]
        size_factor = size_factors[row]
        weight = weights[row]
        start = np.uint64(indptr[row])
        stop = np.uint64(indptr[row + 1]) if weight else np.uint64(0)  # Skips rows of weight zero.
        for entry in range(start, stop):
            column = np.uint32(indices[entry])
            value = np.float64(data[entry])
            group_sums[column, 0] += weight * value
            group_sums[column, 1] += weight * value * size_factor
            group_sums[column, 2] += weight * value * value


def compute_column_sums(
    matrix: sparse.csr_array,
    groups: np.ndarray | int = 0,
    size_factors: np.ndarray | float = 1,
    weights: np.ndarray | float = 1,
    *,
    n_groups: int = 1,
) -> np.ndarray:
    """Return three weighted sums of each column within each group of rows.

    Parameters
    ----------
    matrix
        Matrix of shape `(n_rows, n_columns)`.
    groups, size_factors, weights
        Each row's group index, size factor and weight: scalars, or arrays of shape `(n_rows,)`.
    n_groups
        The number of groups, some of which may have no row in `matrix`.

    Returns
    -------
    Array of shape `(3, n_groups, n_columns)`: the weighted sums of `value`, `value * size_factor` and `value**2`.
    """
    n_rows, n_columns = matrix.shape
    sums = np.zeros((n_groups, n_columns, 3))
    _accumulate_column_sums(
        matrix.data,
        matrix.indices,
        matrix.indptr,
        np.full(n_rows, groups, np.intp),
        np.full(n_rows, size_factors, float),
        np.full(n_rows, weights, float),
        sums,
    )
    return np.moveaxis(sums, 2, 0)


def compute_moments_from_sums(sums: np.ndarray, groups: np.ndarray, size_factors: np.ndarray) -> Moments:
    """Return the moments under the model that a value's expectation is `mean * size_factor`.

    Parameters
    ----------
    sums
        The result of `compute_column_sums`, of shape `(3, n_groups, n_columns)`.
    groups, size_factors
        Arrays of shape `(n_rows,)`, for all rows that contributed to `sums`.
    """
    totals, cross_products, squares = sums
    means = totals / np.bincount(groups, size_factors)[:, None]
    squared_size_factors = np.bincount(groups, size_factors**2)[:, None]
    sums_of_squares = squares - 2 * means * cross_products + means**2 * squared_size_factors
    return Moments(means, np.where(sums_of_squares > _CANCELLATION_TOLERANCE * squares, sums_of_squares, 0))


def compute_group_moments(
    matrix: sparse.csr_array, groups: np.ndarray, size_factors: np.ndarray | float = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Return the means at a size factor of 1, and the variances around `mean * size_factor`.

    Both have shape `(n_groups, n_columns)`. The parameters are those of `compute_column_sums`.
    """
    sums = compute_column_sums(matrix, groups, size_factors, n_groups=groups.max() + 1)
    moments = compute_moments_from_sums(sums, groups, np.full(len(groups), size_factors, float))
    return moments.means, moments.sums_of_squares / np.bincount(groups)[:, None]


def compute_gene_moments(
    matrix: sparse.csr_array, size_factors: np.ndarray | float = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and variances of `compute_group_moments` for all rows as one group."""
    means, variances = compute_group_moments(matrix, np.zeros(matrix.shape[0], np.intp), size_factors)
    return means[0], variances[0]


def count_detections(matrix: sparse.csr_array) -> np.ndarray:
    """Return the number of stored values in each column."""
    return np.bincount(matrix.indices, minlength=matrix.shape[1])


def compute_fano_scores(means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return the z-score of each gene's log Fano factor among genes of similar mean.

    `variances` must be positive. The score of a gene that is alone in its bin is NaN.
    """
    log_fano = pd.Series(np.log(variances / means))
    bins = log_fano.groupby(pd.cut(np.log1p(means), _N_FANO_BINS, labels=False))
    return ((log_fano - bins.transform("mean")) / bins.transform("std")).to_numpy()


def select_top_k(values: np.ndarray, count: int) -> np.ndarray:
    """Return the sorted indices of the `count` largest values. Ties go to the lower index."""
    candidates = np.arange(len(values))
    if 0 < count < len(values) // 2:
        negated = -values
        candidates = np.flatnonzero(~(negated > np.partition(negated, count - 1)[count - 1]))
    return np.sort(candidates[np.argsort(-values[candidates], kind="stable")[:count]])


def correlate_columns(values: DenseOrCSR, method: str = "pearson") -> np.ndarray:
    """Return the "pearson" or "spearman" correlation matrix of the columns.

    A constant column has correlation 0 with every other column.
    """
    dtype = np.result_type(values.dtype, np.float32)
    if method == "spearman":
        values = compute_midranks(values).astype(dtype, copy=False).tocsr()
    n_rows, n_columns = values.shape
    blocks = make_slices(n_rows, _CORRELATION_BLOCK_ROWS)
    means = np.asarray(sum(values[rows].sum(axis=0, dtype=float) for rows in blocks) / n_rows, dtype)
    first_row = to_dense(values[:1]) - means
    is_variable = np.zeros(n_columns, bool)
    products = np.zeros((n_columns, n_columns), dtype)
    for rows in blocks:
        centered = to_dense(values[rows]) - means
        products += centered.T @ centered
        is_variable |= (centered != first_row).any(axis=0)
    norms = np.where(is_variable, np.sqrt(np.diagonal(products)), np.inf)
    products /= np.outer(norms, norms)
    np.fill_diagonal(products, 1)
    return products
