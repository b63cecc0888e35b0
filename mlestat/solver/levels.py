"""Many maximisations in one variable each, side by side: a safeguarded Newton's method, and its diagnosis."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlestat.numerics.arrays import Array
from mlestat.solver.outcome import Cause

_PATIENCE = 100
_MOST_IDLE = 9  # steps that gain nothing, though each may be twice as long as the last
_EXACT, _NEARLY = 1e-17, 1e-9  # decrements; one quadratic step leads from the second to the first


class Levels(NamedTuple):
    """For each level, its part of the criterion."""

    value: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray  # minus the second derivative
    magnitude: np.ndarray

    @property
    def is_finite(self) -> np.ndarray:
        return np.isfinite(self.value + self.slope + self.curvature)


Evaluator = Callable[[np.ndarray, np.ndarray], Levels]  # at a point, for the levels in a mask at least


def maximise_each(
    evaluate: Evaluator, point: np.ndarray, at: Levels, free: np.ndarray, unit: Array
) -> tuple[np.ndarray, np.ndarray]:
    """The maxima, or points so far out that nothing is left to gain; and the levels that reached neither."""
    radius, boost, before = np.full(point.size, np.inf), np.ones(point.size), np.zeros(point.size)
    idle, active = np.zeros(point.size, int), free & at.is_finite
    for _ in range(_PATIENCE):
        newton = _newton_step(at, point, unit)
        decrement, closing = at.slope * newton / unit, np.abs(newton) < 0.03 * np.abs(before)
        done = active & (decrement < np.where(closing, _NEARLY, _EXACT)) & ((at.curvature > 0) | (newton == 0))
        point = np.where(done & (decrement >= _EXACT), point + newton, point)
        active = active & ~done & (idle < _MOST_IDLE)
        if not active.any():
            break
        # Newton's steps keep their length all the way down an exponential tail, so hasten them.
        boost = np.where((newton / before > 0.7) & (before != 0), 2 * boost, 1.0)
        step = np.where(active, np.clip(boost * newton, -radius, radius), 0.0)
        trial = evaluate(point + step, active)
        slight = _NEARLY * unit + 1e-13 * at.magnitude
        accepted = active & trial.is_finite & (trial.value > at.value - slight)
        idle = np.where(np.abs(at.slope * step) < slight, idle + 1, 0)
        shrunk = np.minimum(np.abs(step) / 4, 2 + np.abs(point))
        radius = np.where(accepted, np.maximum(radius, 3 * np.abs(step)), shrunk)
        point, before = np.where(accepted, point + step, point), np.where(accepted, newton, 0.0)
        at = Levels(*(np.where(accepted, new, old) for new, old in zip(trial, at)))
    return point, free & ~(at.is_finite & (decrement < 1e-7))


def _newton_step(at: Levels, point: np.ndarray, unit: Array) -> np.ndarray:
    """Uphill whatever the sign of the curvature; and of some length off a minimum, or along a straight line."""
    step = np.where(
        (at.slope == 0) & (at.curvature < 0), np.sqrt(unit / -at.curvature), at.slope / np.abs(at.curvature)
    )
    return np.where(np.isfinite(step), step, np.sign(at.slope) * (1 + np.abs(point)))


def diagnose_each(
    evaluate: Evaluator, point: np.ndarray, origin: np.ndarray, free: np.ndarray, unit: float
) -> tuple[dict[Cause, np.ndarray], np.ndarray]:
    """The levels that are not at a regular maximum, by cause; and the sign in which each runaway is going."""
    at = evaluate(point, free)
    if not (suspects := are_irregular(evaluate, point, at, free, unit)).any():
        return {}, np.zeros(point.size)
    far = _drops(evaluate, point, at, suspects, np.maximum(np.maximum(np.abs(point), np.abs(point - origin)), 1.0))
    tolerance = 1e-9 * unit + 1e-12 * at.magnitude
    level, lower = np.abs(far) < tolerance, far > tolerance
    # Far beyond a limit the function may overflow, and the path that led there must then speak for it.
    outward = np.array([point < origin, point > origin])
    limit = (level | (outward & ~np.isfinite(far) & (np.abs(at.slope) < tolerance))) & lower[::-1]
    flat, running = suspects & level.all(axis=0), suspects & limit.any(axis=0)
    causes = {Cause.RIDGE: flat, Cause.RUNAWAY: running, Cause.UNKNOWN: suspects & ~flat & ~running}
    return causes, running * np.where(limit[0], -1.0, 1.0)


def are_irregular(evaluate: Evaluator, point: np.ndarray, at: Levels, suspects: np.ndarray, unit: Array) -> np.ndarray:
    """Which of the suspects do not fall to each side as their curvature predicts."""
    for size in (1e-4, 1e-8):  # the second is for a maximum that lies just inside a constraint
        wanted = size * unit + 1e-12 * at.magnitude
        if suspects.any():
            move = np.nan_to_num(np.sqrt(2 * wanted / at.curvature), posinf=0.0)
            suspects = suspects & ~(np.abs(_drops(evaluate, point, at, suspects, move) / wanted - 1) < 0.5).all(axis=0)
    return suspects


def _drops(evaluate: Evaluator, point: np.ndarray, at: Levels, wanted: np.ndarray, move: np.ndarray) -> np.ndarray:
    return at.value - np.array([evaluate(point + side * move, wanted).value for side in (-1, 1)])
