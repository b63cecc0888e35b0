"""Says what to change in a function that JAX cannot trace, or would trace to something that was not meant."""

import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from mlestat.engine.graph import Graph, ancestry
from mlestat.errors import InputError
from mlestat.inputs.columns import Column
from mlestat.inputs.data import Data
from mlestat.inputs.layout import Layout, suggest
from mlestat.inputs.trees import Outline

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
    "must have integer or boolean type": 'To index with a float column, store it as integers ("Int64" in pandas).',
    "Integers cannot be raised to negative powers": "Write 1.0 * column first.",
    "not does not accept dtype float": "~ needs a boolean column. For one of zeros and ones, write column == 0.",
    "'dict' object has no attribute": 'Parameters and rows are dicts: write row["age"], not row.age.',
    "unhashable type: 'list'": 'For several columns as a vector, write jnp.array([row["a"], row["b"]]).',
    "positional argument": "It is called with two arguments: the parameters and one row.",
}


def explain_failure(error: Exception, function: Callable[..., Any], layout: Layout, data: Data, role: str) -> str:
    where = _users_line(error, function)
    for kind, advice in _BY_TYPE.items():
        if isinstance(error, kind):
            return f"{role} {advice}{where}"
    if isinstance(error, KeyError) and error.args:
        known = [*_keys(data.outline), *_keys(layout.outline)]
        if error.args[0] in known:
            return f"{role} looks for {error} in the wrong place: its arguments are (parameters, row).{where}"
        twins = [key for key in known if str(key) == str(error.args[0])]
        advice = f"Did you mean {twins[0]!r}?" if twins else suggest(error.args[0], known)
        return f"{role} asks for {error}, which is no column or parameter. {advice}{where}"
    reason = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
    if _takes_all_rows(function, layout, data):
        return f"{role} is written for all rows at once. {ONE_ROW} On one row it raised {reason}{where}"
    advice = "".join(f" {advice}" for text, advice in _BY_TEXT.items() if text in reason)
    return f"{role} failed on one row, with {reason}{advice}{where}"


class Unreadable:
    """Stands in for a column of text or dates, which matters only if the function uses it."""

    def __init__(self, column: Column) -> None:
        self._column = column

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise self._column.not_numeric()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __jax_array__ = __array__ = __index__ = __bool__ = __hash__ = __getitem__ = __len__ = __neg__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __pow__ = __matmul__ = __rmatmul__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse


class _Code(int):
    """Stands in for a category: an index that notices when it is compared with a label."""

    column: Column

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            raise self.column.not_numeric()
        return int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


def refuse_comparisons_with_labels(function: Callable[..., Any], layout: Layout, data: Data) -> None:
    """A traced code equals no text, so `row["region"] == "north"` would silently be false in every row."""

    def stand_in(column: Column) -> Any:
        if not column.is_coded:
            return _zeros(column, column.shape[1:])
        code = _Code(0)
        code.column = column
        return code

    if any(column.is_coded for column in data.columns):
        error = _rehearse(function, layout, data, stand_in)
        if isinstance(error, InputError):
            raise error


def refuse_misused_columns(graph: Graph, data: Data, role: str) -> None:
    """Categories used as quantities, and `~` on zeros and ones, which gives -1 and -2."""
    narrow = {node: data.columns[position] for position, node in graph.columns.items() if not node.is_real}
    for node in ancestry([graph.output]) if narrow else ():
        if not node.inputs or (column := narrow.get(node.inputs[0])) is None:
            continue
        if column.is_coded and node.name == "convert_element_type" and node.is_real:
            raise column.not_numeric()
        if node.name == "not" and node.dtype != bool:
            raise InputError(
                f"{role} applies ~ to column {column.name!r}, which holds integers, so the result is never false. "
                "Write column == 0, or store it as booleans."
            )


def _keys(outline: Outline) -> list[Any]:
    own = outline.container if isinstance(outline.container, tuple) else ()
    return [*own, *(key for child in outline.children for key in _keys(child))]


def _takes_all_rows(function: Callable[..., Any], layout: Layout, data: Data) -> bool:
    return _rehearse(function, layout, data, lambda column: _zeros(column, column.shape)) is None


def _zeros(column: Column, shape: tuple[int, ...]) -> Any:
    return Unreadable(column) if column.dtype is None else jnp.zeros(shape, column.dtype)


def _rehearse(
    function: Callable[..., Any], layout: Layout, data: Data, stand_in: Callable[[Column], Any]
) -> Exception | None:
    """What the function raises, if anything, when it is traced with stand-ins for the columns."""

    def call() -> None:
        parameters = layout.outline.build([jnp.zeros(leaf.shape) for leaf in layout.leaves])
        function(parameters, data.outline.build([stand_in(column) for column in data.columns]))

    try:
        jax.eval_shape(call)
    except Exception as error:
        return error
    return None


def _users_line(error: Exception, function: Callable[..., Any]) -> str:
    source = getattr(getattr(function, "__code__", None), "co_filename", None)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source]
    return f"\n  line {frames[-1].lineno}: {frames[-1].line}" if frames and frames[-1].line else ""
