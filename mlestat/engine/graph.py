"""A traced function as a flat graph, in which each value knows whether it depends on parameters or data."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import jax

from mlestat.numerics.arrays import Array

CONSTANT, PARAMETERS, DATA, BOTH = range(4)  # BOTH is PARAMETERS | DATA

_births = count()


@dataclass(eq=False, repr=False)
class Node:
    """A value. One with no function is an input; one with no shape is the list of a step's several results."""

    name: str
    function: Callable[..., Any] | None
    inputs: tuple["Node", ...]
    shape: Any
    dtype: Any
    depends: int = CONSTANT
    params: Mapping[str, Any] = field(default_factory=dict)
    work: int = 0  # rough count of operations, where that is not just the size
    birth: int = field(default_factory=lambda: next(_births))

    def __post_init__(self) -> None:
        for node in self.inputs:
            self.depends |= node.depends

    @property
    def size(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape)

    @property
    def is_real(self) -> bool:
        return self.shape is not None and jax.dtypes.issubdtype(self.dtype, float)


def derive(function: Callable[..., Array], *inputs: Node, shape: Sequence[int], name: str = "derived") -> Node:
    """A real value computed from other nodes."""
    return Node(name, function, inputs, tuple(shape), float)


def ancestry(targets: Iterable[Node], known: Iterable[Node] = ()) -> list[Node]:
    """The targets and all that they need beyond the known nodes, in an order fit for computing them."""
    seen, found, pending = set(known), [], list(targets)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            found.append(node)
            pending.extend(node.inputs)
    return sorted(found, key=lambda node: node.birth)


def evaluate(targets: Sequence[Node], known: Mapping[Node, Array]) -> list[Array]:
    values = dict(known)
    for node in ancestry(targets, known):
        assert node.function is not None, "every input must be known"
        values[node] = node.function(*(values[source] for source in node.inputs))
    return [values[node] for node in targets]


@dataclass(frozen=True, eq=False)
class Graph:
    """A function of parameter leaves and of one row. `columns` holds only those that it reads, by position."""

    constants: Sequence[Node]
    leaves: Sequence[Node]
    columns: Mapping[int, Node]
    output: Node
    is_guarded: bool = False  # whether zero times anything is zero in its derivatives
    is_centred: bool = False  # whether its large terms cancel, so that they must meet within each row

    def given(self, constants: Sequence[Array], parameters: Array, row: Sequence[Array] = ()) -> dict[Node, Array]:
        """The inputs' values, from a flat vector of parameters."""
        known = dict(zip([*self.constants, *self.columns.values()], [*constants, *row]))
        return known | dict(zip(self.leaves, split(parameters, self.leaves)))


def split(vector: Array, nodes: Sequence[Node]) -> list[Array]:
    parts, start = [], 0
    for node in nodes:
        parts.append(jax.lax.slice_in_dim(vector, start, start + node.size).reshape(node.shape))
        start += node.size
    return parts
