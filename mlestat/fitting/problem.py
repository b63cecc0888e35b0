"""What an estimator gives to the solver and to inference."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from mlestat.covariance.cluster import Cluster
from mlestat.covariance.kinds import Covariance, Meat, OuterProduct, Robust, Sandwich, Variance
from mlestat.engine import kernels
from mlestat.engine.rows import RowFunction
from mlestat.engine.vectors import RowVectors
from mlestat.errors import InputError
from mlestat.inputs.data import Data
from mlestat.inputs.parameters import Parameters
from mlestat.numerics.arrays import Array, namespace, without_derivatives
from mlestat.solver.newton import Strategy, decompose
from mlestat.solver.objective import Criterion, Objective
from mlestat.solver.outcome import Cause, Outcome


@dataclass(frozen=True, eq=False)
class Problem(ABC):
    """Every method runs in NumPy on the host, and in JAX where the data are traced.

    A `basis` has a row for each element and whitens the curvature: `basis @ basis.T` is its inverse.
    """

    function: RowFunction
    parameters: Parameters

    title: ClassVar[str]
    has_likelihood: ClassVar[bool] = True
    criterion_name: ClassVar[str] = "log-likelihood"
    ratio_name: ClassVar[str] = "Likelihood-ratio"

    @property
    @abstractmethod
    def criterion(self) -> Criterion: ...

    @property
    def data(self) -> Data:
        return self.function.data

    @property
    def objective(self) -> Objective:
        return Objective(self.criterion, self.parameters)

    @property
    def key(self) -> Hashable:
        """Equal for two problems only if they give the same estimates from the same rows and start."""
        return type(self), self.function.key, self.parameters.key

    @property
    def is_penalised(self) -> bool:
        return False

    @property
    def dependence(self) -> Covariance:
        """The covariance on which the estimate itself depends, if there is one."""
        return Sandwich()

    def on(self, data: Data, covariance: Covariance) -> Self:
        """The same estimator for other rows, whose dependence the covariance describes."""
        return replace(self, function=self.function.on(data))

    def start(self) -> Array:
        return self.parameters.start

    def prepare(self, start: Array, strategy: Strategy | None) -> tuple[Any, Array] | None:
        """The arrays that `settled` needs to fix the criterion, and where to start on it. None if the start fails."""
        return (), start

    def settled(self, prepared: Any) -> Self:
        return self

    def following(self, point: Array) -> Self:
        """The settled problem, with all that `prepare` found made a differentiable function of point and data."""
        return self

    def accepts(self, value: Array) -> Array:
        """Whether a certified maximum with this value is an estimate."""
        return True

    @property
    def can_jump(self) -> bool:
        return self.function.program.has_switches

    def is_smooth(self, point: Array, root: Array) -> Array:
        """Whether the function is free of jumps within the errors of a traced maximum."""
        return not self.can_jump or ~without_derivatives(lambda: self.jumps(point, root).any())

    @abstractmethod
    def jumps(self, point: Array, root: Array) -> Array:
        """Which values of the function jump within the errors of this maximum."""

    def judge(self, outcome: Outcome) -> Outcome:
        """The outcome for the estimator, given that for its criterion."""
        return outcome

    def recentred(self, natural: Array) -> Self:
        """The problem that holds exactly at this estimate, for resampling."""
        return self

    def information(self, natural: Array, directions: Array) -> Array:
        """The curvature along the columns of `directions`. The slower way is needed only if it is near singular."""
        held, free = self.parameters.held, self.parameters.free_directions()
        hessian = np.where(held | held[:, None], 0, self.criterion.evaluate(natural).hessian)
        if np.isfinite(hessian).all() and decompose(free.T @ hessian @ free).eigenvalues[0] > 1e-6:
            return -directions.T @ hessian @ directions
        return -self.criterion.along(natural, directions).hessian

    def updated_criterion(self, covariance: Covariance) -> tuple[Criterion, int]:
        """The continuously updated criterion, with the number of moments."""
        raise InputError("The S test and its confidence set are for moment conditions. Use a profile instead.")

    def j_test(self, value: Array, covariance: Covariance) -> Any:
        raise InputError("A likelihood has no over-identifying restrictions. See information_matrix_test.")

    @abstractmethod
    def check(self, covariance: Covariance) -> None:
        """Refuse a covariance that does not apply."""

    @abstractmethod
    def linearise(self, natural: Array, basis: Array) -> tuple[Array, RowVectors]:
        """A matrix and row vectors, whose product is each row's influence on the estimate."""

    @abstractmethod
    def variance(self, natural: Array, basis: Array, covariance: Covariance) -> Variance: ...

    def spread_factor(self, covariance: Covariance) -> Array:
        """One; or NaN for a robust covariance of a single observation, whose score is zero whatever the errors."""
        is_blind = isinstance(covariance, Robust) & (self.data.nobs < 2)
        return namespace(is_blind).where(is_blind, np.nan, 1.0)

    @abstractmethod
    def scores(self, natural: Array) -> Array:
        """One row per observation and one column per element."""

    @abstractmethod
    def explain_invalid_start(self, natural: np.ndarray) -> str: ...

    @abstractmethod
    def refuse_ratio(self, covariance: Covariance) -> str | None:
        """Why twice a drop of the criterion is not chi-square, if it is not."""

    def loglik(self, natural: Array, value: Array) -> Array | None:
        return None

    def refuse_criteria(self) -> str | None:
        """Why there is no AIC or BIC, if there is none."""
        return f"A fit by {self.title.lower()} has no likelihood, and so no AIC or BIC."

    def facts(self, value: float, covariance: Covariance) -> dict[str, str]:
        """What else the table should say about the fit."""
        return {}

    def caution(self, estimate: Array) -> str | None:
        """Why the errors do not hold at this estimate, if the model knows a reason."""
        return None

    def model(self) -> RowFunction | None:
        """The log-density of a row, if there is one."""
        return None

    def log_densities(self, natural: Array) -> tuple[RowFunction, Array] | None:
        """A function and a point that give each row's term of the log-likelihood, if there is one."""
        return None

    def release(self) -> None:
        self.function.release()

    @contextmanager
    def revisited(self) -> Iterator[Self]:
        """Surrounds later passes over the data."""
        self.data.require_unchanged()
        try:
            with np.errstate(all="ignore"):
                yield self
        finally:
            self.release()


@dataclass(frozen=True, eq=False)
class Solution:
    """All that later inference needs. Under a transformation the outcome holds traced arrays."""

    problem: Problem
    outcome: Outcome
    covariance: Covariance
    others: tuple[Outcome, ...] = ()

    @property
    def natural(self) -> Array:
        """The estimate, or a point just inside any edge on which that lies."""
        return self.problem.parameters.natural(self.outcome.point)

    @property
    def basis(self) -> Array:
        return self.problem.parameters.push(self.outcome.point, self.outcome.root)

    def loglik(self) -> Array | None:
        return self.problem.loglik(self.natural, self.outcome.value)

    @cached_property
    def counted_covariance(self) -> Covariance:
        """At a limit or an edge, a cluster whose rows have all become certain no longer counts as one."""
        is_at_limit = self.outcome.cause in (Cause.RUNAWAY, Cause.CONSTRAINT)
        if not (is_at_limit and isinstance(self.covariance, Cluster)) or (found := self._log_densities()) is None:
            return self.covariance
        return self.covariance.counting(RowVectors(found[0], kernels.sizes, (found[1], np.eye(1))))

    def _log_densities(self) -> tuple[RowFunction, Array] | None:
        return self.problem.log_densities(self.natural)

    def reported_variance(self) -> Variance:
        """With NaN in the basis for each element that has no valid standard error."""
        outcome, held, basis = self.outcome, self.problem.parameters.held, self.basis
        if outcome.cause is Cause.KINK and not isinstance(self.covariance, OuterProduct):
            basis = basis[:, :0]
        if not basis.size:
            return Variance(np.where(held, 0, np.nan)[:, None], Meat(np.ones((1, 1)), "none"))
        try:
            with np.errstate(all="ignore"):
                basis, meat = self.problem.variance(self.natural, basis, self.counted_covariance)
        except InputError:
            if outcome.cause.status.ok:
                raise
            basis, meat = basis * np.nan, Meat(np.eye(basis.shape[1]), "none")
        basis = basis * self.problem.spread_factor(self.covariance)
        unknown = outcome.culprits & (outcome.cause is not Cause.KINK)
        return Variance(namespace(basis).where((unknown & ~held)[:, None], np.nan, basis), meat)
