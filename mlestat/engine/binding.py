"""From a user's function and data to a function of rows."""

from collections.abc import Callable
from typing import Any

from mlestat.engine.mistakes import ONE_ROW
from mlestat.engine.parted import PartedFunction
from mlestat.engine.rows import RowFunction
from mlestat.engine.tracing import Trace, trace
from mlestat.errors import InputError
from mlestat.inputs.data import Data
from mlestat.inputs.layout import Layout
from mlestat.inputs.parts import PartedData, read_data
from mlestat.inputs.processes import jointly
from mlestat.precision import require_float64


@jointly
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
    rows = read_data(data)
    return attach(trace(function, layout, rows, role), role, rows, frequencies, weights, missing)


def attach(traced: Trace, role: str, rows: Data, frequencies: Any, weights: Any, missing: str) -> RowFunction:
    read = list(traced.program.graph.columns)
    if not read and rows.length > 1:
        raise InputError(f"{role} does not use its row. Does it read the data from a closure? {ONE_ROW}")
    rows = rows.prepare(read, frequencies, weights, missing)
    if isinstance(rows, PartedData):
        return PartedFunction(traced, rows).agreed()
    # A failed derivative cannot be noticed and mended under a trace, so guard whatever has a branch.
    program = traced.program
    guarded = program.more_cautious if rows.is_traced and program.has_branches else None
    return RowFunction(traced._replace(program=guarded or program), rows)
