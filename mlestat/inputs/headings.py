"""What a column is, apart from its values: all that the batches of a stream, and the processes, must share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from mlestat.errors import InputError
from mlestat.inputs import tables
from mlestat.inputs.columns import Column, read_columns
from mlestat.inputs.design import Design
from mlestat.inputs.layout import listing
from mlestat.inputs.trees import Outline

_ANY_LENGTH = 1009  # tracing needs some number of rows, unlike the length of any parameter


class Heading(NamedTuple):
    name: str
    row_shape: tuple[int, ...]
    dtype: np.dtype | None
    flaw: str
    categories: tuple[Any, ...] | None
    coding: str

    @classmethod
    def of(cls, column: Column) -> "Heading":
        flaw = column.describe_flaw() if column.dtype is None else ""
        return cls(column.name, column.shape[1:], column.dtype, flaw, _categories(column), column.coding)

    @staticmethod
    def widest(headings: Sequence["Heading"]) -> "Heading":
        """The first, with a type that holds the numbers of all."""
        dtypes = [heading.dtype for heading in headings if heading.dtype is not None]
        return headings[0] if headings[0].dtype is None else headings[0]._replace(dtype=np.result_type(*dtypes))

    def column(self) -> Column:
        """A column that can be traced, but not read."""

        def refuse() -> NoReturn:
            raise InputError(f"This needs all of column {self.name!r} at once, but the rows come in parts.")

        shape = (_ANY_LENGTH, *self.row_shape)
        return Column(self.name, None, shape, self.dtype, refuse, self.flaw, self.categories is not None)

    def require_alike(self, column: Column, place: str) -> None:
        if column.dtype is None:
            raise InputError(f"Column {self.name!r}, {place}, {column.describe_flaw()}")
        if column.shape[1:] != self.row_shape:
            raise InputError(
                f"The rows of column {self.name!r} have shape {column.shape[1:]} {place}, but {self.row_shape} before."
            )
        if _categories(column) != self.categories and not np.isnan(column.values).all():
            raise InputError(
                f"Column {self.name!r} has other categories {place} than before, so its codes would change their "
                "meaning. Declare the same categories everywhere (in Polars, with an Enum), or store integer codes."
            )
        if column.coding and self.coding and column.coding != self.coding:
            raise InputError(
                f"The entries of {self.name!r} stand for other things {place} than before. A table must keep its "
                "columns and their order. For formulas, make one design, and code all rows with its apply method."
            )


def read_part(data: Any) -> tuple[Outline, list[Column]] | None:
    """The columns of a batch, or of one process. None if there are no rows."""
    outline, columns = read_columns(data, may_be_empty=True)
    if isinstance(data, Design):
        columns = [replace(column, coding=data.coding(column.name)) for column in columns]
    return (outline, columns) if columns and columns[0].shape[0] else None


def require_same_names(found: Sequence[str], expected: Sequence[str], place: str) -> None:
    if set(found) != set(expected):
        odd = listing([repr(name) for name in sorted(set(found) ^ set(expected))])
        raise InputError(f"The columns {place} differ from those before, in {odd}.")


def _categories(column: Column) -> tuple[Any, ...] | None:
    return tuple(tables.categories(column.source).tolist()) if column.is_coded else None
