"""The rows of each label, for one fit per label."""

from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from mlestat.covariance.kinds import Covariance
from mlestat.errors import InputError
from mlestat.fitting.batch import Members
from mlestat.fitting.problem import Problem
from mlestat.fitting.slabs import Rows
from mlestat.inputs.labels import encode, read_labels
from mlestat.inputs.scans import take_rows
from mlestat.numerics.arrays import Array

_FEW_ROWS = 200_000  # to waste on filling, rather than compile another size


class Groups(Members):
    """A group is filled up with copies of its own rows, at a frequency of zero, to one of a few sizes."""

    def __init__(self, problem: Problem, covariance: Covariance, by: Any) -> None:
        data = problem.data
        data.require_in_memory("by=")
        if data.is_traced:
            raise InputError("by= cannot be used under jit, vmap or grad. Map the fit over equal groups with jax.vmap.")
        self.problem, self.covariance = problem, covariance
        self.labels, self.starts, self.counts, self.order = _arrange(data.select(read_labels(data, by, "by")))
        if data.kept is not None:
            self.order = data.kept if self.order is None else data.kept[self.order]
        self.sizes = _padded_sizes(self.counts)

    def with_covariance(self, covariance: Covariance) -> "Groups":
        changed = copy(self)
        changed.covariance = covariance
        return changed

    @cached_property
    def nobs(self) -> np.ndarray:
        if (frequencies := self.problem.data.frequencies) is None:
            return self.counts
        totals = np.append(0, np.cumsum(frequencies if self.order is None else frequencies[self.order]))
        return (totals[self.starts + self.counts] - totals[self.starts]).astype(int)

    def slab(self, members: np.ndarray) -> Rows:
        data, size = self.problem.data, self.sizes[members[0]]
        starts, counts, places = self.starts[members], self.counts[members, None], np.arange(size)
        rows: Any = slice(starts[0], starts[-1] + size)
        if not (self.order is None and (counts == size).all() and (np.diff(starts) == size).all()):
            rows = self._rows(starts[:, None] + np.minimum(places, counts - 1)).ravel()

        def take(values: Array) -> Array:
            gathers = isinstance(values, np.ndarray) and isinstance(rows, np.ndarray)
            return (take_rows(values, rows) if gathers else values[rows]).reshape(-1, size, *values.shape[1:])

        return Rows(
            {i: take(data.columns[i].values) for i in self.problem.function.program.graph.columns},
            np.where(places < counts, 1.0 if data.frequencies is None else take(data.frequencies), 0.0),
            None if data.weights is None else take(data.weights) * data.weight_scale,
        )

    def single(self, member: int) -> tuple[Problem, Covariance]:
        data, kept = self.problem.data, self._rows(self.starts[member] + np.arange(self.counts[member]))
        weights = None if data.weights is None else data.weights * data.weight_scale
        own = replace(data, kept=kept, dropped=None, is_part=True).with_factors(data.frequencies, weights)
        covariance, dependence = self.covariance.bind(own), self.problem.dependence
        return self.problem.on(own, covariance if dependence == self.covariance else dependence.bind(own)), covariance

    def _rows(self, places: np.ndarray) -> np.ndarray:
        return places if self.order is None else self.order[places]


def _arrange(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
    """The distinct labels, the first place and the count of each, and the row at each place unless that is itself."""
    changes = labels[1:] != labels[:-1]
    if np.count_nonzero(changes) < labels.size // 2:
        starts = np.append(0, np.flatnonzero(changes) + 1)
        distinct, codes = encode(labels[starts])
        if distinct.size == starts.size:
            runs = codes.argsort()
            return distinct, starts[runs], np.diff(starts, append=labels.size)[runs], None
    distinct, codes = encode(labels)
    counts = np.bincount(codes)
    order = codes.astype(np.min_scalar_type(distinct.size)).argsort(stable=True)  # by radix, if they are narrow
    return distinct, np.cumsum(counts) - counts, counts, order


def _padded_sizes(counts: np.ndarray) -> np.ndarray:
    """Each size costs a compilation, so groups share the next larger one for as long as that wastes little.

    Sizes are round, so that other data can reuse them. A count with very many rows behind it is set by a design, as
    the length of a panel is, and so needs no rounding.
    """
    distinct, positions, numbers = np.unique(counts, return_inverse=True, return_counts=True)
    step = 2 ** np.maximum(np.log2(distinct).astype(int) - 3, 3)
    sizes = np.where((numbers > 1) & (numbers * distinct > _FEW_ROWS), distinct, -(-distinct // step) * step)
    allowance, waste = max(counts.sum() // 3, _FEW_ROWS), 0
    for i in reversed(range(sizes.size - 1)):
        waste += numbers[i] * (sizes[i + 1] - sizes[i])
        if waste <= allowance:
            sizes[i] = sizes[i + 1]
        else:
            waste = 0
    return sizes[positions]
