"""The delta method and profile intervals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy import stats as densities
from models import NORMAL, THREE, counts, exponential, log_rate, logit, negative_binomial, normal, poisson
from numpy.testing import assert_allclose
from scipy import optimize, stats

import mlestat as ml

DATA = counts(dispersion=0.5)
CRITICAL = stats.chi2.isf(0.05, 1)
Y = np.random.default_rng(0).normal(3, 2, 12)
DISPERSED = THREE | {"dispersion": ml.positive(1.0)}


def test_the_estimate_of_a_function_is_the_function_of_the_estimate():
    y = np.abs(Y)
    mean = ml.mle(exponential, y, ml.positive(1.0)).delta(lambda rate: {"mean": 1 / rate, "both": (rate, 2.0)})
    direct = ml.mle(lambda mean, y: exponential(1 / mean, y), y, ml.positive(1.0))
    assert_allclose([mean.params["mean"], mean.se["mean"]], [direct.params, direct.se])
    assert mean.names == ("mean", "both[0]", "both[1]")
    assert mean.se["both"][1] == 0
    assert_allclose(mean.confint(method="profile")["mean"], direct.confint(method="profile"), rtol=1e-6)
    assert_allclose(mean.delta(lambda q: jnp.log(q["mean"])).se, 12**-0.5)


def test_average_marginal_effects_and_predictions_match_statsmodels():
    data = DATA | {"y": 1.0 * (DATA["y"] > 1)}
    fit, want = ml.mle(logit, data, THREE), sm.Logit(data["y"], data["x"]).fit(disp=0)
    chance = lambda p, row: jax.nn.sigmoid(row["x"] @ p["beta"])
    effects = fit.average(lambda p, row: jax.grad(chance, 1)(p, row)["x"][1:])
    assert_allclose(
        [effects.params, effects.se], [want.get_margeff().margeff, want.get_margeff().margeff_se], rtol=1e-6
    )
    predicted, peer = fit.predict(chance, {"x": data["x"][:5]}), want.get_prediction(data["x"][:5])
    assert_allclose([predicted.params, predicted.se], [peer.predicted, peer.se], rtol=1e-6)


def test_an_average_refuses_a_column_with_missing_values():
    fit = ml.mle(poisson, DATA | {"w": np.where(np.arange(400) == 3, np.nan, 1)}, THREE)
    with pytest.raises(ml.InputError, match="row 3"):
        fit.average(lambda p, row: p["beta"][0] * row["w"])


def test_a_zero_gradient_is_reported():
    with pytest.warns(UserWarning, match="gradient of value is zero"):
        square = ml.mle(normal, Y - Y.mean(), NORMAL).delta(lambda p: p["mu"] ** 2)
    assert np.isnan(square.se)
    assert_allclose(square.confint(method="profile"), [0, Y.var() * np.expm1(CRITICAL / 12)], atol=1e-4)


def test_a_culprit_spoils_only_what_depends_on_it():
    y = 1.0 * np.random.default_rng(0).binomial(8, 0.5, 400)
    fit = ml.mle(negative_binomial, DATA | {"y": y}, DISPERSED)
    errors = fit.delta(lambda p: [2 * p["beta"][1], p["dispersion"] + p["beta"][1]]).se
    assert_allclose(errors, [2 * fit.se["beta"][1], np.nan])


def test_profile_limits_of_an_exponential_rate():
    fit = ml.mle(exponential, np.linspace(1, 3, 50), ml.positive(1.0))
    u = fit.confint(method="profile") / 0.5
    assert_allclose([fit.params, fit.se], [0.5, 0.5 / np.sqrt(50)])
    assert_allclose(100 * (u - 1 - np.log(u)), CRITICAL, rtol=1e-6)
    assert u[0] < 1 < u[1]


@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e8])
@pytest.mark.parametrize("rows", [3, 12])
def test_profile_limits_of_a_normal_mean(rows, scale):
    y = scale * Y[:rows]
    reach = y.std() * np.sqrt(np.expm1(CRITICAL / rows))
    assert_allclose(
        ml.mle(normal, y, NORMAL).confint(method="profile")["mu"], y.mean() + reach * np.array([-1, 1]), 1e-5
    )


def test_the_profile_of_a_return_level_equals_that_of_the_reparameterised_model():
    y = stats.genextreme.rvs(-0.15, 10, 2, 50, random_state=1)
    factor = lambda p: p["scale"] * ((-jnp.log(0.99)) ** -p["shape"] - 1) / p["shape"]

    def gev(p, y):
        t = 1 + p["shape"] * (y - p["place"]) / p["scale"]
        return -jnp.log(p["scale"]) - (1 + 1 / p["shape"]) * jnp.log(t) - t ** (-1 / p["shape"])

    fit = ml.mle(gev, y, {"place": 10.0, "scale": ml.positive(2.0), "shape": 0.1})
    for limit in fit.delta(lambda p: p["place"] + factor(p)).confint(method="profile"):

        def cost(q, limit=limit):
            place = limit - float(factor({"scale": q[0], "shape": q[1]}))
            return -max(stats.genextreme.logpdf(y, -q[1], place, q[0]).sum(), -1e9)

        start = [2, optimize.brentq(lambda s, limit=limit: 10 + factor({"scale": 2, "shape": s}) - limit, -0.7, 2.1)]
        best = optimize.minimize(cost, start, method="Nelder-Mead", tol=1e-9).fun
        assert_allclose(2 * (fit.loglik + best), CRITICAL, rtol=1e-4)


def test_profiles_end_at_a_constraint_or_at_infinity():
    rate = ml.mle(lambda rate, y: jax.scipy.special.xlogy(y, rate) - rate, np.zeros(10), ml.positive(1.0))
    assert_allclose(rate.confint(method="profile"), [0, CRITICAL / 20], rtol=1e-5)
    logged = ml.mle(log_rate, np.zeros(10), 0.0, strict=False)
    assert_allclose(logged.confint(method="profile"), [-np.inf, np.log(CRITICAL / 20)], rtol=1e-5)
    bounded = ml.mle(normal, Y, NORMAL | {"mu": ml.bounded(Y.mean(), Y.mean() - 0.1, 100)})
    assert bounded.confint(method="profile")["mu"][0] == Y.mean() - 0.1
    y = np.random.default_rng(3).standard_t(8, 60)
    tails = ml.mle(
        lambda p, y: densities.t.logpdf(y, p["df"], 0, p["s"]), y, {"df": ml.positive(5), "s": ml.positive(1)}
    )
    assert tails.status == "converged"
    assert 2 * (tails.loglik - stats.norm.logpdf(y, 0, np.sqrt(np.mean(y**2))).sum()) < CRITICAL
    assert tails.confint(method="profile")["df"][1] == np.inf


def test_a_profile_ends_at_the_edge_of_the_support():
    y = np.random.default_rng(0).uniform(0, 3, 20)
    fit = ml.mle(lambda top, y: jnp.where(y <= top, -jnp.log(top), -jnp.inf), y, ml.positive(5.0))
    assert_allclose(fit.confint(method="profile"), y.max() * np.exp([0, CRITICAL / 40]), rtol=1e-4)


def test_a_profile_that_levels_off_is_not_followed_into_rounding():
    data = {"x": np.ones((30, 1)), "y": 1.0 * np.random.default_rng(0).binomial(20, 0.1, 30)}
    fit = ml.mle(negative_binomial, data, {"beta": np.zeros(1), "dispersion": ml.positive(1.0)})
    assert fit.status == "converged"
    assert fit.confint(method="profile")["dispersion"][0] == 0


def test_profiles_beside_a_boundary_let_it_go():
    y = 1.0 * np.random.default_rng(0).binomial(5, 0.4, 30)
    data, init = {"x": np.ones((30, 1)), "y": y}, {"beta": np.zeros(1), "dispersion": ml.positive(1.0)}
    fit = ml.mle(negative_binomial, data, init)
    limits = fit.confint(0.999, method="profile")
    assert (fit.status, limits["dispersion"][0]) == ("boundary", 0)
    for name, value in [
        ("beta", limits["beta"][0, 0]),
        ("beta", limits["beta"][0, 1]),
        ("dispersion", limits["dispersion"][1]),
    ]:
        held = ml.mle(negative_binomial, data, init, fixed={name: value})
        assert_allclose(2 * (fit.loglik - held.loglik), stats.chi2.isf(0.001, 1), rtol=1e-4)


def test_a_better_maximum_is_reported():
    y = np.array([-2.0, -1.9, 1.9, 2.0, 2.1])
    fit = ml.mle(lambda place, y: -jnp.log1p((y - place) ** 2), y, -1.8)
    with pytest.raises(ml.EstimationError, match="better maximum"):
        fit.confint(method="profile")


@pytest.mark.parametrize("options", [{"cov": "sandwich"}, {"weights": 1 + DATA["y"], "cov": "observed"}])
def test_ratios_are_refused_where_they_are_not_chi_square(options):
    fit = ml.mle(poisson, DATA, THREE, **options)
    with pytest.raises(ml.InputError, match='method="wald"'):
        fit.confint(method="profile")
    with pytest.raises(ml.InputError, match='method="score"'):
        fit.test({"beta[1]": 0}, method="lr")


def test_profile_and_wald_intervals_cover():
    y = np.random.default_rng(0).exponential(2, 600 * 15)
    fits = ml.mle(exponential, y, ml.positive(1.0), by=np.arange(y.size) // 15)
    for method in ("wald", "profile"):
        low, high = fits.confint(method=method).T
        assert np.mean((low < 0.5) & (high > 0.5)) == pytest.approx(0.95, abs=0.025)


def test_limits_that_are_sought_together_have_the_right_drop():
    random = np.random.default_rng(0)
    x = np.column_stack([np.ones(10_000), random.normal(size=(10_000, 3)), np.arange(10_000) < 4])
    y = random.poisson(np.exp(0.3 * x.sum(axis=1)))
    init = {"beta": ml.bounded(np.zeros(5), -10, 10)}
    fit, best = ml.mle(poisson, {"x": x, "y": y}, init), sm.Poisson(y, x).fit(disp=0).llf
    for j, ends in enumerate(fit.confint(method="profile")["beta"]):
        drops = [best - sm.Poisson(y, np.delete(x, j, 1), offset=end * x[:, j]).fit(disp=0).llf for end in ends]
        assert_allclose(drops, 3.841458821 / 2, rtol=1e-5)
        assert ends[0] < fit.params["beta"][j] < ends[1]


@pytest.mark.parametrize("fixed", [None, {"sigma": 1}])
def test_a_prediction_has_an_error_wherever_it_has_a_value(fixed):
    fit = ml.mle(normal, [3.0, 4.0, 5.0], NORMAL, fixed=fixed)
    root = fit.predict(lambda p, x: jnp.where(x > 0, jnp.sqrt(p["mu"] * x), 0.0), [1.0, -2.0, 0.0])
    assert_allclose(root.se, [fit.se["mu"] / 4, 0, 0])
    assert_allclose(fit.predict(lambda p, x: jnp.log(p["mu"] * x), [1.0, -2.0]).se, [fit.se["mu"] / 4, np.nan])
