"""A fit with one large table of effects: solved with the table concentrated out, and then made whole again."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mlestat.covariance.effects import Effects, effects_meat
from mlestat.covariance.kinds import Covariance, Variance
from mlestat.engine.lookups import find_tables
from mlestat.engine.rows import RowFunction
from mlestat.engine.sums import VectorSum
from mlestat.engine.vectors import RowVectors
from mlestat.engine.wide import in_long_tiles, without_leaf
from mlestat.errors import InputError
from mlestat.estimators.concentrated import Best, Concentrated
from mlestat.estimators.criteria import Total
from mlestat.estimators.likelihood import Likelihood
from mlestat.estimators.penalties import OfParameters
from mlestat.fitting import host
from mlestat.fitting.large import LargeSolution
from mlestat.fitting.problem import Solution
from mlestat.numerics.arrays import Array
from mlestat.numerics.limits import MOST_DENSE, MOST_ENTRIES
from mlestat.solver.objective import Criterion
from mlestat.solver.outcome import Cause, Outcome
from mlestat.solver.straight import find_ridge

# From the mildest to the gravest. Of the causes that are found, the last is reported.
_CAUSES = (
    *(Cause.REGULAR, Cause.CONSTRAINT, Cause.SUPPORT, Cause.KINK, Cause.JUMP),
    *(Cause.RIDGE, Cause.RUNAWAY, Cause.UNBOUNDED, Cause.UNKNOWN),
)
_WITH_ERRORS = (Cause.REGULAR, Cause.CONSTRAINT, Cause.SUPPORT, Cause.RIDGE, Cause.RUNAWAY)


@dataclass(frozen=True, eq=False, kw_only=True)
class ConcentratedLikelihood(Likelihood):
    """Its parameters are those beside the table, and its scores are those that are left once the effects follow."""

    profile: Concentrated

    @cached_property
    def criterion(self) -> Criterion:
        return self.profile if self.penalty is None else Total(self.profile, self.penalty.criterion(self.function))

    def loglik(self, natural: Array, value: Array) -> Array:
        return (value if self.penalty is None else self.profile.value(natural)) * self.data.weight_scale

    def linearise(self, natural: Array, basis: Array) -> tuple[Array, RowVectors]:
        profile, best = self.profile, self._best(natural)
        vectors = profile.lookups.scores(profile.whole(natural, best.effects), profile.directions(best, basis))
        return basis, vectors if self.penalty is None else vectors.centred()

    def log_densities(self, natural: Array) -> tuple[RowFunction, Array]:
        return self.profile.lookups.at(self.profile.whole(natural, self._best(natural).effects))

    def _best(self, natural: Array) -> Best:
        best = self.profile.best(natural)
        assert best is not None
        return best

    def release(self) -> None:
        self.profile.lookups.function.release()


@dataclass(frozen=True, eq=False, kw_only=True)
class EffectsSolution(LargeSolution):
    reduced: ConcentratedLikelihood
    inner: Outcome  # that of the reduced problem
    best: Best
    unknown: np.ndarray  # the elements that have no standard error

    def loglik(self) -> Array:
        return self.reduced.loglik(self.best.natural, self.outcome.value)

    def reported_variance(self) -> Variance:
        basis, meat = self.reduced.variance(self.best.natural, self._frame, self.counted_covariance)
        moves = self.reduced.profile.directions(self.best, basis)
        return Variance(np.where(self.unknown[:, None], np.nan, moves), meat)

    def effects(self) -> Effects:
        profile, best = self.reduced.profile, self.best
        spread = np.sqrt(best.variances) * np.abs(profile.scale.expand(best.effects)[1]) * ~self.unknown[profile.span]

        def own_scores() -> np.ndarray:
            blocks = profile.lookups.in_shift(profile.whole(best.natural, best.effects), profile.lookup)
            return np.concatenate([block[:, 1] for _, block in blocks]) * spread[profile.levels]

        vectors = self.reduced.linearise(best.natural, self._frame)[1]
        meat = effects_meat(self.counted_covariance, vectors, profile.levels, spread.size, own_scores)
        self.reduced.release()
        return Effects(profile.span.start, spread, *meat)

    def beside_table(self, quantity: VectorSum | None) -> tuple[Solution, VectorSum | None] | None:
        solution = Solution(self.reduced, self.inner, self.counted_covariance)
        if quantity is None:
            return solution, None
        function = without_leaf(quantity.function, self.reduced.profile.leaf)
        return None if function is None else (solution, VectorSum(function))

    def _log_densities(self) -> tuple[RowFunction, Array]:
        return self.reduced.log_densities(self.best.natural)

    @property
    def _frame(self) -> np.ndarray:
        """The basis of the reduced problem, with one column at least."""
        basis = self.reduced.parameters.push(self.inner.point, self.inner.root)
        return basis if basis.size else np.zeros((len(basis), 1))


def concentrate(problem: Likelihood) -> ConcentratedLikelihood | None:
    """The problem without its largest table, if that has a diagonal Hessian and what is left is small enough."""
    parameters, penalty = problem.parameters, problem.penalty
    size, spans = parameters.values.size, parameters.layout.spans
    tables = find_tables(problem.function.program.graph)
    for leaf in sorted(tables, key=lambda i: spans[i].start - spans[i].stop):
        count = spans[leaf].stop - spans[leaf].start
        fits = size - count <= MOST_DENSE and count * (size - count) <= MOST_ENTRIES
        if len(tables[leaf]) > 1 or not fits or parameters.is_coupled(leaf):
            continue
        beside = without_leaf(penalty.negated, leaf) if isinstance(penalty, OfParameters) else None
        if penalty is None or beside is not None:
            profile = Concentrated(problem.function, parameters, leaf)
            own = None if beside is None else OfParameters(beside)
            return ConcentratedLikelihood(problem.function, parameters.without(leaf), own, profile=profile)
    return None


def solve(
    problem: Likelihood, reduced: ConcentratedLikelihood, covariance: Covariance, solver: Any
) -> EffectsSolution | None:
    """None if there is no start at which every effect has a smooth maximum."""
    if (inner := _search(reduced, covariance, solver)) is None:
        start, layout = problem.parameters.natural(problem.start()), problem.parameters.layout
        if text := in_long_tiles(problem.function).explain_not_finite(start, "The log-likelihood", layout):
            raise InputError(text)
        return None
    profile, parameters = reduced.profile, problem.parameters
    if (best := profile.best(reduced.parameters.natural(inner.point))) is None:
        return None
    best, causes, signs = profile.diagnose(best)
    limits = profile.scale.expand(np.where(signs != 0, signs * np.inf, best.effects))[0]
    on_edge = (signs != 0) & np.isfinite(limits)
    causes |= {Cause.CONSTRAINT: on_edge, Cause.RUNAWAY: (signs != 0) & ~on_edge}
    blamed = {cause: profile.join(np.zeros_like(inner.culprits), own) for cause, own in causes.items() if own.any()}
    own = profile.join(inner.culprits, _following(reduced, inner, best))
    blamed[inner.cause] = blamed.get(inner.cause, False) | own
    cause = max(blamed, key=_CAUSES.index)

    natural = profile.whole(best.natural, best.effects)
    estimate = profile.join(inner.estimate, np.where(on_edge, limits, natural[profile.span]))
    heading = np.full(best.natural.size, np.nan) if inner.heading is None else inner.heading
    heading = profile.join(heading, np.where(signs != 0, limits, np.nan))
    point = parameters.coordinates_with(profile.span, inner.point, best.effects)
    outcome = replace(inner, cause=cause, point=point, root=np.zeros((point.size, 0)), estimate=estimate)
    outcome = replace(outcome, culprits=blamed[cause], heading=heading)
    unknown = (np.any(list(blamed.values()), axis=0) | (inner.cause not in _WITH_ERRORS)) & ~parameters.held
    if (running := signs * ~on_edge).any():
        unknown |= profile.join(profile.fading(best, running), running != 0)
    return EffectsSolution(problem, outcome, covariance, reduced=reduced, inner=inner, best=best, unknown=unknown)


def _search(reduced: ConcentratedLikelihood, covariance: Covariance, solver: Any) -> Outcome | None:
    """A term that the effects absorb is the commonest mistake, so it is looked for first."""
    start = reduced.start()
    first = reduced.profile.best(reduced.parameters.natural(start))
    if first is not None and (ridge := find_ridge(reduced.objective, start, first.gross)) is not None:
        return ridge
    found = host.attempt(reduced, covariance, None, start, solver)
    return None if found is None else found.outcome


def _following(reduced: ConcentratedLikelihood, inner: Outcome, best: Best) -> np.ndarray:
    """The effects that move with the other culprits, along the directions in which the criterion has no curvature."""
    blamed = inner.culprits & (best.gross > 0)
    if inner.cause not in (Cause.RIDGE, Cause.RUNAWAY) or not blamed.any():
        return np.zeros(best.effects.size, bool)
    scale, hessian = np.sqrt(best.gross[blamed]), reduced.criterion.evaluate(best.natural).hessian
    eigenvalues, vectors = np.linalg.eigh(hessian[np.ix_(blamed, blamed)] / scale / scale[:, None])
    flat = np.abs(eigenvalues) <= max(1e-9, np.abs(eigenvalues).min())
    moves = np.linalg.norm(best.slopes[:, blamed] @ (vectors[:, flat] / scale[:, None]), axis=1)
    return moves > 1e-6 * np.sqrt(best.variances)
