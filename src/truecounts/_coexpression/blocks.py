"""Sums over all cells of a matrix, accumulated in batches of blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from scipy import sparse

from truecounts._io import BlockMatrix, CountMatrix
from truecounts._stats import take_columns

# The latent estimator reads counts, and the other methods read the values as they are stored.
BlockReader = BlockMatrix | CountMatrix

# The matrix product of this many cells costs far more than adding its genes x genes result to the total.
_MIN_BATCH_CELLS = 4096


class _SupportsAdd(Protocol):
    def __add__(self, other: Self, /) -> Self: ...


_Sum = TypeVar("_Sum", bound=_SupportsAdd)


class CellBlock(NamedTuple):
    """The values of the selected genes in one block of cells, with each cell's stratum and size factor."""

    values: sparse.csr_array
    strata: np.ndarray
    size_factors: np.ndarray


def _add_optional(first: _Sum | None, second: _Sum | None) -> _Sum | None:
    if first is None:
        return second
    return first if second is None else first + second


@dataclass(frozen=True)
class _BatchAccumulator(Generic[_Sum]):
    """A running sum that buffers blocks until they contain `_MIN_BATCH_CELLS` cells.

    The blocks of a matrix with many genes have too few cells for an efficient matrix product.
    """

    sum_batch: Callable[[list[CellBlock]], _Sum]
    buffer: list[CellBlock]
    total: _Sum | None = None

    def __add__(self, other: "_BatchAccumulator[_Sum]") -> "_BatchAccumulator[_Sum]":
        merged = _BatchAccumulator(self.sum_batch, self.buffer + other.buffer, _add_optional(self.total, other.total))
        if sum(len(block.strata) for block in merged.buffer) < _MIN_BATCH_CELLS:
            return merged
        return _BatchAccumulator(self.sum_batch, [], merged.compute_total())

    def compute_total(self) -> _Sum:
        """Return the sum over all cells, including the buffered ones. There must be at least one cell."""
        if self.total is None:
            return self.sum_batch(self.buffer)
        return self.total + self.sum_batch(self.buffer) if self.buffer else self.total


def subset_block(columns: np.ndarray, block: sparse.csr_array, cell_mask: np.ndarray) -> sparse.csr_array:
    """Return `block[cell_mask][:, columns]`, without a copy if that is the entire block."""
    return take_columns(block if cell_mask.all() else block[cell_mask], columns)


def _buffer_block(
    sum_batch: Callable[[list[CellBlock]], _Sum],
    columns: np.ndarray,
    block: sparse.csr_array,
    strata: np.ndarray,
    size_factors: np.ndarray,
) -> _BatchAccumulator[_Sum]:
    cell_mask = strata >= 0
    if not cell_mask.any():
        return _BatchAccumulator(sum_batch, [])
    values = subset_block(columns, block, cell_mask)
    return _BatchAccumulator(sum_batch, [CellBlock(values, strata[cell_mask], size_factors[cell_mask])])


def sum_over_batches(
    matrix: BlockReader,
    sum_batch: Callable[[list[CellBlock]], _Sum],
    columns: np.ndarray,
    strata: np.ndarray,
    size_factors: np.ndarray,
) -> _Sum:
    """Apply `sum_batch` to batches of cells in one pass over `matrix`, and add the results.

    Parameters
    ----------
    matrix
        The values, cells x genes.
    sum_batch
        A function of the blocks of one batch. It must be picklable, so that it can run on a dask cluster.
    columns
        The columns of `matrix` to read.
    strata
        Integer array of shape `(n_cells,)`. Cells with a negative stratum are excluded.
    size_factors
        Array of shape `(n_cells,)`, which is passed on in each `CellBlock`.
    """
    buffer_block = partial(_buffer_block, sum_batch, columns)
    return matrix.sum(buffer_block, strata, size_factors, description="Correlating").compute_total()
