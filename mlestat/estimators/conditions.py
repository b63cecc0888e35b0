"""Moment conditions, as a problem for the solver and for inference."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from mlestat.covariance.kinds import Covariance, Meat, Misspecified, Robust, Variance
from mlestat.engine.sums import VectorSum
from mlestat.engine.vectors import RowVectors
from mlestat.errors import InputError
from mlestat.estimators.distances import Conditions, Distance, UpdatedDistance
from mlestat.estimators.whitening import Whitening, whiten
from mlestat.fitting.jackknife import jackknife_variance
from mlestat.fitting.problem import Problem
from mlestat.fitting.traced import implicit
from mlestat.inference.hypothesis import TestResult
from mlestat.inputs.data import Data
from mlestat.inputs.layout import listing
from mlestat.inputs.parameters import Parameters
from mlestat.numerics.arrays import EPSILON, Array, is_traced, namespace, repeat
from mlestat.numerics.matrices import inverse_root
from mlestat.solver.ascent import climb
from mlestat.solver.loop import Approach, approach
from mlestat.solver.newton import Strategy
from mlestat.solver.objective import Criterion, Objective
from mlestat.solver.outcome import Cause, Outcome

_MOST_ROUNDS = 300
_LABELS = {
    "exact": "none needed (exactly identified)",
    "one_step": "one step, with the matrix given",
    "two_step": "two-step",
    "iterated": "iterated",
    "cue": "continuously updated",
}


class Stage(NamedTuple):
    """A weight matrix, `weight @ weight.T`, with the estimate from which it was made."""

    weight: Array
    source: Approach
    settled: Array


@dataclass(frozen=True, eq=False)
class MomentProblem(Problem):
    conditions: Conditions
    covariance: Robust  # of the moments, behind the weighting
    weighting: str
    first: Array | None  # a root of the first step's weight matrix, or None to choose one free of units
    noise: VectorSum | None = None  # the covariance of a simulated mean
    stage: Stage | None = None

    title = "Generalised method of moments"
    has_likelihood = False
    criterion_name = Distance.name
    ratio_name = "Distance"

    @cached_property
    def criterion(self) -> Criterion:
        assert self.stage is not None
        if self.weighting == "cue":
            return self.updated_criterion(self.covariance)[0]
        return Distance(self.conditions, self.stage.weight)

    def updated_criterion(self, covariance: Covariance) -> tuple[Criterion, int]:
        assert self.stage is not None
        self.data.require_in_memory('The criterion behind weighting="cue", the S test and confidence_set')
        if self.noise is not None:
            raise InputError("The continuously updated criterion would leave out the noise of the simulated mean.")
        robust = covariance if isinstance(covariance, Robust) else self.covariance
        vectors = self.conditions.vectors(self.parameters.natural(self.stage.source.point), self.stage.weight)
        return UpdatedDistance(self.conditions, robust.tuned(vectors), self.stage.weight), self.conditions.total.size

    @property
    def key(self) -> Hashable:
        arrays = (np.asarray(array).tobytes() for array in (self.conditions.offset, self.first) if array is not None)
        return super().key, self.weighting, self.conditions.centred, self.noise and self.noise.function.key, *arrays

    @property
    def dependence(self) -> Covariance:
        return self.covariance

    @property
    def restrictions(self) -> int:
        return self.conditions.total.size - self.parameters.size

    def on(self, data: Data, covariance: Covariance) -> Self:
        function, own = self.function.on(data), self.conditions
        robust = covariance if isinstance(covariance, Robust) else self.covariance
        conditions = Conditions(function, own.offset, own.centred)
        return replace(self, function=function, conditions=conditions, covariance=robust)

    def recentred(self, natural: Array) -> Self:
        if self.noise is not None:
            raise InputError("Resampling the rows would leave out the noise of the simulated mean. Use fit.se.")
        offset = self.conditions.at(natural)[0] / self.conditions.nobs if self.restrictions else 0.0
        return replace(self, conditions=Conditions(self.function, offset, self.conditions.centred))

    def prepare(self, start: Array, strategy: Strategy | None) -> tuple[Stage, Array] | None:
        weight = self._first_weight(start, rough=True)
        found = self._minimise(weight, self._warm(weight, start), strategy)
        if found is None:
            return None
        if self.weighting == "one_step":
            return Stage(self._first_weight(found.point), found, np.True_), found.restart
        stage = self._iterate(found, strategy) if self.weighting in ("iterated", "cue") else None
        if stage is None:
            whitening = self._whitening(found.point)
            stage = Stage(whitening.basis, found, self._admits(whitening, found) & (found.solved | self._is_exact))
        return stage, stage.source.restart

    def settled(self, prepared: Stage) -> Self:
        return replace(self, stage=prepared)

    def following(self, point: Array) -> Self:
        stage = self.stage
        assert stage is not None
        if self.weighting not in ("two_step", "iterated"):
            return self
        if self.weighting == "two_step":
            first = Objective(Distance(self.conditions, self.first), self.parameters)
            point = implicit(first.gradient, stage.source.point, stage.source.root)
        variance = self._meat(self.conditions.vectors(self.parameters.natural(point), stage.weight)).matrix
        return self.settled(stage._replace(weight=stage.weight @ inverse_root(variance)))

    def accepts(self, value: Array) -> Array:
        assert self.stage is not None
        return self.stage.settled & ((value > -1e-6) | (not self._is_exact))

    def judge(self, outcome: Outcome) -> Outcome:
        assert self.stage is not None
        outcome = replace(outcome, iterations=outcome.iterations + int(self.stage.source.iterations))
        stalled = outcome.cause.status.ok or (self._is_exact and outcome.cause is Cause.RUNAWAY)
        if self.accepts(outcome.value) or not stalled:
            return outcome
        return blame_all(outcome, Cause.UNREACHED if self._is_exact else Cause.UNSETTLED, self.parameters)

    def information(self, natural: Array, directions: Array) -> Array:
        assert self.stage is not None
        return -Distance(self.conditions, self.stage.weight, exact=False).along(natural, directions).hessian

    def check(self, covariance: Covariance) -> None:
        if not isinstance(covariance, Robust | Misspecified):
            raise InputError(
                'Moment conditions have no likelihood, and so no information. Use "sandwich", "misspecified", '
                "ml.cluster or ml.hac."
            )

    def linearise(self, natural: Array, basis: Array) -> tuple[Array, RowVectors]:
        assert self.stage is not None
        weight = self.stage.weight
        if self.weighting == "cue":
            weight = weight @ inverse_root(self._meat(self.conditions.vectors(natural, weight)).matrix)
        return basis, self.conditions.vectors(natural, -weight @ _left_inverse(self._slopes(natural, basis, weight)).T)

    def variance(self, natural: Array, basis: Array, covariance: Covariance) -> Variance:
        if isinstance(covariance, Misspecified) and self.restrictions:
            return jackknife_variance(self, self.covariance, natural, basis)
        covariance = covariance if isinstance(covariance, Robust) else self.covariance
        if not (self._is_efficient(covariance) and self.restrictions):
            return Variance(basis, self._meat(self.linearise(natural, basis)[1], covariance))
        assert self.stage is not None
        meat = self._meat(self.conditions.vectors(natural, self.stage.weight))
        root = inverse_root(meat.matrix)
        inverse = _left_inverse(self._slopes(natural, basis, self.stage.weight @ root))
        return Variance(basis, Meat(inverse @ inverse.T, f"efficient, from {meat.label}", meat.df))

    def scores(self, natural: Array) -> Array:
        assert self.stage is not None
        weight, jacobian = self.stage.weight, self.conditions.at(natural)[1]
        directions = -weight @ (weight.T @ jacobian) @ self.parameters.tangent_projection()
        vectors = self.conditions.vectors(natural, directions)
        return replace(vectors, function=self.function.with_zero_weights()).collect()

    def explain_invalid_start(self, natural: np.ndarray) -> str:
        return self.function.explain_not_finite(natural, "A moment", self.parameters.layout) or (
            "The moments overflow, or have no finite derivative, at the start and near it. Try another start."
        )

    def refuse_ratio(self, covariance: Covariance) -> str | None:
        if self.weighting == "one_step":
            return "the weight matrix is not the efficient one"
        return None if self._is_efficient(covariance) else "the fit was weighted under another covariance"

    def j_test(self, value: Array, covariance: Covariance) -> TestResult:
        if not self.restrictions:
            raise InputError("There are as many moments as parameters, so there is no restriction to test.")
        reason = self.refuse_ratio(self.covariance if isinstance(covariance, Misspecified) else covariance)
        if reason is not None:
            raise InputError(f"J is not chi-square, because {reason}. Fit with that cov= and the default weighting.")
        return TestResult.chi_square("J test of the over-identifying restrictions", -2 * value, self.restrictions)

    def facts(self, value: float, covariance: Covariance) -> dict[str, str]:
        facts = {"Moments": f"{self.conditions.total.size}", "Weighting": _LABELS[self.weighting]}
        if self.restrictions and self.weighting != "one_step":
            test = self.j_test(value, self.covariance)
            facts["Weighting"] += ", centred" if self.conditions.centred else ", uncentred"
            facts["J test"] = test.brief
        return facts

    @property
    def _is_exact(self) -> bool:
        return self.weighting == "exact"

    def _is_efficient(self, covariance: Covariance) -> bool:
        return self.weighting != "one_step" and covariance == self.covariance

    def _slopes(self, natural: Array, basis: Array, weight: Array) -> Array:
        return weight.T @ self.conditions.at(natural, weight)[1] @ basis

    def _meat(self, vectors: RowVectors, covariance: Robust | None = None) -> Meat:
        meat = (covariance or self.covariance).meat(vectors)
        if self.noise is None:
            return meat
        noise = VectorSum(self.noise.function.on(Data.single_row(self.data.is_traced))).value(vectors.arguments[0])
        added = self.conditions.nobs**2 * vectors.basis.T @ noise.reshape(len(vectors.basis), -1) @ vectors.basis
        return Meat(meat.matrix + added, f"{meat.label}, plus simulation noise", meat.df)

    def _whitening(self, point: Array, guess: Array | None = None, rough: bool = False) -> Whitening:
        """A `rough` one, from some of the rows, only sets the scale of a first step."""
        natural, conditions = self.parameters.natural(point), self.conditions
        guess = np.eye(conditions.total.size) if guess is None else guess
        total, jacobian = conditions.at(natural, guess)
        part = conditions.function.subsample() if rough and conditions.total.function is self.function else None

        def variance_in(basis: Array) -> Array:
            vectors = conditions.vectors(natural, basis, centred=rough or self._is_exact)
            if part is not None:
                return replace(vectors, function=part).outer() * conditions.nobs / part.data.nobs
            return vectors.outer() if rough else self._meat(vectors).matrix

        sizes = (abs(total) + abs(jacobian) @ abs(natural)) / conditions.nobs**0.5
        return whiten(variance_in, guess, jacobian, sizes)

    def _first_weight(self, point: Array, rough: bool = False) -> Array:
        """The user's matrix is scaled so that one unit of the criterion is at most a standard error, either way."""
        basis = self._whitening(point, rough=rough).basis
        if self.first is None:
            return basis
        xp = namespace(basis, self.first)
        sizes = xp.linalg.svd(xp.nan_to_num(xp.linalg.solve(basis, self.first)), compute_uv=False)
        return self.first / xp.maximum(sizes[-1], 1e-8 * sizes[0])

    def _warm(self, weight: Array, start: Array) -> Array:
        """A start from some of the rows, where each step would otherwise cost a pass over many."""
        own = self.conditions
        if own.total.is_affine or own.total.function.is_small or (part := own.total.function.subsample()) is None:
            return start
        weight = weight * np.sqrt(own.nobs / part.data.nobs)
        objective = Objective(Distance(Conditions(part, own.offset, own.centred), weight, False), self.parameters)
        ascent = climb(objective.evaluate, start, Strategy(tolerance=0.5, patience=30), 1.0)
        if ascent is None or not (ascent.state.decrement < 0.5 and ascent.state.curvature.is_definite):
            return start
        whole = Objective(Distance(own, weight), self.parameters)
        return max(start, ascent.state.point, key=whole.value)

    def _minimise(self, weight: Array, start: Array, strategy: Strategy | None) -> Approach | None:
        criterion = Distance(self.conditions, weight, exact=not self._is_exact)
        return approach(Objective(criterion, self.parameters), start, strategy)

    def _iterate(self, found: Approach, strategy: Strategy | None) -> Stage:
        """Weigh and minimise in turn, until the estimate stays put, or moves only by rounding."""

        def goes_on(state: tuple[Stage, Array, Array]) -> Array:
            stage, _, rounds = state
            return ~stage.settled & (rounds < _MOST_ROUNDS) & (stage.source.solved | (rounds < 2))

        def advance(state: tuple[Stage, Array, Array]) -> tuple[Stage, Array, Array]:
            (weight, old, _), before, rounds = state
            whitening = self._whitening(old.point, weight)
            admitted = self._admits(whitening, old)
            new = self._minimise(whitening.basis, old.restart, strategy) or old._replace(solved=np.False_)
            xp = namespace(new.point)
            errors = xp.linalg.norm(new.root, axis=1)
            moves = xp.maximum(abs(new.point - old.point) - 8 * EPSILON * abs(old.point), 0)
            change = xp.max(moves / xp.where(errors > 0, errors, np.inf))
            close = change < (0.1 if self.weighting == "cue" else 1e-7)
            settled = admitted & new.solved & (close | ((change < 1e-4) & (change >= before)))
            new = new._replace(iterations=old.iterations + new.iterations)
            return Stage(whitening.basis, new, settled), change, rounds + 1

        xp, size = namespace(found.point), self.conditions.total.size
        first = Stage(xp.eye(size), found, xp.asarray(False)[()]), xp.asarray(np.inf, float), xp.asarray(0, int)
        stage = repeat(goes_on, advance, first)[0]
        return stage._replace(settled=stage.settled | (self.weighting == "cue"))

    def _admits(self, whitening: Whitening, source: Approach) -> Array:
        """Whether the moments' covariance can be inverted, where it must be. On the host, the refusal is an error."""
        if self._is_exact or is_traced(whitening.null):
            return self._is_exact | ~whitening.null.any()
        if not whitening.null.any() or not source.solved:
            return np.True_
        spread = np.linalg.norm(np.linalg.inv(whitening.basis)[~whitening.null], axis=0)
        loadings = np.abs(whitening.basis[:, whitening.null]) * np.where(spread > 0, spread, 1.0)[:, None]
        names = self.conditions.total.layout.named((loadings > 1e-4 * loadings.max(axis=0)).any(axis=1))
        moments = listing([name.replace("value[", "moment[") for name in names])
        raise InputError(
            f"The covariance of the moments is singular in {moments}: "
            "they are redundant or constant, or there are too few rows or clusters for so many moments. Drop a "
            "redundant moment, such as a collinear instrument, or pass a matrix as weighting=."
        )


def blame_all(outcome: Outcome, cause: Cause, parameters: Parameters) -> Outcome:
    return replace(outcome, cause=cause, culprits=~parameters.held, root=outcome.root[:, :0])


def _left_inverse(matrix: Array) -> Array:
    xp = namespace(matrix)
    if not matrix.size or (xp is np and not np.isfinite(matrix).all()):
        return matrix.T * np.nan
    return xp.linalg.pinv(matrix, rtol=0.0)
