"""Hands the rows to a kernel in blocks of one fixed shape, so that memory is bounded and a new n compiles nothing.

A block is what one call receives, and only its first `count` rows mean anything. Within the call, a loop takes
it in tiles that fit the cache.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain, pairwise, zip_longest
from threading import Semaphore
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.engine.devices import Region, divide, is_card, room_on
from mlestat.inputs.data import Data
from mlestat.inputs.scans import copy_rows, take_rows
from mlestat.numerics.arrays import Array
from mlestat.numerics.memory import ALIGNMENT, aligned_empty, aligned_window, mapped_file, release_pages
from mlestat.numerics.threads import WORKERS, parallel_map

_KEPT_BYTES = 64 << 20  # of copied blocks, on the CPU
_BLOCK_ELEMENTS, _BLOCK_ROWS = 1 << 20, 1 << 16
_TILE_WORK, _TILE_ROWS = 1 << 17, 512
_SHARED_WORK = 1 << 19  # less than this is not worth a second core
_LIGHT_WORK = 64
_CARD_ELEMENTS, _CARD_ROWS = 1 << 27, 1 << 20
_IN_FLIGHT = 2  # blocks on one card: one being sent while another is worked on


class Cost(NamedTuple):
    """For one row of a Hessian, roughly."""

    read: int  # numbers taken from the data, or given back
    held: int  # numbers in memory at once
    work: int  # operations, apart from matrix products
    fixed: int = 0  # operations for each tile, however few its rows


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


class Blocks:
    """On the CPU the user's memory is read in place, or copied a block at a time.

    A card keeps as many blocks as it has room for, and is sent the others at each pass.
    """

    def __init__(self, data: Data, columns: Sequence[int], cost: Cost) -> None:
        self.data = data
        arrays = [*(data.columns[position].values for position in columns), data.frequencies, data.weights]
        regions = divide(arrays, data, cost.work)
        self._on_cpu = not is_card(regions[0].device)
        if self._on_cpu:
            self.tile = _power_of_two(min(_TILE_WORK // cost.work, _BLOCK_ELEMENTS // cost.held), 8, _TILE_ROWS)
            self.tile = max(self.tile, _power_of_two(cost.fixed // cost.held, 8, _BLOCK_ROWS // 4))
            # An odd number of cache lines, or the columns of a transposed piece would evict each other.
            self.size = _power_of_two(_BLOCK_ELEMENTS // cost.read, 2 * self.tile, _longest(data, cost)) + 8
        else:
            largest, rows = _power_of_two(_CARD_ELEMENTS // cost.held, 8, _CARD_ROWS), max(r.rows for r in regions)
            self.tile = self.size = min(largest, 4 ** math.ceil(math.log(max(rows, 1024), 4)))
        self._spans = [[(region, *span) for span in pairwise(self._ends(region, cost))] for region in regions]
        self._in_turn = [span for spans in zip_longest(*self._spans) for span in spans if span]
        self._mapped = [column for column in arrays if mapped_file(column)]
        self._staged: dict[int, Block] = {}
        self._room = {region.device: _KEPT_BYTES if self._on_cpu else room_on(region.device) for region in regions}
        self._turns = {device: nullcontext() if self._on_cpu else Semaphore(_IN_FLIGHT) for device in self._room}

    def map(self, kernel: Callable[[Block], Array], per_row: bool = False) -> Iterator[np.ndarray]:
        """The kernel's result on each block, under its device. For sums the devices take turns, to keep all busy."""

        def run(span: tuple[Region, int, int]) -> np.ndarray:
            region, start, stop = span
            with jax.default_device(region.device), self._turns[region.device]:
                result = np.asarray(kernel(self._staged.get(start) or self._stage(*span)))
            for column in self._mapped:
                release_pages(column)
            return result[: stop - start] if per_row else result

        return parallel_map(run, [*chain(*self._spans)] if per_row else self._in_turn)

    def _ends(self, region: Region, cost: Cost) -> list[int]:
        if not self._on_cpu:
            return [*range(region.start, region.stop, self.size), region.stop]
        shares = min(region.rows * cost.work // _SHARED_WORK, region.rows // self.tile, WORKERS)
        count = max(-(-region.rows // self.size), shares)
        count += count % 2 * (count > 1)
        return [region.start + region.rows * i // count for i in range(count + 1)]

    def _stage(self, region: Region, start: int, stop: int) -> Block:
        rows: Any = slice(start - region.origin, stop - region.origin)
        if self.data.kept is not None:
            rows = self.data.kept[start:stop] - region.origin
        place = self._on_host if self._on_cpu else self._for_card
        pieces, offsets, copied = zip(*((None, 0, 0) if c is None else place(c, rows) for c in region.columns))
        *columns, frequencies, weights = pieces
        block = Block(columns, frequencies, weights, np.array([stop - start, *offsets]), self.size, self.tile)
        if not self._on_cpu:
            block = jax.device_put(block, region.device)
        if sum(copied) <= self._room[region.device]:
            self._staged[start] = block
            self._room[region.device] -= sum(copied)
        return block

    def _on_host(self, column: np.ndarray, rows: slice | np.ndarray) -> tuple[Piece, int, int]:
        """A piece, the offset of its first row, and the bytes that were copied for it.

        A block with fewer rows than a tile is filled with copies of its last, so it holds only real rows.
        """
        shape, dtype, width = column.shape[1:], _native(column), math.prod(column.shape[1:])
        count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        length = (self.size * width // ALIGNMENT + 2) * ALIGNMENT  # whole cache lines, with room for an offset
        is_plain = dtype == column.dtype and column.flags.c_contiguous and column.flags.aligned
        if is_plain and isinstance(rows, slice) and count >= self.tile and column.size >= length:
            window, offset = aligned_window(column.reshape(-1), rows.start * width, length)
            return Piece(window, "flat", shape), offset, 0
        buffer = aligned_empty(length, dtype)
        used = buffer[: self.size * width]
        if _is_transposed(column):
            piece = Piece(used.reshape(*shape[::-1], self.size), "transposed", shape)
            target = piece.array.T
        else:
            piece, target = Piece(buffer, "flat", shape), used.reshape(self.size, *shape)
        copy_rows(column, rows, target[:count])
        target[count : self.tile] = target[count - 1]
        return piece, 0, target[:count].nbytes

    def _for_card(self, column: Array, rows: slice | np.ndarray) -> tuple[Piece, int, int]:
        """The same for a card, where a block is one tile."""
        shape, is_there = column.shape[1:], not isinstance(column, np.ndarray)
        if not isinstance(rows, slice) or rows.stop - rows.start < self.tile:
            rows = np.r_[rows].take(np.arange(self.tile), mode="clip")
        if is_there:
            array, offset = (column, rows.start) if isinstance(rows, slice) else (column[rows], 0)
            return Piece(array, "rows", shape), offset, 0 if array is column else array.nbytes
        part, transposed = column[rows] if isinstance(rows, slice) else take_rows(column, rows), _is_transposed(column)
        array = np.ascontiguousarray(part.T if transposed else part, _native(column))
        return Piece(array, "transposed" if transposed else "rows", shape), 0, array.nbytes


def _native(column: np.ndarray) -> np.dtype:
    return column.dtype if column.dtype.isnative and column.dtype.char != "g" else np.dtype(float)


def _is_transposed(column: np.ndarray) -> bool:
    return column.ndim > 1 and abs(column.strides[0]) < abs(column.strides[-1]) and column.shape[-1] > 1


def _longest(data: Data, cost: Cost) -> int:
    """Where millions of rows need little work each, handing over short blocks would take most of the time."""
    return _BLOCK_ELEMENTS if cost.work < _LIGHT_WORK and data.rows > 2 * _BLOCK_ELEMENTS else _BLOCK_ROWS


def _power_of_two(number: int, least: int, most: int) -> int:
    return 1 << (min(max(number, least), most).bit_length() - 1)
