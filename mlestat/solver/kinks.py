"""Maxima at a kink, where Newton's method stalls.

BFGS with a weak Wolfe line search still converges there, because it learns an ever sharper curvature across
each kink.
"""

from dataclasses import replace

import numpy as np

from mlestat.solver import poles, verdicts
from mlestat.solver.ascent import bfgs_update
from mlestat.solver.objective import Objective
from mlestat.solver.site import Site
from mlestat.solver.trail import Trail
from mlestat.solver.verdicts import Finding

_NEAR = 1e-6  # in the widths of `_widths`: kinks this near a point count as at it


def examine(site: Site, trail: Trail) -> Finding | None:
    top, candidates = site, site.suspects
    if not site.is_stationary:
        if _is_smooth_ahead(site):
            return None
        point, steps = _climb_over_kinks(site)
        trail.iterations += steps
        evaluation, candidates = site.objective.evaluate(point), site.moving
        top = replace(site, point=point, evaluation=evaluation) if evaluation.is_finite else site
        if (pole := poles.examine(top, trail)) is not None:
            return pole
    kinked = _kinked_coordinates(top, candidates)
    if not (kinked.any() or site.is_stationary or top.is_noisy):
        kinked = _broken_slopes(top)
    if kinked.any() and _is_peak(top, scale := _widths(top)):
        if (higher := _scan_jumps(top, kinked)) is not None:
            return higher
        if (level := _level_coordinates(top, scale)).any():
            return verdicts.ridge(top, verdicts.owners(top, level))
        return verdicts.kink(top, kinked, np.diag(scale))
    if top.value > site.value + 1e-3 * site.unit and site.is_better(top.point, top.value):
        return top.point
    return None


def _is_smooth_ahead(site: Site) -> bool:
    """Whether the slope holds over the beginning of a step, so that it was no kink that stopped the ascent."""
    gradient = site.evaluation.gradient
    if site.null.size or site.upward.size or not np.isfinite(site.spread).all():
        return False
    steps = 1e-3 * np.array([site.root @ (gradient @ site.root), gradient * site.spread**2 / site.unit])
    return all(abs(site.objective.gradient(site.point + step) @ step / (gradient @ step) - 1) < 0.1 for step in steps)


def _scan_jumps(site: Site, kinked: np.ndarray) -> np.ndarray | None:
    """A higher point on ever finer grids, for a coordinate that no slope can guide, such as a change point."""
    for j in np.flatnonzero(kinked & (site.evaluation.gradient == 0) & np.isinf(site.spread)):
        best, highest, axis = site.point, site.value, np.eye(site.point.size)[j]
        for radius in 4 * site.extent[j] * 0.2 ** np.arange(10):
            points = best + np.outer(np.linspace(-radius, radius, 24), axis)
            values = np.array([site.objective.value(point) for point in points])
            if values.max() > highest + site.tolerance:
                best, highest = points[values.argmax()], values.max()
            elif values.min() > highest - site.tolerance:
                break
        if highest > site.value:
            return best
    return None


def _level_coordinates(site: Site, scale: np.ndarray) -> np.ndarray:
    """The coordinates of straight ridges, which lie at right angles to all the gradients around the point."""
    offsets = np.random.default_rng(0).standard_normal((3 * scale.size + 3, scale.size)) * scale
    slopes = np.array([site.objective.gradient(site.point + offset) * scale for offset in offsets])
    _, sizes, directions = np.linalg.svd(np.where(np.isfinite(slopes), slopes, 0.0), full_matrices=False)
    level = [direction for direction in directions[sizes <= 1e-10 * sizes[0]] if site.is_level(direction * scale)]
    return np.any(np.abs(np.reshape(level, (-1, scale.size))) > 1e-7, axis=0)


def _climb_over_kinks(site: Site) -> tuple[np.ndarray, int]:
    """The highest point that BFGS reaches, and its number of steps."""
    objective, point, value = site.objective, site.point, site.value
    scale = _widths(site)
    inverse, slope, idle = np.eye(point.size), site.evaluation.gradient * scale, 0
    steps = 0
    while steps < 300 + 200 * point.size:
        direction, steps = inverse @ slope, steps + 1
        found = _search_line(objective, point, value, direction * scale, slope @ direction)
        if found is None and steps == 1:  # jammed so hard against a kink that no step towards it gains anything
            behind = point - 1e-3 * scale * slope / np.linalg.norm(slope)
            if (back := objective.evaluate(behind)).is_finite:
                point, value, slope = behind, float(back.value), back.gradient * scale
                continue
        if found is None:
            break
        length, higher, gradient = found
        idle = idle + 1 if higher - value < site.tolerance / 1e4 else 0
        inverse = bfgs_update(inverse, length * direction, slope - gradient * scale)
        point, value, slope = point + length * direction * scale, higher, gradient * scale
        if idle > 2 * point.size + 5 or np.abs(point).max() > 1e100:
            break
    return (point if value > site.value else site.point), steps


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


def _widths(site: Site) -> np.ndarray:
    """For each coordinate, about how far it must move for the criterion to bend by one unit."""
    result = np.minimum(site.spread, site.extent)
    for j in range(site.point.size):
        axis = np.eye(site.point.size)[j]
        for _ in range(40):
            bend = 2 * site.value - sum(site.objective.value(site.point + s * result[j] * axis) for s in (1, -1))
            if 0.1 < abs(bend) / site.unit < 10:
                break
            result[j] *= 3.0 if abs(bend) < site.unit else 0.3
        else:
            result[j] = site.extent[j]
    return result


def _kinked_coordinates(site: Site, candidates: np.ndarray) -> np.ndarray:
    """Along which coordinates the criterion falls off on both sides in straight lines, from a cusp, or in jumps."""
    kinked = np.zeros(site.point.size, bool)
    for j in np.flatnonzero(candidates):
        axis = np.eye(site.point.size)[j] * site.extent[j]
        kinked[j] = _falls_straight(site, axis) and _falls_straight(site, -axis)
    return kinked


def _broken_slopes(site: Site) -> np.ndarray:
    """In which coordinates the slope drops at once. That shows a kink too shallow to stand out from the curvature."""
    slope = lambda offset: site.objective.gradient(site.point + _NEAR * offset) @ offset
    drops = np.array([slope(-axis) + slope(axis) for axis in np.diag(_widths(site))])
    return site.moving & (drops < -100 * _NEAR * site.unit)


def _falls_straight(site: Site, direction: np.ndarray) -> bool:
    depth = max(100 * site.tolerance, 1e-5 * site.unit)
    near, far = 1e-16, 1e3
    for _ in range(60):
        length = np.sqrt(near * far)
        drop = site.value - site.objective.value(site.point + length * direction)
        if depth < drop < 10 * depth:
            at = site.objective.evaluate(site.point + length * direction)
            return bool(-drop * (direction @ at.hessian @ direction) < 0.2 * (at.gradient @ direction) ** 2)
        near, far = (length, far) if drop <= depth else (near, length)
    return far < 1e3 and np.isfinite(site.objective.value(site.point + far * direction))


def _is_peak(site: Site, scale: np.ndarray) -> bool:
    """Whether zero is a weighted mean of the gradients around the point, so that no direction leads up."""
    from scipy.optimize import nnls

    slopes = [site.evaluation.gradient * scale / site.unit]
    for _ in range(50 + 30 * site.point.size):
        shares = nnls(np.vstack([np.transpose(slopes), np.ones(len(slopes))]), np.append(0 * scale, 1.0))[0]
        mean = shares @ slopes / shares.sum()
        if np.linalg.norm(mean) < 1e-4:
            return True
        beside = site.objective.evaluate(site.point + _NEAR * scale * mean / np.linalg.norm(mean))
        slope = beside.gradient * scale / site.unit
        if not (beside.is_finite and slope @ mean < 0.99 * mean @ mean):
            return False
        slopes = [*(old for old, share in zip(slopes, shares) if share > 0), slope]
    return False
