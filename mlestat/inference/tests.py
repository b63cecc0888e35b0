"""Wald, likelihood-ratio and score tests, and the S test for weakly identified moments."""

from dataclasses import replace

import numpy as np

from mlestat.covariance.kinds import Variance
from mlestat.errors import InputError
from mlestat.fitting.problem import Solution
from mlestat.inference.delta import project
from mlestat.inference.hypothesis import TestResult, boundary_test, nearest_in_cone
from mlestat.inference.nulls import FixedValues, Null, Restricted, independent_combinations
from mlestat.inference.profile import require_no_jumps, require_ratio
from mlestat.inference.restraint import drop_from
from mlestat.inputs.layout import listing
from mlestat.numerics.arrays import Array, is_traced, namespace
from mlestat.solver import newton
from mlestat.solver.objective import Criterion
from mlestat.solver.outcome import Cause


def wald_test(null: Null, estimate: Array, variance: Variance) -> TestResult:
    return _quadratic_test(f"Wald test of {null.text}", null, *null.at(estimate), variance)


def require_identified(null: Null, solution: Solution) -> None:
    """A value on an edge can switch off other parameters, as a mixture weight of zero does. Only a refit shows it."""
    try:
        restricted = null.maximise(solution.problem.criterion, solution)
    except InputError:  # unlike the other tests, Wald's can reject a null under which the data are impossible
        return
    if restricted.outcome.cause is Cause.RIDGE:
        raise _irregular(null, restricted, solution)


def score_test(null: Null, solution: Solution) -> TestResult:
    """The Wald test of one Newton step away from the restricted fit, which makes it robust with the covariance."""
    problem, name = solution.problem, f"Score test of {null.text}"
    restricted = _restricted(null, problem.criterion, solution, name)
    natural, basis = restricted.natural, _natural_basis(solution, restricted.natural)
    gaps, jacobian = null.at(natural)
    gradient = np.where(problem.parameters.held, 0, problem.criterion.gradient(natural))
    gaps = gaps + jacobian @ basis @ (gradient @ basis)
    variance = problem.variance(natural, basis, solution.covariance)
    return _noting(_quadratic_test(name, null, gaps, jacobian, variance), restricted, solution)


def ratio_test(null: Null, solution: Solution) -> TestResult:
    require_ratio(solution, "A likelihood-ratio test")
    problem, parameters = solution.problem, solution.problem.parameters
    name = f"{problem.ratio_name} test of {null.text}"
    restricted = _restricted(null, problem.criterion, solution, name)
    statistic = 2 * max(drop_from(solution, restricted.value, restricted.natural), 0.0)
    if isinstance(null, FixedValues):
        df = parameters.size - restricted.outcome.point.size
        statistic *= not np.array_equal(solution.outcome.estimate[null.positions], null.values)
    else:
        df = len(independent_combinations(null.at(solution.natural)[1] @ solution.basis, 0 * null.signs))
    if not null.signs.any():
        return _noting(TestResult.chi_square(name, statistic, df), restricted, solution)
    edges_first = np.argsort(null.signs == 0, kind="stable")[:df]
    signs, covariance = null.signs[edges_first], np.eye(df)
    if np.count_nonzero(signs) > 1:
        regular = solution.outcome.cause is Cause.REGULAR
        basis = solution.basis if regular else _natural_basis(solution, restricted.natural)
        slopes = null.at(solution.natural)[1][edges_first] @ basis
        covariance = slopes @ slopes.T
    return _noting(boundary_test(name, statistic, covariance, signs), restricted, solution)


def s_test(null: Null, solution: Solution) -> TestResult:
    """Stock and Wright's S: the continuously updated criterion under the null. It is Anderson-Rubin's for linear IV."""
    if not isinstance(null, FixedValues):
        raise InputError('method="s" tests fixed values, given as {name: value}.')
    criterion, moments = solution.problem.updated_criterion(solution.covariance)
    name = f"Stock-Wright S test of {null.text}"
    restricted = _restricted(null, criterion, solution, name, (Cause.RUNAWAY, Cause.RIDGE))
    return TestResult.chi_square(name, -2 * restricted.value, moments - restricted.outcome.point.size)


def _restricted(
    null: Null, criterion: Criterion, solution: Solution, name: str, allowed: tuple[Cause, ...] = ()
) -> Restricted:
    if solution.problem.data.is_traced:
        raise InputError(f"The {name} needs a further fit, so it cannot run under jit, vmap or grad.")
    require_no_jumps(solution, f"The {name}")
    restricted = null.maximise(criterion, solution)
    cause = restricted.outcome.cause
    if not cause.status.ok and cause not in allowed and not (cause is solution.outcome.cause is Cause.RUNAWAY):
        raise _irregular(null, restricted, solution)
    return restricted


def _irregular(null: Null, restricted: Restricted, solution: Solution) -> InputError:
    names = listing(solution.problem.parameters.layout.named(restricted.outcome.culprits))
    return InputError(
        f"With {null.text}, the status is {restricted.outcome.cause.status} in {names}, so the statistic is not "
        "chi-square. Simulate it under the null instead."
    )


def _noting(result: TestResult, restricted: Restricted, solution: Solution) -> TestResult:
    names = solution.problem.parameters.layout.named(restricted.outcome.culprits)
    status = restricted.outcome.cause.status
    note = f"The p-value ignores that, under the null, the status is {status} in {listing(names)}."
    return replace(result, note=note) if names else result


def _natural_basis(solution: Solution, natural: np.ndarray) -> np.ndarray:
    """Whitens the curvature on the natural scale, at a point that is not the maximum."""
    problem, basis = solution.problem, solution.problem.parameters.free_directions()
    for _ in range(2):  # the second pass restores the digits that near collinearity took from the first
        information = problem.information(natural, basis)
        curvature = newton.decompose(-np.nan_to_num(information))
        basis = basis @ curvature.root
        if curvature.eigenvalues[0] > 1e-6:
            break
    if not (curvature.is_definite and np.isfinite(information).all()):
        raise InputError(
            "The curvature at the restricted fit is not definite, as happens far from the estimate, so the "
            'statistic has no meaning. Use method="lr" or "wald".'
        )
    return basis


def _quadratic_test(name: str, null: Null, gaps: Array, jacobian: Array, variance: Variance) -> TestResult:
    xp, (basis, meat) = namespace(gaps, variance.basis), variance
    slopes = project(jacobian, basis)
    combinations = np.eye(len(gaps)) if null.signs.any() else independent_combinations(slopes, gaps)
    if not is_traced(slopes) and np.isnan(slopes).any():
        raise InputError('The null is about a culprit of the status, which has no standard error. Use method="lr".')
    gaps, slopes = combinations @ gaps, combinations @ slopes
    covariance, df = slopes @ meat.matrix @ slopes.T, len(gaps)
    if not is_traced(covariance):
        lengths = np.linalg.norm(slopes, axis=1)
        eigenvalues = np.linalg.eigvalsh(covariance / lengths / lengths[:, None])
        if df > meat.df or not eigenvalues[0] > 1e-12 * max(np.abs(meat.matrix).max(), eigenvalues[-1]):
            raise InputError(
                f"The covariance ({meat.label}) is not of full rank and positive for these {df} restrictions, so "
                "they cannot be tested together. Test fewer, or use another covariance."
            )
    statistic = gaps @ xp.linalg.solve(covariance, gaps)
    if not null.signs.any():
        return TestResult.chi_square(name, statistic, df, meat.df)
    if is_traced(statistic):
        raise InputError("A null on a boundary cannot be tested under jit, vmap or grad.")
    inside = float(statistic - nearest_in_cone(gaps, covariance, null.signs)[0])
    return boundary_test(name, inside * (inside > 1e-10 * statistic), covariance, null.signs, meat.df)
