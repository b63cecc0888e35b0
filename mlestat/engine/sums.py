"""The sum over rows of a vector of values, with its derivatives: moment conditions, restrictions, quantities."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlestat.engine import kernels
from mlestat.engine.rows import RowFunction
from mlestat.engine.tracing import trace
from mlestat.inputs.data import Data
from mlestat.inputs.layout import Layout
from mlestat.numerics.arrays import Array, under_transformation


@dataclass(frozen=True, eq=False)
class VectorSum:
    function: RowFunction

    @classmethod
    def of_parameters(cls, function: Callable[[Any], Any], layout: Layout, role: str) -> "VectorSum":
        """A function that reads no rows, as a sum over one."""
        data = Data.single_row(under_transformation())
        traced = trace((lambda params, _: function(params)) if callable(function) else function, layout, data, role)
        return cls(RowFunction(traced, data))

    @property
    def layout(self) -> Layout:
        return self.function.traced.result

    @property
    def size(self) -> int:
        return self.function.program.graph.output.size

    @property
    def is_affine(self) -> bool:
        return self.function.program.is_affine_in_parameters

    def times(self, factors: Array) -> "VectorSum":
        """The sum with these factors for the kept rows, in place of their frequencies and weights."""
        data = self.function.data
        if data.kept is not None:
            positions = np.zeros(data.length, int)
            positions[data.kept] = np.arange(data.rows)
            factors = factors[positions]
        return VectorSum(self.function.on(replace(data, frequencies=None, weights=factors)))

    def value(self, natural: Array) -> Array:
        return self.function.sum(kernels.total, natural).ravel()

    def first(self, natural: Array) -> tuple[Array, Array]:
        """The sum and its Jacobian."""
        return self.function.derivatives(kernels.jacobian, natural)

    def second(self, natural: Array, multipliers: Array) -> Array:
        """The Hessian of `multipliers @ sum`."""
        if self.is_affine:
            return np.zeros((natural.size, natural.size))
        return self.function.derivatives(kernels.combined_hessian, natural, multipliers)[2]
