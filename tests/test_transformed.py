"""Fits under jit, vmap and grad."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import NORMAL, THREE, counts, instruments, linear_iv, log_rate, normal, poisson, squares
from numpy.testing import assert_allclose

import mlestat as ml

DATA = counts(100)
Y = np.random.default_rng(0).gamma(3, 2, 40)


def test_a_fit_comes_out_of_jit_with_its_inference():
    groups = np.arange(100) % 10

    @jax.jit
    def analyse(data):
        fit = ml.mle(poisson, data, {"beta": jnp.zeros(3)})
        clustered = fit.with_cov(ml.cluster(groups))
        return (
            fit,
            clustered.delta(lambda p: p["beta"].sum()),
            clustered.test({"beta[1]": 0}),
            fit.with_cov(ml.hac()).cov,
        )

    (fit, total, test, serial), want = analyse(DATA), ml.mle(poisson, DATA, THREE)
    clustered = want.with_cov(ml.cluster(groups))
    assert (fit.status, bool(fit.ok), fit.names) == ("converged", True, want.names)
    assert_allclose([*fit.params["beta"], fit.aic], [*want.params["beta"], want.aic])
    assert_allclose([fit.cov, serial], [want.cov, want.with_cov(ml.hac()).cov], rtol=1e-6)
    assert_allclose(total.confint(), clustered.delta(lambda p: p["beta"].sum()).confint(), rtol=1e-6)
    assert_allclose(test.pvalue, clustered.test({"beta[1]": 0}).pvalue, rtol=1e-5)
    assert "beta[2]" in str(fit)
    with pytest.raises(ml.InputError, match="out of jit"):
        fit.scores()


@pytest.mark.slow
def test_a_failed_fit_under_vmap_is_nan_and_disturbs_no_other():
    y = np.array([[1.0, 2, 3], [0, 0, 0], [1, np.nan, 2], [4, 4, 1]])
    fit = jax.vmap(lambda y: ml.mle(log_rate, y, 0.0))(y)
    assert fit.ok.tolist() == [True, False, False, True]
    assert_allclose([fit.params, fit.se], [np.log([2, np.nan, np.nan, 3]), np.array([6, np.nan, np.nan, 9]) ** -0.5])
    dropped = jax.jit(jax.vmap(lambda y: ml.mle(log_rate, y, 0.0, missing="drop").params))(y)
    assert_allclose(dropped[2], np.log(1.5))


def test_derivatives_by_the_data_to_second_order():
    spread = lambda y: ml.mle(normal, y, NORMAL).params["sigma"]
    both = lambda function: jax.jit(lambda y: (jax.grad(function)(y), jax.hessian(function)(y)))(Y[:6])
    for got, want in zip(both(spread), both(jnp.std)):
        assert_allclose(got, want, atol=1e-9)


def test_derivatives_by_closed_over_and_fixed_values():
    x, y = DATA["x"], DATA["y"]

    def ridge(strength, held):
        fit = ml.mle(
            squares, DATA, THREE, penalty=lambda p: strength * p["beta"] @ p["beta"] / 2, fixed={"beta[2]": held}
        )
        return jnp.append(fit.params["beta"][:2], fit.se["beta"][0])

    def closed_form(strength, held):
        inverse = jnp.linalg.inv(x[:, :2].T @ x[:, :2] + strength * jnp.eye(2))
        return jnp.append(inverse @ x[:, :2].T @ (y - held * x[:, 2]), jnp.sqrt(inverse[0, 0]))

    assert_allclose(jax.jit(jax.jacfwd(ridge, (0, 1)))(7.0, 0.3), jax.jacfwd(closed_form, (0, 1))(7.0, 0.3), atol=1e-10)


def test_influence_is_the_derivative_by_the_weights():
    slopes = jax.jit(jax.jacrev(lambda w: ml.mle(poisson, DATA, THREE, weights=w).params["beta"]))(np.ones(100))
    fit = ml.mle(poisson, DATA, THREE)
    residuals = DATA["y"] - np.exp(DATA["x"] @ fit.params["beta"])
    assert_allclose(slopes.T, (DATA["x"] * residuals[:, None]) @ fit.cov, atol=1e-9)
    assert_allclose(fit.influence(), slopes.T, atol=1e-9)


@pytest.mark.parametrize("weighting", ["two_step", "iterated", "cue"])
def test_derivatives_pass_through_the_weight_matrix(weighting):
    data, direction = instruments(150, invalid=0.5), np.random.default_rng(1).normal(size=150)
    slope = lambda t: ml.gmm(linear_iv, data | {"y": data["y"] + t * direction}, THREE, weighting=weighting).params[
        "beta"
    ][1]
    value, derivative = jax.jit(lambda t: jax.jvp(slope, (t,), (1.0,)))(0.0)
    assert_allclose([value, derivative], [slope(0), (slope(0.01) - slope(-0.01)) / 0.02], rtol=2e-4)


def test_moments_with_a_traced_constrained_start():
    mean = lambda p: (p["shape"] * p["scale"], p["shape"] * (p["shape"] + 1) * p["scale"] ** 2)
    start = lambda y: {"shape": ml.positive(jnp.ones(())), "scale": ml.positive(y.mean())}
    fit = jax.jit(lambda y: ml.moments(lambda x: (x, x**2), mean, y, start(y)))(Y)
    assert_allclose(fit.params["scale"], Y.var() / Y.mean())


@pytest.mark.slow
def test_an_unused_branch_does_not_poison_a_traced_fit():
    hurdle = lambda p, y: jnp.where(y > 0, jnp.log(p) + (p - 1) * jnp.log(y), 0.0)
    y = np.array([0.0, 0.2, 0.5, 0.0, 0.9] * 4)
    want = -1 / np.log(y[y > 0]).mean()
    assert_allclose(jax.jit(lambda y: ml.mle(hurdle, y, ml.positive(1.0)).params)(y), want)
    assert_allclose(ml.mle(hurdle, np.tile(y, 20), ml.positive(1.0), by=np.arange(400) // 20).params, want)


def test_many_rows_under_jit_start_on_a_subsample_and_keep_their_derivatives():
    y, weights = np.random.default_rng(0).exponential(2, (2, 250_000))
    rate = lambda w: ml.mle(lambda rate, y: jnp.log(rate) - rate * y, y, ml.positive(1.0), weights=w).params
    value, slopes = jax.jit(jax.value_and_grad(rate))(weights)
    assert_allclose(value, weights.sum() / (weights @ y), rtol=1e-10)
    assert_allclose(slopes, (1 - value * y) / (weights @ y), rtol=1e-6, atol=1e-14)


def test_rows_of_zero_weight_do_not_count():
    labels, window = np.arange(40) // 4, 1.0 * (np.arange(40) < 16)

    def errors(y, weights):
        fit = ml.mle(lambda mean, y: -((y - mean) ** 2) / 2, y, 0.0, weights=weights, cov="observed")
        return jnp.array([fit.nobs, fit.se, fit.with_cov(ml.hac(0)).se, fit.with_cov(ml.cluster(labels)).se])

    residuals = Y[:16] - Y[:16].mean()
    clustered = np.sqrt(4 / 3 * np.sum(residuals.reshape(4, 4).sum(axis=1) ** 2)) / 16
    assert_allclose(jax.jit(lambda y: errors(y, window))(Y), [16, 1 / 4, residuals.std() / 4, clustered])
    traced = jax.jit(errors)
    assert_allclose(traced(Y, window), [16, 1 / 4, residuals.std() / 4, np.nan])
    assert np.isnan(traced(Y, np.arange(40) % 2.0)).tolist() == [False, False, True, False]


def test_a_traced_subsample_does_not_lead_away_from_a_weak_signal():
    wave = lambda p, t: p[0] * jnp.sin(p[2] * t) + p[1] * jnp.cos(p[2] * t)
    times, start = np.linspace(-500, 500, 210_000), np.array([0.02, 0, 2])
    loglik = lambda p, row: -((row[1] - wave(p, row[0])) ** 2) / 2
    reached = jax.jit(lambda heights: ml.mle(loglik, (times, heights), start).loglik)
    for seed in range(12):
        heights = wave(start, times) + np.random.default_rng(seed).normal(size=times.size)
        assert reached(heights) > loglik(start, (times, heights)).sum()
