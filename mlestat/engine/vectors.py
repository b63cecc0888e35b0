"""One vector for each row, such as its score, computed a block at a time and never held whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np

from mlestat.engine import kernels
from mlestat.engine.rows import RowFunction
from mlestat.inputs.data import Data
from mlestat.numerics.arrays import Array, namespace

_WORTH_COMPILING = 200_000  # elements in a block


@dataclass(frozen=True)
class RowVectors:
    """The vectors are `kernel(rows, *arguments) - centre`, where the last argument is a basis, by columns."""

    function: RowFunction
    kernel: Callable[..., Array]
    arguments: tuple[Array, ...]
    centre: Array = 0.0

    @property
    def data(self) -> Data:
        return self.function.data

    @property
    def basis(self) -> Array:
        return self.arguments[-1]

    def parts(self) -> Iterator["RowVectors"]:
        return (replace(self, function=part) for part in self.function.parts())

    def outer(self, power: int = 2) -> Array:
        """The sum of the outer products, each times its frequency and this power of its sampling weight."""
        return self._moments(power)[1]

    def centred(self) -> "RowVectors":
        """The same vectors, less their weighted mean."""
        return replace(self, centre=self.centre + self._moments(1)[0] / self.data.nobs)

    def blocks(self) -> Iterator[Array]:
        """The vectors of the kept rows, in order and without weights."""
        blocks = self.function.each(self.kernel, *self.arguments)
        return (block - self.centre for block in blocks) if np.ndim(self.centre) else blocks

    def collect(self) -> Array:
        return self.function.collect(self.kernel, *self.arguments) - self.centre

    def weighted_blocks(self, *factors: Array | None) -> Iterator[tuple[slice, Array]]:
        """Positions among the kept rows, with those rows' vectors times the factors, given for all rows."""
        selected, start = [self.data.select(factor) for factor in factors if factor is not None], 0
        for block in self.blocks():
            rows = slice(start, start + len(block))
            for factor in selected:
                block = block * factor[rows, None]
            yield rows, block
            start = rows.stop

    def totals(self, *groupings: tuple[Array, int]) -> list[Array]:
        """The weighted sums within groups. A grouping is a code for each kept row, and the number of codes."""
        sums = [np.zeros((count, self.basis.shape[1])) for _, count in groupings]
        for rows, block in self.weighted_blocks(self.data.frequencies, self.data.weights):
            sums = [add_rows(total, codes[rows], block) for total, (codes, _) in zip(sums, groupings)]
        return sums if self.data.is_traced else [np.asarray(total) for total in sums]

    def _moments(self, power: int) -> tuple[Array, Array]:
        centre = self.centre + np.zeros(self.basis.shape[1])
        function = self.function.compact if power == 1 else self.function.compact_squared
        return function.sum(kernels.moments_of(self.kernel), np.asarray(power), centre, *self.arguments)


def add_rows(total: Array, codes: Array, block: Array) -> Array:
    """`total`, which may be overwritten, with each row of the block added to the row that its code names."""
    if namespace(total, codes, block) is np and block.size < _WORTH_COMPILING:
        places = codes[:, None] * total[0].size + np.arange(total[0].size)  # only a flat add.at is quick
        flat = total.ravel()
        np.add.at(flat, places.ravel(), block.ravel())
        return flat.reshape(total.shape)
    return _scatter(total, codes, block)


@partial(jax.jit, donate_argnums=0)
def _scatter(total: Array, codes: Array, block: Array) -> Array:
    return total.at[codes].add(block, mode="promise_in_bounds")
