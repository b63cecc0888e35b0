"""Compiled kernels, shared by all functions whose traces have the same fingerprint."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp

from mlestat.engine import jaxprs, kernels
from mlestat.engine.blocks import Block
from mlestat.engine.graph import DATA, Graph, ancestry
from mlestat.engine.importer import import_graph
from mlestat.engine.structure import find_structure
from mlestat.errors import InputError
from mlestat.numerics.arrays import Array

_MOST_PROGRAMS = 64


class Kernel:
    """A kernel, compiled. Its results travel as one vector, because each transfer has a price."""

    def __init__(self, program: "Program", kernel: Callable[..., Any]) -> None:
        self._layouts: dict[Hashable, list[tuple[int, ...]]] = {}
        graph, modes = program.graph, program.modes

        def run(constants: Sequence[Array], block: Block, *arguments: Array) -> Array:
            size = block.frequencies.size
            columns = [piece.open(size, node.dtype) for piece, node in zip(block.pieces, graph.columns.values())]
            weights = block.frequencies if block.weights is None else block.frequencies * block.weights
            result = _in_any_mode(
                modes,
                lambda mode: kernel(
                    kernels.Rows(graph, mode, constants, columns, block.frequencies, weights), *arguments
                ),
            )
            if not isinstance(result, tuple):
                return result
            self._layouts[_shapes(arguments)] = [part.shape for part in result]
            return jnp.concatenate([part.ravel() for part in result])

        self.run = jax.jit(run)

    def unpack(self, packed: Array, arguments: Sequence[Array]) -> Any:
        if not self._layouts:
            return packed
        parts, start = [], 0
        for shape in self._layouts[_shapes(arguments)]:
            size = math.prod(shape)
            parts.append(packed[start : start + size].reshape(shape))
            start += size
        return tuple(parts)


def _shapes(arguments: Sequence[Array]) -> Hashable:
    return tuple(argument.shape for argument in arguments)


def _in_any_mode(modes: Sequence[kernels.Mode], trace: Callable[[kernels.Mode], Any]) -> Any:
    errors = []
    for mode in modes:
        try:
            return trace(mode)
        except (TypeError, ValueError, NotImplementedError) as error:
            errors.append(error)
    reason = str(errors[0]).strip().splitlines()[0]
    raise InputError(f"JAX cannot differentiate the function twice, row by row: {reason}") from errors[0]


@dataclass(eq=False)
class Program:
    """`caution` is 0 for plain autodiff, 1 with guarded steps, and 2 with those in forward mode."""

    body: jaxprs.Body
    leaf_count: int
    caution: int = 0
    transform: Callable[[Graph], Graph] | None = None
    _variants: dict[Hashable, "Program"] = field(default_factory=dict)
    _kernels: dict[Hashable, Kernel] = field(default_factory=dict)

    @cached_property
    def graph(self) -> Graph:
        graph = import_graph(self.body, self.leaf_count, guarded=self.caution > 0)
        return graph if self.transform is None else self.transform(graph)

    @property
    def modes(self) -> Sequence[kernels.Mode]:
        modes = (kernels.MIXED, kernels.FORWARD, kernels.REVERSE)
        return modes[1:] if self.caution == 2 else modes

    @cached_property
    def more_cautious(self) -> "Program | None":
        return Program(self.body, self.leaf_count, self.caution + 1, self.transform) if self.caution < 2 else None

    def variant(self, transform: Callable[[Graph], Graph]) -> "Program":
        """The program of a function that is built from this one."""
        if transform not in self._variants:
            self._variants[transform] = Program(self.body, self.leaf_count, self.caution, transform)
        return self._variants[transform]

    @cached_property
    def cost(self) -> tuple[int, int]:
        """For one row of a Hessian: about how many numbers are held at once, and how many operations it takes."""
        structure = find_structure(self.graph)
        indices = [index.node for index in structure.indices]
        core = [node for node in ancestry([self.graph.output], indices) if node.depends & DATA]
        coefficients = sum(index.term.coefficients.size for index in structure.indices)
        products = coefficients * max((node.size for node in indices), default=0)
        read = sum(node.size for node in self.graph.columns.values())
        widest = max((max(node.size, node.work // 8) for node in core), default=1)
        work = sum(node.size + node.work for node in core) * (structure.directions + 1)
        return read + products + widest * (structure.directions + 1), max(work + products * coefficients // 16, 1)

    def kernel(self, kernel: Callable[..., Any]) -> Kernel:
        if kernel not in self._kernels:
            self._kernels[kernel] = Kernel(self, kernel)
        return self._kernels[kernel]


def find_program(closed: Any, leaf_count: int) -> Program:
    slot = _slot((leaf_count, jaxprs.fingerprint(closed)))
    if not slot:
        body = jaxprs.read(closed)  # kept without the values that it closes over, which each fit brings
        slot.append(Program(body._replace(constants=dict.fromkeys(body.constants)), leaf_count))
    return slot[0]


@lru_cache(maxsize=_MOST_PROGRAMS)
def _slot(key: Hashable) -> list[Program]:
    return []
