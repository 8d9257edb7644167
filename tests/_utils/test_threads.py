import threading

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from truecounts._utils import get_thread_count, thread_map


def test_thread_map_preserves_order_and_restores_blas_limits():
    original_limits = [library["num_threads"] for library in threadpool_info()]
    products = thread_map(lambda x: thread_map(lambda y: x * y, range(3)), range(50))
    assert products == [[0, x, 2 * x] for x in range(50)]
    with pytest.raises(ZeroDivisionError):
        thread_map(lambda x: 1 / x, range(-5, 5))
    assert [library["num_threads"] for library in threadpool_info()] == original_limits


def test_blas_limit_applies_to_thread_map():
    with threadpool_limits(1):
        assert get_thread_count() == 1
        assert set(thread_map(lambda _: threading.get_ident(), range(20))) == {threading.get_ident()}
