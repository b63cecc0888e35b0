"""The leaves of `init`, as numbers with their labels and limits."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.errors import InputError
from mlestat.inputs.constraints import Constrained
from mlestat.inputs.layout import Leaf
from mlestat.inputs.transforms import Interval
from mlestat.inputs.trees import Outline, flatten
from mlestat.numerics.arrays import is_traced


def wrap_leaves(init: Any) -> tuple[Outline, list[str], list[Constrained]]:
    outline, names, leaves = flatten(init, "theta")
    return outline, names, [leaf if isinstance(leaf, Constrained) else Constrained(leaf) for leaf in leaves]


def has_tracer(tree: Any) -> bool:
    return is_traced(*jax.tree.leaves(tree))


def stand_in(wrapper: Constrained) -> Constrained:
    """Any valid start of the same shape."""
    shape = jnp.shape(jnp.asarray(wrapper.value))
    if wrapper.coupling is None:
        lower, upper = (np.broadcast_to(np.asarray(limit, float), shape) for limit in (wrapper.lower, wrapper.upper))
        return replace(wrapper, value=Interval(lower, upper).expand(np.zeros(shape))[0])
    own = shape[-wrapper.coupling.axes :]
    transform = wrapper.coupling((False,) * math.prod(own))
    value = transform.constrain(np.zeros(transform.logarithmic().size), np.zeros(transform.size))
    return replace(wrapper, value=np.broadcast_to(value.reshape(own), shape))


def read_numbers(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array.astype(float)
    except ValueError:
        pass
    raise InputError(f"The start of {name} must be a real number or an array of them, not {value!r}.")


def read_labels(value: Any) -> tuple[Any, ...] | None:
    """The index of a pandas Series, or the index and columns of a pandas DataFrame."""
    if hasattr(value, "index") and hasattr(value, "columns"):
        return tuple(f"{row},{column}" for row in value.index for column in value.columns)
    return tuple(value.keys()) if hasattr(value, "keys") and np.ndim(value) == 1 else None


def read_limits(leaf: Leaf, wrapper: Constrained) -> np.ndarray:
    limits = np.empty((2, *leaf.shape))
    try:
        limits[0], limits[1] = wrapper.lower, wrapper.upper
    except (TypeError, ValueError):
        raise InputError(f"The limits of {leaf.name} must be numbers that fit its shape, {leaf.shape}.") from None
    if not (limits[0] < limits[1]).all():
        raise InputError(f"The lower limit of {leaf.name} must be below its upper limit.")
    return limits.reshape(2, -1)
