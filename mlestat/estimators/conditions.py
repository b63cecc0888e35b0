"""Moment conditions, as a problem for the solver and for inference."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from mlestat.covariance.kinds import Covariance, Meat, Misspecified, Robust, Variance
from mlestat.engine.vectors import RowVectors
from mlestat.errors import InputError
from mlestat.estimators.distances import SOLVED, Conditions, Distance, UpdatedDistance
from mlestat.estimators.weighting import Stage, Weighting
from mlestat.fitting.jackknife import jackknife_variance
from mlestat.fitting.problem import Problem
from mlestat.fitting.traced import implicit
from mlestat.inference.hypothesis import TestResult
from mlestat.inputs.data import Data
from mlestat.numerics.arrays import Array, namespace
from mlestat.numerics.matrices import inverse_root
from mlestat.solver.jumps import unexplained
from mlestat.solver.newton import Strategy
from mlestat.solver.objective import Criterion, Objective
from mlestat.solver.outcome import Cause, Outcome, blame_all

_LABELS = {
    "exact": "none needed (exactly identified)",
    "one_step": "one step, with the matrix given",
    "two_step": "two-step",
    "iterated": "iterated",
    "cue": "continuously updated",
}


@dataclass(frozen=True, eq=False)
class MomentProblem(Problem):
    weighting: Weighting
    stage: Stage = None  # type: ignore[assignment]  # until it is settled

    title = "Generalised method of moments"
    has_likelihood = False
    criterion_name = Distance.name
    ratio_name = "Distance"

    @property
    def conditions(self) -> Conditions:
        return self.weighting.conditions

    @cached_property
    def criterion(self) -> Criterion:
        if self.weighting.kind == "cue":
            return self.updated_criterion(self.dependence)[0]
        return Distance(self.conditions, self.stage.weight)

    def updated_criterion(self, covariance: Covariance) -> tuple[Criterion, int]:
        self.data.require_in_memory('The criterion behind weighting="cue", the S test and confidence_set')
        if self.weighting.noise is not None:
            raise InputError("The continuously updated criterion would leave out the noise of the simulated mean.")
        vectors = self.conditions.vectors(self.parameters.natural(self.stage.source.point), self.stage.weight)
        tuned = self.weighting.under(covariance).covariance.tuned(vectors)
        return UpdatedDistance(self.conditions, tuned, self.stage.weight), self.conditions.total.size

    @property
    def key(self) -> Hashable:
        own = self.weighting
        arrays = (np.asarray(array).tobytes() for array in (self.conditions.offset, own.first) if array is not None)
        return super().key, own.kind, self.conditions.centred, own.noise and own.noise.function.key, *arrays

    @property
    def dependence(self) -> Robust:
        return self.weighting.covariance

    @property
    def restrictions(self) -> int:
        return self.conditions.total.size - self.parameters.size

    def on(self, data: Data, covariance: Covariance) -> Self:
        function = self.function.on(data)
        weighting = replace(self.weighting.under(covariance), conditions=self.conditions.on(function))
        return replace(self, function=function, weighting=weighting)

    def recentred(self, natural: Array) -> Self:
        if self.weighting.noise is not None:
            raise InputError("Resampling the rows would leave out the noise of the simulated mean. Use fit.se.")
        offset = self.conditions.at(natural)[0] / self.conditions.nobs if self.restrictions else 0.0
        conditions = Conditions(self.function, offset, self.conditions.centred)
        return replace(self, weighting=replace(self.weighting, conditions=conditions))

    def prepare(self, start: Array, strategy: Strategy | None) -> tuple[Stage, Array] | None:
        return self.weighting.find(self.parameters, start, strategy)

    def settled(self, prepared: Stage) -> Self:
        return replace(self, stage=prepared)

    def following(self, point: Array) -> Self:
        kind, source = self.weighting.kind, self.stage.source
        if kind not in ("two_step", "iterated"):
            return self
        if kind == "two_step":
            first = Objective(Distance(self.conditions, self.weighting.first), self.parameters)
            point = implicit(first.gradient, source.point, source.root)
        return self.settled(self.stage._replace(weight=self._efficient_weight(self.parameters.natural(point))[0]))

    def accepts(self, value: Array) -> Array:
        return self.stage.settled & ((-2 * value < SOLVED) | (not self.weighting.is_exact))

    def judge(self, outcome: Outcome) -> Outcome:
        is_exact, parameters = self.weighting.is_exact, self.parameters
        outcome = replace(outcome, iterations=outcome.iterations + int(self.stage.source.iterations))
        is_found = outcome.cause.status.ok and self.accepts(outcome.value)
        if self.can_jump and parameters.size:
            root = outcome.root if is_found and outcome.root.size else None
            if (jumping := self.jumps(outcome.point, root)).any():
                cause = Cause.JUMP_AT_ROOT if is_found and is_exact else Cause.JUMP_IN_THE_WAY
                return replace(blame_all(outcome, cause, parameters), moments=self.conditions.named(jumping))
        if outcome.cause is Cause.RIDGE and (stuck := self._on_plateau(outcome.point)).any():
            return replace(blame_all(outcome, Cause.PLATEAU, parameters), culprits=stuck)
        stalled = outcome.cause.status.ok or (is_exact and outcome.cause is Cause.RUNAWAY)
        if self.accepts(outcome.value) or not stalled:
            return outcome
        return blame_all(outcome, Cause.UNREACHED if is_exact else Cause.UNSETTLED, parameters)

    def jumps(self, point: Array, root: Array | None) -> Array:
        """Without a root, each coordinate moves by its error were all others known, or by a tenth if it has none."""
        xp, weight = namespace(point), self.stage.weight
        if self.weighting.kind == "one_step":
            weight = self.weighting.whitening(self.parameters, point)

        def measure(natural: Array) -> tuple[Array, Array]:
            total, jacobian = self.conditions.at(natural)
            return total @ weight, weight.T @ jacobian

        slopes = measure(self.parameters.natural(point))[1] @ self.parameters.jacobian(point)
        if root is None:
            lengths = np.linalg.norm(slopes, axis=0)
            has_slope = lengths * (1 + abs(point)) > 1e-10  # less can be what rounding leaves of none
            frame = np.diag(np.where(has_slope, 1 / lengths, (1 + abs(point)) / 10))
        else:
            frame = root @ inverse_root((slopes @ root).T @ (slopes @ root))
        share = 0.02 if self.weighting.noise is None else 0.05  # a sampler that rejects draws jumps a little
        unweight = xp.linalg.inv(weight)
        gaps = unexplained(measure, self.parameters, point, frame, share) @ unweight
        gaps = gaps / xp.linalg.norm(unweight, axis=0)
        return abs(gaps) > 0.02 * abs(gaps).max()

    def _on_plateau(self, point: np.ndarray) -> np.ndarray:
        """The elements in which the moments have no slope at this point, and yet change further away."""
        natural = self.parameters.natural(point)
        total, jacobian = self.conditions.at(natural)
        stuck = np.zeros(natural.size, bool)
        for axis in np.eye(point.size)[~(jacobian @ self.parameters.jacobian(point)).any(axis=0)]:
            for length in (1, -1, 1e3, -1e3, 1e9, -1e9):
                moved = self.parameters.natural(point + length * axis * (1 + abs(point)))
                if np.linalg.norm((self.conditions.at(moved)[0] - total) @ self.stage.weight) > 1e-3:
                    stuck |= moved != natural
                    break
        return stuck

    def information(self, natural: Array, directions: Array) -> Array:
        return -Distance(self.conditions, self.stage.weight, exact=False).along(natural, directions).hessian

    def check(self, covariance: Covariance) -> None:
        if not isinstance(covariance, Robust | Misspecified):
            raise InputError(
                'Moment conditions have no likelihood, and so no information. Use "sandwich", "misspecified", '
                "ml.cluster or ml.hac."
            )

    def linearise(self, natural: Array, basis: Array) -> tuple[Array, RowVectors]:
        weight = self._efficient_weight(natural)[0] if self.weighting.kind == "cue" else self.stage.weight
        return basis, self.conditions.vectors(natural, -weight @ self._inverse_slopes(natural, basis, weight).T)

    def variance(self, natural: Array, basis: Array, covariance: Covariance) -> Variance:
        if isinstance(covariance, Misspecified) and self.restrictions:
            if self.stage.is_stand_in:
                raise InputError(
                    'The weight matrix is too uneven, in the units of these moments, for cov="misspecified". Centre '
                    "and scale the instruments."
                )
            return jackknife_variance(self, self.dependence, natural, basis)
        weighting = self.weighting.under(covariance)
        if not self.restrictions or self.refuse_ratio(weighting.covariance):
            return Variance(basis, weighting.meat(self.linearise(natural, basis)[1]))
        weight, meat = self._efficient_weight(natural)
        inverse = self._inverse_slopes(natural, basis, weight)
        return Variance(basis, Meat(inverse @ inverse.T, f"efficient, from {meat.label}", meat.df))

    def scores(self, natural: Array) -> Array:
        weight, jacobian = self.stage.weight, self.conditions.at(natural)[1]
        directions = -weight @ (weight.T @ jacobian) @ self.parameters.tangent_projection()
        vectors = self.conditions.vectors(natural, directions)
        return replace(vectors, function=self.function.with_zero_weights()).collect()

    def explain_invalid_start(self, natural: np.ndarray) -> str:
        return self.function.explain_not_finite(natural, "A moment", self.parameters.layout) or (
            "The moments overflow, or have no finite derivative, at the start and near it. Try another start."
        )

    def refuse_ratio(self, covariance: Covariance) -> str | None:
        if self.weighting.kind == "one_step":
            return "the weight matrix is not the efficient one"
        return None if covariance == self.dependence else "the fit was weighted under another covariance"

    def j_test(self, value: Array, covariance: Covariance) -> TestResult:
        if not self.restrictions:
            raise InputError("There are as many moments as parameters, so there is no restriction to test.")
        reason = self.refuse_ratio(self.dependence if isinstance(covariance, Misspecified) else covariance)
        if reason is not None:
            raise InputError(f"J is not chi-square, because {reason}. Fit with that cov= and the default weighting.")
        return TestResult.chi_square("J test of the over-identifying restrictions", -2 * value, self.restrictions)

    def facts(self, value: float, covariance: Covariance) -> dict[str, str]:
        facts = {"Moments": f"{self.conditions.total.size}", "Weighting": _LABELS[self.weighting.kind]}
        if self.restrictions and self.weighting.kind != "one_step":
            facts["Weighting"] += ", centred" if self.conditions.centred else ", uncentred"
            facts["J test"] = self.j_test(value, self.dependence).brief
        return facts

    def _efficient_weight(self, natural: Array) -> tuple[Array, Meat]:
        """A root of the inverse of the moments' covariance at this point, and that covariance under the last weight."""
        meat = self.weighting.meat(self.conditions.vectors(natural, self.stage.weight))
        floor = 1e-12 * (self.weighting.kind == "iterated")  # for a variance that iterating drives to zero
        return self.stage.weight @ inverse_root(meat.matrix + floor * np.eye(len(meat.matrix))), meat

    def _inverse_slopes(self, natural: Array, basis: Array, weight: Array) -> Array:
        slopes = weight.T @ self.conditions.at(natural, weight)[1] @ basis
        xp = namespace(slopes)
        if not slopes.size or (xp is np and not np.isfinite(slopes).all()):
            return slopes.T * np.nan
        return xp.linalg.pinv(slopes, rtol=0.0)
