"""The rows of each label, for one fit per label."""

from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from mlestat.covariance.kinds import Covariance
from mlestat.errors import InputError
from mlestat.fitting.batch import Members, Slab
from mlestat.fitting.problem import Problem
from mlestat.inputs.columns import take_rows
from mlestat.inputs.labels import encode, read_labels
from mlestat.numerics.arrays import Array


class Groups(Members):
    """A group is filled up with copies of its own rows, at a frequency of zero, to one of a few sizes."""

    def __init__(self, problem: Problem, covariance: Covariance, by: Any) -> None:
        data = problem.data
        data.require_in_memory("by=")
        if data.is_traced:
            raise InputError("by= cannot be used under jit, vmap or grad. Map the fit over equal groups with jax.vmap.")
        self.problem, self.covariance = problem, covariance
        self.labels, codes = encode(data.select(read_labels(data, by, "by")))
        self.counts = np.bincount(codes)
        self.starts = np.cumsum(self.counts) - self.counts
        in_order = (codes[1:] >= codes[:-1]).all()
        # NumPy sorts narrow integers by radix, in linear time.
        order = (
            np.arange(codes.size) if in_order else codes.astype(np.min_scalar_type(codes.max())).argsort(stable=True)
        )
        self.rows = order if data.kept is None else data.kept[order]
        self.sizes = _padded_sizes(self.counts)

    def with_covariance(self, covariance: Covariance) -> "Groups":
        changed = copy(self)
        changed.covariance = covariance
        return changed

    @cached_property
    def nobs(self) -> np.ndarray:
        frequencies = self.problem.data.frequencies
        return self.counts if frequencies is None else np.add.reduceat(frequencies[self.rows], self.starts).astype(int)

    def slab(self, members: np.ndarray) -> Slab:
        data, places, counts = self.problem.data, np.arange(self.sizes[members[0]]), self.counts[members, None]
        full = (counts == places.size).all()
        rows = self.rows[self.starts[members, None] + (places if full else places % counts)]
        take = partial(_take, rows, full and (np.diff(rows.ravel()) == 1).all())
        own = {str(i): take(data.columns[i].values) for i in self.problem.function.program.graph.columns}
        own["frequencies"] = (places < counts) * (1.0 if data.frequencies is None else take(data.frequencies))
        if data.weights is not None:
            own["weights"] = take(data.weights) * data.weight_scale
        return Slab(own, {})

    def single(self, member: int) -> tuple[Problem, Covariance]:
        data = self.problem.data
        kept = self.rows[self.starts[member] : self.starts[member] + self.counts[member]]
        weights = None if data.weights is None else data.weights * data.weight_scale
        own = replace(data, kept=kept, dropped=None, is_part=True).with_factors(data.frequencies, weights)
        covariance, dependence = self.covariance.bind(own), self.problem.dependence
        return self.problem.on(own, covariance if dependence == self.covariance else dependence.bind(own)), covariance


def _take(rows: np.ndarray, is_stretch: bool, values: Array) -> Array:
    shape = (*rows.shape, *values.shape[1:])
    if is_stretch:
        return values[rows[0, 0] : rows[-1, -1] + 1].reshape(shape)
    return take_rows(values, rows.ravel()).reshape(shape) if isinstance(values, np.ndarray) else values[rows]


def _padded_sizes(counts: np.ndarray) -> np.ndarray:
    """Each size costs a compilation, so groups share the next larger one for as long as that wastes little."""
    if counts.size > 1000 and (counts == counts[0]).all():
        return counts
    step = 2 ** np.maximum(np.log2(counts).astype(int) - 3, 3)
    distinct, positions, numbers = np.unique(-(-counts // step) * step, return_inverse=True, return_counts=True)
    allowance, waste = max(counts.sum() // 3, 200_000), 0
    for i in reversed(range(distinct.size - 1)):
        waste += numbers[i] * (distinct[i + 1] - distinct[i])
        if waste <= allowance:
            distinct[i] = distinct[i + 1]
        else:
            waste = 0
    return distinct[positions]
