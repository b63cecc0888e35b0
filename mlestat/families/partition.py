"""Searches that keep to where a user's log-partition is finite."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlestat.errors import InputError
from mlestat.numerics.arrays import Array, is_traced, repeat
from mlestat.solver.ascent import climb
from mlestat.solver.newton import Evaluation, Strategy, decompose
from mlestat.solver.objective import Criterion, Objective

_MOST_MIXED = 4  # elements, up to which every pattern of signs is tried as a start
_WIDE = 1e3  # a standard deviation of the statistic, over its sample mean
_WEIGHTS = 100.0 ** -np.arange(7)


def first_valid(criterion: Criterion, mean: Array, xp: Any) -> Array:
    """The first of some simple vectors at which the log-partition is finite and convex.

    One with a huge variance is the last resort: it may lie on a wall with an infinite slope, which no search leaves.
    """
    signs, sizes = _sign_patterns(mean.size), xp.where(mean == 0, 1.0, abs(xp.asarray(mean))).ravel()
    candidates = xp.concatenate([signs / xp.maximum(sizes, 1), signs / sizes, 2 * signs, 10 * signs])

    def test(state: tuple[Array, Array]) -> tuple[Array, Array]:
        is_last_resort, place = divmod(state[0] + 1, len(candidates))
        evaluation = criterion.evaluate(candidates[place])
        curvature = xp.nan_to_num(-evaluation.hessian)
        scale = xp.sqrt(xp.where(curvature.diagonal() > 0, curvature.diagonal(), 1.0))
        is_convex = xp.linalg.eigvalsh(curvature / scale / scale[:, None])[0] > -1e-9
        is_tame = (is_last_resort > 0) | (scale < _WIDE * criterion.rows**0.5 * xp.maximum(sizes, 1)).all()
        return state[0] + 1, evaluation.is_finite & is_convex & is_tame & (curvature.diagonal() >= 0).all()

    goes_on = lambda state: ~state[1] & (state[0] < 2 * len(candidates) - 1)
    chosen, found = repeat(goes_on, test, (xp.asarray(-1), xp.asarray(False)))
    if not is_traced(found) and not found:
        raise InputError("The log-partition is not finite and convex at any eta that was tried. Pass init=.")
    return candidates[chosen % len(candidates)]


def _sign_patterns(size: int) -> np.ndarray:
    """Those with the most zeros come first. In a longer vector, all elements but one have the same sign."""
    signs = (0.0, 1.0, -1.0)
    if size <= _MOST_MIXED:
        return np.array(sorted(itertools.product(signs, repeat=size), key=np.count_nonzero))
    return np.vstack([np.unique(np.where(np.eye(size), one, rest), axis=0) for rest in signs for one in signs])


@dataclass
class Walled(Criterion):
    """A log-likelihood plus a logarithmic barrier, which keeps `normals @ eta` below `offsets`."""

    likelihood: Criterion
    normals: np.ndarray
    offsets: np.ndarray
    weight: float

    unit = 1.0

    def evaluate(self, natural: Array) -> Evaluation:
        gaps = self.offsets - self.normals @ natural
        if not (gaps > 0).all():
            return Evaluation(-np.inf, 0 * natural, np.diag(0 * natural), np.inf)
        own, slopes = self.likelihood.evaluate(natural), self.normals / gaps[:, None]
        barrier = np.log(gaps).sum(), -slopes.sum(axis=0), -slopes.T @ slopes, 0.0
        return Evaluation(*(part + self.weight * added for part, added in zip(own, barrier)))

    def along(self, natural: Array, directions: Array) -> Evaluation:
        evaluation = self.evaluate(natural)
        return evaluation._replace(hessian=directions.T @ evaluation.hessian @ directions)


def follow_walls(objective: Objective, start: Array, walls: Any) -> tuple[Array, Walled | None]:
    """A better start, and if the maximum is pressed against a wall, the criterion that holds it off.

    The integral may diverge just beyond an `eta` at which the statistic's mean is still finite. Newton's method
    jams there, whether or not the sample mean can be reached. The log-likelihood is concave, so if it has a
    maximum inside, a barrier takes no more from it than about its weight.
    """
    criterion, parameters = objective.criterion, objective.parameters
    ascent = climb(objective.evaluate, start, Strategy(patience=30), 1.0)
    if ascent is not None and ascent.is_regular:
        return ascent.trail[-2].point, None
    if ascent is None or not ascent.met_wall:
        return start, None
    (normals, offsets), eta = walls(), parameters.natural(ascent.state.point)
    variances = np.sum(normals @ -criterion.evaluate(eta).hessian * normals, axis=1) / criterion.rows
    steps = 0.1 * normals / np.sqrt(variances)[:, None]  # each moves the log-density by about a tenth
    is_near = offsets - normals @ eta < np.sum(normals * steps, axis=1)
    point = parameters.place(eta - steps[is_near].sum(axis=0))
    for weight in _WEIGHTS * criterion.rows / 100:
        walled, strategy = Walled(criterion, normals, offsets, weight), Strategy(patience=100, tolerance=weight / 100)
        ascent = climb(Objective(walled, parameters).evaluate, point, strategy, 1.0)
        if ascent is None or not ascent.state.decrement < weight:
            return start, None
        point, plain = ascent.state.point, objective.evaluate(ascent.state.point)
        if np.sum((plain.gradient @ decompose(plain.hessian).root) ** 2) > 1e4 * weight:
            return point, walled
    return point, None
