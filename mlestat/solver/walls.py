"""Maxima on the edge of the support, beyond which the likelihood is zero: an interior-point method."""

from typing import NamedTuple

import numpy as np

from mlestat.solver.ascent import Footprint, climb
from mlestat.solver.newton import Strategy
from mlestat.solver.objective import Objective
from mlestat.solver.site import Site

_WEIGHTS = 10.0 ** -np.arange(2, 13)


class Contact(NamedTuple):
    point: np.ndarray
    touching: np.ndarray  # the coordinates on which an edge that is reached depends
    iterations: int


def slide_along_walls(site: Site, trail: list[Footprint]) -> Contact | None:
    """Maximise with a logarithmic barrier at every row's edge, and let the barrier fade."""
    objective, moving = site.objective, site.moving
    inside = [foot.point for foot in trail if foot.value < site.value - 0.1 * site.unit] or [trail[0].point]
    point, iterations, reached, stiffness = np.where(moving, inside[-1], site.point), 0, np.inf, None
    for weight in _WEIGHTS * site.unit:
        criterion = objective.criterion.with_barrier(weight)
        if criterion is None:
            return None
        evaluate = Objective(criterion, objective.parameters).over(point, moving)
        ascent = climb(evaluate, point[moving], Strategy(patience=200, tolerance=weight / 1e3 / site.unit), site.unit)
        if ascent is None or not ascent.state.decrement < weight:
            break
        point[moving], iterations, reached = ascent.state.point, iterations + ascent.iterations, weight
        stiffness = np.abs(ascent.state.evaluation.hessian.diagonal())
    if stiffness is None or reached > 1e-6 * site.unit:
        return None
    touching = moving.copy()
    touching[moving] = stiffness > 1e3 * np.abs(objective.evaluate(point).hessian.diagonal()[moving])
    return Contact(point, touching, iterations)
