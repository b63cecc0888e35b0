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


class Reduction(NamedTuple):
    data: Data
    cancels: bool  # the features are so far from zero that rounding has swallowed what sets them apart
    squared: Data | None = None  # the same under squared sampling weights, where that saves reading a stream again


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
    data = function.data
    saves_reads = data.is_streamed and data.weights is not None

    def summarise(part: Any) -> list[_Scatter]:
        if not saves_reads:
            return [_summarise(part)]
        return [_summarise(part), _summarise(part.on(replace(part.data, weights=part.data.weights**2)))]

    with np.errstate(all="ignore"):
        own = lambda: _merge_all(map(summarise, function.parts(needs_scale=False)))
        summary, *others = _merge_all(data.gather(own, "reduction"))
    if not np.isfinite(summary.scatter).all():
        return None
    reduction = Reduction(*_stand_in(summary, features, summary.nobs))
    if others and (squared := others[0]).mass > _UNDERFLOW and np.isfinite(squared.scatter).all():
        count = squared.mass / (summary.mass / summary.nobs) ** 2
        return reduction._replace(squared=_stand_in(squared, features, count)[0])
    return reduction


def _stand_in(summary: _Scatter, features: Sequence[Node], count: float) -> tuple[Data, bool]:
    """Rows with this mean and scatter, whose frequencies add up to `count`; and whether the features cancel."""
    _, mass, mean, scatter = summary
    spread = np.sqrt(np.maximum(scatter.diagonal(), 0) / mass)
    varies = spread > 0
    scale = np.where(varies, spread, 1.0)
    eigenvalues, vectors = np.linalg.eigh(scatter / mass / scale / scale[:, None])
    steps = (vectors * np.sqrt(np.maximum(eigenvalues, 0) * mean.size)).T * spread
    rows = np.split(np.vstack([mean + steps, mean - steps]), np.cumsum([node.size for node in features])[:-1], axis=1)
    data = Data.read([part.reshape(len(part), *node.shape).copy() for part, node in zip(rows, features)])
    collinear = np.linalg.norm(vectors[:, eigenvalues < _SINGULAR], axis=1) > 0.01
    cancels = (collinear & varies & (np.abs(mean) > _FAR * spread)).any()
    return data.with_factors(np.full(data.rows, count / data.rows), None), bool(cancels)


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


def _merge_all(summaries: Iterable[list[_Scatter]]) -> list[_Scatter]:
    """An empty list stands for a process with no rows."""
    return fold(lambda one, other: list(map(_merge, one, other)) or one or other, summaries, [])


def _merge(one: _Scatter, other: _Scatter) -> _Scatter:
    mass, gap = one.mass + other.mass, other.mean - one.mean
    share = np.divide(other.mass, mass)
    between = np.outer(gap, gap) * one.mass * share
    return _Scatter(one.nobs + other.nobs, mass, one.mean + gap * share, one.scatter + other.scatter + between)
