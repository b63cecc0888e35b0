"""What `penalty=` subtracts from a log-likelihood."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.covariance.expected import Integrated, Simulated
from mlestat.covariance.kinds import Covariance
from mlestat.engine import kernels
from mlestat.engine.rows import RowFunction
from mlestat.engine.sums import VectorSum
from mlestat.errors import InputError
from mlestat.estimators.criteria import RowSum
from mlestat.inputs.data import Data
from mlestat.inputs.parameters import Parameters
from mlestat.numerics.arrays import Array, namespace
from mlestat.numerics.limits import require_room
from mlestat.numerics.matrices import inverse_root
from mlestat.solver import newton
from mlestat.solver.newton import Evaluation
from mlestat.solver.objective import Criterion
from mlestat.solver.outcome import Outcome


@dataclass(frozen=True)
class OfParameters:
    negated: RowFunction

    label = "a function of the parameters"
    failure = "The penalty, or one of its first two derivatives, is not finite at the start or near it."

    @property
    def key(self) -> Hashable:
        return self.negated.key

    def criterion(self, function: RowFunction) -> Criterion:
        return RowSum(self.negated.on(Data.single_row(function.data.is_traced)))


@dataclass(frozen=True, eq=False)
class Jeffreys:
    """Half the log-determinant of the expected information, over the free directions of the natural scale."""

    directions: np.ndarray
    expected: Integrated | None  # None where the Hessian is its own expectation

    label = "Jeffreys (Firth)"
    failure = (
        "Firth's penalty needs an information matrix that is positive definite at the start. Look for collinear "
        'columns. If the Hessian depends on the response, also pass cov=ml.expected(support, over="y").'
    )

    @property
    def key(self) -> Hashable:
        return self.directions.tobytes(), self.expected

    def criterion(self, function: RowFunction) -> Criterion:
        information = _minus_hessian if self.expected is None else self.expected.kernel(function)
        return _LogDeterminant(function, information, self.directions)

    def verify(self, function: RowFunction, parameters: Parameters, outcome: Outcome) -> None:
        """Refuse the estimate unless the matrix behind it was the expected information."""
        natural, basis = parameters.natural(outcome.point), parameters.push(outcome.point, outcome.root)
        if self.expected is not None:
            self.expected.information(function, parameters.layout, natural, basis)
        elif not _is_canonical(function, natural + basis.sum(axis=1) / 10, basis):
            raise InputError(
                'penalty="firth" needs the expected information, and this Hessian depends on the response. '
                'Say what the response is with cov=ml.expected(support, over="y").'
            )


Penalty = OfParameters | Jeffreys


def as_penalty(penalty: Any, parameters: Parameters, covariance: Covariance) -> Penalty | None:
    if callable(penalty):
        negated = VectorSum.of_parameters(lambda p: -jnp.asarray(penalty(p)), parameters.layout, "penalty")
        if negated.function.program.graph.output.shape:
            raise InputError("penalty must return one number. Add up its terms with jnp.sum.")
        return OfParameters(negated.function)
    if penalty is None:
        return None
    if not (isinstance(penalty, str) and penalty == "firth"):
        raise InputError(f'penalty must be a function of the parameters or "firth", not {penalty!r}.')
    if isinstance(covariance, Simulated):
        raise InputError('penalty="firth" needs ml.expected with a support: a simulation has no derivative.')
    size = parameters.values.size
    require_room("Firth's penalty", size * size, size, "Pass a function as penalty= instead, such as a ridge.")
    return Jeffreys(parameters.free_directions(), covariance if isinstance(covariance, Integrated) else None)


@dataclass
class _LogDeterminant(Criterion):
    function: RowFunction
    information: Callable[..., Any]
    directions: np.ndarray

    def __post_init__(self) -> None:
        self.rows = self.function.data.nobs

    def value(self, natural: Array) -> Array:
        return self._whiten(natural)[0]

    def evaluate(self, natural: Array) -> Evaluation:
        value, basis = self._whiten(natural)
        _, slopes, bending = self.function.derivatives(_derivatives_of(self.information), natural, basis)
        xp = namespace(slopes)
        hessian = (bending - xp.einsum("abj,abk->jk", slopes, slopes)) / 2
        return Evaluation(value, xp.trace(slopes) / 2, hessian, abs(value))

    def along(self, natural: Array, directions: Array) -> Evaluation:
        evaluation = self.evaluate(natural)
        return evaluation._replace(hessian=directions.T @ evaluation.hessian @ directions)

    def _whiten(self, natural: Array) -> tuple[Array, Array]:
        """The value, and the basis in which the information is the identity."""
        information = self.function.derivatives(self.information, natural, self.directions)[1]
        xp = namespace(information)
        root, eigenvalues = newton.decompose(-xp.nan_to_num(information, posinf=0.0, neginf=0.0))
        if xp is jnp:  # eigenvectors have no derivative where eigenvalues tie
            root = jax.lax.stop_gradient(root)
            root = root @ inverse_root(root.T @ information @ root)
        return xp.where(eigenvalues[0] > 1e-14, -xp.linalg.slogdet(root)[1], np.nan), self.directions @ root


def _minus_hessian(rows: kernels.Rows, parameters: Array, basis: Array) -> tuple[Array, Array]:
    (value, _), _, hessian, _ = kernels.hessian(rows, parameters)
    return value, -basis.T @ hessian @ basis


@cache
def _derivatives_of(information: Callable[..., Any]) -> Callable[..., Any]:
    def derivatives(rows: kernels.Rows, parameters: Array, basis: Array) -> tuple[Array, Array, Array]:
        """The slope of each entry of the information, and the Hessian of its trace."""

        def trace_and_matrix(at: Array) -> tuple[Array, Array]:
            matrix = information(rows, at, basis)[1]
            return jnp.trace(matrix), matrix

        bending, slopes = jax.jacfwd(rows.mode.jacobian(trace_and_matrix, has_aux=True))(parameters)
        return jnp.zeros(()), slopes, bending

    return derivatives


def _is_canonical(function: RowFunction, natural: np.ndarray, basis: np.ndarray) -> bool:
    """Whether the entries of a row that leave its Hessian alone can move its score in every direction.

    Nothing says which entries are the response. In a model with a canonical link, these are.
    """
    data = function.sample(20_000).data
    data.require_in_memory('penalty="firth" without cov=ml.expected')
    chosen = data.select(np.arange(data.length))[np.linspace(0, data.rows - 1, min(data.rows, 20_000)).astype(int)]
    columns = {i: np.asarray(data.columns[i].values)[chosen] for i in function.program.graph.columns}

    def derivatives(changed: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        probe = function.on(data.with_values(columns | changed))
        return probe.collect(kernels.scores, natural, basis), probe.sum(_minus_hessian, natural, basis)[1]

    (scores, information), moves = derivatives({}), np.zeros((basis.shape[1],) * 2)
    for position, values in columns.items():
        for entry in np.ndindex(values.shape[1:]):
            own, other = values[:, *entry], values.copy()
            other[:, *entry] = np.where(own == own.max(), own.min() if np.ptp(1.0 * own) else own == 0, own.max())
            new_scores, new_information = derivatives({position: other})
            if np.abs(new_information - information).max() < 1e-7 * np.abs(information).max():
                moves += (new_scores - scores).T @ (new_scores - scores)
    rank = lambda matrix: np.linalg.matrix_rank(matrix, rtol=1e-11, hermitian=True)
    return bool(np.isfinite(moves).all() and rank(moves) >= rank(information))
