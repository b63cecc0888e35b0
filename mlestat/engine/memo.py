"""Keeps the most recent of the things that are slow to make, so that memory levels off over many models."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Generic, TypeVar

T = TypeVar("T")


class Memo(Generic[T]):
    """`lru_cache`, for a value that takes more to make than its key holds."""

    def __init__(self) -> None:
        self._slot: Callable[[Hashable], list[T]] = lru_cache(maxsize=64)(lambda _: [])

    def get(self, key: Hashable, create: Callable[[], T]) -> T:
        if not (slot := self._slot(key)):
            slot.append(create())
        return slot[0]
