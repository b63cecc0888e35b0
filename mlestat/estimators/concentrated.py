"""A likelihood with one large table of effects concentrated out, as a criterion of the other parameters.

The table's block of the Hessian is diagonal, so each effect is maximised by itself, and the Hessian of the
profile is a Schur complement. In the vector of the other parameters, one held element stands for the table.
"""

from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from mlestat.engine.lookups import Lookups, level_sums
from mlestat.engine.rows import RowFunction
from mlestat.inputs.parameters import Parameters
from mlestat.inputs.transforms import Interval
from mlestat.numerics.arrays import Array
from mlestat.numerics.matrices import is_definite
from mlestat.solver.levels import Levels, are_irregular, diagnose_each, maximise_each
from mlestat.solver.newton import Evaluation
from mlestat.solver.objective import Criterion, unit_of
from mlestat.solver.outcome import Cause

_FEW = 0.15  # the share of the levels below which it pays to pick out their rows
_CANCELLED = 1e-6  # the share of a curvature that the effects may leave before it is computed with more care
_AMPLE, _ABSORBED = 0.1, 1e-22  # shares that cost at most one digit, and that are only rounding
_MOST_CANCELLED = 128  # directions
_WIDE = 200  # columns


class Best(NamedTuple):
    """The effects that are best for some values of the other parameters. They are in free coordinates."""

    natural: np.ndarray
    effects: np.ndarray
    variances: np.ndarray  # were the others known; zero where an effect is held or has no curvature
    slopes: np.ndarray  # of each effect, by the others
    bending: np.ndarray  # what its coordinate adds to the second derivative in each effect
    evaluation: Evaluation
    gross: np.ndarray  # the diagonal of the curvature, before the effects absorb their part


class Concentrated(Criterion):
    name = "concentrated log-likelihood"

    def __init__(self, function: RowFunction, parameters: Parameters, leaf: int) -> None:
        self.lookups, self.rows, self.leaf = Lookups(function), function.data.nobs, leaf
        self.lookup, self.span = self.lookups.leaves.index(leaf), parameters.layout.spans[leaf]
        self.free = ~parameters.held[self.span]
        lower, upper = parameters.lower[self.span], parameters.upper[self.span]
        self.scale = Interval(np.where(self.free, lower, -np.inf), np.where(self.free, upper, np.inf))
        self.origin = self.scale.unconstrain(parameters.values[self.span])
        # Where each of the other parameters lies among all elements, and the reverse.
        self.kept = np.delete(np.arange(self.lookups.size), np.s_[self.span.start + 1 : self.span.stop])
        self._slots = np.searchsorted(self.kept, np.arange(self.lookups.size), "right") - 1
        self._moving = ~parameters.held[self.kept] & (self.kept != self.span.start)
        self._known: list[Best] = []  # the highest so far, and the latest
        self.effect_unit = 1.0

    @cached_property
    def levels(self) -> np.ndarray:
        """Of each kept row."""
        return self.lookups.positions[self.lookup] - self.span.start

    def join(self, others: np.ndarray, table: np.ndarray) -> np.ndarray:
        return np.concatenate([others[: self.span.start], table, others[self.span.start + 1 :]])

    def whole(self, natural: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """All elements, on the natural scale."""
        return self.join(natural, self.scale.expand(effects)[0] if self.scale.logarithmic.any() else effects)

    def directions(self, best: Best, basis: np.ndarray) -> np.ndarray:
        """Moves of the other parameters, as moves of all elements in which the effects stay at their best."""
        return self.join(basis, self.scale.expand(best.effects)[1][:, None] * (_mostly_zero(best.slopes) @ basis))

    def evaluate(self, natural: Array) -> Evaluation:
        if (best := self.best(natural)) is not None:
            return best.evaluation
        return Evaluation(np.float64(np.nan), natural * np.nan, np.outer(natural, natural) * np.nan, np.float64(np.nan))

    def along(self, natural: Array, directions: Array) -> Evaluation:
        if (best := self.best(natural)) is None:
            return self.evaluate(natural)
        return best.evaluation._replace(hessian=self.hessian_along(best, directions))

    def hessian_along(self, best: Best, basis: np.ndarray) -> np.ndarray:
        hessian = self.lookups.hessian_along(self.whole(best.natural, best.effects), self.directions(best, basis))
        moves = best.slopes @ basis
        return hessian + (moves.T * best.bending) @ moves

    def best(self, natural: np.ndarray) -> Best | None:
        """None where the criterion is not finite, or some effect has no smooth maximum."""
        for known in self._known:
            if np.array_equal(known.natural, natural):
                return known
        effects, failed = self.maximise_effects(natural)
        if failed.any() or not (best := self._complete(np.array(natural), effects)).evaluation.is_finite:
            return None
        self._known = [max([best, *self._known], key=lambda own: own.evaluation.value), best]
        return best

    def maximise_effects(self, natural: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The effects, and those that failed. They start from their linear prediction, wherever that is possible."""
        evaluate, guesses = partial(self.by_level, natural), [self.origin]
        if self._known:
            near = min(self._known, key=lambda known: known.gross @ (natural - known.natural) ** 2)
            guesses = [near.effects + near.slopes @ (natural - near.natural), near.effects, self.origin]
        start, at = guesses[0], evaluate(guesses[0], self.free)
        for guess in guesses[1:]:
            if (self.free & ~at.is_finite).any():
                start = np.where(at.is_finite, start, guess)
                at = evaluate(start, self.free)
        if not self._known:
            self.effect_unit = unit_of(Evaluation(0, 0, 0, at.magnitude.sum()), self.rows)
        return maximise_each(evaluate, start, at, self.free, self.effect_unit)

    def diagnose(self, best: Best) -> tuple[Best, dict[Cause, np.ndarray], np.ndarray]:
        """As `diagnose_each`. A level whose terms are tiny beside the others' is solved and judged by its own size."""
        evaluate = partial(self.by_level, best.natural)
        causes, signs = diagnose_each(evaluate, best.effects, self.origin, self.free, self.effect_unit)
        if not causes:
            return best, causes, signs
        suspects, at = np.any(list(causes.values()), axis=0), evaluate(best.effects, self.free)
        units = np.minimum(at.magnitude, self.effect_unit)
        effects = maximise_each(evaluate, best.effects, at, suspects, units)[0]
        cleared = suspects & ~are_irregular(evaluate, effects, evaluate(effects, suspects), suspects, units)
        best = self._complete(best.natural, np.where(cleared, effects, best.effects)) if cleared.any() else best
        return best, {cause: own & ~cleared for cause, own in causes.items()}, signs * ~cleared

    def fading(self, best: Best, signs: np.ndarray) -> np.ndarray:
        """The other parameters that only runaway levels inform: their curvature goes as those run further."""
        further = self.whole(best.natural, best.effects + signs * np.abs(best.effects - self.origin) / 2)
        return np.abs(self.lookups.derivatives(further, self._slots, self.lookup)[2].diagonal()) < best.gross / 10

    def by_level(self, natural: np.ndarray, effects: np.ndarray, wanted: np.ndarray) -> Levels:
        whole, levels, factors = self.whole(natural, effects), self.levels, self.lookups.factors
        rows = np.flatnonzero(wanted[levels]) if wanted.mean() < _FEW else None
        if rows is not None:
            levels, factors = levels[rows], factors[rows]
        sums = np.zeros((effects.size, 4))
        for own, block in self.lookups.in_shift(whole, self.lookup, rows) if levels.size else ():
            sums += level_sums(levels[own], effects.size, factors[own], block)
        value, first, second, magnitude = sums.T.copy()
        if np.isfinite(value).all() and not np.isfinite(first + second).all():
            program = self.lookups.function.program
            self.lookups.hessian(whole)
            if self.lookups.function.program is not program:  # it has found that the derivatives need a guard
                return self.by_level(natural, effects, wanted)
        if not self.scale.logarithmic.any():
            return Levels(value, first, -second, magnitude)
        _, slope, bend = self.scale.expand(effects)
        return Levels(value, first * slope, -second * slope * slope - first * bend, magnitude)

    def _complete(self, natural: np.ndarray, effects: np.ndarray) -> Best:
        sums = self.lookups.derivatives(self.whole(natural, effects), self._slots, self.lookup)
        (value, magnitude), gradient, hessian, first, second, cross = sums
        _, slope, bend = self.scale.expand(effects)
        bending = np.where(self.free, first * bend, 0.0)
        curvature = -second * slope * slope - bending
        curved = self.free & (curvature > 1e-200)
        variances, first = np.where(curved, 1 / curvature, 0.0), np.where(curved, first * slope, 0.0)
        cross = np.where(curved[:, None] & self._moving, cross * slope[:, None], 0.0)
        slopes = cross * variances[:, None]
        # What is left of the effects' own gradient enters through one more Newton step.
        value, gradient = value + first**2 @ variances / 2, gradient + first @ slopes
        evaluation = Evaluation(value, gradient, hessian + _mostly_zero(cross).T @ slopes, magnitude)
        gross = np.where(self._moving, np.abs(hessian.diagonal()), 0.0)
        best = Best(natural, effects, variances, slopes, bending, evaluation, gross)
        return self._with_lost_digits(best) if evaluation.is_finite else best

    def _with_lost_digits(self, best: Best) -> Best:
        """Along directions in which the effects absorb nearly all curvature, the rest is taken again row by row."""
        (_, gradient, hessian, _), curved = best.evaluation, best.gross > 0
        scale = np.sqrt(best.gross[curved])
        scaled = hessian[np.ix_(curved, curved)] / -scale / scale[:, None]
        if (np.abs(scaled.diagonal()) > _AMPLE).all() or is_definite(scaled - _CANCELLED * np.eye(scale.size)):
            return best
        eigenvalues, vectors = np.linalg.eigh(scaled)
        if not (count := min(int(np.sum(np.abs(eigenvalues) < _CANCELLED)), _MOST_CANCELLED)):
            return best
        moves, duals = np.zeros((2, curved.size, max(1 << (count - 1).bit_length(), 4)))  # few shapes to compile
        flattest = vectors[:, np.argsort(np.abs(eigenvalues))[:count]]
        moves[curved, :count], duals[curved, :count] = flattest / scale[:, None], flattest * scale[:, None]
        hessian = (hessian + hessian.T) / 2  # or its rounding errors would be mended in neither triangle
        hessian = hessian + duals @ (self.hessian_along(best, moves) - moves.T @ hessian @ moves) @ duals.T
        left = np.abs(hessian.diagonal()) >= _ABSORBED * best.gross  # the rest is rounding, which must steer no step
        evaluation = best.evaluation._replace(gradient=gradient * left, hessian=hessian * left * left[:, None])
        return best._replace(evaluation=evaluation)


def _mostly_zero(matrix: np.ndarray) -> Any:
    """With a second table, each effect meets few of the other parameters."""
    from scipy.sparse import csr_array

    return csr_array(matrix) if matrix.shape[1] > _WIDE and np.count_nonzero(matrix) < matrix.size / 30 else matrix
