"""Operations on CSR blocks for which SciPy's implementation would dominate the run time or double the memory."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from truecounts._utils import kernel, ordered_kernel
from truecounts._utils.types import DenseOrCSRT, MatrixContainer

from .fast_math import generate_bits

_GROWTH_FACTOR = 1.2  # Of the buffers of `CSRBuilder`, when its capacity is exceeded.


def make_csr(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    """Return a CSR array with 32-bit indices if they fit.

    SciPy would widen `indices` to the type of `indptr`, which costs a copy and a second compilation of each kernel.
    """
    dtype = sparse.get_index_dtype(maxval=max(len(data), *shape))
    return sparse.csr_array((data, indices.astype(dtype, copy=False), indptr.astype(dtype, copy=False)), shape=shape)


@kernel
def _compress_rows(values: np.ndarray, data: np.ndarray, indices: np.ndarray, indptr: np.ndarray) -> None:
    """Fill the CSR arrays of `values`. `data` and `indices` need one spare element."""
    entry = np.uint64(0)
    for row in range(len(values)):
        for column in range(values.shape[1]):
            # Writing every value, and advancing only after a nonzero one, avoids an unpredictable branch.
            value = values[row, column]
            data[entry] = value
            indices[entry] = column
            entry += np.uint64(value != 0)
        indptr[row + 1] = entry


def to_csr(values: np.ndarray) -> sparse.csr_array:
    """Convert a dense block to CSR, several times as fast as SciPy's conversion through COO."""
    n_nonzero = np.count_nonzero(values != 0)
    data = np.empty(n_nonzero + 1, values.dtype)
    indices = np.empty(n_nonzero + 1, np.int32)
    indptr = np.zeros(len(values) + 1, np.int64)
    _compress_rows(np.require(values, requirements=("C", "W")), data, indices, indptr)
    return make_csr(data[:-1], indices[:-1], indptr, values.shape)


@kernel
def _merge_rows(
    dense: np.ndarray,
    columns: np.ndarray,
    column_ranks: np.ndarray,
    pattern_indices: np.ndarray,
    pattern_indptr: np.ndarray,
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    positions: np.ndarray,
) -> None:
    """Fill the results of `merge_with_pattern`. `column_ranks[j]` is the number of `columns` below `j`."""
    entry = np.uint64(0)
    for row in range(len(dense)):
        start = np.uint64(0)
        for pattern_entry in range(pattern_indptr[row], pattern_indptr[row + 1] + 1):
            is_stored = pattern_entry < pattern_indptr[row + 1]
            column = pattern_indices[pattern_entry] if is_stored else len(column_ranks) - 1
            for rank in range(start, np.uint64(column_ranks[column])):
                data[entry] = dense[row, rank]
                indices[entry] = columns[rank]
                entry += np.uint64(dense[row, rank] != 0)
            if is_stored:
                start = np.uint64(column_ranks[column + 1])
                data[entry] = 0
                indices[entry] = column
                positions[pattern_entry] = entry
                entry += np.uint64(1)
        indptr[row + 1] = entry


def merge_with_pattern(
    dense: np.ndarray, columns: np.ndarray, pattern: sparse.csr_array
) -> tuple[sparse.csr_array, np.ndarray]:
    """Convert `dense`, which has the increasing `columns` of a matrix, to CSR with stored zeros at `pattern`'s entries.

    Returns
    -------
    A matrix with the shape of `pattern`, and the index in its `data` of each entry of `pattern`.
    """
    capacity = np.count_nonzero(dense != 0) + pattern.nnz + 1
    data = np.empty(capacity, dense.dtype)
    indices = np.empty(capacity, np.int32)
    indptr = np.zeros(len(dense) + 1, np.int64)
    positions = np.empty(pattern.nnz, np.intp)
    column_ranks = np.searchsorted(columns, np.arange(pattern.shape[1] + 1))
    _merge_rows(dense, columns, column_ranks, pattern.indices, pattern.indptr, data, indices, indptr, positions)
    return make_csr(data[: indptr[-1]], indices[: indptr[-1]], indptr, pattern.shape), positions


@kernel
def _assign_entries(dense: np.ndarray, data: np.ndarray, indices: np.ndarray, indptr: np.ndarray) -> None:
    for row in range(len(dense)):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            dense[row, np.uint32(indices[entry])] = data[entry]


def assign_stored_entries(dense: np.ndarray, pattern: sparse.csr_array, values: np.ndarray) -> None:
    """Set the elements of `dense` at the stored entries of `pattern` to `values`, in place."""
    _assign_entries(dense, values, pattern.indices, pattern.indptr)


class CSRBuilder:
    """A CSR matrix that is built by appending blocks of rows.

    Collecting the blocks and stacking them would double the peak memory. `capacity` is the expected number of stored
    values. An overestimate is harmless, since pages that are never written use no memory.
    """

    def __init__(self, capacity: int, dtype: DTypeLike) -> None:
        self._data = np.empty(capacity, dtype)
        self._indices = np.empty(capacity, sparse.get_index_dtype(maxval=capacity))
        self._indptr_parts = [np.zeros(1, np.int64)]

    def append(self, block: sparse.csr_array) -> None:
        """Append the rows of `block`."""
        start = self._indptr_parts[-1][-1]
        if block.shape[0]:
            self._indptr_parts.append(start + block.indptr[1:])
        for buffer, values in (self._data, block.data), (self._indices, block.indices):
            stop = start + len(values)
            if stop > len(buffer):
                buffer.resize(int(_GROWTH_FACTOR * stop), refcheck=False)
            buffer[start:stop] = values

    def finish(self, n_columns: int) -> sparse.csr_array:
        """Return the matrix of all appended rows."""
        indptr = np.concatenate(self._indptr_parts)
        self._data.resize(indptr[-1], refcheck=False)
        self._indices.resize(indptr[-1], refcheck=False)
        return make_csr(self._data, self._indices, indptr, (len(indptr) - 1, n_columns))


def stack_blocks(blocks: Iterable[DenseOrCSRT], n_rows: int, n_values: int | None = None) -> DenseOrCSRT:
    """Stack blocks as they arrive, so that no value is in memory twice.

    Dense blocks total `n_rows` rows. Sparse ones total `n_values` stored values, by default estimated from the first.
    """
    blocks = iter(blocks)
    first: Any = next(blocks)
    if sparse.issparse(first):
        if n_values is None:
            n_values = int(_GROWTH_FACTOR * first.nnz * n_rows / max(first.shape[0], 1))
        builder = CSRBuilder(n_values, first.dtype)
        for block in chain([first], blocks):
            builder.append(block)
        return builder.finish(first.shape[1])
    stacked = np.empty((n_rows, *first.shape[1:]), first.dtype)
    start = 0
    for block in chain([first], blocks):
        stacked[start : start + len(block)] = block
        start += len(block)
    return stacked


def stack_rows(blocks: list[DenseOrCSRT]) -> DenseOrCSRT:
    """Stack blocks vertically. The list is emptied as they are copied."""
    n_rows = sum(block.shape[0] for block in blocks)
    n_values = sum(block.size for block in blocks)
    return stack_blocks((blocks.pop(0) for _ in range(len(blocks))), n_rows, n_values)


@kernel
def _copy_remapped_entries(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    column_map: np.ndarray,
    new_data: np.ndarray,
    new_indices: np.ndarray,
    new_indptr: np.ndarray,
) -> None:
    n_retained = np.uint64(0)
    for row in range(len(indptr) - 1):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            new_column = column_map[np.uint32(indices[entry])]
            value = data[entry]
            new_data[n_retained] = value
            new_indices[n_retained] = new_column
            n_retained += np.uint64((new_column >= 0) & (value != 0))
        new_indptr[row + 1] = n_retained


def _remap_columns(block: sparse.csr_array, column_map: np.ndarray, n_columns: int) -> sparse.csr_array:
    """Return the nonzero values after moving each column `j` to `column_map[j]`, or dropping it if that is negative."""
    data = np.empty(block.nnz + 1, block.dtype)
    indices = np.empty(block.nnz + 1, np.int32)
    indptr = np.zeros(len(block.indptr), np.int64)
    _copy_remapped_entries(block.data, block.indices, block.indptr, column_map, data, indices, indptr)
    return make_csr(data[: indptr[-1]], indices[: indptr[-1]], indptr, (block.shape[0], n_columns))


def take_columns(block: sparse.csr_array, columns: np.ndarray) -> sparse.csr_array:
    """Return `block[:, columns]` with sorted indices, or `block` itself if `columns` are all its columns in order."""
    if (np.diff(columns) <= 0).any():
        return block[:, columns].sorted_indices()
    if len(columns) == block.shape[1]:
        return block
    column_map = np.full(block.shape[1], -1, np.int32)
    column_map[columns] = np.arange(len(columns))
    return _remap_columns(block, column_map, len(columns))


def mask_columns(block: sparse.csr_array, column_mask: np.ndarray) -> sparse.csr_array:
    """Return a matrix of the same shape, without the values in columns where `column_mask` is false."""
    column_map = np.where(column_mask, np.arange(len(column_mask)), -1).astype(np.int32)
    return _remap_columns(block, column_map, block.shape[1])


def drop_zeros(block: sparse.csr_array) -> sparse.csr_array:
    """Return a copy of `block` without stored zeros."""
    return _remap_columns(block, np.arange(block.shape[1], dtype=np.int32), block.shape[1])


@ordered_kernel
def _add_product(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, dense: np.ndarray, product: np.ndarray
) -> None:
    for row in range(len(product)):
        product_row = product[row]
        start = np.uint64(indptr[row])
        stop = np.uint64(indptr[row + 1])
        remainder_start = stop - (stop - start) % np.uint64(4)
        # The loop over entries is unrolled four times. Values and indices are loaded before the loop over columns,
        # which would otherwise not vectorize. Unsigned indices need no check for a negative value.
        for entry in range(start, remainder_start, np.uint64(4)):
            value0 = data[entry]
            value1 = data[entry + np.uint64(1)]
            value2 = data[entry + np.uint64(2)]
            value3 = data[entry + np.uint64(3)]
            index0 = np.uint32(indices[entry])
            index1 = np.uint32(indices[entry + np.uint64(1)])
            index2 = np.uint32(indices[entry + np.uint64(2)])
            index3 = np.uint32(indices[entry + np.uint64(3)])
            for column in range(len(product_row)):
                partial_sum = product_row[column] + value0 * dense[index0, column] + value1 * dense[index1, column]
                product_row[column] = partial_sum + value2 * dense[index2, column] + value3 * dense[index3, column]
        for entry in range(remainder_start, stop):
            value = data[entry]
            index = np.uint32(indices[entry])
            for column in range(len(product_row)):
                product_row[column] += value * dense[index, column]


def multiply_sparse_dense(matrix: sparse.csr_array, dense: np.ndarray, add_to: np.ndarray | None = None) -> np.ndarray:
    """Return `matrix @ dense` in float32, several times as fast as SciPy, which is built without SIMD instructions.

    If `add_to` is given, the product is added to it in place.
    """
    product = np.zeros((matrix.shape[0], dense.shape[1]), np.float32) if add_to is None else add_to
    _add_product(matrix.data, matrix.indices, matrix.indptr, np.ascontiguousarray(dense, np.float32), product)
    return product


def replace_data(matrix: sparse.csr_array, data: np.ndarray) -> sparse.csr_array:
    """Return a float32 matrix with the values `data`, which shares the index arrays of `matrix`."""
    return sparse.csr_array((data.astype(np.float32, copy=False), matrix.indices, matrix.indptr), shape=matrix.shape)


def broadcast_to_data(matrix: sparse.csr_array, row_values: np.ndarray) -> np.ndarray:
    """Repeat each element of `row_values` for every stored value of its row, to align it with `matrix.data`."""
    return np.repeat(row_values, np.diff(matrix.indptr))


@kernel
def _sum_weighted_rows(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, weights: np.ndarray, sums: np.ndarray
) -> None:
    for row in range(len(sums)):
        total = 0.0
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            total += data[entry] * weights[np.uint32(indices[entry])]
        sums[row] = total


def sum_rows(matrix: sparse.csr_array, column_weights: np.ndarray | None = None) -> np.ndarray:
    """Return the weighted sum of each row in float64, without the float64 copy that SciPy's product would make."""
    weights = np.ones(matrix.shape[1]) if column_weights is None else column_weights
    sums = np.empty(matrix.shape[0])
    _sum_weighted_rows(matrix.data, matrix.indices, matrix.indptr, weights, sums)
    return sums


def materialize(values: MatrixContainer) -> MatrixContainer:
    """Compute a dask array, and return any other value unchanged."""
    return values.compute() if hasattr(values, "compute") else values


def to_dense(values: MatrixContainer) -> np.ndarray:
    """Convert a sparse, dense or dask array to a NumPy array."""
    values = materialize(values)
    return values.toarray() if sparse.issparse(values) else np.asarray(values)


@kernel
def _hash_csr_rows(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, hashes: np.ndarray) -> None:
    for row in range(len(hashes)):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            value_bits = np.uint64(np.float32(data[entry]).view(np.uint32))
            hashes[row] += generate_bits(value_bits, np.int64(indices[entry]))


def hash_rows(matrix: sparse.csr_array) -> np.ndarray:
    """Return a 64-bit hash of each row's float32 values. Equal rows have equal hashes."""
    hashes = np.zeros(matrix.shape[0], np.uint64)
    _hash_csr_rows(matrix.data, matrix.indices, matrix.indptr, hashes)
    return hashes
