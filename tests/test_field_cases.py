"""Small inputs on which other tools have failed, each against a closed form or SciPy."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from jax.scipy import special, stats
from numpy.testing import assert_allclose
from scipy.optimize import brentq, minimize

import mlestat as ml

GAMMA = {"shape": ml.positive(1.0), "scale": ml.positive(1.0)}


@pytest.fixture
def random():
    return np.random.default_rng(0)


def gamma(p, y):
    return stats.gamma.logpdf(y, p["shape"], scale=p["scale"])


def exponential(rate, y):
    return stats.expon.logpdf(y, scale=1 / rate)


def poisson(beta, row):
    return stats.poisson.logpmf(row["y"], jnp.exp(row["x"] @ beta))


def weibull(p, y):
    z = (y - p["threshold"]) / p["scale"]
    return jnp.log(p["shape"] / p["scale"]) + (p["shape"] - 1) * jnp.log(z) - z ** p["shape"]


def gamma_estimate(y):
    gap = np.log(y.mean()) - np.log(y).mean()
    shape = brentq(lambda a: np.log(a) - scipy.special.digamma(a) - gap, 1e-3, 1e3, xtol=1e-14)
    return shape, y.mean() / shape


def test_extreme_values_in_large_units(random):
    def gev(p, y):
        t = 1 + p["shape"] * (y - p["location"]) / p["scale"]
        return -jnp.log(p["scale"]) - (1 + 1 / p["shape"]) * jnp.log(t) - t ** (-1 / p["shape"])

    z = (random.exponential(size=200) ** -0.2 - 1) / 0.2
    init = {"location": 0.0, "scale": ml.positive(1.0), "shape": 0.1}
    standard, raw = ml.mle(gev, z, init), ml.mle(gev, 5e4 + 8e3 * z, init)
    for name, shift, factor in [("location", 5e4, 8e3), ("scale", 0, 8e3), ("shape", 0, 1)]:
        assert_allclose(raw.params[name], shift + factor * standard.params[name], rtol=1e-7)
        assert_allclose(raw.se[name], factor * standard.se[name], rtol=1e-6)
    assert_allclose(-standard.params["shape"], scipy.stats.genextreme.fit(z)[0], atol=1e-3)


def test_a_weibull_threshold_with_a_small_shape(random):
    fit = ml.mle(weibull, 1 + random.weibull(0.7, 100), {"threshold": 0.0, **GAMMA}, strict=False)
    assert fit.status == "no_maximum" and "without bound" in fit.message
    assert fit.culprits == ("threshold",) and np.isnan(fit.se["threshold"])


def test_a_weibull_on_data_skewed_the_wrong_way(random):
    fit = ml.mle(weibull, 30 - random.exponential(3, 200), {"threshold": 0.0, **GAMMA}, strict=False)
    assert fit.status == "no_maximum" and fit.culprits == ("threshold", "shape", "scale")
    assert "threshold goes to -infinity" in fit.message and "shape goes to +infinity" in fit.message


def test_poisson_regression_from_zero_and_with_a_rescaled_column(random):
    x = random.normal(size=(400, 10))
    y = 1.0 * random.poisson(np.exp(x @ np.full(10, 0.2)))
    fit = ml.mle(poisson, {"x": x, "y": y}, np.zeros(10))
    assert_allclose((y - np.exp(x @ fit.params)) @ x, 0, atol=1e-7)
    units = np.where(np.arange(10) == 3, 1e5, 1)
    rescaled = ml.mle(poisson, {"x": x * units, "y": y}, np.zeros(10))
    assert_allclose([rescaled.params * units, rescaled.se * units], [fit.params, fit.se], rtol=1e-10)


def test_large_counts_whose_first_step_overflows(random):
    y = 1.0 * random.poisson(5000, 100)
    fit = ml.mle(lambda eta, y: stats.poisson.logpmf(y, jnp.exp(eta)), y, 0.0)
    assert_allclose([fit.params, fit.se], [np.log(y.mean()), y.sum() ** -0.5], rtol=1e-7)


def test_a_small_shape_with_a_huge_scale(random):
    y = random.gamma(0.2, 1e8, 30)
    fit, (shape, scale) = ml.mle(gamma, y, GAMMA), gamma_estimate(y)
    trigamma = scipy.special.polygamma(1, shape)
    errors = np.sqrt(np.array([shape, trigamma * scale**2]) / (30 * (shape * trigamma - 1)))
    assert_allclose([fit.se["shape"], fit.se["scale"]], errors, rtol=1e-6)


def test_a_column_that_is_affine_in_another(random):
    x = random.normal(size=100)
    data = {"x": np.column_stack([np.ones(100), x, 2 * x + 3]), "y": 1.0 * (random.logistic(size=100) < x)}
    loglik = lambda b, row: -jnp.logaddexp(0, (1 - 2 * row["y"]) * (row["x"] @ b))
    fit = ml.mle(loglik, data, np.zeros(3), strict=False)
    assert fit.status == "not_identified" and fit.culprits == fit.names


def test_an_impossible_row_is_named(random):
    with pytest.raises(ml.InputError, match="row 50"):
        ml.mle(exponential, np.append(random.exponential(size=50), -1), ml.positive(1.0))


def test_underdispersed_counts_have_a_dispersion_of_zero(random):
    def nb2(p, y):
        k, mu = 1 / p["alpha"], p["mu"]
        count = special.gammaln(y + k) - special.gammaln(k) - special.gammaln(y + 1)
        return count + k * jnp.log(k / (k + mu)) + y * jnp.log(mu / (k + mu))

    y = 1.0 * random.binomial(8, 0.5, 300)
    fit = ml.mle(nb2, y, {"mu": ml.positive(1.0), "alpha": ml.positive(1.0)})
    assert (fit.status, fit.culprits, fit.params["alpha"]) == ("boundary", ("alpha",), 0)
    assert_allclose(fit.loglik, scipy.stats.poisson.logpmf(y, y.mean()).sum(), atol=5e-5, rtol=0)
    assert_allclose([fit.params["mu"], fit.se["mu"]], [y.mean(), np.sqrt(y.mean() / 300)], rtol=1e-5)


def test_an_exponential_rate():
    fit = ml.mle(exponential, np.linspace(0.5, 3.5, 50), ml.positive(1.0))
    assert_allclose([fit.params, fit.se], [0.5, 0.5 / np.sqrt(50)], rtol=1e-7)


def test_a_fixed_parameter_is_not_charged_for(random):
    y = random.gamma(2, 1, 30)
    fits = ml.mle(gamma, y, GAMMA), ml.mle(gamma, y, GAMMA, fixed={"shape": 2})
    assert_allclose([fit.aic + 2 * fit.loglik for fit in fits], [4, 2])


def test_a_group_of_zero_counts(random):
    dummy = np.arange(300) < 40
    y = 1.0 * random.poisson(2, 300) * ~dummy
    fit = ml.mle(poisson, {"x": np.column_stack([np.ones(300), dummy]), "y": y}, np.zeros(2), strict=False)
    assert fit.status == "no_maximum" and fit.culprits == ("theta[1]",)
    assert_allclose([fit.params[0], fit.se[0]], [np.log(y[40:].mean()), y.sum() ** -0.5], rtol=1e-6)


def test_weights_of_one(random):
    y = random.exponential(size=50)
    weighted = ml.mle(exponential, y, ml.positive(1.0), weights=np.ones(50))
    assert_allclose([weighted.params, weighted.se], [1 / y.mean(), y.std() / y.mean() ** 2 / np.sqrt(50)], rtol=1e-7)
    assert "sandwich" in str(weighted)


@pytest.mark.parametrize("option", [{"cov": "robust"}, {"starts": 0}, {"fixed": {"rte": 1}}, {"missing": "skip"}])
def test_an_option_that_cannot_be_honoured_is_refused(option):
    with pytest.raises(ml.InputError, match=next(iter(option))):
        ml.mle(exponential, np.ones(5), ml.positive(1.0), **option)


def test_a_hurdle_with_exact_zeros(random):
    loglik = lambda p, y: jnp.where(y > 0, jnp.log1p(-p["zero"]) + gamma(p, y), jnp.log(p["zero"]))
    y = random.gamma(2, 1, 200) * (np.arange(200) >= 60)
    fit = ml.mle(loglik, y, GAMMA | {"zero": ml.bounded(0.5, 0, 1)})
    assert_allclose([fit.params[name] for name in fit.names], [*gamma_estimate(y[60:]), 0.3], rtol=1e-7)


def test_a_censored_gamma_with_a_free_shape(random):
    def loglik(p, y):
        return jnp.where(y < 3, gamma(p, y), jnp.log(special.gammaincc(p["shape"], 3 / p["scale"])))

    def peer(theta):
        law = scipy.stats.gamma(theta[0], scale=theta[1])
        return -np.where(y < 3, law.logpdf(y), law.logsf(3)).sum()

    y = np.minimum(random.gamma(2, 1, 300), 3)
    fit = ml.mle(loglik, y, GAMMA)
    best, steps = minimize(peer, [2, 1], method="Nelder-Mead", options={"xatol": 1e-8}).x, 1e-4 * np.eye(2)
    bend = lambda u, v: (peer(best + u + v) - peer(best + u - v) - peer(best - u + v) + peer(best - u - v)) / 4e-8
    assert_allclose([fit.params["shape"], fit.params["scale"]], best, rtol=1e-6)
    assert_allclose(fit.cov, np.linalg.inv([[bend(u, v) for u in steps] for v in steps]), rtol=1e-4)


def test_the_slope_of_a_beta_density_at_shapes_of_one():
    loglik = lambda p, x: stats.beta.logpdf(x, p["a"], p["b"])
    fit = ml.mle(loglik, np.array([0.3, 0.3]), {"a": 1.0, "b": 1.0}, fixed={"a": 1, "b": 1})
    assert_allclose(fit.scores()[0], 1 + np.log([0.3, 0.7]), rtol=1e-12)
