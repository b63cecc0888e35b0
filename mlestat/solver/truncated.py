"""Newton's method with conjugate gradients, for a Hessian that is known only through its products with vectors.

The certificate rests on one solve with a random right side. While all curvature met is positive, the residual
keeps its part along every direction of zero or negative curvature, so a solve that converges shows there is none.
"""

from typing import NamedTuple, Protocol

import numpy as np

from mlestat.solver.newton import STEADY, Evaluation
from mlestat.solver.outcome import Cause

PROBES = 8  # vectors in one pass
_FLAT = 1e-10  # a scaled curvature
_PATIENCE, _MOST_PRODUCTS = 300, 3000


class Products(Protocol):
    def times(self, point: np.ndarray, directions: np.ndarray) -> Evaluation:
        """With the Hessian times each row of `directions` in place of the Hessian."""


class Solved(NamedTuple):
    solution: np.ndarray
    converged: bool
    direction: np.ndarray | None = None  # one with no positive curvature, of scaled length one
    curvature: float = np.nan  # along it


class Place(NamedTuple):
    """`scale` brings the rows of the curvature to unit length. It is infinite for a coordinate that is held."""

    objective: Products
    point: np.ndarray
    scale: np.ndarray

    def curvature(self, scaled: np.ndarray) -> np.ndarray:
        return -self.objective.times(self.point, scaled / self.scale).hessian / self.scale

    def evaluate(self, move: np.ndarray | float = 0.0) -> Evaluation:
        return self.objective.times(self.point + move, np.zeros((1, self.point.size)))

    def balanced(self, random: np.random.Generator, rounds: int) -> "Place":
        """Ruiz's equilibration, with the rows' lengths estimated from random signs."""
        place = self
        for _ in range(rounds):
            signs = random.choice([-1.0, 1.0], (PROBES, self.point.size))
            lengths = np.sqrt(np.mean(place.curvature(signs) ** 2, axis=0))
            lengths = np.where(np.isfinite(lengths) & (lengths > 0), lengths, 1.0)
            place = place._replace(scale=np.maximum(place.scale * np.sqrt(lengths), 1e-150))
            if np.abs(np.log(lengths)).max() < 2:
                break
        return place

    def solve(self, right: np.ndarray, tolerance: float) -> Solved:
        """Conjugate gradients on each row of `right`, in scaled coordinates."""
        dot = lambda a, b: np.einsum("ij,ij->i", a, b)[:, None]
        solution, residual, direction = np.zeros_like(right), right, right
        size = dot(right, right)
        enough = tolerance**2 * size
        for _ in range(_MOST_PRODUCTS):
            if not (active := size > enough).any():
                return Solved(solution, True)
            product = self.curvature(direction)
            bend, length = dot(direction, product), dot(direction, direction)
            for i in np.flatnonzero(active & ~(bend > _FLAT * length))[:1]:
                return Solved(solution, False, direction[i] / np.sqrt(length[i]), (bend / length)[i, 0])
            step = np.where(active, size / bend, 0.0)
            solution, residual = solution + step * direction, residual - step * product
            size, before = dot(residual, residual), size
            direction = residual + np.where(active, size / before, 0.0) * direction
        return Solved(solution, False)


class Verdict(NamedTuple):
    cause: Cause
    place: Place
    value: float
    marks: np.ndarray  # not zero for the coordinates to blame; for a runaway, the sign in which each is going
    iterations: int


def maximise(place: Place, unit: float) -> Verdict:
    random, origin, at = np.random.default_rng(0), place.point, place.evaluate()
    before, last = np.inf, np.zeros(origin.size)
    for iteration in range(_PATIENCE):
        place = place.balanced(random, 12)
        step = _newton_step(place, at, min(0.1, (before / unit) ** 0.25) if before > 1e-8 * unit else 1e-4)
        decrement = at.gradient @ step
        if decrement < 1e-11 * unit:
            travelled = np.abs(place.point) + np.abs(place.point - origin)
            going = (np.abs(step) > 1e-3 * travelled) & (np.abs(step - last) < np.abs(step) / 2)
            if going.any() and _runs_away(place, step, decrement):
                return Verdict(Cause.RUNAWAY, place, at.value, going * np.sign(step), iteration)
        if decrement < 1e-19 * unit or 0.8 * before < decrement < 1e-11 * unit:
            found = _certify(place, at, unit, random)
            if isinstance(found, tuple):
                return Verdict(found[0], place, at.value, found[1], iteration)
            step = found
        if (moved := _search_line(place, at, step, unit)) is None:
            break
        place, at, before, last = *moved, decrement, step
    return Verdict(Cause.UNKNOWN, place, at.value, _largest(at.gradient / place.scale, 0.1), iteration)


def _newton_step(place: Place, at: Evaluation, tolerance: float) -> np.ndarray:
    """Along negative curvature it goes as far as the absolute value suggests."""
    slope = at.gradient / place.scale
    (step,), _, direction, curvature = place.solve(slope[None], tolerance)
    if direction is not None and not (step.any() and abs(curvature) < _FLAT):
        step = step + direction * (slope @ direction) / np.fmax(abs(curvature), 1e-3)
    return step / place.scale


def _search_line(place: Place, at: Evaluation, step: np.ndarray, unit: float) -> tuple[Place, Evaluation] | None:
    slight = 1e-9 * unit + 1e-13 * at.magnitude
    for _ in range(60):
        trial = place.evaluate(step)
        if trial.is_finite and trial.value - at.value > 0.1 * at.gradient @ step - slight:
            return place._replace(point=place.point + step), trial
        step = step / max(3, np.max(np.abs(step) / (1 + np.abs(place.point))) / 10)
    return None


def _runs_away(place: Place, step: np.ndarray, decrement: float) -> bool:
    """The step leaves much of the curvature behind, and far beyond it the criterion has still not turned."""
    curvature = -place.objective.times(place.point + step, step[None]).hessian[0] @ step
    return curvature < (1 - STEADY) * decrement and place.evaluate(10 * step).gradient @ step > -decrement


def _certify(
    place: Place, at: Evaluation, unit: float, random: np.random.Generator
) -> tuple[Cause, np.ndarray] | np.ndarray:
    """A cause with its culprits, or a step off a saddle."""
    right = random.uniform(1, 2, place.point.size) * random.choice([-1, 1], place.point.size) * (place.scale < np.inf)
    (solution,), converged, direction, curvature = place.solve(right[None], 1e-9)
    if direction is not None:
        if curvature < -1e3 * _FLAT:
            return direction / place.scale * np.sqrt(unit)
        return Cause.RIDGE if np.isfinite(curvature) else Cause.UNKNOWN, _largest(direction, 1e-3)
    if not converged:
        return Cause.UNKNOWN, _largest(solution, 0.1)
    # Each slope must be linear over one of these moves. The last is for near collinearity, which lengthens them all.
    gaps = np.full(right.size, np.inf)
    for size in np.sqrt(unit) * np.array([1e-4, 1e-7, 1e-5 * (right @ right) / (right @ solution)]):
        slopes = [place.evaluate(side * size * solution / place.scale).gradient - at.gradient for side in (1, -1)]
        gaps = np.fmin(gaps, np.abs(np.array(slopes) / place.scale / size + [right, -right]).max(axis=0))
        if (gaps < 0.1).all():
            return Cause.REGULAR, np.zeros(right.size)
    return Cause.UNKNOWN, 1.0 * ~(gaps < 0.1)


def _largest(vector: np.ndarray, share: float) -> np.ndarray:
    return 1.0 * ~(np.abs(vector) < share * np.abs(vector).max())
