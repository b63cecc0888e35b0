"""Host memory that XLA can read in place, and mapped files that do not stay resident."""

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np

ALIGNMENT = 64  # bytes; XLA on the CPU reads such a buffer in place

_LARGE_FILE = 64 << 20


def aligned_empty(shape: tuple[int, ...], dtype: Any = float) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % ALIGNMENT
    return memory[offset : offset + size].view(dtype).reshape(shape)


def mapped_file(array: Any) -> mmap.mmap | None:
    """The large file behind an array, unless the array holds changes of its own (copy on write)."""
    while isinstance(base := getattr(array, "base", None), np.ndarray):
        array = base
    return (
        base if isinstance(base, mmap.mmap) and getattr(array, "mode", "c") != "c" and len(base) > _LARGE_FILE else None
    )


def release_pages(array: Any) -> None:
    """Hands a mapped file's pages back to the system's cache, from where the next read takes them again."""
    if (file := mapped_file(array)) is not None:
        with suppress(AttributeError, OSError):  # not every system takes advice
            file.madvise(mmap.MADV_DONTNEED)
