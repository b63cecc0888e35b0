"""Finds jumps near an estimate. Derivatives do not see them, so neither Newton's method nor a standard error does."""

from collections.abc import Callable
from functools import cache

import jax
import numpy as np

from mlestat.inputs.parameters import Parameters
from mlestat.numerics.arrays import Array, namespace, repeat

_REACH = 2  # standard errors to each side
_DIRECTIONS = 2


def unexplained(
    measure: Callable[[Array], tuple[Array, Array]],
    parameters: Parameters,
    point: Array,
    frame: Array,
    share: float = 0.02,
) -> Array:
    """The part of a function's change around a point that its derivative fails to account for; or zeros.

    `measure(natural)` gives a vector in units that matter, and its Jacobian. The columns of `frame` are standard
    errors, and each direction takes all of them at once. A gap below `share` of the change over one is let pass.
    """
    xp, size = namespace(point, frame), frame.shape[1]
    steps = _REACH * _mixtures(size) @ frame.T
    along = lambda step: _gap(measure, parameters, point, step, share / size**0.5)
    gaps = xp.array([along(step) for step in steps]) if xp is np else jax.lax.map(along, steps)
    return gaps[xp.argmax(abs(gaps).reshape(len(steps), -1).sum(axis=1))]


def _gap(
    measure: Callable[[Array], tuple[Array, Array]], parameters: Parameters, point: Array, step: Array, share: float
) -> Array:
    """More nodes cure the error in integrating the slope of a curved or kinked function, but not of one with jumps."""
    xp = namespace(point, step)
    rules = xp.asarray(_rules())

    def add(state: tuple[Array, ...]) -> tuple[Array, ...]:
        i, _, change, explained, coarser = state
        place, of_value, of_slope, is_first, is_last = rules[i]
        value, jacobian = measure(parameters.natural(point + place * step))
        slope = jacobian @ (parameters.jacobian(point + place * step) @ step)
        coarser = xp.where(is_first, explained, coarser)
        change, explained = change + of_value * value, (1 - is_first) * explained + of_slope * slope
        is_wrong = xp.linalg.norm(change - explained) > share * xp.linalg.norm(explained) + 1e-2
        return i + 1, is_wrong | (is_last == 0), change, explained, coarser

    zeros = np.float64(0) if xp is np else xp.zeros(jax.eval_shape(measure, parameters.natural(point))[0].shape)
    goes_on = lambda state: state[1] & (state[0] < len(rules))
    _, is_wrong, change, explained, coarser = repeat(goes_on, add, (0, np.True_, zeros, zeros, zeros))
    is_resolved = xp.linalg.norm(explained - coarser) < xp.linalg.norm(change - explained)
    return xp.where(is_wrong & is_resolved, change - explained, 0.0)


@cache
def _rules() -> np.ndarray:
    """The trapezoid, whose ends also give the change, then ever finer rules. One loop over all compiles quickest."""
    rows: list[tuple] = [(-1, -1, 1, True, False), (1, 1, 1, False, True)]
    for size in (3, 12, 48, 192):
        nodes = enumerate(zip(*np.polynomial.legendre.leggauss(size)))
        rows += [(place, 0, weight, i == 0, i == size - 1) for i, (place, weight) in nodes]
    return np.array(rows, float)


def _mixtures(size: int) -> np.ndarray:
    if size <= _DIRECTIONS:
        return np.eye(size)
    random, shape = np.random.default_rng(0), (size, _DIRECTIONS)
    return np.linalg.qr(random.uniform(0.5, 1, shape) * random.choice([-1, 1], shape))[0].T * size**0.5
