"""An exponential family needs only the mean of its statistic, so its fit is that of a single, pooled row."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mlestat.engine import kernels, reduction
from mlestat.engine.rows import RowFunction
from mlestat.engine.tracing import Trace, flatten_result, trace
from mlestat.errors import InputError
from mlestat.estimators.criteria import RowSum
from mlestat.families.forms import Sufficient
from mlestat.families.model import Model
from mlestat.inputs.data import Data
from mlestat.inputs.layout import Layout
from mlestat.numerics.arrays import EPSILON, Array, namespace
from mlestat.solver.newton import Evaluation

LARGEST_TERMS = 1e-5 / EPSILON  # of one row's log-density; beyond this, rounding reaches an estimate's fifth digit


class Summary(NamedTuple):
    mean: Array  # of the statistic, as one vector
    covariance: Array  # a single zero, unless the kernel is quadratic
    base: Array  # the mean of the log base measure


@dataclass(frozen=True, eq=False)
class Pooling:
    form: Sufficient
    layout: Layout  # of the statistic
    features: Trace  # of a row: the statistic, and then any log base measure
    pooled: Trace  # the mean log-density, with a `Summary` as its row

    @classmethod
    def of(cls, model: Model, data: Data) -> "Pooling":
        form, known, layouts = model.form, model.known, []
        assert isinstance(form, Sufficient)

        def features(_: Any, x: Any) -> Array:
            statistic, layout = flatten_result(form.statistic(x), "statistic")
            layouts.append(layout)
            return statistic.ravel() if form.log_base is None else jnp.append(statistic, form.log_base(known, x))

        def pooled(params: Any, row: Summary) -> Array:
            value = form.kernel(params, layouts[-1].unflatten(row.mean)) + row.base
            return value if form.spread is None else value + form.spread(params, row.covariance)

        of_rows = trace(model.of_row(features), model.parameters.layout, data, "statistic")
        size = len(layouts[-1].names)
        blank = Summary(np.zeros(size), np.zeros((size, size) if form.spread else (1, 1)), np.zeros(()))
        return cls(form, layouts[-1], of_rows, trace(pooled, model.parameters.layout, _row(blank), "log_partition"))

    def summarise(self, function: RowFunction) -> Summary | None:
        """One pass over the rows. None if something in it is not finite."""
        features, data, form, size = function.alongside(self.features), function.data, self.form, len(self.layout.names)
        anywhere, covariance = self._anywhere, np.zeros((1, 1))
        if data.is_traced:
            values, shares = features.collect(kernels.values, anywhere), jnp.ones(data.rows) * data.factors / data.nobs
            mean = values[0] + shares @ (values - values[0])
            covariance = ((values - mean).T * shares) @ (values - mean) if form.spread else covariance
        elif form.spread or form.is_users or data.is_streamed:
            mean, covariance = reduction.mean_and_covariance(features)
        else:
            mean = features.sum(_total, anywhere) / data.nobs
        summary = Summary(mean[:size], covariance if form.spread else np.zeros((1, 1)), mean[size:].sum())
        if data.is_traced:
            return summary
        if not (np.isfinite(mean).all() and np.isfinite(covariance).all()):
            return None
        if form.is_users and (
            reduction.cancels(summary.mean, covariance[:size, :size]) or abs(summary.base) > LARGEST_TERMS
        ):
            raise InputError(reduction.CANCELLATION)
        return summary

    def refuse_not_finite(self, function: RowFunction) -> None:
        def check(part: RowFunction) -> None:
            if (failed := ~np.isfinite(part.collect(kernels.values, self._anywhere)).all(axis=1)).any():
                raise InputError(
                    f"statistic or log_base is not finite in {part.data.describe_rows(failed)}. Those values are "
                    "outside the support."
                )

        function.data.gather(lambda: len(list(map(check, function.alongside(self.features).parts()))), "statistic")

    @property
    def _anywhere(self) -> np.ndarray:
        """Parameters for the features, which do not depend on them."""
        return np.zeros(sum(leaf.size for leaf in self.features.program.graph.leaves))

    def expected(self, params: Any) -> Summary:
        """What the rows would give on average, but for the base measure."""
        mean, covariance = self.form.expected(params) if self.form.spread else (self.form.expected(params), 0.0)
        return Summary(flatten_result(mean, "mean")[0].ravel(), jnp.atleast_2d(covariance), jnp.zeros(()))

    def function(self, summary: Summary, nobs: Array, is_traced: bool) -> RowFunction:
        """It has the same sum as the log-density has over so many rows."""
        row = replace(_row(summary), is_traced=is_traced)
        return RowFunction(self.pooled, row.with_factors(namespace(nobs).full(1, nobs, float), None))


@dataclass
class PooledSum(RowSum):
    """One row cannot show how large the terms behind its value are, which the solver needs to allow for rounding."""

    size: Callable[[Array], Array]

    def evaluate(self, natural: Array) -> Evaluation:
        return self._sized(super().evaluate(natural), natural)

    def along(self, natural: Array, directions: Array) -> Evaluation:
        return self._sized(super().along(natural, directions), natural)

    def _sized(self, evaluation: Evaluation, natural: Array) -> Evaluation:
        return evaluation._replace(magnitude=evaluation.magnitude + self.rows * self.size(natural))


def _total(rows: kernels.Rows, parameters: Array) -> Array:
    """Transposed, each feature is a run of its own, which XLA computes a third faster."""
    return kernels.values(rows, parameters).T @ rows.weights


def _row(summary: Summary) -> Data:
    return Data.read(Summary(*(namespace(part).asarray(part)[None] for part in summary)))
