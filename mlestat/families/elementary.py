"""Elementary functions whose plain formulas lose their digits, or their derivatives, somewhere that densities go.

Where there are two branches, each gets a harmless argument when it is not taken, so its derivative is finite.
"""

import math

import jax.numpy as jnp

from mlestat.numerics.arrays import Array
from mlestat.numerics.elementwise import polynomial

_NEAR = 0.1
_log1p_series = polynomial([(-1) ** j / (j + 1) for j in range(19)])
_expm1_series = polynomial([1 / math.factorial(j + 1) for j in range(12)])


def expm1_ratio(x: Array) -> Array:
    """(exp(x) - 1) / x, which is one at zero."""
    near = jnp.abs(x) < _NEAR
    far = jnp.where(near, 1.0, x)
    return jnp.where(near, _expm1_series(jnp.where(near, x, 0.0)), (jnp.exp(far) - 1) / far)


def scaled_log1p(rate: Array, x: Array) -> Array:
    """log(1 + rate x) / rate, which is x at a rate of zero."""
    product = rate * x
    near = jnp.abs(product) < _NEAR
    far = jnp.log1p(jnp.where(near, 0.0, product)) / jnp.where(near, 1.0, rate)
    return jnp.where(near, x * _log1p_series(jnp.where(near, product, 0.0)), far)


def log_one_minus_exp(log_size: Array) -> Array:
    """log(1 - exp(-size)), from the logarithm of the size: the other tail, given a cumulative hazard."""
    small, size = log_size < math.log(_NEAR), jnp.exp(jnp.minimum(log_size, 7.0))
    near = log_size + jnp.log(_expm1_series(-jnp.where(small, size, 0.0)))
    return jnp.where(small, near, jnp.log1p(-jnp.exp(-jnp.where(small, 1.0, size))))


def log_sigmoid(x: Array) -> Array:
    """Unlike JAX's, it keeps the relative accuracy of its curvature in both tails."""
    return jnp.where(x < 0, x, 0.0) - jnp.log1p(jnp.exp(jnp.where(x < 0, x, -x)))


def times_log(count: Array, x: Array) -> Array:
    """count log(x), which is zero with finite derivatives where both are."""
    return count * jnp.log(jnp.where((count == 0) & (x == 0), 1.0, x))


def times_log_complement(count: Array, x: Array) -> Array:
    """count log(1 - x), likewise."""
    return count * jnp.log1p(-jnp.where((count == 0) & (x == 1), 0.0, x))
