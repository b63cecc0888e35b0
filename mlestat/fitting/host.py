"""One fit, driven from the host, with a diagnosis wherever there is no certificate."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from mlestat.covariance.kinds import Covariance
from mlestat.errors import InputError
from mlestat.fitting.problem import Problem, Solution
from mlestat.solver import search


def solve(problem: Problem, covariance: Covariance, starts: Any = None, start: np.ndarray | None = None) -> Solution:
    """The best outcome over the starts, with the other maxima."""
    count, further = _read_starts(starts)
    parameters, start = problem.parameters, problem.start() if start is None else start
    outcomes = []
    with np.errstate(all="ignore"):
        if (prepared := problem.prepare(start, None)) is not None:
            problem = problem.settled(prepared[0])
            outcomes = search.from_starts(problem.objective, [prepared[1], *map(parameters.coordinates_of, further)])
        if not outcomes:
            raise InputError(problem.explain_invalid_start(parameters.natural(start)))
        if count > 1:
            scattered = search.scatter(start, outcomes[0], parameters.logarithmic, count - 1)
            outcomes += search.from_starts(problem.objective, scattered)
        best, *others = search.rank(outcomes)
        best = problem.judge(replace(best, iterations=sum(outcome.iterations for outcome in outcomes)))
    return Solution(problem, best, covariance, tuple(others))


def _read_starts(starts: Any) -> tuple[int, list[Any]]:
    if isinstance(starts, list | tuple):
        return 1, list(starts)
    if starts is not None and (isinstance(starts, bool) or not isinstance(starts, Integral) or int(starts) < 1):
        raise InputError(f"starts must be a positive count, or a list of starts shaped like init, not {starts!r}.")
    return int(starts or 1), []
