"""JAX moves an index that is out of range to the nearest end. Here it gives NaN, which gets noticed."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from mlestat.engine.graph import DATA, PARAMETERS, Node, ancestry, derive
from mlestat.numerics.arrays import Array
from mlestat.numerics.jaxprs import Equation

LOOKUP = "lookup"

_MOVES = ("reshape", "squeeze", "broadcast_in_dim", "slice", "transpose", "rev", "concatenate", "stack")
_Mode = jax.lax.GatherScatterMode


def checked_lookup(equation: Equation, inputs: list[Node]) -> tuple[Callable[..., Array], list[Node]] | None:
    """If the step indexes an array: the same for a real array, with NaN out of range, and its inputs."""
    if equation.name not in ("dynamic_slice", "gather"):
        return None
    table, *places = inputs
    places = list(map(_unwrapped, places)) if table.depends == PARAMETERS else places
    if equation.name == "dynamic_slice":
        return partial(_checked_slice, equation.bind(equation.params)), [table, *places]
    mode, fill = equation.params["mode"], equation.params["fill_value"]
    if mode == _Mode.PROMISE_IN_BOUNDS or (mode == _Mode.FILL_OR_DROP and table.depends == PARAMETERS and fill != fill):
        return equation.bind(equation.params | {"mode": _Mode.FILL_OR_DROP, "fill_value": jnp.nan}), [table, *places]
    return None


def _unwrapped(index: Node) -> Node:
    """A column that picks a parameter does not count from the end: -1 is how pandas codes a missing category."""
    if index.name == "select_n" and [node.name for node in index.inputs[::2]] == ["lt", "add"]:
        behind = [node for node in ancestry([index.inputs[1]]) if node.inputs]
        is_code = index.depends == DATA and all(node.name in (*_MOVES, "convert_element_type") for node in behind)
        return index.inputs[1] if is_code else index
    if (
        index.name not in (*_MOVES, "convert_element_type")
        or (inputs := (*map(_unwrapped, index.inputs),)) == index.inputs
    ):
        return index
    return Node(index.name, index.function, inputs, index.shape, index.dtype, params=index.params)


def _checked_slice(cut: Callable[..., Array], table: Array, *starts: Array) -> Array:
    found = cut(table, *starts)
    for start, length, size in zip(starts, table.shape, found.shape):
        found = jnp.where((start >= 0) & (start + size <= length), found, jnp.nan)
    return found


class Shadows:
    """Integers and booleans cannot carry a NaN. So what comes from a lookup has a shadow that can: zero or NaN."""

    def __init__(self) -> None:
        self._of: dict[Node, Node] = {}

    def follow(self, equation: Equation, inputs: list[Node], output: Node) -> Node:
        """The output of a step, made NaN where it is real and rests on a lookup that failed."""
        shadowed, lookup = [node for node in inputs if node in self._of], checked_lookup(equation, inputs)
        if not shadowed and not (lookup and any(index.depends for index in inputs[1:])):
            return output
        if lookup:
            function, (table, *places) = lookup
            places = [self._spoilt(place, given) for place, given in zip(places, inputs[1:])]
            shadow = derive(function, self._shadow(table), *places, shape=output.shape, name=LOOKUP)
        else:
            rule = partial(_pass_on, equation, output.shape, len(inputs))
            deciding = [node for node in inputs if not node.is_real]
            shadow = derive(rule, *map(self._shadow, inputs), *deciding, shape=output.shape)
        if output.is_real and not all(node.is_real for node in shadowed):
            output = derive(jnp.add, output, shadow, shape=output.shape, name="add")
        if not (output.is_real and output.depends & PARAMETERS):  # from there on the NaN itself reaches the result
            self._of[output] = shadow
        return output

    def _shadow(self, node: Node) -> Node:
        return self._of.get(node) or derive(partial(jnp.zeros, node.shape), shape=node.shape)

    def _spoilt(self, index: Node, given: Node) -> Node:
        """Out of range wherever its own lookup failed."""
        if given not in self._of:
            return index
        spoil = lambda index, shadow: jnp.where(shadow == 0, index, jnp.iinfo(index.dtype).max // 2)
        return Node("derived", spoil, (index, self._of[given]), index.shape, index.dtype)


def _pass_on(equation: Equation, shape: tuple[int, ...], count: int, *arrays: Array) -> Array:
    """The shadow of an output, from those of the inputs and from the values of the inputs that are not real."""
    shadows, values = arrays[:count], arrays[count:]
    if equation.name in _MOVES:
        return equation.bind(equation.params)(*shadows)
    if equation.name == "select_n":
        return shadows[0] + jax.lax.select_n(values[0], *shadows[1:])
    lines_up = lambda own: own.ndim == len(shape) and all(n in (1, full) for n, full in zip(own.shape, shape))
    total = sum((shadow if lines_up(shadow) else shadow.sum() for shadow in shadows), jnp.zeros(shape))
    if equation.name in ("and", "or") and values[0].dtype == bool:
        for shadow, value in zip(shadows, values):  # one sound operand can decide
            total = jnp.where((shadow == 0) & (value == (equation.name == "or")), 0.0, total)
    return total
