"""The rows that enter an estimate, with their weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np

from mlestat.errors import InputError
from mlestat.inputs.columns import Column, read_column, read_columns, require_aligned
from mlestat.inputs.design import Design
from mlestat.inputs.layout import listing, suggest
from mlestat.inputs.scans import rows_where
from mlestat.inputs.trees import Outline
from mlestat.numerics.arrays import Array, is_traced, namespace, under_transformation

T = TypeVar("T")


class Screen(NamedTuple):
    """What decides whether a row is valid, and whether it counts."""

    read: Sequence[int]
    options: Mapping[str, Any]  # frequencies and weights, as given
    missing: str

    @classmethod
    def of(cls, read: Sequence[int], frequencies: Any, weights: Any, missing: str) -> "Screen":
        if missing not in ("raise", "drop"):
            raise InputError(f'missing must be "raise" or "drop", not {missing!r}.')
        given = {"frequencies": frequencies, "weights": weights}
        return cls(read, {option: source for option, source in given.items() if source is not None}, missing)

    def no_rows_left(self, dropped: int) -> InputError:
        if not self.options:
            return InputError("No rows are left once those with missing values are dropped.")
        rows = "all that miss no value" if dropped else "all of them"
        return InputError(f"No rows are left: {' or '.join(self.options)} is zero in {rows}.")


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
    is_part: bool = False  # whether the rows that are not kept belong to other groups
    is_traced: bool = False  # whether the fit runs under jit, vmap or grad
    is_shared: bool = False  # whether a batch of fits has these same rows, with other frequencies
    design: Design | None = None  # knows the frame from which the columns were made
    is_streamed: bool = False  # whether each pass reads the rows anew, which costs more than any derivative
    start: int | None = None  # for a stretch of a stream, the number of its first row

    @classmethod
    def read(cls, data: Any) -> "Data":
        design = data if isinstance(data, Design) else None
        return cls(*read_columns(data), is_traced=under_transformation(), design=design)

    @classmethod
    def single_row(cls, is_traced: bool = False) -> "Data":
        """The data for a function of the parameters alone."""
        return cls(*read_columns(np.zeros(1)), is_traced=is_traced)

    def with_values(self, values: Mapping[int, Array], frequencies: Array = None, weights: Array = None) -> "Data":
        """Other rows of the same kind, with values for the columns that are read. They are taken as valid."""
        length = len(next(iter(values.values())))
        columns = [Column(c.name, values.get(i), (length, *c.shape[1:]), c.dtype) for i, c in enumerate(self.columns)]
        traced = is_traced(*values.values(), frequencies, weights)
        return Data(self.outline, columns, is_traced=traced).with_factors(frequencies, weights)

    def with_factors(self, frequencies: Array | None, weights: Array | None) -> "Data":
        """The same rows with other frequencies and sampling weights."""
        data = replace(self, frequencies=frequencies, weights=None, weight_scale=1.0)
        if weights is None:
            return data
        data = replace(data, weights=weights)
        scale = data.factors.sum() / data.nobs
        return replace(data, weights=weights / scale, weight_scale=scale)

    def require_in_memory(self, purpose: str) -> None:
        """Refuses what needs all rows at once, if they come in parts."""

    def require_several(self, purpose: str) -> None:
        if self.length == 1 and self.frequencies is None:
            raise InputError(
                f"{purpose} needs the variation between rows, and there is only one. If that row holds a whole "
                "series, use the observed information, or a bootstrap with simulate=."
            )

    def rescaled(self, scale: float) -> "Data":
        """With the sampling weights, as they were given, over this scale."""
        if self.weights is None:
            return self
        return replace(self, weights=self.weights * (self.weight_scale / scale), weight_scale=scale)

    def gather(self, compute: Callable[[], T], step: Any = None) -> list[T]:
        """The result in each of the processes that share the rows. All raise if one does, or if `step` differs."""
        return [compute()]

    @property
    def is_joint(self) -> bool:
        """Whether other processes hold some of the rows."""
        return False

    @property
    def length(self) -> int:
        return self.columns[0].shape[0]

    @property
    def rows(self) -> int:
        return self.length if self.kept is None else self.kept.size

    @property
    def nobs(self) -> int:
        counts = None if self.frequencies is None else self.select(self.frequencies)
        if self.is_traced and self.weights is not None:  # rows of zero weight could not be left out
            counts = (self.select(self.weights) != 0) * (1.0 if counts is None else counts)
        if counts is None:
            return self.rows
        total = counts.sum()
        return total if is_traced(total) else round(float(total))

    @property
    def mass(self) -> float:
        """The sum of the factors."""
        return self.nobs if self.weights is None else float(self.factors.sum())

    @property
    def dropped_rows(self) -> int:
        return 0 if self.dropped is None else int(self.dropped.sum())

    @property
    def factors(self) -> Array:
        """Frequency times sampling weight, for each kept row."""
        return math.prod(self.select(factor) for factor in (self.frequencies, self.weights) if factor is not None)

    def select(self, values: Array) -> Array:
        return values if self.kept is None else values[self.kept]

    def describe(self) -> str:
        """The number of observations, and what became of the user's rows."""
        remarks = [f"from {self.rows:,} rows with frequencies"] * (self.frequencies is not None)
        remarks += ["with sampling weights"] * (self.weights is not None)
        if self.dropped_rows:
            remarks.append(f"after dropping {self.dropped_rows:,} with missing values")
        return ", ".join([f"{self.nobs:,}", *remarks])

    def describe_rows(self, mask: np.ndarray) -> str:
        """`3 of 500 rows (17, 18 and 40)`, for a mask over the kept rows, in the user's numbering."""
        positions = self.select(np.arange(self.length))[mask] + (self.start or 0)
        among = f"{self.rows:,}" if self.start is None else f"the first {self.start + self.length:,}"
        label = "row" if positions.size == 1 else "rows"
        return f"{positions.size:,} of {among} rows ({label} {listing(positions, 5)})"

    def column(self, source: Any, option: str) -> Column:
        """The one-dimensional column that an option gives as an array, or by name."""
        if isinstance(source, str) and self.design is not None:
            column = self.design.find_column(source, option)
        elif isinstance(source, str):
            named = {column.name: column for column in self.columns}
            if source not in named:
                raise InputError(f"{option} names {source!r}, which is not a column. {suggest(source, named)}")
            column = named[source]
        else:
            column = read_column(option, source)
        if column.shape != (self.length,):
            raise InputError(f"{option} needs one value for each of {self.length:,} rows, not shape {column.shape}.")
        if column.index is not None:
            require_aligned([*(self.columns if self.design is None else self.design.frame_columns()), column])
        return column

    def prepare(self, read: Sequence[int], frequencies: Any, weights: Any, missing: str) -> "Data":
        """Check the columns that the function reads, attach the weights and leave out rows that do not count."""
        screen = Screen.of(read, frequencies, weights, missing)
        options = self._options(screen)
        unseen = {option: column for option, column in options.items() if is_traced(column.source)}
        is_known = not (unseen or is_traced(*(self.columns[i].source for i in read)))
        known = {option: column for option, column in options.items() if option not in unseen}
        data = self.screened(screen if is_known else screen._replace(read=()), known)
        if not data.rows:
            raise screen.no_rows_left(data.dropped_rows)
        data = data if is_known else data._with_unseen(read, unseen, missing)
        return data if data.weights is None else data.with_factors(data.frequencies, data.weights)

    def screened(self, screen: Screen, options: Mapping[str, Column] | None = None) -> "Data":
        """`prepare` for a part, which may be left without rows, and whose weights keep their scale."""
        options, dropped = self._options(screen) if options is None else options, None
        for column in [*(self.columns[i] for i in screen.read), *options.values()]:
            absent = self._absent(column, screen.missing)
            if absent is not None:
                dropped = absent if dropped is None else dropped | absent
        if not options and dropped is None:
            return self
        factors: dict[str, Any] = {option: self._factors(option, column) for option, column in options.items()}
        counted = np.ones(self.length, bool) if dropped is None else ~dropped
        for factor in factors.values():
            counted &= factor > 0
        return replace(self, kept=None if counted.all() else np.flatnonzero(counted), dropped=dropped, **factors)

    def _options(self, screen: Screen) -> dict[str, Column]:
        return {option: self.column(source, option) for option, source in screen.options.items()}

    def _with_unseen(self, read: Sequence[int], options: Mapping[str, Column], missing: str) -> "Data":
        """Traced values cannot be refused, so bad ones become NaN, and dropped rows get a frequency of zero."""
        arrays: dict[Any, Array] = {i: jnp.asarray(self.columns[i].values) for i in read}
        arrays |= {option: jnp.asarray(column.values, float) for option, column in options.items()}
        counted = None
        if missing == "drop":
            absent = sum(jnp.isnan(array).reshape(self.length, -1).any(axis=1) for array in arrays.values())
            counted = jnp.asarray(absent) == 0
            rows = jnp.where(counted, jnp.arange(self.length), jnp.argmax(counted))
            arrays = {key: array[rows] for key, array in arrays.items()}
        factors: Any = {option: jnp.where(arrays[option] < 0, jnp.nan, arrays.pop(option)) for option in options}
        if counted is not None:
            given = factors.get("frequencies", self.frequencies)
            factors["frequencies"] = counted * (1.0 if given is None else given)
        columns = [replace(c, source=arrays[i], convert=None) if i in arrays else c for i, c in enumerate(self.columns)]
        return replace(self, columns=columns, **factors)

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
        return self.only((_jittered(size) * (self.rows / size)).astype(np.intp))

    def only(self, positions: np.ndarray) -> "Data":
        """Those among the kept rows."""
        return replace(self, kept=positions if self.kept is None else self.kept[positions])

    def _absent(self, column: Column, missing: str) -> np.ndarray | None:
        """The rows in which a column is NaN, if there are any and they may be dropped."""
        if np.isfinite(column.checksum).all():
            return None
        if self.design is not None:
            self.design.require_finite(column, missing, self.describe_rows)
        xp = namespace(column.values)
        infinite, absent = (rows_where(column.values, test) for test in (xp.isinf, xp.isnan))
        if infinite.any():
            raise InputError(
                f"Column {column.name!r} is infinite in {self.describe_rows(infinite)}. Correct those values. "
                "For an open limit, store any finite number and mark the row in a boolean column."
            )
        if absent.any() and missing == "raise":
            raise InputError(
                f"Column {column.name!r} is missing (NaN) in {self.describe_rows(absent)}. "
                'Fill those values in, or pass missing="drop" to an estimator.'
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


@lru_cache(4)
def _jittered(size: int) -> np.ndarray:
    return np.arange(size) + np.random.default_rng(0).random(size)
