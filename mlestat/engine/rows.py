"""A traced function bound to its data: the one place where kernels meet blocks."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.engine import kernels, reduction
from mlestat.engine.blocks import Blocks, cut
from mlestat.engine.devices import current_device
from mlestat.engine.graph import DATA, Graph, ancestry, evaluate
from mlestat.engine.pieces import Block
from mlestat.engine.program import Program
from mlestat.engine.ranges import LOOKUP
from mlestat.engine.tracing import Trace
from mlestat.inputs.data import Data
from mlestat.inputs.layout import Layout, listing
from mlestat.numerics.arrays import Array, namespace
from mlestat.numerics.jaxprs import raw_bits

_SUBSAMPLE_SHARE, _LARGEST_SUBSAMPLE = 8, 1 << 17
_ROWS_PER_PARAMETER = 60
_HEAVY_ROW = 1000  # operations for each parameter: a whole panel or integral, which tells as much as many light rows
_SMALL_WORK, _LONG_WORK = 300_000, 100_000_000
_MANY_ENTRIES = 40  # of a Hessian
_OVERFLOWING = 1e100


class RowFunction:
    """Under `jit`, `vmap` or `grad`, all rows form one block that is traced into the caller's program."""

    def __init__(self, traced: Trace, data: Data) -> None:
        self.traced, self.data = traced, data
        self.program = traced.program
        self._placed: dict[Any, list[Array]] = {}

    @property
    def key(self) -> Hashable:
        """Equal for two functions only if they compute the same from the same rows."""
        return self.program, tuple(np.asarray(raw_bits(constant)).tobytes() for constant in self.traced.constants)

    def on(self, data: Data) -> "RowFunction":
        return RowFunction(self.traced._replace(program=self.program), data)

    def alongside(self, traced: Trace) -> "RowFunction":
        """Another function on the same rows."""
        return type(self)(traced, self.data)

    def using(self, program: Program) -> "RowFunction":
        """The same function, differentiated in another way."""
        return self.alongside(self.traced._replace(program=program))

    def kept_columns(self) -> dict[int, Array]:
        """The columns that are read, by position."""
        return {i: self.data.select(self.data.columns[i].values) for i in self.program.graph.columns}

    def parts(self, needs_scale: bool = True) -> Iterator["RowFunction"]:
        """The function on each stretch of rows that is in memory at once, with weights of mean one if need be."""
        yield self

    def over_parts(self, compute: Callable[["RowFunction"], Any], name: str, *arguments: Array) -> Any:
        """A pytree of sums, added over the parts. All processes must come with the same name and arguments."""
        return compute(self)

    def variant(self, transform: Callable[[Graph], Graph], *constants: Array) -> "RowFunction":
        """A function built from this one, on the same blocks. The transform appends the new constants' nodes."""
        variant = self.alongside(self.traced._replace(constants=[*self.traced.constants, *constants]))
        variant.program = self.program.variant(transform)
        if not self.data.is_traced:
            variant.blocks = self.blocks
        return variant

    @cached_property
    def reduction(self) -> "reduction.Reduction | None":
        """What one pass over the rows leaves of them, if the function allows that."""
        if self.data.is_traced or not self.program.features:
            return None
        return reduction.reduce(self.variant(reduction.to_features), self.program.features)

    @property
    def compact(self) -> "RowFunction":
        """A function with the same weighted sums and scatter, on as few rows as will do."""
        return self._stand_ins[0] or self

    @property
    def compact_squared(self) -> "RowFunction":
        """The same for the scatter under squared sampling weights, which is the meat of a sandwich."""
        return self.compact if self.data.weights is None else self._stand_ins[1] or self

    @cached_property
    def _stand_ins(self) -> Sequence["RowFunction | None"]:
        """Never the function itself: that cycle would keep its rows alive after the fit is dropped."""
        if self.is_small or self.reduction is None or self.reduction.cancels:
            return None, None
        traced = self.traced._replace(program=self.program.variant(reduction.from_features))
        return [RowFunction(traced, data) if data else None for data in (self.reduction.data, self.reduction.squared)]

    def subsample(self) -> "RowFunction | None":
        """The function on rows spread over all the data, if there are enough for that to pay."""
        least = max(_ROWS_PER_PARAMETER * sum(leaf.size for leaf in self.program.graph.leaves), 1000)
        if (cost := self.program.cost).work > _HEAVY_ROW * cost.fixed**0.5 and self.program.graph.output.size == 1:
            least //= 6
        size = min(self.data.rows // _SUBSAMPLE_SHARE, max(_LARGEST_SUBSAMPLE, 10 * least))
        return self.sample(size) if size >= least and not self._is_quick else None

    def sample(self, size: int) -> "RowFunction":
        """The function on at most this many rows, spread over all the data."""
        return self if size >= self.data.rows else self.on(self.data.subsample(size))

    @property
    def is_small(self) -> bool:
        """Whether a pass with all derivatives costs less than it would to compile a cheaper one."""
        return self.data.is_traced or self.data.length * self.program.cost.work < _SMALL_WORK

    @property
    def has_dear_hessian(self) -> bool:
        """Whether it takes a tenth of a second or so, and as long as many gradients."""
        cost = self.program.cost
        return cost.fixed > _MANY_ENTRIES and self.data.rows * (cost.work + cost.fixed // 8) > _LONG_WORK

    @property
    def _is_quick(self) -> bool:
        return not (self.data.is_traced or self.data.is_joint) and self.blocks.is_quick

    @cached_property
    def blocks(self) -> Blocks:
        return cut(self.data, list(self.program.graph.columns), self.program.cost)

    def _run(self, run: Callable[..., Any], arguments: Sequence[Array], block: Block) -> Any:
        if (constants := self.traced.constants) and (device := current_device()) not in self._placed:
            self._placed[device] = [jax.device_put(constant, device) for constant in constants]
        return run(constants and self._placed[device], block, *arguments)

    def anticipate(self, kernel: Callable[..., Any], *arguments: Array) -> None:
        """Has a kernel that `sum` will soon need compiled on another core."""
        if not (compiled := self.program.kernel(kernel)).was_traced:
            self.blocks.compile_ahead(partial(self._run, compiled.run.lower, arguments))

    def release(self) -> None:
        """Free the staged blocks, which a finished fit should not hold on to."""
        vars(self).pop("blocks", None)

    def sum(self, kernel: Callable[..., Any], *arguments: Array) -> Any:
        """A kernel's results, added over all rows."""
        if self.data.is_traced:
            return self._whole(kernel, *arguments)
        compiled = self.program.kernel(kernel)
        return compiled.unpack(self.blocks.sum(partial(self._run, compiled.run, arguments)), arguments)

    def each(self, kernel: Callable[..., Any], *arguments: Array) -> Iterator[np.ndarray]:
        """A kernel's result for each row, a block at a time."""
        if self.data.is_traced:
            return iter([self._whole(kernel, *arguments)])
        return self.blocks.each(partial(self._run, self.program.kernel(kernel, per_row=True).run, arguments))

    def _whole(self, kernel: Callable[..., Any], *arguments: Array) -> Any:
        data = self.data
        columns = list(map(jnp.asarray, self.kept_columns().values()))
        frequencies = jnp.ones(data.rows) if data.frequencies is None else jnp.asarray(data.select(data.frequencies))
        weights = frequencies if data.weights is None else frequencies * data.select(data.weights)
        constants, arrays = jax.tree.map(jnp.asarray, (self.traced.constants, arguments))
        return self.program.apply(kernel, constants, columns, frequencies, weights, *arrays, are_shared=data.is_shared)

    def derivatives(self, kernel: Callable[..., Any], *arguments: Array) -> Any:
        """`sum`, for a kernel that gives a value and then its derivatives. Guards those if they fail alone."""
        original = self.program
        while True:
            value, *rest = results = self.sum(kernel, *arguments)
            if self.data.is_traced or all(np.isfinite(part).all() for part in rest):
                return results
            if not (np.abs(value) < _OVERFLOWING).all():  # no guard helps, and each costs a compilation
                return results
            if self.program.more_cautious is None:
                self.program = original
                return results
            self.program = self.program.more_cautious

    def collect(self, kernel: Callable[..., Any], *arguments: Array) -> np.ndarray:
        """`each`, as one array."""
        whole, start = None, 0
        for block in self.each(kernel, *arguments):
            if namespace(block) is jnp:
                return block
            whole = np.empty((self.data.rows, *block.shape[1:])) if whole is None else whole
            whole[start : start + len(block)] = block
            start += len(block)
        assert whole is not None
        return whole

    def digests(self, earlier_rows: int = 0) -> dict[str, np.ndarray]:
        """For each column that is read, a sum of each entry over the kept rows, weighted by their order."""
        weights = np.sin((earlier_rows + np.arange(self.data.rows)) ** 1.5 + 1) * self.data.factors
        columns = {self.data.columns[i].name: np.asarray(values) for i, values in self.kept_columns().items()}
        return {name: weights @ values.reshape(len(values), -1) for name, values in columns.items()}

    def explain_not_finite(
        self, parameters: Array, subject: str, layout: Layout, place: str = "the start"
    ) -> str | None:
        """Names the rows in which the function is NaN or infinite, if there are any."""
        values = self.collect(kernels.values, parameters).reshape(self.data.rows, -1)
        failed = ~np.isfinite(values).all(axis=1)
        if not failed.any():
            return None
        first = int(np.argmax(failed))
        shown = values[first][~np.isfinite(values[first])][0]
        text = f"{subject} is {'NaN' if np.isnan(shown) else shown} in {self.data.describe_rows(failed)}"
        if (cause := self._explain_row(parameters, first)) is not None:
            return f"{text}, because {cause}."
        start = listing([f"{name} = {value:g}" for name, value in zip(layout.names, parameters)])
        return (
            f"{text} at {place}, {start}. Check that those rows are possible under the model and that the "
            "start allows them, and constrain each parameter to where it is valid, as with ml.positive."
        )

    def _explain_row(self, parameters: Array, position: int) -> str | None:
        """What is wrong with the kept row at this position: a failed lookup, or a number too small for JAX."""
        graph, data = self.program.graph, self.data
        lookups = [node for node in ancestry([graph.output]) if node.name == LOOKUP]
        index = data.select(np.arange(data.length))[position]
        row = [np.asarray(data.columns[i].values[index], node.dtype) for i, node in graph.columns.items()]
        for lookup in lookups:
            given = graph.given(jax.tree.map(jnp.asarray, self.traced.constants), jnp.asarray(parameters), row)
            found, table, *indices = evaluate([lookup, *lookup.inputs], given)
            if np.isnan(found).any() and not np.isnan(table).any():
                behind = ancestry(node for node in lookup.inputs[1:] if node.depends & DATA)
                names = [repr(data.columns[i].name) for i, node in graph.columns.items() if node in behind]
                source = f" from column {listing(names)}" if names else ""
                shown = np.squeeze(indices).tolist()
                return f"the index {shown}{source} is outside an array of shape {table.shape} (indices start at 0)"
        for i, values in zip(graph.columns, row):
            if ((values != 0) & (np.abs(values) < np.finfo(float).tiny)).any():
                return f"column {data.columns[i].name!r} is within 2.2e-308 of zero there, which JAX takes for zero"
        return None

    def with_zero_weights(self) -> "RowFunction":
        """The same function on the rows of zero weight as well."""
        data = self.data
        kept = None if data.dropped is None else np.flatnonzero(~data.dropped)
        return self if data.kept is None or data.is_part else self.on(replace(data, kept=kept))
