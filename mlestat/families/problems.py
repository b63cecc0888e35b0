"""A family's fit by each method, as a problem that takes its start from whichever rows it is put on."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from mlestat.covariance.expected import Expected
from mlestat.covariance.kinds import Covariance, Declared, Sandwich, Variance
from mlestat.engine import kernels
from mlestat.engine.rows import RowFunction
from mlestat.engine.tracing import trace
from mlestat.engine.vectors import RowVectors
from mlestat.estimators.conditions import MomentProblem
from mlestat.estimators.criteria import RowSum
from mlestat.estimators.likelihood import Likelihood
from mlestat.families.densities import fisher_information
from mlestat.families.forms import Plain, Sufficient
from mlestat.families.model import Model
from mlestat.families.partition import Walled, first_valid, follow_walls
from mlestat.families.pooling import LARGEST_TERMS, PooledSum, Pooling, Summary
from mlestat.fitting.problem import Problem
from mlestat.inputs.trees import flatten
from mlestat.numerics.arrays import Array, namespace
from mlestat.solver import search
from mlestat.solver.newton import Strategy
from mlestat.solver.objective import Criterion, Objective
from mlestat.solver.outcome import Cause, Outcome, blame_all


class _kept(cached_property):
    """Traced values are not kept, since they may belong to an inner trace."""

    def __get__(self, problem: Any, owner: Any = None) -> Any:
        return self.func(problem) if problem and problem.data.is_traced else super().__get__(problem, owner)


@dataclass(frozen=True, eq=False)
class FamilyProblem(Problem):
    own: Model = field(kw_only=True)
    pooling: Pooling | None = field(kw_only=True)
    walled: Walled | None = field(default=None, kw_only=True)  # the criterion, if the sample mean is out of reach

    can_jump = False

    @property
    def family(self) -> Any:
        return self.own.family

    @property
    def key(self) -> Hashable:
        return super().key, self.own.key

    @_kept
    def summary(self) -> Summary | None:
        return None if self.pooling is None else self.pooling.summarise(self.function)

    @_kept
    def pooled(self) -> PooledSum | None:
        return None if (summary := self.summary) is None else self._pool(summary, self.data.nobs)

    def _pool(self, summary: Summary, nobs: Array) -> PooledSum:
        assert self.pooling is not None
        return self.pooling.criterion(summary, nobs, self.data.is_traced, self.parameters.layout)

    def start(self) -> Array:
        if self.own.is_known.all() or self.parameters is not self.own.parameters:
            return self.parameters.start
        with np.errstate(all="ignore"):
            return self._start

    @_kept
    def _start(self) -> Array:
        model, form = self.own, self.own.form
        if isinstance(form, Plain):
            return model.coordinates(form.start(model.sample(self.function)))
        if (summary := self.summary) is None:
            return self.parameters.start
        if form.start is None:
            return model.coordinates(first_valid(self.pooled, summary.mean, jnp if self.data.is_traced else np))
        # Often this is the maximum itself. A search that never moves is suspect, and gets a slower diagnosis.
        found = form.start(summary.mean, summary.covariance, model.known)
        return model.coordinates(found) + 1e-9 * self.parameters.logarithmic

    def prepare(self, start: Array, strategy: Strategy | None) -> tuple[Any, Array] | None:
        form, must_match = self.own.form, self.has_likelihood or not self.parameters.held.any()
        if (
            isinstance(form, Sufficient)
            and form.walls
            and must_match
            and strategy is None
            and start.size
            and self.pooled
        ):
            start, walled = follow_walls(Objective(self.pooled, self.parameters), start, form.walls)
            if walled is not None:
                return walled, start
        return super().prepare(start, strategy)

    def settled(self, prepared: Any) -> Self:
        return replace(self, walled=prepared) if isinstance(prepared, Walled) else super().settled(prepared)

    def judge(self, outcome: Outcome) -> Outcome:
        if self.walled is None:
            outcome, form = super().judge(outcome), self.own.form
            is_integrated = isinstance(form, Sufficient) and form.is_integrated
            return (
                replace(outcome, cause=Cause.QUADRATURE)
                if is_integrated and outcome.cause is Cause.UNKNOWN
                else outcome
            )
        value = self.walled.likelihood.value(self.parameters.natural(outcome.point))
        return replace(blame_all(outcome, Cause.UNREACHED, self.parameters), value=value)

    @property
    def periods(self) -> np.ndarray | None:
        """Of each element that is an angle, and zero for the others."""
        return self.family.period and self.family.period * (np.array(self.parameters.layout.names) == "loc")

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
        return self.walled or self.pooled or RowSum(self.function)

    def judge(self, outcome: Outcome) -> Outcome:
        if self.walled or not self.pooled:
            return super().judge(outcome)
        size, nobs = self.pooled.size(self.parameters.natural(outcome.point)), self.data.nobs
        if self.parameters.size and size > LARGEST_TERMS:
            return blame_all(outcome, Cause.ROUNDED, self.parameters)
        if outcome.cause is Cause.REGULAR or size == 1:
            return super().judge(outcome)
        # The number of rows does not move the maximum, but it multiplies the rounding that misleads a diagnosis.
        again = search.maximise(Objective(self._pool(self.summary, 1), self.parameters), self.start())
        if again is None or again.cause is not Cause.REGULAR:
            return super().judge(outcome)
        return replace(again, value=nobs * again.value, root=again.root / nobs**0.5)

    def check(self, covariance: Covariance) -> None:
        if not isinstance(covariance, Declared):
            super().check(covariance)

    def variance(self, natural: Array, basis: Array, covariance: Covariance) -> Variance:
        if isinstance(covariance, Sandwich) and self.data.is_streamed and self.pooling and self.summary.squared:
            scores = RowVectors(self.pooling.stand_in(self.summary.squared), kernels.scores, (natural, basis))
            return Variance(basis, covariance.meat(scores))
        return super().variance(natural, basis, covariance)

    def expected_information(self, natural: Array, basis: Array, covariance: Expected) -> Array:
        if not isinstance(covariance, Declared):
            return super().expected_information(natural, basis, covariance)
        unflatten = self.parameters.layout.unflatten
        if self.pooling is not None:
            average = self._pool(self.pooling.expected(unflatten(natural)), self.data.nobs)
            return -average.along(natural, basis).hessian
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

    @property
    def criterion(self) -> Criterion:
        return self.walled or super().criterion

    def model(self) -> RowFunction | None:
        log_density = self.own.of_row(self.own.form.log_density)
        return self.function.alongside(trace(log_density, self.parameters.layout, self.data, "logpdf"))

    def caution(self, estimate: Array) -> str | None:
        return self.family.moments.caution(self.parameters.layout.unflatten(estimate))
