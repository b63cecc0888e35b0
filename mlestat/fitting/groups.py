"""The rows of each label, for one fit per label."""

from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.covariance.kinds import Covariance
from mlestat.errors import InputError
from mlestat.fitting.batch import Members
from mlestat.fitting.problem import Problem
from mlestat.fitting.slabs import Rows
from mlestat.inputs.data import Data
from mlestat.inputs.labels import encode, read_labels
from mlestat.inputs.scans import take_rows
from mlestat.numerics.arrays import Array, namespace

_FEW_ROWS = 200_000  # to waste on filling, rather than compile another size


class Groups(Members):
    """A group is filled up with copies of its own rows, at a frequency of zero, to one of a few sizes."""

    def __init__(self, problem: Problem, covariance: Covariance, by: Any) -> None:
        data = problem.data
        data.require_in_memory("by=")
        if data.is_traced:
            raise InputError("by= cannot be used under jit, vmap or grad. Map the fit over equal groups with jax.vmap.")
        self.problem, self.covariance = problem, covariance
        self.labels, self.starts, self.counts, self.order = _arrange(_kept_labels(data, by))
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

    @cached_property
    def _arrays(self) -> tuple[Rows, Array | None]:
        """All rows and their order. If any column is on a card all are, and the slabs are laid out there."""
        data = self.problem.data
        columns = {i: data.columns[i].values for i in self.problem.function.program.graph.columns}
        arrays = Rows(columns, data.frequencies, data.weights), self.order
        return jax.tree.map(jnp.asarray, arrays) if namespace(*columns.values()) is jnp else arrays

    def slab(self, members: np.ndarray) -> Rows:
        (whole, order), size = self._arrays, self.sizes[members[0]]
        xp = namespace(*whole.columns.values())
        starts, counts, places = self.starts[members], self.counts[members, None], xp.arange(size)
        rows: Any = slice(starts[0], starts[-1] + size)
        if not (order is None and (counts == size).all() and (np.diff(starts) == size).all()):
            rows = (starts[:, None] + xp.minimum(places, counts - 1)).ravel()
            rows = rows if order is None else order[rows]

        def take(values: Array) -> Array:
            gathers = isinstance(rows, np.ndarray)
            return (take_rows(values, rows) if gathers else values[rows]).reshape(-1, size, *values.shape[1:])

        columns, frequencies, weights, *_ = jax.tree.map(take, whole)
        return Rows(
            columns,
            xp.where(places < counts, 1.0 if frequencies is None else frequencies, 0.0),
            None if weights is None else weights * self.problem.data.weight_scale,
        )

    def single(self, member: int) -> tuple[Problem, Covariance]:
        data, places = self.problem.data, self.starts[member] + np.arange(self.counts[member])
        kept = places if self.order is None else self.order[places]
        weights = None if data.weights is None else data.weights * data.weight_scale
        own = replace(data, kept=kept, dropped=None, is_part=True).with_factors(data.frequencies, weights)
        covariance, dependence = self.covariance.bind(own), self.problem.dependence
        return self.problem.on(own, covariance if dependence == self.covariance else dependence.bind(own)), covariance


def _kept_labels(data: Data, by: Any) -> Array:
    """Integers on a card stay there, since none can be missing."""
    source = data.column(by, "by").source
    is_there = isinstance(source, jax.Array) and source.dtype.kind in "iu"
    return data.select(source if is_there else read_labels(data, by, "by"))


def _arrange(labels: Array) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
    """The distinct labels, the first place and the count of each, and the row at each place unless that is itself."""
    xp, changes = namespace(labels), labels[1:] != labels[:-1]
    if xp.count_nonzero(changes) < labels.size // 2:
        starts = np.append(0, xp.flatnonzero(changes) + 1)
        distinct, codes = encode(np.asarray(labels[starts]))
        if distinct.size == starts.size:
            runs = codes.argsort()
            return distinct, starts[runs], np.diff(starts, append=labels.size)[runs], None
    distinct, codes = encode(np.asarray(labels))
    counts = np.bincount(codes)
    order = codes.astype(np.min_scalar_type(distinct.size)).argsort(stable=True)  # by radix, if they are narrow
    return distinct, np.cumsum(counts) - counts, counts, order


def _padded_sizes(counts: np.ndarray) -> np.ndarray:
    """Each size costs a compilation, so groups share the next larger one for as long as that wastes little.

    Sizes are round, so that other data can reuse them. A count with very many rows behind it is set by a design, as
    the length of a panel is, and so needs no rounding.
    """
    distinct, positions = encode(counts)
    numbers = np.bincount(positions)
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
