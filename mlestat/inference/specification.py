"""Checks of a likelihood against its data, and against a rival."""

from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.covariance.kinds import Observed, Sandwich
from mlestat.engine import kernels
from mlestat.engine.rows import RowFunction
from mlestat.errors import InputError
from mlestat.fitting.problem import Solution
from mlestat.inference.hypothesis import TestResult
from mlestat.inference.wald import two_sided_pvalue
from mlestat.inputs.layout import listing
from mlestat.numerics.arrays import Array
from mlestat.solver.outcome import Cause

_CHECKED_ROWS = 50_000


def require_plain_likelihood(solution: Solution, request: str) -> None:
    problem = solution.problem
    if (reason := problem.refuse_criteria()) is not None or problem.is_penalised:
        raise InputError(f"{request} needs a plain likelihood. {reason or 'This one is penalised.'}")
    if not (solution.covariance.is_batchable or problem.refuse_ratio(solution.covariance) is None):
        raise InputError(f"{request} needs independent rows, which the covariance of this fit does not presume.")
    if solution.outcome.cause is not Cause.REGULAR or problem.data.is_traced:
        raise InputError(f"{request} needs a fit whose status is converged, made outside jit, vmap and grad.")


def require_same_rows(one: Solution, other: Solution) -> None:
    with one.problem.revisited(), other.problem.revisited():
        _compare_rows(one.problem.function, other.problem.function)


def _compare_rows(first: RowFunction, second: RowFunction) -> None:
    """Nothing says which column is the response, so the fits must share one and agree wherever names do."""
    if first.data.nobs != second.data.nobs:
        raise InputError(f"The fits are on different rows: {first.data.nobs:,} and {second.data.nobs:,} observations.")
    own, others = first.digests(), second.digests()
    same = lambda a, b: a.shape == b.shape and np.allclose(a, b, rtol=1e-11, atol=0)
    differing = [
        name for name in own.keys() & others.keys() if own[name].size == 1 and not same(own[name], others[name])
    ]
    shared = any(np.isclose(a[:, None], b, rtol=1e-11, atol=0).any() for a in own.values() for b in others.values())
    if differing or not shared:
        detail = f"{listing(sorted(map(repr, differing)))} differs" if differing else "they have no column in common"
        raise InputError(f"The fits are not on the same rows in the same order: {detail}.")


def effective_parameters(solution: Solution) -> float:
    """The trace in Takeuchi's criterion, which is the count of parameters if the model is right."""
    require_plain_likelihood(solution, "TIC")
    solution.problem.data.require_several("TIC")
    return float(np.trace(solution.problem.variance(solution.natural, solution.basis, Sandwich()).meat.matrix))


def vuong_test(one: Solution, other: Solution, correction: str | None) -> TestResult:
    if correction not in (None, "aic", "bic"):
        raise InputError(f'correction must be None, "aic" or "bic", not {correction!r}.')
    for solution in (one, other):
        require_plain_likelihood(solution, "Vuong's test")
    _compare_rows(one.problem.function, other.problem.function)
    data = one.problem.data
    data.require_in_memory("Vuong's test")
    first, second = (s.problem.function.collect(kernels.values, s.natural) for s in (one, other))
    if first.shape != second.shape:
        raise InputError("The fits count the same observations, but in different rows.")
    counts = np.broadcast_to(data.factors, first.shape)
    total = counts @ (first - second)
    spread = np.sqrt(counts @ (first - second - total / data.nobs) ** 2 * data.nobs / (data.nobs - 1))
    if not spread > 1e-6:
        raise InputError("The two models give every row the same likelihood, so the test cannot tell them apart.")
    price = {None: 0.0, "aic": 1.0, "bic": np.log(data.nobs) / 2}[correction]
    statistic = (total - price * (one.problem.parameters.size - other.problem.parameters.size)) / spread
    name = "Vuong test" + (f" with the {correction.upper()} correction" if correction else "")
    note = "A positive statistic favours the first model. The test does not hold for nested models."
    return TestResult(
        statistic, two_sided_pvalue(np.asarray(statistic))[()], 1, name, "standard normal, two-sided", note
    )


def information_matrix_test(solution: Solution) -> TestResult:
    """The squared distance between the outer product of the scores and the curvature, where that is the identity.

    White weighs the same gaps by the inverse of their covariance, which rejects a right model far too often.
    Unweighted, the null law is a sum of chi-squares, matched here by a single one in three moments.
    """
    require_plain_likelihood(solution, "The information-matrix test")
    function, natural, basis = solution.problem.function, solution.natural, solution.basis
    slopes = function.sum(_gap_slopes, natural, basis)
    moments = kernels.moments_of(_corrected_gaps)
    gaps, products = function.sum(moments, np.asarray(1), np.zeros(len(slopes)), natural, basis, slopes)
    variances = np.linalg.eigvalsh(products - np.outer(gaps, gaps) / function.data.nobs)
    if not variances[-1] * function.data.nobs > 1e-12:
        raise InputError("The information-matrix equality holds by construction in this model, so it cannot be tested.")
    first, second, third = (np.sum(variances**power) for power in (1, 2, 3))
    df = float(second**3 / third**2)
    return TestResult.chi_square("Information-matrix test", max(df + (gaps @ gaps - first) * second / third, 0.0), df)


def _gaps(rows: kernels.Rows, parameters: Array, basis: Array) -> Array:
    """Each row's outer product of scores plus its Hessian, whose mean is zero if the model is right."""
    i, j = np.triu_indices(basis.shape[1])

    def of_row(row: list[Array]) -> Array:
        gradient = rows.mode.jacobian(lambda at: (rows.at(at, row), None), has_aux=True)
        slope, products, _ = rows.mode.along(gradient, parameters, basis.T)
        return (jnp.outer(slope @ basis, slope @ basis) + products @ basis)[i, j] * np.where(i == j, 1, 2**0.5)

    return rows.each(of_row)


def _gap_slopes(rows: kernels.Rows, parameters: Array, basis: Array) -> Array:
    differentiate = jax.jacrev if rows.mode.second == "reverse" else jax.jacfwd
    return differentiate(lambda at: rows.weights @ _gaps(rows, at, basis))(parameters) @ basis


def _corrected_gaps(rows: kernels.Rows, parameters: Array, basis: Array, slopes: Array) -> Array:
    """With the effect that each row has on them through the estimate."""
    return _gaps(rows, parameters, basis) + kernels.scores(rows, parameters, basis @ slopes.T)


def disagreement(solution: Solution) -> str | None:
    """A remark, if sandwich and model-based errors differ by a tenth and by more than chance would allow."""
    problem, basis = solution.problem, solution.basis
    plain = isinstance(solution.covariance, Observed | Sandwich) and problem.refuse_criteria() is None
    if not plain or problem.is_penalised or solution.outcome.cause is not Cause.REGULAR or not basis.size:
        return None
    function = problem.function.sample(_CHECKED_ROWS)
    lengths = np.linalg.norm(basis, axis=1)
    directions = basis @ (basis / np.where(lengths > 0, lengths, np.inf)[:, None]).T
    squares = function.collect(kernels.scores, solution.natural, directions) ** 2
    counts = np.broadcast_to(function.data.factors, len(squares))
    totals = counts @ squares
    ratios = totals * problem.data.nobs / function.data.nobs
    noise = np.sqrt(counts @ squares**2) / totals  # of their logs, on the safe side
    threshold = -NormalDist().inv_cdf(0.001 / lengths.size)
    apart = (np.abs(np.log(ratios)) > np.maximum(threshold * noise, 2 * np.log(1.1))) & (noise < 0.35)
    # A variance that is too small is judged by the noise that it would have at its proper size.
    apart &= (ratios > 1) | (np.abs(np.log(ratios)) > 1.5 * threshold * noise)
    if not apart.any():
        return None
    worst = int(np.argmax(np.where(apart, np.abs(np.log(ratios)), 0)))
    layout = problem.parameters.layout
    advice = ' Errors that allow for this come from with_cov("sandwich").' * isinstance(solution.covariance, Observed)
    return (
        f"The model seems wrong: sandwich and model-based errors differ by more than chance for "
        f"{listing(layout.named(apart), 4)} (a ratio of {np.sqrt(ratios[worst]):.2f} for {layout.names[worst]})."
        f"{advice}"
    )
