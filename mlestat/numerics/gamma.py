"""The log-gamma function, its derivatives, and differences of them.

One scheme serves every order n, with log-gamma as order -1: reflect a negative argument, shift a small one
upwards by the recurrence, and sum Stirling's series. It is all branch-free arithmetic around at most two
logarithms, so it vectorises, and the derivative of each order is the next.
"""

import math
import operator
from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from numpy.polynomial import Polynomial

from mlestat.errors import InputError
from mlestat.numerics.elementwise import as_float, horner, with_partials

STIRLING_FROM = 10  # from here seven terms of the series give log-gamma, digamma and trigamma in full
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_SINE = [(-1) ** j * math.pi ** (2 * j) / math.factorial(2 * j + 1) for j in range(10)]
# x (x + 1) ... (x + 9) as a polynomial in x (x + 9), from pairing the factors j and 9 - j.
_RISING = Polynomial.fromroots([-j * (9 - j) for j in range(5)])


def gammaln(x: ArrayLike) -> Array:
    """The logarithm of the absolute value of the gamma function, differentiable to any order.

    >>> print(f"{gammaln(5):.10f}")  # log 24
    3.1780538303
    """
    return _polygamma(-1)(as_float(x))


def digamma(x: ArrayLike) -> Array:
    """The first derivative of `gammaln`.

    >>> print(f"{digamma(1):.10f}")  # minus Euler's constant
    -0.5772156649
    """
    return _polygamma(0)(as_float(x))


def trigamma(x: ArrayLike) -> Array:
    """The second derivative of `gammaln`.

    >>> print(f"{trigamma(1):.10f}")  # pi ** 2 / 6
    1.6449340668
    """
    return _polygamma(1)(as_float(x))


def polygamma(n: int, x: ArrayLike) -> Array:
    """Derivative number n of `digamma`, for a whole number n that is not traced.

    >>> print(f"{polygamma(2, 1):.10f}")
    -2.4041138063

    For n >= 1 it equals (-1) ** (n + 1) n! times the sum over j >= 0 of (x + j) ** -(n + 1).
    """
    try:
        order = operator.index(n)
    except TypeError:
        order = -1
    if not 0 <= order <= 100:
        raise InputError(f"The order of polygamma must be one fixed integer from 0 to 100, but is {n!r}.")
    return _polygamma(order)(as_float(x))


def log_rising(x: ArrayLike, k: ArrayLike) -> Array:
    """The logarithm of the rising factorial, whose value and derivatives stay accurate when x is huge.

    >>> print(f"{log_rising(1e15, 2):.10f}")  # the difference of two gammaln is off by whole units
    69.0775527898

    It equals gammaln(x + k) - gammaln(x), which for a whole k is log(x (x + 1) ... (x + k - 1)).
    """
    return _difference(-1)(as_float(x), as_float(k))


def betaln(a: ArrayLike, b: ArrayLike) -> Array:
    """The logarithm of the absolute value of the beta function.

    >>> print(f"{betaln(2, 3):.10f}")  # -log 12
    -2.4849066498

    It equals gammaln(a) + gammaln(b) - gammaln(a + b), without the cancellation when one shape is huge.
    """
    return _betaln(as_float(a), as_float(b))


@cache
def _polygamma(n: int) -> Callable[..., Array]:
    @with_partials(lambda x: _polygamma(n + 1)(x))
    def polygamma(x: Array) -> Array:
        return _evaluate(n, x)[0]

    return polygamma


@cache
def _difference(n: int) -> Callable[..., Array]:
    """The function (x, k) -> polygamma(n, x + k) - polygamma(n, x)."""

    @with_partials(lambda x, k: _difference(n + 1)(x, k), lambda x, k: _polygamma(n + 1)(x + k))
    def difference(x: Array, k: Array) -> Array:
        (start, start_series), (end, end_series) = _evaluate(n, x), _evaluate(n, x + k)
        cancels = (jnp.minimum(x, x + k) >= _shift(n)) & (jnp.abs(k) < 0.5 * x)
        return jnp.where(cancels, _leading_difference(n, x, k) + (end_series - start_series), end - start)

    return difference


@with_partials(lambda a, b: -_difference(0)(a, b), lambda a, b: -_difference(0)(b, a))
def _betaln(a: Array, b: Array) -> Array:
    smaller, larger = jnp.minimum(a, b), jnp.maximum(a, b)
    return gammaln(smaller) - log_rising(larger, smaller)


def _shift(n: int) -> int:
    """How large an argument Stirling's series needs at order n."""
    return STIRLING_FROM if n < 2 else STIRLING_FROM + 2 * n


@partial(jax.jit, static_argnums=0)
def _evaluate(n: int, x: Array) -> tuple[Array, Array]:
    """Order n at x, and the share of it that is `stirling_series`."""
    negative = x < 0
    positive = jnp.where(negative, 1 - x, x)
    small = positive < _shift(n)
    shifted = jnp.where(small, positive + _shift(n), positive)
    series = stirling_series(n, shifted)
    value = _leading(n, shifted) + series
    offset = x - jnp.round(x)
    sine = _sine_over_pi(offset)

    if n == -1:
        rising = jnp.where(small, horner(_RISING.coef, positive * (positive + 9)), 1.0)
        value += jnp.log(jnp.abs(jnp.where(negative, sine, 1.0) / rising))
        value = jnp.where((x == 1) | (x == 2), 0.0, value)
        reflected = -value
    else:
        value -= jnp.where(small, _recurrence(n, positive), 0.0)
        reflected = (-1) ** n * value - _cotangent_derivative(n, offset, sine)
    at_pole = math.inf if n % 2 else math.nan  # even orders change sign across a pole
    return jnp.where(negative, jnp.where(x == jnp.round(x), at_pole, reflected), value), series


def stirling_series(n: int, x: Array) -> Array:
    """The terms of Stirling's expansion of order n that carry Bernoulli numbers."""
    return stirling_series_of_inverse(n, 1 / x)


def stirling_series_of_inverse(n: int, inverse: Array) -> Array:
    coefficients = [b * math.factorial(j + n - 1) / math.factorial(j) for j, b in _BERNOULLI.items()]
    return (-1) ** (n + 1) * inverse ** (n + 2) * horner(coefficients, inverse * inverse)


def _leading(n: int, x: Array) -> Array:
    """The terms of Stirling's expansion that come before the series."""
    if n == -1:
        return (x - 0.5) * (jnp.log(x) - 1) + (math.log(2 * math.pi) - 1) / 2
    inverse = 1 / x
    if n == 0:
        return jnp.log(x) - 0.5 * inverse
    return (-1) ** (n + 1) * math.gamma(n) * inverse**n * (1 + 0.5 * n * inverse)


def _leading_difference(n: int, x: Array, k: Array) -> Array:
    """_leading(n, x + k) - _leading(n, x), with k taken out as a factor."""
    if n == -1:
        finite = jnp.minimum(x, 1e300)
        return (finite - 0.5) * jnp.log1p(k / finite) + k * (jnp.log(x + k) - 1)
    start, end = 1 / x, 1 / (x + k)
    if n == 0:
        return jnp.log1p(k * start) + 0.5 * k * start * end
    power_difference = lambda m: -k * start * end * sum(start**j * end ** (m - 1 - j) for j in range(m))
    return (-1) ** (n + 1) * math.gamma(n) * (power_difference(n) + 0.5 * n * power_difference(n + 1))


def _recurrence(n: int, x: Array) -> Array:
    """What shifting x adds to order n: derivative n + 1 of log(x (x + 1) ... (x + shift - 1))."""
    if n >= 2:
        return (-1) ** n * math.gamma(n + 1) * jnp.asarray(sum((x + j) ** -(n + 1) for j in range(_shift(n))))
    # Differentiating the product as a polynomial takes one division in place of ten.
    pair, pair_slope = x * (x + 9), 2 * x + 9
    rising, slope = horner(_RISING.coef, pair), horner(_RISING.deriv().coef, pair)
    if n == 0:
        return pair_slope * slope / rising
    curvature = horner(_RISING.deriv(2).coef, pair)
    return (2 * slope * rising + pair_slope**2 * (curvature * rising - slope**2)) / rising**2


def _sine_over_pi(offset: Array) -> Array:
    """sin(pi offset) / pi for |offset| <= 1/2. XLA's sine and tangent can cost more than all the rest."""
    return offset * horner(_SINE, offset * offset)


def _cotangent_derivative(n: int, offset: Array, sine: Array) -> Array:
    """Derivative n of pi cot(pi x), the term that reflection adds."""
    if n == 1:
        return -1 / sine**2
    cotangent = _sine_over_pi(0.5 - jnp.abs(offset)) / sine
    derivative = Polynomial([0, math.pi])
    for _ in range(n):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    return horner(derivative.coef, cotangent)
