"""The von Mises family, for angles in radians."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from mlestat.families.builtin import BuiltIn
from mlestat.families.domains import Domain, Params
from mlestat.families.draws import Shape
from mlestat.families.forms import Moments, Sufficient
from mlestat.inputs.constraints import positive
from mlestat.numerics.arrays import Array, namespace
from mlestat.numerics.elementwise import polynomial
from mlestat.numerics.tail_integral import gauss_rule

_ASYMPTOTIC_FROM = 40
_asymptotic = polynomial(np.cumprod([1.0, *((2 * j - 1) ** 2 / (8 * j) for j in range(1, 16))]).tolist())
_DROPS = 1 - np.cos((np.arange(32) + 0.5) * math.pi / 32)
_DEPTH = 45  # a tail is integrated until its log-density has fallen by this much


def _log_normaliser(kappa: Array) -> Array:
    """Of exp(kappa (cos x - 1)). The derivatives of JAX's Bessel functions cancel for a large kappa."""
    is_large = kappa >= _ASYMPTOTIC_FROM
    small, large = jnp.where(is_large, 0.0, kappa), jnp.where(is_large, kappa, _ASYMPTOTIC_FROM)
    by_midpoints = jnp.log(2 * math.pi * jnp.exp(-small[..., None] * _DROPS).mean(axis=-1))
    return jnp.where(is_large, jnp.log(_asymptotic(1 / large) * jnp.sqrt(2 * math.pi / large)), by_midpoints)


def _point(angle: Array) -> tuple[Array, Array]:
    return jnp.cos(angle), jnp.sin(angle)


def _kernel(p: Params, t: tuple[Array, Array]) -> Array:
    """One minus the cosine of an angle is half the squared distance between its ends on the unit circle."""
    distance = sum((own - centre) ** 2 for own, centre in zip(t, _point(p["loc"])))
    return -p["kappa"] * distance / 2 - _log_normaliser(p["kappa"])


def _expected(p: Params) -> tuple[tuple[Array, ...], Array]:
    """Only the trace of the covariance counts, and only that is right."""
    shortfall = -jax.grad(_log_normaliser)(p["kappa"])
    return tuple((1 - shortfall) * own for own in _point(p["loc"])), shortfall * (2 - shortfall) / 2 * jnp.eye(2)


def _start(t: tuple[Array, Array], cov: Array, _: Params) -> Params:
    xp, variance = namespace(*t), cov[0, 0] + cov[1, 1]
    return {"loc": xp.arctan2(t[1], t[0]), "kappa": xp.hypot(*t) * (1 + variance) / variance}


def _log_beyond(kappa: Array, gap: Array) -> Array:
    """Of the mass from `gap` to pi past the mode, for any gap."""
    is_ahead = gap >= 0
    start = jnp.where(is_ahead, gap, -gap)
    is_empty = start >= math.pi
    start = jnp.where(is_empty, 1.0, start)
    height = jax.lax.stop_gradient(jnp.sin(start / 2) ** 2 + _DEPTH / 2 / kappa)
    width, (nodes, weights) = 2 * jnp.arcsin(jnp.sqrt(jnp.minimum(height, 1.0))) - start, gauss_rule(48)
    heights = -2 * kappa[..., None] * jnp.sin((start[..., None] + width[..., None] * nodes) / 2) ** 2
    tail = jnp.log(width) + logsumexp(heights + np.log(weights), axis=-1) - _log_normaliser(kappa)
    return jnp.where(is_ahead, jnp.where(is_empty, -jnp.inf, tail), jnp.where(is_empty, 0.0, jnp.log1p(-jnp.exp(tail))))


def _draw(key: Array, p: Params, shape: Shape) -> Array:
    """By rejection from a wrapped Cauchy distribution, as Best and Fisher do, in terms that do not cancel."""
    kappa = jnp.maximum(p["kappa"], 1e-30)
    excess = 0.5 + 0.25 / (jnp.hypot(0.5, kappa) + kappa)  # kappa (r - 1), for the envelope 1 / (r - cos x)
    narrowing = jnp.sqrt(excess / (excess + 2 * kappa))

    def propose(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, angles, is_done = state
        key, one, other = jax.random.split(key, 3)
        proposed = 2 * jnp.arctan(narrowing * jax.random.cauchy(one, shape))
        level = excess + 2 * kappa * jnp.sin(proposed / 2) ** 2
        is_rejected = jax.random.uniform(other, shape) > level * jnp.exp(1 - level)
        return key, jnp.where(is_done, angles, proposed), is_done | ~is_rejected

    first = key, jnp.zeros(shape), jnp.zeros(shape, bool)
    angles = p["loc"] + jax.lax.while_loop(lambda state: ~state[2].all(), propose, first)[1]
    return angles - 2 * math.pi * jnp.round(angles / (2 * math.pi))


von_mises = BuiltIn(
    "von_mises",
    {"loc": 0.0, "kappa": positive(1.0)},
    Domain("angles in radians"),
    Sufficient(
        statistic=_point,
        kernel=_kernel,
        spread=lambda p, cov: -p["kappa"] * jnp.trace(cov) / 2,
        start=_start,
        expected=_expected,
    ),
    Moments(lambda p, x: jnp.stack(_point(x)) - jnp.stack(_expected(p)[0])),
    draw=_draw,
    below=lambda p, x: _log_beyond(p["kappa"], p["loc"] - x),
    above=lambda p, x: _log_beyond(p["kappa"], x - p["loc"]),
    period=2 * math.pi,
)
