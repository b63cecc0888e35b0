"""JAX moves an index that is out of range to the nearest end. Here it gives NaN, which gets noticed."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from mlestat.engine.graph import DATA, PARAMETERS, Node, derive
from mlestat.numerics.arrays import Array
from mlestat.numerics.jaxprs import Equation

LOOKUP = "lookup"


def checked_lookup(equation: Equation, inputs: list[Node]) -> tuple[Callable[..., Array], list[Node]] | None:
    """If the step indexes an array: the same for a real array, with NaN out of range, and its inputs."""
    if equation.name == "dynamic_slice":
        table, *starts = inputs
        starts = list(map(_unwrapped_code, starts)) if table.depends == PARAMETERS else starts
        return partial(_checked_slice, equation.bind(equation.params)), [table, *starts]
    if equation.name == "gather" and equation.params["mode"] == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        filling = {"mode": jax.lax.GatherScatterMode.FILL_OR_DROP, "fill_value": jnp.nan}
        return equation.bind(equation.params | filling), inputs
    return None


def _unwrapped_code(start: Node) -> Node:
    """A column that picks a parameter does not count from the end: -1 is how pandas codes a missing category."""
    if start.name != "select_n" or [node.name for node in start.inputs[::2]] != ["lt", "add"]:
        return start
    code = start.inputs[1]
    column = code.inputs[0] if code.name == "convert_element_type" else code
    return code if column.name == "input" and column.depends == DATA else start


def _checked_slice(cut: Callable[..., Array], table: Array, *starts: Array) -> Array:
    found = cut(table, *starts)
    for start, length, size in zip(starts, table.shape, found.shape):
        found = jnp.where((start >= 0) & (start + size <= length), found, jnp.nan)
    return found


class Shadows:
    """Integers and booleans have no NaN. So one that was looked up has a shadow, zero or NaN, until it is real."""

    def __init__(self) -> None:
        self._of: dict[Node, Node] = {}

    def follow(self, equation: Equation, inputs: list[Node], output: Node) -> Node:
        """The output of a step, made NaN if it is real and rests on a lookup that failed."""
        shadows = [self._of[node] for node in inputs if node in self._of]
        if shadows and equation.name == "select_n":
            which, *cases = (self._of.get(node) or _zeros(node) for node in inputs)
            shadows = [which, derive(jax.lax.select_n, inputs[0], *cases, shape=output.shape)]
        is_placed_by_row = any(node.depends == DATA for node in inputs[1:])
        if not output.is_real and is_placed_by_row and (lookup := checked_lookup(equation, inputs)):
            shadows.append(derive(lookup[0], _zeros(inputs[0]), *lookup[1][1:], shape=output.shape, name=LOOKUP))
        if not shadows:
            return output
        shadow = derive(partial(_combine, output.shape), *shadows, shape=output.shape)
        if output.is_real:
            return derive(jnp.add, output, shadow, shape=output.shape, name="add")
        self._of[output] = shadow
        return output


def _zeros(node: Node) -> Node:
    return derive(partial(jnp.zeros, node.shape), shape=node.shape)


def _combine(shape: tuple[int, ...], *shadows: Array) -> Array:
    return sum((shadow if shadow.shape == shape else shadow.sum() for shadow in shadows), jnp.zeros(shape))
