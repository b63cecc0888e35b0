"""The steps that all estimators share, before and after the search."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from mlestat.engine.mistakes import ONE_ROW
from mlestat.engine.rows import RowFunction
from mlestat.engine.tracing import trace
from mlestat.errors import EstimationError, InputError
from mlestat.inference.covariances import Covariance
from mlestat.inference.problem import Problem
from mlestat.inputs.data import Data
from mlestat.inputs.layout import Layout
from mlestat.precision import require_float64
from mlestat.results.fit import Fit
from mlestat.solver import search
from mlestat.solver.outcome import Outcome


def bind(
    function: Callable[[Any, Any], Any],
    role: str,
    layout: Layout,
    data: Any,
    frequencies: Any,
    weights: Any,
    missing: str,
) -> RowFunction:
    """Trace a function of one row, and check the columns that it reads."""
    require_float64()
    rows = Data.read(data)
    traced = trace(function, layout, rows, role)
    read = list(traced.program.graph.columns)
    if not read and rows.length > 1:
        raise InputError(f"{role} does not use its row. Does it read the data from a closure? {ONE_ROW}")
    return RowFunction(traced, rows.prepare(read, frequencies, weights, missing))


def solve(problem: Problem, starts: Any = None) -> tuple[Outcome, tuple[Outcome, ...]]:
    """The best outcome over the starts, and the other maxima."""
    parameters, objective = problem.parameters, problem.objective
    if starts is None:
        starts = 1
    if isinstance(starts, bool) or not (
        isinstance(starts, list | tuple) or (isinstance(starts, Integral) and int(starts) > 0)
    ):
        raise InputError(f"starts must be a positive count, or a list of starts shaped like init, not {starts!r}.")
    further: Any = [] if isinstance(starts, Integral) else [parameters.coordinates_of(start) for start in starts]
    outcomes = list(search.from_starts(objective, [parameters.start, *further]))
    if isinstance(starts, Integral) and starts != 1 and outcomes:
        further = search.scatter(parameters.start, outcomes[0], parameters.logarithmic, int(starts) - 1)
        outcomes += search.from_starts(objective, further)
    if not outcomes:
        with np.errstate(all="ignore"):
            raise InputError(problem.explain_invalid_start(parameters.natural(parameters.start)))
    if len(outcomes) == 1:
        return outcomes[0], ()
    best, *others = search.rank(outcomes)
    return replace(best, iterations=sum(outcome.iterations for outcome in outcomes)), tuple(others)


def deliver(
    problem: Problem, outcome: Outcome, covariance: Covariance, strict: bool, others: tuple[Outcome, ...] = ()
) -> Fit:
    fit = Fit.assemble(problem, outcome, covariance, others)
    problem.function.release()
    if strict and not fit.ok:
        raise EstimationError(f"{fit.status}: {fit.message}", fit)
    return fit
