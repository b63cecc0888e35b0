"""What an estimator gives the solver, and the same seen in free coordinates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mlestat.inputs.parameters import Parameters
from mlestat.numerics.arrays import Array, namespace
from mlestat.solver.newton import Evaluation

Evaluator = Callable[[Array], Evaluation]


class Criterion(ABC):
    """A function to maximise, of the flat vector of natural parameters, scaled like a log-likelihood."""

    name = "log-likelihood"
    rows: Array = 1
    has_flat_cost = True  # whether a pass costs about the same with any derivatives
    has_dear_hessian = False  # whether one costs many gradients, and enough time to be worth avoiding
    unit: float | None = None  # a change that matters, where that is known and need not be judged from the values

    @abstractmethod
    def evaluate(self, natural: Array) -> Evaluation: ...

    @abstractmethod
    def along(self, natural: Array, directions: Array) -> Evaluation:
        """The same, with the Hessian taken accurately in the basis of the columns of `directions`."""

    def evaluate_each(self, points: Sequence[Array], most: int) -> list[Evaluation]:
        """`evaluate` at several points. No call in a series has more than `most`."""
        return [self.evaluate(point) for point in points]

    def value(self, natural: Array) -> Array:
        return self.evaluate(natural).value

    def gradient(self, natural: Array) -> Array:
        return self.evaluate(natural).gradient

    def expect_gradients(self, natural: Array) -> None:
        """A hint that `gradient` will follow some calls of `evaluate`."""
        return None

    def subsample(self) -> "Criterion | None":
        """The criterion of a part of the rows, if there are so many that it is worth starting there."""
        return None

    def with_barrier(self, weight: float) -> "Criterion | None":
        """The criterion plus `weight` times the logs of the rows' distances from the edge of their support."""
        return None


@dataclass(frozen=True)
class Objective:
    criterion: Criterion
    parameters: Parameters

    def unit(self, evaluation: Evaluation) -> float:
        """A change of the criterion that matters."""
        stated = self.criterion.unit
        return unit_of(evaluation, self.criterion.rows) if stated is None else stated

    def value(self, point: Array) -> float:
        """Minus infinity wherever the criterion is not finite."""
        value = float(self.criterion.value(self.parameters.natural(point)))
        return value if np.isfinite(value) else -np.inf

    def gradient(self, point: Array) -> Array:
        gradient = self.criterion.gradient(self.parameters.natural(point))
        return namespace(gradient).where(self.parameters.held, 0.0, gradient) @ self.parameters.jacobian(point)

    def evaluate(self, point: Array) -> Evaluation:
        value, gradient, hessian, magnitude = self.criterion.evaluate(self.parameters.natural(point))
        return Evaluation(value, *self.parameters.pull_back(point, gradient, hessian), magnitude)

    def along(self, point: Array, basis: Array) -> Evaluation:
        """The derivatives along the columns of `basis`, accurate even where `evaluate` is near singular."""
        natural, count = self.parameters.natural(point), basis.shape[1]
        directions = self.parameters.push(point, basis)
        square = np.zeros((natural.size, natural.size))  # one shape, so one compilation
        square[:, :count] = directions
        value, gradient, hessian, magnitude = self.criterion.along(natural, square)
        gradient = np.where(self.parameters.held, 0.0, gradient)
        bending = basis.T @ self.parameters.derivatives(point, gradient)[1] @ basis
        hessian = hessian[:count, :count]
        return Evaluation(value, gradient @ directions, (hessian + hessian.T) / 2 + bending, magnitude)

    def over(self, origin: Array, moving: np.ndarray) -> Evaluator:
        """The objective as a function of the coordinates marked in `moving`."""

        def evaluate(part: Array) -> Evaluation:
            point = origin.copy()
            point[moving] = part
            return restrict(self.evaluate(point), moving)

        return self.evaluate if moving.all() else evaluate


def unit_of(evaluation: Evaluation, rows: int) -> float:
    """One, for a true log-likelihood. A criterion in tiny units, such as a bare sum of squares, gets a tiny one."""
    mean = evaluation.magnitude / rows
    return namespace(mean).where((mean > 0) & (mean < 1e-3), mean * 1e3, 1.0)[()]


def restrict(evaluation: Evaluation, moving: np.ndarray) -> Evaluation:
    return evaluation._replace(gradient=evaluation.gradient[moving], hessian=evaluation.hessian[moving][:, moving])
