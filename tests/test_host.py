"""Memory that is shared with XLA, and work that is shared among threads."""

import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mlestat.numerics.memory import ALIGNMENT, aligned_empty, aligned_window
from mlestat.numerics.threads import parallel_map


@pytest.mark.parametrize("dtype", ["f8", "f4", "i2", "u1"])
def test_a_window_is_aligned_covers_its_rows_and_stays_within_their_cache_lines(dtype):
    random, whole = np.random.default_rng(0), np.arange(1000).astype(dtype)
    for _ in range(300):
        flat = whole[random.integers(70) : random.integers(256 + 70, 1000)]
        start = random.choice([0, flat.size - 1, random.integers(flat.size)])
        window, offset = aligned_window(flat, start, 256)
        covered = flat[start : start + 256 - ALIGNMENT]
        assert_array_equal(window[offset : offset + covered.size], covered)
        assert window.ctypes.data % ALIGNMENT == 0
        assert flat.ctypes.data - ALIGNMENT < window.ctypes.data
        assert window.ctypes.data + window.nbytes < flat.ctypes.data + flat.nbytes + ALIGNMENT


def test_memory_is_recycled_only_once_no_view_of_it_is_left():
    view = aligned_empty(12_345).reshape(5, -1).T[:3]
    address, other = view.ctypes.data, aligned_empty(12_345)
    assert address % ALIGNMENT == 0 and not np.shares_memory(view, other)
    del view
    assert aligned_empty(12_345).ctypes.data == address


def test_results_come_in_order_and_errors_reach_the_caller():
    slowly = lambda i: time.sleep(0.002 * (i % 3)) or 1 / (40 - i)
    assert list(parallel_map(slowly, range(40))) == [1 / (40 - i) for i in range(40)]
    with pytest.raises(ZeroDivisionError):
        list(parallel_map(slowly, range(30, 50)))


def test_work_within_work_does_not_wait_for_itself():
    assert list(parallel_map(lambda n: sum(parallel_map(abs, range(n))), [5] * 40)) == [10] * 40
