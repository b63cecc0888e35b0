"""A sum of logarithms from the logarithms of a few products, which is several times quicker."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.numerics.arrays import Array

_FACTORS = 16
_FRACTION_BITS, _BIAS = 52, 1023
_CENTRING = int(np.array(1.0).view(int) - np.sqrt(0.5).view(int))
_once = jax.lax.optimization_barrier  # or XLA merges all steps into one slower loop


def sum_of_logs(values: Array) -> Array:
    """Along the first axis. It is exact for values that are moved in their last bit, and NaN if any has no logarithm.

    Powers of two are set aside, so that no product overflows. What is left of each value lies around 1.
    """
    values = _once(values).reshape(math.gcd(len(values), _FACTORS), -1, *values.shape[1:])
    exponents = (values.view(jnp.uint64) + _CENTRING) >> _FRACTION_BITS
    fractions = (values.view(jnp.uint64) - ((exponents - _BIAS) << _FRACTION_BITS)).view(float)
    products = jnp.where((values >= np.finfo(float).tiny) & (values < np.inf), fractions, np.nan).prod(axis=0)
    powers = exponents.sum(axis=0).astype(jnp.int32) - _BIAS * len(values)
    return _once(jnp.log(products) + np.log(2) * powers).sum(axis=0)
