"""Hands the rows to a kernel in blocks of one fixed shape, so that memory is bounded and a new n compiles nothing.

A block is what one call receives, and only its first `count` rows mean anything. Within the call, a loop takes
it in tiles that fit the cache.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.inputs.data import Data
from mlestat.numerics.arrays import Array, gather
from mlestat.numerics.threads import parallel_map

_ALIGNMENT = 64  # bytes; XLA on the CPU reads such a buffer in place
_KEPT_BYTES = 64 << 20  # of copied blocks, on the CPU
_BLOCK_ELEMENTS, _BLOCK_ROWS = 1 << 20, 1 << 16
_TILE_WORK, _TILE_ROWS = 1 << 17, 512
_SHARED_WORK = 1 << 20  # less than this is not worth a second core
_CARD_ELEMENTS, _CARD_ROWS = 1 << 27, 1 << 20


class Cost(NamedTuple):
    """For one row of a Hessian, roughly."""

    read: int  # numbers taken from the data, or given back
    held: int  # numbers in memory at once
    work: int  # operations, apart from matrix products


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Piece:
    """One column of a block, in whichever form is cheapest to hand over."""

    array: Array
    form: str = field(metadata={"static": True})  # "rows", "transposed", or "flat"
    row_shape: tuple[int, ...] = field(metadata={"static": True})

    def tile(self, offset: Array, start: Array, size: int) -> Array:
        if self.form == "flat":
            width = math.prod(self.row_shape)
            return _cut(self.array, offset + start * width, size * width, 0).reshape(size, *self.row_shape)
        if self.form == "transposed":
            return _cut(self.array, start, size, self.array.ndim - 1).T
        return _cut(self.array, offset + start, size, 0)


def _cut(array: Array, start: Array, size: int, axis: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Block:
    columns: list[Piece]
    frequencies: Piece | None
    weights: Piece | None
    positions: Array  # the count of rows, then the offset into each piece
    size: int = field(metadata={"static": True})
    tile: int = field(metadata={"static": True})

    def open(self, number: Array) -> tuple[Array, list[Array], Array, Array]:
        """A tile's first row, columns, frequencies and weights. The last tile overlaps, with weights of zero."""
        count, *offsets = self.positions
        start = jnp.maximum(jnp.minimum(number * self.tile, count - self.tile), 0)
        rows = start + jnp.arange(self.tile)
        pieces = [*self.columns, self.frequencies, self.weights]
        *columns, frequencies, weights = (
            1.0 if piece is None else piece.tile(offset, start, self.tile) for piece, offset in zip(pieces, offsets)
        )
        frequencies = jnp.where((rows >= number * self.tile) & (rows < count), frequencies, 0.0)
        return start, columns, frequencies, frequencies * weights

    def loop(self, body: Callable[[Array, Any], Any], first: Any) -> Any:
        if self.size == self.tile:
            return body(0, first)
        return jax.lax.fori_loop(0, (self.positions[0] + self.tile - 1) // self.tile, body, first)


def current_device() -> Any:
    device = jax.config.jax_default_device
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


class Blocks:
    """On the CPU the user's memory is read in place, or copied a block at a time. A card gets the rows once."""

    def __init__(self, data: Data, columns: Sequence[int], cost: Cost) -> None:
        self.data, self.device = data, current_device()
        self._columns = [*(data.columns[position].values for position in columns), data.frequencies, data.weights]
        self._on_cpu = self.device.platform == "cpu"
        if self._on_cpu:
            self.tile = _power_of_two(min(_TILE_WORK // cost.work, _BLOCK_ELEMENTS // cost.held), 8, _TILE_ROWS)
            # An odd number of cache lines, or the columns of a transposed piece would evict each other.
            self.size = _power_of_two(_BLOCK_ELEMENTS // cost.read, 2 * self.tile, _BLOCK_ROWS) + 8
            shares = min(data.rows * cost.work // _SHARED_WORK, data.rows // self.tile, 8)
            count = max(-(-data.rows // self.size), shares)
            count += count % 2 * (count > 1)
        else:
            largest = _power_of_two(_CARD_ELEMENTS // cost.held, 8, _CARD_ROWS)
            self.tile = self.size = min(largest, 4 ** math.ceil(math.log(max(data.rows, 1024), 4)))
            count = -(-data.rows // self.size)
        ends = [data.rows * i // count if self._on_cpu else min(i * self.size, data.rows) for i in range(count + 1)]
        self._spans = list(pairwise(ends))
        self._staged: dict[int, Block] = {}
        self._room = _KEPT_BYTES if self._on_cpu else math.inf

    def map(self, kernel: Callable[[Block], Array], per_row: bool = False) -> Iterator[np.ndarray]:
        """The kernel's result on each block, in order."""

        def run(span: tuple[int, int]) -> np.ndarray:
            with jax.default_device(self.device):
                result = np.asarray(kernel(self._staged.get(span[0]) or self._stage(*span)))
            return result[: span[1] - span[0]] if per_row else result

        return parallel_map(run, self._spans)

    def _stage(self, start: int, stop: int) -> Block:
        """A block with fewer rows than a tile is filled with copies of its last, so it holds only real rows."""
        rows: Any = slice(start, stop)
        if stop - start < self.tile:
            rows = np.arange(start, start + self.tile).clip(max=stop - 1)
        if self.data.kept is not None:
            rows = self.data.kept[rows]
        pieces, offsets, copied = zip(*(self._piece(column, rows) for column in self._columns))
        *columns, frequencies, weights = pieces
        block = Block(columns, frequencies, weights, np.array([stop - start, *offsets]), self.size, self.tile)
        if not self._on_cpu:
            block = jax.device_put(block, self.device)
        if sum(copied) <= self._room:
            self._staged[start] = block
            self._room -= sum(copied)
        return block

    def _piece(self, column: Array | None, rows: slice | np.ndarray) -> tuple[Piece | None, int, int]:
        """A piece, the offset of its first row, and the bytes that were copied for it."""
        if column is None:
            return None, 0, 0
        shape = column.shape[1:]
        if not isinstance(column, np.ndarray):
            array, offset = (column, rows.start) if isinstance(rows, slice) else (column[rows], 0)
            return Piece(array, "rows", shape), offset, 0
        dtype = column.dtype if column.dtype.isnative and column.dtype.char != "g" else np.dtype(float)
        transposed = column.ndim > 1 and abs(column.strides[0]) < abs(column.strides[-1]) and shape[-1] > 1
        length = self.size * math.prod(shape) + _ALIGNMENT
        if self._on_cpu and isinstance(rows, slice) and dtype == column.dtype and column.flags.c_contiguous:
            window = _window(column.reshape(-1), rows.start * math.prod(shape), rows.stop * math.prod(shape), length)
            if window is not None:
                return Piece(window[0], "flat", shape), window[1], 0
        part = column[rows] if isinstance(rows, slice) else gather(column, rows)
        if not self._on_cpu:
            array = np.ascontiguousarray(part.T if transposed else part, dtype)
            return Piece(array, "transposed" if transposed else "rows", shape), 0, 0
        buffer = _aligned_empty(length, dtype)
        if transposed:
            buffer = buffer[:-_ALIGNMENT].reshape(*shape[::-1], self.size)
            buffer[..., : len(part)] = part.T
        else:
            buffer[: part.size].reshape(part.shape)[...] = part
        return Piece(buffer, "transposed" if transposed else "flat", shape), 0, part.nbytes


def _window(flat: np.ndarray, start: int, stop: int, length: int) -> tuple[np.ndarray, int] | None:
    """An aligned view of the given length that covers the elements, and their offset in it."""
    first = min(start, flat.size - length)
    first -= (flat.ctypes.data + first * flat.itemsize) % _ALIGNMENT // flat.itemsize
    return (flat[first : first + length], start - first) if first >= 0 and first + length >= stop else None


def _aligned_empty(length: int, dtype: np.dtype) -> np.ndarray:
    memory = np.empty(length * dtype.itemsize + _ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT
    return memory[offset : offset + length * dtype.itemsize].view(dtype)


def _power_of_two(number: int, least: int, most: int) -> int:
    return 1 << (min(max(number, least), most).bit_length() - 1)
