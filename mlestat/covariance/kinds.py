"""What all covariances share, and those that are chosen by name."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mlestat.engine.vectors import RowVectors
from mlestat.errors import InputError
from mlestat.inputs.data import Data
from mlestat.numerics.arrays import Array, namespace
from mlestat.numerics.threads import parallel_map

_PIECE = 1 << 17


class Meat(NamedTuple):
    matrix: Array
    label: str  # names the covariance and its conventions, for the table
    df: Array = np.inf  # of the t distribution behind intervals and tests


class Variance(NamedTuple):
    """A covariance in three factors, `basis @ meat @ basis.T`, in which near collinearity loses no digits."""

    basis: Array
    meat: Meat

    @property
    def matrix(self) -> Array:
        matrix = self.basis @ self.meat.matrix @ self.basis.mT
        return (matrix + matrix.mT) / 2

    @property
    def diagonal(self) -> Array:
        xp, matrix = namespace(self.basis, self.meat.matrix), self.meat.matrix
        is_identity = xp is np and matrix.ndim == 2 and (matrix == np.eye(len(matrix))).all()
        of = lambda basis: xp.einsum("...j,...j", basis if is_identity else basis @ matrix, basis)
        if xp is not np or self.basis.ndim > 2 or self.basis.size < 4 * _PIECE:
            return of(self.basis)
        # Predictions can be millions of rows, which go quicker in pieces that stay in the cache.
        return np.concatenate([*parallel_map(of, np.array_split(self.basis, self.basis.size // _PIECE))])


class Covariance:
    """What `cov=` and `with_cov` take."""

    is_batchable = False  # whether many fits can have it computed together

    def bind(self, data: Data) -> "Covariance":
        """The same, checked against the data, before any solving."""
        return self


class Robust(Covariance, ABC):
    """A way to estimate the variance of a sum of row vectors."""

    @abstractmethod
    def meat(self, vectors: RowVectors) -> Meat: ...

    @abstractmethod
    def smooth(self, values: Array, data: Data) -> Array:
        """For one number per kept row: the vector whose product with another such is their estimated covariance."""

    def tuned(self, vectors: RowVectors) -> "Robust":
        """The same, with whatever it chooses from the data held at its choice for these vectors."""
        return self


@dataclass(frozen=True)
class Observed(Covariance):
    is_batchable = True


@dataclass(frozen=True)
class OuterProduct(Covariance):
    is_batchable = True


@dataclass(frozen=True)
class Declared(Covariance):
    """The expected information, of a family that knows its own."""

    label = "expected information"


@dataclass(frozen=True)
class Misspecified(Covariance):
    pass


@dataclass(frozen=True)
class Sandwich(Robust):
    is_batchable = True

    def meat(self, vectors: RowVectors) -> Meat:
        return Meat(vectors.outer(), "sandwich (HC0)")

    def smooth(self, values: Array, data: Data) -> Array:
        return values * data.factors * (1.0 if data.weights is None else data.select(data.weights))


_BY_NAME = {
    "observed": Observed(),
    "opg": OuterProduct(),
    "sandwich": Sandwich(),
    "misspecified": Misspecified(),
    "expected": Declared(),
}


def as_covariance(cov: Any) -> Covariance:
    if isinstance(cov, Covariance):
        return cov
    if isinstance(cov, str) and cov in _BY_NAME:
        return _BY_NAME[cov]
    names = ", ".join(f'"{name}"' for name in _BY_NAME)
    raise InputError(f"cov must be {names}, ml.cluster(labels), ml.hac(lags) or ml.expected(support), not {cov!r}.")
