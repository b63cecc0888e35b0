"""Replaces the rows by a handful with the same mean and scatter, for a function that is affine in its features.

That covers exponential families and moment estimators, whose cost then no longer depends on the number of rows.
"""

from collections.abc import Sequence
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

CANCELLATION = (
    "Rounding has destroyed the answer: the statistic is so far from zero, for its spread, that its "
    "elements cancel, as x and x squared do at a mean of 1e9. Subtract a constant from the data first."
)


class Reduction(NamedTuple):
    data: Data
    cancels: bool  # the features are so far from zero that rounding has swallowed what sets them apart


class _Scatter(NamedTuple):
    mass: float
    mean: np.ndarray
    scatter: np.ndarray


def to_features(graph: Graph) -> Graph:
    features = linearity.features(graph)
    join = lambda *values: jnp.concatenate([value.ravel() for value in values])
    return replace(graph, output=derive(join, *features, shape=[sum(node.size for node in features)]))


def from_features(graph: Graph) -> Graph:
    return replace(graph, columns=dict(enumerate(linearity.features(graph))))


def reduce(function: Any, features: Sequence[Node]) -> Reduction | None:
    """`function` gives each row's features. None if any is not finite."""
    mean, covariance = mean_and_covariance(function)
    if not np.isfinite(covariance).all():
        return None
    spread, eigenvalues, vectors = _correlations(covariance)
    steps = (vectors * np.sqrt(np.maximum(eigenvalues, 0) * mean.size)).T * spread
    rows = np.split(np.vstack([mean + steps, mean - steps]), np.cumsum([node.size for node in features])[:-1], axis=1)
    data = Data.read([part.reshape(len(part), *node.shape).copy() for part, node in zip(rows, features)])
    frequencies = np.full(data.rows, function.data.nobs / data.rows)
    return Reduction(data.with_factors(frequencies, None), cancels(mean, covariance))


def mean_and_covariance(function: Any) -> tuple[np.ndarray, np.ndarray]:
    """Of the vector that a function gives for each row, whatever the parameters, in one pass."""
    with np.errstate(all="ignore"):
        summaries = function.data.gather(lambda: fold(_merge, map(_summarise, function.parts()), None), "reduction")
        summary = fold(_merge, filter(None, summaries), None)
        assert summary is not None
        return summary.mean, summary.scatter / summary.mass


def cancels(mean: np.ndarray, covariance: np.ndarray) -> bool:
    spread, eigenvalues, vectors = _correlations(covariance)
    collinear = np.linalg.norm(vectors[:, eigenvalues < _SINGULAR], axis=1) > 0.01
    return bool((collinear & (spread > 0) & (np.abs(mean) > _FAR * spread)).any())


def _correlations(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The standard deviations, and the eigenvalues and eigenvectors of the correlation matrix."""
    spread = np.sqrt(np.maximum(covariance.diagonal(), 0))
    scale = np.where(spread > 0, spread, 1.0)
    return spread, *np.linalg.eigh(covariance / scale / scale[:, None])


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


def _merge(one: _Scatter | None, other: _Scatter) -> _Scatter | None:
    if one is None:
        return other
    mass, gap = one.mass + other.mass, other.mean - one.mean
    between = np.outer(gap, gap) * one.mass * other.mass / mass
    return _Scatter(mass, one.mean + gap * other.mass / mass, one.scatter + other.scatter + between)
