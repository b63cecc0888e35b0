"""Maps from free coordinates, in which the solver moves, onto the values that a constraint allows.

Every edge of a constraint lies where one logarithmic coordinate is infinite.
"""

from abc import ABC, abstractmethod
from functools import partial
from itertools import pairwise
from typing import ClassVar

import jax
import numpy as np

from mlestat.numerics.arrays import Array, namespace

Held = tuple[bool, ...]


def sigmoid(x: Array) -> Array:
    xp = namespace(x)
    return xp.exp(-xp.logaddexp(0.0, -x))


class Interval:
    """Separate limits on each element: the identity, a log or a logit, as none, one or two are finite."""

    def __init__(self, lower: np.ndarray, upper: np.ndarray) -> None:
        self.lower, self.upper = lower, upper
        below, above = np.isfinite(lower), np.isfinite(upper)
        self.logarithmic, self._logit = below | above, below & above
        self._any_logit = self._logit.any()
        self._sign = np.where(above & ~below, -1.0, 1.0)
        self._anchor = np.where(below, lower, np.where(above, upper, 0.0))
        self._width = np.where(self._logit, upper, 1.0) - np.where(self._logit, lower, 0.0)

    def unconstrain(self, values: Array) -> Array:
        xp = namespace(values)
        distance = xp.where(self.logarithmic, self._sign * (values - self._anchor), 1.0)
        free = self._sign * xp.log(distance) - xp.log(xp.where(self._logit, self.upper - values, 1.0))
        return xp.where(self.logarithmic, free, values)

    def expand(self, free: Array) -> tuple[Array, Array, Array]:
        """The values, with their first and second derivatives."""
        xp = namespace(free)
        slope = xp.exp(self._sign * xp.where(self.logarithmic, free, 0.0))
        bend = self._sign * slope
        values = xp.where(self.logarithmic, self._anchor + bend, free)
        if self._any_logit:
            share, rest = sigmoid(free), sigmoid(-free)
            inside = xp.where(free < 0, self._anchor + self._width * share, self.upper - self._width * rest)
            values = xp.where(self._logit, inside, values)
            slope = xp.where(self._logit, self._width * share * rest, slope)
            bend = xp.where(self._logit, slope * (rest - share), bend)
        return values, slope, bend * self.logarithmic


class Coupled(ABC):
    """A constraint on one vector or matrix, given flat. `held` marks the elements that stay at `values`."""

    axes: ClassVar[int] = 1
    requirement: ClassVar[str]

    def __init__(self, held: Held) -> None:
        self.held = held
        self.size = len(held)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.held == self.held

    def __hash__(self) -> int:
        return hash((type(self), self.held))

    @abstractmethod
    def contains(self, values: np.ndarray) -> bool:
        """Whether the values lie strictly inside the constraint."""

    @abstractmethod
    def admits(self, values: np.ndarray) -> bool:
        """Whether the held values leave room for the others."""

    @abstractmethod
    def unconstrain(self, start: Array) -> Array:
        """Coordinates that give `start`, or that keep its proportions around the held values."""

    @abstractmethod
    def constrain(self, free: Array, values: Array) -> Array: ...

    @abstractmethod
    def logarithmic(self) -> np.ndarray:
        """Which coordinates are logs or logits."""

    @abstractmethod
    def on_edge(self, values: np.ndarray) -> np.ndarray:
        """Which elements touch the edge of the constraint."""

    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The range of each element taken alone."""
        return np.full(self.size, -np.inf), np.full(self.size, np.inf)

    @partial(jax.jit, static_argnums=0)
    def derivatives(self, free: Array, values: Array, gradient: Array) -> tuple[Array, Array]:
        """The Jacobian, and the Hessian of `gradient @ constrain(free)`."""
        constrain = lambda free: self.constrain(free, values)
        return jax.jacfwd(constrain)(free), jax.hessian(lambda free: gradient @ constrain(free))(free)


def _break_stick(logits: Array) -> Array:
    """Shares that sum to one: each logit takes its part of what the earlier ones left."""
    xp = namespace(logits)
    taken, left = -xp.logaddexp(0.0, -logits), -xp.logaddexp(0.0, logits)
    zero = xp.zeros(1)
    return xp.exp(xp.concatenate([taken, zero]) + xp.concatenate([zero, xp.cumsum(left)]))


def _stick_logits(shares: Array) -> Array:
    xp = namespace(shares)
    return xp.log(shares[:-1]) - xp.log(xp.cumsum(shares[:0:-1])[::-1])


class Simplex(Coupled):
    requirement = "positive, with a sum of 1"

    def contains(self, values: np.ndarray) -> bool:
        return bool(np.all(values > 0) and abs(values.sum() - 1) < 1e-6)

    def admits(self, values: np.ndarray) -> bool:
        held = values[np.array(self.held)]
        return bool(np.all(held >= 0) and (abs(held.sum() - 1) < 1e-6 if all(self.held) else held.sum() < 1))

    def unconstrain(self, start: Array) -> Array:
        return _stick_logits(start[~np.array(self.held)])

    def constrain(self, free: Array, values: Array) -> Array:
        xp, held = namespace(free, values), np.array(self.held)
        shares = _break_stick(free)[np.maximum(np.cumsum(~held) - 1, 0)]
        return xp.where(held, values, shares * (1 - xp.sum(values * held)))

    def logarithmic(self) -> np.ndarray:
        return np.ones(max(self.held.count(False) - 1, 0), bool)

    def on_edge(self, values: np.ndarray) -> np.ndarray:
        return (values == 0) | (np.count_nonzero(values[~np.array(self.held)]) == 1)

    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(self.size), np.ones(self.size)


class Ordered(Coupled):
    """Log gaps lead away from the outer held elements, and gaps between two held ones share the distance."""

    requirement = "strictly increasing"

    def contains(self, values: np.ndarray) -> bool:
        return bool(np.all(np.diff(values) > 0))

    def admits(self, values: np.ndarray) -> bool:
        return self.contains(values[np.array(self.held)])

    def unconstrain(self, start: Array) -> Array:
        xp = namespace(start)
        gaps, posts = xp.diff(start), np.flatnonzero(self.held)
        if not posts.size:
            return xp.concatenate([start[:1], xp.log(gaps)])
        between = [_stick_logits(gaps[a:b]) for a, b in pairwise(posts)]
        return xp.concatenate([xp.log(gaps[: posts[0]]), *between, xp.log(gaps[posts[-1] :])])

    def constrain(self, free: Array, values: Array) -> Array:
        xp, posts = namespace(free, values), np.flatnonzero(self.held)
        if not posts.size:
            return xp.cumsum(xp.concatenate([free[:1], xp.exp(free[1:])]))
        parts = [values[posts[0]] - xp.cumsum(xp.exp(free[: posts[0]])[::-1])[::-1]]
        for passed, (a, b) in enumerate(pairwise(posts)):
            shares = xp.cumsum(_break_stick(free[a - passed : b - passed - 1]))[:-1]
            parts += [values[a : a + 1], values[a] + (values[b] - values[a]) * shares]
        last = values[posts[-1] : posts[-1] + 1]
        return xp.concatenate([*parts, last, last + xp.cumsum(xp.exp(free[posts[-1] + 1 - posts.size :]))])

    def logarithmic(self) -> np.ndarray:
        return np.arange(self.held.count(False)) >= (not any(self.held))

    def on_edge(self, values: np.ndarray) -> np.ndarray:
        tied = np.diff(values) <= 0
        return np.append(tied, False) | np.append(False, tied)


class PositiveDefinite(Coupled):
    """A Cholesky factor with a log diagonal. A held element decides the entry in its place."""

    axes = 2
    requirement = "symmetric and positive definite"

    def __init__(self, held: Held) -> None:
        super().__init__(held)
        self.order = round(len(held) ** 0.5)
        self._held = np.reshape(held, (self.order, self.order))
        self._free = np.tri(self.order, dtype=bool) & ~self._held
        self._diagonal = np.eye(self.order, dtype=bool)
        # In a row whose variance is held, a coordinate is the atanh of a partial correlation.
        self._correlation = self._held.diagonal()[:, None] & ~self._diagonal

    def contains(self, values: np.ndarray) -> bool:
        matrix = values.reshape(self.order, self.order)
        if not np.all(matrix.diagonal() > 0):
            return False
        matrix = _correlations(matrix)
        return bool(np.allclose(matrix, matrix.T, rtol=0, atol=1e-8) and np.linalg.eigvalsh(matrix)[0] > 1e-15)

    def admits(self, values: np.ndarray) -> bool:
        with np.errstate(all="ignore"):
            return self.contains(self.constrain(np.zeros(self._free.sum()), values))

    def unconstrain(self, start: Array) -> Array:
        xp = namespace(start)
        factor = xp.linalg.cholesky(start.reshape(self.order, self.order))
        room = xp.sqrt(xp.cumsum(factor[:, ::-1] ** 2, axis=1)[:, ::-1] + ~self._free)
        free = xp.where(self._correlation, xp.arctanh(factor / room * self._correlation), factor)
        return xp.where(self._diagonal, xp.log(xp.diagonal(factor)), free)[self._free]

    def constrain(self, free: Array, values: Array) -> Array:
        xp = namespace(free, values)
        target = values.reshape(self.order, self.order)
        entries = xp.concatenate([xp.zeros(1), free])[np.cumsum(self._free).reshape(target.shape) * self._free]
        rows = list(xp.where(self._diagonal, xp.exp(xp.diagonal(entries)), entries))
        for i in np.flatnonzero(np.tril(self._held).any(axis=1)):
            row = xp.zeros(self.order)
            for j in range(i + 1):
                entry = rows[i][j]
                if self._held[i, j] and j < i:
                    entry = (target[i, j] - row @ rows[j]) / rows[j][j]
                elif self._held[i, i]:
                    entry = xp.sqrt(target[i, i] - row @ row) * (xp.tanh(entry) if j < i else 1.0)
                row = xp.where(self._diagonal[j], entry, row)
            rows[i] = row
        factor = xp.stack(rows)
        matrix = factor @ factor.T
        return xp.where(self._held & xp.isfinite(matrix), target, matrix).ravel()

    def logarithmic(self) -> np.ndarray:
        return (self._diagonal | self._correlation)[self._free]

    def on_edge(self, values: np.ndarray) -> np.ndarray:
        matrix = values.reshape(self.order, self.order)
        vanished = matrix.diagonal() == 0
        eigenvalues, vectors = np.linalg.eigh(_correlations(matrix + np.diag(vanished)))
        involved = np.abs(vectors[:, eigenvalues < 1e-12]).sum(axis=1) > 1e-6
        return (np.outer(involved, involved) | vanished | vanished[:, None]).ravel()

    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        return np.where(self._diagonal, 0.0, -np.inf).ravel(), np.full(self.size, np.inf)


def _correlations(matrix: np.ndarray) -> np.ndarray:
    spread = np.sqrt(matrix.diagonal())
    return matrix / spread / spread[:, None]
