import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

from threadpoolctl import threadpool_info

from truecounts._utils import blas, get_thread_count, limit_blas_threads, thread_map


def test_limit_is_restored_when_first_caller_exits_before_second():
    original_info = threadpool_info()
    first_entered = threading.Event()
    second_entered = threading.Event()
    first_exited = threading.Event()

    def run_first_caller():
        with limit_blas_threads():
            first_entered.set()
            second_entered.wait()
        first_exited.set()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(run_first_caller)
        first_entered.wait()
        with limit_blas_threads():
            second_entered.set()
            first_exited.wait()
            assert {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"} == {1}
        assert threadpool_info() == original_info


def test_thread_local_limit_is_set_in_workers(monkeypatch):
    """The mock library has a thread-local limit, as MKL does."""

    class ThreadLocalLibrary(threading.local):
        filepath = "mkl"
        num_threads = 3

    library = ThreadLocalLibrary()

    @contextmanager
    def set_limit(limits):
        original_limit = library.num_threads
        library.num_threads = limits
        yield
        library.num_threads = original_limit

    controller = SimpleNamespace(lib_controllers=[library], select=lambda **_: controller, limit=set_limit)
    monkeypatch.setattr(blas, "_get_blas_controller", lambda: controller)
    assert thread_map(lambda _: (library.num_threads, get_thread_count()), range(9)) == [(1, 3)] * 9
    assert library.num_threads == 3


def test_omp_num_threads_applies_if_blas_has_no_limit(monkeypatch):
    monkeypatch.setattr(blas, "_get_blas_controller", lambda: SimpleNamespace(lib_controllers=[]))
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert get_thread_count() == 5
