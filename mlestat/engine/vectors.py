"""One vector for each row, such as its score, computed a block at a time and never held whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from mlestat.engine import kernels
from mlestat.engine.rows import RowFunction
from mlestat.inputs.data import Data
from mlestat.numerics.arrays import Array


@dataclass(frozen=True)
class RowVectors:
    """The vectors are `kernel(rows, *arguments) - centre`, where the last argument is a basis, by columns.

    `axes` undoes that basis, for the few uses that depend on it.
    """

    function: RowFunction
    kernel: Callable[..., Array]
    arguments: tuple[Array, ...]
    centre: Array = 0.0
    axes: Array | None = None

    @property
    def data(self) -> Data:
        return self.function.data

    def outer(self, power: int = 2) -> Array:
        """The sum of the outer products, each times its frequency and this power of its sampling weight."""
        return self._moments(power)[1]

    def centred(self) -> "RowVectors":
        """The same vectors, less their weighted mean."""
        return replace(self, centre=self.centre + self._moments(1)[0] / self.data.nobs)

    def blocks(self) -> Iterator[np.ndarray]:
        """The vectors of the kept rows, in order and without weights."""
        blocks = self.function.each(self.kernel, *self.arguments)
        return (block - self.centre for block in blocks) if np.ndim(self.centre) else blocks

    def weighted_blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Positions among the kept rows, with those rows' vectors times both kinds of weight."""
        factors = [self.data.select(f) for f in (self.data.frequencies, self.data.weights) if f is not None]
        start = 0
        for block in self.blocks():
            rows = slice(start, start + len(block))
            for factor in factors:
                block = block * factor[rows, None]
            yield rows, block
            start = rows.stop

    def _moments(self, power: int) -> tuple[Array, Array]:
        centre = self.centre + np.zeros(self.arguments[-1].shape[1])
        return self.function.sum(kernels.moments_of(self.kernel), np.asarray(power), centre, *self.arguments)
