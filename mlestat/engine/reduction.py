"""Replaces the rows by a handful with the same mean and scatter, for a function that is affine in its features.

That covers exponential families and moment estimators, whose cost then no longer depends on the number of rows.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce as fold
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mlestat.engine import kernels, linearity
from mlestat.engine.graph import Graph, Node, derive
from mlestat.inputs.data import Data
from mlestat.numerics.arrays import Array

_SINGULAR = 1e-11  # an eigenvalue of the features' correlations that leaves five digits
_FAR = 1e3  # a mean of this many standard deviations can be the cause of it
_UNDERFLOW = 1e-200  # a smaller sum of squared weights may have lost digits

CANCELLATION = (
    "Rounding has destroyed the answer: the statistic is so far from zero, for its spread, that its "
    "elements cancel, as x and x squared do at a mean of 1e9. Subtract a constant from the data first."
)


class Reduction(NamedTuple):
    data: Data
    cancels: bool  # the features are so far from zero that rounding has swallowed what sets them apart
    squared: Data | None = None  # the same under squared sampling weights, where that saves reading a stream again


class _Scatter(NamedTuple):
    mass: float
    mean: np.ndarray
    scatter: np.ndarray

    @property
    def covariance(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.scatter / self.mass


def to_features(graph: Graph) -> Graph:
    features = linearity.features(graph)
    join = lambda *values: jnp.concatenate([value.ravel() for value in values])
    return replace(graph, output=derive(join, *features, shape=[sum(node.size for node in features)]))


def from_features(graph: Graph) -> Graph:
    return replace(graph, columns=dict(enumerate(linearity.features(graph))))


def reduce(function: Any, features: Sequence[Node]) -> Reduction | None:
    """`function` gives each row's features. None if any is not finite."""
    data = function.data
    summary, *others = _summaries(function, with_squares=data.is_streamed and data.weights is not None)
    if not np.isfinite(summary.covariance).all():
        return None
    reduction = Reduction(_stand_in(summary, features, data.nobs), cancels(summary.mean, summary.covariance))
    if others and (squared := others[0]).mass > _UNDERFLOW and np.isfinite(squared.covariance).all():
        return reduction._replace(squared=_stand_in(squared, features, squared.mass / (summary.mass / data.nobs) ** 2))
    return reduction


def mean_and_covariance(function: Any) -> tuple[np.ndarray, np.ndarray]:
    """Of the vector that a function gives for each row, whatever the parameters, in one pass."""
    (summary,) = _summaries(function, with_squares=False)
    return summary.mean, summary.covariance


def cancels(mean: np.ndarray, covariance: np.ndarray) -> bool:
    spread, eigenvalues, vectors = _correlations(covariance)
    collinear = np.linalg.norm(vectors[:, eigenvalues < _SINGULAR], axis=1) > 0.01
    return bool((collinear & (spread > 0) & (np.abs(mean) > _FAR * spread)).any())


def _correlations(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The standard deviations, and the eigenvalues and eigenvectors of the correlation matrix."""
    spread = np.sqrt(np.maximum(covariance.diagonal(), 0))
    scale = np.where(spread > 0, spread, 1.0)
    return spread, *np.linalg.eigh(covariance / scale / scale[:, None])


def _stand_in(summary: _Scatter, features: Sequence[Node], count: float) -> Data:
    """Rows with this mean and covariance, whose frequencies add up to `count`."""
    mean, (spread, eigenvalues, vectors) = summary.mean, _correlations(summary.covariance)
    steps = (vectors * np.sqrt(np.maximum(eigenvalues, 0) * mean.size)).T * spread
    rows = np.split(np.vstack([mean + steps, mean - steps]), np.cumsum([node.size for node in features])[:-1], axis=1)
    data = Data.read([part.reshape(len(part), *node.shape).copy() for part, node in zip(rows, features)])
    return data.with_factors(np.full(data.rows, count / data.rows), None)


def _summaries(function: Any, with_squares: bool) -> list[_Scatter]:
    """From one pass: under the sampling weights, at any scale, and if asked under their squares too."""

    def summarise(part: Any) -> list[_Scatter]:
        squared = [part.on(replace(part.data, weights=part.data.weights**2))] if with_squares else []
        return [_summarise(each) for each in (part, *squared)]

    with np.errstate(all="ignore"):
        own = lambda: _merge_all(map(summarise, function.parts(needs_scale=False)))
        return _merge_all(function.data.gather(own, "reduction"))


def _summarise(part: Any) -> _Scatter:
    """Sums are taken about the first row, so that a large mean costs no digits and a constant stays exact."""
    data, graph = part.data, part.program.graph
    anywhere = np.zeros(sum(leaf.size for leaf in graph.leaves))
    first = part.on(replace(data, kept=np.zeros(1, int) if data.kept is None else data.kept[:1], weights=None))
    first.data = replace(first.data, frequencies=None)
    origin = first.sum(_sums, anywhere, np.zeros(graph.output.size))[0]
    total, products = part.sum(_sums, anywhere, origin)
    shift = total / data.mass
    return _Scatter(data.mass, origin + shift, products - np.outer(total, shift))


def _sums(rows: kernels.Rows, parameters: Array, origin: Array) -> tuple[Array, Array]:
    values = (kernels.values(rows, parameters) - origin).T
    weighted = values * rows.weights
    return weighted.sum(axis=1), weighted @ values.T


def _merge_all(summaries: Iterable[list[_Scatter]]) -> list[_Scatter]:
    """An empty list stands for a process with no rows."""
    return fold(lambda one, other: list(map(_merge, one, other)) or one or other, summaries, [])


def _merge(one: _Scatter, other: _Scatter) -> _Scatter:
    mass, gap = one.mass + other.mass, other.mean - one.mean
    share = np.divide(other.mass, mass)
    between = np.outer(gap, gap) * one.mass * share
    return _Scatter(mass, one.mean + gap * share, one.scatter + other.scatter + between)
