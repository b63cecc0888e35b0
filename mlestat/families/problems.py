"""A family's fit by each method, as a problem that takes its start from whichever rows it is put on."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from mlestat.covariance.expected import Expected
from mlestat.covariance.kinds import Covariance, Declared
from mlestat.engine.rows import RowFunction
from mlestat.engine.tracing import trace
from mlestat.estimators.conditions import MomentProblem
from mlestat.estimators.criteria import RowSum
from mlestat.estimators.likelihood import Likelihood
from mlestat.families.densities import fisher_information
from mlestat.families.forms import Plain
from mlestat.families.model import Model
from mlestat.families.pooling import LARGEST_TERMS, PooledSum, Pooling, Summary
from mlestat.fitting.problem import Problem
from mlestat.inputs.trees import flatten
from mlestat.numerics.arrays import Array, namespace
from mlestat.solver import search
from mlestat.solver.objective import Criterion, Objective
from mlestat.solver.outcome import Cause, Outcome


@dataclass(frozen=True, eq=False)
class FamilyProblem(Problem):
    own: Model = field(kw_only=True)
    pooling: Pooling | None = field(kw_only=True)

    @property
    def family(self) -> Any:
        return self.own.family

    @property
    def key(self) -> Hashable:
        return super().key, self.own.key

    @property
    def summary(self) -> Summary | None:
        """Traced values are not kept, since they may belong to an inner trace."""
        return self._summarise() if self.data.is_traced else self._kept_summary

    @cached_property
    def _kept_summary(self) -> Summary | None:
        return self._summarise()

    def _summarise(self) -> Summary | None:
        return None if self.pooling is None else self.pooling.summarise(self.function)

    def start(self) -> Array:
        model, form = self.own, self.own.form
        if model.is_known.all() or self.parameters is not model.parameters:
            return self.parameters.start
        with np.errstate(all="ignore"):
            if isinstance(form, Plain):
                return model.coordinates(form.start(model.sample(self.function)))
            if self.pooling is None or (summary := self.summary) is None:
                return self.parameters.start
            mean = self.pooling.layout.unflatten(summary.mean)
            start = model.coordinates(form.start(mean, summary.covariance, model.known))
            # Often this is the maximum itself. A search that never moves is suspect, and gets a slower diagnosis.
            return start + 1e-9 * self.parameters.logarithmic

    @property
    def periods(self) -> np.ndarray | None:
        """Of each element that is an angle, and zero for the others."""
        period = getattr(getattr(self.family, "domain", None), "period", None)
        return period and period * (np.array(self.parameters.layout.names) == "loc")

    @property
    def simulator(self) -> Any:
        """For the parametric bootstrap, if the family can draw."""

        def simulate(key: Array, params: Any, row: Any) -> Any:
            outline, _, values = flatten(row, "data")
            positions, drawn = self.own.positions or (), self.family.sample(key, params)
            new = dict(zip(positions, drawn if len(positions) > 1 else [drawn]))
            return outline.build([new.get(i, value) for i, value in enumerate(values)])

        return simulate if hasattr(self.family, "sample") else None


@dataclass(frozen=True, eq=False)
class FamilyLikelihood(FamilyProblem, Likelihood):
    @property
    def criterion(self) -> Criterion:
        return self._criterion() if self.data.is_traced else self._kept_criterion

    @cached_property
    def _kept_criterion(self) -> Criterion:
        return self._criterion()

    def _criterion(self) -> Criterion:
        if self.pooling is None or (summary := self.summary) is None:
            return RowSum(self.function)
        return PooledSum(self.pooling.function(summary, self.data.nobs, self.data.is_traced), self._size)

    def _size(self, natural: Array) -> float:
        """Of the terms of a row's log-density. It is at least one, although their sum may happen to be zero."""
        if self.data.is_traced or self.pooling is None or self.pooling.form.size is None or self.summary is None:
            return 1.0
        mean = self.pooling.layout.unflatten(self.summary.mean)
        return 1 + self.pooling.form.size(self.parameters.layout.unflatten(natural), mean)

    def judge(self, outcome: Outcome) -> Outcome:
        size, nobs = self._size(self.parameters.natural(outcome.point)), self.data.nobs
        if self.parameters.size and size > LARGEST_TERMS:
            return replace(outcome, cause=Cause.ROUNDED, culprits=~self.parameters.held, root=outcome.root[:, :0])
        if outcome.cause is Cause.REGULAR or size == 1 or self.pooling is None or self.summary is None:
            return outcome
        # The number of rows does not move the maximum, but it multiplies the rounding that misleads a diagnosis.
        single = PooledSum(self.pooling.function(self.summary, 1, False), self._size)
        again = search.maximise(Objective(single, self.parameters), self.start())
        if again is None or again.cause is not Cause.REGULAR:
            return outcome
        return replace(again, value=nobs * again.value, root=again.root / nobs**0.5)

    def check(self, covariance: Covariance) -> None:
        if not isinstance(covariance, Declared):
            super().check(covariance)

    def expected_information(self, natural: Array, basis: Array, covariance: Expected) -> Array:
        if not isinstance(covariance, Declared):
            return super().expected_information(natural, basis, covariance)
        unflatten = self.parameters.layout.unflatten
        if self.pooling is not None:
            average = self.pooling.function(
                self.pooling.expected(unflatten(natural)), self.data.nobs, self.data.is_traced
            )
            return -RowSum(average).along(natural, basis).hessian
        # A shift changes no information, and far from zero the points of the integral would be rounded.
        centre = natural * (np.array(self.parameters.layout.names) != "loc")
        moved = lambda step, x: self.family.logpdf(unflatten(centre + basis @ step), x)
        information = fisher_information(moved, self.family.domain.support)(np.zeros(basis.shape[1]))
        return self.data.nobs * namespace(basis).asarray(information)

    def caution(self, estimate: Array) -> str | None:
        return self.family.caution(self.parameters.layout.unflatten(estimate))


@dataclass(frozen=True, eq=False)
class FamilyMoments(FamilyProblem, MomentProblem):
    title = "Method of moments"

    def model(self) -> RowFunction | None:
        log_density = self.own.of_row(self.own.form.log_density)
        return self.function.alongside(trace(log_density, self.parameters.layout, self.data, "logpdf"))

    def caution(self, estimate: Array) -> str | None:
        return self.family.moments.caution(self.parameters.layout.unflatten(estimate))
