"""Faults that were found by using the package."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.discrete.conditional_models import ConditionalLogit

import mlestat as ml

NOISE = np.random.default_rng(0).normal(size=280)


def test_a_simulated_mean_that_jumps_fails_inside_jax_too():
    stepped = ml.simulated(lambda key, m: m + (m + jax.random.uniform(key) > 0.5), 1000)
    assert not jax.jit(lambda y: ml.moments(lambda y: y, stepped, y, 0.1).ok)(NOISE > 0)


def test_a_discrete_simulator_is_named_as_the_cause():
    with pytest.raises(ml.InputError, match="jumps"):
        ml.moments(lambda y: y, ml.simulated(lambda key, m: m + jax.random.normal(key) > 0, 1000), NOISE > 0, 0.3)


def test_a_wald_test_on_an_edge_needs_the_other_parameters_identified():
    fit = ml.families.von_mises.fit(2 * NOISE)
    with pytest.raises(ml.InputError, match="not_identified in loc"):
        fit.test({"kappa": 0})


def test_an_angle_is_tested_modulo_a_turn():
    fit = pickle.loads(pickle.dumps(ml.families.von_mises.fit(np.pi + NOISE)))
    loc, se = fit.params["loc"], fit.se["loc"]
    for turn in (-2 * np.pi, 0, 2 * np.pi):
        assert_allclose(fit.test({"loc": loc + turn + 2 * se}).statistic, 4)


def test_a_simulator_must_use_its_key():
    draw = lambda key, mean, n=1: mean + NOISE[:n]
    with pytest.raises(ml.InputError, match="its key"):
        ml.study(draw, jnp.mean, 0.0, n=10)
    with pytest.raises(ml.InputError, match="its key"):
        ml.moments(lambda y: y, ml.simulated(draw), NOISE, 0.0)
    with pytest.raises(ml.InputError, match="its key"):
        ml.families.normal.fit(NOISE).bootstrap(simulate=lambda key, p, row: p["mean"] + NOISE[0])


def test_a_study_explains_what_cannot_be_traced():
    with pytest.raises(ml.InputError, match=r"jax\.numpy"):
        ml.study(lambda key, mean, n: mean + jax.random.normal(key, (n,)), np.median, 0.0, n=10)


def test_predictions_need_the_coding_of_the_fit():
    frame = {"y": NOISE[:5], "age": NOISE[5:10]}
    data, index = ml.design(frame, y="y", x="center(age)"), lambda beta, row: row["x"] @ beta
    fit = ml.mle(lambda beta, row: -((row["y"] - index(beta, row)) ** 2), data, data.zeros("x"))
    with pytest.raises(ml.InputError, match="centres"):
        fit.predict(index, ml.design({"age": [1.0, 2.0]}, x="center(age)"))
    assert_allclose(fit.predict(index, ml.design(frame, x="center(age)")).params, data["x"] @ fit.params)


@pytest.mark.parametrize(("f", "y"), [(jnp.tanh, 1.0), (jnp.square, 0.0)])
def test_no_inverse_at_an_asymptote_or_a_fold(f, y):
    with pytest.raises(ml.InputError, match="singular"):
        ml.inverse(f, 0.5)(y)


def test_the_table_of_groups_keeps_a_caution():
    x = stats.genpareto(-0.7).ppf((np.arange(100) + 0.5) / 100)
    assert "-1/2 or less" in " ".join(ml.families.gpd.fit(x, by=np.zeros(100)).summary().notes)


def test_a_family_pickles_and_refuses_a_seed_for_a_key():
    assert pickle.loads(pickle.dumps(ml.families.gev)) is ml.families.gev
    with pytest.raises(ml.InputError, match="random key"):
        ml.families.poisson.sample(0, {"rate": 1.0}, 3)


def test_an_unavailable_choice_may_have_a_utility_of_minus_infinity_before_it_is_scaled():
    random = np.random.default_rng(0)
    x, is_open = random.normal(size=(500, 3)), np.c_[np.ones((500, 2), bool), random.random(500) < 0.7]
    y = np.argmax(np.where(is_open, x + random.gumbel(size=x.shape), -np.inf), axis=1)
    by_scale = lambda scale, row: jax.nn.log_softmax(jnp.where(row[1], row[0], -jnp.inf) / scale)[row[2]]
    fit = ml.mle(by_scale, (x, is_open, y), ml.positive(1.0))
    chosen = (y[:, None] == np.arange(3))[is_open]
    peer = ConditionalLogit(1.0 * chosen, x[is_open], groups=np.nonzero(is_open)[0]).fit(method="newton")
    assert_allclose([1 / fit.params, fit.se / fit.params**2], [*peer.params, *peer.bse], rtol=1e-5)
