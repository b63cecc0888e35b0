"""The rows that enter an estimate, with their weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlestat.errors import InputError
from mlestat.inputs.columns import Column, read_column, read_columns
from mlestat.inputs.layout import listing, suggest
from mlestat.inputs.trees import Outline
from mlestat.numerics.arrays import Array, namespace


@dataclass(frozen=True, eq=False)
class Data:
    """`frequencies` and `weights` have an entry for each of the user's rows, whether or not it is `kept`."""

    outline: Outline
    columns: Sequence[Column]
    kept: np.ndarray | None = None  # the positions of the rows that count, or None for all
    frequencies: np.ndarray | None = None
    weights: np.ndarray | None = None  # sampling weights, rescaled to a mean of one
    weight_scale: float = 1.0  # their mean as given
    dropped: np.ndarray | None = None  # which rows miss a value

    @classmethod
    def read(cls, data: Any) -> "Data":
        return cls(*read_columns(data))

    @property
    def length(self) -> int:
        return self.columns[0].shape[0]

    @property
    def rows(self) -> int:
        return self.length if self.kept is None else self.kept.size

    @property
    def nobs(self) -> int:
        return self.rows if self.frequencies is None else round(self.select(self.frequencies).sum())

    def select(self, values: Array) -> Array:
        return values if self.kept is None else values[self.kept]

    def describe(self) -> str:
        """The number of observations, and what became of the user's rows."""
        remarks = [f"from {self.rows:,} rows with frequencies"] * (self.frequencies is not None)
        remarks += ["with sampling weights"] * (self.weights is not None)
        if self.dropped is not None:
            remarks.append(f"after dropping {self.dropped.sum():,} with missing values")
        return ", ".join([f"{self.nobs:,}", *remarks])

    def describe_rows(self, mask: np.ndarray) -> str:
        """`3 of 500 rows (17, 18 and 40)`, for a mask over the kept rows, in the user's numbering."""
        positions = self.select(np.arange(self.length))[mask]
        label = "row" if positions.size == 1 else "rows"
        return f"{positions.size:,} of {self.rows:,} rows ({label} {listing(positions, 5)})"

    def column(self, source: Any, option: str) -> Column:
        """The one-dimensional column that an option gives as an array, or by name."""
        if isinstance(source, str):
            named = {column.name: column for column in self.columns}
            if source not in named:
                raise InputError(f"{option} names {source!r}, which is not a column. {suggest(source, named)}")
            column = named[source]
        else:
            column = read_column(option, source)
        if column.shape != (self.length,):
            raise InputError(f"{option} needs one value for each of {self.length:,} rows, not shape {column.shape}.")
        return column

    def prepare(self, read: Sequence[int], frequencies: Any, weights: Any, missing: str) -> "Data":
        """Check the columns that the function reads, attach the weights and leave out rows that do not count."""
        if missing not in ("raise", "drop"):
            raise InputError(f'missing must be "raise" or "drop", not {missing!r}.')
        given = {"frequencies": frequencies, "weights": weights}
        options = {option: self.column(source, option) for option, source in given.items() if source is not None}
        dropped = None
        for column in [*(self.columns[i] for i in read), *options.values()]:
            absent = self._absent(column, missing)
            if absent is not None:
                dropped = absent if dropped is None else dropped | absent
        if not options and dropped is None:
            return self

        factors = {option: self._factors(option, column) for option, column in options.items()}
        counted = np.ones(self.length, bool) if dropped is None else ~dropped
        if not counted.any():
            raise InputError("No rows are left once those with missing values are dropped.")
        for option, factor in factors.items():
            counted &= factor > 0
            if not counted.any():
                raise InputError(f"No rows are left: {option} is zero in all of them.")
        data = replace(self, kept=None if counted.all() else np.flatnonzero(counted), dropped=dropped)
        data = replace(data, frequencies=factors.get("frequencies"))
        if "weights" not in factors:
            return data
        counts = None if data.frequencies is None else data.select(data.frequencies)
        scale = float(np.average(data.select(factors["weights"]), weights=counts))
        return replace(data, weights=factors["weights"] / scale, weight_scale=scale)

    def require_unchanged(self) -> None:
        """The data are shared with the user, who may have written to them since the fit."""
        for column in self.columns:
            if column.has_changed():
                raise InputError(
                    f"Column {column.name!r} has changed since the fit, which shares the data rather than "
                    "copying them. Fit again, or pass a copy."
                )

    def subsample(self, size: int) -> "Data":
        """One row from each of `size` equal stretches, so that neither sorting nor a period biases it."""
        jitter = np.random.default_rng(0).random(size)
        chosen = ((np.arange(size) + jitter) * (self.rows / size)).astype(np.intp)
        return replace(self, kept=chosen if self.kept is None else self.kept[chosen])

    def _absent(self, column: Column, missing: str) -> np.ndarray | None:
        """The rows in which a column is NaN, if there are any and they may be dropped."""
        values = column.values
        if np.isfinite(column.checksum).all():
            return None
        xp, axes = namespace(values), tuple(range(1, values.ndim))
        infinite, absent = (np.asarray(test(values).any(axis=axes)) for test in (xp.isinf, xp.isnan))
        if infinite.any():
            raise InputError(
                f"Column {column.name!r} is infinite in {self.describe_rows(infinite)}. Correct those values. "
                "For an open limit, store any finite number and mark the row in a boolean column."
            )
        if absent.any() and missing == "raise":
            raise InputError(
                f"Column {column.name!r} is missing (NaN) in {self.describe_rows(absent)}. "
                'Fill those values in, or pass missing="drop".'
            )
        return absent if absent.any() else None

    def _factors(self, option: str, column: Column) -> np.ndarray:
        values = np.array(column.values, dtype=float)
        if (values < 0).any():
            raise InputError(f"{option} is negative in {self.describe_rows(values < 0)}.")
        if option == "frequencies" and (values % 1 > 0).any():
            raise InputError(
                f"frequencies is not a whole number in {self.describe_rows(values % 1 > 0)}. "
                "It counts repeated rows; for sampling or importance weights, pass weights= instead."
            )
        return values
