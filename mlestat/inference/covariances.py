"""The kinds of covariance. A robust one is a way to estimate the variance of a sum of row vectors."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mlestat.engine.vectors import RowVectors
from mlestat.errors import InputError
from mlestat.inputs.data import Data
from mlestat.numerics.arrays import Array


class Meat(NamedTuple):
    matrix: Array
    label: str  # names the covariance and its conventions, for the table
    df: float = np.inf  # of the t distribution behind intervals and tests


class Covariance:
    """What `cov=` and `with_cov` take."""

    def bind(self, data: Data) -> "Covariance":
        """The same, checked against the data, before any solving."""
        return self


class Robust(Covariance, ABC):
    @abstractmethod
    def meat(self, vectors: RowVectors) -> Meat: ...


@dataclass(frozen=True)
class Observed(Covariance):
    pass


@dataclass(frozen=True)
class OuterProduct(Covariance):
    pass


@dataclass(frozen=True)
class Sandwich(Robust):
    def meat(self, vectors: RowVectors) -> Meat:
        return Meat(vectors.outer(), "sandwich (HC0)")


_BY_NAME = {"observed": Observed(), "opg": OuterProduct(), "sandwich": Sandwich()}


def as_covariance(cov: Any) -> Covariance:
    if isinstance(cov, Covariance):
        return cov
    if isinstance(cov, str) and cov in _BY_NAME:
        return _BY_NAME[cov]
    names = ", ".join(f'"{name}"' for name in _BY_NAME)
    raise InputError(f"cov must be {names}, ml.cluster(labels) or ml.hac(lags), not {cov!r}.")
