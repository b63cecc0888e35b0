"""New rows, drawn from the user's simulator."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp

from mlestat.engine.rows import RowFunction
from mlestat.errors import InputError
from mlestat.inputs.trees import flatten
from mlestat.numerics.arrays import Array

Simulator = Callable[[Array, Any, Any], Any]


def make_key(seed: int) -> Array:
    return jax.random.key(require_count("seed", seed, 0))


def require_count(option: str, count: Any, least: int = 1) -> int:
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < least:
        raise InputError(f"{option} must be a whole number from {least} up, not {count!r}.")
    return int(count)


def resimulator(function: RowFunction, simulate: Simulator, params: Any) -> Callable[[Array], dict[int, Array]]:
    """From a key, the columns that `simulate(key, params, row)` draws anew for the kept rows, by position."""
    data = function.data
    data.require_in_memory("Simulating new rows")
    if not callable(simulate):
        raise InputError(f"simulate must be a function of (key, params, row), not {simulate!r}.")
    names = [column.name for column in data.columns]
    given = [None if column.dtype is None else data.select(column.values) for column in data.columns]

    def draw_row(key: Array, values: list[Array]) -> dict[int, Array]:
        row = data.outline.build(values)
        drawn = simulate(key, jax.tree.map(jnp.asarray, params), row)
        _, own, leaves = flatten(drawn, "data")
        if not set(own) <= set(names) or isinstance(row, Mapping) != isinstance(drawn, Mapping):
            raise InputError(f'simulate must return a row, or its new columns as in {{"y": ...}}, but gave {own}.')
        new = {names.index(name): leaf for name, leaf in zip(own, leaves) if leaf is not values[names.index(name)]}
        for position, leaf in new.items():
            if jnp.shape(leaf) != data.columns[position].shape[1:]:
                raise InputError(f"simulate gave {names[position]!r} the shape {jnp.shape(leaf)}, unlike its rows.")
        if not new.keys() & function.program.graph.columns.keys():
            raise InputError("simulate changes none of the columns that the model reads.")
        return new

    return lambda key: jax.vmap(draw_row)(jax.random.split(key, data.rows), given)
