"""Random draws that stay inside their support, and exact at any size of the parameters."""

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.numerics.arrays import EPSILON, Array

Shape = tuple[int, ...]

_TINY = float(np.finfo(float).tiny)
_SMALL_RATE = 1000.0


def above_zero(x: Array) -> Array:
    return jnp.maximum(x, _TINY)


def within_unit(x: Array) -> Array:
    return jnp.clip(x, _TINY, 1 - EPSILON / 2)


def poisson(key: Array, rate: Array, shape: Shape) -> Array:
    """JAX's sampler works in float32, which distorts a large rate.

    So most of the events are skipped at once: the time of event m has a gamma distribution, and the chance that
    it falls after the end is below 1e-23.
    """

    def skip(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, count, rest = state
        key, own = jax.random.split(key)
        events = jnp.where(is_large(rest), jnp.floor(rest - 11 * jnp.sqrt(rest)), 0.0)
        time = jnp.where(events > 0, jax.random.gamma(own, jnp.maximum(events, 1.0)), 0.0)
        return key, count + events, jnp.maximum(rest - time, 0.0)

    is_large = lambda rest: (rest > _SMALL_RATE) & (rest < jnp.inf)
    first = key, jnp.zeros(shape), jnp.broadcast_to(rate, shape)
    key, count, rest = jax.lax.while_loop(lambda state: is_large(state[2]).any(), skip, first)
    return jnp.where(rest < jnp.inf, count + jax.random.poisson(key, jnp.where(rest < jnp.inf, rest, 0.0)), rest)
