"""Families on the line, the half-line and the unit interval."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from mlestat import special
from mlestat.families import draws
from mlestat.families.builtin import BuiltIn
from mlestat.families.domains import NOT_NEGATIVE, POSITIVE, REAL, Domain, Params
from mlestat.families.elementary import log_one_minus_exp, log_sigmoid
from mlestat.families.forms import Moments, Plain, Sample, Sufficient, central, heavy_tail
from mlestat.inputs.constraints import bounded, positive
from mlestat.numerics.arrays import Array, namespace

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def standardised(p: Params, x: Array) -> Array:
    return (x - p["loc"]) / p["scale"]


def _normal(mean: Array, sd: Array, x: Array) -> Array:
    return -(((x - mean) / sd) ** 2) / 2 - jnp.log(sd) - LOG_ROOT_TWO_PI


normal = BuiltIn(
    "normal",
    {"mean": 0.0, "sd": positive(1.0)},
    REAL,
    Sufficient(
        statistic=lambda x: x,
        kernel=lambda p, t: _normal(p["mean"], p["sd"], t),
        spread=lambda p, cov: -((jnp.sqrt(cov[0, 0]) / p["sd"]) ** 2) / 2,
        start=lambda t, cov, _: {"mean": t, "sd": cov[0, 0] ** 0.5},
        expected=lambda p: (p["mean"], p["sd"] ** 2),
    ),
    Moments(central(lambda p: (p["mean"], p["sd"] ** 2))),
    draw=lambda key, p, shape: p["mean"] + p["sd"] * jax.random.normal(key, shape),
    below=lambda p, x: special.log_ndtr((x - p["mean"]) / p["sd"]),
    above=lambda p, x: special.log_ndtr((p["mean"] - x) / p["sd"]),
)


def _lognormal_moments(p: Params) -> tuple[Array, Array]:
    mean = jnp.exp(p["meanlog"] + p["sdlog"] ** 2 / 2)
    return mean, mean**2 * jnp.expm1(p["sdlog"] ** 2)


lognormal = BuiltIn(
    "lognormal",
    {"meanlog": 0.0, "sdlog": positive(1.0)},
    POSITIVE,
    Sufficient(
        statistic=jnp.log,
        kernel=lambda p, t: _normal(p["meanlog"], p["sdlog"], t) - t,
        spread=lambda p, cov: -cov[0, 0] / p["sdlog"] ** 2 / 2,
        start=lambda t, cov, _: {"meanlog": t, "sdlog": cov[0, 0] ** 0.5},
        expected=lambda p: (p["meanlog"], p["sdlog"] ** 2),
    ),
    Moments(central(_lognormal_moments)),
    draw=lambda key, p, shape: jnp.exp(p["meanlog"] + p["sdlog"] * jax.random.normal(key, shape)),
    below=lambda p, x: special.log_ndtr((jnp.log(x) - p["meanlog"]) / p["sdlog"]),
    above=lambda p, x: special.log_ndtr((p["meanlog"] - jnp.log(x)) / p["sdlog"]),
)

exponential = BuiltIn(
    "exponential",
    {"rate": positive(1.0)},
    NOT_NEGATIVE,
    Sufficient(
        statistic=lambda x: x,
        kernel=lambda p, t: jnp.log(p["rate"]) - p["rate"] * t,
        start=lambda t, *_: {"rate": 1 / t},
        expected=lambda p: 1 / p["rate"],
    ),
    Moments(central(lambda p: (1 / p["rate"],))),
    draw=lambda key, p, shape: jax.random.exponential(key, shape) / p["rate"],
    below=lambda p, x: log_one_minus_exp(jnp.log(p["rate"]) + jnp.log(x)),
    above=lambda p, x: -p["rate"] * x,
)


def _gamma_kernel(p: Params, t: tuple[Array, Array]) -> Array:
    return (p["shape"] - 1) * t[1] - t[0] / p["scale"] - p["shape"] * jnp.log(p["scale"]) - special.gammaln(p["shape"])


def _gamma_start(t: tuple[Array, Array], _: Array, known: Params) -> Params:
    """Solves log(shape) - digamma(shape) = gap, with a rational stand-in for the left side."""
    gap = namespace(*t).log(t[0]) - t[1]
    shape = known.get("shape", (3 - gap + ((gap - 3) ** 2 + 24 * gap) ** 0.5) / (12 * gap))
    return {"shape": shape, "scale": t[0] / shape}


gamma = BuiltIn(
    "gamma",
    {"shape": positive(1.0), "scale": positive(1.0)},
    POSITIVE,
    Sufficient(
        statistic=lambda x: (x, jnp.log(x)),
        kernel=_gamma_kernel,
        start=_gamma_start,
        size=lambda p, t: p["shape"] * (1 + abs(t[1]) + abs(np.log(p["scale"]))),
        expected=lambda p: (p["shape"] * p["scale"], special.digamma(p["shape"]) + jnp.log(p["scale"])),
    ),
    Moments(central(lambda p: (p["shape"] * p["scale"], p["shape"] * p["scale"] ** 2))),
    draw=lambda key, p, shape: draws.above_zero(p["scale"] * jax.random.gamma(key, p["shape"], shape)),
    below=lambda p, x: special.log_gammainc(p["shape"], x / p["scale"]),
    above=lambda p, x: special.log_gammaincc(p["shape"], x / p["scale"]),
)


def shapes_from_logs(mean_logs: Array) -> Array:
    """The shapes of a beta or Dirichlet distribution, if digamma(a) were log(a - 1/2)."""
    means = namespace(mean_logs).exp(mean_logs)
    return 0.5 + means * (means.size - 1) / (2 * (1 - means.sum()))


def _beta_moments(p: Params) -> tuple[Array, Array]:
    total = p["a"] + p["b"]
    return p["a"] / total, p["a"] * p["b"] / total**2 / (total + 1)


beta = BuiltIn(
    "beta",
    {"a": positive(1.0), "b": positive(1.0)},
    Domain("numbers strictly between 0 and 1", 0.0, lambda _: 1.0),
    Sufficient(
        statistic=lambda x: (jnp.log(x), jnp.log1p(-x)),
        kernel=lambda p, t: (p["a"] - 1) * t[0] + (p["b"] - 1) * t[1] - special.betaln(p["a"], p["b"]),
        size=lambda p, t: -p["a"] * t[0] - p["b"] * t[1],
        start=lambda t, *_: dict(zip("ab", shapes_from_logs(namespace(*t).stack(t)))),
        expected=lambda p: tuple(special.digamma(p[name]) - special.digamma(p["a"] + p["b"]) for name in "ab"),
    ),
    Moments(central(_beta_moments)),
    draw=lambda key, p, shape: draws.within_unit(jax.random.beta(key, p["a"], p["b"], shape)),
    below=lambda p, x: special.log_betainc(p["a"], p["b"], x),
    above=lambda p, x: special.log_betaincc(p["a"], p["b"], x),
)


def _weibull_log_hazard(p: Params, x: Array) -> Array:
    """Of the cumulative hazard."""
    return p["shape"] * (jnp.log(x) - jnp.log(p["scale"]))


def _weibull(p: Params, x: Array) -> Array:
    log_hazard = _weibull_log_hazard(p, x)
    return jnp.log(p["shape"]) - jnp.log(x) + log_hazard - jnp.exp(log_hazard)


def _weibull_start(sample: Sample) -> Params:
    """The logarithms have a mirrored Gumbel distribution."""
    mean, sd = sample.mean_and_sd(sample.xp.log(sample.x))
    shape = sample.known.get("shape", math.pi / math.sqrt(6) / sd)
    return {"shape": shape, "scale": sample.xp.exp(mean + np.euler_gamma / shape)}


def _weibull_moments(p: Params) -> tuple[Array, Array]:
    first, second = (special.gammaln(1 + order / p["shape"]) for order in (1, 2))
    mean = p["scale"] * jnp.exp(first)
    return mean, mean**2 * jnp.expm1(second - 2 * first)


weibull = BuiltIn(
    "weibull",
    {"shape": positive(1.0), "scale": positive(1.0)},
    POSITIVE,
    Plain(_weibull, _weibull_start),
    Moments(central(_weibull_moments)),
    draw=lambda key, p, shape: draws.above_zero(p["scale"] * jax.random.exponential(key, shape) ** (1 / p["shape"])),
    below=lambda p, x: log_one_minus_exp(_weibull_log_hazard(p, x)),
    above=lambda p, x: -jnp.exp(_weibull_log_hazard(p, x)),
)


def _student_t(p: Params, x: Array) -> Array:
    df = p["df"]
    constant = special.log_rising(df / 2, 0.5) - jnp.log(math.pi * df) / 2 - jnp.log(p["scale"])
    return constant - (df + 1) / 2 * jnp.log1p(standardised(p, x) ** 2 / df)


def _student_t_start(sample: Sample) -> Params:
    median, spread = sample.median_and_spread()
    return {"df": 5.0, "loc": median, "scale": spread / 1.45}


def _student_t_moments(p: Params) -> tuple[Array, Array, Array]:
    variance = p["scale"] ** 2 * p["df"] / (p["df"] - 2)
    return p["loc"], variance, variance**2 * (3 + 6 / (p["df"] - 4))


student_t = BuiltIn(
    "student_t",
    {"df": positive(5.0), "loc": 0.0, "scale": positive(1.0)},
    REAL,
    Plain(_student_t, _student_t_start),
    Moments(
        central(_student_t_moments, orders=(2, 4)),
        {"df": bounded(5.0, 4.0, math.inf)},
        heavy_tail(lambda p: p["df"] <= 8, "df of 8 or less"),
    ),
    draw=lambda key, p, shape: p["loc"] + p["scale"] * jax.random.t(key, p["df"], shape),
    below=lambda p, x: special.t_logcdf(standardised(p, x), p["df"]),
    above=lambda p, x: special.t_logcdf(-standardised(p, x), p["df"]),
)


def _logistic(p: Params, x: Array) -> Array:
    z = standardised(p, x)
    return 2 * log_sigmoid(z) - z - jnp.log(p["scale"])


def _logistic_start(sample: Sample) -> Params:
    mean, sd = sample.mean_and_sd(sample.x)
    return {"loc": mean, "scale": sd * math.sqrt(3) / math.pi}


logistic = BuiltIn(
    "logistic",
    {"loc": 0.0, "scale": positive(1.0)},
    REAL,
    Plain(_logistic, _logistic_start),
    Moments(central(lambda p: (p["loc"], (math.pi * p["scale"]) ** 2 / 3))),
    draw=lambda key, p, shape: p["loc"] + p["scale"] * jax.random.logistic(key, shape),
    below=lambda p, x: log_sigmoid(standardised(p, x)),
    above=lambda p, x: log_sigmoid(-standardised(p, x)),
)
