"""Checks of a likelihood against its data, and against a rival."""

from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.covariance.kinds import Observed, Sandwich
from mlestat.covariance.units import RowUnits
from mlestat.engine import kernels
from mlestat.engine.simulation import require_count
from mlestat.errors import InputError
from mlestat.fitting.problem import Solution
from mlestat.inference.hypothesis import TestResult
from mlestat.inference.wald import two_sided_pvalue
from mlestat.inputs.layout import listing
from mlestat.numerics.arrays import Array
from mlestat.solver.outcome import Cause

_CHECKED_ROWS = 50_000
_ROWS_FOR_CHI_SQUARE = 5_000  # for each degree of freedom


def require_plain_likelihood(solution: Solution, request: str) -> None:
    problem = solution.problem
    if (reason := problem.refuse_criteria()) is not None:
        raise InputError(f"{request} needs a plain likelihood. {reason}")
    if not (solution.covariance.is_batchable or problem.refuse_ratio(solution.covariance) is None):
        raise InputError(f"{request} needs independent rows, which the covariance of this fit does not presume.")
    if solution.outcome.cause is not Cause.REGULAR or problem.data.is_traced:
        raise InputError(f"{request} needs a fit whose status is converged, made outside jit, vmap and grad.")


def require_same_rows(one: Solution, other: Solution) -> None:
    """Nothing says which column is the response, so the fits must share one and agree wherever names do."""
    first, second = (solution.problem.function for solution in (one, other))
    if first.data.nobs != second.data.nobs:
        raise InputError(f"The fits are on different rows: {first.data.nobs:,} and {second.data.nobs:,} observations.")
    own, others = first.digests(), second.digests()
    same = lambda a, b: a.shape == b.shape and np.allclose(a, b, rtol=1e-11, atol=0)
    differing = [
        name for name in own.keys() & others.keys() if own[name].size == 1 and not same(own[name], others[name])
    ]
    if differing or not any(
        np.isclose(a[:, None], b, rtol=1e-11, atol=0).any() for a in own.values() for b in others.values()
    ):
        detail = f"{listing(sorted(map(repr, differing)))} differs" if differing else "they have no column in common"
        raise InputError(f"The fits are not on the same rows in the same order: {detail}.")


def effective_parameters(solution: Solution) -> float:
    """The trace in Takeuchi's criterion, which is the count of parameters if the model is right."""
    require_plain_likelihood(solution, "TIC")
    return float(np.trace(solution.problem.variance(solution.natural, solution.basis, Sandwich()).meat.matrix))


def vuong_test(one: Solution, other: Solution, correction: str | None) -> TestResult:
    if correction not in (None, "aic", "bic"):
        raise InputError(f'correction must be None, "aic" or "bic", not {correction!r}.')
    for solution in (one, other):
        require_plain_likelihood(solution, "Vuong's test")
    require_same_rows(one, other)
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


def information_matrix_test(solution: Solution, reps: int, seed: int) -> TestResult:
    """White's test. Its chi-square limit needs very many rows, so the rows' terms are resampled instead."""
    require_plain_likelihood(solution, "The information-matrix test")
    function, natural, basis = solution.problem.function, solution.natural, solution.basis
    function.data.require_in_memory("The information-matrix test")
    counts, random = (
        np.broadcast_to(function.data.factors, function.data.rows),
        np.random.default_rng(require_count("seed", seed, 0)),
    )
    # The scores' part corrects for the parameters having been estimated.
    terms = function.collect(_information_gaps, natural, basis)
    terms += function.collect(kernels.scores, natural, basis) @ function.sum(_gap_slopes, natural, basis).T
    total, size = counts @ terms, counts.sum()
    centred = terms - total / size
    eigenvalues, vectors = np.linalg.eigh((centred.T * counts) @ centred * size)
    varying = eigenvalues > 1e-9 * max(eigenvalues[-1], 1e-6)
    whitening, df = vectors[:, varying] * np.sqrt(size / eigenvalues[varying]), int(varying.sum())
    if not 0 < 5 * df <= size:
        raise InputError(f"The information-matrix test has {df} terms here, and needs one, and five rows for each.")
    statistic, name = float(np.sum((total @ whitening) ** 2)), "Information-matrix test"
    if size >= _ROWS_FOR_CHI_SQUARE * df:
        return TestResult.chi_square(name, statistic, df)
    whitened, units, beyond = centred @ whitening, RowUnits(counts), 0
    for _ in range(require_count("reps", reps)):
        drawn = units.draw(random)
        shift = drawn @ whitened
        scatter = (whitened.T * drawn) @ whitened - np.outer(shift, shift) / size
        beyond += shift @ np.linalg.solve(scatter + 1e-12 * np.eye(df), shift) >= statistic
    return TestResult(statistic, (1 + beyond) / (1 + reps), df, name, f"{reps:,} resamples of {df} terms")


def _information_gaps(rows: kernels.Rows, parameters: Array, basis: Array) -> Array:
    """Each row's outer product of scores plus its Hessian, whose mean is zero if the model is right."""

    def of_row(row: list[Array]) -> Array:
        gradient = rows.mode.jacobian(lambda at: (rows.at(at, row), None), has_aux=True)
        slope, products, _ = rows.mode.along(gradient, parameters, basis.T)
        return (jnp.outer(slope @ basis, slope @ basis) + products @ basis)[np.triu_indices(basis.shape[1])]

    return rows.each(of_row)


def _gap_slopes(rows: kernels.Rows, parameters: Array, basis: Array) -> Array:
    differentiate = jax.jacrev if rows.mode == kernels.REVERSE else jax.jacfwd
    return differentiate(lambda at: rows.weights @ _information_gaps(rows, at, basis))(parameters) @ basis


def disagreement(solution: Solution) -> str | None:
    """A remark, if sandwich and model-based errors differ by a tenth and by more than chance would allow."""
    problem, basis = solution.problem, solution.basis
    plain = isinstance(solution.covariance, Observed | Sandwich) and problem.refuse_criteria() is None
    if not plain or solution.outcome.cause is not Cause.REGULAR or not basis.size:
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
        f"{listing(layout.named(apart), 4)} (a ratio of {np.sqrt(ratios[worst]):.2f} for {layout.names[worst]}).{advice}"
    )
