"""GMM criteria: minus half the squared length of the weighted sum of the moment conditions."""

import re
from dataclasses import dataclass, replace

import numpy as np

from mlestat.covariance.kinds import Robust
from mlestat.engine import kernels
from mlestat.engine.rows import RowFunction
from mlestat.engine.sums import VectorSum
from mlestat.engine.vectors import RowVectors
from mlestat.inputs.layout import listing
from mlestat.numerics.arrays import EPSILON, Array, is_traced, namespace
from mlestat.numerics.matrices import inverse_root
from mlestat.solver.newton import Evaluation
from mlestat.solver.objective import Criterion

SOLVED = 2e-6  # a squared distance at which the equations hold, and their second derivatives no longer count
_UNSEEN = 1e-8  # a rounding error in standard errors, well below the move at which iterating stops


class Conditions:
    """The sum of `conditions(params, row) - offset`. The last pass is kept, since the next stage starts there."""

    def __init__(self, function: RowFunction, offset: Array, centred: bool) -> None:
        self.function, self.offset, self.centred = function, offset, centred
        self.total = VectorSum(function.compact)
        self._last: tuple[Array, Array, Array] | None = None

    @property
    def nobs(self) -> Array:
        """Asked for only after the first pass, in which a stream is counted."""
        return self.total.function.data.nobs

    def on(self, function: RowFunction) -> "Conditions":
        return Conditions(function, self.offset, self.centred)

    def named(self, marked: np.ndarray) -> str:
        names = self.total.layout.named(marked)
        return listing([re.sub(r"^value\b", "moment", name) for name in names])

    def at(self, natural: Array, weight: Array | None = None) -> tuple[Array, Array]:
        """The sum and its Jacobian. Affine conditions need no new pass, unless rounding would show in `weight`."""
        if self._last is not None:
            anchor, total, jacobian = self._last
            step = natural - anchor
            if not step.any():
                return total, jacobian
            if self.total.is_affine and weight is not None:
                error = EPSILON * (np.abs(jacobian) @ np.abs(step)) @ np.abs(weight)
                if error.max() < _UNSEEN:
                    return total + jacobian @ step, jacobian
        total, jacobian = self.total.first(natural)
        total = total - self.nobs * self.offset
        if not self.function.data.is_traced:
            self._last = natural, total, jacobian
        return total, jacobian

    def vectors(self, natural: Array, basis: Array, centred: bool = False) -> RowVectors:
        centre = self.offset + np.zeros(len(basis))
        if centred or self.centred:
            centre = centre + self.at(natural, basis)[0] / self.nobs
        return RowVectors(self.function, kernels.projected, (natural, basis), centre @ basis)


@dataclass
class Distance(Criterion):
    """With the weight matrix `weight @ weight.T`. If not `exact`, the Hessian is that of Gauss and Newton."""

    conditions: Conditions
    weight: Array
    exact: bool = True

    name = "GMM criterion"
    unit = 1.0

    def evaluate(self, natural: Array) -> Evaluation:
        return self.along(natural, np.eye(natural.size))

    def along(self, natural: Array, directions: Array) -> Evaluation:
        total, jacobian = self.conditions.at(natural, self.weight)
        residual, multipliers = total @ self.weight, self.weight @ (total @ self.weight)
        slopes = self.weight.T @ (jacobian @ directions)
        hessian = -slopes.T @ slopes
        if self.exact and (is_traced(residual) or SOLVED < residual @ residual < np.inf):
            hessian -= directions.T @ self.conditions.total.second(natural, multipliers) @ directions
        value = -residual @ residual / 2
        rounding = abs(residual) @ (abs(jacobian) @ abs(natural) @ abs(self.weight))
        return Evaluation(value, -residual @ (self.weight.T @ jacobian), hessian, rounding - value)

    def value(self, natural: Array) -> Array:
        return replace(self, exact=False).evaluate(natural).value

    def gradient(self, natural: Array) -> Array:
        return replace(self, exact=False).evaluate(natural).gradient


@dataclass
class UpdatedDistance(Criterion):
    """With the inverse of the moments' covariance at the same point as the weight: the continuously updated one."""

    conditions: Conditions
    covariance: Robust
    guess: Array  # whitens the moments roughly

    name = "GMM criterion"
    unit = 1.0

    def value(self, natural: Array) -> Array:
        return self._frozen(natural).value(natural)

    def evaluate(self, natural: Array) -> Evaluation:
        return self.along(natural, np.eye(natural.size))

    def along(self, natural: Array, directions: Array) -> Evaluation:
        """With u the rows' moments times the multipliers, the weight's movement enters through covariances with u."""
        conditions, frozen = self.conditions, self._frozen(natural)
        weight, data = frozen.weight, conditions.function.data
        total, jacobian = conditions.at(natural, weight)
        xp, multipliers, count = namespace(total, weight), weight @ (total @ weight), len(weight)
        combined = conditions.vectors(natural, weight).collect() @ (total @ weight)
        factors = self.covariance.smooth(combined, data)
        if conditions.centred:
            factors = factors - data.factors * factors.sum() / conditions.nobs
        smoothed = VectorSum(conditions.function).times(factors)

        basis = xp.block(
            [[weight, xp.zeros((count, directions.shape[1]))], [xp.zeros((natural.size, count)), directions]]
        )
        centre = (
            xp.concatenate([total / conditions.nobs, multipliers @ jacobian / conditions.nobs]) * conditions.centred
        )
        centre = centre + xp.concatenate([conditions.offset + xp.zeros(count), xp.zeros(natural.size)])
        stacked = RowVectors(
            conditions.function, kernels.values_and_combined_scores, (natural, multipliers, basis), centre @ basis
        )
        joint, moved = self.covariance.meat(stacked).matrix, jacobian - smoothed.first(natural)[1]
        slopes = weight.T @ moved @ directions - joint[:count, count:]
        bending = smoothed.second(natural, multipliers) - conditions.total.second(natural, multipliers)
        hessian = directions.T @ bending @ directions + joint[count:, count:] - slopes.T @ slopes
        plain = replace(frozen, exact=False).evaluate(natural)
        return plain._replace(gradient=-multipliers @ moved, hessian=hessian)

    def _frozen(self, natural: Array) -> Distance:
        matrix = self.covariance.meat(self.conditions.vectors(natural, self.guess)).matrix
        return Distance(self.conditions, self.guess @ inverse_root(matrix))
