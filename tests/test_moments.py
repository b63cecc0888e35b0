import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import NORMAL, normal
from numpy.testing import assert_allclose

import mlestat as ml

X = np.random.default_rng(0).gamma(3, 2, 500)


def powers(x):
    return x, x**2


def normal_mean(p):
    return p["mu"], p["mu"] ** 2 + p["sigma"] ** 2


@pytest.mark.parametrize("rows", [500, 400_000])
@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (1e3, 1), (0, 1e-6), (0, 1e6)])
def test_normal_moments_are_the_mean_and_standard_deviation_with_the_sandwich(rows, shift, scale):
    x = shift + scale * np.random.default_rng(0).gamma(3, 2, rows)
    fit = ml.moments(powers, normal_mean, x, NORMAL)
    assert_allclose([fit.params["mu"], fit.params["sigma"]], [x.mean(), x.std()], rtol=1e-8)
    influence = np.array([x - x.mean(), (x - x.mean()) ** 2 / (2 * x.std())])
    assert_allclose(fit.cov, np.cov(influence, ddof=0) / rows, rtol=1e-6)


def test_beta_moments_match_the_closed_form():
    x = np.random.default_rng(0).beta(2, 5, 300)

    def mean(p):
        total = p["a"] + p["b"]
        return p["a"] / total, p["a"] * (p["a"] + 1) / (total * (total + 1))

    def closed_form(m):
        return jnp.array([m[0], 1 - m[0]]) * (m[0] - m[1]) / (m[1] - m[0] ** 2)

    fit = ml.moments(powers, mean, x, {"a": ml.positive(1.0), "b": ml.positive(1.0)})
    sample = np.mean(powers(x), axis=1)
    slopes = jax.jacfwd(closed_form)(sample)
    assert_allclose(list(fit.params.values()), closed_form(sample), rtol=1e-9)
    assert_allclose(fit.cov, slopes @ np.cov(powers(x), ddof=0) @ slopes.T / 300, rtol=1e-7)


@pytest.mark.slow
def test_a_mean_by_integration_equals_the_closed_form():
    fit = ml.moments(powers, ml.integrated(normal, ml.Support.real), X, NORMAL)
    assert_allclose(list(fit.params.values()), [X.mean(), X.std()], rtol=1e-8)
    assert_allclose(fit.cov, ml.moments(powers, normal_mean, X, NORMAL).cov, rtol=1e-7)


def test_simulation_noise_enters_the_errors():
    fit = ml.moments(lambda x: x, ml.simulated(lambda key, mu: mu + 5 * jax.random.normal(key), draws=2000), X, 0.0)
    assert fit.se == pytest.approx(np.sqrt(X.var() / X.size + 25 / 2000), rel=0.02)
    assert abs(fit.params - X.mean()) < 4 * 5 / np.sqrt(2000)
    with pytest.raises(ml.InputError, match="noise"):
        fit.bootstrap(20)


def test_more_moments_than_parameters_is_gmm():
    y = np.random.default_rng(0).poisson(3, 400)
    fit = ml.moments(powers, lambda rate: (rate, rate + rate**2), y, ml.positive(1.0))
    slopes, gap = (
        np.array([1, 1 + 2 * fit.params]),
        np.mean(powers(y), axis=1) - fit.params * np.array([1, 1 + fit.params]),
    )
    weight = 400 * np.linalg.inv(np.cov(powers(y), ddof=0))
    assert abs(slopes @ weight @ gap) < 1e-6
    assert_allclose([fit.j_test().statistic, fit.se], [gap @ weight @ gap, (slopes @ weight @ slopes) ** -0.5])


def test_dicts_are_matched_by_name():
    fit = ml.moments(lambda x: {"a": x, "b": x**2}, lambda p: dict(zip("ba", normal_mean(p)[::-1])), X, NORMAL)
    assert_allclose(fit.params["sigma"], X.std())
    with pytest.raises(ml.InputError, match="gives 2 numbers, but mean gives 1"):
        ml.moments(powers, lambda p: p["mu"], X, NORMAL)


def test_a_singular_derivative_is_not_identified():
    fit = ml.moments(powers, lambda p: (p[0] + p[1], (p[0] + p[1]) ** 2 + 12), X, np.zeros(2), strict=False)
    assert (fit.status, fit.culprits) == ("not_identified", ("theta[0]", "theta[1]"))


@pytest.mark.parametrize(
    ("mean", "init"), [(lambda t: -(t**2), 1.0), (lambda t: -jnp.exp(t), 0.0), (lambda t: -t, ml.positive(1.0))]
)
def test_sample_moments_out_of_reach_are_said_to_be(mean, init):
    with pytest.raises(ml.EstimationError, match="reach the sample moments"):
        ml.moments(lambda x: x, mean, X, init)


def test_cancellation_is_refused():
    with pytest.raises(ml.InputError, match="Rounding has destroyed"):
        ml.moments(powers, normal_mean, X + 1e9, NORMAL)


@pytest.mark.parametrize("rows", [500, 400_000])
def test_weights_frequencies_and_clusters(rows):
    random = np.random.default_rng(0)
    x, w = random.gamma(3, 2, rows), random.integers(0, 4, rows)
    mean = np.average(x, weights=w)
    fit = lambda **options: ml.moments(powers, normal_mean, x, NORMAL, **options)
    assert_allclose(fit(weights=w).params["mu"], mean)
    assert_allclose(fit(weights=w).se["mu"], np.linalg.norm(w * (x - mean)) / w.sum())
    assert_allclose(fit(frequencies=w).se["mu"], np.sqrt(w @ (x - mean) ** 2) / w.sum())
    totals = x.reshape(50, -1).mean(axis=1)
    assert_allclose(fit(cov=ml.cluster(np.arange(rows) // (rows // 50))).se["mu"], totals.std(ddof=1) / np.sqrt(50))


def test_a_simulated_mean_may_have_kinks_but_no_jumps():
    noise = np.random.default_rng(0).normal(size=500)
    censored = ml.simulated(lambda key, m: jnp.maximum(m + jax.random.normal(key), 0))
    fit = ml.moments(lambda y: y, censored, np.maximum(noise, 0), 0.1)
    assert fit.se == pytest.approx(np.sqrt((0.5 - 0.5 / np.pi) * (1 / 500 + 1 / 10_000)) / 0.5, rel=0.1)
    stepped = ml.simulated(lambda key, m: 0.3 * m + (m + jax.random.normal(key) > 0))
    with pytest.raises(ml.InputError, match="jumps"):
        ml.moments(lambda y: y, stepped, noise > 0, 0.1)
