"""Work on all cores. NumPy and XLA release the interpreter while they compute."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_WORKERS = 16  # beyond this they would only queue for the interpreter


def parallel_map(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """The results in order, with only a few waiting at any time, so that memory stays bounded."""
    workers = min(os.cpu_count() or 1, _MOST_WORKERS)
    if len(items) < 3 or workers == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(workers) as pool:
        waiting: deque[Future[R]] = deque()
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
