"""Maxima at a kink, where Newton's method stalls.

BFGS with a weak Wolfe line search still converges there, because it learns an ever sharper curvature across
each kink.
"""

import numpy as np

from mlestat.solver.ascent import bfgs_update
from mlestat.solver.objective import Objective
from mlestat.solver.site import Site

_NEAR = 1e-6  # in the widths of `widths`: kinks this near a point count as at it


def climb_over_kinks(site: Site) -> tuple[np.ndarray, int]:
    """The highest point that BFGS reaches, and its number of steps."""
    objective, point, value = site.objective, site.point, site.value
    scale = widths(site) * site.moving
    inverse, slope, idle = np.eye(point.size), site.evaluation.gradient * scale, 0
    steps = 0
    while steps < 300 + 200 * point.size:
        direction, steps = inverse @ slope, steps + 1
        found = _search_line(objective, point, value, direction * scale, slope @ direction)
        if found is None:
            break
        length, higher, gradient = found
        idle = idle + 1 if higher - value < site.tolerance / 1e4 else 0
        inverse = bfgs_update(inverse, length * direction, slope - gradient * scale)
        point, value, slope = point + length * direction * scale, higher, gradient * scale
        if idle > 2 * point.size + 5 or np.abs(point).max() > 1e100:
            break
    return point, steps


def _search_line(
    objective: Objective, point: np.ndarray, value: float, direction: np.ndarray, slope: float
) -> tuple[float, float, np.ndarray] | None:
    """A step that gains and passes to a lower slope, with the value and the gradient there."""
    short, long, length, found = 0.0, np.inf, 1.0, None
    for _ in range(50 if slope > 0 else 0):
        trial = objective.evaluate(point + length * direction)
        if not (trial.is_finite and trial.value > value + 1e-4 * length * slope):
            long = length
        else:
            found = length, float(trial.value), trial.gradient
            if trial.gradient @ direction < 0.5 * slope:
                break
            short = length
        length = 2 * length if np.isinf(long) else (short + long) / 2
    return found


def widths(site: Site) -> np.ndarray:
    """For each coordinate, about how far it must move for the criterion to bend by one unit."""
    result = np.minimum(site.spread, site.extent)
    for j in np.flatnonzero(site.moving):
        axis = np.eye(site.point.size)[j]
        for _ in range(40):
            bend = 2 * site.value - sum(site.objective.value(site.point + s * result[j] * axis) for s in (1, -1))
            if 0.1 < abs(bend) / site.unit < 10:
                break
            result[j] *= 3.0 if abs(bend) < site.unit else 0.3
        else:
            result[j] = site.extent[j]
    return result


def kinked_coordinates(site: Site, candidates: np.ndarray) -> np.ndarray:
    """Along which coordinates the criterion falls off on both sides in straight lines, or in jumps."""
    kinked = np.zeros(site.point.size, bool)
    for j in np.flatnonzero(candidates):
        axis = np.eye(site.point.size)[j] * site.extent[j]
        kinked[j] = _falls_straight(site, axis) and _falls_straight(site, -axis)
    return kinked


def _falls_straight(site: Site, direction: np.ndarray) -> bool:
    depth = max(100 * site.tolerance, 1e-5 * site.unit)
    near, far = 1e-16, 1e3
    for _ in range(60):
        length = np.sqrt(near * far)
        drop = site.value - site.objective.value(site.point + length * direction)
        if depth < drop < 10 * depth:
            at = site.objective.evaluate(site.point + length * direction)
            return bool(abs(drop * (direction @ at.hessian @ direction)) < 0.2 * (at.gradient @ direction) ** 2)
        near, far = (length, far) if drop <= depth else (near, length)
    return far < 1e3 and np.isfinite(site.objective.value(site.point + far * direction))


def is_peak(site: Site) -> bool:
    """Whether zero is a weighted mean of the gradients around the point, so that no direction leads up."""
    from scipy.optimize import nnls

    scale = widths(site) * site.moving
    slopes = [site.evaluation.gradient * scale / site.unit]
    for _ in range(50 + 30 * site.point.size):
        shares = nnls(np.vstack([np.transpose(slopes), np.ones(len(slopes))]), np.append(0 * scale, 1.0))[0]
        mean = shares @ slopes / shares.sum()
        if np.linalg.norm(mean) < 1e-4:
            return True
        gradient = site.objective.gradient(site.point + _NEAR * scale * mean / np.linalg.norm(mean))
        slope = gradient * scale / site.unit
        if not slope @ mean < 0.99 * mean @ mean:
            return False
        slopes = [*(old for old, share in zip(slopes, shares) if share > 0), slope]
    return False
