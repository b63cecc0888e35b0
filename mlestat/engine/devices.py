"""Which of this process's devices works on which rows."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.backend import backends

from mlestat.inputs.data import Data
from mlestat.inputs.shards import in_row_order
from mlestat.numerics.arrays import Array

_SPLIT_WORK = 1 << 25  # less than this is not worth compiling for further devices
_CARD_WORK = 1 << 22  # the CPU is done with less than this before a card has started


class Region(NamedTuple):
    """One device's stretch of the kept rows. Its columns begin at the user's row `origin`."""

    device: Any
    start: int
    stop: int
    origin: int
    columns: Sequence[Array | None]

    @property
    def rows(self) -> int:
        return self.stop - self.start


def current_device() -> Any:
    device = jax.config.jax_default_device
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def is_card(device: Any) -> bool:
    return device.platform != "cpu"


def room_on(card: Any) -> float:
    """The bytes of rows that a card may keep: half of what is free, which leaves the rest to work in."""
    memory = card.memory_stats() or {}
    return (memory.get("bytes_limit", math.inf) - memory.get("bytes_in_use", 0)) / 2


def divide(columns: Sequence[Array | None], data: Data, work: int) -> list[Region]:
    """Rows on devices stay there. Those on the host are shared out evenly, if there is enough work."""
    placed = [column for column in columns if isinstance(column, jax.Array)]
    devices = [current_device()]
    if jax.config.jax_default_device is None:
        # A subsample goes where all the rows do, so that both use the same compiled code.
        is_little = (data.rows if data.is_part else data.length) * work < _CARD_WORK
        if is_little and is_card(devices[0]) and "cpu" in backends():
            devices = jax.local_devices(backend="cpu")[:1]
        elif placed and (regions := _follow(max(placed, key=_spread), columns, data)) is not None:
            return regions
        elif data.rows * work >= _SPLIT_WORK:
            devices = jax.local_devices()
    ends = pairwise(data.rows * i // len(devices) for i in range(len(devices) + 1))
    whole = slice(0, data.length)
    return [
        Region(device, start, stop, 0, [_stretch(column, whole, device) for column in columns])
        for device, (start, stop) in zip(devices, ends)
        if start < stop
    ]


def _spread(column: jax.Array) -> tuple[int, int]:
    return len(column.devices()), column.size


def _follow(leader: jax.Array, columns: Sequence[Array | None], data: Data) -> list[Region] | None:
    """A region for each shard. None if the kept rows go back and forth between them."""
    shards, regions, origin = in_row_order(leader), [], 0
    if len(shards) > 1 and data.kept is not None and (np.diff(data.kept) < 0).any():
        return None
    for shard in shards:
        rows = slice(origin, origin + len(shard.data))
        start, stop = (end if data.kept is None else int(np.sum(data.kept < end)) for end in (rows.start, rows.stop))
        if start < stop:
            own = [_stretch(column, rows, shard.device) for column in columns]
            regions.append(Region(shard.device, start, stop, origin, own))
        origin = rows.stop
    return regions


def _stretch(column: Array | None, rows: slice, device: Any) -> Array | None:
    """These rows of a column: a shard, if they are on this card, and otherwise a view on the host."""
    if isinstance(column, jax.Array):
        for shard in column.addressable_shards:
            if shard.device == device and shard.index[0].indices(len(column)) == rows.indices(len(column)):
                return shard.data if is_card(device) else np.asarray(shard.data)
    return None if column is None else np.asarray(column)[rows]
