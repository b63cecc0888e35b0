"""The result of an estimator."""

from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

import jax
import numpy as np

from mlestat.errors import InputError
from mlestat.inference.covariances import Covariance, as_covariance
from mlestat.inference.problem import Problem, Variance
from mlestat.numerics.arrays import Array, namespace
from mlestat.results.estimate import Description, Estimate
from mlestat.solver.outcome import Cause, Outcome, Status


@dataclass(frozen=True, eq=False)
class Source:
    """How a fit came about: all that later inference needs."""

    problem: Problem
    outcome: Outcome
    covariance: Covariance
    variance: Variance
    others: tuple[Outcome, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Estimate):
    """An immutable result, and a JAX pytree. Print it for the coefficient table."""

    _loglik: Array | None
    _source: Source

    @classmethod
    def assemble(
        cls, problem: Problem, outcome: Outcome, covariance: Covariance, others: tuple[Outcome, ...] = ()
    ) -> "Fit":
        parameters, variance = problem.parameters, problem.variance(outcome, covariance)
        unknown = outcome.culprits | (not outcome.root.size and outcome.cause is not Cause.REGULAR)
        unknown = unknown & ~parameters.held & (outcome.cause is not Cause.KINK)
        with np.errstate(all="ignore"):
            cov = np.where(unknown | unknown[:, None], np.nan, variance.matrix)
        cov = np.where(parameters.held | parameters.held[:, None], 0.0, cov)
        description = Description(
            parameters.layout,
            parameters.lower,
            parameters.upper,
            parameters.held,
            variance.meat.label,
            variance.meat.df,
        )
        source = Source(problem, outcome, covariance, variance, others)
        return cls(np.array(outcome.estimate), cov, description, problem.loglik(outcome), source)

    @property
    def status(self) -> Status:
        return self._source.outcome.cause.status

    @property
    def ok(self) -> bool:
        return self.status.ok

    @property
    def message(self) -> str:
        """What the status means for this fit, and what to do next."""
        return self._source.outcome.explain(self.names, self._source.problem.criterion.name)

    @property
    def culprits(self) -> tuple[str, ...]:
        """The elements that the status is about."""
        return self._description.layout.named(self._source.outcome.culprits)

    @property
    def iterations(self) -> int:
        return self._source.outcome.iterations

    @property
    def nobs(self) -> int:
        return self._source.problem.data.nobs

    @property
    def loglik(self) -> Array:
        if self._loglik is None:
            raise InputError(f"A fit by {self._source.problem.title.lower()} has no log-likelihood.")
        return self._loglik

    @property
    def aic(self) -> Array:
        return self._penalised(2.0)

    @property
    def bic(self) -> Array:
        return self._penalised(namespace(self.nobs).log(self.nobs))

    @property
    def other_maxima(self) -> tuple["Fit", ...]:
        """The other distinct maxima that `starts=` found, highest first."""
        source = self._source
        with source.problem.revisited() as problem:
            return tuple(Fit.assemble(problem, other, source.covariance) for other in source.others)

    def with_cov(self, cov: Any) -> "Fit":
        """The same estimate under another covariance, which intervals and tests then follow."""
        source = self._source
        with source.problem.revisited() as problem:
            return Fit.assemble(problem, source.outcome, as_covariance(cov).bind(problem.data), source.others)

    def scores(self) -> np.ndarray:
        """Each row's gradient at the estimate, without weights: one column for each of `names`."""
        with self._source.problem.revisited() as problem:
            return problem.scores(self._source.outcome)

    def _penalised(self, price: Array) -> Array:
        problem = self._source.problem
        problem.require_information_criteria()
        return price * problem.parameters.size - 2 * self.loglik

    def _title(self) -> str:
        return self._source.problem.title

    def _facts(self) -> dict[str, str]:
        problem = self._source.problem
        facts = {
            "Status": f"{self.status} after {self.iterations:,} iterations",
            "Observations": problem.data.describe(),
        }
        if self._loglik is not None:
            facts["Log-likelihood"] = f"{self.loglik:.3f}"
            with suppress(InputError):
                facts["Log-likelihood"] += f" (AIC {self.aic:.2f}, BIC {self.bic:.2f})"
        return facts | problem.facts(self._source.outcome) | super()._facts()

    def _notes(self) -> list[str]:
        notes = [] if self.status == Status.CONVERGED else [self.message]
        if others := self._source.others:
            values = ", ".join(f"{other.value:.3f}" for other in others)
            notes.append(f"Other starts found other maxima, at which the criterion is {values}. See other_maxima.")
        return notes


def _register(result: type, *numbers: str) -> None:
    others = [field.name for field in fields(result) if field.name not in numbers]
    jax.tree_util.register_dataclass(result, data_fields=numbers, meta_fields=others)


_register(Estimate, "_vector", "cov")
_register(Fit, "_vector", "cov", "_loglik")
