"""A likelihood with too many parameters for a dense Hessian, maximised through Hessian-vector products."""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from mlestat.covariance.kinds import Covariance, Observed, Variance
from mlestat.engine.kernels import hessian_times
from mlestat.engine.rows import RowFunction
from mlestat.engine.vectors import RowVectors
from mlestat.engine.wide import in_long_tiles, slopes
from mlestat.errors import EstimationError, InputError
from mlestat.estimators.likelihood import Likelihood
from mlestat.estimators.penalties import OfParameters
from mlestat.fitting.large import LargeSolution
from mlestat.inputs.parameters import Parameters
from mlestat.numerics.arrays import Array
from mlestat.solver import truncated
from mlestat.solver.first_stage import first_stage
from mlestat.solver.jumps import jumps_near
from mlestat.solver.newton import Evaluation
from mlestat.solver.objective import unit_of
from mlestat.solver.outcome import Cause, Outcome
from mlestat.solver.truncated import PROBES, Place


@dataclass
class _Objective:
    terms: list[RowFunction]  # the log-likelihood, and minus any penalty
    parameters: Parameters

    def __post_init__(self) -> None:
        self._point: np.ndarray | None = None

    def times(self, point: np.ndarray, directions: np.ndarray) -> Evaluation:
        if point is not self._point:  # conjugate gradients stay at one point
            self._point, self._natural, self._pulled = point, self.parameters.natural(point), None
            self._jacobian = self.parameters.sparse_derivatives(point, np.zeros(self._natural.size))[0]
        moves = np.ascontiguousarray((self._jacobian @ directions.T).T)
        parts = [term.derivatives(hessian_times, self._natural, moves) for term in self.terms]
        (value, magnitude), gradient, products = (reduce(np.add, own) for own in zip(*parts))
        if self._pulled is None:
            self._pulled = self.parameters.sparse_derivatives(point, np.where(self.parameters.held, 0, gradient))[1]
        products = (self._jacobian.T @ products.T + self._pulled @ directions.T).T
        return Evaluation(value, self._jacobian.T @ gradient, products, magnitude)

    def evaluate(self, point: np.ndarray) -> Evaluation:
        return self.times(point, np.zeros((1, point.size)))

    def value(self, point: np.ndarray) -> float:
        return np.nan_to_num(self.evaluate(point).value, nan=-np.inf, posinf=-np.inf, neginf=-np.inf)

    def gradient(self, point: np.ndarray) -> np.ndarray:
        return self.evaluate(point).gradient


@dataclass(frozen=True, eq=False, kw_only=True)
class ProductSolution(LargeSolution):
    problem: Likelihood
    objective: _Objective
    place: Place

    def loglik(self) -> Array:
        total = self.objective.terms[0].sum(hessian_times, self.natural, np.zeros((1, self.natural.size)))[0][0]
        return total * self.problem.data.weight_scale

    def reported_variance(self) -> Variance:
        """It only names the covariance."""
        basis, meat = self._variance(np.zeros((self.natural.size, 1)))
        return Variance(basis + np.nan, meat)

    def effects(self) -> None:
        return None

    def along(self, jacobian: np.ndarray) -> Variance:
        outcome, place, parameters = self.outcome, self.place, self.problem.parameters
        if not outcome.cause.status.ok:
            raise InputError(f"A standard error needs an estimate, and the status is {outcome.cause.status}.")
        to_natural = parameters.sparse_derivatives(outcome.point, np.zeros(self.natural.size))[0]
        wanted = np.nan_to_num(jacobian @ to_natural / place.scale, posinf=0.0, neginf=0.0)
        lengths = np.linalg.norm(wanted, axis=1, keepdims=True)
        _, sizes, frame = np.linalg.svd(wanted / np.where(lengths > 0, lengths, 1), full_matrices=False)
        frame = frame[: max(np.count_nonzero(sizes > 1e-13), 1)] * (place.scale < np.inf) * sizes.any()
        solved = np.vstack([self._solve(frame[i : i + PROBES]) for i in range(0, len(frame), PROBES)])
        eigenvalues, vectors = np.linalg.eigh(solved @ frame.T)
        whitened = (solved / place.scale).T @ (vectors / np.sqrt(np.where(eigenvalues > 0, eigenvalues, 1)))
        basis, meat = self._variance(to_natural @ whitened)
        self.objective.terms[0].release()
        return Variance(np.where(outcome.culprits[:, None], np.nan, basis), meat)

    def _solve(self, right: np.ndarray) -> np.ndarray:
        """In one of two shapes, so that a new request compiles nothing."""
        found = self.place.solve(np.pad(right, [(0, (PROBES - len(right)) * (len(right) > 1)), (0, 0)]), 1e-10)
        if not found.converged:
            raise EstimationError("The Hessian is too near singular for these errors. Look for collinear columns.")
        return found.solution[: len(right)]

    def _variance(self, basis: np.ndarray) -> Variance:
        if isinstance(self.covariance, Observed):
            return self.problem.variance(self.natural, basis, self.covariance)
        vectors = RowVectors(self.objective.terms[0], slopes, (self.natural, basis))
        vectors = vectors.centred() if self.problem.is_penalised else vectors
        return Variance(basis, self.counted_covariance.meat(vectors))  # type: ignore[attr-defined]

    def _log_densities(self) -> tuple[RowFunction, Array]:
        return self.objective.terms[0], self.natural


def solve(problem: Likelihood, covariance: Covariance, solver: Any) -> ProductSolution:
    parameters, function, rows = problem.parameters, in_long_tiles(problem.function), problem.data.nobs
    penalty = [in_long_tiles(problem.penalty.negated)] if isinstance(problem.penalty, OfParameters) else []
    objective, start = _Objective([function, *penalty], parameters), problem.start()
    first = objective.evaluate(start)
    if not first.is_finite:
        explain = partial(function.explain_not_finite, parameters.natural(start))
        raise InputError(
            explain("The log-likelihood", parameters.layout)
            or "The penalty, or a derivative of the log-likelihood, is not finite at the start."
        )
    point, iterations = (start, 0) if solver is None else first_stage(solver, objective, rows, start)
    place, edges = Place(objective, point, np.ones(point.size)), np.zeros(point.size)
    while True:  # a coordinate that runs to the edge of its constraint is held there
        cause, place, value, marks, steps = truncated.maximise(place, unit_of(first, rows))
        iterations, running = iterations + steps, marks * (cause is Cause.RUNAWAY) + edges
        heading = parameters.natural(np.where(running != 0, running * np.inf, place.point))
        if cause is not Cause.RUNAWAY or not np.isfinite(heading).all():
            break
        place, edges = place._replace(scale=np.where(running != 0, np.inf, place.scale)), running
    estimate = parameters.natural(place.point)
    depends = abs(parameters.sparse_derivatives(np.full(point.size, 0.1), np.zeros(estimate.size))[0])
    culprits = depends @ np.abs(marks) > 0
    if cause is Cause.REGULAR and edges.any():
        cause, estimate, culprits = Cause.CONSTRAINT, heading, parameters.on_edge(heading)
    measure = lambda at: objective.evaluate(at)[:2]
    if cause.status.ok and problem.can_jump and jumps_near(measure, place.point, 1 / place.scale):
        cause, culprits = Cause.JUMP, ~parameters.held
    heading = np.where(heading == estimate, np.nan, heading)
    outcome = Outcome(cause, place.point, value, np.zeros((point.size, 0)), estimate, culprits, heading, iterations)
    return ProductSolution(problem=problem, outcome=outcome, covariance=covariance, objective=objective, place=place)
