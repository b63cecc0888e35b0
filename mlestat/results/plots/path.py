"""The steps of the solver. A fit stores none, so they are taken again."""

from typing import Any

import numpy as np

from mlestat.errors import InputError
from mlestat.fitting.problem import Problem
from mlestat.results.plots import canvas
from mlestat.results.plots.canvas import Axes, Names
from mlestat.solver.ascent import climb
from mlestat.solver.newton import Strategy

_STEPS = canvas.FOUND | {"marker": "o", "markersize": 3.5, "linewidth": 1.2, "label": "steps"}
_MOST_ROWS = 100_000  # for contours, which take a pass over the rows at each point of a grid


def plot_path(fit: Any, names: Names, ax: Axes) -> Axes:
    """How far the criterion is from its highest value at each step; or the values of one or two elements."""
    solution, held = fit._solution("The solver's path"), fit._description.held
    positions = canvas.choose(fit._description.layout, names, ~held)
    if names is not None and positions.size > 2:
        raise InputError(f"A path is of the criterion, or of one or two elements, not of {positions.size}.")
    with solution.problem.revisited() as problem:
        points, values = _retrace(problem)
        if names is None:
            return _plot_gaps(values, solution.outcome.value, problem.criterion_name, ax)
        labels = [fit.names[at] for at in positions]
        if positions.size == 1:
            ax = canvas.axes(ax, "step", labels[0])
            ax.plot(points[:, positions[0]], **_STEPS)
            canvas.whole_ticks(ax.xaxis)
            return ax
        ax = canvas.axes(ax, labels[0], labels[1], 4.2)
        ax.plot(*points[:, positions].T, **_STEPS)
        ax.plot(*points[0, positions], "s", label="start", **canvas.FOUND)
        if fit.ok:
            ax.plot(*fit._vector[positions], **canvas.ESTIMATE)
        if set(positions) == set(np.flatnonzero(~held)) and problem.parameters.size == 2:
            _draw_contours(ax, problem, positions)
    canvas.legend(ax)
    return ax


def _retrace(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    objective, start = problem.objective, np.asarray(problem.start())
    first = objective.evaluate(start)
    ascent = climb(objective.evaluate, start, Strategy(), objective.unit(first), first)
    if ascent is None:
        raise InputError("The criterion is not finite at the start, so no path leads from it. Give another init.")
    points = [problem.parameters.natural(step.point) for step in ascent.trail]
    return np.array(points), np.array([step.value for step in ascent.trail])


def _plot_gaps(values: np.ndarray, reached: float, name: str, ax: Axes) -> Axes:
    ax = canvas.axes(ax, "step", f"{name} short of its highest")
    gaps = max(reached, values.max()) - values
    ax.plot(gaps, clip_on=False, **_STEPS)
    # Logarithmic down to rounding, so that the last step can be at zero.
    ax.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(1e-12 * max(np.abs(values[-1]), 1))))
    ax.set_ylim(0, 5 * gaps.max() or 1)
    ax.yaxis.get_major_locator().set_params(numticks=8)
    canvas.whole_ticks(ax.xaxis)
    return ax


def _draw_contours(ax: Axes, problem: Problem, positions: np.ndarray) -> None:
    """Of a criterion that has only these two elements."""
    if problem.data.rows > _MOST_ROWS:
        return
    ax.margins(0.2)
    parameters = problem.parameters
    grid = np.meshgrid(*(np.linspace(low, high, 41) for low, high in (ax.get_xlim(), ax.get_ylim())))
    points = np.tile(parameters.values, (grid[0].size, 1))
    points[:, positions] = np.reshape(grid, (2, -1)).T
    allowed = ((parameters.lower < points) & (points < parameters.upper))[:, positions].all(axis=1)
    values = np.ma.masked_invalid([problem.criterion.value(at) if ok else np.nan for at, ok in zip(points, allowed)])
    if values.count():
        levels = np.unique(np.quantile(values.compressed(), 1 - np.linspace(0.12, 0.95, 8) ** 2))
        ax.contour(*grid, values.reshape(grid[0].shape), levels, colors="0.8", linewidths=0.7, linestyles="-", zorder=0)
