"""Lets the one pass of a reduction stand in for the checksum of its column, so that the rows are read only once."""

from collections.abc import Callable
from functools import cache
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.engine.blocks import cut
from mlestat.engine.devices import current_device
from mlestat.engine.rows import RowFunction
from mlestat.engine.tile import Rows
from mlestat.engine.tracing import Trace
from mlestat.inputs.data import Data
from mlestat.inputs.scans import RUN
from mlestat.numerics.arrays import Array

_MANY_ROWS = 1 << 21  # with fewer, another read costs less than another kernel
_STRETCH = 4


class Scanning(RowFunction):
    """A function on rows that have not been checked. Where a sum shows them to be finite, they need no other scan."""

    @classmethod
    def of(cls, traced: Trace, data: Data) -> Self | None:
        """None unless the function reads one long vector from the memory of this process."""
        if data.is_traced or data.is_streamed or data.is_joint or data.length < _MANY_ROWS:
            return None
        values, *others = (data.columns[i].values for i in traced.program.graph.columns)
        return cls(traced, data) if isinstance(values, np.ndarray) and values.ndim == 1 and not others else None

    def sum(self, kernel: Callable[..., Any], *arguments: Array) -> Any:
        (position,), device = self.program.graph.columns, current_device()
        twin = self.on(self.data.with_values(self.kept_columns()))  # the column will keep it, and a cycle would leak
        values, cost = twin.data.columns[position].values, self.program.cost
        if values.flags.c_contiguous and values.dtype.isnative and len(values) > _STRETCH * _MANY_ROWS:  # read in place
            cost = cost._replace(stretch=_STRETCH)

        def run() -> Any:
            with jax.default_device(device):  # for the same rounding each time
                function = twin.on(twin.data)
                function.blocks = cut(twin.data, [position], cost)
                return function.sum(_with_checksum(kernel), *arguments)

        sums, checksum = run()
        if np.isfinite(checksum).all():
            self.data.columns[position].adopt_checksum(checksum, lambda: run()[1])
        return sums


@cache
def _with_checksum(kernel: Callable[..., Any]) -> Callable[..., Any]:
    return lambda rows, *arguments: (kernel(rows, *arguments), _checksum(rows))


def _checksum(rows: Rows) -> Array:
    """Each row is weighted by its place, so that any reordering shows. A large mean is summed apart from the rest."""
    runs = rows.columns[0].astype(float).reshape(-1, min(rows.weights.size, RUN.size))
    factors = 2 + jnp.sin(rows.position + jnp.arange(len(runs)) * RUN.size)
    rest = jnp.sum((runs - runs[0, 0]) * RUN[: runs.shape[1]], axis=1)
    return jnp.stack([jnp.sum(factors * rest), factors[0] * runs[0, 0]])
