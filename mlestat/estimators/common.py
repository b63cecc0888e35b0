"""From a problem to the result that the user gets, in whichever way the call requires."""

from typing import Any

from mlestat.covariance.kinds import Covariance
from mlestat.errors import EstimationError, InputError
from mlestat.fitting import host, traced
from mlestat.fitting.groups import Groups
from mlestat.fitting.problem import Problem, Solution
from mlestat.inputs.parameters import Parameters
from mlestat.numerics.limits import require_room
from mlestat.results.fit import Fit
from mlestat.results.grouped import GroupedFit

_MANY = (
    "ml.mle avoids it for one fit of rows in memory (not an ml.Stream, several processes or by=), outside jit, vmap "
    'and grad, without starts=, and with cov="observed", "sandwich" or ml.cluster.'
)


def require_hessian_room(parameters: Parameters) -> None:
    require_room("The Hessian of this fit", parameters.values.size, parameters.values.size, _MANY)


def fit_problem(
    problem: Problem, covariance: Covariance, by: Any, strict: bool, starts: Any = None, solver: Any = None
) -> Fit:
    require_hessian_room(problem.parameters)
    problem.check(covariance)
    for name, option in (("starts", starts), ("solver", solver)):
        if option is not None and (by is not None or problem.data.is_traced):
            raise InputError(f"{name}= is for a single fit: it cannot be used with by=, or under jit, vmap or grad.")
    if by is not None:
        return GroupedFit.solve(Groups(problem, covariance, by))
    if problem.data.is_traced:
        return Fit.assemble(*traced.solve(problem, covariance))
    solution = host.solve(problem, covariance, starts, solver=solver)
    return checked(Fit.assemble(solution), solution, strict)


def checked(fit: Fit, solution: Solution, strict: bool) -> Fit:
    solution.problem.release()
    if strict and not fit.ok:
        raise EstimationError(f"{fit.status}: {fit.message}", fit)
    return fit
