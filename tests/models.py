"""Likelihoods and data that several test files share, so that their compiled code is shared too."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.scipy.special import gammaln

import mlestat as ml

NORMAL = {"mu": 0.0, "sigma": ml.positive(1.0)}
THREE = {"beta": np.zeros(3)}


def normal(p, y):
    return stats.norm.logpdf(y, p["mu"], p["sigma"])


def exponential(rate, y):
    return jnp.log(rate) - rate * y


def log_rate(theta, y):
    return y * theta - jnp.exp(theta)


def squares(p, row):
    return -((row["y"] - row["x"] @ p["beta"]) ** 2) / 2


def logit(p, row):
    eta = row["x"] @ p["beta"]
    return row["y"] * eta - jax.nn.softplus(eta)


def probit(p, row):
    return stats.norm.logcdf((2 * row["y"] - 1) * (row["x"] @ p["beta"]))


def poisson(p, row):
    return stats.poisson.logpmf(row["y"], jnp.exp(row["x"] @ p["beta"]))


def negative_binomial(p, row):
    y, mean, size = row["y"], jnp.exp(row["x"] @ p["beta"]), 1 / p["dispersion"]
    count = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
    return count - size * jnp.log1p(mean / size) + y * jnp.log(mean / (size + mean))


def linear_iv(p, row):
    return row["z"] * (row["y"] - row["x"] @ p["beta"])


def with_constant(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns]).astype(float)


def counts(rows=400, seed=0, dispersion=0.0):
    random = np.random.default_rng(seed)
    x = with_constant(*random.normal(size=(2, rows)))
    mixing = random.gamma(1 / dispersion, dispersion, rows) if dispersion else 1
    return {"x": x, "y": 1.0 * random.poisson(np.exp(x @ [0.5, 0.3, 0.0]) * mixing)}


def instruments(rows=500, seed=0, strength=1.0, invalid=0.0):
    """Three coefficients, of which the second is endogenous, and five heteroskedastic moments."""
    random = np.random.default_rng(seed)
    z, shock = with_constant(*random.normal(size=(4, rows))), random.normal(size=rows)
    x = with_constant(strength * z[:, 2:] @ [1.0, 0.5, 0.5] + shock + random.normal(size=rows), z[:, 1])
    return {"x": x, "z": z, "y": x @ [1.0, 2.0, -1.0] + shock * (1 + abs(z[:, 1])) + invalid * z[:, 4]}


def take(data, rows):
    return {name: values[rows] for name, values in data.items()}
