"""One fit, driven from the host, with a diagnosis wherever there is no certificate."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from mlestat.covariance.kinds import Covariance
from mlestat.errors import InputError
from mlestat.fitting.problem import Problem, Solution
from mlestat.solver import search
from mlestat.solver.first_stage import first_stage


def solve(
    problem: Problem, covariance: Covariance, starts: Any = None, start: np.ndarray | None = None, solver: Any = None
) -> Solution:
    """The best outcome over the starts, with the other maxima."""
    start = problem.start() if start is None else start
    if (solution := attempt(problem, covariance, starts, start, solver)) is None:
        with np.errstate(all="ignore"):
            raise InputError(problem.explain_invalid_start(problem.parameters.natural(start)))
    return solution


def attempt(problem: Problem, covariance: Covariance, starts: Any, start: np.ndarray, solver: Any) -> Solution | None:
    """None if no start is valid."""
    count, further = _read_starts(starts)
    parameters, steps = problem.parameters, 0
    with np.errstate(all="ignore"):
        if (prepared := problem.prepare(start, None)) is None:
            return None
        problem, first = problem.settled(prepared[0]), prepared[1]
        if solver is not None:
            first, steps = first_stage(solver, problem.objective, problem.criterion.rows, first)
        if not (outcomes := search.from_starts(problem.objective, [first, *map(parameters.coordinates_of, further)])):
            return None
        if count > 1:
            scattered = search.scatter(start, outcomes[0], parameters.logarithmic, count - 1)
            outcomes += search.from_starts(problem.objective, scattered)
        best, *others = search.rank(outcomes)
        best = problem.judge(replace(best, iterations=steps + sum(outcome.iterations for outcome in outcomes)))
    return Solution(problem, best, covariance, tuple(others))


def _read_starts(starts: Any) -> tuple[int, list[Any]]:
    if isinstance(starts, list | tuple):
        return 1, list(starts)
    if starts is not None and (isinstance(starts, bool) or not isinstance(starts, Integral) or int(starts) < 1):
        raise InputError(f"starts must be a positive count, or a list of starts shaped like init, not {starts!r}.")
    return int(starts or 1), []
