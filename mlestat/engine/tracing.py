"""Traces a user's function of one row."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.engine import closures
from mlestat.engine.graph import Graph, ancestry
from mlestat.engine.importer import snapshot
from mlestat.engine.memo import Memo
from mlestat.engine.mistakes import (
    ONE_ROW,
    Unreadable,
    explain_failure,
    refuse_comparisons_with_labels,
    refuse_misused_columns,
)
from mlestat.engine.program import Program, find_program
from mlestat.engine.ranges import LOOKUP
from mlestat.errors import InputError, warn
from mlestat.inputs.data import Data
from mlestat.inputs.layout import Layout, Leaf
from mlestat.inputs.trees import flatten
from mlestat.numerics import jaxprs
from mlestat.numerics.arrays import Array

RowFunction = Callable[[Any, Any], Any]
_Types = tuple[np.dtype | None, ...]

_INEXACT_WHEN_NARROW = ("or", "mul", "integer_pow", "pow", "square", "dot_general")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# The inputs of a step that are indices or masks.
_NARROW_INPUTS = dict.fromkeys((LOOKUP, "gather", "dynamic_slice"), slice(1, None))
_NARROW_INPUTS |= dict.fromkeys(("not", "and", "or", "xor"), slice(None))
_MOST_SINGLES = 32  # columns that are tried one at a time

_traces: "Memo[Trace]" = Memo()
_cache_key = jax.make_user_context(None)


class Trace(NamedTuple):
    """A function as it was at one moment. Its results, if there are several, form one flat vector."""

    program: Program
    constants: list[Array]
    result: Layout
    has_float32: bool = False


def trace(function: RowFunction, layout: Layout, data: Data, role: str) -> Trace:
    """Traced afresh unless it is certain that no global or closure has changed. `role` names it in errors."""
    if not callable(function):
        raise InputError(f"{role} must be a function, not a {type(function).__name__}.")
    description = closures.describe(function)
    columns = tuple((column.shape[1:], column.dtype, column.is_coded) for column in data.columns)
    create = partial(_trace_widest, function, layout, data, role)
    key = (description, layout, data.outline, columns, data.is_streamed)
    traced = create() if description is None else _traces.get(key, create)
    if traced.has_float32:
        warn(
            f"{role} closes over a float32 array, which has only 7 digits. If it was made with jax.numpy before "
            "mlestat was imported, make it afterwards."
        )
    return traced


def _trace_widest(function: RowFunction, layout: Layout, data: Data, role: str) -> Trace:
    """Columns come as float64 if the function can take them so.

    Integers then cannot overflow, and booleans can be negated and added. A function that indexes or masks with
    them gets them as int64 and bool.
    """
    refuse_comparisons_with_labels(function, layout, data)
    attempt = partial(_trace, function, layout, data, role)
    failures = {}
    for dtypes in _candidate_types(data):
        try:
            traced = attempt(dtypes)
            break
        except InputError:
            raise
        except Exception as error:
            failures[dtypes] = error
    else:
        _refuse_text(attempt, data)
        failure = failures[tuple(column.dtype for column in data.columns)]
        raise InputError(explain_failure(failure, function, layout, data, role)) from failure

    # One column that must stay narrow should not make the others overflow, or add up as logical or.
    pending = _worth_widening(traced.program.graph, data)
    while pending:
        group = pending.pop()
        wider = tuple(np.dtype(float) if i in group else dtype for i, dtype in enumerate(dtypes))
        try:
            traced, dtypes = attempt(wider), wider
        except Exception:
            pending += [group[: len(group) // 2], group[len(group) // 2 :]] if len(group) > 1 else []
    refuse_misused_columns(traced.program.graph, data, role)
    return traced


def _candidate_types(data: Data) -> Iterator[_Types]:
    """The columns' types, from the widest to the narrowest, and last with a single mask or a single index."""
    keep = lambda kinds: tuple(
        c.dtype if c.dtype is None or c.is_coded or c.dtype.kind in kinds else np.dtype(float) for c in data.columns
    )
    yield from dict.fromkeys(map(keep, ("", "i", "b", "ib")))
    for kind, others in (("b", keep("i")), ("i", keep(""))):
        own = [i for i, c in enumerate(data.columns) if c.dtype is not None and c.dtype.kind == kind and not c.is_coded]
        for position in own if 1 < len(own) <= _MOST_SINGLES else ():
            yield (*others[:position], data.columns[position].dtype, *others[position + 1 :])


def _worth_widening(graph: Graph, data: Data) -> list[list[int]]:
    """Groups of the narrow columns that are read, each to be tried as floats in one trace, starting from the last."""
    narrow = {i: node for i, node in graph.columns.items() if not (node.is_real or data.columns[i].is_coded)}
    if not narrow:
        return []
    nodes = ancestry([graph.output])
    demanding = [source for node in nodes for source in node.inputs[_NARROW_INPUTS.get(node.name, slice(0))]]
    held = set(ancestry(demanding, [node for node in nodes if node.is_real or node.name in _COMPARISONS]))
    inexact = set(ancestry(node for node in nodes if node.name in _INEXACT_WHEN_NARROW and not node.is_real))
    free, doubtful = ([i for i, node in narrow.items() if (node in held) == is_held] for is_held in (False, True))
    # A later batch may hold fractions in a column that the function rounds to an index itself.
    tries_all = data.is_streamed and len(doubtful) <= _MOST_SINGLES
    return [[i] for i in reversed(doubtful) if tries_all or narrow[i] in inexact] + [free] * bool(free)


def _refuse_text(attempt: Callable[[_Types], Trace], data: Data) -> None:
    """If the function would work with numbers in place of text or dates, those are the cause of its failure."""
    if all(column.dtype is not None for column in data.columns):
        return
    for stand_in in (float, np.int64):
        try:
            traced = attempt(tuple(np.dtype(stand_in if c.dtype is None else c.dtype) for c in data.columns))
        except Exception:
            continue
        for position in traced.program.graph.columns:
            if data.columns[position].dtype is None:
                raise data.columns[position].not_numeric()


def require_scalar(traced: Trace, role: str) -> None:
    (first, *others) = traced.result.leaves
    if others or first.shape:
        returned = f"{1 + len(others)} values" if others else f"an array of shape {first.shape}"
        raise InputError(
            f"{role} must return one number for one row, but returned {returned}. If these are terms of one "
            f"observation, add them up with jnp.sum. If they are rows, do not read the data from a closure. {ONE_ROW}"
        )


def _trace(function: RowFunction, layout: Layout, data: Data, role: str, dtypes: _Types) -> Trace:
    results = []

    def flat(leaves: list[Array], values: list[Array]) -> Array:
        row = [Unreadable(c) if dtype is None else value for c, dtype, value in zip(data.columns, dtypes, values)]
        output, result = flatten_result(function(layout.outline.build(leaves), data.outline.build(row)), role)
        results.append(result)
        return output

    leaves = [jax.ShapeDtypeStruct(leaf.shape, float) for leaf in layout.leaves]
    # An unreadable column still gets an input, so that positions in the trace are those of the columns.
    row = [jax.ShapeDtypeStruct(c.shape[1:], float if t is None else t) for c, t in zip(data.columns, dtypes)]
    closed = _without_stale_bodies(lambda: jax.make_jaxpr(partial(flat))(leaves, row))
    has_float32 = any(constant.dtype == np.float32 for constant in closed.consts)
    constants = [snapshot(constant) for constant in closed.consts]
    return Trace(find_program(closed, len(leaves)), constants, results[-1], has_float32)


def _without_stale_bodies(make_jaxpr: Callable[[], Any]) -> Any:
    """JAX traces a long-lived function once as the body of a loop or branch, whatever becomes of its globals.

    A new context gets past that cache, but adds entries to it for good. So it is used only where a second trace
    shows that a body is reused.
    """
    closed = make_jaxpr()
    steps = jaxprs.users_inner_steps(closed)
    if not steps or set(map(id, steps)).isdisjoint(map(id, jaxprs.users_inner_steps(make_jaxpr()))):
        return closed
    with _cache_key(object()):
        return make_jaxpr()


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
