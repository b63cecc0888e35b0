"""Estimates with their covariance, and what follows from those two alone."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np

from mlestat.covariance.kinds import Meat, Variance
from mlestat.engine.binding import bind
from mlestat.engine.sums import VectorSum
from mlestat.errors import InputError, warn
from mlestat.fitting.problem import Solution
from mlestat.inference import profile, tests, wald
from mlestat.inference.delta import Transformed, per_row, transform
from mlestat.inference.hypothesis import TestResult
from mlestat.inference.nulls import Null
from mlestat.inputs.layout import Layout, listing
from mlestat.inputs.processes import separately
from mlestat.numerics.arrays import Array, is_traced, namespace
from mlestat.numerics.limits import require_room
from mlestat.results import table
from mlestat.results.description import Description
from mlestat.results.frames import make_frame
from mlestat.results.plots.kinds import plot_estimate
from mlestat.results.summary import Summary

_MOST_PRINTED = 200  # rows


@dataclass(eq=False)
class Source:
    """The way back to the function and the data, for what the numbers alone cannot answer."""

    find: Callable[[], Solution]
    is_traced: bool = False
    quantity: VectorSum | None = None

    @cached_property
    def solution(self) -> Solution:
        return self.find()


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """`params` and `se` are pytrees; `cov` is a matrix in the order of `names`."""

    _vector: Array
    _basis: Array
    _meat: Array
    _description: Description
    _source: Source | None

    def __post_init__(self) -> None:
        if isinstance(self._vector, np.ndarray):
            self._vector.flags.writeable = False

    @property
    def names(self) -> tuple[str, ...]:
        return self._description.layout.names

    @property
    def params(self) -> Any:
        return self._unflatten(self._vector)

    @property
    def se(self) -> Any:
        return self._unflatten(self._errors)

    @property
    def cov(self) -> Array:
        held = self._description.held
        require_room("The covariance", held.size, held.size, "Use se, or choose the elements that you need with delta.")
        matrix = self._variance.matrix
        return namespace(matrix).where(held | held[:, None], 0.0, matrix)

    def confint(self, level: float = 0.95, method: str = "wald") -> Any:
        """Limits, as a pytree like `params` with a last axis of two.

        Args:
            level: The share of samples in which an interval should cover the truth.
            method: `"wald"`, formed on the log or logit scale of a constrained element, or `"profile"`.
        """
        if method not in ("wald", "profile"):
            raise InputError(f'method must be "wald" or "profile", not {method!r}. See also bootstrap.')
        return self._unflatten(self._wald_limits(level) if method == "wald" else self._profile_limits(level))

    def delta(self, function: Callable[[Any], Any]) -> "Estimate":
        """The estimate of `function(params)`, which may be any pytree, with its first-order covariance.

        >>> import jax.numpy as jnp, mlestat as ml
        >>> fit = ml.mle(lambda rate, y: jnp.log(rate) - rate * y, [1.0, 4.0, 0.5, 2.5], ml.positive(1.0))
        >>> mean = fit.delta(lambda rate: 1 / rate)
        >>> print(f"{mean.params:.2f} +- {mean.se:.2f}")
        2.00 +- 1.00
        """
        return self._transformed(VectorSum.of_parameters(function, self._description.layout, "The function"))

    def predict(self, function: Callable[[Any, Any], Any], data: Any) -> "Estimate":
        """The estimate of `function(params, row)` for each row of the data, along a first axis."""
        self._require_single("predict")
        with separately():
            bound = bind(function, "The function", self._description.layout, data)
        if bound.data.design is not None and self._source is not None:
            read = [bound.data.columns[position].name for position in bound.program.graph.columns]
            bound.data.design.require_coded_as(self._source.solution.problem.data.design, read)
        with np.errstate(all="ignore"):
            return self._derive(*per_row(bound, self._vector, self._basis), "Predictions")

    def test(self, null: Any, method: str = "wald") -> TestResult:
        """The Wald test of `{name: value}`, or of a function of the parameters that is zero under the null."""
        if method != "wald":
            raise InputError(f'A quantity has only method="wald", not {method!r}. Test a function on the fit instead.')
        self._require_single("A test")
        with np.errstate(all="ignore"):
            return tests.wald_test(self._read_null(null), self._vector, self._variance)

    def summary(self, level: float = 0.95) -> Summary:
        """The coefficient table, which also offers `to_html`, `to_markdown` and `to_latex`."""
        return self._table(level, self._vector.size)

    def to_frame(self, level: float = 0.95, backend: str = "pandas") -> Any:
        """One row for each element, as a pandas, Polars or Arrow table."""
        return make_frame(self._tidy(level), backend)

    def plot(
        self,
        kind: str = "coefficients",
        names: Any = None,
        *,
        level: float = 0.95,
        method: str | None = None,
        ax: Any = None,
    ) -> Any:
        """Draw on new Matplotlib axes, or on `ax`, and return them.

        >>> import mlestat as ml
        >>> fit = ml.mle(lambda p, y: -((y - p["mean"]) ** 2) / 2, [1.0, 4.0, 2.5], {"mean": 0.0})
        >>> fit.plot("profile", "mean").get_xlabel()
        'mean'

        Args:
            kind: `"coefficients"`, `"profile"`, `"region"`, `"path"`, or for a family `"density"` or `"qq"`.
            names: A leaf, an element or a list of them. By default, as many free elements as the plot takes.
            method: `"wald"` or `"profile"`, for coefficients or a region.
        """
        return plot_estimate(self, kind, names, level, method, ax)

    def __repr__(self) -> str:
        return object.__repr__(self) if is_traced(self._vector) else self._table(0.95, _MOST_PRINTED).to_text()

    def _repr_html_(self) -> str:
        return self._table(0.95, _MOST_PRINTED).to_html()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: Any) -> Self:
        return self

    @property
    def _variance(self) -> Variance:
        return Variance(self._basis, Meat(self._meat, self._description.covariance, self._description.df))

    @property
    def _variances(self) -> Array:
        return self._variance.diagonal

    @property
    def _errors(self) -> Array:
        """NaN where a variance is negative by more than rounding, as a multiway one can be."""
        variances = self._variances
        xp = namespace(variances)
        if xp is np and (variances > 0).all() and not np.count_nonzero(self._description.held):
            return np.sqrt(variances)
        sizes = xp.einsum("...j,...j", self._basis, self._basis) * xp.max(xp.abs(self._meat), axis=(-2, -1))[..., None]
        errors = xp.sqrt(xp.where(variances <= 0, 1.0, variances))
        errors = xp.where(variances < -1e-12 * sizes, np.nan, xp.where(variances <= 0, 0.0, errors))
        return xp.where(self._description.held, 0.0, errors)

    def _solution(self, request: str) -> Solution:
        self._require_single(request)
        if self._source is None:
            raise no_source(request)
        return self._source.solution

    def _maximum(self, request: str) -> Solution:
        """The solution, for a request that needs no curvature."""
        return self._solution(request)

    def _exact_along(self, jacobian: np.ndarray) -> "Estimate":
        """An estimate whose basis and meat hold for combinations of the rows of `jacobian`."""
        return self

    def _shown(self, most: int) -> np.ndarray:
        return np.arange(min(most, self._vector.size))

    def _require_single(self, request: str) -> None:
        if self._vector.ndim > 1:
            raise InputError(f"{request} is for one fit at a time. Take one, as in fit[label].")

    def _read_null(self, null: Any) -> Null:
        return self._description.read_null(null, self._vector)

    def _unflatten(self, array: Array) -> Any:
        return self._description.layout.unflatten(array, axis=self._vector.ndim - 1)

    def _wald_limits(self, level: float) -> Array:
        described = self._description
        critical = wald.critical_value(level, np.expand_dims(described.df, -1))
        return wald.interval(self._vector, self._errors, critical, described.lower, described.upper)

    def _profiles(self) -> list[profile.Profile | None]:
        solution = self._solution("A profile")
        assert self._source is not None
        return list(profile.profiles(solution, self._source.quantity))

    def _profile_limits(self, level: float, positions: Any = slice(None)) -> np.ndarray:
        critical = wald.critical_value(level)
        with self._solution("A profile").problem.revisited():
            profiles, chosen = self._profiles(), np.arange(self._vector.size)[positions]
            found = iter(profile.all_limits([own for i in chosen if (own := profiles[i])], critical))
            return np.array([next(found) if profiles[i] else self._vector[[i, i]] for i in chosen])

    def _transformed(self, quantity: VectorSum, title: str = "Delta method") -> "Estimate":
        with np.errstate(all="ignore"):
            found = transform(quantity, self._vector, self._basis, self._description.layout)
        own = self._source
        source = None if own is None or own.quantity else Source(lambda: own.solution, own.is_traced, quantity)
        return replace(self._derive(found, quantity.layout, title), _source=source)

    def _derive(self, found: Transformed, layout: Layout, title: str) -> "Estimate":
        description = self._description.derived(layout, found.constant, title)
        if found.stationary.any():
            description = description.noting(
                f"The gradient of {listing(layout.named(found.stationary))} is zero at the estimate, so the delta "
                "method gives no standard error. Use a profile interval."
            )
            warn(description.notes[-1])
        return Estimate(found.vector, found.basis, self._meat, description, None)._checked()

    def _checked(self) -> Self:
        """A negative variance is never left as a silent NaN."""
        if self._vector.ndim > 1 or is_traced(self._basis, self._meat) or self._description.df == np.inf:
            return self
        if not (negative := self._variances < 0).any() or not (negative := negative & np.isnan(self._errors)).any():
            return self
        text = (
            f"The variance of {listing(self._description.layout.named(negative))} is negative, as a multiway "
            "clustered one can be with few clusters. Cluster on one set of labels."
        )
        if (negative | self._description.held).all():
            raise InputError(text)
        warn(text)
        return replace(self, _description=self._description.noting(text))

    def _tidy(self, level: float) -> dict[str, Any]:
        numbers = self._vector, self._errors, self._wald_limits(level)
        return table.tidy_columns(self._description, *map(np.asarray, numbers))

    def _table(self, level: float, most: int) -> Summary:
        described, tidy = self._description, self._tidy(level)
        header, rows = table.header(described, level), table.cells(described, tidy, self._shown(most))
        hidden = len(tidy["term"]) - len(rows)
        more = [f"{hidden:,} more rows are in summary() and to_frame()."] * (hidden > 0)
        return Summary(described.title, header, rows, self._facts(), [*self._notes(), *more])

    def _facts(self) -> dict[str, str]:
        return {"Covariance": self._description.covariance}

    def _notes(self) -> list[str]:
        return list(self._description.notes)


def no_source(request: str) -> InputError:
    return InputError(
        f"{request} needs the function and the data, which a result does not carry through pickling, out of jit or "
        "vmap, into predictions or through a second delta. Ask the original fit, or its delta."
    )


def register(result: Any, *numbers: str) -> None:
    """Make a class of results a pytree. A traced source stays behind, since it may not outlive its trace."""
    numbers = ("_vector", "_basis", "_meat", *numbers)
    others = [field.name for field in fields(result) if field.name not in (*numbers, "_source")]

    def flatten(own: Estimate) -> tuple[list[Any], tuple[Any, ...]]:
        source = None if own._source is None or own._source.is_traced else own._source
        return [getattr(own, name) for name in numbers], (*(getattr(own, name) for name in others), source)

    def unflatten(static: tuple[Any, ...], leaves: Any) -> Any:
        return result(**dict(zip([*numbers, *others, "_source"], [*leaves, *static])))

    jax.tree_util.register_pytree_node(result, flatten, unflatten)


register(Estimate)
