"""Hands the rows to a kernel in blocks of one fixed shape, so that memory is bounded and a new n compiles nothing."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from itertools import chain, pairwise, zip_longest
from threading import Semaphore
from typing import Any, NamedTuple

import jax
import numpy as np

from mlestat.engine.devices import Region, divide, is_card, room_on
from mlestat.engine.pieces import Block, piece_for_card, piece_on_host
from mlestat.inputs.data import Data
from mlestat.numerics.arrays import Array
from mlestat.numerics.memory import mapped_file, release_pages
from mlestat.numerics.threads import WORKERS, parallel_map

_KEPT_BYTES = 64 << 20  # of copied blocks, on the CPU
_BLOCK_ELEMENTS, _BLOCK_ROWS = 1 << 20, 1 << 16
_TILE_WORK, _TILE_ROWS = 1 << 17, 512
_SHARED_WORK = 1 << 19  # less than this is not worth a second core
_LIGHT_WORK = 64
_BURST, _NARROW = 8, 256  # so many blocks are started at once, if rows are so narrow that their results are small
_CARD_ELEMENTS, _CARD_ROWS = 1 << 27, 1 << 20
_IN_FLIGHT = 2  # blocks on one card: one being sent while another is worked on


class Cost(NamedTuple):
    """For one row of a Hessian, roughly."""

    read: int  # numbers taken from the data, or given back
    held: int  # numbers in memory at once
    work: int  # operations, apart from matrix products
    fixed: int = 0  # operations for each tile, however few its rows


class _Span(NamedTuple):
    region: Region
    start: int
    stop: int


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
        self._spans = [[_Span(region, *span) for span in pairwise(self._ends(region, cost))] for region in regions]
        self._mapped = [column for column in arrays if mapped_file(column)]
        self._burst = _BURST if self._on_cpu and cost.read + cost.fixed <= _NARROW and not self._mapped else 1
        self._staged: dict[int, Block] = {}
        self._room = {region.device: _KEPT_BYTES if self._on_cpu else room_on(region.device) for region in regions}
        self._turns = {device: nullcontext() if self._on_cpu else Semaphore(_IN_FLIGHT) for device in self._room}

    def each(self, kernel: Callable[[Block], Array]) -> Iterator[np.ndarray]:
        """A kernel's result for each row, a block at a time."""
        run = lambda span: self._run(kernel, [span])[0][: span.stop - span.start]
        return parallel_map(run, [*chain(*self._spans)])

    def sum(self, kernel: Callable[[Block], Array]) -> np.ndarray:
        """Of the kernel's results. The devices take turns, to keep all busy."""
        bursts = [_split(spans, WORKERS * math.ceil(len(spans) / self._burst / WORKERS)) for spans in self._spans]
        in_turn = [*filter(None, chain(*zip_longest(*bursts)))]
        return reduce(np.add, chain.from_iterable(parallel_map(partial(self._run, kernel), in_turn)))

    def _run(self, kernel: Callable[[Block], Array], spans: Sequence[_Span]) -> list[np.ndarray]:
        """Starts all the blocks before it waits, so that the core does not idle while Python hands over the next."""
        results, device = [], spans[0].region.device
        with jax.default_device(device), self._turns[device]:
            for span in spans:
                result = kernel(self._staged.get(span.start) or self._stage(*span))
                results.append(result if span.start in self._staged else np.asarray(result))  # which frees a copy
            results = list(map(np.asarray, results))
        for column in self._mapped:
            release_pages(column)
        return results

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
        place: Any = partial(piece_on_host, size=self.size) if self._on_cpu else piece_for_card
        placed = ((None, 0, 0) if column is None else place(column, rows, tile=self.tile) for column in region.columns)
        pieces, offsets, copied = zip(*placed)
        *columns, frequencies, weights = pieces
        block = Block(columns, frequencies, weights, np.array([stop - start, *offsets]), self.size, self.tile)
        if not self._on_cpu:
            block = jax.device_put(block, region.device)
        if sum(copied) <= self._room[region.device]:
            self._staged[start] = block
            self._room[region.device] -= sum(copied)
        return block


def _longest(data: Data, cost: Cost) -> int:
    """Where millions of rows need little work each, handing over short blocks would take most of the time."""
    return _BLOCK_ELEMENTS if cost.work < _LIGHT_WORK and data.rows > 2 * _BLOCK_ELEMENTS else _BLOCK_ROWS


def _split(spans: Sequence[_Span], count: int) -> list[Sequence[_Span]]:
    return [spans[len(spans) * i // count : len(spans) * (i + 1) // count] for i in range(count)]


def _power_of_two(number: int, least: int, most: int) -> int:
    return 1 << (min(max(number, least), most).bit_length() - 1)
