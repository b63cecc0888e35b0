"""Says what to change in a function that JAX cannot trace."""

import traceback
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mlestat.inputs.data import Data
from mlestat.inputs.layout import Layout, suggest

ONE_ROW = (
    "Write it for one observation: it receives the parameters and one row, without the first axis of the data, "
    "and mlestat adds up the rows."
)

_BY_TYPE = {
    jax.errors.TracerArrayConversionError: (
        "passes a parameter or a column to NumPy or SciPy, which cannot differentiate. Use jax.numpy and "
        "jax.scipy instead (jnp.log for np.log), and jnp.asarray(table) to look up in a NumPy array."
    ),
    jax.errors.TracerBoolConversionError: (
        "uses a parameter or a column in a Python if, and, or, min or max. Use jnp.where(condition, a, b), "
        "the operators & and |, jnp.minimum and jnp.maximum instead."
    ),
    jax.errors.TracerIntegerConversionError: (
        "uses a column as the index of a list or the length of a loop. Index a jax.numpy array instead, and "
        "loop to a fixed length with a mask."
    ),
    jax.errors.NonConcreteBooleanIndexError: "selects with a mask, as in x[mask]. Use jnp.where(mask, x, 0).",
    jax.errors.ConcretizationTypeError: (
        "turns a parameter or a column into a Python number, as float() and the math module do. "
        "Use jax.numpy instead (jnp.log for math.log)."
    ),
}
_BY_TEXT = {
    "not accept dtype bool": "To negate or subtract a boolean that is also a mask, write 1.0 * mask first.",
    "must have integer or boolean type": "To index with a float column, store it as integers.",
}


def explain_failure(error: Exception, function: Callable[..., Any], layout: Layout, data: Data, role: str) -> str:
    where = _users_line(error, function)
    for kind, advice in _BY_TYPE.items():
        if isinstance(error, kind):
            return f"{role} {advice}{where}"
    if isinstance(error, KeyError) and error.args:
        known = [*(column.name for column in data.columns), *(leaf.name for leaf in layout.leaves)]
        if error.args[0] in known:
            return f"{role} looks for {error} in the wrong place: its arguments are (parameters, row).{where}"
        return f"{role} asks for {error}, which is no column or parameter. {suggest(error.args[0], known)}{where}"
    reason = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
    if _takes_all_rows(function, layout, data):
        return f"{role} is written for all rows at once. {ONE_ROW} On one row it raised {reason}{where}"
    advice = "".join(f" {advice}" for text, advice in _BY_TEXT.items() if text in reason)
    return f"{role} failed on one row, with {reason}{advice}{where}"


def _takes_all_rows(function: Callable[..., Any], layout: Layout, data: Data) -> bool:
    leaves = [jax.ShapeDtypeStruct(leaf.shape, float) for leaf in layout.leaves]
    columns = [jax.ShapeDtypeStruct(column.shape, np.dtype(column.dtype)) for column in data.columns]
    try:
        jax.eval_shape(lambda a, b: function(layout.outline.build(a), data.outline.build(b)), leaves, columns)
    except Exception:
        return False
    return True


def _users_line(error: Exception, function: Callable[..., Any]) -> str:
    source = getattr(getattr(function, "__code__", None), "co_filename", None)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source]
    return f"\n  line {frames[-1].lineno}: {frames[-1].line}" if frames and frames[-1].line else ""
