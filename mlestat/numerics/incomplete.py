"""The gamma, beta and Student t distribution functions, differentiable in every argument.

Each computes the logarithm of one tail, chosen so that the other follows from it without cancellation.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from mlestat.numerics.elementwise import as_float
from mlestat.numerics.gamma import STIRLING_FROM, betaln, digamma, gammaln, stirling_series
from mlestat.numerics.tail_integral import gauss_rule, log_tail_integral

_NEAR_ZERO = 2.0  # up to this multiple of its scale, the kernel is a mild correction to a power law
_SMALL_SHAPE = 0.1


def gammainc(a: ArrayLike, x: ArrayLike) -> Array:
    """The regularised lower incomplete gamma function: the gamma distribution function with shape a.

    >>> print(f"{gammainc(1, 2):.10f}")  # 1 - exp(-2)
    0.8646647168

    It is the integral of t ** (a - 1) exp(-t) / gamma(a) from 0 to x.
    """
    return _gamma_tail(*_broadcast(a, x)).probability(upper=False)


def gammaincc(a: ArrayLike, x: ArrayLike) -> Array:
    """The upper tail 1 - `gammainc`, accurate when it is small.

    >>> print(f"{gammaincc(1, 50):.10e}")  # exp(-50)
    1.9287498480e-22
    """
    return _gamma_tail(*_broadcast(a, x)).probability(upper=True)


def log_gammainc(a: ArrayLike, x: ArrayLike) -> Array:
    """The logarithm of `gammainc`, accurate where that underflows or rounds to one.

    >>> print(f"{log_gammainc(1000, 1):.6f}")
    -5913.127179
    """
    return _gamma_tail(*_broadcast(a, x)).log_probability(upper=False)


def log_gammaincc(a: ArrayLike, x: ArrayLike) -> Array:
    """The logarithm of `gammaincc`: the log-likelihood of a right-censored gamma observation.

    >>> print(f"{log_gammaincc(1, 1000):.6f}")
    -1000.000000
    """
    return _gamma_tail(*_broadcast(a, x)).log_probability(upper=True)


def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """The regularised incomplete beta function: the beta distribution function with shapes a and b.

    >>> print(f"{betainc(2, 1, 0.3):.10f}")  # 0.3 ** 2
    0.0900000000

    It is the integral of t ** (a - 1) (1 - t) ** (b - 1) / beta(a, b) from 0 to x.
    """
    return _beta_tail(*_broadcast(a, b, x)).probability(upper=False)


def log_betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """The logarithm of `betainc`, accurate where that underflows or rounds to one.

    >>> print(f"{log_betainc(2000, 1, 0.5):.6f}")  # -2000 log 2
    -1386.294361
    """
    return _beta_tail(*_broadcast(a, b, x)).log_probability(upper=False)


def log_betaincc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """The logarithm of the upper tail 1 - `betainc`.

    >>> print(f"{log_betaincc(1, 2000, 0.5):.6f}")  # -2000 log 2
    -1386.294361
    """
    return _beta_tail(*_broadcast(a, b, x)).log_probability(upper=True)


def t_cdf(x: ArrayLike, df: ArrayLike) -> Array:
    """The distribution function of Student's t, with any positive degrees of freedom.

    >>> print(f"{t_cdf(1, 1):.10f}")  # the Cauchy distribution's upper quartile
    0.7500000000

    For x < 0 it equals betainc(df / 2, 1 / 2, df / (df + x ** 2)) / 2.
    """
    return _t_tail(*_broadcast(x, df)).probability(upper=False)


def t_logcdf(x: ArrayLike, df: ArrayLike) -> Array:
    """The logarithm of `t_cdf`. For the upper tail, negate x.

    >>> print(f"{t_logcdf(-1e200, 2):.6f}")  # -log(2 x ** 2)
    -921.727184
    """
    return _t_tail(*_broadcast(x, df)).log_probability(upper=False)


class _Tail(NamedTuple):
    """The log-probability of one side of a point, and which side that is."""

    log: Array
    is_upper: Array

    def probability(self, upper: bool | Array) -> Array:
        return jnp.where(self.is_upper == upper, jnp.exp(self.log), _one_minus_exp(self.log))

    def log_probability(self, upper: bool | Array) -> Array:
        same = self.is_upper == upper
        return jnp.where(same, self.log, _log_one_minus_exp(jnp.where(same, -1.0, self.log)))

    def with_limits(self, valid: Array, none_below: Array, none_above: Array) -> "_Tail":
        """Set the cases in which one side is empty. They get zero derivatives."""
        empty = none_below | none_above
        undefined = ~valid | (none_below & none_above)
        log = jnp.where(undefined, jnp.nan, jnp.where(empty, -jnp.inf, self.log))
        return _Tail(log, jnp.where(empty, none_above, self.is_upper))


@jax.jit
def _gamma_tail(a: Array, x: Array) -> _Tail:
    valid = (a >= 0) & (x >= 0)
    none_below, none_above = (x == 0) | (a == jnp.inf), (x == jnp.inf) | (a == 0)
    a, x = (jnp.where(valid & ~none_below & ~none_above, value, 1.0) for value in (a, x))

    near_zero = x <= _NEAR_ZERO
    upper = ~near_zero & (x > a)
    power, normaliser = a * jnp.log(x), -gammaln(a)
    # Near zero the factor is x ** a / gamma(1 + a), and elsewhere x ** a exp(-x) / gamma(a).
    near_factor = power + jnp.where(a < _SMALL_SHAPE, -_short_log_rising(1.0, a), normaliser - jnp.log(a))
    factor = _correct(power - x + normaliser, a >= STIRLING_FROM, _stirling_factor(a, x, x - a) - (x - a))
    integral = log_tail_integral(_gamma_log_kernel, near_zero, upper, a, x)
    tail = _Tail(jnp.where(near_zero, near_factor, factor) + integral, upper)
    return tail.with_limits(valid, none_below, none_above)


@jax.jit
def _beta_tail(a: Array, b: Array, x: Array) -> _Tail:
    at_zero, at_one = (a == 0) | (b == jnp.inf), (b == 0) | (a == jnp.inf)  # where all the mass has gone
    valid = (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & ~(at_zero & at_one)
    none_below, none_above = (x == 0) | (at_one & (x < 1)), (x == 1) | (at_zero & (x > 0))
    a, b, x = (jnp.where(valid & ~none_below & ~none_above, value, 0.5) for value in (a, b, x))

    mirrored = x > 0.5
    a, b, x = jnp.where(mirrored, b, a), jnp.where(mirrored, a, b), jnp.where(mirrored, 1 - x, x)
    log, upper = _beta_tail_to_half(a, b, x, jnp.log(x))
    return _Tail(log, upper ^ mirrored).with_limits(valid, none_below, none_above)


def _beta_tail_to_half(a: Array, b: Array, x: Array, log_x: Array) -> _Tail:
    """A tail for x <= 1/2. The logarithm comes separately, so x may underflow."""
    total = a + b
    near_zero = b * x <= _NEAR_ZERO
    excess = total * x - a
    upper = ~near_zero & (excess > 0)
    power, normaliser = a * log_x, -betaln(a, b)
    # Near zero the factor is x ** a / (a beta(a, b)), and elsewhere x ** a (1 - x) ** b / beta(a, b).
    small = a < _SMALL_SHAPE * jnp.minimum(b, 1)
    over_b, over_one = _short_log_rising(jnp.stack([b, jnp.ones_like(b)]), a)
    near_factor = power + jnp.where(small, over_b - over_one, normaliser - jnp.log(a))
    factor = _correct(
        power + b * jnp.log1p(-x) + normaliser,
        jnp.minimum(a, b) >= STIRLING_FROM,
        _stirling_factor(a, total * x, excess)
        + _stirling_factor(b, total * (1 - x), -excess)
        - _stirling_factor(total, total, jnp.zeros_like(total)),
    )
    exponent, scale = jnp.where(near_zero, b - 1, -total), jnp.where(near_zero, -x, x)
    integral = log_tail_integral(_beta_log_kernel, near_zero, upper, a, exponent, scale)
    return _Tail(jnp.where(near_zero, near_factor, factor) + integral, upper)


@jax.jit
def _t_tail(x: Array, df: Array) -> _Tail:
    valid, none_below, none_above = (df > 0) & ~jnp.isnan(x), x == -jnp.inf, x == jnp.inf
    x, df = (jnp.where(valid & jnp.isfinite(x), value, 1.0) for value in (x, df))
    df = jnp.minimum(df, 1e40)  # normal to the last digit, and finite

    # The beta variable is ratio ** 2 / (1 + ratio ** 2), with the ratio taken the way that keeps it to 1/2.
    scaled = x / jnp.sqrt(df)
    far = jnp.abs(scaled) > 1
    ratio = jnp.where(far, 1 / jnp.where(far, scaled, 1.0), scaled)
    # The mass within |x| of zero has the factor |ratio|, which is kept out of the logarithm near x = 0.
    central = ~far & (jnp.abs(x) < 1)
    log_size = jnp.where(far, -1, 1) * jnp.log(jnp.abs(jnp.where(central, 1.0, scaled)))
    a, b = jnp.where(far, df / 2, 0.5), jnp.where(far, 0.5, df / 2)
    beta = _beta_tail_to_half(a, b, ratio**2 / (1 + ratio**2), 2 * log_size - jnp.log1p(ratio**2))

    log_twice_below = jnp.log1p(jnp.where(central, ratio * jnp.exp(beta.log), 0.0))
    log_outside = _Tail(jnp.where(central, -1.0, beta.log), beta.is_upper).log_probability(upper=~far)
    tail = _Tail(jnp.where(central, log_twice_below, log_outside) - math.log(2), ~central & (x > 0))
    return tail.with_limits(valid, none_below, none_above)


def _gamma_log_kernel(move: Array, x: Array) -> Array:
    return -x * move


def _beta_log_kernel(move: Array, exponent: Array, scale: Array) -> Array:
    return exponent * jnp.log1p(scale * move)


def _short_log_rising(x: ArrayLike, k: Array) -> Array:
    """`log_rising` to full relative accuracy however small k is, for k < x / 10: an integral of digamma."""
    nodes, weights = gauss_rule(5)
    return k * (digamma(as_float(x)[..., None] + k[..., None] * nodes) * weights).sum(axis=-1)


def _stirling_factor(a: Array, x: Array, excess: Array) -> Array:
    """log(x ** a exp(-a) / gamma(a)) for large a, given excess = x - a. No terms of size a log a cancel."""
    a, x, excess = lax.stop_gradient((a, x, excess))
    log_ratio = jnp.where(x < a / 2, jnp.log(x / a), jnp.log1p(excess / a))
    return a * log_ratio + 0.5 * jnp.log(a / (2 * math.pi)) - stirling_series(-1, a)


def _correct(plain: Array, where: Array, accurate: Array) -> Array:
    """The value of `accurate` with the derivatives of `plain`, which suffer far less from cancellation."""
    return plain + lax.stop_gradient(jnp.where(where, accurate - plain, 0.0))


def _one_minus_exp(x: Array) -> Array:
    # JAX takes the slope of expm1 to be expm1 + 1, which has no digits left far below zero.
    return jnp.where(x < -1, 1 - jnp.exp(x), -jnp.expm1(x))


def _log_one_minus_exp(x: Array) -> Array:
    far = x < -1
    return jnp.where(far, jnp.log1p(-jnp.exp(jnp.where(far, x, -1.0))), jnp.log(-jnp.expm1(x)))


def _broadcast(*arguments: ArrayLike) -> Sequence[Array]:
    return jnp.broadcast_arrays(*map(as_float, arguments))
