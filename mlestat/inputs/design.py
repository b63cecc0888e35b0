"""Data from a frame and one formula for each linear index."""

import sys
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlestat.errors import InputError
from mlestat.extras import require
from mlestat.inputs.columns import Column, read_column
from mlestat.inputs.formula import Formula
from mlestat.inputs.layout import listing, suggest
from mlestat.inputs.variables import Variables

Gaps = Mapping[str, np.ndarray]  # the rows that each column of the frame misses


def design(frame: Any, /, *, scalars: Mapping[str, str] | Sequence[str] = (), **formulas: str) -> "Design":
    """Data whose rows are keyed by the keywords: `y` is a scalar, and every other formula gives a design row.

    >>> import jax.numpy as jnp, mlestat as ml
    >>> frame = {"visits": [1, 3, 6, 10], "region": ["north", "north", "south", "south"]}
    >>> data = ml.design(frame, y="visits", x="region")
    >>> poisson = lambda p, row: row["y"] * (row["x"] @ p["beta"]) - jnp.exp(row["x"] @ p["beta"])
    >>> fit = ml.mle(poisson, data, {"beta": data.zeros("x")})
    >>> fit.names
    ('beta[Intercept]', 'beta[region[T.south]]')
    >>> mean = fit.predict(lambda p, row: jnp.exp(row["x"] @ p["beta"]), data.apply({"region": ["south"]}))
    >>> print(mean.params.round(2), mean.se.round(2))
    [8.] [2.]

    A row that misses a value in any formula makes an estimator raise, unless that has `missing="drop"`. Levels,
    centres and knots come from the other rows. Formulas are code, and are evaluated as such.

    Args:
        frame: A pandas, Polars or Arrow table, or a dict of columns. `weights`, `frequencies`, `by` and
            `ml.cluster` may name any of its columns.
        scalars: Further scalars, such as an event flag or an offset: `{key: expression}`, or names of columns.
        formulas: Right-hand sides in formulaic's language, which may call `np` and the caller's functions.
            `y`, like a scalar, is the name of a column or a Python expression of columns.
    """
    scalars = [scalars] if isinstance(scalars, str) else scalars
    further = dict(scalars) if isinstance(scalars, Mapping) else {name: name for name in scalars}
    if repeated := sorted(further.keys() & formulas.keys()):
        raise InputError(f"{listing(repeated)} is both a keyword and one of scalars. Rename one of them.")
    if not formulas and not further:
        raise InputError('A design needs a formula, as in ml.design(frame, y="visits", x="age + C(region)").')
    caller, variables = sys._getframe(1), Variables(frame)
    known = ChainMap(caller.f_locals, caller.f_globals)
    parsed = {
        key: Formula.parse(key, text, key == "y" or key in further, variables, known)
        for key, text in (formulas | further).items()
    }
    gaps = {name: rows for formula in parsed.values() for name, rows in formula.gaps(variables).items()}
    if not _complete(gaps, variables).any():
        counts = [f"{name!r} misses {rows.sum():,}" for name, rows in gaps.items() if rows.any()]
        raise InputError(f"None of the {variables.length:,} rows is complete: {listing(counts)}.")
    return Design.evaluate(variables, parsed, dict.fromkeys(parsed, gaps))


@dataclass(frozen=True, eq=False, repr=False)
class Design(Mapping[str, np.ndarray]):
    """An array for each keyword, with one entry for each row of the frame."""

    _frame: Variables
    _formulas: Mapping[str, Formula]
    _values: Mapping[str, np.ndarray]
    _gaps: Mapping[str, Gaps]

    @staticmethod
    def evaluate(frame: Variables, formulas: Mapping[str, Formula], gaps: Mapping[str, Gaps]) -> "Design":
        coded, values = {}, {}
        for key, formula in formulas.items():
            coded[key], values[key] = formula.evaluate(frame, _complete(gaps[key], frame))
        return Design(frame, coded, values, gaps)

    def __getitem__(self, key: str) -> np.ndarray:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        lines = [f"{own.title}: {listing(own.labels) if own.labels else 'a scalar'}" for own in self._formulas.values()]
        return "\n  ".join([f"Design of {self._frame.length:,} rows", *lines])

    def labels(self, key: str) -> tuple[Any, ...]:
        """The names of the columns of a design row, or the levels of a scalar such as `y="C(choice)"`."""
        if (labels := self._formula(key).labels) is None:
            raise InputError(f"{self._formula(key).title} is a number, which has no labels.")
        return labels

    def zeros(self, key: str, columns: int | Sequence[Any] | None = None) -> Any:
        """A start with a labelled coefficient for each column of a design row, as a pandas Series.

        With `columns`, a count or a list of labels, it is a matrix, for `row[key] @ beta` with several indices.
        """
        pandas, labels = require("pandas", "formula"), list(self.labels(key))
        if columns is None:
            return pandas.Series(0.0, labels)
        return pandas.DataFrame(0.0, labels, range(columns) if isinstance(columns, int | np.integer) else list(columns))

    def apply(self, frame: Any, *keys: str) -> "Design":
        """Another frame in the same coding: the same levels, centres and knots.

        It gives the `keys`, or by default every design row and each scalar whose columns the frame has.
        """
        variables, formulas = Variables(frame), {}
        for key in keys or self:
            formula = self._formula(key)
            absent = [name for name in formula.kinds if name not in variables]
            if not absent:
                formulas[key] = formula
            elif keys or not formula.is_scalar:
                raise InputError(
                    f"{formula.title} needs {absent[0]!r}, which the new frame lacks. {variables.suggest(absent[0])}"
                )
        return Design.evaluate(variables, formulas, {key: own.gaps(variables) for key, own in formulas.items()})

    def coding(self, key: str) -> str:
        """Equal for two designs only if they use the same levels, centres and knots."""
        return self._formula(key).coding

    def require_coded_as(self, fitted: "Design | None", keys: Sequence[str]) -> None:
        """Coefficients mean nothing for the same keyword with other levels, centres or knots."""
        for key, formula in () if fitted is None else fitted._formulas.items():
            if key in keys and formula.labels is not None and self.coding(key) != formula.coding:
                raise InputError(
                    f"{self._formula(key).title} has other terms, levels, centres or knots than in the fit. Code new "
                    "data with the design that was fitted, as in data.apply(frame)."
                )

    def frame_columns(self) -> list[Column]:
        return list(self._frame.columns.values())

    def find_column(self, name: str, option: str) -> Column:
        """The column of the frame, or the scalar, that an option such as `weights` names."""
        formula, own = self._formulas.get(name), self._frame.columns.get(name)
        if formula is None or not formula.is_scalar:
            if own is None:
                raise InputError(f"{option} names {name!r}, which is not a column. {self._frame.suggest(name)}")
            return own
        if own is not None and formula.mentions.columns != [name]:
            raise InputError(f"{option} names {name!r}, which is both a column and {formula.title}. Rename one.")
        return own or read_column(name, self[name])

    def require_finite(self, column: Column, missing: str, describe_rows: Callable[[np.ndarray], str]) -> None:
        """Blames a column of the frame or a term, where an estimator would know only the keyword."""
        key = column.name
        if key not in self or column is self._frame.columns.get(key):
            return
        formula, remedy = self._formulas[key], 'or pass missing="drop" to the estimator'
        gaps = [f"{name!r} is missing in {describe_rows(rows)}" for name, rows in self._gaps[key].items() if rows.any()]
        if gaps and missing == "raise":
            raise InputError(f"Column {'; '.join(gaps)}. Fill those values in, {remedy}.")
        values = column.values.reshape(self._frame.length, -1)
        terms = [formula.title] if formula.is_scalar else [f"In {formula.title}, {term}" for term in self.labels(key)]
        for term, own in zip(terms, values.T):
            if np.isinf(own).any():
                raise InputError(f"{term} is infinite in {describe_rows(np.isinf(own))}. Change the formula.")
        if missing == "raise" and (undefined := np.isnan(values)).any():
            term = formula.title if undefined.all(axis=1).any() else terms[undefined.any(axis=0).argmax()]
            rows = describe_rows(undefined.any(axis=1))
            raise InputError(f"{term} is undefined in {rows}. Change the formula, {remedy}.")

    def _formula(self, key: str) -> Formula:
        if key not in self._formulas:
            raise InputError(f"The design has no keyword {key!r}. {suggest(key, self)}")
        return self._formulas[key]


def _complete(gaps: Gaps, frame: Variables) -> np.ndarray:
    return ~np.any([np.zeros(frame.length, bool), *gaps.values()], axis=0)
