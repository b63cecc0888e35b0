"""Hands the rows to a kernel in blocks of one fixed shape, so that memory is bounded and a new n compiles nothing."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import chain, pairwise, zip_longest
from typing import Any, NamedTuple

import jax
import numpy as np

from mlestat.engine.devices import Region, divide, is_card, room_on
from mlestat.engine.pieces import KEPT_BYTES, Block, Piece, piece_for_card, piece_on_host
from mlestat.inputs.data import Data
from mlestat.numerics.arrays import Array
from mlestat.numerics.memory import mapped_file, release_pages
from mlestat.numerics.threads import WORKERS, in_background, parallel_map

_BLOCK_ELEMENTS, _BLOCK_ROWS = 1 << 20, 1 << 16
_TILE_WORK, _TILE_ROWS = 1 << 17, 512
_SHARED_WORK = 1 << 19  # less than this is not worth a second core
_LIGHT_WORK = 64
_MANY_COLUMNS = 12
_BURST, _NARROW = 8, 256  # so many blocks are started at once, if rows are so narrow that their results are small
_CARD_ELEMENTS, _CARD_ROWS = 1 << 27, 1 << 20
_SENT_ELEMENTS = 1 << 23  # in one block; a card takes many such pieces several times faster than one large one
_CARD_WORK = 1 << 27  # a card does this much in about the time of a step on the host


class Cost(NamedTuple):
    """For one row of a Hessian, roughly."""

    read: int  # numbers taken from the data, or given back
    held: int  # numbers in memory at once
    work: int  # operations, apart from matrix products
    fixed: int = 0  # operations for each tile, however few its rows
    stretch: int = 1  # times the usual length of a block on the CPU, where a longer one costs no memory


class _Span(NamedTuple):
    region: Region
    start: int
    stop: int
    repeated: int = 0  # its first rows, which belong to the span before


def cut(data: Data, columns: Sequence[int], cost: Cost) -> "Blocks":
    arrays = [*(data.columns[position].values for position in columns), data.frequencies, data.weights]
    regions = divide(arrays, data, cost.work)
    return (_OnCards if is_card(regions[0].device) else _OnCpu)(data, regions, cost)


class Blocks(ABC):
    size: int
    tile: int
    is_quick = False  # whether a whole pass costs no more than one over a subsample would

    def __init__(self, data: Data, regions: Sequence[Region], cost: Cost) -> None:
        self.data = data
        self._spans = [self._split(region, cost) for region in regions]
        self._mapped = [column for column in regions[0].columns if mapped_file(column)]
        self._burst = _BURST if max(cost.read, cost.fixed**0.5) <= _NARROW and not self._mapped else 1
        self._staged: dict[int, Block] = {}
        self._room = {region.device: self._room_on(region.device) for region in regions}

    def each(self, kernel: Callable[[Block], Array]) -> Iterator[np.ndarray]:
        """A kernel's result for each row, a block at a time."""
        run = lambda span: self._run(kernel, [span])[0][span.repeated : span.stop - span.start]
        return parallel_map(run, [*chain(*self._spans)])

    def sum(self, kernel: Callable[[Block], Array]) -> np.ndarray:
        """Of the kernel's results. The devices take turns, to keep all busy."""
        in_turn = [*filter(None, chain(*zip_longest(*map(self._bursts, self._spans))))]
        return reduce(np.add, chain.from_iterable(parallel_map(partial(self._run, kernel), in_turn)))

    def compile_ahead(self, lower: Callable[[Block], jax.stages.Lowered]) -> None:
        """Tracing stays on this thread, and XLA's part goes to another."""
        span = self._spans[0][0]
        on_device = partial(jax.default_device, span.region.device)  # which is part of the key to compiled code
        with on_device():
            in_background(on_device()(lower(self._staged.get(span.stop) or self._stage(span)).compile))

    def _bursts(self, spans: Sequence[_Span]) -> list[Sequence[_Span]]:
        count = WORKERS * math.ceil(len(spans) / self._burst / WORKERS)
        return [spans[len(spans) * i // count : len(spans) * (i + 1) // count] for i in range(count)]

    def _run(self, kernel: Callable[[Block], Array], spans: Sequence[_Span]) -> list[np.ndarray]:
        """Starts all the blocks before it waits, so that the device does not idle while Python hands over the next."""
        results = []
        with jax.default_device(spans[0].region.device):
            for span in spans:
                result = kernel(self._staged.get(span.stop) or self._stage(span))
                results.append(result if span.stop in self._staged else np.asarray(result))  # which frees a copy
            results = list(map(np.asarray, results))
        for column in self._mapped:
            release_pages(column)
        return results

    def _stage(self, span: _Span) -> Block:
        region, start, stop, repeated = span
        rows: Any = slice(start - region.origin, stop - region.origin)
        if self.data.kept is not None:
            rows = self.data.kept[start:stop] - region.origin
        placed = ((None, 0, 0) if column is None else self._piece(column, rows) for column in region.columns)
        pieces, offsets, copied = zip(*placed)
        *columns, frequencies, weights = pieces
        positions = np.array([stop - start, start, repeated, *offsets])
        block = self._send(Block(columns, frequencies, weights, positions, self.size, self.tile), region.device)
        if sum(copied) <= self._room[region.device]:
            self._staged[stop] = block
            self._room[region.device] -= sum(copied)
        return block

    @abstractmethod
    def _split(self, region: Region, cost: Cost) -> list[_Span]: ...

    @abstractmethod
    def _piece(self, column: Array, rows: slice | np.ndarray) -> tuple[Piece, int, int]: ...

    def _room_on(self, device: Any) -> float:
        return KEPT_BYTES

    def _send(self, block: Block, device: Any) -> Block:
        return block


class _OnCpu(Blocks):
    """The user's memory is read in place, or copied a block at a time."""

    def __init__(self, data: Data, regions: Sequence[Region], cost: Cost) -> None:
        # Where millions of rows need little work each, handing over short blocks would take most of the time.
        is_light = cost.work < _LIGHT_WORK and data.rows > 2 * _BLOCK_ELEMENTS
        longest_tile, longest = (4 * _TILE_ROWS, _BLOCK_ELEMENTS) if is_light else (_TILE_ROWS, _BLOCK_ROWS)
        self.tile = _power_of_two(min(_TILE_WORK // cost.work, _BLOCK_ELEMENTS // cost.held), 1, longest_tile)
        self.tile = max(self.tile, _power_of_two(min(cost.fixed // cost.held, data.length), 1, _BLOCK_ROWS // 4))
        if data.length == 1:  # a whole series, say, whose loop XLA compiles best when it is not in a batch
            self.tile = 1
        # Each column has a price for being handed over, so a table of many gets larger blocks.
        elements = _BLOCK_ELEMENTS * (1 + (len(regions[0].columns) > _MANY_COLUMNS))
        # An odd number of cache lines, or the columns of a transposed piece would evict each other.
        self.size = _power_of_two(elements // cost.read, 2 * self.tile, longest) * cost.stretch + 8
        super().__init__(data, regions, cost)

    def _split(self, region: Region, cost: Cost) -> list[_Span]:
        shares = min(region.rows * cost.work // _SHARED_WORK, region.rows // self.tile, WORKERS)
        count = max(-(-region.rows // self.size), shares)
        count += count % 2 * (count > 1)
        return [
            _Span(region, *ends) for ends in pairwise(region.start + region.rows * i // count for i in range(count + 1))
        ]

    def _piece(self, column: Array, rows: slice | np.ndarray) -> tuple[Piece, int, int]:
        return piece_on_host(column, rows, self.size, self.tile)


class _OnCards(Blocks):
    """A block is one tile. A card keeps as many as it has room for, and is sent the others at each pass."""

    def __init__(self, data: Data, regions: Sequence[Region], cost: Cost) -> None:
        rows, columns = max(region.rows for region in regions), regions[0].columns
        sent = sum(column.size // len(column) for column in columns if isinstance(column, np.ndarray))
        fitting = min(_CARD_ELEMENTS // cost.held, _SENT_ELEMENTS // max(sent, 1), max(rows, 1024))
        self.tile = self.size = _power_of_two(fitting, 8, _CARD_ROWS)
        self.is_quick = rows * cost.work < _CARD_WORK
        super().__init__(data, regions, cost)

    def _split(self, region: Region, cost: Cost) -> list[_Span]:
        """The last block overlaps the one before, which spares a copy to fill it up."""
        spans = []
        for first in range(region.start, region.stop, self.size):
            start = max(min(first, region.stop - self.size), region.start)
            spans.append(_Span(region, start, min(start + self.size, region.stop), first - start))
        return spans

    def _bursts(self, spans: Sequence[_Span]) -> list[Sequence[_Span]]:
        """Threads help to send the rows. Once those are there, one is enough to start the work."""
        is_there = self._burst > 1 and all(span.stop in self._staged for span in spans)
        return [spans] if is_there else super()._bursts(spans)

    def _piece(self, column: Array, rows: slice | np.ndarray) -> tuple[Piece, int, int]:
        return piece_for_card(column, rows, self.tile)

    def _room_on(self, device: Any) -> float:
        return room_on(device)

    def _send(self, block: Block, device: Any) -> Block:
        """Waits, since the driver holds a copy on the host of all that is on its way."""
        return jax.block_until_ready(jax.device_put(block, device))


def _power_of_two(number: int, least: int, most: int) -> int:
    return 1 << (min(max(number, least), most).bit_length() - 1)
