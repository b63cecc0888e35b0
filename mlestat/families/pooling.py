"""An exponential family needs only the mean of its statistic, so its fit is that of a single, pooled row."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.engine import kernels, reduction
from mlestat.engine.rows import RowFunction
from mlestat.engine.tracing import Trace, flatten_result, trace
from mlestat.errors import InputError
from mlestat.estimators.criteria import RowSum
from mlestat.families.forms import Sufficient
from mlestat.families.model import Model, value_in
from mlestat.inputs.data import Data
from mlestat.inputs.layout import Layout
from mlestat.inputs.parameters import Parameters
from mlestat.numerics.arrays import EPSILON, Array, namespace
from mlestat.solver.newton import Evaluation

LARGEST_TERMS = 1e-5 / EPSILON  # of one row's log-density; beyond this, rounding reaches an estimate's fifth digit


class Summary(NamedTuple):
    mean: Any  # of the statistic, in its shape
    covariance: Array | None = None  # of the statistic as one vector, where the kernel is quadratic
    base: Array = 0.0  # the mean of the log base measure
    squared: reduction.Scatter | None = None  # enough for the sandwich, where that would read a stream again


@dataclass(frozen=True, eq=False)
class Pooling:
    form: Sufficient
    layout: Layout  # of the statistic
    features: Trace  # of a row: the statistic, and then any log base measure
    pooled: Trace  # the mean of the kernel
    row: Data  # the form of its row: the statistic's mean, with the covariance if that matters

    @classmethod
    def of(cls, model: Model, data: Data) -> "Pooling":
        form, layouts = model.form, []
        assert isinstance(form, Sufficient)

        def features(_: Any, row: Any) -> Array:
            x = value_in(row, model.positions)
            statistic, layout = flatten_result(form.statistic(x), "statistic")
            layouts.append(layout)
            base = [] if form.log_base is None else [jnp.ravel(form.log_base(model.known, x))]
            return jnp.concatenate([statistic.ravel()[:1] + model.poison(x), statistic.ravel()[1:], *base])

        def pooled(params: Any, row: Any) -> Array:
            mean, *covariance = row
            return form.kernel(params, mean) + (form.spread(params, *covariance) if form.spread else 0.0)

        of_rows = trace(features, Parameters(0.0).layout, data, "statistic")
        layout, size = layouts[-1], len(layouts[-1].names)
        mean = layout.unflatten(np.zeros((1, size)), axis=1)
        row = Data.read((mean, np.zeros((1, size, size))) if form.spread else (mean,))
        return cls(form, layout, of_rows, trace(pooled, model.parameters.layout, row, "log_partition"), row)

    def summarise(self, function: RowFunction) -> Summary | None:
        """One pass over the rows. None if something in it is not finite."""
        features, data, form = function.alongside(self.features), function.data, self.form
        if data.is_traced:
            values = features.collect(kernels.values, reduction.anywhere(features))
            shares = jnp.ones(data.rows) * data.factors / data.nobs
            mean = values[0] + shares @ (values - values[0])
            return self._summary(mean, ((values - mean).T * shares) @ (values - mean) if form.spread else None)
        if not (form.spread or form.is_users or data.is_streamed):
            return self._summary(mean) if np.isfinite(mean := reduction.mean(features)).all() else None
        scatter, squared = reduction.scatters(features)
        if not scatter.is_finite:
            return None
        summary, size = self._summary(scatter.mean, scatter.covariance if form.spread else None), len(self.layout.names)
        if form.spread:
            return summary
        cancels = scatter.head(size).cancels
        if form.is_users and (cancels or abs(summary.base) > LARGEST_TERMS):
            raise InputError(reduction.CANCELLATION)
        squared = scatter if data.weights is None else squared
        return summary._replace(squared=squared.head(size)) if data.is_streamed and squared and not cancels else summary

    def _summary(self, mean: Array, covariance: Array | None = None) -> Summary:
        size = len(self.layout.names)
        return Summary(self.layout.unflatten(mean[:size]), covariance, mean[size:].sum())

    def refuse_not_finite(self, function: RowFunction) -> None:
        def check(part: RowFunction) -> None:
            if (failed := ~np.isfinite(part.collect(kernels.values, reduction.anywhere(part))).all(axis=1)).any():
                raise InputError(
                    f"statistic or log_base is not finite in {part.data.describe_rows(failed)}. Those values are "
                    "outside the support."
                )

        function.data.gather(lambda: len(list(map(check, function.alongside(self.features).parts()))), "statistic")

    def expected(self, params: Any) -> Summary:
        """What the rows would give on average, but for the base measure."""
        return Summary(*self.form.expected(params)) if self.form.spread else Summary(self.form.expected(params))

    def criterion(self, summary: Summary, nobs: Array, is_traced: bool, parameters: Layout) -> "PooledSum":
        """The log-likelihood of so many rows."""

        def size(natural: Array) -> Array:
            """It is at least one, although the sum of the terms may happen to be zero."""
            if is_traced or self.form.size is None:
                return 1.0
            return 1 + self.form.size(parameters.unflatten(natural), summary.mean)

        parts = enumerate(jax.tree.leaves((summary.mean, summary.covariance)))
        values = {i: namespace(part).reshape(part, self.row.columns[i].shape) for i, part in parts}
        row = self.row.with_values(values, namespace(nobs).full(1, nobs, float))
        function = RowFunction(self.pooled, replace(row, is_traced=is_traced))
        return PooledSum(function, summary.base, size, self.form.walls is not None)

    def stand_in(self, scatter: reduction.Scatter) -> RowFunction:
        """The kernel on a few rows, whose scores have the same scatter as those of all."""
        return RowFunction(self.pooled, scatter.stand_in(lambda rows: (self.layout.unflatten(rows, axis=1),)))


@dataclass
class PooledSum(RowSum):
    """One row cannot show how large the terms behind its value are, which the solver needs to allow for rounding."""

    base: Array
    size: Callable[[Array], Array]  # of the terms of a row's log-density
    has_own_walls: bool

    def evaluate(self, natural: Array) -> Evaluation:
        return self._completed(super().evaluate(natural), natural)

    def along(self, natural: Array, directions: Array) -> Evaluation:
        return self._completed(super().along(natural, directions), natural)

    def value(self, natural: Array) -> Array:
        return super().value(natural) + self.rows * self.base

    def with_barrier(self, weight: float) -> RowSum | None:  # type: ignore[override]
        """The engine would take each node of a quadrature for an edge."""
        return None if self.has_own_walls else super().with_barrier(weight)

    def _completed(self, own: Evaluation, natural: Array) -> Evaluation:
        magnitude = own.magnitude + self.rows * self.size(natural)
        return own._replace(value=own.value + self.rows * self.base, magnitude=magnitude)
