"""Parallel execution: a thread pool maps kernels that release the GIL over blocks.

Block boundaries never depend on the number of threads, so results do not either. numba's threading layers are
avoided: they compile slowly, and the fallback layer aborts when two threads call it concurrently.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from .blas import get_thread_count, limit_blas_in_worker, limit_blas_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_PENDING_PER_THREAD = 3  # Bounds the memory of results that have not been consumed.

_thread_state = threading.local()
_chunk_pool_lock = threading.Lock()  # Held by the one dask task that may use a thread pool.


def make_slices(length: int, size: int) -> list[slice]:
    """Split `range(length)` into consecutive slices of at most `size` elements."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def get_block_row_count(n_columns: int, n_entries: int, min_rows: int, max_rows: int = 1 << 30) -> int:
    """Return the number of rows in a block of about `n_entries` entries, clipped to `[min_rows, max_rows]`."""
    n_rows = n_entries // max(n_columns, 1)
    return min(max(n_rows, min_rows), max_rows)


def _initialize_worker() -> None:
    _thread_state.is_worker = True
    limit_blas_in_worker()


def thread_imap(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` in order from a thread pool, buffering only a few results. Nested calls run serially."""
    with limit_blas_threads():
        n_threads = get_thread_count()
        if n_threads == 1 or getattr(_thread_state, "is_worker", False):
            yield from map(function, items)
            return
        pool = ThreadPoolExecutor(n_threads, initializer=_initialize_worker)
        pending: deque[Future[Result]] = deque()
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > _MAX_PENDING_PER_THREAD * n_threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def thread_map(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Return `[function(item) for item in items]`, computed by a thread pool."""
    items = list(items)
    if len(items) == 1:
        with limit_blas_threads():
            return [function(items[0])]
    return list(thread_imap(function, items))


def chunk_imap(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` in order within a dask task.

    File writers compute one chunk at a time, so that chunk may use all threads. Tasks that start while it runs are
    serial, to avoid oversubscription.
    """
    has_lock = _chunk_pool_lock.acquire(blocking=False)
    try:
        with limit_blas_threads():
            if has_lock:
                yield from thread_imap(function, items)
            else:
                yield from map(function, items)
    finally:
        if has_lock:
            _chunk_pool_lock.release()
