"""Fits with no dense Hessian and no table to concentrate out, optax as a first stage, and the limits."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlestat as ml
from mlestat.estimators import routes

PLAYERS = 80
START = {"skill": np.zeros(PLAYERS), "beta": np.zeros(2)}
ANCHOR = {"skill[0]": 0}


def match(p, row):
    index = p["skill"][row["home"]] - p["skill"][row["away"]] + row["x"] @ p["beta"]
    return row["y"] * index - jnp.logaddexp(0, index)


@pytest.fixture
def without_hessian(monkeypatch):
    monkeypatch.setattr(routes, "MOST_DENSE", 60)


@pytest.fixture(scope="module")
def data():
    random, rows = np.random.default_rng(0), 4000
    (home, away), skill = random.integers(PLAYERS, size=(2, rows)), random.normal(size=PLAYERS) / 2
    x = random.normal(size=(rows, 2)) * [1e-4, 1e4]
    y = random.logistic(size=rows) < skill[home] - skill[away] + x @ [5e3, 5e-5]
    return {"home": home, "away": away, "x": x, "y": 1.0 * y}


def by_statsmodels(data, **options):
    design = np.hstack([(np.eye(PLAYERS)[data["home"]] - np.eye(PLAYERS)[data["away"]])[:, 1:], data["x"]])
    return sm.Logit(data["y"], design).fit(disp=0, **options)


@pytest.mark.parametrize("cov, theirs", [("observed", "nonrobust"), ("sandwich", "HC0")])
def test_products_give_the_maximum_and_errors_on_demand(without_hessian, data, cov, theirs):
    fit, peer = ml.mle(match, data, START, fixed=ANCHOR, cov=cov), by_statsmodels(data, cov_type=theirs)
    assert fit.status == "converged"
    assert_allclose(np.append(fit.params["skill"][1:], fit.params["beta"]), peer.params, rtol=1e-6)
    assert_allclose(fit.loglik, peer.llf, rtol=1e-12)
    chosen = fit.delta(lambda p: jnp.append(p["skill"][-9:], p["beta"]))
    assert_allclose(chosen.cov, peer.cov_params()[-11:, -11:], rtol=1e-6)
    assert_allclose(fit.test({"skill[1]": 0}).statistic, peer.tvalues[0] ** 2, rtol=1e-6)
    assert fit.delta(lambda p: p["skill"][0]).se == 0
    assert "on demand" in str(fit) and str(pickle.loads(pickle.dumps(fit))) == str(fit)
    with pytest.raises(ml.InputError, match=r"82 equations.*delta"):
        _ = fit.se


def test_products_keep_the_meaning_of_each_status(without_hessian, data):
    fit = ml.mle(match, data, START, strict=False)
    assert fit.status == "not_identified" and fit.culprits == fit.names[:PLAYERS]
    unbeaten = np.where(data["home"] == 5, 1.0, np.where(data["away"] == 5, 0.0, data["y"]))
    fit = ml.mle(match, data | {"y": unbeaten}, START, fixed=ANCHOR, strict=False)
    assert fit.status == "no_maximum" and fit.culprits == ("skill[5]",) and "goes to +infinity" in fit.message
    with pytest.raises(ml.InputError, match="needs an estimate"):
        fit.delta(lambda p: p["beta"])
    with pytest.raises(ml.InputError, match="the index 80 from column 'home'"):
        ml.mle(match, data | {"home": data["home"] + 1}, START)

    start = START | {"beta": ml.bounded(-np.ones(2) * [1, 1e-5], -np.inf, [0, np.inf])}
    fit, held = ml.mle(match, data, start, fixed=ANCHOR), by_statsmodels(data | {"x": data["x"][:, 1:]})
    assert fit.status == "boundary" and fit.culprits == ("beta[0]",) and fit.params["beta"][0] == 0
    assert_allclose(fit.delta(lambda p: p["beta"][1]).se, held.bse[-1], rtol=1e-6)


def test_products_certify_trends_in_calendar_years(without_hessian):
    unit, year = np.arange(500) % 100, 2015.0 + np.arange(500) // 100
    y = np.random.default_rng(0).normal(size=500)
    loglik = lambda p, row: norm.logpdf(row[2], p["level"][row[0]] + p["trend"][row[0]] * row[1], p["sigma"])
    fit = ml.mle(loglik, (unit, year, y), {"level": np.zeros(100), "trend": np.zeros(100), "sigma": ml.positive(1.0)})
    assert_allclose(fit.params["trend"], np.polyfit(np.arange(5), y.reshape(5, 100), 1)[0], atol=1e-7)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_dense_hessian_of_a_large_table_is_summed_by_levels(is_streamed):
    random, players, rows = np.random.default_rng(1), 160, 14_000
    (home, away), x = random.integers(players, size=(2, rows)), random.normal(size=(rows, 2))
    data = {"home": home, "away": away, "x": x, "y": 1.0 * (random.logistic(size=rows) < (home - away) / players)}
    start = {"skill": np.zeros(players), "beta": np.zeros(2)}
    fit = ml.mle(match, ml.Stream(lambda: [data]) if is_streamed else data, start, fixed=ANCHOR)
    peer = sm.Logit(data["y"], np.c_[(np.eye(players)[home] - np.eye(players)[away])[:, 1:], x]).fit(disp=0)
    assert_allclose(np.append(fit.params["skill"][1:], fit.params["beta"]), peer.params, atol=1e-7)
    assert_allclose(fit.cov[1:, 1:], peer.cov_params(), atol=1e-8)


def test_a_wide_design_has_its_maximum_or_its_cause(monkeypatch):
    monkeypatch.setattr("mlestat.engine.rows._LONG_WORK", 0)  # so that gradients take the place of Hessians
    random = np.random.default_rng(2)
    x = random.normal(size=(3000, 160))
    y = 1.0 * (random.logistic(size=3000) < x[:, :20].sum(axis=1) / 4)
    loglik = lambda beta, row: row[1] * (row[0] @ beta) - jnp.logaddexp(0, row[0] @ beta)
    fit, peer = ml.mle(loglik, (x, y), np.zeros(160)), sm.Logit(y, x).fit(disp=0)
    assert_allclose([fit.params, fit.se], [peer.params, peer.bse], atol=1e-8)
    x[:, 5] = y * (x[:, 5] > 2)
    separated = ml.mle(loglik, (x, y), np.zeros(160), strict=False)
    assert (separated.status, separated.culprits) == ("no_maximum", ("theta[5]",))


def test_products_leave_a_saddle(without_hessian):
    loglik = lambda p, y: -((p[0] ** 2 - y) ** 2) - jnp.sum(p[1:] ** 2)
    fit = ml.mle(loglik, [3.0, 5.0], np.zeros(70))
    assert fit.status == "converged" and abs(fit.params[0]) == pytest.approx(2)


def test_a_penalised_table_is_too_large_for_a_hessian_and_has_its_closed_form():
    count, random = 20_000, np.random.default_rng(1)
    group = random.integers(count, size=100_000)
    y = random.normal(size=count)[group] + random.normal(size=group.size)
    loglik = lambda p, row: norm.logpdf(row["y"], p["alpha"][row["group"]], p["sigma"])
    start = {"alpha": np.zeros(count), "sigma": ml.positive(1.0)}
    fit = ml.mle(loglik, {"y": y, "group": group}, start, penalty=lambda p: p["alpha"] @ p["alpha"] / 2)
    sizes, variance = np.bincount(group, minlength=count), fit.params["sigma"] ** 2
    assert_allclose(fit.params["alpha"], np.bincount(group, y, count) / (sizes + variance), atol=1e-8)
    assert_allclose(variance, np.mean((y - fit.params["alpha"][group]) ** 2), rtol=1e-9)
    crossed = 2 * fit.params["alpha"] / variance**0.5
    information = 2 * y.size / variance - np.sum(crossed**2 / (sizes / variance + 1))
    assert_allclose(fit.delta(lambda p: p["sigma"]).se, information**-0.5, rtol=1e-7)


@pytest.mark.parametrize("solver", [optax.lbfgs(), optax.adam(0.1), optax.sgd(1e9)], ids=["lbfgs", "adam", "diverging"])
def test_newton_finishes_whatever_the_first_stage_does(solver):
    sample = np.random.default_rng(2).normal(3, 2, 200)
    loglik = lambda p, y: norm.logpdf(y, p["mean"], p["sd"])
    fit = ml.mle(loglik, sample, {"mean": 0.0, "sd": ml.positive(1.0)}, solver=solver)
    assert fit.status == "converged"
    assert_allclose([fit.params["mean"], fit.se["mean"]], [sample.mean(), sample.std() / 200**0.5], rtol=1e-7)


def test_the_first_stage_decides_where_newton_starts():
    loglik = lambda p, y: 3 * jnp.cos(p) - (p - y) ** 2 / 20
    assert ml.mle(loglik, [2 * np.pi] * 2, 0.0).params < 1
    assert ml.mle(loglik, [2 * np.pi] * 2, 0.0, solver=optax.adam(6.0)).params == pytest.approx(2 * np.pi)


@pytest.mark.slow
def test_a_first_stage_hides_no_runaway_and_serves_large_fits(without_hessian, data):
    separated = {"x": np.array([-2.0, -1, 1, 2]), "y": np.array([-1.0, -1, 1, 1])}
    loglik = lambda slope, row: jax.nn.log_sigmoid(row["y"] * row["x"] * slope)
    assert ml.mle(loglik, separated, 0.0, solver=optax.lbfgs(), strict=False).status == "no_maximum"
    fit = ml.mle(match, data, START, fixed=ANCHOR, solver=optax.adam(0.1))
    assert_allclose(fit.params["beta"], by_statsmodels(data).params[-2:], rtol=1e-6)


@pytest.mark.parametrize("options", [{"solver": "bfgs"}, {"solver": optax.adam}, {"solver": optax.sgd(1), "by": "y"}])
def test_a_solver_that_cannot_be_used_is_refused(data, options):
    with pytest.raises(ml.InputError, match="solver"):
        ml.mle(match, data, START, **options)


def test_what_cannot_fit_is_refused_with_its_size(data):
    start = START | {"skill": np.zeros(999_998)}
    for options in ({"by": "y"}, {"starts": 3}, {"cov": ml.hac(2)}):
        with pytest.raises(ml.InputError, match=r"1,000,000 x 1,000,000 \(8,000.0 GB\).*ml.mle avoids it"):
            ml.mle(match, data, start, **options)
    with pytest.raises(ml.InputError, match=r"8,000.0 GB.*ml.Stream"):
        ml.mle(match, ml.Stream(lambda: iter([data])), start)
    with pytest.raises(ml.InputError, match=r"Firth.*GB"):
        ml.mle(match, data, start, penalty="firth")
    with pytest.raises(ml.InputError, match=r"8,000.0 GB"):
        ml.gmm(lambda p, row: p["skill"] - row["y"], data, start)
    with pytest.raises(ml.InputError, match=r"8,000.0 GB"):
        ml.moments(lambda row: row["y"] * jnp.ones(10**6), lambda p: jnp.append(p["skill"], p["beta"]), data, start)


def test_an_optimiser_with_two_sets_of_parameters_is_refused():
    with pytest.raises(ml.InputError, match="lookahead"):
        ml.mle(lambda m, y: -((y - m) ** 2), [1.0, 2.0], 0.0, solver=optax.lookahead(optax.sgd(0.1), 5, 0.5))
