"""A fitted family against its data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from mlestat.errors import InputError
from mlestat.results.plots import canvas
from mlestat.results.plots.canvas import Axes
from mlestat.results.plots.histogram import draw_histogram

_MOST_POINTS = 1000
_MOST_MASSES = 100  # drawn as separate dots


class Sample(NamedTuple):
    family: Any
    name: str
    values: np.ndarray
    weights: np.ndarray
    size: int
    is_discrete: bool


def plot_density(fit: Any, ax: Axes) -> Axes:
    sample = _sample(fit, "density")
    ax = canvas.axes(ax, sample.name, "probability" if sample.is_discrete else "density")
    edges = draw_histogram(ax, sample.values, sample.weights, "data", sample.is_discrete)
    if sample.is_discrete:
        points = np.unique(np.linspace(edges[0] + 0.5, edges[-1] - 0.5, 400).round())
        canvas.whole_ticks(ax.xaxis)
    else:
        points = np.linspace(edges[0], edges[-1], 400)
    style = {"marker": "o", "markersize": 3.5, "linewidth": 0.6} if points.size <= _MOST_MASSES else {}
    heights, highest = np.exp(sample.family.logpdf(fit.params, points)), ax.dataLim.ymax
    ax.plot(points, heights, label="fitted", **canvas.THEORY | {"linestyle": "-"} | style)
    if not sample.is_discrete and np.nanmax(heights) > 2 * highest:  # a pole would flatten all else
        ax.set_ylim(0, 2 * highest)
    canvas.legend(ax)
    return ax


def plot_quantiles(fit: Any, ax: Axes) -> Axes:
    """The quantiles of the data at (i - 1/2) / n, against those of the fitted distribution."""
    sample = _sample(fit, "qq")
    if not hasattr(sample.family, "logcdf"):
        raise InputError("A plot of kind 'qq' needs a distribution function, which only built-in families have.")
    ranks = np.arange(sample.size) if sample.size <= _MOST_POINTS else _thinned(sample.size)
    shares = (ranks + 0.5) / sample.size
    observed = np.quantile(sample.values, shares, weights=sample.weights, method="inverted_cdf")
    snap = np.floor if sample.is_discrete else np.asarray
    logcdf = jax.jit(lambda points: sample.family.logcdf(fit.params, points))
    fitted = snap(_invert(lambda points: np.asarray(logcdf(snap(points))), np.log(shares)))

    ax = canvas.axes(ax, "fitted quantile", f"quantile of {sample.name}", 4.2)
    pairs, areas = np.column_stack([fitted, observed]), np.full(shares.size, 12.0)
    if sample.is_discrete:  # ties would hide each other, so a dot's area shows its share of the data
        pairs, which = np.unique(pairs, axis=0, return_inverse=True)
        masses = np.bincount(which.ravel(), np.gradient(shares))
        areas = 6 + 120 * masses / masses.max()
        canvas.whole_ticks(ax.xaxis)
        canvas.whole_ticks(ax.yaxis)
    ax.scatter(*pairs.T, s=areas, linewidths=0, **canvas.FOUND)
    ax.axline((np.median(observed),) * 2, slope=1, **canvas.THEORY)
    return ax


def _sample(fit: Any, kind: str) -> Sample:
    request = f"A plot of kind {kind!r}"
    problem = fit._solution(request).problem
    if (family := getattr(problem, "family", None)) is None:
        raise InputError(f"{request} needs a distribution, so it is for the result of family.fit(data).")
    fit._require_ok(request)
    data = problem.data
    data.require_in_memory(request)
    data.require_unchanged()
    column, *others = (data.columns[position] for position in problem.function.program.graph.columns)
    if others or len(column.shape) > 1:
        raise InputError(f"{request} is for one plain number in each row.")
    values = np.asarray(data.select(column.values), float)
    weights = data.factors * np.ones(values.size)
    return Sample(family, column.name, family.unwrap(fit.params, values), weights, data.nobs, family.is_discrete)


def _thinned(size: int) -> np.ndarray:
    """Ranks that are dense in the tails, where points stand apart."""
    lower = np.geomspace(1, size / 2, _MOST_POINTS // 2).round() - 1
    return np.union1d(lower, size - 1 - lower)


def _invert(rising: Callable[[np.ndarray], np.ndarray], goals: np.ndarray) -> np.ndarray:
    """The least points at which a function reaches its goals, by bisection over all floats in their order."""
    number = lambda ranks: np.sign(ranks) * np.abs(ranks).view(float)
    upper = np.full(goals.size, 1e100).view(np.int64)
    lower = -upper
    for _ in range(64):
        middle = (lower >> 1) + (upper >> 1) + (lower & upper & 1)
        reached = rising(number(middle)) >= goals
        lower, upper = np.where(reached, lower, middle), np.where(reached, middle, upper)
    return number(upper)
