"""The one integral behind the incomplete gamma and beta functions.

Both are integrals of t ** (a - 1) K(t) from or up to x, for a kernel K. In s = log(t / x) the integrand is
smooth and log-concave, so a fixed Gauss rule on an interval fitted to its decay serves every shape at one
cost. Series and continued fractions need about sqrt(a) steps. Derivatives are integrals over the same nodes.
"""

from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from numpy.polynomial.legendre import leggauss

LogKernel = Callable[..., Array]
# Which partial derivative: the sorted positions of the parameters, so () is the value and (0, 2) is mixed.
Derivative = tuple[int, ...]

_NODES = 32
_STRETCH = 2.5  # crowds the nodes towards s = 0, where the integrand varies fastest
_DECAY = 42.0  # the interval ends where the integrand has fallen by this many factors of e


def log_tail_integral(log_kernel: LogKernel, near_zero: Array, upper: Array, a: Array, *rest: Array) -> Array:
    """The logarithm of a tail's integral, relative to its leading factor. All arrays have one shape.

    With k(m) = log_kernel(m, *rest), the result is the logarithm of
    - the integral of exp(a s + k(exp(s) - 1)) over s > 0 if `upper`, or else s < 0. The integrand must fall
      from s = 0 in that direction.
    - 1 + a times the integral of exp(a s) (exp(k(exp(s))) - 1) over s < 0, if `near_zero`. This takes out
      the power law, which decays too slowly for quadrature when a is small.
    """
    shape, *others = lax.stop_gradient((a, *rest))
    end = jnp.where(near_zero, -_DECAY / (shape + 1), _end_of_decay(log_kernel, upper, shape, *others))
    (mean,) = _means(log_kernel, ((),), near_zero, end, (a, *rest))
    integral = jnp.abs(end) * mean
    return jnp.where(
        near_zero,
        jnp.log1p(jnp.where(near_zero, a * integral, 0.0)),
        jnp.log(jnp.where(near_zero, 1.0, mean)) + jnp.log(jnp.abs(end)),
    )


@cache
def gauss_rule(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes and weights on the unit interval."""
    nodes, weights = leggauss(size)
    return (nodes + 1) / 2, weights / 2


def _end_of_decay(log_kernel: LogKernel, upper: Array, a: Array, *rest: Array) -> Array:
    """Roughly the s at which the integrand has fallen by `_DECAY` factors of e."""
    _, slope = jax.jvp(lambda m: log_kernel(m, *rest), (jnp.zeros_like(a),), (jnp.ones_like(a),))
    # Start from a parabola. Newton's method then works on log-log axes, where any power law is a line.
    s = jnp.where(upper, _DECAY, -_DECAY) / (jnp.abs(a + slope) + jnp.sqrt(-0.5 * _DECAY * slope))
    for _ in range(2):
        fall, rate = jax.jvp(lambda s: -a * s - log_kernel(jnp.expm1(s), *rest), (s,), (s,))
        s *= jnp.exp(fall / rate * jnp.log(_DECAY / fall))
    return s


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
@partial(jax.jit, static_argnums=(0, 1))
def _means(
    log_kernel: LogKernel,
    derivatives: tuple[Derivative, ...],
    near_zero: Array,
    end: Array,
    parameters: tuple[Array, ...],
) -> list[Array]:
    """The mean over s from 0 to `end` of each of these derivatives of the integrand."""

    def add_node(totals: list[Array], node: tuple[Array, Array]) -> tuple[list[Array], None]:
        position, weight = node
        s = position * end
        move = jnp.expm1(s) + near_zero

        def integrand(a: Array, *rest: Array) -> Array:
            kernel = log_kernel(move, *rest)
            inside, outside = jnp.where(near_zero, 0.0, kernel), jnp.where(near_zero, kernel, 0.0)
            return jnp.exp(a * s + inside) * (jnp.expm1(outside) + ~near_zero)

        values = [_differentiate(integrand, derivative, parameters) for derivative in derivatives]
        return [total + weight * value for total, value in zip(totals, values)], None

    nodes, weights = gauss_rule(_NODES)
    positions = np.expm1(_STRETCH * nodes) / np.expm1(_STRETCH)
    weights = weights * _STRETCH * np.exp(_STRETCH * nodes) / np.expm1(_STRETCH)
    return lax.scan(add_node, [jnp.zeros_like(end) for _ in derivatives], (positions, weights))[0]


@partial(_means.defjvp, symbolic_zeros=True)
def _means_jvp(
    log_kernel: LogKernel, derivatives: tuple[Derivative, ...], primals: tuple, tangents: tuple
) -> tuple[list[Array], list[Array]]:
    """Widen the one loop to the next order, so that JAX neither differentiates it nor stores its steps."""
    moving = {i: tangent for i, tangent in enumerate(tangents[-1]) if not isinstance(tangent, SymbolicZero)}
    extend = lambda derivative, i: tuple(sorted((*derivative, i)))
    wanted = tuple(sorted({*derivatives, *(extend(d, i) for d in derivatives for i in moving)}))
    means = dict(zip(wanted, _means(log_kernel, wanted, *primals)))
    changes = [
        sum((means[extend(d, i)] * tangent for i, tangent in moving.items()), jnp.zeros_like(means[d]))
        for d in derivatives
    ]
    return [means[d] for d in derivatives], changes


def _differentiate(function: Callable[..., Array], derivative: Derivative, at: tuple[Array, ...]) -> Array:
    """One partial derivative of an elementwise function."""
    if not derivative:
        return function(*at)
    i = derivative[-1]
    along = lambda value: _differentiate(function, derivative[:-1], (*at[:i], value, *at[i + 1 :]))
    return jax.jvp(along, (at[i],), (jnp.ones_like(at[i]),))[1]
