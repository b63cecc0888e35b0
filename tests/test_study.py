"""The theory, shown by simulation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats as densities
from models import exponential, log_rate
from numpy.testing import assert_allclose
from scipy import stats

import mlestat as ml


def waits(key, rate, n):
    return jax.random.exponential(key, (n,)) / rate


def fit_rate(y, cov=None):
    return ml.mle(exponential, y, ml.positive(1.0), cov=cov)


@pytest.mark.slow
def test_the_estimate_is_consistent_normal_and_efficient():
    n = np.array([10, 1000])
    result = ml.study(waits, fit_rate, 2.0, n=n.tolist(), reps=3000)
    variance = 4 * n**2 / (n - 1) ** 2 / (n - 2)
    for measure, want in {"bias": 2 / (n - 1), "variance": variance, "efficiency": 4 / n / variance}.items():
        assert np.all(np.abs(getattr(result, measure) - want) < 3.5 * result.mc_error[measure])
    assert result.rmse[1] < result.rmse[0] / 10
    assert result.mc_error["bias"] == pytest.approx(np.sqrt(variance / 3000), rel=0.1)
    assert result.coverage[1] == pytest.approx(0.95, abs=0.012)
    errors = (result.estimates - 2) * np.sqrt(n)[:, None] / 2
    assert stats.kstest(errors[0], "norm").pvalue < 1e-6 < 0.01 < stats.kstest(errors[1], "norm").pvalue
    assert result.to_frame().n.tolist() == [10, 1000]


@pytest.mark.slow
def test_the_beta_mle_beats_the_moment_estimator():
    def moments(x):
        share = x.mean() * (1 - x.mean()) / x.var() - 1
        return {"b": (1 - x.mean()) * share, "a": x.mean() * share}

    loglik = lambda p, x: densities.beta.logpdf(x, p["a"], p["b"])
    likelihood = lambda x: ml.mle(loglik, x, {"a": ml.positive(1.0), "b": ml.positive(1.0)})
    simulate = lambda key, p, n: jax.random.uniform(key, (n,)) ** (1 / p["a"])
    options = {"truth": {"a": 0.3, "b": 1.0}, "n": 400, "reps": 1500}
    best, other = ml.study(simulate, likelihood, **options), ml.study(simulate, moments, loglik=loglik, **options)
    assert best.efficiency["a"] == pytest.approx(1, abs=0.1)
    assert other.efficiency["a"] < 0.7
    assert np.isnan(other.coverage["a"])


@pytest.mark.slow
def test_under_a_wrong_model_only_the_sandwich_covers_the_projection():
    lognormal = lambda key, _, n: jnp.exp(0.5 * jax.random.normal(key, (n,)))
    options = {"truth": 0.0, "target": np.exp(-0.125), "n": 500, "reps": 2000, "level": 0.8}
    robust = ml.study(lognormal, lambda y: fit_rate(y, "sandwich"), **options)
    model = ml.study(lognormal, fit_rate, **options)
    assert robust.coverage == pytest.approx(0.8, abs=0.025)
    assert model.coverage == pytest.approx(1 - 2 * stats.norm.sf(1.2816 / np.sqrt(np.expm1(0.25))), abs=0.01)


@pytest.mark.slow
def test_the_poisson_log_rate_has_no_estimate_as_often_as_theory_says():
    simulate = lambda key, theta, n: jax.random.poisson(key, jnp.exp(theta), (n,))
    result = ml.study(simulate, lambda y: ml.mle(log_rate, y, 0.0), np.log(0.4), n=5, reps=600)
    assert abs(result.failures - np.exp(-2)) < 3 * result.mc_error["failures"]
    assert np.isnan(result.estimates).mean() == pytest.approx(result.failures)


@pytest.mark.slow
def test_a_maximum_on_a_boundary_is_an_estimate():
    estimator = lambda y: ml.mle(lambda mean, y: -((y - mean) ** 2) / 2, y, ml.positive(1.0))
    result = ml.study(lambda key, mean, n: mean + jax.random.normal(key, (n,)), estimator, 0.0, n=4, reps=60)
    assert result.failures == 0
    assert np.mean(result.estimates == 0) == pytest.approx(0.5, abs=0.2)


def test_the_batch_size_does_not_matter_and_a_mismatch_is_refused():
    run = lambda **options: ml.study(waits, jnp.mean, 2.0, n=5, reps=20, **options).estimates
    assert_allclose(run(batch_size=3), run())
    with pytest.raises(ml.InputError, match="batch_size"):
        run(batch_size=0)
    with pytest.raises(ml.InputError, match="target="):
        ml.study(waits, lambda y: y[:2], 2.0, n=5)


def test_equal_samples_that_fail_are_examined_once():
    calls = []
    estimator = lambda y: calls.append(y) or jnp.log(y.sum())
    result = ml.study(lambda key, _, n: jax.random.bernoulli(key, 0.2, (n,)), estimator, 0.0, n=3, reps=400)
    assert result.failures == pytest.approx(0.8**3, abs=0.07)
    assert len(calls) == 2  # one trace, and the sample of zeros
