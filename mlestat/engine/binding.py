"""From a user's function and data to a function of rows."""

from collections.abc import Callable
from typing import Any

from mlestat.engine.mistakes import ONE_ROW
from mlestat.engine.rows import RowFunction
from mlestat.engine.tracing import trace
from mlestat.errors import InputError
from mlestat.inputs.data import Data
from mlestat.inputs.layout import Layout
from mlestat.precision import require_float64


def bind(
    function: Callable[[Any, Any], Any],
    role: str,
    layout: Layout,
    data: Any,
    frequencies: Any = None,
    weights: Any = None,
    missing: str = "raise",
) -> RowFunction:
    """Trace a function of one row, and check the columns that it reads."""
    require_float64()
    rows = Data.read(data)
    traced = trace(function, layout, rows, role)
    read = list(traced.program.graph.columns)
    if not read and rows.length > 1:
        raise InputError(f"{role} does not use its row. Does it read the data from a closure? {ONE_ROW}")
    function_of_rows = RowFunction(traced, rows.prepare(read, frequencies, weights, missing))
    # A failed derivative cannot be noticed and mended under a trace, so guard whatever has a branch.
    program = traced.program
    guarded = program.more_cautious if rows.is_traced and program.has_branches else None
    return function_of_rows.using(guarded or program)
