"""A uniform interface to any cells x genes container, as a sequence of CSR blocks of cells."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial, reduce
from itertools import chain, pairwise
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar, TypeVarTuple, cast

import numpy as np
from anndata.experimental import read_elem_lazy
from scipy import sparse

from truecounts._stats import stack_blocks, stack_rows, take_columns
from truecounts._utils import (
    chunk_imap,
    get_block_row_count,
    import_dask_array,
    make_slices,
    thread_imap,
    thread_map,
    track_progress,
)
from truecounts._utils.types import DenseOrCSR, DenseOrCSRT, MatrixContainer

from .csr_reader import read_rows, to_canonical_csr

if TYPE_CHECKING:
    from dask.array import Array as DaskArray
    from dask.delayed import Delayed

Result = TypeVar("Result")
Combined = TypeVar("Combined")
PerCell = TypeVarTuple("PerCell")  # The types of the arrays that have one row for each cell.

_Combiner: TypeAlias = Callable[[Iterable[Result]], Combined]

_BLOCK_ENTRIES = 1 << 22  # A dense block of this size takes 16 MB, and makes Python's overhead negligible.
_MIN_BLOCK_CELLS = 64
_MAX_BLOCK_CELLS = 4096
_BLOCKS_PER_CHUNK = 8  # In a dask result whose input is not a dask array.
_REDUCTION_FAN_IN = 4  # The number of results that one dask task adds.


class _ChunkTask(NamedTuple):
    """The dask task for one row of chunks."""

    n_cells: int
    result: "Delayed"


def is_in_memory(container: MatrixContainer) -> bool:
    """Return whether `container` is a NumPy or SciPy matrix, and so neither backed nor lazy."""
    return sparse.issparse(container) or isinstance(container, np.ndarray)


def _get_block_size(n_genes: int) -> int:
    return get_block_row_count(n_genes, _BLOCK_ENTRIES, _MIN_BLOCK_CELLS, _MAX_BLOCK_CELLS)


def _process_chunk(
    function: Callable[..., Result],
    tiles: list[MatrixContainer],
    read_block: Callable[[MatrixContainer, slice], sparse.csr_array],
    block_size: int,
    combine: _Combiner[Result, Combined],
    *per_cell: np.ndarray,
) -> Combined:
    """Apply `function` to each block of the `tiles` in one row of dask chunks, and `combine` the results."""
    chunk = tiles[0] if len(tiles) == 1 else sparse.hstack([sparse.csr_array(tile) for tile in tiles])
    if sparse.issparse(chunk):
        chunk = chunk.tocsr()

    def process_block(rows: slice) -> Result:
        return function(read_block(chunk, rows), *(values[rows] for values in per_cell))

    return combine(chunk_imap(process_block, make_slices(chunk.shape[0], block_size)))


def _add_pair(left: Result, right: Result) -> Result:
    if isinstance(left, tuple) and isinstance(right, tuple):
        return cast(Result, tuple(map(operator.add, left, right)))
    return operator.add(left, right)


def _sum_results(results: Iterable[Result]) -> Result:
    return reduce(_add_pair, results)


def _stack_results(like: DenseOrCSR, results: Iterable[DenseOrCSRT]) -> DenseOrCSR:
    stacked = stack_rows(list(results))
    return stacked if isinstance(like, np.ndarray) else type(like)(stacked)


def _subset_block(columns: np.ndarray | None, block: sparse.csr_array, row_mask: np.ndarray) -> sparse.csr_array:
    if not row_mask.all():
        block = block[row_mask]
    return block if columns is None else take_columns(block, columns)


class BlockMatrix:
    """A matrix that applies a function to each block of cells, whether it is in memory, backed or a dask array.

    `map`, `sum`, `stack` and `stack_lazy` call `function(block, *slices)`. `block` is canonical CSR of `dtype`, and
    must not be modified. `slices` are the rows of the `per_cell` arrays for the cells of the block. To run on a dask
    cluster, `function` must be picklable and must not capture arrays with a row for every cell. `description` labels
    the progress bar.

    Parameters
    ----------
    container
        Matrix of shape `(n_cells, n_genes)`.
    name
        The name of the matrix in messages.
    dtype
        The type of the blocks. By default float64 if the container is, and otherwise float32.
    column_mask
        Boolean array of shape `(n_genes,)`. Columns where it is false are read as zeros.
    min_block_size
        The minimum number of cells in a block.
    """

    def __init__(
        self,
        container: MatrixContainer,
        name: str = "X",
        dtype: type | None = None,
        column_mask: np.ndarray | None = None,
        min_block_size: int = 1,
    ) -> None:
        self.name = name
        self.shape: tuple[int, int] = (int(container.shape[0]), int(container.shape[1]))
        is_float64 = container.dtype.kind == "f" and container.dtype.itemsize > 4
        self.dtype: type = dtype or (np.float64 if is_float64 else np.float32)
        self.is_dask = hasattr(container, "to_delayed")
        self.is_sparse = hasattr(container._meta if self.is_dask else container, "format")
        self._container = container
        self._column_mask = None if column_mask is None or column_mask.all() else column_mask
        self._block_size = max(_get_block_size(self.shape[1]), min_block_size)
        self._block_slices = make_slices(self.shape[0], self._block_size)
        self._chunk_size = _BLOCKS_PER_CHUNK * self._block_size
        self._read_block = partial(read_rows, dtype=self.dtype, column_mask=self._column_mask)

    @property
    def sparse_type(self) -> type:
        """The CSR class for results: `csr_array` if the container has sparse arrays, and otherwise `csr_matrix`."""
        example = self._container._meta if self.is_dask else self._container
        if self.is_sparse and not sparse.issparse(example):  # anndata's settings decide what a backed file returns.
            example = example[:1, :1]
        return sparse.csr_array if isinstance(example, sparse.sparray) else sparse.csr_matrix

    @cached_property
    def _row_container(self) -> MatrixContainer:
        """The container in a format that can be read by row. A CSC file has to be loaded for that."""
        if getattr(self._container, "format", "csr") == "csr":
            return self._container
        in_memory = self._container if sparse.issparse(self._container) else self._container.to_memory()
        return in_memory.tocsr()

    @cached_property
    def _cached_blocks(self) -> list[sparse.csr_array]:
        """The blocks of an in-memory container, which are converted only once. For others, an empty list."""
        if not is_in_memory(self._row_container):
            return []
        return thread_map(partial(self._read_block, self._row_container), self._block_slices)

    def map(
        self,
        function: Callable[[sparse.csr_array, *PerCell], Result],
        *per_cell: *PerCell,
        description: str = "Reading",
    ) -> list[Result]:
        """Return the results of `function` for all blocks, in order."""
        if not self.is_dask:
            return list(self._iter_results(function, per_cell, description))
        from dask import compute

        tasks = self._make_tasks(function, list, per_cell)
        return list(chain.from_iterable(compute(*(task.result for task in tasks))))

    def sum(
        self,
        function: Callable[[sparse.csr_array, *PerCell], Result],
        *per_cell: *PerCell,
        description: str = "Reading",
    ) -> Result:
        """Return the sum of the results of `function`, without keeping them all. Tuples are added elementwise."""
        if not self.is_dask:
            return _sum_results(self._iter_results(function, per_cell, description))
        from dask import delayed

        sums = [task.result for task in self._make_tasks(function, _sum_results, per_cell)]
        while len(sums) > 1:
            sums = [delayed(_sum_results)(sums[group]) for group in make_slices(len(sums), _REDUCTION_FAN_IN)]
        return sums[0].compute()

    def stack(
        self,
        function: Callable[[sparse.csr_array, *PerCell], DenseOrCSRT],
        *per_cell: *PerCell,
        description: str = "Reading",
    ) -> DenseOrCSRT:
        """Return the dense or CSR results of `function`, stacked vertically. Dense ones need a row for each cell."""
        if self.is_dask:
            return stack_rows(self.map(function, *per_cell))
        return stack_blocks(self._iter_results(function, per_cell, description), self.shape[0])

    def stack_lazy(
        self, function: Callable[[sparse.csr_array, *PerCell], DenseOrCSR], *per_cell: *PerCell, like: DenseOrCSR
    ) -> "DaskArray":
        """Return the result of `stack` as a dask array, whose chunks have the class, dtype and width of `like`."""
        dask_array = import_dask_array()
        if not (self.is_dask or is_in_memory(self._row_container)):
            return self._reopen_with_dask().stack_lazy(function, *per_cell, like=like)
        tasks = self._make_tasks(function, partial(_stack_results, like), per_cell)
        return dask_array.concatenate(
            [dask_array.from_delayed(task.result, (task.n_cells, like.shape[1]), meta=like) for task in tasks]
        )

    def take(self, cells: np.ndarray | None = None, columns: np.ndarray | None = None) -> sparse.csr_array:
        """Return the rows `cells` (sorted indices) and the `columns`, by default all, as a new matrix in memory."""
        if columns is not None and self._column_mask is None and is_in_memory(self._container):
            rows = self._container if cells is None else self._container[cells]
            return to_canonical_csr(rows[:, columns], self.dtype)
        if cells is not None and self._column_mask is None and sparse.issparse(self._row_container):
            return to_canonical_csr(self._row_container[cells], self.dtype)
        row_mask = np.zeros(self.shape[0], bool)
        row_mask[slice(None) if cells is None else cells] = True
        return stack_rows(self.map(partial(_subset_block, columns), row_mask))

    def to_float64(self) -> "BlockMatrix":
        """Return the same matrix with float64 blocks, for integers that float32 cannot represent."""
        return BlockMatrix(self._row_container, self.name, np.float64, self._column_mask)

    def enlarge_blocks(self) -> "BlockMatrix":
        """Return the same matrix in large blocks, for a function with high overhead that never makes a block dense."""
        return BlockMatrix(self._row_container, self.name, self.dtype, self._column_mask, _MAX_BLOCK_CELLS // 2)

    def _reopen_with_dask(self) -> "BlockMatrix":
        """Return a backed matrix as a dask array whose tasks each open the file.

        Writing a backed AnnData closes its file first, so the tasks cannot use the open handle.
        """
        element = getattr(self._row_container, "group", self._row_container)
        lazy_array = read_elem_lazy(element, chunks=(min(self._chunk_size, self.shape[0]), self.shape[1]))
        return BlockMatrix(lazy_array, self.name, self.dtype, self._column_mask)

    def _iter_results(
        self, function: Callable[..., Result], per_cell: Sequence[MatrixContainer], description: str
    ) -> Iterable[Result]:
        """Apply `function` to the blocks of an in-memory or backed container, in a thread pool."""
        cached_blocks = self._cached_blocks

        def process_block(index: int) -> Result:
            rows = self._block_slices[index]
            block = cached_blocks[index] if cached_blocks else self._read_block(self._row_container, rows)
            return function(block, *(values[rows] for values in per_cell))

        n_blocks = len(self._block_slices)
        return track_progress(thread_imap(process_block, range(n_blocks)), description, n_blocks)

    def _make_tasks(
        self, function: Callable[..., Result], combine: _Combiner[Result, object], per_cell: Sequence[MatrixContainer]
    ) -> list[_ChunkTask]:
        """Return a `_process_chunk` task for each nonempty row of chunks."""
        from dask import delayed

        if self.is_dask:
            boundaries = np.cumsum([0, *self._row_container.chunks[0]]).tolist()
            chunk_slices = [slice(start, stop) for start, stop in pairwise(boundaries)]
            tile_rows = [list(tiles) for tiles in self._row_container.to_delayed()]
        else:
            # The chunks are copies, so that later changes to an in-memory matrix do not affect a lazy result.
            chunk_slices = make_slices(self.shape[0], self._chunk_size)
            tile_rows = [[read_rows(self._row_container, rows, self.dtype).copy()] for rows in chunk_slices]
        # As graph nodes of their own, the functions are serialized once and not once for each task.
        function_node = delayed(function, traverse=False)
        reader_node = delayed(self._read_block, traverse=False)
        tasks = []
        for rows, tiles in zip(chunk_slices, tile_rows, strict=True):
            if rows.stop > rows.start:
                slices = [values[rows] for values in per_cell]
                result = delayed(_process_chunk)(function_node, tiles, reader_node, self._block_size, combine, *slices)
                tasks.append(_ChunkTask(rows.stop - rows.start, result))
        return tasks
