"""Proves a straight ridge in a few evaluations, for a criterion too costly for the hundreds of a full diagnosis."""

import numpy as np

from mlestat.numerics.matrices import is_definite
from mlestat.solver import newton
from mlestat.solver.ascent import climb
from mlestat.solver.newton import Strategy
from mlestat.solver.objective import Objective
from mlestat.solver.outcome import Cause, Outcome

_SUSPECT, _FLAT = 1e-12, 1e-22  # scaled curvatures, from a finished Hessian and from the rows themselves


def find_ridge(objective: Objective, start: np.ndarray, curvatures: np.ndarray) -> Outcome | None:
    """Holds a coordinate for each direction that is flat at the start, climbs, and checks that all are still flat.

    `curvatures` gives each element its scale. None if there is no such ridge, or anything else is irregular.
    """
    parameters, first = objective.parameters, objective.evaluate(start)
    if not (start.size and first.is_finite):
        return None
    scale = np.sqrt(curvatures @ parameters.jacobian(start) ** 2)
    scale = np.where(scale > 0, scale, 1.0)
    if is_definite((scaled := first.hessian / -scale / scale[:, None]) - _SUSPECT * np.eye(start.size)):
        return None
    eigenvalues, vectors = np.linalg.eigh(scaled)
    flat = vectors[:, np.abs(eigenvalues) < _SUSPECT]
    if flat.shape[1] in (0, start.size):
        return None
    from scipy.linalg import qr

    moving, unit = np.ones(start.size, bool), objective.unit(first)
    moving[qr(flat.T, mode="r", pivoting=True)[1][: flat.shape[1]]] = False
    ascent = climb(objective.over(start, moving), start[moving], Strategy(patience=50), unit)
    if ascent is None or not ascent.is_regular:
        return None
    point, root = start.copy(), np.zeros((start.size, moving.sum()))
    point[moving], root[moving] = newton.finish(ascent.state), ascent.state.curvature.root
    natural, jacobian, moves = parameters.natural(point), parameters.jacobian(point), flat / scale[:, None]
    value, _, hessian, magnitude = objective.criterion.along(natural, jacobian @ moves)
    far = objective.value(point + 30 * np.sqrt(unit) * moves.sum(axis=1))
    if not (np.abs(hessian).max() < _FLAT and abs(far - value) < 1e-9 * unit + 1e-12 * magnitude):
        return None
    culprits = (jacobian[:, np.linalg.norm(flat, axis=1) > 1e-9] != 0).any(axis=1)
    return Outcome(Cause.RIDGE, point, float(value), root, natural, culprits, None, ascent.iterations)
