from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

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


@jax.custom_jvp
def is_positive(gap):
    return 1.0 * (gap > 0)


is_positive.defjvp(lambda gap, _: (is_positive(*gap), 0.0))


def spelled(below):
    return lambda p, y: (y - p["mean"], below(y, p["mean"]) - p["share"])


SPELLINGS = [
    spelled(lambda y, m: 1 - jnp.digitize(y, m[None])),
    spelled(lambda y, m: 1 - jnp.searchsorted(m[None], y)),
    spelled(lambda y, m: jnp.signbit(y - m)),
    spelled(lambda y, m: jnp.argsort(jnp.array([m, y]))[0]),
    spelled(lambda y, m: jnp.minimum(y, m) == y),
    spelled(lambda y, m: (1 - (y - m) / abs(y - m)) / 2),
    spelled(lambda y, m: is_positive(m - y)),
    spelled(lambda y, m: jax.lax.fori_loop(0, 1, lambda _, __: is_positive(m - y), 0.0)),
]


@pytest.mark.parametrize("conditions", [share_below_mean, in_a_loop, by_rounding, *SPELLINGS])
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


@pytest.mark.parametrize(("step", "status"), [(lambda gap: gap > 0, "not_smooth"), (partial(huber, 0), "converged")])
def test_jumps_are_found_without_a_dense_hessian(step, status):
    random, count = np.random.default_rng(0), 3001
    x, pairs = random.normal(size=20_000), random.integers(count, size=(20_000, 2))
    data = {"x": x, "pair": pairs, "y": step(x) + random.normal(size=x.size)}

    def loglik(p, row):
        gap = row["x"] - p["at"]
        return -(gap**2 + (row["y"] - step(gap) - p["skill"][row["pair"]].sum()) ** 2) / 2

    fit = ml.mle(loglik, data, {"at": 0.3, "skill": np.zeros(count)})
    assert fit.status == status
    assert np.isnan(fit.delta(lambda p: p["at"]).se) == (status == "not_smooth")


def test_a_likelihood_with_a_continuous_switch_keeps_its_errors():
    fit = ml.mle(lambda m, y: -jnp.where(abs(y - m) < 1, (y - m) ** 2 / 2, abs(y - m) - 0.5), X, 0.0, cov="sandwich")
    assert_allclose(fit.se, ml.gmm(huber, X, 0.0).se, rtol=1e-6)


@pytest.mark.parametrize("penalty", [-1e3, -1e10])
def test_a_penalty_beyond_the_support_is_no_jump(penalty):
    def gev(p, y):
        t = 1 + p[2] * (y - p[0]) / p[1]
        inside = jnp.where(t > 0, t, 1.0)
        return jnp.where(t > 0, -jnp.log(p[1]) - (1 + 1 / p[2]) * jnp.log(inside) - inside ** (-1 / p[2]), penalty)

    assert_has_plain_errors(
        gev, stats.genextreme.rvs(0.15, size=50, random_state=np.random.default_rng(0)), [0, 1.5, 0.05]
    )


def test_cut_points_that_cross_make_no_jump():
    def ordered(cuts, y):
        return jnp.log(jnp.diff(jax.nn.sigmoid(cuts[jnp.argsort(cuts)]), prepend=0.0, append=1.0)[y])

    assert_has_plain_errors(ordered, np.repeat([0, 1, 2], [500, 3, 500]), [-1.0, 1.0])


@pytest.mark.parametrize("floor", [1e-4, 1e-10, 1e-15])
def test_a_steep_fall_to_a_floor_is_no_jump(floor):
    def linear_probability(p, row):
        chance = p[0] + p[1] * row[0]
        chance = jnp.where(chance < floor, floor, jnp.where(chance > 1 - floor, 1 - floor, chance))
        return row[1] * jnp.log(chance) + (1 - row[1]) * jnp.log1p(-chance)

    rng = np.random.default_rng(9)
    x = rng.uniform(-1, 1, 50)
    assert_has_plain_errors(linear_probability, np.c_[x, rng.random(50) < 0.5 + 0.2 * x], [0.5, 0.0])


def assert_has_plain_errors(loglik, rows, start):
    fit = ml.mle(loglik, rows, np.array(start))
    hessian = jax.jit(jax.hessian(lambda p: jax.vmap(loglik, (None, 0))(p, rows).sum()))(fit.params)
    assert fit.status == "converged"
    assert_allclose(fit.cov, np.linalg.inv(-hessian), rtol=1e-5)


def test_a_closed_form_mean_with_jumps_is_not_smooth():
    fit = ml.moments(lambda y: y, lambda m: m + jnp.mean(m > NOISE) / 10, X, 0.0, strict=False)
    assert fit.status == "not_smooth"


@pytest.mark.slow
def test_a_moving_edge_under_the_integral_is_named():
    mean = ml.integrated(lambda edge, x: jnp.where(x > edge, -((x - edge) ** 2) / 2, -jnp.inf), ml.Support.real)
    with pytest.raises(ml.EstimationError, match="edge moves"):
        ml.moments(lambda x: x, mean, 2 + abs(X), 1.9)


@pytest.mark.slow
def test_a_moving_edge_whose_slope_is_only_rounding_is_named():
    mean = ml.integrated(lambda p, x: jnp.where(x > p[0], (p[0] - x) / p[1], -jnp.inf), ml.Support.real)
    x = 1 + np.random.default_rng(0).exponential(2, 400)
    with pytest.raises(ml.EstimationError, match="edge moves"):
        ml.moments(lambda x: (x, x * x), mean, x, (0.0, ml.positive(1.0)))
