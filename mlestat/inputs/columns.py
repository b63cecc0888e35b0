"""The columns of the user's data, read without copying or changing them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Number
from typing import Any

import jax
import numpy as np

from mlestat.errors import InputError
from mlestat.inputs import tables
from mlestat.inputs.scans import checksum, take_rows
from mlestat.inputs.shards import own_rows
from mlestat.inputs.trees import Outline, flatten
from mlestat.numerics.arrays import Array, is_traced

_CONVERT = "Convert it: text to indicator columns or to a categorical column, dates to days or years."
_RAGGED = "has rows that differ in length. Pad them, and add a mask column."
_FEW = 1 << 16  # numbers, which are quicker to fetch from a card than to compile a check for


@dataclass(eq=False)
class Column:
    """One leaf of the data. `dtype` is its widened type, or None if it does not hold real numbers."""

    name: str
    source: Any
    shape: tuple[int, ...]
    dtype: np.dtype | None
    convert: Callable[[], Array] | None = None  # gives the numbers, where the source is not yet an array of them
    flaw: str | None = None  # why it cannot be read, where its type does not say
    is_coded: bool = False  # its values are positions among categories
    coding: str = ""  # what the entries of a row stand for, where a table or a formula says so
    index: Any = None  # that of pandas
    _rescan: Callable[[], np.ndarray] | None = field(default=None, init=False)

    @cached_property
    def values(self) -> Array:
        """The numbers, with NaN where one is missing."""
        if self.dtype is None:
            raise self.not_numeric()
        return self.source if self.convert is None else self.convert()

    @cached_property
    def checksum(self) -> np.ndarray:
        """Taken when the column is first used."""
        return checksum(self.values)

    def adopt_checksum(self, sums: np.ndarray, rescan: Callable[[], np.ndarray]) -> None:
        """Sums that were taken in passing, with the way to take them again."""
        self.checksum, self._rescan = sums, rescan

    def has_changed(self) -> bool:
        if "checksum" not in vars(self) or not isinstance(self.values, np.ndarray):
            return False
        now = checksum(self.values) if self._rescan is None else self._rescan()
        return not np.array_equal(now, self.checksum, equal_nan=True)

    def not_numeric(self) -> InputError:
        if self.is_coded:
            return InputError(
                f"Column {self.name!r} holds categories, which can only index an array, as in effects[category]. "
                "To compare or compute with it, make indicator columns first."
            )
        return InputError(f"Column {self.name!r} {self.describe_flaw()}")

    def describe_flaw(self) -> str:
        return self.flaw or f"holds {_describe_type(self.source.dtype)}, where real numbers are needed. {_CONVERT}"

    def take(self, rows: np.ndarray) -> np.ndarray:
        return take_rows(self.values, rows) if isinstance(self.values, np.ndarray) else np.asarray(self.values[rows])

    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        """The values as labels of any type, and which of them are missing."""
        if not isinstance(self.source, np.ndarray | jax.Array):
            labels, missing = tables.labels(self.source), self.source.is_null().to_numpy()
        else:
            labels, missing = np.asarray(self.source), np.ma.getmaskarray(self.source)
        if labels.dtype == object:
            return labels, missing | [m or label is None or label != label for label, m in zip(labels, missing)]
        return labels, missing | (labels != labels)


def read_columns(data: Any, may_be_empty: bool = False) -> tuple[Outline, list[Column]]:
    """The columns of an array, a pytree of arrays or a table, which must be equally long."""
    table = tables.as_table(data)
    if tables.is_frame(table):
        data = tables.named_columns(table)
    elif isinstance(data, np.ndarray) and data.dtype.names:
        data = {name: data[name] for name in data.dtype.names}
    outline, names, leaves = flatten(data, "data")
    columns = [read_column(name, leaf) for name, leaf in zip(names, leaves)]
    if may_be_empty and not any(column.shape[0] for column in columns):
        return outline, columns
    if not columns:
        raise InputError("The data hold no columns.")
    first = columns[0]
    for column in columns:
        if column.shape[0] != first.shape[0]:
            raise InputError(
                f"Column {column.name!r} has {column.shape[0]:,} rows, but {first.name!r} has "
                f"{first.shape[0]:,}. Every array needs one entry per row along its first axis."
            )
    if not first.shape[0]:
        raise InputError(f"The data have no rows: column {first.name!r} is empty.")
    require_aligned(columns)
    return outline, columns


def require_aligned(columns: Iterable[Column]) -> None:
    """Rows are matched by position. With the same labels in two orders, a pandas user would expect otherwise."""
    distinct: list[Column] = []
    for column in columns:
        if column.index is None or any(column.index.equals(other.index) for other in distinct):
            continue
        for other in distinct:
            if tables.are_shuffled(column.index, other.index):
                raise InputError(
                    f"{column.name!r} and {other.name!r} have the same pandas index in different orders. To match "
                    "their rows by label, put one in the order of the other with reindex. For position, use to_numpy()."
                )
        distinct.append(column)


def read_column(name: str, leaf: Any) -> Column:
    table = tables.as_table(leaf)
    if table is None:
        return _read_array(name, leaf)
    column = _read_frame(name, table) if tables.is_frame(table) else _read_series(name, table)
    column.index = tables.index_of(leaf)
    return column


def _read_series(name: str, series: Any) -> Column:
    native = series.to_native()
    if (
        isinstance(native.dtype if series.implementation.is_pandas() else None, np.dtype)
        and native.dtype.kind in "biuf"
    ):
        return Column(name, series, native.shape, tables.widened(native.dtype), native.to_numpy)
    series = tables.unwrapped(series)
    if tables.is_categorical(series):
        categories = tables.categories(series)
        # Numbers stay themselves, so that a comparison with one means what it seems to.
        if (dtype := tables.widened(categories.dtype)) is not None:
            return Column(name, series, series.shape, dtype, lambda: _look_up(categories, tables.codes(series)))
        return Column(name, series, series.shape, np.dtype(np.int64), lambda: tables.codes(series), is_coded=True)
    if (dtype := tables.number_type(tables.element_type(series.dtype))) is not None:
        if (shape := tables.row_shape(series)) is None:
            return Column(name, series, series.shape, None, flaw=_RAGGED)
        return Column(name, series, (len(series), *shape), dtype, lambda: tables.matrix(series, shape))
    if series.implementation.is_pandas_like() and str(series.dtype) in ("Object", "Unknown"):
        array = np.asarray(series.to_native())
        return _read_array(
            name, np.where(series.is_null().to_numpy(), np.array(None), array) if array.dtype == object else array
        )
    if str(series.dtype) == "Unknown" and series.null_count() == len(series):  # the type of nothing but nulls
        return _read_array(name, np.full(len(series), np.nan))
    return Column(name, series, series.shape, None)


def _look_up(categories: np.ndarray, codes: np.ndarray) -> np.ndarray:
    if codes.dtype.kind != "f":
        return categories[codes]
    return np.append(categories, np.nan)[np.nan_to_num(codes, nan=-1).astype(np.intp)]


def _read_frame(name: str, frame: Any) -> Column:
    """A table that is one leaf of the data gives each row a vector."""
    parts = [_read_series(str(key), series) for key, series in zip(frame.columns, frame.iter_columns())]
    for part in parts:
        if part.dtype is None or part.is_coded or len(part.shape) > 1:
            held = _describe_type(part.source.dtype)
            flaw = f"holds {held} under {part.name!r}, where real numbers are needed. Drop it, or make indicators."
            return Column(name, frame, frame.shape, None, flaw=flaw)

    def convert() -> np.ndarray:
        native = frame.to_native()
        if frame.implementation.is_pandas_like() and len(kinds := set(native.dtypes)) == 1:
            (kind,) = kinds
            if isinstance(kind, np.dtype) and kind.kind != "O":
                return native.to_numpy()  # a view, where pandas holds one block
        return np.array([part.values for part in parts]).T.reshape(frame.shape)

    dtype = np.result_type(bool, *(part.dtype for part in parts if part.dtype))
    return Column(name, frame, frame.shape, dtype, convert, coding=repr(frame.columns))


def _read_array(name: str, leaf: Any) -> Column:
    if hasattr(leaf, "toarray"):
        raise InputError(f"{name!r} is a sparse matrix. Make it dense with toarray(), or pass integer codes.")
    if isinstance(leaf, jax.Array) and not is_traced(leaf) and leaf.ndim and len(leaf.sharding.device_set) > 1:
        leaf = own_rows(name, leaf)
    try:
        array = leaf if _stays_as_it_is(leaf) else np.asarray(leaf)
    except ValueError:
        raise InputError(f"Column {name!r} {_RAGGED}") from None
    if not array.ndim:
        raise InputError(
            f"{name!r} is a single {type(leaf).__name__}, not an array with one entry per row. "
            "Pass one array for each column, and let the function close over constants."
        )
    if array.dtype == object:
        return _read_objects(name, array)
    dtype = np.dtype(float) if jax.dtypes.issubdtype(array.dtype, np.floating) else tables.widened(array.dtype)
    convert = (lambda: np.ma.filled(array.astype(float), np.nan)) if np.ma.is_masked(array) else None
    return Column(name, array, array.shape, dtype, convert)


def _stays_as_it_is(leaf: Any) -> bool:
    if isinstance(leaf, jax.core.Tracer) or np.ma.is_masked(leaf):
        return True
    if not isinstance(leaf, jax.Array):
        return False
    device, *others = leaf.devices()
    return bool(others) or (device.platform != "cpu" and leaf.size > _FEW)


def _read_objects(name: str, array: np.ndarray) -> Column:
    """Python objects: numbers with None among them, or a list or an array in each row."""
    types = set(map(type, array.flat)) - {type(None)}
    if all(issubclass(kind, Number | np.bool_) and not issubclass(kind, complex) for kind in types):
        is_all = lambda kinds: types and all(issubclass(kind, kinds) for kind in types)
        dtype = bool if is_all(bool | np.bool_) else np.int64 if is_all(int | np.integer) else float
        return Column(name, array, array.shape, np.dtype(dtype), lambda: array.astype(float))
    if array.ndim > 1 or not all(issubclass(kind, list | tuple | np.ndarray) for kind in types):
        return Column(name, array, array.shape, None)
    try:
        present = np.array([row is not None for row in array])
        rows = np.array(array[present].tolist())
        while rows.dtype == object and rows.size and isinstance(rows.flat[0], np.ndarray):
            rows = np.array(rows.tolist())
    except ValueError:
        return Column(name, array, array.shape, None, flaw=_RAGGED)
    column = _read_array(name, rows)
    return replace(column, shape=(len(array), *rows.shape[1:]), convert=lambda: tables.spread(column.values, present))


def _describe_type(dtype: Any) -> str:
    kind = getattr(dtype, "kind", None) or {"String": "U"}.get(str(dtype), "")
    words = {"U": "text", "S": "text", "T": "text", "O": "text or other Python objects"}
    return words.get(kind, f"{dtype} values")
