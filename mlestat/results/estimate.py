"""Estimates with their covariance, and what follows from those two alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mlestat.inference import wald
from mlestat.inputs.layout import Layout
from mlestat.numerics.arrays import Array, is_traced, namespace
from mlestat.results.summary import Summary, format_number, format_pvalue


@dataclass(frozen=True, eq=False, repr=False)
class Description:
    """What is known about the elements beforehand, and about the covariance."""

    layout: Layout
    lower: np.ndarray
    upper: np.ndarray
    held: np.ndarray
    covariance: str
    df: float


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """`params` and `se` are pytrees; `cov` is a matrix in the order of `names`."""

    _vector: Array
    cov: Array
    _description: Description

    def __post_init__(self) -> None:
        for array in (self._vector, self.cov):
            if isinstance(array, np.ndarray):
                array.flags.writeable = False

    @property
    def names(self) -> tuple[str, ...]:
        return self._description.layout.names

    @property
    def params(self) -> Any:
        return self._unflatten(self._vector)

    @property
    def se(self) -> Any:
        return self._unflatten(self._errors)

    def confint(self, level: float = 0.95) -> Any:
        """Wald limits, as a pytree like `params` with a last axis of two."""
        return self._unflatten(self._wald_limits(level))

    def summary(self, level: float = 0.95) -> Summary:
        """The coefficient table, which also offers `to_html`, `to_markdown` and `to_latex`."""
        described = self._description
        header = ["", "estimate", "std. error", "z" if np.isinf(described.df) else "t", "p-value"]
        header += [f"{50 * (1 + side * level):g}%" for side in (-1, 1)]
        rows = []
        for name, held, *numbers in zip(self.names, described.held, *self._columns(level).values()):
            value, error, statistic, pvalue, *limits = numbers
            test = (
                ["", ""]
                if np.isnan(statistic)
                else [f"{statistic:.{2 if abs(statistic) < 1e5 else 0}f}", format_pvalue(pvalue)]
            )
            ends = ["" if held or np.isnan(end) else format_number(end, error) for end in limits]
            rows.append([name, format_number(value, error), "fixed" if held else format_number(error), *test, *ends])
        return Summary(self._title(), header, rows, self._facts(), self._notes())

    def __repr__(self) -> str:
        return self.summary().to_text() if self._is_tabular else object.__repr__(self)

    def _repr_html_(self) -> str | None:
        return self.summary().to_html() if self._is_tabular else None

    @property
    def _is_tabular(self) -> bool:
        return np.ndim(self._vector) == 1 and not is_traced(self._vector)

    @property
    def _errors(self) -> Array:
        xp = namespace(self.cov)
        return xp.sqrt(xp.maximum(xp.diagonal(self.cov, axis1=-2, axis2=-1), 0.0))

    def _unflatten(self, array: Array) -> Any:
        return self._description.layout.unflatten(array, axis=self._vector.ndim - 1)

    def _wald_limits(self, level: float) -> Array:
        described = self._description
        critical = wald.critical_value(level, described.df)
        return wald.interval(self._vector, self._errors, critical, described.lower, described.upper)

    def _columns(self, level: float) -> dict[str, np.ndarray]:
        described, errors = self._description, np.asarray(self._errors)
        # Zero is on or beyond the edge for a scale or a probability, where a z test would be wrong.
        testable = (described.lower < 0) & (described.upper > 0) & (errors > 0)
        statistic = np.asarray(self._vector) / np.where(testable, errors, np.nan)
        limits = np.asarray(self._wald_limits(level))
        return {
            "estimate": np.asarray(self._vector),
            "std_error": errors,
            "statistic": statistic,
            "p_value": wald.two_sided_pvalue(statistic, described.df),
            "conf_low": limits[..., 0],
            "conf_high": limits[..., 1],
        }

    def _title(self) -> str:
        return "Delta method"

    def _facts(self) -> dict[str, str]:
        return {"Covariance": self._description.covariance}

    def _notes(self) -> list[str]:
        return []
