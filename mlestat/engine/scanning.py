"""Lets the one pass of a reduction stand in for the checksum of its column, so that the rows are read only once."""

from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from mlestat.engine.devices import current_device
from mlestat.engine.reduction import FEW
from mlestat.engine.rows import RowFunction
from mlestat.engine.tracing import Trace
from mlestat.inputs.data import Data
from mlestat.numerics.arrays import Array

_MANY_ROWS = 1 << 21  # with fewer, another read costs little, and is quicker to repeat than a kernel


class Scanning(RowFunction):
    """Features of rows that have not been checked. They must be finite only where their row is.

    A few features are summed in lanes, by the position of their rows, so a shuffle shows as any other change does.
    """

    @classmethod
    def of(cls, traced: Trace, data: Data) -> Self | None:
        """None unless a few features are taken of one long vector in the memory of this process."""
        graph = traced.program.graph
        if data.is_traced or data.is_streamed or data.is_joint or data.length < _MANY_ROWS or graph.output.size > FEW:
            return None
        values, *others = (data.columns[i].values for i in graph.columns)
        return cls(traced, data) if isinstance(values, np.ndarray) and values.ndim == 1 and not others else None

    def sum(self, kernel: Callable[..., Any], *arguments: Array) -> Any:
        (position,), device = self.program.graph.columns, current_device()
        twin = self.on(self.data.with_values(self.kept_columns()))  # the column will keep it, and a cycle would leak

        def run() -> Any:
            with jax.default_device(device):  # for the same rounding each time
                return twin.on(twin.data).sum(kernel, *arguments)

        flat = lambda sums: np.concatenate(jax.tree.leaves(sums))
        if np.isfinite(lanes := flat(sums := run())).all():
            self.data.columns[position].adopt_checksum(lanes, lambda: flat(run()))
        return sums
