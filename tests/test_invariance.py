"""Changes of units, order and parameterisation leave a fit as theory says: its status as well as its numbers."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mlestat as ml

INIT = {"b": np.zeros(3), "sigma": ml.positive(1.0)}


def survival(p, row):
    """A Weibull regression of censored log times."""
    z = (row["time"] - row["x"] @ p["b"]) / p["sigma"]
    return row["event"] * (z - jnp.log(p["sigma"])) - jnp.exp(z)


def with_log_sigma(p, row):
    return survival({"b": p["b"], "sigma": jnp.exp(p["log_sigma"])}, row)


@pytest.fixture(params=range(4))
def random(request):
    return np.random.default_rng(request.param)


@pytest.fixture(params=["converged", "no_maximum", "not_identified"])
def case(request, random):
    """Data on which the fit has this status, and that fit."""
    n = random.integers(30, 60)
    x = np.column_stack([np.ones(n), random.normal(size=n), np.arange(n) < 10])
    time = x @ [1.0, 0.5, -0.5] + np.log(random.exponential(size=n))
    data = {"x": x, "time": np.minimum(time, 1.5), "event": 1.0 * (time < 1.5)}
    if request.param == "no_maximum":
        data["event"][:10] = 0
    if request.param == "not_identified":
        x[:, 2] = 3
    fit = ml.mle(survival, data, INIT, strict=False)
    assert fit.status == request.param
    return data, fit


def assert_same(other, fit, units=1.0):
    assert (other.status, other.culprits) == (fit.status, fit.culprits)
    assert_allclose(other.loglik, fit.loglik, rtol=1e-9)
    assert_allclose(other.se["b"] * units, fit.se["b"], rtol=1e-6)
    estimable = np.isfinite(fit.se["b"])
    assert_allclose((other.params["b"] * units)[estimable], fit.params["b"][estimable], atol=1e-7)


def test_rescaling_columns(case, random):
    (data, fit), units = case, 10 ** random.uniform(-8, 8, 3)
    assert_same(ml.mle(survival, data | {"x": data["x"] * units}, INIT, strict=False), fit, units)


def test_permuting_rows(case, random):
    data, fit = case
    order = random.permutation(fit.nobs)
    assert_same(ml.mle(survival, {name: column[order] for name, column in data.items()}, INIT, strict=False), fit)


def test_reparameterising(case):
    data, fit = case
    logged = ml.mle(with_log_sigma, data, {"b": np.zeros(3), "log_sigma": 0.7}, strict=False)
    assert_same(logged, fit)
    assert_allclose(logged.se["log_sigma"], fit.se["sigma"] / fit.params["sigma"], rtol=1e-6)
    assert_same(ml.mle(survival, data, INIT | {"sigma": ml.bounded(2.0, 0.01, 50)}, strict=False), fit)


def test_frequencies_equal_repeated_rows(case, random):
    data, fit = case
    counts = random.integers(0, 4, fit.nobs)
    repeated = ml.mle(survival, {k: np.repeat(v, counts, axis=0) for k, v in data.items()}, INIT, strict=False)
    counted = ml.mle(survival, data, INIT, frequencies=counts, strict=False)
    assert_same(counted, repeated)
    assert counted.nobs == counts.sum()
    if fit.ok:
        assert_allclose(counted.with_cov("sandwich").cov, repeated.with_cov("sandwich").cov, rtol=1e-6)
