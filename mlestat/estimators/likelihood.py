"""A log-likelihood that is a sum over rows, as a problem for the solver and for inference."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mlestat.covariance.expected import Expected, Integrated
from mlestat.covariance.kinds import Covariance, Declared, Meat, Observed, OuterProduct, Robust, Sandwich, Variance
from mlestat.engine import kernels
from mlestat.engine.rows import RowFunction
from mlestat.engine.vectors import RowVectors
from mlestat.errors import InputError
from mlestat.estimators.criteria import RowSum, Total
from mlestat.estimators.penalties import Jeffreys, Penalty
from mlestat.fitting.problem import Problem
from mlestat.inputs.layout import listing
from mlestat.numerics.arrays import Array, is_traced, namespace
from mlestat.solver.jumps import unexplained
from mlestat.solver.objective import Criterion
from mlestat.solver.outcome import Cause, Outcome, blame_all


@dataclass(frozen=True, eq=False)
class Likelihood(Problem):
    penalty: Penalty | None = None

    title = "Maximum likelihood"

    @cached_property
    def criterion(self) -> Criterion:
        if self.penalty is None:
            return RowSum(self.function.compact)
        return Total(RowSum(self.function.compact), self.penalty.criterion(self.function))

    @property
    def key(self) -> Hashable:
        return super().key, self.penalty and self.penalty.key

    @property
    def is_penalised(self) -> bool:
        return self.penalty is not None

    def judge(self, outcome: Outcome) -> Outcome:
        if isinstance(self.penalty, Jeffreys) and outcome.cause.status.ok:
            self.penalty.verify(self.function, self.parameters, outcome)
        has_errors = outcome.cause.status in ("converged", "boundary") and outcome.root.size
        if self.can_jump and has_errors and self.jumps(outcome.point, outcome.root).any():
            return blame_all(outcome, Cause.JUMP, self.parameters)
        return outcome

    def jumps(self, point: Array, root: Array) -> Array:
        """A part of the rows, with its wider errors, is enough to clear the whole."""

        def within(criterion: Criterion, errors: Array) -> Array:
            measure = lambda natural: criterion.evaluate(natural)[:2]
            return unexplained(measure, self.parameters, point, errors) != 0

        part = None if self.data.is_traced else self.criterion.subsample()
        if part is not None and not within(part, root * (self.criterion.rows / part.rows) ** 0.5):
            return np.False_
        return within(self.criterion, root)

    def loglik(self, natural: Array, value: Array) -> Array:
        unpenalised = value if self.penalty is None else RowSum(self.function.compact).value(natural)
        return unpenalised * self.data.weight_scale

    def refuse_criteria(self) -> str | None:
        if self.data.weights is not None:
            return (
                "With sampling weights the criterion is not a likelihood, so there is no AIC or BIC. "
                "If the weights count repeated rows, pass them as frequencies=."
            )
        if self.penalty is not None and not isinstance(self.penalty, Jeffreys):
            return "A penalty leaves the parameters less than free, so counting them gives no valid AIC or BIC."
        return None

    def refuse_ratio(self, covariance: Covariance) -> str | None:
        if self.data.weights is not None:
            return "with sampling weights the criterion is not a likelihood"
        if not isinstance(covariance, Observed | OuterProduct | Expected):
            return 'it presumes that the model is right, which this covariance does not (see with_cov("observed"))'
        return None

    def facts(self, value: float, covariance: Covariance) -> dict[str, str]:
        return (
            {} if self.penalty is None else {"Penalty": f"{self.penalty.label}; with it the criterion is {value:.3f}"}
        )

    def check(self, covariance: Covariance) -> None:
        if isinstance(covariance, Robust):
            self.data.require_several("A robust covariance")
        if isinstance(covariance, Integrated):
            covariance.kernel(self.function)
        if isinstance(covariance, Declared):
            raise InputError(
                'cov must be ml.expected(support) or ml.expected(simulate=...) here: plain "expected" is for the '
                "fit of a family, which knows its distribution."
            )

    def model(self) -> RowFunction | None:
        return None if self.refuse_criteria() else self.function

    def log_densities(self, natural: Array) -> tuple[RowFunction, Array] | None:
        return self.function, natural

    def expected_information(self, natural: Array, basis: Array, covariance: Expected) -> Array:
        assert not isinstance(covariance, Declared)
        return covariance.information(self.function, self.parameters.layout, natural, basis)

    def linearise(self, natural: Array, basis: Array) -> tuple[Array, RowVectors]:
        vectors = RowVectors(self.function, kernels.scores, (natural, basis))
        return basis, vectors if self.penalty is None else vectors.centred()

    def variance(self, natural: Array, basis: Array, covariance: Covariance) -> Variance:
        if isinstance(covariance, Observed):
            if isinstance(self.penalty, Jeffreys):
                curvature = -RowSum(self.function).evaluate(natural).hessian
                return Variance(basis, _inverse(basis.T @ curvature @ basis, "observed information, unpenalised"))
            label = "observed information" + ", with the penalty's curvature" * (self.penalty is not None)
            return Variance(basis, Meat(np.eye(basis.shape[1]), label))
        if isinstance(covariance, Expected):
            return Variance(basis, _inverse(self.expected_information(natural, basis, covariance), covariance.label))
        vectors = self.linearise(natural, basis)[1]
        if isinstance(covariance, OuterProduct):
            return Variance(basis, _inverse(vectors.outer(power=1), "outer product of scores"))
        return Variance(basis, (covariance if isinstance(covariance, Robust) else Sandwich()).meat(vectors))

    def scores(self, natural: Array) -> Array:
        function = self.function.with_zero_weights()
        return function.collect(kernels.scores, natural, self.parameters.tangent_projection())

    def explain_invalid_start(self, natural: np.ndarray) -> str:
        problem = self.function.explain_not_finite(natural, "The log-likelihood", self.parameters.layout)
        if problem is not None:
            return problem
        evaluation = RowSum(self.function).evaluate(natural)
        broken = ~np.isfinite(evaluation.gradient + evaluation.hessian.diagonal()) & ~self.parameters.held
        if broken.any():
            return (
                f"The log-likelihood has no finite derivative in {listing(self.parameters.layout.named(broken))} at "
                "the start or near it. Look for a square root, a power or a norm of something that is zero there."
            )
        if self.penalty is not None and evaluation.magnitude < 1e100:
            return self.penalty.failure
        return "The log-likelihood overflows at the start. Start nearer the answer, or rescale the columns."


def _inverse(information: Any, label: str) -> Meat:
    if not is_traced(information) and information.size:
        eigenvalues = np.linalg.eigvalsh(np.nan_to_num(information))
        if not eigenvalues[0] > 1e-13 * eigenvalues[-1]:
            raise InputError(
                f"The {label} is singular: there are too few distinct rows, or some parameter fits its rows "
                "exactly. Use another covariance."
            )
    return Meat(namespace(information).linalg.inv(information), label)
