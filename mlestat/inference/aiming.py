"""Profile limits by jumps to where the local quadratic model has its limit (Venzon and Moolgavkar).

Most limits take a single jump. Several are sought side by side, so that one pass over the rows serves them all.
"""

from collections.abc import Sequence

import numpy as np

from mlestat.fitting.problem import Solution
from mlestat.inference.restraint import Quantities, drop_from
from mlestat.numerics.matrices import inverse_root

STRIDE = 4.0  # on a log scale; a longer one may land in rounding
_MOST = 24  # points in one pass
_MOST_ENTRIES = 100_000  # in the Hessians of the limits that are sought together


def aim(solution: Solution, quantities: Sequence[Quantities], sides: np.ndarray, critical: float) -> np.ndarray:
    """The limit of each quantity on its side of a regular maximum, or NaN where the jumps do not settle."""
    count, most = len(quantities), np.clip(_MOST_ENTRIES // solution.natural.size**2, 1, _MOST)
    parts = np.array_split(np.arange(count), -(-count // most))
    jump = lambda part: _jump(solution, [quantities[i] for i in part], sides[part], critical, parts[0].size)
    return np.concatenate([jump(part) for part in parts])


def _jump(
    solution: Solution, quantities: Sequence[Quantities], sides: np.ndarray, critical: float, width: int
) -> np.ndarray:
    """Each array has a first axis of limits. A root whitens the curvature of its limit's Lagrangian."""
    parameters, outcome, count = solution.problem.parameters, solution.outcome, len(quantities)
    points, roots = np.tile(outcome.point, (count, 1)), np.tile(outcome.root, (count, 1, 1))
    values, rows = map(np.concatenate, zip(*(quantity.first(solution.natural) for quantity in quantities)))
    directions, gradients = rows @ parameters.jacobian(outcome.point), np.zeros_like(points)
    estimates = values.copy()
    curvatures, excess, running = np.zeros_like(roots), np.full(count, critical**2), np.ones(count, bool)
    limits, (before, drifts) = np.full(count, np.nan), np.full((2, count), np.inf)
    for _ in range(10):
        slopes, pulls = (np.einsum("li,lij->lj", vectors, roots) for vectors in (gradients, directions))
        forces = sides * np.sqrt((excess + np.vecdot(slopes, slopes)) / np.vecdot(pulls, pulls))
        steps = slopes + forces[:, None] * pulls
        lengths = np.vecdot(steps, steps)
        running &= lengths < before
        # The model errs by the cube of the step, times the change of curvature over the last one.
        settled = running & (lengths < 4e-3 * critical**2) & (drifts * lengths**1.5 < 4e-6 * critical**2)
        limits[settled] = (values + np.vecdot(pulls, steps))[settled]
        points, before = points + np.einsum("lij,lj->li", roots, steps), lengths
        running &= ~settled & (abs((points - outcome.point) * parameters.logarithmic).max(axis=1) <= STRIDE)
        if not (live := np.flatnonzero(running)).size:
            break
        naturals = [parameters.natural(point) for point in points[live]]
        evaluations = solution.problem.criterion.evaluate_each(naturals, width)
        for i, natural, found in zip(live.tolist(), naturals, evaluations):
            gradients[i], hessian = parameters.pull_back(points[i], found.gradient, found.hessian)
            is_finite = found._replace(gradient=gradients[i], hessian=hessian).is_finite
            excess[i] = critical**2 - 2 * drop_from(solution, found.value, natural) if is_finite else np.nan
            (values[i],), (row,) = quantities[i].first(natural)
            directions[i], bending = parameters.pull_back(points[i], row, quantities[i].second(natural, np.ones(1)))
            curvatures[i] = -hessian - forces[i] * bending
        changes = inverse_root(roots[live].mT @ curvatures[live] @ roots[live])
        roots[live] @= changes
        drifts[live] = np.linalg.norm(changes - np.eye(outcome.point.size), axis=(1, 2))
    return np.where(sides * (limits - estimates) > 0, limits, np.nan)  # a jump over a pole ends on the other side
