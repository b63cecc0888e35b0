"""Work on all cores. NumPy and XLA release the interpreter while they compute."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

WORKERS = min(os.cpu_count() or 1, 16)  # more would only queue for the interpreter
_pool = ThreadPoolExecutor(WORKERS, thread_name_prefix="mlestat")  # starts its threads at first use


def parallel_map(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """The results in order, with only a few waiting at any time, so that memory stays bounded."""
    if len(items) == 1:
        yield function(items[0])
        return
    waiting: deque[Future[R]] = deque()
    for item in items:
        waiting.append(_pool.submit(function, item))
        if len(waiting) > 3 * WORKERS:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()
