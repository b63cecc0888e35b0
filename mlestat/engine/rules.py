"""The steps that the engine replaces, because JAX's own are slow, lack a derivative or hide an error."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mlestat import special
from mlestat.engine.graph import Node
from mlestat.numerics.arrays import Array
from mlestat.numerics.jaxprs import Equation

LOOKUP = "lookup"

# By the name of a primitive or of a function in jax.scipy, the name in mlestat.special.
_SPECIAL = {
    "lgamma": "gammaln",
    "digamma": "digamma",
    "betaln": "betaln",
    "log_ndtr": "log_ndtr",
    "igamma": "gammainc",
    "igammac": "gammaincc",
    "regularized_incomplete_beta": "betainc",
}
# The log of each of these, and of one minus it, stays finite where the function itself underflows.
_LOGS = {
    "gammainc": ("log_gammainc", "log_gammaincc"),
    "gammaincc": ("log_gammaincc", "log_gammainc"),
    "betainc": ("log_betainc", "log_betaincc"),
}
SPECIAL_NAMES = frozenset({*_SPECIAL.values(), *(name for pair in _LOGS.values() for name in pair)})


class Rule(NamedTuple):
    name: str
    function: Callable[..., Array]
    inputs: list[Node]


def replacement(equation: Equation, inputs: list[Node]) -> Rule | None:
    if len(equation.outputs) != 1 or not jax.dtypes.issubdtype(equation.outputs[0].aval.dtype, jnp.floating):
        return None
    name = _SPECIAL.get(equation.library_function or equation.name)
    if name is not None:
        return Rule(name, getattr(special, name), inputs)
    if equation.name in ("log", "log1p"):
        return _log_of_tail(equation.name, inputs[0])
    if equation.name == "dynamic_slice":
        return Rule(LOOKUP, _checked_slice(equation), inputs)
    if equation.name == "gather" and equation.params["mode"] == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        filling = {"mode": jax.lax.GatherScatterMode.FILL_OR_DROP, "fill_value": jnp.nan}
        return Rule(LOOKUP, equation.bind(equation.params | filling), inputs)
    return None


def _log_of_tail(name: str, argument: Node) -> Rule | None:
    """Spots log(p), log(1 - p) and log1p(-p)."""
    complement = argument.name == "neg" if name == "log1p" else argument.name == "sub" and _is_one(argument.inputs[0])
    tail = argument.inputs[-1] if complement else argument
    if tail.name not in _LOGS or (name == "log1p" and not complement):
        return None
    logged = _LOGS[tail.name][complement]
    return Rule(logged, getattr(special, logged), list(tail.inputs))


def _is_one(node: Node) -> bool:
    return node.name == "constant" and not node.shape and node.params["value"] == 1


def _checked_slice(equation: Equation) -> Callable[..., Array]:
    """JAX moves an index that is out of range to the nearest end. Here it gives NaN, which gets noticed."""

    def lookup(operand: Array, *starts: Array) -> Array:
        found = equation.bind(equation.params)(operand, *starts)
        for start, length, size in zip(starts, operand.shape, found.shape):
            found = jnp.where((start >= 0) & (start + size <= length), found, jnp.nan)
        return found

    return lookup
