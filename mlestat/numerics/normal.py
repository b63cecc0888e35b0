"""The logarithm of the normal distribution function.

Everything follows from one rational function: the normal hazard at t >= 0, less t. Approximating that small
excess directly keeps the curvature exact far into the lower tail, where it is otherwise lost to cancellation.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mlestat.numerics.elementwise import as_float, horner, with_partials

_ROOT_TWO_PI = math.sqrt(2 * math.pi)
_FAR = 1e12  # beyond this the excess is below the rounding of t, and the polynomials head for overflow

# An iterated least-squares fit in 60 digits, exact at 0 and infinity, with relative error 5e-17 in between.
# All coefficients are positive, so rounding errors do not grow.
_EXCESS_NUMERATOR = (
    0.7978845608028654,
    1.145999598599412,
    0.8311574225989987,
    0.39280785098509313,
    0.132555569198388,
    0.03319035913167288,
    0.006232456012521922,
    0.0008676051199384655,
    8.606715926521824e-05,
    5.543072480599474e-06,
    1.7907675816667137e-07,
)
_EXCESS_DENOMINATOR = (
    1.0,
    1.8917270747951693,
    1.7666300362618015,
    1.0624138328798618,
    0.4542157759255243,
    0.1445115986097674,
    0.034892310956046904,
    0.006403515870221861,
    0.0008786912649021084,
    8.64253127815409e-05,
    5.5430724805994906e-06,
    1.7907675816667137e-07,
)


def log_ndtr(x: ArrayLike) -> Array:
    """The logarithm of the standard normal distribution function, accurate in both tails.

    >>> print(f"{log_ndtr(-40):.10f}")  # the probability itself underflows
    -804.6084420138

    With density p and distribution function P, the slope is h = p / P and the curvature is -h (h + x).
    """
    return _log_ndtr(as_float(x))


def _pieces(x: Array) -> tuple[Array, Array, Array]:
    """At t = |x|, capped: t itself, the hazard's excess over t, and the density."""
    t = jnp.minimum(jnp.where(x < 0, -x, x), _FAR)
    excess = horner(_EXCESS_NUMERATOR, t) / horner(_EXCESS_DENOMINATOR, t)
    return t, excess, jnp.exp(-0.5 * t * t) * (1 / _ROOT_TWO_PI)


def _slope_above_zero(hazard: Array, density: Array) -> Array:
    return density * hazard / (hazard - density)


@jax.jit
def _curvature(x: Array) -> Array:
    t, excess, density = _pieces(x)
    slope = _slope_above_zero(t + excess, density)
    return -jnp.where(x < 0, (t + excess) * excess, slope * (slope + t))


@with_partials(_curvature)
def _slope(x: Array) -> Array:
    t, excess, density = _pieces(x)
    return jnp.where(x < 0, excess - x, _slope_above_zero(t + excess, density))


@with_partials(_slope)
def _log_ndtr(x: Array) -> Array:
    t, excess, density = _pieces(x)
    # Below zero P = density / hazard, and above it P = 1 - density / hazard. One logarithm serves both.
    logarithm = jnp.log1p(jnp.where(x < 0, _ROOT_TWO_PI * (excess - x) - 1, -density / (t + excess)))
    return jnp.where(x < 0, -0.5 * x * x - logarithm, logarithm)
