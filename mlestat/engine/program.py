"""Compiled kernels, shared by all functions whose traces have the same fingerprint."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp

from mlestat.engine import linearity
from mlestat.engine.blocks import Cost
from mlestat.engine.centring import centre_products
from mlestat.engine.counts import has_counts
from mlestat.engine.graph import DATA, PARAMETERS, Graph, Node, ancestry
from mlestat.engine.importer import import_graph
from mlestat.engine.memo import Memo
from mlestat.engine.pieces import Block
from mlestat.engine.structure import find_structure
from mlestat.engine.switches import has_switches
from mlestat.engine.tile import FORWARD, MIXED, REVERSE, Mode, Rows
from mlestat.errors import InputError
from mlestat.numerics import jaxprs
from mlestat.numerics.arrays import Array
from mlestat.numerics.limits import MOST_DENSE

_programs: "Memo[Program]" = Memo()
COMPILER_OPTIONS = {
    # By default XLA also hands short sums to its matrix library, which makes a mixture's Hessian five times slower.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # The blocks already keep the cores busy, so the steps of one tile are best run in turn.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # Summing the few rows of a tile as a tree gains no digits that matter, and takes a fifth of the time.
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
    # By default XLA uses half of each register on a processor with AVX-512.
    "xla_cpu_prefer_vector_width": 512,
}


class Kernel:
    """A kernel, compiled with its loop over tiles. Sums travel as one vector, because each transfer has a price."""

    def __init__(self, program: "Program", kernel: Callable[..., Any], per_row: bool) -> None:
        self._apply = partial(program.apply, kernel)
        self._results: dict[Hashable, Any] = {}
        self.run = jax.jit(self._stack if per_row else self._add, compiler_options=COMPILER_OPTIONS)

    @property
    def was_traced(self) -> bool:
        return bool(self._results)

    def unpack(self, packed: Array, arguments: Sequence[Array]) -> Any:
        parts, start = [], 0
        shapes, tree = self._results[_shapes(arguments)]
        for shape in shapes:
            parts.append(packed[start : (start := start + math.prod(shape))].reshape(shape))
        return jax.tree.unflatten(tree, parts)

    def _on_tile(self, constants: Sequence[Array], block: Block, arguments: Sequence[Array]) -> tuple[Any, Any]:
        """A function from a tile's number to its first row and its result, traced once, and the result's type."""

        def compute(number: Array) -> tuple[Array, Any]:
            start, *tile = block.open(number)
            position, transposed = block.positions[1] + start, block.transposed
            return start, self._apply(constants, *tile, *arguments, position=position, transposed=transposed)

        traced = jax.jit(compute, inline=True)
        return lambda number: traced(jnp.int64(number)), traced.eval_shape(jnp.int64(0))[1]

    def _add(self, constants: Sequence[Array], block: Block, *arguments: Array) -> Array:
        compute, result = self._on_tile(constants, block, arguments)
        zeros = jax.tree.map(jnp.zeros_like, result)
        parts, tree = jax.tree.flatten(block.loop(lambda i, sums: jax.tree.map(jnp.add, sums, compute(i)[1]), zeros))
        self._results[_shapes(arguments)] = [part.shape for part in parts], tree
        return jnp.concatenate([part.ravel() for part in parts])

    def _stack(self, constants: Sequence[Array], block: Block, *arguments: Array) -> Array:
        compute, result = self._on_tile(constants, block, arguments)

        def write(number: Array, stacked: Array) -> Array:
            start, rows = compute(number)
            return jax.lax.dynamic_update_slice_in_dim(stacked, rows, start, 0)

        return block.loop(write, jnp.zeros((block.size, *result.shape[1:])))


def _shapes(arguments: Sequence[Array]) -> Hashable:
    return tuple(argument.shape for argument in arguments)


@dataclass(eq=False)
class Program:
    """`caution` is 0 for plain autodiff, 1 with guarded steps, and 2 with those in forward mode."""

    body: jaxprs.Body
    leaf_count: int
    caution: int = 0
    transform: Callable[[Graph], Graph] | None = None
    _variants: dict[Hashable, "Program"] = field(default_factory=dict)
    compiled: dict[Hashable, Any] = field(default_factory=dict)  # whatever else should last as long as the kernels
    _kernels: dict[Hashable, Kernel] = field(default_factory=dict)

    @cached_property
    def graph(self) -> Graph:
        graph = import_graph(self.body, self.leaf_count, guarded=self.caution > 0)
        centre_products(graph)
        return graph if self.transform is None else self.transform(graph)

    @property
    def modes(self) -> Sequence[Mode]:
        modes = (MIXED, FORWARD, REVERSE)
        return modes[1:] if self.caution == 2 else modes

    @cached_property
    def more_cautious(self) -> "Program | None":
        return Program(self.body, self.leaf_count, self.caution + 1, self.transform) if self.caution < 2 else None

    def variant(self, transform: Callable[[Graph], Graph]) -> "Program":
        """The program of a function that is built from this one."""
        if transform not in self._variants:
            own = self.transform or (lambda graph: graph)
            self._variants[transform] = Program(self.body, self.leaf_count, self.caution, lambda g: transform(own(g)))
        return self._variants[transform]

    def for_points(self, count: int) -> "Program":
        """The same program, with the cost of so many points at once, by which its blocks are cut."""
        if count not in self._variants:
            wide = self._variants[count] = Program(self.body, self.leaf_count, self.caution, self.transform)
            wide.cost = self.cost._replace(held=self.cost.held * count, work=self.cost.work * count)
        return self._variants[count]

    @cached_property
    def cost(self) -> Cost:
        structure = find_structure(self.graph)
        indices, passes = [index.node for index in structure.indices], structure.directions + 1
        core = [node for node in ancestry([self.graph.output], indices) if node.depends & DATA and node.inputs]
        read = max(sum(node.size for node in nodes) for nodes in (self.graph.columns.values(), self.graph.leaves))
        coefficients = sum(index.term.coefficients.size for index in structure.indices)
        products = coefficients * max((node.size for node in indices), default=0)
        widest = max((max(node.size, node.work // 8) for node in core), default=1)
        work = sum(node.size + node.work for node in core) * passes + read + products
        held, entries = read + products + widest * passes, min(coefficients + structure.directions, MOST_DENSE) ** 2
        return Cost(max(read, self.graph.output.size, 1), held, max(work, 1), entries)

    @cached_property
    def is_affine_in_parameters(self) -> bool:
        return linearity.is_affine_in_parameters(self.graph)

    @cached_property
    def has_branches(self) -> bool:
        branching = ("select_n", "xlogy", "xlog1py", "cond", "scan", "while")
        return any(node.name in branching and node.depends & PARAMETERS for node in ancestry([self.graph.output]))

    @cached_property
    def has_switches(self) -> bool:
        return has_switches(self.graph)

    @cached_property
    def has_counts(self) -> bool:
        return has_counts(self.graph)

    @cached_property
    def features(self) -> list[Node]:
        return linearity.features(self.graph)

    def apply(
        self,
        kernel: Callable[..., Any],
        constants: Sequence[Array],
        columns: Sequence[Array],
        frequencies: Array,
        weights: Array,
        *arguments: Array,
        **options: Any,
    ) -> Any:
        """Trace a kernel on some rows, in the first mode of differentiation that the function allows."""
        columns = [column.astype(node.dtype) for column, node in zip(columns, self.graph.columns.values())]
        errors = []
        for mode in self.modes:
            try:
                rows = Rows(self.graph, mode, constants, columns, frequencies, weights, **options)
                return kernel(rows, *arguments)
            except InputError:
                raise
            except (TypeError, ValueError, NotImplementedError) as error:
                errors.append(error)
        reason = str(errors[0]).strip().splitlines()[0]
        raise InputError(f"JAX cannot differentiate the function twice, row by row: {reason}") from errors[0]

    def kernel(self, kernel: Callable[..., Any], per_row: bool = False) -> Kernel:
        if (kernel, per_row) not in self._kernels:
            self._kernels[kernel, per_row] = Kernel(self, kernel, per_row)
        return self._kernels[kernel, per_row]


def find_program(closed: Any, leaf_count: int) -> Program:
    def create() -> Program:
        body = jaxprs.read(closed)  # kept without the values that it closes over, which each fit brings
        return Program(body._replace(constants=dict.fromkeys(body.constants)), leaf_count)

    return _programs.get((leaf_count, jaxprs.fingerprint(closed)), create)
