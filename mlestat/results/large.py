"""A fit with so many parameters that it holds no dense covariance."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlestat.covariance.effects import Effects
from mlestat.covariance.kinds import as_covariance
from mlestat.engine.binding import bind
from mlestat.engine.sums import VectorSum
from mlestat.engine.wide import WideSum
from mlestat.errors import InputError
from mlestat.fitting.large import COVARIANCES, LargeSolution, suits_many
from mlestat.fitting.problem import Solution
from mlestat.inference import tests
from mlestat.inference.delta import linearise_rows
from mlestat.inference.hypothesis import TestResult
from mlestat.inference.nulls import FixedValues, Null, Restrictions
from mlestat.numerics.arrays import Array
from mlestat.numerics.limits import require_room
from mlestat.results.estimate import Estimate, Source, register
from mlestat.results.fit import TESTS, Fit

_SHOWN_EFFECTS, _LONG_LEAF = 5, 50
_CHOOSE = 'Choose the parameters that you need with delta, as in fit.delta(lambda p: p["beta"]).'
_INSTEAD = "With this many parameters, use delta or a Wald test on those that you need, or compare two fits with test."


@dataclass(frozen=True, eq=False, repr=False)
class LargeFit(Fit):
    """Without `_effects`, each request for errors goes back to the data."""

    _effects: Effects | None = None

    @staticmethod
    def of(solution: LargeSolution) -> "LargeFit":
        with np.errstate(all="ignore"):
            return LargeFit.assemble(solution, _effects=solution.effects())

    @property
    def se(self) -> Any:
        self._require_effects("se")
        return super().se

    @property
    def cov(self) -> Array:
        held = self._description.held
        require_room("The covariance", held.size, held.size, "Use se. " * (self._effects is not None) + _CHOOSE)
        return np.where(held | held[:, None], 0.0, self._require_effects("cov").matrix(self._variance))

    def confint(self, level: float = 0.95, method: str = "wald") -> Any:
        self._require_effects("confint")
        return super().confint(level, method)

    def with_cov(self, cov: Any) -> Fit:
        solution = self._maximum("with_cov")
        if not suits_many(covariance := as_covariance(cov)):
            return Fit.assemble(solution.dense("This covariance", COVARIANCES)).with_cov(covariance)
        with solution.problem.revisited():
            return LargeFit.of(replace(solution, covariance=covariance.bind(solution.problem.data)))

    def scores(self) -> Array:
        require_room("scores", self._maximum("scores").problem.data.length, self._vector.size, _INSTEAD)
        return super().scores()

    def influence(self) -> Array:
        require_room("influence", self._maximum("influence").problem.data.length, self._vector.size, _INSTEAD)
        return Fit.assemble(self._solution("influence")).influence()

    def predict(self, function: Callable[[Any, Any], Any], data: Any) -> Estimate:
        bound = bind(function, "The function", self._description.layout, data)
        self._require_few("predict", bound.data.rows * bound.program.graph.output.size)
        jacobian = linearise_rows(bound, self._vector)[1].reshape(-1, self._vector.size)
        return self._exact_along(np.where(np.isnan(jacobian), 0, jacobian)).predict(function, data)

    def test(self, null: Any, method: str = "wald") -> TestResult:
        if isinstance(null, Fit) or method not in ("wald", *TESTS):
            return super().test(null, method)
        read = self._read_null(null)
        quantity = WideSum(read.function.function) if isinstance(read, Restrictions) else None
        if method == "wald":
            self._require_estimate()
            self._require_few("The test", read.signs.size)
            if quantity is None and read.signs.any():
                self._require_identified(null, read)
            read = read if quantity is None else Restrictions(quantity)
            with np.errstate(all="ignore"):
                return tests.wald_test(read, self._vector, self._exact_along(read.at(self._vector)[1])._variance)
        if self._names_table(read) or (found := self._maximum("A test").beside_table(quantity)) is None:
            return super().test(null, method)
        with found[0].problem.revisited():
            own = Fit.assemble(found[0])._read_null(null) if found[1] is None else Restrictions(found[1])
            return TESTS[method](own, found[0])

    def _require_identified(self, null: Any, read: Null) -> None:
        """As for any fit, where the null leaves the table alone."""
        found = self._maximum("A test of a null on a boundary").beside_table(None)
        if found is not None and self._effects is not None and not self._names_table(read):
            with found[0].problem.revisited():
                tests.require_identified(Fit.assemble(found[0])._read_null(null), found[0])

    def _names_table(self, null: Null) -> bool:
        span = slice(0, 0) if self._effects is None else self._effects.span
        return isinstance(null, FixedValues) and any((span.start <= null.positions) & (null.positions < span.stop))

    @property
    def _variances(self) -> Array:
        return self._variance.diagonal if self._effects is None else self._effects.diagonal(self._variance)

    def _maximum(self, request: str) -> LargeSolution:
        solution = Estimate._solution(self, request)
        assert isinstance(solution, LargeSolution)
        return solution

    def _solution(self, request: str) -> Solution:
        return self._maximum(request).dense(request, _INSTEAD)

    def _exact_along(self, jacobian: np.ndarray) -> Estimate:
        if self._effects is not None:
            basis, meat = self._effects.along(self._variance, jacobian)
        else:
            solution = self._maximum("A standard error")
            with solution.problem.revisited():
                basis, meat = solution.along(jacobian)
        return Estimate(self._vector, basis, meat.matrix, self._description, None)

    def _transformed(self, quantity: VectorSum, title: str = "Delta method") -> Estimate:
        self._require_few("The function", quantity.size)
        wide = WideSum(quantity.function)
        with np.errstate(all="ignore"):
            result = self._exact_along(wide.first(self._vector)[1])._transformed(wide, title)
        if self._source is None:
            return result
        if (found := self._maximum("delta").beside_table(quantity)) is not None:
            return replace(result, _source=Source(lambda: found[0], quantity=found[1]))
        return replace(result, _source=Source(lambda: self._solution("A profile"), quantity=quantity))

    def _require_few(self, request: str, count: int) -> None:
        require_room(request, count, self._vector.size, "Ask for fewer values at a time.")

    def _require_effects(self, request: str) -> Effects:
        if self._effects is None:
            raise InputError(
                f"{request} would solve a system of {self._vector.size:,} equations for each parameter, since this "
                f"fit has no dense Hessian. {_CHOOSE}"
            )
        return self._effects

    def _shown(self, most: int) -> np.ndarray:
        """A long leaf must not crowd out those after it."""
        spans = [np.arange(span.start, span.stop) for span in self._description.layout.spans]
        short = [own[:_SHOWN_EFFECTS] if own.size > _LONG_LEAF and most < self._vector.size else own for own in spans]
        return np.concatenate(short)[:most]

    def _checks(self) -> list[str]:
        return [f"Standard errors are computed on demand. {_CHOOSE}"] * (self._effects is None)


register(LargeFit, "_numbers")
