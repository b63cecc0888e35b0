import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mlestat as ml

X, NOISE = np.random.default_rng(0).normal(size=(2, 2000))
SHARE = {"mean": 0.0, "share": 0.5}


def share_below_mean(p, y):
    return y - p["mean"], (y < p["mean"]) - p["share"]


def huber(centre, y):
    return jnp.where(abs(y - centre) < 1, y - centre, jnp.sign(y - centre))


def in_a_loop(p, y):
    return y - p["mean"], jax.lax.fori_loop(0, 2, lambda _, total: total + (y < p["mean"]) / 2, 0.0) - p["share"]


def by_rounding(p, y):
    return y - p["mean"], jnp.clip(jnp.ceil(p["mean"] - y), 0, 1) - p["share"]


@pytest.mark.parametrize("conditions", [share_below_mean, in_a_loop, by_rounding])
def test_a_root_among_jumps_has_no_errors_and_names_the_moment(conditions):
    fit = ml.gmm(conditions, X, SHARE)
    assert fit.status == "not_smooth" and "jumps in moment[1] as" in fit.message
    assert_allclose([fit.params["mean"], fit.params["share"]], [X.mean(), np.mean(X.mean() > X)])
    assert np.isnan(list(fit.se.values())).all()


def test_the_bootstrap_gives_the_errors_that_jumps_hide():
    fit = ml.gmm(share_below_mean, X, SHARE)
    replicates = fit.bootstrap(300)
    assert not replicates.failed
    assert replicates.se["share"] == pytest.approx(np.sqrt((0.25 - 0.5 / np.pi) / X.size), rel=0.15)
    for method in ("lr", "score", "s"):
        with pytest.raises(ml.InputError, match="jumps"):
            fit.test({"share": 0.5}, method=method)


def test_jumps_are_found_in_a_stream():
    assert ml.gmm(share_below_mean, ml.Stream(lambda: np.split(X, 2)), SHARE).status == "not_smooth"


@pytest.mark.slow
@pytest.mark.parametrize(("conditions", "init", "is_smooth"), [(share_below_mean, SHARE, False), (huber, 0.0, True)])
def test_jumps_are_told_from_kinks_in_groups_and_under_jit(conditions, init, is_smooth):
    statuses = ml.gmm(conditions, X, init, by=np.arange(X.size) % 16).status
    assert set(statuses) == {"converged" if is_smooth else "not_smooth"}
    assert jax.jit(lambda x: ml.gmm(conditions, x, init).ok)(X) == is_smooth


@pytest.mark.parametrize("weighting", ["iterated", np.diag([1e6, 1.0])])
def test_over_identified_conditions_with_a_jump_are_refused(weighting):
    with pytest.raises(ml.EstimationError, match=r"jumps in moment\[1\] as"):
        ml.gmm(lambda centre, y: (y - centre, (y < centre) - 0.5), X, 0.0, weighting=weighting)


@pytest.mark.parametrize("rows", [15, 2000])
def test_kinks_keep_their_errors(rows):
    y = X[:rows]
    fit = ml.gmm(huber, y, 0.0)
    assert_allclose(fit.se, np.linalg.norm(np.clip(y - fit.params, -1, 1)) / np.sum(abs(y - fit.params) < 1))
    fit = ml.gmm(lambda m, y: abs(0.8 - (y < m)) * (y - m), y, 0.0)
    slopes = abs(0.8 - (y < fit.params))
    assert_allclose(fit.se, np.linalg.norm(slopes * (y - fit.params)) / slopes.sum())


def test_a_threshold_far_from_every_row_keeps_its_errors():
    y = np.random.default_rng(0).poisson(2.5, 2000)
    assert_allclose(ml.gmm(share_below_mean, y, SHARE).se["share"], np.std(y < y.mean()) / np.sqrt(y.size))


def test_comparisons_of_data_and_walls_cost_no_further_reads():
    def reads(loglik):
        count = []
        ml.mle(loglik, ml.Stream(lambda: count.append(1) or [X]), 0.0)
        return len(count)

    plain = lambda m, y: -jnp.cosh(y - m)
    assert reads(lambda m, y: jnp.where(y - m > -50, plain(m, y), -jnp.inf) + (y > 0)) == reads(plain)


@pytest.mark.parametrize("rows", [400, 40_000])
def test_a_threshold_that_also_enters_a_likelihood_smoothly_is_not_smooth(rows):
    x, noise = np.random.default_rng(0).normal(size=(2, rows))
    loglik = lambda p, row: -((row[0] - p["at"]) ** 2 + (row[1] - p["step"] * (row[0] > p["at"])) ** 2) / 2
    fit = ml.mle(loglik, (x, (x > 0) + noise), {"at": 0.3, "step": 0.5})
    assert fit.status == "not_smooth" and np.isnan(fit.se["at"])


def test_a_likelihood_with_a_continuous_switch_keeps_its_errors():
    fit = ml.mle(lambda m, y: -jnp.where(abs(y - m) < 1, (y - m) ** 2 / 2, abs(y - m) - 0.5), X, 0.0, cov="sandwich")
    assert_allclose(fit.se, ml.gmm(huber, X, 0.0).se, rtol=1e-6)


def test_a_closed_form_mean_with_jumps_is_not_smooth():
    fit = ml.moments(lambda y: y, lambda m: m + jnp.mean(m > NOISE) / 10, X, 0.0, strict=False)
    assert fit.status == "not_smooth"


@pytest.mark.slow
def test_a_moving_edge_under_the_integral_is_named():
    mean = ml.integrated(lambda edge, x: jnp.where(x > edge, -((x - edge) ** 2) / 2, -jnp.inf), ml.Support.real)
    with pytest.raises(ml.EstimationError, match="edge moves"):
        ml.moments(lambda x: x, mean, 2 + abs(X), 1.9)
