"""Likelihoods as users write them, each with a start and a simulator. All parameters are unconstrained."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.scipy.special import gammaln, logsumexp


class Model(NamedTuple):
    loglik: Callable[[Any, Any], Any]
    init: Callable[[int], dict[str, Any]]  # for a number of columns; the keys are in sorted order
    simulate: Callable[[np.random.Generator, int, int], dict[str, np.ndarray]]


def design(random, rows, columns):
    """An intercept and correlated columns, with a linear index of about unit variance."""
    x = random.standard_normal((rows, columns))
    x += 0.5 * random.standard_normal((rows, 1))
    x[:, 0] = 1
    return x, lambda: x @ (random.standard_normal(columns) / np.sqrt(columns))


def coefficients(columns):
    return {"beta": np.zeros(columns)}


def with_scale(columns):
    return {"beta": np.zeros(columns), "log_scale": 0.0}


def logit(p, row):
    eta = row["x"] @ p["beta"]
    return row["y"] * eta - jax.nn.softplus(eta)


def simulate_logit(random, rows, columns):
    x, index = design(random, rows, columns)
    return {"x": x, "y": 1.0 * (random.logistic(size=rows) < 1.5 * index())}


def probit(p, row):
    return stats.norm.logcdf((2 * row["y"] - 1) * jnp.sum(row["x"] * p["beta"]))


def poisson(p, row):
    return stats.poisson.logpmf(row["y"], jnp.exp(jnp.dot(row["x"], p["beta"])))


def simulate_poisson(random, rows, columns):
    x, index = design(random, rows, columns)
    return {"x": x, "y": 1.0 * random.poisson(np.exp(0.5 + 0.5 * index()))}


def zinb(p, row):
    y, eta, zeta, size = row["y"], row["x"] @ p["beta"], row["x"] @ p["gamma"], jnp.exp(p["log_size"])
    log_total = jnp.logaddexp(p["log_size"], eta)
    count = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
    count += size * (p["log_size"] - log_total) + y * (eta - log_total)
    return jnp.where(y == 0, jnp.logaddexp(zeta, count), count) - jax.nn.softplus(zeta)


def simulate_zinb(random, rows, columns):
    x, index = design(random, rows, columns)
    y = random.poisson(np.exp(1 + 0.5 * index()) * random.gamma(2, 0.5, rows))
    return {"x": x, "y": np.where(random.logistic(size=rows) < index() - 1, 0.0, y)}


def tobit(p, row):
    mu, sigma = row["x"] @ p["beta"], jnp.exp(p["log_scale"])
    return jnp.where(row["y"] > 0, stats.norm.logpdf(row["y"], mu, sigma), stats.norm.logcdf(-mu / sigma))


def simulate_tobit(random, rows, columns):
    x, index = design(random, rows, columns)
    return {"x": x, "y": np.maximum(index() + 1.5 * random.standard_normal(rows), 0)}


def weibull(p, row):
    z = (jnp.log(row["time"]) - row["x"] @ p["beta"]) / jnp.exp(p["log_scale"])
    return row["event"] * (z - p["log_scale"] - jnp.log(row["time"])) - jnp.exp(z)


def simulate_weibull(random, rows, columns):
    x, index = design(random, rows, columns)
    life, limit = np.exp(0.5 * index()) * random.weibull(1.5, rows), random.exponential(3, rows)
    return {"x": x, "time": np.minimum(life, limit), "event": life < limit}


def multinomial(p, row):
    utilities = jnp.append(0.0, row["x"] @ p["beta"])
    return utilities[row["y"]] - logsumexp(utilities)


def simulate_multinomial(random, rows, columns):
    x, index = design(random, rows, columns)
    utilities = np.column_stack([np.zeros(rows), *(index() for _ in range(4))]) + random.gumbel(size=(rows, 5))
    return {"x": x, "y": utilities.argmax(axis=1)}


def conditional_logit(p, row):
    return jax.nn.log_softmax(row["x"] @ p["beta"])[row["y"]]


def simulate_conditional_logit(random, rows, columns):
    x = random.standard_normal((rows, 4, columns))
    utilities = x @ (random.standard_normal(columns) / np.sqrt(columns)) + random.gumbel(size=(rows, 4))
    return {"x": x, "y": utilities.argmax(axis=1)}


def mixture(p, row):
    densities = stats.norm.logpdf(row["y"], p["mu"], jnp.exp(p["log_sigma"]))
    return logsumexp(jax.nn.log_softmax(jnp.append(0.0, p["logit"])) + densities)


def simulate_mixture(random, rows, _):
    first = random.random(rows) < 0.35
    return {"y": random.normal(np.where(first, -1.5, 2.0), np.where(first, 0.8, 1.3))}


def curve(p, row):
    mean = p["floor"] + p["rise"] * jax.nn.sigmoid((row["x"] - p["middle"]) * p["slope"])
    return stats.norm.logpdf(row["y"], mean, jnp.exp(p["log_sigma"]))


def simulate_curve(random, rows, _):
    x = random.uniform(-4, 6, rows)
    return {"x": x, "y": 0.5 + 3 / (1 + np.exp(-1.7 * (x - 1))) + 0.6 * random.standard_normal(rows)}


def garch(p, row):
    def step(variance, y):
        shock = y - p["mean"]
        following = jnp.exp(p["log_base"]) + jnp.exp(p["log_news"]) * shock**2 + jax.nn.sigmoid(p["memory"]) * variance
        return following, stats.norm.logpdf(shock, 0, jnp.sqrt(variance))

    return jax.lax.scan(step, jnp.var(row["y"]), row["y"])[1].sum()


def simulate_garch(random, rows, periods):
    y, variance = random.standard_normal((rows, periods)), 1.0
    for period in y.T:
        period *= np.sqrt(variance)
        variance = 0.05 + 0.1 * period**2 + 0.85 * variance
    return {"y": y}


def item_response(p, row):
    abilities, weights = np.polynomial.hermite_e.hermegauss(21)
    chances = jax.nn.log_sigmoid((2 * row["y"] - 1) * (p["slope"] * abilities[:, None] + p["ease"]))
    return logsumexp(chances.sum(axis=1) + np.log(weights / weights.sum()))


def simulate_item_response(random, rows, items):
    scores = random.standard_normal((rows, 1)) * random.uniform(0.5, 2, items) + random.standard_normal(items)
    return {"y": 1.0 * (random.logistic(size=scores.shape) < scores)}


MODELS = {
    "logit": Model(logit, coefficients, simulate_logit),
    "probit": Model(probit, coefficients, simulate_logit),
    "poisson": Model(poisson, coefficients, simulate_poisson),
    "zinb": Model(zinb, lambda d: {"beta": np.zeros(d), "gamma": np.zeros(d), "log_size": 0.0}, simulate_zinb),
    "tobit": Model(tobit, with_scale, simulate_tobit),
    "weibull": Model(weibull, with_scale, simulate_weibull),
    "multinomial": Model(multinomial, lambda d: {"beta": np.zeros((d, 4))}, simulate_multinomial),
    "conditional": Model(conditional_logit, coefficients, simulate_conditional_logit),
    "mixture": Model(
        mixture, lambda _: {"log_sigma": np.zeros(2), "logit": 0.0, "mu": np.array([-1.0, 1.0])}, simulate_mixture
    ),
    "curve": Model(
        curve, lambda _: {"floor": 0.0, "log_sigma": 0.0, "middle": 0.0, "rise": 1.0, "slope": 1.0}, simulate_curve
    ),
    "garch": Model(garch, lambda _: {"log_base": -2.0, "log_news": -2.0, "mean": 0.0, "memory": 1.0}, simulate_garch),
    "items": Model(item_response, lambda d: {"ease": np.zeros(d), "slope": np.ones(d)}, simulate_item_response),
}
