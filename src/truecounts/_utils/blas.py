"""Limit BLAS to one thread while the package's thread pools run, and restore the limit afterward.

OpenBLAS has one process-wide limit, which only the thread that set it can restore. A dedicated thread therefore sets
it when the first caller enters `limit_blas_threads`, and restores it when the last caller exits. MKL has a thread-local
limit, and Accelerate has none.
"""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

import scipy.linalg  # noqa: F401  SciPy's BLAS must be loaded before threadpoolctl lists the libraries.
from joblib import cpu_count
from threadpoolctl import ThreadpoolController


class _ProcessLimit:
    """The reference-counted state of the process-wide limit."""

    lock = threading.Lock()
    n_callers = 0
    original_thread_count = 1  # The limit before the first caller entered.
    cleanup = ExitStack()


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def get_thread_count() -> int:
    """Return the number of threads to use: that of BLAS, so that `OMP_NUM_THREADS` and threadpoolctl apply."""
    if _ProcessLimit.n_callers:
        return _ProcessLimit.original_thread_count
    blas_limit = min((library.num_threads for library in _get_blas_controller().lib_controllers), default=0)
    if blas_limit:
        return blas_limit
    omp_setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    omp_limit = int(omp_setting) if omp_setting.isdigit() else 0
    return omp_limit or cpu_count()


def _apply_limit(cleanup: ExitStack) -> None:
    """Limit BLAS to one thread until `cleanup` is closed."""
    controller = _get_blas_controller()
    # Skip libraries that are already limited: restoring their current value later would make the limit permanent.
    multithreaded_paths = [library.filepath for library in controller.lib_controllers if library.num_threads > 1]
    if multithreaded_paths:
        cleanup.enter_context(controller.select(filepath=multithreaded_paths).limit(limits=1))


def _acquire_process_limit() -> None:
    with _ProcessLimit.lock:
        if not _ProcessLimit.n_callers:
            _ProcessLimit.original_thread_count = get_thread_count()
            limit_cleanup = ExitStack()
            limit_thread = _ProcessLimit.cleanup.enter_context(ThreadPoolExecutor(1))
            _ProcessLimit.cleanup.callback(limit_thread.submit, limit_cleanup.close)
            limit_thread.submit(_apply_limit, limit_cleanup).result()
        _ProcessLimit.n_callers += 1


def _release_process_limit() -> None:
    with _ProcessLimit.lock:
        _ProcessLimit.n_callers -= 1
        if not _ProcessLimit.n_callers:
            _ProcessLimit.cleanup.close()


def limit_blas_in_worker() -> None:
    """Set the thread-local limit of a worker thread.

    The worker exits inside its parent's `limit_blas_threads` context, so nothing has to be restored.
    """
    _apply_limit(ExitStack())


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, because its idle threads busy-wait and would compete with those of `thread_map`."""
    _acquire_process_limit()
    try:
        with ExitStack() as thread_local_cleanup:
            _apply_limit(thread_local_cleanup)
            yield
    finally:
        _release_process_limit()
