"""Chooses how a likelihood is maximised: with a dense Hessian, with a table concentrated out, or with products."""

from typing import Any

import numpy as np

from mlestat.covariance.kinds import Covariance
from mlestat.engine.lookups import SMALL_TABLE
from mlestat.estimators import effects, products
from mlestat.estimators.common import checked, fit_problem
from mlestat.estimators.likelihood import Likelihood
from mlestat.estimators.penalties import Jeffreys
from mlestat.fitting.large import LargeSolution, suits_many
from mlestat.inputs.parts import PartedData
from mlestat.numerics.limits import MOST_DENSE
from mlestat.results.fit import Fit
from mlestat.results.large import LargeFit
from mlestat.solver.outcome import Cause


def fit_likelihood(problem: Likelihood, covariance: Covariance, by: Any, strict: bool, starts: Any, solver: Any) -> Fit:
    many = problem.parameters.values.size > SMALL_TABLE and suits_many(covariance)
    single = by is None and starts is None and not (problem.data.is_traced or isinstance(problem.data, PartedData))
    if many and single and not isinstance(problem.penalty, Jeffreys):
        with np.errstate(all="ignore"):
            solution = _solve_large(problem, covariance, solver)
        if solution is not None:
            return checked(LargeFit.of(solution), solution, strict)
    return fit_problem(problem, covariance, by, strict, starts, solver)


def _solve_large(problem: Likelihood, covariance: Covariance, solver: Any) -> LargeSolution | None:
    """None where the dense Hessian is the best way. Its diagnosis also knows kinks and walls among the effects."""
    is_small = problem.parameters.values.size <= MOST_DENSE
    if (reduced := effects.concentrate(problem)) is not None:
        solution = effects.solve(problem, reduced, covariance, solver)
        if solution is not None and not (is_small and solution.outcome.cause in (Cause.KINK, Cause.UNKNOWN)):
            return solution
    return None if is_small else products.solve(problem, covariance, solver)
