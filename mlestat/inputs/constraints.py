"""The wrappers with which a user restricts a leaf of the start."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mlestat.inputs.transforms import Coupled, Ordered, PositiveDefinite, Simplex


@dataclass(frozen=True, eq=False)
class Constrained:
    """A start value, with limits on each element or a constraint that ties elements together."""

    value: Any
    lower: ArrayLike = -np.inf
    upper: ArrayLike = np.inf
    coupling: type[Coupled] | None = None


def positive(value: ArrayLike) -> Constrained:
    """Keep every element above zero: a scale, a rate, a variance."""
    return Constrained(value, lower=0.0)


def bounded(value: ArrayLike, lower: ArrayLike, upper: ArrayLike) -> Constrained:
    """Keep every element between `lower` and `upper`, which may be arrays, or infinite."""
    return Constrained(value, lower, upper)


def ordered(value: ArrayLike) -> Constrained:
    """Keep the elements increasing along the last axis: cut points, or the means of a mixture."""
    return Constrained(value, coupling=Ordered)


def simplex(value: ArrayLike) -> Constrained:
    """Keep the elements positive, with a sum of one along the last axis: probabilities."""
    return Constrained(value, coupling=Simplex)


def positive_definite(value: ArrayLike) -> Constrained:
    """Keep the matrix in the last two axes symmetric and positive definite: a covariance."""
    return Constrained(value, coupling=PositiveDefinite)
