"""A criterion with a spring that pulls some functions of the parameters towards given values."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from mlestat.engine.sums import VectorSum
from mlestat.errors import EstimationError
from mlestat.fitting.problem import Solution
from mlestat.inputs.layout import listing
from mlestat.inputs.transforms import Interval
from mlestat.solver import newton, search
from mlestat.solver.ascent import climb
from mlestat.solver.newton import Evaluation, Strategy
from mlestat.solver.objective import Criterion, Objective
from mlestat.solver.outcome import Cause


class Quantities(Protocol):
    """A vector function of the natural parameters."""

    def first(self, natural: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...

    def second(self, natural: np.ndarray, multipliers: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Element:
    """One element, on the scale on which its range is the whole line."""

    position: int
    scale: Interval

    def first(self, natural: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, jacobian = natural[self.position, None], np.eye(1, natural.size, self.position)
        if not self.scale.logarithmic[0]:
            return value, jacobian
        free = self.scale.unconstrain(value)
        jacobian[:, self.position] = 1 / self.scale.expand(free)[1]
        return free, jacobian

    def second(self, natural: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
        hessian = np.zeros((natural.size, natural.size))
        if self.scale.logarithmic[0]:
            _, slope, bend = self.scale.expand(self.scale.unconstrain(natural[self.position, None]))
            hessian[self.position, self.position] = -multipliers @ (bend / slope / slope**2)
        return hessian


@dataclass(frozen=True)
class Combinations:
    """`matrix @ sum`."""

    total: VectorSum
    matrix: np.ndarray

    def first(self, natural: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        used = self.matrix.any(axis=0)
        values, jacobian = self.total.first(natural)
        return self.matrix[:, used] @ values[used], self.matrix[:, used] @ jacobian[used]

    def second(self, natural: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
        return self.total.second(natural, multipliers @ self.matrix)


@dataclass
class Restrained(Criterion):
    """Wherever this has its maximum, the criterion is highest among points with the same quantities."""

    free: Criterion
    quantities: Quantities
    anchor: np.ndarray
    stiffness: float

    def __post_init__(self) -> None:
        self.rows, self.unit = self.free.rows, self.free.unit

    def energy(self, values: np.ndarray) -> float:
        return self.stiffness * np.sum((values - self.anchor) ** 2) / 2

    def value(self, natural: np.ndarray) -> float:
        return self.free.value(natural) - self.energy(self.quantities.first(natural)[0])

    def evaluate(self, natural: np.ndarray) -> Evaluation:
        return self._pull(self.free.evaluate(natural), natural, np.eye(natural.size))

    def along(self, natural: np.ndarray, directions: np.ndarray) -> Evaluation:
        return self._pull(self.free.along(natural, directions), natural, directions)

    def with_barrier(self, weight: float) -> "Restrained | None":
        walled = self.free.with_barrier(weight)
        return None if walled is None else replace(self, free=walled)

    def _pull(self, free: Evaluation, natural: np.ndarray, directions: np.ndarray) -> Evaluation:
        values, jacobian = self.quantities.first(natural)
        force, slopes, energy = self.stiffness * (values - self.anchor), jacobian @ directions, self.energy(values)
        bending = directions.T @ self.quantities.second(natural, force) @ directions
        hessian = free.hessian - self.stiffness * slopes.T @ slopes - bending
        return Evaluation(free.value - energy, free.gradient - force @ jacobian, hessian, free.magnitude + energy)


class Refit(NamedTuple):
    """The best point among those with the same quantities."""

    point: np.ndarray
    quantities: np.ndarray
    drop: float  # of the criterion, from the estimate
    force: np.ndarray  # the gradient of the drop, by the quantities
    is_regular: bool


def refit(solution: Solution, criterion: Restrained, start: np.ndarray, thorough: bool = False) -> Refit | None:
    """Where a plain climb gets no certificate, a thorough refit takes any maximum that the diagnosis can name."""
    objective = Objective(criterion, solution.problem.parameters)
    ascent = climb(objective.evaluate, start, Strategy(patience=60), 1.0)
    if ascent is not None and (ascent.is_regular if thorough else ascent.state.certified):
        point, value = newton.finish(ascent.state), ascent.state.evaluation.value + ascent.state.decrement / 2
    elif thorough and (outcome := search.maximise(objective, start)) and outcome.cause is not Cause.UNKNOWN:
        point, value = outcome.point, outcome.value
    else:
        return None
    natural = objective.parameters.natural(point)
    quantities = criterion.quantities.first(natural)[0]
    drop = drop_from(solution, value + criterion.energy(quantities), natural)
    force = criterion.stiffness * (criterion.anchor - quantities)
    return Refit(point, quantities, max(drop, 0.0), force, ascent is not None and ascent.is_regular)


def drop_from(solution: Solution, found: float, natural: np.ndarray) -> float:
    """How far a value is below the maximum. Likelihood ratios mean nothing if that was only a local one."""
    best, names = solution.outcome.value, solution.problem.parameters.layout.names
    if found > best + 1e-4 + 1e-10 * abs(best):
        values = listing([f"{name} = {value:.6g}" for name, value in zip(names, natural)], 20)
        raise EstimationError(
            f"A better maximum was found on the way: the criterion is {found:.6g}, against {best:.6g} at the "
            f"estimate, near {values}. Fit again from there, or with starts=."
        )
    return float(best - found)
