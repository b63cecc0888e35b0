"""Work on all cores. NumPy and XLA release the interpreter while they compute."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

WORKERS = min(os.cpu_count() or 1, 16)  # more would only queue for the interpreter
_pool = ThreadPoolExecutor(max(WORKERS - 1, 1), thread_name_prefix="mlestat")  # starts its threads at first use


def in_background(task: Callable[[], object]) -> None:
    """For work that only fills a cache. If it fails, whoever needs that entry meets the error again."""
    _pool.submit(task)


def parallel_map(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """The results in order, with only a few waiting at any time, so that memory stays bounded.

    The caller is one of the workers. If it slept, the system would often leave two of the others on one core.
    """
    if len(items) == 1:
        yield function(items[0])
        return
    pending, waiting = iter(items), deque[list[Any]]()
    while True:
        waiting.extend([_pool.submit(function, item), item] for item in islice(pending, 2 * WORKERS - len(waiting)))
        if not waiting:
            return
        for task in waiting:
            if waiting[0][0].done():
                break
            if task[0].cancel():
                task[0] = Future()
                task[0].set_result(function(task[1]))
        yield waiting.popleft()[0].result()
