"""Lets one formula run in NumPy on the host, where it needs no compiling, and in JAX under a trace."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

Array: TypeAlias = Any  # a NumPy or JAX array, or a scalar
T = TypeVar("T")

EPSILON = float(np.finfo(float).eps)
_OF_NUMPY, _KNOWN_TRUTH = (np.ndarray, np.generic), (bool, np.bool_)

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, else `numpy`."""
    for array in arrays:
        if not isinstance(array, _OF_NUMPY) and isinstance(array, jax.Array):
            return jnp
    return np


def dot(one: Array, other: Array) -> Array:
    """Of two vectors. XLA fuses a sum of products with its neighbours, and NumPy is quicker with one call."""
    return one.dot(other) if type(one) is type(other) is np.ndarray else (one * other).sum()


def branch(condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond` under a trace, and a plain `if` outside one."""
    if isinstance(condition, _KNOWN_TRUTH):
        return if_true() if condition else if_false()
    return jax.lax.cond(condition, if_true, if_false)


def choose(condition: Array, if_true: T, if_false: T) -> T:
    """One of two pytrees of the same shape."""
    if isinstance(condition, _KNOWN_TRUTH):
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def is_traced(*arrays: Array) -> bool:
    """Whether any value is unknown, as under `jit`, `vmap` or `grad`."""
    return any(isinstance(array, jax.core.Tracer) for array in arrays)


def under_transformation() -> bool:
    """Whether the caller is inside `jit`, `vmap` or `grad`, even if all its arguments are known."""
    return get_opaque_trace_state() != _UNTRANSFORMED


def repeat(goes_on: Callable[[T], Array], body: Callable[[T], T], state: T) -> T:
    """`lax.while_loop` if the state holds JAX arrays, and a plain `while` if not."""
    if namespace(*jax.tree.leaves(state)) is jnp:
        return jax.lax.while_loop(goes_on, body, state)
    while goes_on(state):
        state = body(state)
    return state


def without_derivatives(compute: Callable[[], T]) -> T:
    """The result of `compute`, with all that it closes over taken as constant."""
    closed, result = jax.make_jaxpr(compute, return_shape=True)()
    constants, run = closed.consts, partial(jax.core.eval_jaxpr, closed.jaxpr)
    return jax.tree.unflatten(jax.tree.structure(result), run(jax.lax.stop_gradient(constants)))
