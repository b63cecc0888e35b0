"""Profile-likelihood limits: where the best criterion with a quantity held has dropped by half a chi-square point."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from mlestat.engine.sums import VectorSum
from mlestat.errors import EstimationError, InputError
from mlestat.fitting.problem import Solution
from mlestat.inference.aiming import STRIDE, aim
from mlestat.inference.restraint import Combinations, Element, Quantities, Restrained, refit
from mlestat.inputs.transforms import Interval
from mlestat.solver.outcome import JUMPS, Cause

_SIDES = -1.0, 1.0
_STIFF = 1e4  # over the squared width of a step


class Station(NamedTuple):
    point: np.ndarray
    quantity: float
    depth: float  # the root of twice the drop
    slope: float  # of the drop, by the quantity
    is_regular: bool


@dataclass(frozen=True)
class Profile:
    """Of one quantity. `scale` maps it back from the line on which it is followed."""

    solution: Solution
    quantity: Quantities
    scale: Interval
    name: str
    open_side: float = 0.0  # where the estimate has already run to the end of its range

    def limits(self, critical: float, aimed: np.ndarray | None = None) -> np.ndarray:
        """`aimed` has the ends that `aim` found, if it has been asked."""
        aimed = _aimed([self], critical)[0] if aimed is None else aimed
        ends = np.array([self._walk(side, critical) if np.isnan(end) else end for side, end in zip(_SIDES, aimed)])
        return np.where(np.isinf(ends), [self.scale.lower[0], self.scale.upper[0]], self.scale.expand(ends)[0])

    def drops(self, values: Sequence[float]) -> np.ndarray:
        """How far the criterion falls with the quantity held at each value; NaN where that cannot be done."""
        anchors, origin = self.scale.unconstrain(np.asarray(values, float)), self._origin()
        drops, width = np.full(anchors.size, np.nan), np.ptp(anchors) / 100 or self._width()
        for side in (-1, 1):
            near = origin
            for i in sorted(np.flatnonzero(side * (anchors - origin.quantity) >= 0), key=lambda i: side * anchors[i]):
                if (station := self._station(anchors[i], width, near)) is not None:
                    near, drops[i] = station, station.depth**2 / 2 + station.slope * (anchors[i] - station.quantity)
        return drops

    @property
    def _is_regular(self) -> bool:
        return self.solution.outcome.cause is Cause.REGULAR

    def _walk(self, side: float, critical: float) -> float:
        """Step outwards until the limit is passed, or the profile has levelled off. Further out lies rounding."""
        if side == self.open_side:
            return side * np.inf
        near, step, level = self._origin(), self._width(), 0
        least, most = step * 1e-9, STRIDE if self.scale.logarithmic[0] else np.inf
        if self.open_side:
            parameters = self.solution.problem.parameters
            inland = self.quantity.first(parameters.natural(parameters.away_from_edges(near.point)))[0][0]
            step = max(step, side * (inland - near.quantity))
        for _ in range(100):
            far = self._station(near.quantity + side * step, min(step, most), near)
            if far is None:
                step /= 4
                if step < least:
                    break
            elif far.depth > critical:
                return self._close_in(near, far, critical)
            elif side * (far.quantity - near.quantity) < 1e-4 * step:
                return far.quantity
            else:
                slight = abs(far.slope) * step < 1e-3 * (critical**2 - far.depth**2)
                fading = abs(far.slope) <= abs(near.slope) * 0.7 or abs(far.depth - near.depth) < 1e-6
                has_left = far.depth > 0.01 or not (self.open_side or self._is_regular)
                level = (level + 1) * (slight and fading and has_left)
                if level == 2:
                    return side * np.inf
                near, step = far, min(2 * step, most)
        if step > 1e20 * least or (self.scale.logarithmic[0] and side * near.quantity > 30):
            return side * np.inf
        raise self._lost(near)

    def _close_in(self, near: Station, far: Station, critical: float) -> float:
        last, width = far, abs(far.quantity - near.quantity)
        for _ in range(100):
            goal = last.quantity + (critical - last.depth) * last.depth / (last.slope or np.nan)
            if abs(last.depth - critical) < 1e-5 and abs(goal - last.quantity) < 1e-3 * width:
                return goal
            if abs(far.quantity - near.quantity) < 1e-9 * width:
                return near.quantity
            if not 0 < (goal - near.quantity) / (far.quantity - near.quantity) < 1:
                goal = (near.quantity + far.quantity) / 2
            station = self._station(goal, max(abs(far.quantity - near.quantity), width / 1e3), near, last.slope)
            if station is None:
                break
            near, far = (near, station) if station.depth > critical else (station, far)
            last = station
        raise self._lost(near)

    def _station(self, goal: float, width: float, near: Station, slope: float = 0.0) -> Station | None:
        problem, stiffness = self.solution.problem, _STIFF / width**2
        anchor = np.array([goal + np.clip(slope / stiffness, -width / 1e3, width / 1e3)])
        start = near.point if near.is_regular else problem.parameters.away_from_edges(near.point)
        spring = Restrained(problem.criterion, self.quantity, anchor, stiffness)
        if (found := refit(self.solution, spring, start, thorough=True)) is None:
            return None
        return Station(found.point, found.quantities[0], np.sqrt(2 * found.drop), found.force[0], found.is_regular)

    def _origin(self) -> Station:
        point, logarithmic = self.solution.outcome.point, self.solution.problem.parameters.logarithmic
        value = self.quantity.first(self.solution.natural)[0][0]
        if not np.isfinite(value):  # so near an edge that rounding has reached it
            point = np.where(logarithmic, np.clip(point, -20, 20), point)
            value = self.quantity.first(self.solution.problem.parameters.natural(point))[0][0]
        return Station(point, float(value), 0.0, 0.0, self._is_regular)

    def _width(self) -> float:
        """About a standard error, where there is one."""
        value, (row,) = self.quantity.first(self.solution.natural)
        error = float(norm(row @ self.solution.basis))
        if self._is_regular:  # where the gradient is zero, the quantity still moves
            moved = self.quantity.first(_beside(self.solution, 1.0))[0]
            error = float(np.fmax(error, abs(moved - value)[0]))
        if 0 < error < np.inf and not self.open_side:
            return min(error, 3.0) if self.scale.logarithmic[0] else error
        return 1.0 if self.scale.logarithmic[0] else float(abs(value[0])) / 20 or 1e-3

    def _lost(self, near: Station) -> EstimationError:
        reached = self.scale.expand(np.array([near.quantity]))[0][0]
        return EstimationError(
            f"The profile of {self.name} could not be followed beyond {reached:.6g}, where the other parameters "
            "cannot be refitted. Constrain them to where the model is valid, or use a bootstrap."
        )


def all_limits(chosen: Sequence[Profile], critical: float) -> list[np.ndarray]:
    """Of profiles of one solution. That is quicker than asking each."""
    return [own.limits(critical, aimed) for own, aimed in zip(chosen, _aimed(chosen, critical))]


def _aimed(chosen: Sequence[Profile], critical: float) -> np.ndarray:
    if not (chosen and chosen[0]._is_regular):
        return np.full((len(chosen), 2), np.nan)
    quantities = [own.quantity for own in chosen for _ in _SIDES]
    return aim(chosen[0].solution, quantities, np.tile(_SIDES, len(chosen)), critical).reshape(-1, 2)


def _beside(solution: Solution, distance: float) -> np.ndarray:
    """The natural values so many standard errors away, in a direction that no symmetry singles out."""
    outcome = solution.outcome
    direction = np.random.default_rng(0).normal(size=outcome.root.shape[1])
    return solution.problem.parameters.natural(outcome.point + distance * outcome.root @ direction / norm(direction))


def require_no_jumps(solution: Solution, request: str) -> None:
    if solution.outcome.cause in JUMPS:
        raise InputError(f"{request} would be wrong here, because the function jumps as the parameters move.")


def require_ratio(solution: Solution, request: str) -> None:
    """Refuses a request that rests on the likelihood ratio being chi-square, where it is not."""
    if solution.problem.data.is_traced:
        raise InputError(f"{request} needs further fits, so it cannot run under jit, vmap or grad.")
    if (reason := solution.problem.refuse_ratio(solution.covariance)) is not None:
        raise InputError(
            f'{request} would be wrong here, because {reason}. Use method="wald", a test with method="score", '
            "or a bootstrap."
        )
    cause = solution.outcome.cause
    require_no_jumps(solution, request)
    if not (cause.status.ok or cause is Cause.RUNAWAY):
        raise InputError(f"{request} needs a maximum, and the status of this fit is {cause.status}.")


def profiles(solution: Solution, quantity: VectorSum | None) -> Iterator[Profile | None]:
    """One for each element of the parameters or of a quantity; None for one that cannot vary."""
    require_ratio(solution, "A profile")
    parameters, outcome = solution.problem.parameters, solution.outcome
    if quantity is None:
        ends = outcome.estimate if outcome.heading is None else outcome.heading
        sides = outcome.culprits * (1.0 * (ends == parameters.upper) - (ends == parameters.lower))
        for j, name in enumerate(parameters.layout.names):
            scale = Interval(parameters.lower[[j]], parameters.upper[[j]])
            yield None if parameters.held[j] else Profile(solution, Element(j, scale), scale, name, sides[j])
        return
    varies = (quantity.first(_beside(solution, 0.01))[1] @ parameters.free_directions()).any(axis=1)
    line = Interval(np.array([-np.inf]), np.array([np.inf]))
    for j, name in enumerate(quantity.layout.names):
        mean = Combinations(quantity, np.eye(1, quantity.size, j) / quantity.function.data.nobs)
        yield Profile(solution, mean, line, name) if varies[j] else None
