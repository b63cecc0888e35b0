"""pandas, Polars and Arrow objects as NumPy arrays. A column is converted only once it is known to be read."""

import sys
from typing import Any

import numpy as np

from mlestat.errors import InputError
from mlestat.extras import require

_KINDS = {"b": np.dtype(bool), "i": np.dtype(np.int64), "u": np.dtype(np.int64), "f": np.dtype(float)}


def widened(dtype: np.dtype) -> np.dtype | None:
    return _KINDS.get(dtype.kind)


def as_table(data: Any) -> Any:
    """A table or series as narwhals sees it, or None for anything else."""
    if isinstance(data, np.ndarray | dict) or not {"pandas", "polars", "pyarrow"} & sys.modules.keys():
        return None
    import narwhals

    if arrow := sys.modules.get("pyarrow"):
        if isinstance(data, arrow.RecordBatch):
            data = arrow.Table.from_batches([data])
        elif isinstance(data, arrow.Array):
            data = arrow.chunked_array([data])
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.api.extensions.ExtensionArray | pandas.Index):
        data = pandas.Series(data.to_flat_index() if isinstance(data, pandas.MultiIndex) else data)
    try:
        table = narwhals.from_native(data, allow_series=True, pass_through=True)
    except narwhals.exceptions.DuplicateError as error:
        raise InputError(f"The table repeats a column name. {error}") from None
    if isinstance(table, narwhals.LazyFrame):
        raise InputError("The table is lazy. Collect it first.")
    return table if isinstance(table, narwhals.DataFrame | narwhals.Series) else None


def index_of(data: Any) -> Any:
    """The index of a pandas frame or series, and None for anything else."""
    pandas, native = sys.modules.get("pandas"), data.to_native() if hasattr(data, "to_native") else data
    return native.index if pandas and isinstance(native, pandas.Series | pandas.DataFrame) else None


def are_shuffled(one: Any, other: Any) -> bool:
    """Whether two pandas indexes have the same labels in different orders, whatever their types of label."""
    labels = np.concatenate([index.to_flat_index().to_numpy(object, na_value=None) for index in (one, other)])
    first, second = np.split(sys.modules["pandas"].factorize(labels)[0], 2)
    return bool((first != second).any() and (np.sort(first) == np.sort(second)).all())


def is_frame(table: Any) -> bool:
    return hasattr(table, "columns")


def named_columns(table: Any) -> dict[Any, Any]:
    columns = dict(zip(table.columns, table.iter_columns()))
    for field in table.to_native().schema if table.implementation.is_pyarrow() else ():
        if lacks_order(field):
            columns[field.name] = sort_dictionary(columns[field.name].to_native().combine_chunks())
    return columns


def lacks_order(field: Any, is_from_polars: bool = False) -> bool:
    """Whether an Arrow field was a Polars Categorical, whose dictionary is in the order in which labels were met."""
    marks = str(field.metadata)
    is_marked = "_PL_CATEGORICAL" in marks or (is_from_polars and "ENUM" not in marks)  # early versions mark only Enum
    return is_marked and sys.modules["pyarrow"].types.is_dictionary(field.type)


def sort_dictionary(array: Any, *further: Any) -> Any:
    """An Arrow array, coded by the sorted labels that occur in it or in the further ones."""
    pyarrow, compute = (require(module, "parquet") for module in ("pyarrow", "pyarrow.compute"))
    text = lambda own: own.dictionary.cast(pyarrow.large_string())
    used = pyarrow.chunked_array([text(own).take(own.indices.unique()) for own in (array, *further)])
    ordered = used.unique().drop_null().sort()
    positions = compute.index_in(text(array), ordered).take(array.indices)
    return pyarrow.DictionaryArray.from_arrays(positions, ordered)


def unwrapped(series: Any) -> Any:
    """The Arrow series inside a pandas one, if it has one: pandas handles few operations on nested types."""
    native = series.to_native()
    if series.implementation.is_pandas() and hasattr(native.dtype, "pyarrow_dtype"):
        return as_table(native.array.__arrow_array__())
    return series


def number_type(dtype: Any) -> np.dtype | None:
    """The widened NumPy type for a narwhals type, or None if that is not a number."""
    if dtype.is_boolean():
        return _KINDS["b"]
    return _KINDS["i" if dtype.is_integer() else "f"] if dtype.is_numeric() else None


def numbers(series: Any) -> np.ndarray:
    """A series of numbers or booleans, with NaN where one is missing."""
    import narwhals

    if series.implementation.is_pyarrow() and series.dtype.is_integer():
        return series.to_numpy()  # Arrow's cast refuses to round long integers, and this gives NaN for nulls too
    exotic = series.dtype in (narwhals.Decimal, narwhals.Int128, narwhals.UInt128)
    return (series.cast(narwhals.Float64) if exotic or series.null_count() else series).to_numpy()


def labels(series: Any) -> np.ndarray:
    """A series of any type. Integers stay exact, with zero where one is missing: floats would merge long ones."""
    import narwhals

    if series.dtype in (narwhals.Int128, narwhals.UInt128):
        return np.array(series.to_list(), object)
    values = series.to_numpy()
    if values.dtype.kind == "f" and series.null_count():
        present = series.drop_nulls().to_numpy()
        return spread(present, ~series.is_null().to_numpy(), is_exact=True) if present.dtype.kind in "iu" else values
    return values


def is_categorical(series: Any) -> bool:
    import narwhals

    return series.dtype in (narwhals.Categorical, narwhals.Enum)


def is_ordered(series: Any) -> bool:
    import narwhals

    return narwhals.is_ordered_categorical(series)


def categories(series: Any) -> np.ndarray:
    """In their declared order. A Polars Categorical declares none, and shares its pool with other columns."""
    import narwhals

    native = series.to_native()
    if series.implementation.is_pyarrow():
        return native.combine_chunks().dictionary.to_numpy(zero_copy_only=False)
    if series.implementation.is_polars():
        declared = series.dtype == narwhals.Enum
        return (native.dtype.categories if declared else native.drop_nulls().unique().cast(str).sort()).to_numpy()
    return native.cat.categories.to_numpy()


def codes(series: Any) -> np.ndarray:
    """Each value's position among the categories, with NaN where one is missing."""
    native = series.to_native()
    if series.implementation.is_pyarrow():
        return native.combine_chunks().indices.to_numpy(zero_copy_only=False)
    if series.implementation.is_polars():
        return native.cast(str).cast(sys.modules["polars"].Enum(categories(series).tolist())).to_physical().to_numpy()
    positions = native.cat.codes.to_numpy()
    return np.where(positions < 0, np.nan, positions) if positions.min() < 0 else positions


def element_type(dtype: Any) -> Any:
    """What a list or array type holds, at the innermost level; any other type itself."""
    while hasattr(dtype, "inner"):
        dtype = dtype.inner
    return dtype


def row_shape(series: Any) -> tuple[int, ...] | None:
    """The shape that all lists in a series share, or None if they differ."""
    if not hasattr(series.dtype, "inner"):
        return ()
    if hasattr(series.dtype, "shape") and not hasattr(series.dtype.inner, "inner"):
        return tuple(series.dtype.shape)
    present = series.drop_nulls()
    lengths = _lengths(present)
    if not len(lengths) or lengths.min() != lengths.max() or not lengths[0]:
        return None
    inner = row_shape(_elements(present))
    return None if inner is None else (int(lengths[0]), *inner)


def matrix(series: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A series of equally long lists, with NaN for a missing list or element."""
    if not shape:
        return numbers(series)
    present = series.drop_nulls() if series.null_count() else series
    values = matrix(_elements(present), shape[1:]).reshape(len(present), *shape)
    return spread(values, ~series.is_null().to_numpy())


def spread(values: np.ndarray, present: np.ndarray, is_exact: bool = False) -> np.ndarray:
    """The values in the rows that are present. The others hold NaN, or zero if the type must stay exact."""
    if present.all():
        return values
    shape = (len(present), *values.shape[1:])
    filled = np.zeros(shape, values.dtype) if is_exact else np.full(shape, np.nan)
    filled[present] = values
    return filled


def _lengths(series: Any) -> np.ndarray:
    if not series.implementation.is_polars():
        return series.to_native().combine_chunks().value_lengths().to_numpy()
    if hasattr(series.dtype, "shape"):
        return np.array(series.dtype.shape[:1])
    return series.to_native().list.len().to_numpy()


def _elements(series: Any) -> Any:
    if not series.implementation.is_polars():
        return as_table(series.to_native().combine_chunks().flatten())
    native = series.to_native()
    return as_table((native.arr if hasattr(series.dtype, "shape") else native.list).explode())
