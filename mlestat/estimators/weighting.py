"""How GMM comes to its weight matrix: by a first estimate, and by as many further ones as the weighting asks."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mlestat.covariance.kinds import Covariance, Meat, Robust
from mlestat.engine.sums import VectorSum
from mlestat.engine.vectors import RowVectors
from mlestat.errors import InputError
from mlestat.estimators.distances import Conditions, Distance
from mlestat.estimators.whitening import Whitening, whiten
from mlestat.inputs.data import Data
from mlestat.inputs.parameters import Parameters
from mlestat.numerics.arrays import EPSILON, Array, is_traced, namespace, repeat
from mlestat.solver.ascent import WELL_CONDITIONED, climb
from mlestat.solver.loop import Approach, approach
from mlestat.solver.newton import Strategy, decompose
from mlestat.solver.objective import Objective

_MOST_ROUNDS, _MOST_STIFF_ROUNDS = 300, 20
_STILL = 1e-7  # a move of this many standard errors is none
_FAR = 100  # a misfit that no sensible model has
_SHRUNK = 1e-4  # no variance falls to this share over a move of a standard error, unless it is on its way to zero


class Stage(NamedTuple):
    """A weight matrix, `weight @ weight.T`, with the estimate from which it was made."""

    weight: Array
    source: Approach
    settled: Array
    is_stand_in: bool | None = None  # for the user's matrix, with the same estimate from these rows only


@dataclass(frozen=True, eq=False)
class Weighting:
    conditions: Conditions
    covariance: Robust  # of the moments
    kind: str  # "exact", "one_step", "two_step", "iterated" or "cue"
    first: Array | None  # a root of the first step's weight matrix, or None to choose one free of units
    noise: VectorSum | None = None  # the covariance of a simulated mean

    @property
    def is_exact(self) -> bool:
        return self.kind == "exact"

    def under(self, covariance: Covariance) -> "Weighting":
        """The same with another covariance, if that is one of moments."""
        return replace(self, covariance=covariance) if isinstance(covariance, Robust) else self

    def meat(self, vectors: RowVectors) -> Meat:
        meat, data = self.covariance.meat(vectors), self.conditions.function.data
        if self.noise is None:
            return meat
        noise = VectorSum(self.noise.function.on(Data.single_row(data.is_traced))).value(vectors.arguments[0])
        added = self.conditions.nobs**2 * vectors.basis.T @ noise.reshape(len(vectors.basis), -1) @ vectors.basis
        return Meat(meat.matrix + added, f"{meat.label}, plus simulation noise", meat.df)

    def whitening(self, parameters: Parameters, point: Array) -> Array:
        """A root of the efficient weight at this point, with a stand-in wherever that does not exist."""
        return _Steps(self, parameters, None).whitening(point).basis

    def find(self, parameters: Parameters, start: Array, strategy: Strategy | None) -> tuple[Stage, Array] | None:
        """The last weight, and where to start on its criterion. None if the start fails."""
        steps, iterates = _Steps(self, parameters, strategy), self.kind in ("iterated", "cue")
        weight = steps.first_weight(start, rough=True)
        start = steps.warm(weight, start)
        if (found := steps.glide(weight, start, loose=iterates) or steps.solve_first(weight, start)) is None:
            return None
        if strategy is None and self.first is not None and not found.solved:
            if (stage := steps.follow_stiff(self.first, found.point)) is not None and self.kind == "one_step":
                return stage, stage.source.restart
            found = found if stage is None else stage.source
        if self.kind == "one_step":
            return Stage(steps.first_weight(found.point), found, np.True_), found.restart
        if iterates:
            stage = steps.iterate(found)
            return stage, stage.source.restart
        whitening = steps.whitening(found.point)
        stage = Stage(whitening.basis, found, steps.admits(whitening, found) & (found.solved | self.is_exact))
        return stage, (steps.glide(stage.weight, found.point, loose=True) or found).restart


@dataclass(frozen=True)
class _Steps:
    """Points are in the solver's coordinates. With a strategy the steps are traced, and without one on the host."""

    weighting: Weighting
    parameters: Parameters
    strategy: Strategy | None

    @property
    def conditions(self) -> Conditions:
        return self.weighting.conditions

    def whitening(self, point: Array, guess: Array | None = None, rough: bool = False) -> Whitening:
        """A `rough` one, from some of the rows, only sets the scale of a first step."""
        natural, conditions = self.parameters.natural(point), self.conditions
        guess = np.eye(conditions.total.size) if guess is None else guess
        total, jacobian = conditions.at(natural, guess)
        part = conditions.function.subsample() if rough and conditions.total.function is conditions.function else None

        def variance_in(basis: Array) -> Array:
            vectors = conditions.vectors(natural, basis, centred=rough or self.weighting.is_exact)
            if part is not None:
                return replace(vectors, function=part).outer() * conditions.nobs / part.data.nobs
            return vectors.outer() if rough else self.weighting.meat(vectors).matrix

        sizes = (abs(total) + abs(jacobian) @ abs(natural)) / conditions.nobs**0.5
        return whiten(variance_in, guess, jacobian, sizes)

    def first_weight(self, point: Array, rough: bool = False) -> Array:
        """The user's matrix is scaled so that one unit of the criterion is at most a standard error, either way."""
        basis, first = self.whitening(point, rough=rough).basis, self.weighting.first
        if first is None:
            return basis
        xp = namespace(basis, first)
        sizes = xp.linalg.svd(xp.nan_to_num(xp.linalg.solve(basis, first)), compute_uv=False)
        return first / xp.maximum(sizes[-1], 1e-8 * sizes[0])

    def warm(self, weight: Array, start: Array) -> Array:
        """A start from some of the rows. Only the first step wants one, so this is not `Distance.subsample`."""
        own = self.conditions
        if own.total.is_affine or own.total.function.is_small or (part := own.total.function.subsample()) is None:
            return start
        some = Distance(own.on(part), weight * np.sqrt(own.nobs / part.data.nobs), exact=False)
        ascent = climb(Objective(some, self.parameters).evaluate, start, Strategy(tolerance=0.5, patience=30), 1.0)
        if ascent is None or not (ascent.state.decrement < 0.5 and ascent.state.curvature.is_definite):
            return start
        return max(start, ascent.state.point, key=Objective(Distance(own, weight), self.parameters).value)

    def solve(self, weight: Array, start: Array) -> Approach | None:
        criterion = Distance(self.conditions, weight, exact=not self.weighting.is_exact)
        return approach(Objective(criterion, self.parameters), start, self.strategy)

    def solve_first(self, weight: Array, start: Array) -> Approach | None:
        """Far from the answer the moments' correlations can mislead. If they have, only their sizes are used."""
        found, own = self.solve(weight, start), self.weighting
        if found is None or self.strategy is not None or own.first is not None or own.is_exact:
            return found
        if self.conditions.total.is_affine or self.misfit(weight, found.point) < _FAR:
            return found
        natural, identity = self.parameters.natural(start), np.eye(len(weight))
        sizes = replace(self.conditions.vectors(natural, identity), centre=0.0).outer().diagonal() ** 0.5
        rough = Objective(Distance(self.conditions, identity / np.where(sizes > 0, sizes, 1), False), self.parameters)
        if (ascent := climb(rough.evaluate, start, Strategy(spherical=True, patience=100), 1.0)) is None:
            return found
        weight = self.first_weight(ascent.state.point)
        other = self.solve(weight, ascent.state.point)
        return other if other is not None and other.solved and self.misfit(weight, other.point) < _FAR else found

    def misfit(self, weight: Array, point: Array) -> float:
        """The squared distance of the moments' mean from zero, in standard deviations of a row."""
        return -2 * Objective(Distance(self.conditions, weight), self.parameters).value(point) / self.conditions.nobs

    def glide(self, weight: Array, point: Array, loose: bool) -> Approach | None:
        """Plain steps of Gauss and Newton, which need no second derivatives, provided that they close in fast.

        If `loose`, it stops once most of the way is covered, since the weight is about to change.
        """
        if self.strategy is not None or not point.size:
            return None
        parameters, criterion, lengths = self.parameters, Distance(self.conditions, weight, exact=False), [np.inf]
        while True:
            directions = parameters.jacobian(point)
            if not (evaluation := criterion.along(parameters.natural(point), directions)).is_finite:
                return None
            root, eigenvalues = decompose(evaluation.hessian)
            slope = evaluation.gradient @ directions @ root
            lengths.append(length := np.linalg.norm(slope))
            # On the way to a limit at infinity, steps shrink by a factor of only e.
            if not (eigenvalues[0] > WELL_CONDITIONED and length < lengths[-2] * (0.25 if length < 1 else 0.8)):
                return None
            if length < _STILL or (loose and length < min(0.1, lengths[1] / 10)):
                return Approach(point, root, np.True_, np.int64(len(lengths) - 2))
            point = point + root @ slope

    def follow_stiff(self, first: Array, point: Array) -> Stage | None:
        """The estimate under the user's matrix, where that weighs the moments so unevenly that Newton's method fails.

        The matrix only picks the combinations of the moments that are set to zero. Whitened, and beside others that
        the parameters do not move, those have the same solution and the same sandwich.
        """
        from scipy.linalg import qr

        parameters = self.parameters
        for _ in range(_MOST_STIFF_ROUNDS):
            basis = self.whitening(point).basis
            slopes = self.conditions.at(parameters.natural(point))[1] @ parameters.jacobian(point)
            if not np.isfinite(weighted := first.T @ slopes).all():
                return None
            # With the heaviest rows first, and pivots, each row keeps its own digits.
            order = np.argsort(-abs(weighted).max(axis=1))
            picked = first[:, order] @ qr(weighted[order], mode="economic", pivoting=True)[0]
            inner, unmoved = qr(np.linalg.solve(basis, picked), mode="economic")[0], qr(basis.T @ slopes)[0]
            weight = basis @ np.hstack([inner, unmoved[:, point.size :]])
            if (found := self.solve(weight, point)) is None or not found.solved:
                return None
            moves, point = abs(found.point - point), found.point
            if (moves <= 1e-4 * np.linalg.norm(found.root, axis=1)).all():
                return Stage(weight, found, np.True_, is_stand_in=True)
        return None

    def iterate(self, found: Approach) -> Stage:
        """Weigh and minimise in turn, until the estimate stays put, or moves only by rounding."""
        is_updated = self.weighting.kind == "cue"  # whose own criterion takes over
        anchor = None  # the weight once the estimate moves by less than its errors

        def goes_on(state: tuple[Stage, Array, Array]) -> Array:
            stage, _, rounds = state
            return ~stage.settled & (rounds < _MOST_ROUNDS) & (stage.source.solved | (rounds < 2))

        def advance(state: tuple[Stage, Array, Array]) -> tuple[Stage, Array, Array]:
            nonlocal anchor
            (weight, old, *_), before, rounds = state
            if self.strategy is None and anchor is None and before < 1:
                anchor = weight
            if anchor is None:
                whitening = self.whitening(old.point, weight)
                weight, admitted = whitening.basis, self.admits(whitening, old)
            else:
                weight, admitted = self.capped_weight(old.point, anchor)
            new = self.glide(weight, old.point, loose=True) or self.solve(weight, old.restart)
            new = new or old._replace(solved=np.False_)
            xp = namespace(new.point)
            errors = xp.linalg.norm(new.root, axis=1)
            moves = xp.maximum(abs(new.point - old.point) - 8 * EPSILON * abs(old.point), 0)
            change = xp.max(moves / xp.where(errors > 0, errors, np.inf))
            close = change < (0.1 if is_updated else _STILL)
            settled = admitted & new.solved & (close | ((change < 1e-4) & (change >= before)))
            new = new._replace(iterations=old.iterations + new.iterations)
            return Stage(weight, new, settled), change, rounds + 1

        xp, size = namespace(found.point), self.conditions.total.size
        first = Stage(xp.eye(size), found, xp.asarray(False)[()]), xp.asarray(np.inf, float), xp.asarray(0, int)
        stage = repeat(goes_on, advance, first)[0]
        return stage._replace(settled=stage.settled | is_updated)

    def capped_weight(self, point: Array, anchor: Array) -> tuple[Array, Array]:
        """The efficient weight, kept from growing without bound beside an earlier one; and whether it is sound.

        A dummy for one cluster or row fits its residual ever better, so the variance of its moment goes to zero.
        The estimate and its errors have a limit all the same. But if clusters are so few that the parameters and
        some combination of the moments can fit each one exactly, that limit is spurious.
        """
        meat = self.weighting.meat(self.conditions.vectors(self.parameters.natural(point), anchor))
        eigenvalues, vectors = np.linalg.eigh(np.nan_to_num(meat.matrix))
        capped, units = np.sum(eigenvalues < _SHRUNK), min(meat.df + 1, self.conditions.nobs)
        is_sound = (capped == 0) | (units > point.size + len(anchor) - capped)
        return anchor @ vectors / np.sqrt(np.maximum(eigenvalues, _SHRUNK)), is_sound

    def admits(self, whitening: Whitening, source: Approach) -> Array:
        """Whether the moments' covariance can be inverted, where it must be. On the host, the refusal is an error."""
        if self.weighting.is_exact or is_traced(whitening.null):
            return self.weighting.is_exact | ~whitening.null.any()
        if not whitening.null.any() or not source.solved:
            return np.True_
        raise InputError(
            f"The covariance of the moments is singular in {self.conditions.named(whitening.redundant)}: "
            "they are redundant or constant, or there are too few rows or clusters for so many moments. Drop a "
            "redundant moment, such as a collinear instrument, or pass a matrix as weighting=."
        )
