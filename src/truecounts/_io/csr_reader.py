"""Read rows of any matrix container as canonical CSR: sorted 32-bit indices, no duplicates and no stored zeros."""

from typing import Literal

import numpy as np
from scipy import sparse

from truecounts._stats import mask_columns, to_csr
from truecounts._utils.types import MatrixContainer

# numba would compile each kernel again for an array that lacks one of these flags.
_REQUIRED_FLAGS: tuple[Literal["C_CONTIGUOUS", "WRITEABLE"], ...] = ("C_CONTIGUOUS", "WRITEABLE")


def _make_canonical_csr(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, n_columns: int, dtype: type
) -> sparse.csr_array:
    """Return a canonical matrix that shares the arrays where possible, and never modifies them."""
    # The attributes are assigned directly, since SciPy's constructor would copy these views of the user's arrays.
    block = sparse.csr_array((len(indptr) - 1, n_columns))
    block.data = np.require(data, dtype, _REQUIRED_FLAGS)
    block.indices = np.require(indices, np.int32, _REQUIRED_FLAGS)
    block.indptr = np.require(indptr, np.int32, _REQUIRED_FLAGS)
    if not (block.has_canonical_format and block.data.all()):
        block = block.copy()
        block.sum_duplicates()
        block.eliminate_zeros()
    return block


def to_canonical_csr(matrix: MatrixContainer, dtype: type) -> sparse.csr_array:
    """Convert a dense or sparse matrix in memory to canonical CSR of `dtype`, without modifying it."""
    if not sparse.issparse(matrix):
        return to_csr(np.asarray(matrix, dtype))
    matrix = matrix.tocsr()
    return _make_canonical_csr(matrix.data, matrix.indices, matrix.indptr, matrix.shape[1], dtype)


def read_rows(
    container: MatrixContainer, rows: slice, dtype: type, column_mask: np.ndarray | None = None
) -> sparse.csr_array:
    """Return `container[rows]` as canonical CSR, which may share memory with `container`.

    Parameters
    ----------
    container
        A dense or CSR matrix, in memory or backed.
    rows
        A slice with an explicit start and stop.
    dtype
        The type of the values in the result.
    column_mask
        Boolean array of shape `(n_columns,)`. Columns where it is false are read as zeros.
    """
    if sparse.issparse(container):
        indptr = container.indptr[rows.start : rows.stop + 1]
        entries = slice(indptr[0], indptr[-1])
        block = _make_canonical_csr(
            container.data[entries], container.indices[entries], indptr - indptr[0], container.shape[1], dtype
        )
    else:
        block = to_canonical_csr(container[rows], dtype)
    return block if column_mask is None else mask_columns(block, column_mask)
