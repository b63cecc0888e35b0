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
_FEW = 6


class Reduction(NamedTuple):
    data: Data
    cancels: bool  # the features are so far from zero that rounding has swallowed what sets them apart


class _Scatter(NamedTuple):
    nobs: float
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
    with np.errstate(all="ignore"):
        summaries = function.data.gather(lambda: fold(_merge, map(_summarise, function.parts()), None), "reduction")
        summary = fold(_merge, filter(None, summaries), None)
    assert summary is not None
    count, mass, mean, scatter = summary
    if not np.isfinite(scatter).all():
        return None
    spread = np.sqrt(np.maximum(scatter.diagonal(), 0) / mass)
    varies = spread > 0
    scale = np.where(varies, spread, 1.0)
    eigenvalues, vectors = np.linalg.eigh(scatter / mass / scale / scale[:, None])
    steps = (vectors * np.sqrt(np.maximum(eigenvalues, 0) * mean.size)).T * spread
    rows = np.split(np.vstack([mean + steps, mean - steps]), np.cumsum([node.size for node in features])[:-1], axis=1)
    data = Data.read([part.reshape(len(part), *node.shape).copy() for part, node in zip(rows, features)])
    collinear = np.linalg.norm(vectors[:, eigenvalues < _SINGULAR], axis=1) > 0.01
    cancels = (collinear & varies & (np.abs(mean) > _FAR * spread)).any()
    return Reduction(data.with_factors(np.full(data.rows, count / data.rows), None), bool(cancels))


def _summarise(part: Any) -> _Scatter:
    """Sums are taken about the first row, so that a large mean costs no digits and a constant stays exact."""
    data, graph = part.data, part.program.graph
    anywhere = np.zeros(sum(leaf.size for leaf in graph.leaves))
    first = part.on(replace(data, kept=np.zeros(1, int) if data.kept is None else data.kept[:1], weights=None))
    first.data = replace(first.data, frequencies=None)
    origin = first.sum(_sums, anywhere, np.zeros(graph.output.size))[0]
    total, products = part.sum(_sums, anywhere, origin)
    shift = total / data.mass
    return _Scatter(data.nobs, data.mass, origin + shift, products - np.outer(total, shift))


def _sums(rows: kernels.Rows, parameters: Array, origin: Array) -> tuple[Array, Array]:
    values = (kernels.values(rows, parameters) - origin).T
    weighted = values * rows.weights
    return weighted.sum(axis=1), weighted @ values.T


def _merge(one: _Scatter | None, other: _Scatter) -> _Scatter | None:
    if one is None:
        return other
    mass, gap = one.mass + other.mass, other.mean - one.mean
    between = np.outer(gap, gap) * one.mass * other.mass / mass
    return _Scatter(
        one.nobs + other.nobs, mass, one.mean + gap * other.mass / mass, one.scatter + other.scatter + between
    )
