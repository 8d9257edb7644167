"""Ranks, and one-versus-rest rank statistics for each gene."""

from itertools import pairwise

import numpy as np
from scipy import sparse, stats

from truecounts._utils import kernel
from truecounts._utils.types import DenseOrCSR

from .sparse import to_csr, to_dense

_INDEX_BITS = 32


@kernel
def _fill_midranks(keys: np.ndarray, n_rows: int, ranks: np.ndarray) -> None:
    """Fill the ranks of one column's stored values, given their sorted `keys` from `compute_midranks`."""
    n_zeros = n_rows - len(keys)
    start = 0
    for stop in range(1, len(keys) + 1):
        if stop == len(keys) or keys[stop] >> _INDEX_BITS != keys[start] >> _INDEX_BITS:
            for entry in range(start, stop):
                ranks[np.uint32(keys[entry])] = (n_zeros + start + stop) / 2
            start = stop


def compute_midranks(values: DenseOrCSR) -> sparse.csc_array:
    """Return the midranks of the float32 values within each column, shifted so that zeros have rank 0.

    The zeros of expression data then need no sorting and no storage. If any value is negative, each column's minimum
    is subtracted first.
    """
    if values.min() < 0:
        values = to_dense(values).astype(np.float64)
        values -= values.min(axis=0)
    columns = to_csr(values.T).T if isinstance(values, np.ndarray) else values.tocsc()
    # Positive floats have the order of their bits. Sorting those with the index appended is far faster than `argsort`.
    value_bits = columns.data.astype(np.float32, copy=False).view(np.int32)
    indices = np.arange(columns.shape[0])
    ranks = np.empty(len(value_bits))
    for start, stop in pairwise(columns.indptr.tolist()):
        keys = np.left_shift(value_bits[start:stop], _INDEX_BITS, dtype=np.int64) | indices[: stop - start]
        keys.sort()
        _fill_midranks(keys, len(indices), ranks[start:stop])
    return sparse.csc_array((ranks, columns.indices, columns.indptr), columns.shape)


def compute_rank_sums(values: np.ndarray, indicator: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centered Wilcoxon rank sums of each group, and their tie-corrected variances.

    The cells are ranked once, whereas SciPy's test would rank them again for each group.

    Parameters
    ----------
    values
        Array of shape `(n_cells, n_genes)`.
    indicator
        Array of shape `(n_groups, n_cells)`: 1 if the cell is in the group, and otherwise 0.

    Returns
    -------
    Two arrays of shape `(n_groups, n_genes)`.
    """
    centered_ranks = stats.rankdata(values, axis=0) - (len(values) + 1) / 2
    variances = np.outer(indicator.var(axis=1, ddof=1), np.square(centered_ranks).sum(axis=0))
    return indicator @ centered_ranks, variances


def compute_auroc(values: np.ndarray, indicator: np.ndarray) -> np.ndarray:
    """Return the probability that a cell in a group has a higher value than a cell outside it.

    The parameters are those of `compute_rank_sums`, and the result has shape `(n_groups, n_genes)`.
    """
    rank_sums, _ = compute_rank_sums(values, indicator)
    n_pairs = indicator.sum(axis=1) * (1 - indicator).sum(axis=1)
    return 0.5 + rank_sums / n_pairs[:, None]
