"""Replaces the rows by a handful with the same mean and scatter, for a function that is affine in its features.

That covers exponential families and moment estimators, whose cost then no longer depends on the number of rows.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from functools import reduce as fold
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mlestat.engine import kernels, linearity
from mlestat.engine.graph import Graph, Node, derive, evaluate
from mlestat.inputs.data import Data
from mlestat.numerics.arrays import Array
from mlestat.numerics.logarithms import sum_of_logs

_SINGULAR = 1e-11  # an eigenvalue of the features' correlations that leaves five digits
_FAR = 1e3  # a mean of this many standard deviations can be the cause of it
_UNDERFLOW = 1e-200  # a smaller sum of squared weights may have lost digits
_FEW = 3
_MOST_PASSES = 4
_MANY_ROWS = 1 << 17

CANCELLATION = (
    "Rounding has destroyed the answer: the statistic is so far from zero, for its spread, that its "
    "elements cancel, as x and x squared do at a mean of 1e9. Subtract a constant from the data first."
)


class Reduction(NamedTuple):
    data: Data
    cancels: bool
    squared: Data | None  # the same under squared sampling weights, where that saves reading a stream again


class Scatter(NamedTuple):
    """Of a vector in each row. The mass is the sum of the rows' factors."""

    mass: float
    mean: np.ndarray
    covariance: np.ndarray

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.mean).all() and np.isfinite(self.covariance).all())

    @property
    def cancels(self) -> bool:
        """Whether the elements are so far from zero that rounding has swallowed what sets them apart."""
        spread, eigenvalues, vectors = self._correlations()
        collinear = np.linalg.norm(vectors[:, eigenvalues < _SINGULAR], axis=1) > 0.01
        return bool((collinear & (spread > 0) & (np.abs(self.mean) > _FAR * spread)).any())

    def head(self, size: int) -> "Scatter":
        return Scatter(self.mass, self.mean[:size], self.covariance[:size, :size])

    def stand_in(self, to_columns: Callable[[np.ndarray], Any]) -> Data:
        """Rows with this mass, mean and covariance."""
        spread, eigenvalues, vectors = self._correlations()
        steps = (vectors * np.sqrt(np.maximum(eigenvalues, 0) * self.mean.size)).T * spread
        data = Data.read(to_columns(np.vstack([self.mean + steps, self.mean - steps])))
        return data.with_factors(np.full(data.rows, self.mass / data.rows), None)

    def merged(self, other: "Scatter") -> "Scatter":
        mass, gap = self.mass + other.mass, other.mean - self.mean
        own, share = np.divide([self.mass, other.mass], mass)
        covariance = own * self.covariance + share * other.covariance + np.outer(own * gap, share * gap)
        return Scatter(mass, self.mean + gap * share, covariance)

    def _correlations(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The standard deviations, and the eigenvalues and eigenvectors of the correlation matrix."""
        spread = np.sqrt(np.maximum(self.covariance.diagonal(), 0))
        scale = np.where(spread > 0, spread, 1.0)
        return spread, *np.linalg.eigh(self.covariance / scale / scale[:, None])


def to_features(graph: Graph) -> Graph:
    features = linearity.features(graph)
    join = lambda *values: jnp.concatenate([value.ravel() for value in values])
    return replace(graph, output=derive(join, *features, shape=[sum(node.size for node in features)]))


def from_features(graph: Graph) -> Graph:
    return replace(graph, columns=dict(enumerate(linearity.features(graph))))


def reduce(function: Any, features: Sequence[Node]) -> Reduction | None:
    """`function` gives each row's features. None if any is not finite."""

    def to_columns(rows: np.ndarray) -> list[np.ndarray]:
        parts = np.split(rows, np.cumsum([node.size for node in features])[:-1], axis=1)
        return [part.reshape(len(part), *node.shape).copy() for part, node in zip(parts, features)]

    scatter, squared = scatters(function)
    if not scatter.is_finite:
        return None
    return Reduction(scatter.stand_in(to_columns), scatter.cancels, squared and squared.stand_in(to_columns))


def scatters(function: Any) -> tuple[Scatter, Scatter | None]:
    """Of the vector that a function gives for each row, whatever the parameters, in one pass.

    The second is under squared sampling weights. It is taken only from a stream, to save reading that again.
    """
    data = function.data

    def of_part(part: Any) -> list[Scatter]:
        if not data.is_streamed or data.weights is None:
            return [_scatter(part)]
        return [_scatter(part), _scatter(part.on(replace(part.data, weights=part.data.weights**2)))]

    with np.errstate(all="ignore"):
        own = lambda: _merge_all(map(of_part, function.parts(needs_scale=False)))
        plain, *others = _merge_all(data.gather(own, "reduction"))
    if not (others and (squared := others[0]).mass > _UNDERFLOW and squared.is_finite):
        return plain._replace(mass=data.nobs), None
    return plain._replace(mass=data.nobs), squared._replace(mass=squared.mass / (plain.mass / data.nobs) ** 2)


def mean(function: Any) -> np.ndarray:
    """The first part of `scatters`, for less work."""
    data = function.data
    has_many_alike = data.rows >= _MANY_ROWS and data.frequencies is None and data.weights is None
    return np.array(function.sum(_unweighted_totals if has_many_alike else _totals, anywhere(function))) / data.nobs


def anywhere(function: Any) -> np.ndarray:
    """Parameters for a function that does not depend on them."""
    return np.zeros(sum(leaf.size for leaf in function.program.graph.leaves))


def _scatter(part: Any) -> Scatter:
    """Sums are taken about the first row, so that a large mean costs no digits and a constant stays exact."""
    data, size = part.data, part.program.graph.output.size
    first = replace(data.only(np.zeros(1, int)), frequencies=None, weights=None)
    origin = np.array(part.on(first).sum(_moments, anywhere(part), np.zeros(size))[0])
    for _ in range(_MOST_PASSES):
        sums = part.sum(_moments, anywhere(part), origin)
        shift, products = (np.array(own) / data.mass for own in sums)
        origin, covariance = origin + shift, products - np.outer(shift, shift)
        if not (shift**2 > 100 * covariance.diagonal()).any():  # or that row lay far out, and its distance cancels
            break
    return Scatter(data.mass, origin, covariance)


def _merge_all(lists: Iterable[list[Scatter]]) -> list[Scatter]:
    """An empty list stands for a process with no rows."""
    return fold(lambda one, other: list(map(Scatter.merged, one, other)) or one or other, lists, [])


# These kernels sum a few features one by one, which is up to four times quicker than a matrix product.


def _totals(rows: kernels.Rows, parameters: Array, known: dict[Node, Array] | None = None) -> Any:
    values = rows.each(lambda row: rows.at(parameters, row, known))
    if values.shape[1] > _FEW:
        return values.T @ rows.weights
    return [jnp.sum(values[:, i] * rows.weights) for i in range(values.shape[1])]


def _unweighted_totals(rows: kernels.Rows, parameters: Array) -> Any:
    """Each row takes the tile's mean in place of its own logarithm, wherever that leaves the sums as they are."""
    logarithms, given = linearity.added_logarithms(rows.graph), partial(rows.graph.given, rows.constants, parameters)
    arguments = rows.each(lambda row: evaluate([node.inputs[0] for node in logarithms], given(row)))
    means = [sum_of_logs(jnp.where(rows.weights > 0, values.T, 1.0).T) / rows.weights.sum() for values in arguments]
    return _totals(rows, parameters, dict(zip(logarithms, means)))


def _moments(rows: kernels.Rows, parameters: Array, origin: Array) -> tuple[Any, Any]:
    values = kernels.values(rows, parameters)
    if origin.size > _FEW:
        weighted = (values - origin).T * rows.weights
        return weighted.sum(axis=1), weighted @ (values - origin)
    features = [values[:, i] - origin[i] for i in range(origin.size)]
    weighted = [feature * rows.weights for feature in features]
    product = lambda i, j: jnp.sum(weighted[min(i, j)] * features[max(i, j)])
    return list(map(jnp.sum, weighted)), [[product(i, j) for j in range(origin.size)] for i in range(origin.size)]
