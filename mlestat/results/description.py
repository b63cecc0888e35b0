"""What a result knows about its elements, apart from their numbers."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlestat.inference.nulls import FixedValues, Null, read_null
from mlestat.inputs.layout import Layout
from mlestat.numerics.arrays import Array


@dataclass(frozen=True, eq=False, repr=False)
class Description:
    layout: Layout
    lower: np.ndarray
    upper: np.ndarray
    held: np.ndarray
    title: str
    covariance: str
    df: Array
    notes: tuple[str, ...] = ()
    groups: np.ndarray | None = None  # the labels along a first axis
    periods: np.ndarray | None = None  # of the elements that are angles, and zero for the others

    def derived(self, layout: Layout, constant: np.ndarray, title: str) -> "Description":
        """For quantities that are computed from these elements, and have no known range."""
        lower, upper = (np.broadcast_to(end, constant.shape) for end in (-np.inf, np.inf))
        return Description(layout, lower, upper, constant, title, self.covariance, self.df, (), self.groups)

    def noting(self, note: str) -> "Description":
        return replace(self, notes=(*self.notes, note))

    def read_null(self, null: Any, estimate: Array) -> Null:
        """An angle is tested at the turn that is nearest to its estimate."""
        read = read_null(null, self)
        if isinstance(read, FixedValues) and self.periods is not None:
            return replace(read, values=read.values + self.turns(estimate, read.values, read.positions))
        return read

    def turns(self, estimate: Array, values: Array, positions: np.ndarray) -> Array:
        """The whole periods by which these elements of the estimate exceed the values."""
        if self.periods is None:
            return np.zeros(positions.size)
        periods = self.periods[positions]
        return periods * ((estimate[positions] - values) / np.where(periods > 0, periods, np.inf)).round()
