"""Cuts the rows into blocks of a few fixed sizes, so that memory is bounded and a new n compiles nothing."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from mlestat.inputs.data import Data
from mlestat.numerics.arrays import Array
from mlestat.numerics.threads import parallel_map

T = TypeVar("T")

_ALIGNMENT = 64  # bytes; XLA on the CPU reads such a buffer in place
_RESIDENT_BYTES = 16 << 20  # data up to this size are staged once
_CPU_ELEMENTS, _CPU_ROWS = 1 << 20, 1 << 14  # a block's working set should stay in cache
_CARD_ELEMENTS, _CARD_ROWS = 1 << 27, 1 << 20
_SMALLEST_WORK = 1 << 18  # padding costs nothing to speak of below this many operations


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Piece:
    """One column of a block, in whichever form is cheapest to hand over. A kernel opens it."""

    array: Array
    start: Array | None = None  # the array is the whole column, already on the device
    transposed: bool = field(default=False, metadata={"static": True})

    def open(self, size: int, dtype: Any) -> Array:
        array = self.array.T if self.transposed else self.array
        if self.start is not None:
            array = jax.lax.dynamic_slice_in_dim(array, self.start, size)
        return array.astype(dtype)


class Block(NamedTuple):
    pieces: list[Piece]
    frequencies: Array  # zero for the rows at the front that only fill the block up
    weights: Array | None


def current_device() -> Any:
    device = jax.config.jax_default_device
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def block_size(rows: int, width: int, work: int) -> int:
    """The rows in a block, given the numbers that one row keeps in memory and the operations that it takes."""
    on_cpu = current_device().platform == "cpu"
    elements, most = (_CPU_ELEMENTS, _CPU_ROWS) if on_cpu else (_CARD_ELEMENTS, _CARD_ROWS)
    largest = _power_of_two(elements // width, 16, most)
    size = _power_of_two(_SMALLEST_WORK // work, 8, 1024)
    while 4 * size < rows:
        size *= 8
    return min(size, largest)


def _power_of_two(number: int, least: int, most: int) -> int:
    return 1 << (min(max(number, least), most).bit_length() - 1)


class Blocks:
    """On the CPU, large data are copied a block at a time, on the way into cache. A card gets them once."""

    def __init__(self, data: Data, columns: Sequence[int], size: int) -> None:
        self.data, self.size, self.device = data, size, current_device()
        self._columns = [data.columns[position].values for position in columns]
        self._ones = np.ones(size)
        self._on_cpu = self.device.platform == "cpu"
        self._starts = range(0, data.rows, size)
        self._resident = None
        row_bytes = 8 * sum(math.prod(column.shape[1:]) for column in self._columns)
        if not self._on_cpu or row_bytes * data.rows <= _RESIDENT_BYTES:
            self._ones = jax.device_put(self._ones, self.device)
            upload = lambda start: jax.device_put(self._stage(start), self.device)
            self._resident = list(parallel_map(upload, self._starts))

    def map(self, kernel: Callable[[Block], Array]) -> Iterator[np.ndarray]:
        """The kernel's result on each block, in order."""
        resident = self._resident

        def run(start: int) -> np.ndarray:
            if resident is not None:
                return np.asarray(kernel(resident[start // self.size]))
            with jax.default_device(self.device):
                return np.asarray(kernel(self._stage(start)))

        if self._on_cpu and self.size * len(self._starts) <= 4096:
            return map(run, self._starts)
        return parallel_map(run, self._starts)

    def map_rows(self, kernel: Callable[[Block], Array]) -> Iterator[np.ndarray]:
        """The same for a kernel with one result per row, without those of the filling."""
        for start, result in zip(self._starts, self.map(kernel)):
            yield result[self._filling(start) :]

    def _filling(self, start: int) -> int:
        return max(start + self.size - self.data.rows, 0)

    def _stage(self, start: int) -> Block:
        """The last block reaches back over earlier rows, or repeats the first, so it holds only real rows."""
        data, filling = self.data, self._filling(start)
        first = start - filling
        rows: Any = slice(first, first + self.size) if first >= 0 else np.arange(first, data.rows).clip(0)
        if data.kept is not None:
            rows = data.kept[rows]
        frequencies = self._ones if data.frequencies is None else data.frequencies[rows]
        if filling:
            frequencies = np.asarray(frequencies) * (np.arange(self.size) >= filling)
        weights = None if data.weights is None else data.weights[rows]
        return Block([self._piece(column, rows) for column in self._columns], frequencies, weights)

    def _piece(self, column: Array, rows: slice | np.ndarray) -> Piece:
        if not isinstance(column, np.ndarray):
            return Piece(column, np.asarray(rows.start)) if isinstance(rows, slice) else Piece(column[rows])
        transposed = column.ndim > 1 and abs(column.strides[0]) < abs(column.strides[-1])
        part = column[rows].T if transposed else column[rows]
        dtype = np.int64 if column.dtype.kind in "iu" else bool if column.dtype.kind == "b" else float
        if not self._on_cpu:
            return Piece(np.ascontiguousarray(part, dtype), transposed=transposed)
        return Piece(_aligned_copy(part, dtype), transposed=transposed)


def _aligned_copy(array: np.ndarray, dtype: Any) -> np.ndarray:
    length = array.size * np.dtype(dtype).itemsize
    memory = np.empty(length + _ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT
    copy = memory[offset : offset + length].view(dtype).reshape(array.shape)
    copy[...] = array
    return copy
