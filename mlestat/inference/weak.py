"""Confidence sets that stay valid when the moments identify a parameter only weakly."""

from itertools import groupby

import numpy as np

from mlestat.errors import InputError
from mlestat.fitting.problem import Solution
from mlestat.inference.nulls import FixedValues
from mlestat.inference.tests import s_test
from mlestat.inference.wald import critical_value
from mlestat.inputs.transforms import Interval

_GRID = np.concatenate([[-1e6, -1e3], 3 * np.tan(np.linspace(-1.55, 1.55, 61)), [1e3, 1e6]])  # in standard errors


def confidence_set(solution: Solution, name: str, level: float) -> list[tuple[float, float]]:
    """The values that the S test does not reject. They are looked for on a grid, and their ends are then refined."""
    from scipy.optimize import brentq

    critical_value(level)
    parameters = solution.problem.parameters
    position = parameters.layout.find(name, "name").ravel()
    if position.size != 1 or parameters.held[position[0]]:
        raise InputError(f"A confidence set is for one free element, which {name!r} is not.")
    scale = Interval(parameters.lower[position], parameters.upper[position])
    centre = scale.unconstrain(solution.natural[position])
    error = np.linalg.norm(solution.basis[position]) / scale.expand(centre)[1]
    if not error > 0:
        raise InputError(f'{name} has no standard error by which to search. Test values with method="s".')
    grid = _GRID[np.abs(_GRID * error) < 30] if scale.logarithmic[0] else _GRID
    value_at = lambda steps: scale.expand(centre + steps * error)[0]

    def margin(steps: float) -> float:
        null = FixedValues(position, value_at(steps), np.zeros(1), f"{name} held")
        return float(s_test(null, solution).pvalue) - (1 - level)

    def end(inside: int, outside: int, edge: np.ndarray) -> float:
        found = value_at(brentq(margin, grid[inside], grid[outside], xtol=1e-8)) if 0 <= outside < grid.size else edge
        return float(found[0])

    verdicts = {}
    for steps in grid:
        try:
            verdicts[steps] = margin(steps) > 0
        except InputError:  # far out the moments may overflow, and the last verdict then stands for the rest
            if abs(steps) < 10:
                raise
    grid = np.array(list(verdicts))
    runs = [list(run) for kept, run in groupby(range(grid.size), lambda i: verdicts[grid[i]]) if kept]
    return [(end(run[0], run[0] - 1, scale.lower), end(run[-1], run[-1] + 1, scale.upper)) for run in runs]
