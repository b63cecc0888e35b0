"""Finds jumps near an estimate. Derivatives do not see them, so neither Newton's method nor a standard error does."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np

from mlestat.engine.barrier import IMPOSSIBLE
from mlestat.inputs.parameters import Parameters
from mlestat.numerics.arrays import Array, choose, namespace, repeat

_REACH = 2  # standard errors to each side
_DIRECTIONS = 2
_HALVINGS = 15


class _Probe(NamedTuple):
    """A function at one place on a line."""

    place: Array
    value: Array
    slope: Array


class _Stretch(NamedTuple):
    left: _Probe
    right: _Probe

    @property
    def surprise(self) -> Array:
        """The size of the change that the slopes at its ends do not explain."""
        left, right = self
        return _norm(right.value - left.value - (right.place - left.place) * (left.slope + right.slope) / 2)

    def or_worse(self, other: "_Stretch") -> "_Stretch":
        return choose(other.surprise > self.surprise, other, self)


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

    def along(step: Array) -> Array:
        def probe(place: Array) -> _Probe:
            value, jacobian = measure(parameters.natural(point + place * step))
            return _Probe(place, value, jacobian @ (parameters.jacobian(point + place * step) @ step))

        return _gap(probe, share / size**0.5, xp)

    gaps = xp.array([along(step) for step in steps]) if xp is np else jax.lax.map(along, steps)
    return gaps[xp.argmax(abs(gaps).reshape(len(steps), -1).sum(axis=1))]


def jumps_near(measure: Callable[[Array], tuple[Array, Array]], point: np.ndarray, errors: np.ndarray) -> bool:
    """`unexplained`, where no frame can be formed. `measure` takes coordinates, and gives a number and its gradient."""

    def along(step: np.ndarray) -> Array:
        def probe(place: Array) -> _Probe:
            value, gradient = measure(point + place * step)
            return _Probe(place, value, gradient @ step)

        return _gap(probe, 0.0, np)

    return any(map(along, _REACH * _mixtures(point.size) * errors))


def _gap(probe: Callable[[Array], _Probe], share: float, xp: Any) -> Array:
    """More nodes cure the error in integrating the slope of a curved or kinked function, but not of one with jumps."""
    rules = xp.asarray(_rules())

    def add(state: tuple[Any, ...]) -> tuple[Any, ...]:
        i, _, change, explained, last, worst = state
        place, of_value, of_slope, is_first, is_last = rules[i]
        new = probe(place)
        change, explained = change + of_value * new.value, (1 - is_first) * explained + of_slope * new.slope
        is_wrong = _norm(change - explained) > share * _norm(explained) + 1e-2
        worst = choose(is_first == 1, _Stretch(new, new), worst.or_worse(_Stretch(last, new)))
        return i + 1, is_wrong | (is_last == 0), change, explained, new, worst

    zeros = np.float64(0) if xp is np else xp.zeros(jax.eval_shape(probe, 0.0).value.shape)
    blank, goes_on = _Probe(np.float64(0), zeros, zeros), lambda state: state[1] & (state[0] < len(rules))
    first = 0, np.True_, zeros, zeros, blank, _Stretch(blank, blank)
    _, is_wrong, change, explained, _, worst = repeat(goes_on, add, first)
    return xp.where(_holds_jump(probe, worst, is_wrong), change - explained, 0.0)


def _holds_jump(probe: Callable[[Array], _Probe], stretch: _Stretch, is_suspect: Array) -> Array:
    """Closes in on the surprise. A pole or a steep fall also defeats the integral, but its slopes give it away."""

    def halve(state: tuple[Array, _Stretch]) -> tuple[Array, _Stretch]:
        count, (left, right) = state
        middle = probe((left.place + right.place) / 2)
        return count + 1, _Stretch(left, middle).or_worse(_Stretch(middle, right))

    _, found = repeat(lambda state: is_suspect & (state[0] < _HALVINGS), halve, (0, stretch))
    width = found.right.place - found.left.place
    bend = width * _norm(found.right.slope - found.left.slope)  # a kink explains half of this at most
    return is_suspect & (bend < 1e-3) & (found.surprise > 10 * bend + 1e-3 * width) & (found.surprise < IMPOSSIBLE)


def _norm(vector: Array) -> Array:
    return namespace(vector).linalg.norm(vector)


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
