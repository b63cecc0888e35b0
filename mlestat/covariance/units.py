"""The units that a resample repeats or leaves out: rows, clusters, or stretches of time.

A resample is a count for each unit. It reweights the rows, and never copies them.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from mlestat.covariance.cluster import Cluster
from mlestat.covariance.kinds import Covariance, Meat, Robust, Sandwich
from mlestat.engine.vectors import RowVectors, add_rows
from mlestat.errors import InputError
from mlestat.inputs.data import Data
from mlestat.numerics.arrays import Array, namespace


class Units(ABC):
    """All arrays are over the kept rows."""

    @property
    @abstractmethod
    def label(self) -> str: ...

    @property
    @abstractmethod
    def original(self) -> Array:
        """The counts that stand for the data themselves."""

    @abstractmethod
    def frequencies(self, counts: Array) -> Array: ...

    @abstractmethod
    def covariance(self, counts: Array, own: Covariance) -> Covariance:
        """The covariance within a resample, in which copies of a unit are independent."""

    @abstractmethod
    def totals(self, values: Array) -> Array:
        """The rows' values, summed over one copy of each unit."""

    def draw(self, randoms: Sequence[np.random.Generator]) -> np.ndarray:
        """The counts of one resample from each generator."""
        size, total = self.original.size, round(self.original.sum())
        if total > size:  # some units stand for several
            return np.array([random.multinomial(total, self.original / total) for random in randoms])
        return np.array([np.bincount(random.integers(size, size=total), minlength=size) for random in randoms])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowUnits(Units):
    base: Array  # the frequencies

    label = "rows"

    @property
    def original(self) -> Array:
        return self.base

    def frequencies(self, counts: Array) -> Array:
        return counts

    def covariance(self, counts: Array, own: Covariance) -> Covariance:
        return own if own.is_batchable else Sandwich()

    def totals(self, values: Array) -> Array:
        return values


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ClusterUnits(Units):
    base: Array
    codes: Array
    count: int = field(metadata={"static": True})

    @property
    def label(self) -> str:
        return f"{self.count:,} clusters"

    @property
    def original(self) -> Array:
        return np.ones(self.count)

    def frequencies(self, counts: Array) -> Array:
        return self.base * counts[self.codes]

    def covariance(self, counts: Array, own: Covariance) -> Covariance:
        return Cluster([self.codes], [(self.codes, self.count)], [1], copies=counts)

    def totals(self, values: Array) -> Array:
        return np.asarray(add_rows(np.zeros((self.count, values.shape[1])), self.codes, values * self.base[:, None]))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BlockUnits(Units):
    """One block starts at each row, and the last ones wrap around to the first rows."""

    rows: int = field(metadata={"static": True})
    length: int = field(metadata={"static": True})

    @property
    def label(self) -> str:
        return f"circular blocks of {self.length:,} rows"

    @property
    def original(self) -> Array:
        return np.full(self.rows, 1 / self.length)

    def frequencies(self, counts: Array) -> Array:
        return self.totals(counts[::-1])[::-1]

    def covariance(self, counts: Array, own: Covariance) -> Covariance:
        return _OverBlocks(self, counts)

    def totals(self, values: Array) -> Array:
        xp = namespace(values)
        running = xp.cumsum(xp.concatenate([0 * values[:1], values, values[: self.length - 1]]), axis=0)
        return running[self.length :] - running[: -self.length]


@dataclass(frozen=True, eq=False)
class _OverBlocks(Robust):
    units: BlockUnits
    counts: Array

    def meat(self, vectors: RowVectors) -> Meat:
        totals = self._totals(vectors.collect(), vectors.data)
        return Meat((totals.T * self.counts) @ totals, f"over {self.units.label}")

    def smooth(self, values: Array, data: Data) -> Array:
        shared = self.units.frequencies(self.counts * self._totals(values[:, None], data)[:, 0])
        shared = shared if len(values) == self.units.rows else data.select(shared)
        return shared if data.weights is None else shared * data.select(data.weights)

    def _totals(self, values: Array, data: Data) -> Array:
        values = values if data.weights is None else values * data.select(data.weights)[:, None]
        if len(values) < self.units.rows:  # a row that was left out is in no block that was drawn
            values, own = np.zeros((self.units.rows, values.shape[1])), values
            values[data.kept] = own
        return self.units.totals(values)


def independent_units(data: Data, covariance: Covariance) -> Units:
    base = np.ones(data.rows) if data.frequencies is None else data.select(data.frequencies)
    if not isinstance(covariance, Cluster):
        return RowUnits(base)
    if len(covariance.groupings) > 1:
        raise InputError("Clusters that cross cannot be resampled. Cluster on one set of labels.")
    codes, count = covariance.groupings[0]
    return ClusterUnits(base, codes[:], count)
