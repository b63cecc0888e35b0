"""Families for maxima and for excesses over a threshold. A positive shape gives a heavy tail.

Each is a standard Gumbel or exponential variable y in disguise: x = loc + scale (exp(shape y) - 1) / shape.
"""

import math
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from mlestat import special
from mlestat.families.builtin import BuiltIn
from mlestat.families.continuous import standardised
from mlestat.families.domains import NOT_NEGATIVE, REAL, Params
from mlestat.families.elementary import expm1_ratio, log_one_minus_exp, scaled_log1p
from mlestat.families.forms import Formula, Moments, Plain, Sample, central, heavy_tail
from mlestat.inputs.constraints import bounded, positive
from mlestat.numerics.arrays import Array

_ORDERS, _DIFFERENCES = np.array([1.0, 2, 3]), np.array([[1.0, 0, 0], [-2, 1, 0], [3, -3, 1]])
_SERIES_BELOW = 0.05
_GUMBEL_SD = math.pi / math.sqrt(6)
_GUMBEL_MEDIAN, _GUMBEL_SPREAD = -math.log(math.log(2)), math.log(math.log(4) / math.log(4 / 3))


def _gumbel_start(sample: Sample) -> Params:
    mean, sd = sample.mean_and_sd(sample.x)
    return {"loc": mean - np.euler_gamma * sd / _GUMBEL_SD, "scale": sd / _GUMBEL_SD}


gumbel = BuiltIn(
    "gumbel",
    {"loc": 0.0, "scale": positive(1.0)},
    REAL,
    Plain(lambda p, x: -standardised(p, x) - jnp.exp(-standardised(p, x)) - jnp.log(p["scale"]), _gumbel_start),
    Moments(central(lambda p: (p["loc"] + np.euler_gamma * p["scale"], (_GUMBEL_SD * p["scale"]) ** 2))),
    draw=lambda key, p, shape: p["loc"] + p["scale"] * jax.random.gumbel(key, shape),
    below=lambda p, x: -jnp.exp(-standardised(p, x)),
    above=lambda p, x: log_one_minus_exp(-standardised(p, x)),
)


def _of_variate(formula: Formula, under: float, over: float) -> Formula:
    """A formula in y, as one in x, with the values that it takes beyond each end of the support."""

    def in_x(p: Params, x: Array) -> Array:
        z = (x - p.get("loc", 0.0)) / p["scale"]
        outside = p["shape"] * z <= -1
        y = jnp.where(outside, 1.0, scaled_log1p(p["shape"], jnp.where(outside, 0.0, z)))
        return jnp.where(outside, jnp.where(z < 0, under, over), formula(p, y))

    return in_x


def _from_variate(p: Params, y: Array) -> Array:
    return p.get("loc", 0.0) + p["scale"] * y * expm1_ratio(p["shape"] * y)


def _covering(sample: Sample, loc: Array, scale: Array) -> Array:
    """The scale, widened until the support holds the sample. At a shape of zero it always does."""
    reach = -sample.known.get("shape", 0.0) * (sample.x - sample.known.get("loc", loc))
    return sample.xp.maximum(scale, 1.5 * reach.max())


def _irregular(p: Params) -> str | None:
    text = "With a shape of -1/2 or less the estimates are not normally distributed, so these errors are not valid."
    return text if p["shape"] <= -0.5 else None


def _gev_start(sample: Sample) -> Params:
    median, spread = sample.median_and_spread()
    scale = sample.xp.maximum(spread / _GUMBEL_SPREAD, (median - sample.x.min()) / 10)  # the left tail is very light
    loc = median - _GUMBEL_MEDIAN * scale
    return {"loc": loc, "scale": _covering(sample, loc, scale), "shape": 0.0}


def _zeta(power: int) -> float:
    """Euler's constant takes the place of the pole at 1, as it does in the series of log-gamma."""
    if power == 1:
        return np.euler_gamma
    last = 1000.0
    rest = last**-power * (last / (power - 1) + 0.5 + power / (12 * last))
    return math.fsum(np.arange(1, last) ** -power) + rest


@cache
def _difference_series() -> np.ndarray:
    """Row k holds the coefficients of shape ** k in `_differences`."""
    term = lambda power, weights: _zeta(power) / power * weights @ _ORDERS**power
    return np.array([[term(k + order, row) for order, row in enumerate(_DIFFERENCES, 1)] for k in range(22)])


def _differences(shape: Array) -> Array:
    """Three forward differences of gammaln(1 - s) at zero, with a step of `shape`, each over that power of the step."""
    near = jnp.abs(shape) < _SERIES_BELOW
    step = jnp.where(near, _SERIES_BELOW, shape)
    exact = _DIFFERENCES @ special.gammaln(1 - _ORDERS * step) / jnp.stack([step, step**2, step**3])
    return jnp.where(near, jnp.polyval(_difference_series()[::-1], jnp.where(near, shape, 0.0), unroll=1), exact)


def _gev_moments(p: Params) -> tuple[Array, Array, Array]:
    """With the powers of the shape that would cancel taken out."""
    shape = p["shape"]
    first, second, third = _differences(shape)
    unit, variance = p["scale"] * jnp.exp(shape * first), second * expm1_ratio(shape**2 * second)
    ratio = 1 + shape**2 * variance
    skew = ratio**3 * third * expm1_ratio(shape**3 * third) + shape * variance**2 * (ratio + 2)
    return _from_variate(p, first), unit**2 * variance, unit**3 * skew


gev = BuiltIn(
    "gev",
    {"loc": 0.0, "scale": positive(1.0), "shape": 0.0},
    REAL,
    Plain(
        _of_variate(lambda p, y: -(1 + p["shape"]) * y - jnp.exp(-y) - jnp.log(p["scale"]), -math.inf, -math.inf),
        _gev_start,
        has_moving_ends=True,
    ),
    Moments(
        central(_gev_moments),
        {"shape": bounded(0.0, -math.inf, 1 / 3)},
        heavy_tail(lambda p: p["shape"] >= 1 / 6, "a shape of 1/6 or more"),
    ),
    draw=lambda key, p, shape: _from_variate(p, jax.random.gumbel(key, shape)),
    below=_of_variate(lambda _, y: -jnp.exp(-y), -math.inf, 0.0),
    above=_of_variate(lambda _, y: log_one_minus_exp(-y), 0.0, -math.inf),
    caution=_irregular,
)


def _gpd_moments(p: Params) -> tuple[Array, Array]:
    mean = p["scale"] / (1 - p["shape"])
    return mean, mean**2 / (1 - 2 * p["shape"])


gpd = BuiltIn(
    "gpd",
    {"scale": positive(1.0), "shape": 0.0},
    NOT_NEGATIVE,
    Plain(
        _of_variate(lambda p, y: -(1 + p["shape"]) * y - jnp.log(p["scale"]), -math.inf, -math.inf),
        lambda sample: {"scale": _covering(sample, 0.0, sample.median_and_spread()[1] / math.log(3)), "shape": 0.0},
        has_moving_ends=True,
    ),
    Moments(
        central(_gpd_moments),
        {"shape": bounded(0.0, -math.inf, 1 / 2)},
        heavy_tail(lambda p: p["shape"] >= 1 / 4, "a shape of 1/4 or more"),
    ),
    draw=lambda key, p, shape: _from_variate(p, jax.random.exponential(key, shape)),
    below=_of_variate(lambda _, y: log_one_minus_exp(jnp.log(y)), -math.inf, 0.0),
    above=_of_variate(lambda _, y: -y, 0.0, -math.inf),
    caution=_irregular,
)
