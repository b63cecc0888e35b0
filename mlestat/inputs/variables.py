"""The columns of any frame as the pandas series on which a formula is evaluated."""

import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np

from mlestat.errors import InputError
from mlestat.extras import require
from mlestat.inputs import tables
from mlestat.inputs.columns import Column, read_columns
from mlestat.inputs.layout import suggest


class Variables:
    """A frame by position, without its index. A column is converted only if a formula mentions it."""

    def __init__(self, frame: Any) -> None:
        if not isinstance(frame, Mapping) and not tables.is_frame(tables.as_table(frame)):
            raise InputError(f"A design needs a data frame or a dict of columns, not a {type(frame).__name__}.")
        self.columns = {column.name: column for column in read_columns(frame)[1]}
        self.length = next(iter(self.columns.values())).shape[0]
        # Python reads the micro sign in an expression as a Greek mu, and so on.
        self._spellings = {unicodedata.normalize("NFKC", name): c for name, c in self.columns.items()} | self.columns

    def __reduce__(self) -> tuple[Any, ...]:
        native = lambda source: source.to_native() if hasattr(source, "to_native") else source
        return Variables, ({name: native(column.source) for name, column in self.columns.items()},)

    def __contains__(self, name: str) -> bool:
        return name in self._spellings

    def suggest(self, name: str) -> str:
        advice = suggest(name, self.columns)
        is_cut = any(own.startswith(name) and not own.isidentifier() for own in self.columns)
        return advice + " A name that Python cannot read goes between backticks." * is_cut

    def kind(self, name: str) -> str:
        """Whether a formula takes the column as `numbers`, `levels` or `dates`."""
        column = self._spellings[name]
        if len(column.shape) > 1 or column.flaw:
            raise InputError(f"Column {name!r} holds a list in each row, which a formula cannot use.")
        if column.dtype is not None:
            return "levels" if _is_categorical(column) else "numbers"
        dtype = column.source.dtype
        return "dates" if (dtype.kind in "mM" if isinstance(dtype, np.dtype) else dtype.is_temporal()) else "levels"

    def gaps(self, name: str) -> np.ndarray:
        column = self._spellings[name]
        return column.labels()[1] if column.dtype is None else np.isnan(column.values)

    def series(self, name: str, rows: np.ndarray, kind: str) -> Any:
        """Some rows of a column, as the kind that it was when the design was made."""
        pandas, column = require("pandas", "formula"), self._spellings[name]
        is_number = column.dtype is not None and not column.is_coded
        if kind != "levels" and kind != ("numbers" if is_number else self.kind(name)):
            raise InputError(f"Column {name!r} holds {self.kind(name)}, but held {kind} when the design was made.")
        if kind == "levels" and _is_categorical(column):
            source = tables.unwrapped(column.source)
            codes = np.nan_to_num(tables.codes(source)[rows], nan=-1).astype(np.intp)
            levels = pandas.Categorical.from_codes(codes, tables.categories(source), tables.is_ordered(source))
            return pandas.Series(levels.remove_unused_categories())
        if is_number:
            values = np.asarray(column.values)[rows]
            dtype = float if np.isnan(values).any() else column.dtype
            if dtype == np.int64 and values.dtype.kind == "f" and abs(values).max(initial=0) < 2**63:
                values = column.labels()[0][rows]  # long integers lost digits to make room for NaN
            series = pandas.Series(values.astype(dtype))
        else:
            series = pandas.Series(column.labels()[0][rows])
        if zone := getattr(column.source.dtype, "time_zone", None):
            return series.dt.tz_localize("UTC").dt.tz_convert(zone)
        return series.astype("category") if is_number and kind == "levels" else series


def _is_categorical(column: Column) -> bool:
    return not isinstance(column.source.dtype, np.dtype) and tables.is_categorical(column.source)
