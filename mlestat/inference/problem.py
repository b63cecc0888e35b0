"""What an estimator gives to inference."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from mlestat.engine.rows import RowFunction
from mlestat.errors import InputError
from mlestat.inference.covariances import Covariance, Meat
from mlestat.inputs.data import Data
from mlestat.inputs.parameters import Parameters
from mlestat.numerics.arrays import Array
from mlestat.solver.objective import Criterion, Objective
from mlestat.solver.outcome import Outcome


class Variance(NamedTuple):
    """A covariance in three factors, `basis @ meat @ basis.T`, in which near collinearity loses no digits.

    The basis is on the natural scale, and `basis @ basis.T` is the inverse curvature.
    """

    basis: Array
    meat: Meat

    @property
    def matrix(self) -> Array:
        matrix = self.basis @ self.meat.matrix @ self.basis.T
        return (matrix + matrix.T) / 2


class Problem(ABC):
    title: str
    parameters: Parameters
    data: Data
    function: RowFunction
    criterion: Criterion

    @property
    def objective(self) -> Objective:
        return Objective(self.criterion, self.parameters)

    @abstractmethod
    def variance(self, outcome: Outcome, covariance: Covariance) -> Variance: ...

    @abstractmethod
    def scores(self, outcome: Outcome) -> np.ndarray:
        """One row per observation and one column per element."""

    @abstractmethod
    def explain_invalid_start(self, natural: np.ndarray) -> str: ...

    @contextmanager
    def revisited(self) -> Iterator["Problem"]:
        """Surrounds later passes over the data."""
        self.data.require_unchanged()
        try:
            yield self
        finally:
            self.function.release()

    def loglik(self, outcome: Outcome) -> Array | None:
        return None

    def require_information_criteria(self) -> None:
        raise InputError(f"A fit by {self.title.lower()} has no likelihood, and so no AIC or BIC.")

    def facts(self, outcome: Outcome) -> dict[str, str]:
        """What else the table should say about the fit."""
        return {}
