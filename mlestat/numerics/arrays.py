"""Lets one formula run in NumPy on the host, where it needs no compiling, and in JAX under a trace."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = Any  # a NumPy or JAX array, or a scalar
T = TypeVar("T")

EPSILON = float(np.finfo(float).eps)


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, else `numpy`."""
    for array in arrays:
        if not isinstance(array, np.ndarray | np.generic) and isinstance(array, jax.Array):
            return jnp
    return np


def branch(condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond` under a trace, and a plain `if` outside one."""
    if isinstance(condition, bool | np.bool_):
        return if_true() if condition else if_false()
    return jax.lax.cond(condition, if_true, if_false)


def choose(condition: Array, if_true: T, if_false: T) -> T:
    """One of two pytrees of the same shape."""
    if isinstance(condition, bool | np.bool_):
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def is_traced(*arrays: Array) -> bool:
    """Whether any value is unknown, as under `jit`, `vmap` or `grad`."""
    return any(isinstance(array, jax.core.Tracer) for array in arrays)
