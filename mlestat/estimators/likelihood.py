"""A log-likelihood that is a sum over rows, as a criterion for the solver and a problem for inference."""

from dataclasses import dataclass

import numpy as np

from mlestat.engine import kernels
from mlestat.engine.barrier import with_barrier
from mlestat.engine.rows import RowFunction
from mlestat.engine.vectors import RowVectors
from mlestat.errors import InputError
from mlestat.inference.covariances import Covariance, Meat, Observed, OuterProduct, Robust
from mlestat.inference.problem import Problem, Variance
from mlestat.inputs.layout import listing
from mlestat.inputs.parameters import Parameters
from mlestat.numerics.arrays import Array, namespace
from mlestat.solver.newton import Evaluation
from mlestat.solver.objective import Criterion
from mlestat.solver.outcome import Cause, Outcome


@dataclass
class RowSum(Criterion):
    function: RowFunction

    def __post_init__(self) -> None:
        self.rows = self.function.data.nobs

    def evaluate(self, natural: Array) -> Evaluation:
        (value, magnitude), gradient, hessian = self.function.derivatives(kernels.hessian, natural)
        return Evaluation(value, gradient, hessian, magnitude)

    def along(self, natural: Array, directions: Array) -> Evaluation:
        (value, magnitude), gradient, hessian = self.function.derivatives(kernels.hessian_along, natural, directions)
        return Evaluation(value, gradient, hessian, magnitude)

    def value(self, natural: Array) -> Array:
        if self.function.is_small:
            return self.function.sum(kernels.hessian, natural)[0][0]
        return self.function.sum(kernels.total, natural)

    def gradient(self, natural: Array) -> Array:
        if not self.function.is_small and np.isfinite(gradient := self.function.sum(kernels.gradient, natural)).all():
            return gradient
        return self.evaluate(natural).gradient

    def subsample(self) -> "RowSum | None":
        function = self.function.subsample()
        return None if function is None else RowSum(function)

    def with_barrier(self, weight: float) -> "RowSum":
        return RowSum(self.function.variant(with_barrier, np.asarray(weight)))


class Likelihood(Problem):
    title = "Maximum likelihood"

    def __init__(self, function: RowFunction, parameters: Parameters) -> None:
        self.function, self.parameters, self.data = function, parameters, function.data
        self.criterion = RowSum(function)

    def loglik(self, outcome: Outcome) -> Array:
        return outcome.value * self.data.weight_scale

    def require_information_criteria(self) -> None:
        if self.data.weights is not None:
            raise InputError(
                "With sampling weights the criterion is not a likelihood, so there is no AIC or BIC. "
                "If the weights count repeated rows, pass them as frequencies=."
            )

    def score_vectors(self, point: Array, root: Array) -> RowVectors:
        """The rows' scores along the columns of `root`, which are directions in the coordinates."""
        arguments = self.parameters.natural(point), self.parameters.jacobian(point) @ root
        return RowVectors(self.function, kernels.scores, arguments, axes=root)

    def variance(self, outcome: Outcome, covariance: Covariance) -> Variance:
        basis = self.parameters.jacobian(outcome.point) @ outcome.root
        xp, size = namespace(basis), basis.shape[1]
        if isinstance(covariance, Observed):
            meat = Meat(xp.eye(size), "observed information")
        elif isinstance(covariance, OuterProduct):
            return Variance(basis, self._inverse_outer_product(outcome))
        else:
            assert isinstance(covariance, Robust)
            meat = covariance.meat(self.score_vectors(outcome.point, outcome.root))
        return Variance(basis, meat._replace(matrix=meat.matrix * np.nan) if outcome.cause is Cause.KINK else meat)

    def _inverse_outer_product(self, outcome: Outcome) -> Meat:
        products = self.score_vectors(outcome.point, outcome.root).outer(power=1)
        if isinstance(products, np.ndarray) and np.linalg.matrix_rank(products, rtol=1e-13, hermitian=True) < len(
            products
        ):
            raise InputError(
                "The outer product of the scores is singular: there are too few distinct rows, or some "
                'parameter fits its rows exactly. Use "observed" instead.'
            )
        return Meat(namespace(products).linalg.inv(products), "outer product of scores")

    def scores(self, outcome: Outcome) -> np.ndarray:
        function = self.function.with_zero_weights()
        arguments = self.parameters.natural(outcome.point), self.parameters.tangent_projection()
        return function.collect(kernels.scores, *arguments)

    def explain_invalid_start(self, natural: np.ndarray) -> str:
        problem = self.function.explain_not_finite(natural, "The log-likelihood", self.parameters.layout)
        if problem is not None:
            return problem
        evaluation = self.criterion.evaluate(natural)
        broken = ~np.isfinite(evaluation.gradient + evaluation.hessian.diagonal()) & ~self.parameters.held
        if not broken.any():
            return "The log-likelihood overflows at the start. Start nearer the answer, or rescale the columns."
        return (
            f"The log-likelihood has no finite derivative in {listing(self.parameters.layout.named(broken))} at "
            "the start or near it. Look for a square root, a power or a norm of something that is zero there."
        )
