"""The columns of the user's data, read without copying or changing them."""

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from mlestat.errors import InputError
from mlestat.inputs.trees import Outline, flatten
from mlestat.numerics.arrays import Array
from mlestat.numerics.threads import parallel_map

_NUMBERS = {"b": np.dtype(bool), "i": np.dtype(np.int64), "u": np.dtype(np.int64), "f": np.dtype(float)}
_SCAN_ELEMENTS = 1 << 20
_RUN = 2 + np.sin(np.arange(2048) ** 1.5)


@dataclass(eq=False)
class Column:
    """One leaf of the data. `dtype` is its widened type, or None if it does not hold real numbers."""

    name: str
    source: Any
    shape: tuple[int, ...]
    dtype: np.dtype | None

    @cached_property
    def values(self) -> Array:
        """The numbers, with NaN where one is missing."""
        if self.dtype is None:
            raise self.not_numeric()
        if isinstance(self.source, np.ma.MaskedArray):
            return np.ma.filled(self.source.astype(float), np.nan)
        if isinstance(self.source, np.ndarray | jax.Array):
            return self.source
        import narwhals

        return (self.source.cast(narwhals.Float64) if self.source.null_count() else self.source).to_numpy()

    @cached_property
    def checksum(self) -> np.ndarray:
        """Taken when the column is first used. It is finite only if every value is."""
        return _checksum(self.values)

    def has_changed(self) -> bool:
        if "checksum" not in vars(self) or not isinstance(self.values, np.ndarray):
            return False
        return not np.array_equal(_checksum(self.values), self.checksum, equal_nan=True)

    def not_numeric(self) -> InputError:
        return InputError(
            f"Column {self.name!r} holds {self.source.dtype} values, where real numbers are needed. "
            "Convert it: text and categories to indicator columns or integer codes, dates to days or years."
        )

    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        """The values as labels of any type, and which of them are missing."""
        if not isinstance(self.source, np.ndarray | jax.Array):
            labels, missing = self.source.to_numpy(), self.source.is_null().to_numpy()
        else:
            labels, missing = np.asarray(self.source), np.ma.getmaskarray(self.source)
        if labels.dtype == object:
            return labels, missing | [m or label is None or label != label for label, m in zip(labels, missing)]
        return labels, missing | (labels != labels)


def read_columns(data: Any) -> tuple[Outline, list[Column]]:
    """The columns of an array, a pytree of arrays or a table, which must be equally long."""
    table = _as_table(data)
    if table is not None and hasattr(table, "columns"):
        data = {name: table.get_column(name) for name in table.columns}
    outline, names, leaves = flatten(data, "data")
    columns = [read_column(name, leaf) for name, leaf in zip(names, leaves)]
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
    return outline, columns


def read_column(name: str, leaf: Any) -> Column:
    series = _as_table(leaf)
    if series is not None and not hasattr(series, "columns") and series.dtype.is_numeric():
        return Column(name, series, series.shape, _NUMBERS["i" if series.dtype.is_integer() else "f"])
    if series is not None and not hasattr(series, "columns") and str(series.dtype) != "Object":
        return Column(name, series, series.shape, _NUMBERS["b"] if series.dtype.is_boolean() else None)
    array = _as_array(name, leaf if series is None else series.to_numpy())
    if not array.ndim:
        raise InputError(
            f"{name!r} is a single {type(leaf).__name__}, not an array with one entry per row. "
            "Let the function close over a constant instead."
        )
    kind = "f" if jax.dtypes.issubdtype(array.dtype, np.floating) else array.dtype.kind
    return Column(name, array, array.shape, _NUMBERS.get(kind))


def _as_array(name: str, leaf: Any) -> Array:
    if isinstance(leaf, jax.core.Tracer) or np.ma.is_masked(leaf):
        return leaf
    if isinstance(leaf, jax.Array) and any(device.platform != "cpu" for device in leaf.devices()):
        return leaf
    try:
        array = np.asarray(leaf)
    except ValueError:
        raise InputError(f"The rows of {name!r} differ in length. Pad them, and add a mask column.") from None
    # A table that mixes floats and booleans, or a list with None, arrives as Python objects.
    if array.dtype == object and all(isinstance(v, int | float | np.number | np.bool_ | None) for v in array.flat):
        return array.astype(bool if all(isinstance(v, bool | np.bool_) for v in array.flat) else float)
    return array


def _as_table(data: Any) -> Any:
    """A pandas, Polars or Arrow table or series as narwhals sees it, or None for anything else."""
    if isinstance(data, np.ndarray | dict) or not {"pandas", "polars", "pyarrow"} & sys.modules.keys():
        return None
    import narwhals

    try:
        table = narwhals.from_native(data, allow_series=True, pass_through=True)
    except narwhals.exceptions.DuplicateError as error:
        raise InputError(f"The table repeats a column name. {error}") from None
    if isinstance(table, narwhals.LazyFrame):
        raise InputError("The table is lazy. Collect it first.")
    return table if isinstance(table, narwhals.DataFrame | narwhals.Series) else None


def _checksum(values: Array) -> np.ndarray:
    """Sums of short runs, weighted by position so that a shuffle shows: one read, and no large copy."""
    if not isinstance(values, np.ndarray):
        return np.asarray(values.sum())
    if values.flags.forc:
        values = values.ravel("K")
    step = max(_SCAN_ELEMENTS * len(values) // max(values.size, 1), 1)

    def weigh(flat: np.ndarray) -> np.ndarray:
        whole = flat.size - flat.size % _RUN.size
        return np.append(np.vecdot(flat[:whole].reshape(-1, _RUN.size), _RUN), flat[whole:] @ _RUN[: flat.size - whole])

    def scan(start: int) -> np.ndarray:
        flat = values[start : start + step].ravel().astype(float, copy=False)
        with np.errstate(all="ignore"):
            sums = weigh(flat)
            # Missing values may be dropped, and must not hide a change in the others.
            return sums if np.isfinite(sums).all() else np.append(weigh(np.nan_to_num(flat)), np.nan)

    return np.concatenate([[], *parallel_map(scan, range(0, len(values), step))])
