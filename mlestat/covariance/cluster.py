"""Covariances that allow any dependence within clusters of rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import jax.numpy as jnp
import numpy as np

from mlestat.covariance.cells import sum_by_labels
from mlestat.covariance.codes import number
from mlestat.covariance.kinds import Covariance, Meat, Robust
from mlestat.engine.vectors import RowVectors, add_rows
from mlestat.errors import InputError
from mlestat.inputs.data import Data
from mlestat.inputs.labels import intersect, read_labels
from mlestat.inputs.layout import listing
from mlestat.inputs.parts import PartedData
from mlestat.numerics.arrays import Array, is_traced, namespace

_CERTAIN = 1e-7  # the most that is left of a log-likelihood whose limit is zero


def cluster(*labels: Any) -> Covariance:
    """Allow rows that share a label to be dependent. Several sets of labels give the multiway covariance.

    >>> import mlestat as ml
    >>> data = {"y": [1.0, 2.0, 6.0, 7.0], "school": ["a", "a", "b", "b"]}
    >>> fit = ml.gmm(lambda mean, row: row["y"] - mean, data, 0.0, cov=ml.cluster("school"))
    >>> print(f"{fit.se:.2f}")
    2.50

    The meat is G / (G - 1) times the sum, over the G clusters, of the outer products of their total scores.
    Intervals and tests use t and F with G - 1 degrees of freedom, for the smallest G.

    Args:
        labels: Arrays with a label of any type for each row, or names of columns.
    """
    if not labels:
        raise InputError("ml.cluster needs labels: an array with one for each row, or the name of a column.")
    return Cluster(labels)


@dataclass(frozen=True, eq=False)
class Cluster(Robust):
    """Once bound, it holds a grouping for each subset of the label sets, with its sign in the sum.

    A grouping is the rows' codes, which are read by slices, and their count.
    """

    labels: Sequence[Any]
    groupings: Sequence[tuple[Array, int]] = ()
    signs: Sequence[int] = ()
    copies: Array | None = None  # in a resample, how many distinct clusters each one stands for
    informative: Sequence[int] = ()  # how many clusters of each grouping count, if not all do

    def bind(self, data: Data) -> "Cluster":
        if isinstance(data, PartedData):
            data.gather(lambda: [data.position(source, "ml.cluster") for source in self.labels], len(self.labels))
            return self
        # Each group of by= binds it again, and must not read the labels of all rows anew.
        labels = self.labels if self.groupings else [read_labels(data, source, "ml.cluster") for source in self.labels]
        return replace(self._grouped([data.select(own) for own in labels]), labels=labels, informative=())

    def _grouped(self, labels: Sequence[np.ndarray]) -> "Cluster":
        ways = [number(own) for own in labels]
        if min(count for _, count in ways) < 2:
            raise InputError("ml.cluster finds all rows in one cluster, from which no variance can be estimated.")
        subsets = [subset for size in range(len(ways)) for subset in combinations(ways, size + 1)]
        crossed = [intersect([(codes[:], count) for codes, count in subset]) for subset in subsets[len(ways) :]]
        signs = [(-1) ** (len(subset) + 1) for subset in subsets]
        return replace(self, groupings=[*ways, *crossed], signs=signs)

    def meat(self, vectors: RowVectors) -> Meat:
        grouped, sums = self._sums(vectors)
        meat = grouped._meat(sums)
        return meat._replace(matrix=meat.matrix * self._spoiled_if_empty(vectors.data))

    def counting(self, sizes: RowVectors) -> "Cluster":
        """With only those clusters in G that have some row whose log-probability is not zero."""
        counts = [np.sum(~(own < _CERTAIN * min(own.mean(), 1))) for own in self._sums(sizes)[1]]
        return replace(self, informative=list(map(int, counts)))

    def _sums(self, vectors: RowVectors) -> tuple["Cluster", Sequence[Array]]:
        if not isinstance(vectors.data, PartedData):
            return self, vectors.totals(*self.groupings)
        cells = sum_by_labels(vectors, self.labels)
        grouped = self._grouped(cells.labels)
        return grouped, [cells.within(*grouping) for grouping in grouped.groupings]

    @property
    def _counts(self) -> Sequence[int]:
        return self.informative or [count for _, count in self.groupings]

    def _spoiled_if_empty(self, data: Data) -> Array:
        """One, or NaN. Under a trace G is fixed before it is known whether any cluster has lost all its rows."""
        if self.copies is not None or not is_traced(data.frequencies, data.weights):
            return 1.0
        sizes = [add_rows(np.zeros(count), codes[:], data.factors) for codes, count in self.groupings]
        return jnp.where(jnp.concatenate(sizes).all(), 1.0, np.nan)

    def _meat(self, sums: Sequence[Array]) -> Meat:
        matrix: Array = 0.0
        for totals, factor in zip(sums, self.factors()):
            matrix += (totals.T * factor) @ totals if np.ndim(factor) else factor * (totals.T @ totals)
        counts = self._counts[: len(self.labels)]
        sizes = listing([f"{count:,}" for count in counts])
        label = f"clustered ({sizes} clusters, factor G/(G-1), t with {min(counts) - 1:,} df)"
        return Meat(matrix, label, min(counts) - 1)

    def smooth(self, values: Array, data: Data) -> Array:
        shared = sum(
            (add_rows(np.zeros(count), codes[:], values * data.factors) * factor)[codes[:]]
            for (codes, count), factor in zip(self.groupings, self.factors())
        )
        return shared * data.factors

    def factors(self) -> list[Array]:
        copies = 1 if self.copies is None else namespace(self.copies).where(self.copies > 0, self.copies, 1)
        return [sign * count / (count - 1 or np.nan) / copies for sign, count in zip(self.signs, self._counts)]
