"""Traces a user's function of one row."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.engine.importer import snapshot
from mlestat.engine.mistakes import ONE_ROW, explain_failure
from mlestat.engine.program import Program, find_program
from mlestat.errors import InputError
from mlestat.inputs.columns import Column
from mlestat.inputs.data import Data
from mlestat.inputs.layout import Layout, Leaf
from mlestat.inputs.trees import flatten
from mlestat.numerics.arrays import Array

RowFunction = Callable[[Any, Any], Any]


class Trace(NamedTuple):
    """A function as it was at one moment. Its results, if there are several, form one flat vector."""

    program: Program
    constants: list[Array]
    result: Layout


def trace(function: RowFunction, layout: Layout, data: Data, role: str) -> Trace:
    """Trace afresh, so that a changed global or closure is seen. `role` names the function in errors.

    Columns come as float64 if the function can take them so: integers then cannot overflow, and booleans can
    be negated and added. One that indexes or masks with them gets them as int64 and bool.
    """
    if not callable(function):
        raise InputError(f"{role} must be a function, not a {type(function).__name__}.")
    attempts = [
        tuple(c.dtype if c.dtype is None or c.dtype.kind in kept else np.dtype(float) for c in data.columns)
        for kept in ("", "i", "b", "ib")
    ]
    for dtypes in dict.fromkeys(attempts):
        try:
            return _trace(function, layout, data, dtypes, role)
        except InputError:
            raise
        except Exception as error:
            failure = error
    raise InputError(explain_failure(failure, function, layout, data, role)) from failure


def require_scalar(traced: Trace, role: str) -> None:
    (first, *others) = traced.result.leaves
    if others or first.shape:
        returned = f"{1 + len(others)} values" if others else f"an array of shape {first.shape}"
        raise InputError(
            f"{role} must return one number for one row, but returned {returned}. If these are terms of one "
            f"observation, add them up with jnp.sum. If they are rows, do not read the data from a closure. {ONE_ROW}"
        )


def _trace(function: RowFunction, layout: Layout, data: Data, dtypes: Sequence[Any], role: str) -> Trace:
    results = []

    def flat(leaves: list[Array], values: list[Array]) -> Array:
        row = [_Unreadable(column) if value is None else value for column, value in zip(data.columns, values)]
        output, result = flatten_result(function(layout.outline.build(leaves), data.outline.build(row)), role)
        results.append(result)
        return output

    leaves = [jax.ShapeDtypeStruct(leaf.shape, float) for leaf in layout.leaves]
    row = [t if t is None else jax.ShapeDtypeStruct(c.shape[1:], t) for c, t in zip(data.columns, dtypes)]
    closed = jax.make_jaxpr(flat)(leaves, row)
    if any(constant.dtype == np.float32 for constant in closed.consts):
        warnings.warn(
            f"{role} closes over a float32 array, which has only 7 digits. If it was made with jax.numpy before "
            "mlestat was imported, make it afterwards.",
            stacklevel=5,
        )
    return Trace(find_program(closed, len(leaves)), [snapshot(c) for c in closed.consts], results[0])


def flatten_result(result: Any, role: str, root: str = "value") -> tuple[Array, Layout]:
    """A function's result as one number or one vector, with the layout that restores it."""
    if isinstance(result, list) and not any(isinstance(item, list) or np.ndim(item) for item in result):
        result = jnp.asarray(result)
    outline, names, parts = flatten(result, root)
    if not parts:
        raise InputError(f"{role} returned {result!r}. Does it lack a return statement?")
    arrays = [jnp.asarray(part) for part in parts]
    if any(jnp.iscomplexobj(array) for array in arrays):
        raise InputError(f"{role} must return real numbers, not complex ones.")
    layout = Layout(outline, tuple(Leaf(name, array.shape) for name, array in zip(names, arrays)))
    arrays = [array if array.dtype == float else array.astype(float) for array in arrays]
    if len(arrays) == 1 and arrays[0].ndim < 2:
        return arrays[0], layout
    return jnp.concatenate([array.ravel() for array in arrays]), layout


class _Unreadable:
    """Stands in for a column of text or dates, which matters only if the function uses it."""

    def __init__(self, column: Column) -> None:
        self._column = column

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise self._column.not_numeric()

    __jax_array__ = __array__ = __index__ = __bool__ = __hash__ = __getitem__ = __neg__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __pow__ = __matmul__ = __rmatmul__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
