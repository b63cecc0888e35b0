"""Families of counts and categories."""

import jax
import jax.numpy as jnp
import numpy as np

from mlestat import special
from mlestat.families import draws
from mlestat.families.builtin import BuiltIn
from mlestat.families.domains import COUNTS, Params, Whole
from mlestat.families.elementary import log_one_minus_exp, scaled_log1p, times_log, times_log_complement
from mlestat.families.forms import Moments, Plain, Sample, Sufficient, central
from mlestat.inputs.constraints import bounded, positive, simplex
from mlestat.numerics.arrays import Array
from mlestat.numerics.gamma import STIRLING_FROM, stirling_series_of_inverse

_CHANCE = bounded(0.5, 0.0, 1.0)
_POISSON_DISPERSION = 1e-30  # Poisson to the last digit, and with a finite inverse

bernoulli = BuiltIn(
    "bernoulli",
    {"p": _CHANCE},
    Whole("0 and 1", 0.0, lambda _: 1.0),
    Sufficient(
        statistic=lambda x: x,
        kernel=lambda p, t: times_log(t, p["p"]) + times_log_complement(1 - t, p["p"]),
        start=lambda t, *_: {"p": t},
        expected=lambda p: p["p"],
    ),
    Moments(central(lambda p: (p["p"],))),
    draw=lambda key, p, shape: jax.random.bernoulli(key, p["p"], shape),
    below=lambda p, x: jnp.log1p(-p["p"]),
    above=lambda p, x: jnp.log(p["p"]),
)

binomial = BuiltIn(
    "binomial",
    {"n": positive(1.0), "p": _CHANCE},
    Whole("whole numbers from 0 to n", 0.0, lambda p: p["n"]),
    Sufficient(
        statistic=lambda x: x,
        kernel=lambda p, t: times_log(t, p["p"]) + times_log_complement(p["n"] - t, p["p"]),
        log_base=lambda p, x: -jnp.log1p(p["n"]) - special.betaln(x + 1, p["n"] - x + 1),
        start=lambda t, _, known: {"n": known["n"], "p": t / known["n"]},
        expected=lambda p: p["n"] * p["p"],
    ),
    Moments(central(lambda p: (p["n"] * p["p"],))),
    draw=lambda key, p, shape: jax.random.binomial(key, p["n"], p["p"], shape),
    below=lambda p, x: special.log_betaincc(x + 1, jnp.maximum(p["n"] - x, 0.5), p["p"]),
    above=lambda p, x: special.log_betainc(x + 1, jnp.maximum(p["n"] - x, 0.5), p["p"]),
    trials="n",
)

poisson = BuiltIn(
    "poisson",
    {"rate": positive(1.0)},
    COUNTS,
    Sufficient(
        statistic=lambda x: x,
        kernel=lambda p, t: times_log(t, p["rate"]) - p["rate"],
        log_base=lambda _, x: -special.gammaln(x + 1),
        start=lambda t, *_: {"rate": t},
        expected=lambda p: p["rate"],
    ),
    Moments(central(lambda p: (p["rate"],))),
    draw=lambda key, p, shape: draws.poisson(key, p["rate"], shape),
    below=lambda p, x: special.log_gammaincc(x + 1, p["rate"]),
    above=lambda p, x: special.log_gammainc(x + 1, p["rate"]),
)

geometric = BuiltIn(
    "geometric",
    {"p": _CHANCE},
    Whole("whole numbers from 1 up, since it counts the trials and not the failures", 1.0),
    Sufficient(
        statistic=lambda x: x - 1,
        kernel=lambda p, t: jnp.log(p["p"]) + times_log_complement(t, p["p"]),
        start=lambda t, *_: {"p": 1 / (1 + t)},
        expected=lambda p: 1 / p["p"] - 1,
    ),
    Moments(central(lambda p: (1 / p["p"],))),
    draw=lambda key, p, shape: 1 + jnp.floor(jax.random.exponential(key, shape) / -jnp.log1p(-p["p"])),
    below=lambda p, x: log_one_minus_exp(jnp.log(-x * jnp.log1p(-p["p"]))),
    above=lambda p, x: x * jnp.log1p(-p["p"]),
)


def _levels(p: Params) -> Array:
    return np.arange(p["p"].shape[-1], dtype=float)


def _log_share(p: Params, chosen: Array) -> Array:
    """Of the chosen categories together. Where that is near one, it comes from the others."""
    share, rest = (jnp.where(mask, p["p"], 0.0).sum(axis=-1) for mask in (chosen, ~chosen))
    most = share > 0.5
    return jnp.where(most, jnp.log1p(-jnp.where(most, rest, 0.0)), jnp.log(share))


def _indicators(p: Params, x: Array) -> Array:
    return (x[..., None] == _levels(p)).astype(float)


categorical = BuiltIn(
    "categorical",
    lambda size: {"p": simplex(np.full(size, 1 / size))},
    Whole("whole numbers from 0, one for each element of p", 0.0, lambda p: p["p"].shape[-1] - 1),
    lambda size: Sufficient(
        statistic=lambda x: (x[..., None] == np.arange(size)).astype(float),
        kernel=lambda p, t: times_log(t, p["p"]).sum(axis=-1),
        start=lambda t, *_: {"p": t},
        expected=lambda p: p["p"],
    ),
    Moments(lambda p, x: (_indicators(p, x) - p["p"])[:-1]),
    draw=lambda key, p, shape: jax.random.categorical(key, jnp.log(p["p"]), shape=shape),
    below=lambda p, x: _log_share(p, _levels(p) <= x[..., None]),
    above=lambda p, x: _log_share(p, _levels(p) > x[..., None]),
)


def _log_rising_ratio(dispersion: Array, x: Array) -> Array:
    """The sum of log(1 + j dispersion) over j below x. Stirling's series keeps it smooth down to the Poisson."""
    is_small = dispersion < 1 / STIRLING_FROM
    small, large = jnp.where(is_small, dispersion, 0.0), jnp.where(is_small, 1.0, dispersion)
    series = stirling_series_of_inverse(-1, small / (1 + small * x)) - stirling_series_of_inverse(-1, small)
    near = scaled_log1p(small, x) * (1 + small * (x - 0.5)) - x + series
    return jnp.where(is_small, near, special.log_rising(1 / large, x) + x * jnp.log(large))


def _negative_binomial(p: Params, x: Array) -> Array:
    mean, dispersion = p["mean"], p["dispersion"]
    decay = (1 + dispersion * x) * scaled_log1p(dispersion, mean)
    return _log_rising_ratio(dispersion, x) + times_log(x, mean) - decay - special.gammaln(x + 1)


def _as_beta(p: Params, x: Array) -> tuple[Array, Array, Array]:
    """The arguments at which the beta distribution function is the chance of a count above x."""
    size = 1 / jnp.maximum(p["dispersion"], _POISSON_DISPERSION)
    return x + 1, size, p["mean"] / (p["mean"] + size)


def _negative_binomial_start(sample: Sample) -> Params:
    mean, sd = sample.mean_and_sd(sample.x)
    return {"mean": mean, "dispersion": sample.xp.maximum(sd**2 / mean - 1, 0.1) / mean}


def _draw_negative_binomial(key: Array, p: Params, shape: draws.Shape) -> Array:
    (one, other), dispersion = jax.random.split(key), jnp.maximum(p["dispersion"], _POISSON_DISPERSION)
    return draws.poisson(one, p["mean"] * dispersion * jax.random.gamma(other, 1 / dispersion, shape), shape)


negative_binomial = BuiltIn(
    "negative_binomial",
    {"mean": positive(1.0), "dispersion": positive(1.0)},
    COUNTS,
    Plain(_negative_binomial, _negative_binomial_start),
    Moments(central(lambda p: (p["mean"], p["mean"] + p["dispersion"] * p["mean"] ** 2))),
    draw=_draw_negative_binomial,
    below=lambda p, x: special.log_betaincc(*_as_beta(p, x)),
    above=lambda p, x: special.log_betainc(*_as_beta(p, x)),
)
