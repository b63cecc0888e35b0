"""A traced function bound to its data: the one place where kernels meet blocks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from mlestat.engine import kernels
from mlestat.engine.blocks import Blocks
from mlestat.engine.graph import DATA, Graph, ancestry, evaluate
from mlestat.engine.rules import LOOKUP
from mlestat.engine.tracing import Trace
from mlestat.inputs.data import Data
from mlestat.inputs.layout import Layout, listing
from mlestat.numerics.arrays import Array

_SUBSAMPLE_SHARE, _LARGEST_SUBSAMPLE = 8, 1 << 17
_ROWS_PER_PARAMETER = 60
_SMALL_WORK = 2_000_000


class RowFunction:
    def __init__(self, traced: Trace, data: Data) -> None:
        self.traced, self.data = traced, data
        self.program = traced.program

    def on(self, data: Data) -> "RowFunction":
        return RowFunction(self.traced._replace(program=self.program), data)

    def variant(self, transform: Callable[[Graph], Graph], *constants: Array) -> "RowFunction":
        """A function built from this one, on the same blocks. The transform appends the new constants' nodes."""
        traced = self.traced._replace(constants=[*self.traced.constants, *constants])
        variant = RowFunction(traced, self.data)
        variant.program, variant.blocks = self.program.variant(transform), self.blocks
        return variant

    def subsample(self) -> "RowFunction | None":
        """The function on rows spread over all the data, if there are enough for that to pay."""
        least = max(_ROWS_PER_PARAMETER * sum(leaf.size for leaf in self.program.graph.leaves), 1500)
        size = min(self.data.rows // _SUBSAMPLE_SHARE, max(_LARGEST_SUBSAMPLE, 10 * least))
        return self.on(self.data.subsample(size)) if size >= least else None

    @property
    def is_small(self) -> bool:
        """Whether a pass with all derivatives costs less than it would to compile a cheaper one."""
        return self.data.length * self.program.cost.work < _SMALL_WORK

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks(self.data, list(self.program.graph.columns), self.program.cost)

    @cached_property
    def _constants(self) -> list[Array]:
        return [jax.device_put(constant, self.blocks.device) for constant in self.traced.constants]

    def release(self) -> None:
        """Free the staged blocks, which a finished fit should not hold on to."""
        vars(self).pop("blocks", None)

    def sum(self, kernel: Callable[..., Any], *arguments: Array) -> Any:
        """A kernel's results, added over all rows."""
        compiled, constants = self.program.kernel(kernel), self._constants
        results = self.blocks.map(lambda block: compiled.run(constants, block, *arguments))
        return compiled.unpack(sum(results, next(results)), arguments)

    def each(self, kernel: Callable[..., Any], *arguments: Array) -> Iterator[np.ndarray]:
        """A kernel's result for each row, a block at a time."""
        compiled, constants = self.program.kernel(kernel, per_row=True), self._constants
        return self.blocks.map(lambda block: compiled.run(constants, block, *arguments), per_row=True)

    def derivatives(self, kernel: Callable[..., Any], *arguments: Array) -> Any:
        """`sum`, for a kernel that gives a value and then its derivatives. Guards those if they fail alone."""
        original = self.program
        while True:
            value, *rest = results = self.sum(kernel, *arguments)
            if all(np.isfinite(part).all() for part in rest) or not np.isfinite(value).all():
                return results
            if self.program.more_cautious is None:
                self.program = original
                return results
            self.program = self.program.more_cautious

    def collect(self, kernel: Callable[..., Any], *arguments: Array) -> np.ndarray:
        """`each`, as one array."""
        whole, start = None, 0
        for block in self.each(kernel, *arguments):
            whole = np.empty((self.data.rows, *block.shape[1:])) if whole is None else whole
            whole[start : start + len(block)] = block
            start += len(block)
        assert whole is not None
        return whole

    def explain_not_finite(self, parameters: Array, subject: str, layout: Layout) -> str | None:
        """Names the rows in which the function is NaN or infinite at the start, if there are any."""
        values = self.collect(kernels.values, parameters).reshape(self.data.rows, -1)
        failed = ~np.isfinite(values).all(axis=1)
        if not failed.any():
            return None
        first = int(np.argmax(failed))
        shown = values[first][~np.isfinite(values[first])][0]
        text = f"{subject} is {'NaN' if np.isnan(shown) else shown} in {self.data.describe_rows(failed)}"
        if (lookup := self._index_out_of_range(parameters, first)) is not None:
            return f"{text}, because {lookup}."
        start = listing([f"{name} = {value:g}" for name, value in zip(layout.names, parameters)])
        return (
            f"{text} at the start, {start}. Check that those rows are possible under the model and that the "
            "start allows them, and constrain each parameter to where it is valid, as with ml.positive."
        )

    def _index_out_of_range(self, parameters: Array, position: int) -> str | None:
        """A description of the lookup that fails in the kept row at this position, if there is one."""
        graph, data = self.program.graph, self.data
        lookups = [node for node in ancestry([graph.output]) if node.name == LOOKUP]
        index = data.select(np.arange(data.length))[position]
        row = [np.asarray(data.columns[i].values[index], node.dtype) for i, node in graph.columns.items()]
        for lookup in lookups:
            given = graph.given(self._constants, jax.numpy.asarray(parameters), row)
            found, table, *indices = evaluate([lookup, *lookup.inputs], given)
            if np.isnan(found).any() and not np.isnan(table).any():
                behind = ancestry(node for node in lookup.inputs[1:] if node.depends & DATA)
                names = [repr(data.columns[i].name) for i, node in graph.columns.items() if node in behind]
                source = f" from column {listing(names)}" if names else ""
                shown = np.squeeze(indices).tolist()
                return f"the index {shown}{source} is outside an array of shape {table.shape} (indices start at 0)"
        return None

    def with_zero_weights(self) -> "RowFunction":
        """The same function on the rows of zero weight as well."""
        data = self.data
        kept = None if data.dropped is None else np.flatnonzero(~data.dropped)
        return self if data.kept is None else self.on(replace(data, kept=kept))
