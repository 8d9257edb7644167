"""The sample table: the total counts of each group in each sample, and how much the cells within samples vary."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from truecounts._stats import compute_column_sums, make_indicator_matrix, sum_rows

from .annotations import Labels
from .count_matrix import CountMatrix

_MAX_PENDING_FRACTION = 1 / 32  # Of the dense table's entries.


class SampleTable(NamedTuple):
    """The data of the sample-level tests."""

    totals: np.ndarray  # Groups x samples x features.
    fano_factors: np.ndarray  # Groups x features: the variance of a total from sampling its cells, over its mean.


@dataclass
class _TableSum:
    """A sum of blocks of rows, which stay sparse until they are a considerable fraction of the dense table.

    A dense table for each block, or a new one for each addition, would take far more time and memory. Addition
    therefore reuses the table of an operand, which must not be used again.
    """

    shape: tuple[int, int]
    pending: list[tuple[np.ndarray, sparse.csr_array]]  # Distinct row indices, and the values of those rows.
    n_pending: int
    table: np.ndarray | None = None

    def __add__(self, other: "_TableSum") -> "_TableSum":
        if self.table is not None and other.table is not None:
            self.table += other.table
        table = other.table if self.table is None else self.table
        total = _TableSum(self.shape, self.pending + other.pending, self.n_pending + other.n_pending, table)
        if total.n_pending > _MAX_PENDING_FRACTION * self.shape[0] * self.shape[1]:
            total.flush()
        return total

    def flush(self) -> np.ndarray:
        """Add the pending rows to the dense table, and return it."""
        if self.table is None:
            self.table = np.zeros(self.shape, np.float32)
        for rows, values in self.pending:
            entries = np.repeat(rows * self.shape[1], np.diff(values.indptr)) + values.indices
            np.add.at(self.table.ravel(), entries, values.data)
        self.pending = []
        self.n_pending = 0
        return self.table


def _sum_block(
    n_groups: int, n_samples: int, gene_weights: np.ndarray, block: sparse.csr_array, rows: np.ndarray
) -> tuple[_TableSum, _TableSum, np.ndarray]:
    """Return the totals, each group's sums of `count**2 / size_factor`, and the sums of the size factors."""
    size_factors = sum_rows(block, gene_weights)
    distinct_rows, codes = np.unique(rows, return_inverse=True)
    totals = make_indicator_matrix(codes).T.tocsr() @ block

    groups, codes = np.unique(rows // n_samples, return_inverse=True)
    inverses = np.divide(1, size_factors, out=np.zeros(len(rows)), where=size_factors > 0)
    squares = sparse.csr_array(compute_column_sums(block, codes, weights=inverses, n_groups=len(groups))[2], dtype="f4")

    n_rows = n_groups * n_samples
    return (
        _TableSum((n_rows, block.shape[1]), [(distinct_rows, totals)], totals.nnz),
        _TableSum((n_groups, block.shape[1]), [(groups, squares)], squares.nnz),
        np.bincount(rows, size_factors, n_rows),
    )


def count_cells(groups: Labels, cell_samples: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the number of cells, or the sum of their `weights`, with shape `(n_groups, n_samples)`."""
    shape = len(groups.names), cell_samples.max() + 1
    return np.bincount(groups.codes * shape[1] + cell_samples, weights, shape[0] * shape[1]).reshape(shape)


def read_sample_table(counts: CountMatrix, groups: Labels, cell_samples: np.ndarray) -> SampleTable:
    """Sum the counts in one pass.

    A Fano factor is Pearson's chi-squared statistic of the cells around their sample's rate, over its expectation for
    Poisson counts. It is at least 1, and exactly 1 if every sample is one row.
    """
    cell_counts = count_cells(groups, cell_samples, counts.depth > 0)
    n_groups, n_samples = cell_counts.shape
    sum_block = partial(_sum_block, n_groups, n_samples, counts.gene_weights)
    total_sum, square_sum, size_factors = counts.sum(sum_block, groups.codes * n_samples + cell_samples)
    totals = total_sum.flush().reshape(n_groups, n_samples, -1)
    squares = square_sum.flush()

    fano_factors = np.ones(squares.shape, np.float32)
    for group, sample_sizes in enumerate(size_factors.reshape(cell_counts.shape)):
        rates = totals[group] / np.where(sample_sizes > 0, sample_sizes, np.inf)[:, None]
        chi_squared = squares[group] - np.einsum("sg,sg->g", rates, totals[group])
        expected = np.maximum(cell_counts[group] - 1, 0) @ rates
        np.divide(chi_squared, expected, out=fano_factors[group], where=expected > 0)
    return SampleTable(totals, np.maximum(fano_factors, 1))
