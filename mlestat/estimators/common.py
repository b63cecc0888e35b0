"""From a problem to the result that the user gets, in whichever way the call requires."""

from typing import Any

from mlestat.covariance.kinds import Covariance
from mlestat.errors import EstimationError, InputError
from mlestat.fitting import host, traced
from mlestat.fitting.groups import Groups
from mlestat.fitting.problem import Problem
from mlestat.results.fit import Fit
from mlestat.results.grouped import GroupedFit


def fit_problem(problem: Problem, covariance: Covariance, by: Any, strict: bool, starts: Any = None) -> Fit:
    problem.check(covariance)
    if starts is not None and (by is not None or problem.data.is_traced):
        raise InputError("starts= is for a single fit: it cannot be used with by=, or under jit, vmap or grad.")
    if by is not None:
        return GroupedFit.solve(Groups(problem, covariance, by))
    if problem.data.is_traced:
        return Fit.assemble(*traced.solve(problem, covariance))
    solution = host.solve(problem, covariance, starts)
    fit = Fit.assemble(solution)
    solution.problem.release()
    if strict and not fit.ok:
        raise EstimationError(f"{fit.status}: {fit.message}", fit)
    return fit
