from functools import partial

import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from linearmodels.iv import IV2SLS, IVGMM
from models import THREE, instruments, linear_iv, take, with_constant
from numpy.testing import assert_allclose
from scipy import optimize, stats

import mlestat as ml

DATA = instruments()
X, Z, Y = DATA["x"], DATA["z"], DATA["y"]
TWO_STAGE = np.linalg.inv(Z.T @ Z)


def peer(estimator, **options):
    return estimator(Y, X[:, [0, 2]], X[:, 1], Z[:, 2:], **options)


def in_our_order(values):
    return np.asarray(values)[[0, 2, 1]]


def spread(beta, groups=None, lags=0, centred=True):
    moments = Z * (Y - X @ beta)[:, None]
    moments = moments - centred * moments.mean(axis=0)
    if groups is not None:
        totals = np.array([moments[groups == g].sum(axis=0) for g in np.unique(groups)])
        return totals.T @ totals * len(totals) / (len(totals) - 1)
    distance = np.abs(np.subtract.outer(*[np.arange(len(Y))] * 2))
    return moments.T @ np.maximum(1 - distance / (lags + 1), 0) @ moments


def updated_criterion(beta, **options):
    total = Z.T @ (Y - X @ beta)
    return total @ np.linalg.solve(spread(beta, **options), total)


def test_one_step_is_two_stage_least_squares_with_the_full_sandwich():
    fit, want = ml.gmm(linear_iv, DATA, THREE, weighting=TWO_STAGE), peer(IV2SLS).fit()
    assert_allclose(fit.params["beta"], in_our_order(want.params), rtol=1e-10)
    assert_allclose(fit.se["beta"], in_our_order(want.std_errors), rtol=1e-9)


@pytest.mark.parametrize(("weighting", "steps"), [("two_step", 2), ("iterated", 100)])
@pytest.mark.parametrize("centred", [True, False])
def test_efficient_fits_match_linearmodels(weighting, steps, centred):
    fit = ml.gmm(linear_iv, DATA, THREE, weighting=weighting, first_weight=TWO_STAGE, centered=centred)
    want = peer(IVGMM, center=centred).fit(iter_limit=steps, tol=1e-20)
    assert_allclose(fit.params["beta"], in_our_order(want.params), rtol=1e-7)
    assert_allclose(fit.j_test().statistic, want.j_stat.stat, rtol=1e-6)
    weight = np.linalg.inv(spread(fit.params["beta"], centred=centred))
    assert_allclose(fit.cov, np.linalg.inv(X.T @ Z @ weight @ Z.T @ X), rtol=1e-8)
    assert fit.j_test().df == 2
    assert "J test" in str(fit)


GROUPS = np.arange(len(Y)) % 40


@pytest.mark.parametrize(
    ("cov", "options"), [("sandwich", {}), (ml.cluster(GROUPS), {"groups": GROUPS}), (ml.hac(3), {"lags": 3})]
)
def test_continuous_updating_reaches_the_minimum_under_each_covariance(cov, options):
    fit = ml.gmm(linear_iv, DATA, THREE, weighting="cue", cov=cov)
    want = optimize.minimize(lambda beta: updated_criterion(beta, **options), [1, 2, -1], tol=1e-10)
    assert_allclose(fit.params["beta"], want.x, atol=1e-6)
    assert_allclose(fit.j_test().statistic, want.fun, rtol=1e-8)


def test_nonlinear_conditions_on_a_stream_take_few_reads():
    data, reads = instruments(20_000), []
    conditions = lambda p, row: linear_iv({"beta": jnp.sinh(p["beta"])}, row)
    fit = ml.gmm(conditions, ml.Stream(lambda: reads.append(1) or [data]), THREE)
    want = IVGMM(data["y"], data["x"][:, [0, 2]], data["x"][:, 1], data["z"][:, 2:], center=True).fit(
        iter_limit=9, tol=1e-20
    )
    assert_allclose(np.sinh(fit.params["beta"]), in_our_order(want.params), rtol=1e-8)
    assert len(reads) <= 16


def test_clustered_weighting_is_a_fixed_point():
    beta = ml.gmm(linear_iv, DATA, THREE, cov=ml.cluster(GROUPS)).params["beta"]
    projection = X.T @ Z @ np.linalg.inv(spread(beta, GROUPS)) @ Z.T
    assert_allclose(beta, np.linalg.solve(projection @ X, projection @ Y), rtol=1e-7)


def test_raw_years_as_instruments_give_the_fit_of_centred_ones():
    random = np.random.default_rng(1)
    year = np.tile(np.arange(1990.0, 2021), 10)
    t = (year - 2005) / 10
    x = with_constant(t + t**2 + random.normal(size=t.size))
    data, init = {"x": x, "y": x @ [1, 2] + random.normal(size=t.size)}, {"beta": np.zeros(2)}
    raw, scaled = (ml.gmm(linear_iv, data | {"z": with_constant(s, s**2)}, init) for s in (year, t))
    assert_allclose(raw.params["beta"], scaled.params["beta"], rtol=1e-7)
    assert_allclose(raw.cov, scaled.cov, rtol=1e-6)
    assert_allclose(raw.j_test().statistic, scaled.j_test().statistic, rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_units_of_moments_and_parameters_do_not_matter(scale):
    plain = ml.gmm(linear_iv, DATA, THREE)
    fit = ml.gmm(linear_iv, {"x": X * [1, scale, 1], "z": Z * [1, 1, 1 / scale, 1, scale], "y": Y}, THREE)
    assert_allclose(fit.params["beta"] * [1, scale, 1], plain.params["beta"], rtol=1e-7)
    assert_allclose(fit.se["beta"] * [1, scale, 1], plain.se["beta"], rtol=1e-7)


def test_an_inefficient_weight_gets_the_sandwich_and_no_j():
    x, y = np.random.default_rng(0).normal(size=(2, 400)) * [[1], [10]]
    fit = ml.gmm(lambda m, row: [row["x"] - m, row["y"] - m], {"x": x, "y": y}, 0.0, weighting=np.eye(2))
    assert_allclose(fit.se, np.std((x + y) / 2) / 20)
    assert "J test" not in str(fit)
    with pytest.raises(ml.InputError, match="not chi-square"):
        fit.j_test()
    with pytest.raises(ml.InputError, match="not the efficient"):
        fit.test({"theta": 0}, method="lr")


def test_stacked_equations_need_no_inverse_of_the_moment_covariance():
    x, y = np.random.default_rng(0).normal([[5], [2]], size=(2, 200))
    stacked = lambda p, row: {"x": row[0] - p["a"], "y": row[1] - p["b"], "ratio": p["a"] - p["ratio"] * p["b"]}
    fit = ml.gmm(stacked, (x, y), {"a": 0.0, "b": 1.0, "ratio": 1.0})
    ratio = x.mean() / y.mean()
    assert_allclose(fit.params["ratio"], ratio)
    assert_allclose(fit.se["ratio"], np.std(x - ratio * y) / y.mean() / np.sqrt(200))


def test_redundant_moments_are_named():
    z = np.column_stack([Z[:, :4], 1e6 * (Z[:, 1] - Z[:, 3])])
    with pytest.raises(ml.InputError, match=r"singular in moment\[1\], moment\[3\] and moment\[4\]"):
        ml.gmm(linear_iv, DATA | {"z": z}, THREE)
    with pytest.raises(ml.InputError, match="too few rows or clusters"):
        ml.gmm(linear_iv, DATA, THREE, cov=ml.cluster(GROUPS % 4))


def test_collinear_regressors_are_not_identified():
    fit = ml.gmm(linear_iv, DATA | {"x": X[:, [0, 1, 1]]}, THREE, strict=False)
    assert (fit.status, fit.culprits) == ("not_identified", ("beta[1]", "beta[2]"))


@pytest.mark.parametrize("extra", [False, True])
def test_a_group_of_zero_counts_has_no_root(extra):
    random = np.random.default_rng(0)
    x = with_constant(np.arange(200) < 30)
    z = np.column_stack([x, *[random.normal(size=200)] * extra])
    data = {"x": x, "z": z, "y": random.poisson(3, 200) * (1 - x[:, 1])}
    conditions = lambda beta, row: row["z"] * (row["y"] - jnp.exp(row["x"] @ beta))
    fit = ml.gmm(conditions, data, np.zeros(2), strict=False)
    assert not fit.ok
    assert "theta[1]" in fit.culprits


@pytest.mark.parametrize("weighting", ["iterated", "cue"])
def test_frequencies_equal_repeated_rows_and_weights_have_no_scale(weighting):
    repeats = np.random.default_rng(0).integers(0, 4, len(Y))
    fit = lambda data, **options: ml.gmm(linear_iv, data, THREE, weighting=weighting, **options)
    for one, other in [
        (fit(DATA, frequencies=repeats), fit(take(DATA, np.repeat(np.arange(len(Y)), repeats)))),
        (fit(DATA, weights=repeats), fit(DATA, weights=1e6 * repeats)),
    ]:
        assert_allclose(one.params["beta"], other.params["beta"], rtol=1e-7)
        assert_allclose(one.cov, other.cov, rtol=1e-6)
        assert_allclose(one.j_test().statistic, other.j_test().statistic, rtol=1e-6)


@pytest.mark.slow
def test_misspecified_errors_match_the_spread_of_estimates_with_an_invalid_instrument():
    data = instruments(400 * 600, invalid=3.0)
    many = ml.gmm(linear_iv, data, THREE, by=np.arange(400 * 600) // 600)
    actual = many.params["beta"][:, 1].std()
    robust = ml.gmm(linear_iv, take(data, slice(6000)), THREE, cov="misspecified").se["beta"][1] * np.sqrt(10)
    assert many.se["beta"][:, 1].mean() < 0.75 * actual
    assert robust == pytest.approx(actual, rel=0.12)


def test_misspecified_clustered_errors_match_differences_in_cluster_counts():
    data, groups = instruments(240, invalid=2.0), np.arange(240) // 8
    z, x, y = data["z"], data["x"], data["y"]

    def estimate(copies):
        beta, w = np.zeros(3), copies[groups]
        for _ in range(300):
            moments = z * (y - x @ beta)[:, None]
            totals = (moments - np.average(moments, axis=0, weights=w)).reshape(30, 8, 5).sum(axis=1)
            projection = (x.T * w) @ z @ np.linalg.inv((totals.T * copies) @ totals) @ (z.T * w)
            beta = np.linalg.solve(projection @ x, projection @ y)
        return beta

    slopes = np.array([(estimate(1 + step) - estimate(1 - step)) / 2e-5 for step in 1e-5 * np.eye(30)])
    fit = ml.gmm(linear_iv, data, THREE, cov=ml.cluster(groups)).with_cov("misspecified")
    assert_allclose(fit.cov, slopes.T @ slopes * 30 / 29, rtol=1e-4)


def test_distance_score_and_wald_tests_coincide_for_linear_moments():
    fit, null = ml.gmm(linear_iv, DATA, THREE), {"beta[1]": 1.9, "beta[2]": -1}
    wald = fit.test(null)
    assert_allclose(fit.test(null, method="lr").statistic, wald.statistic, rtol=1e-6)
    assert_allclose(fit.test(null, method="score").statistic, wald.statistic, rtol=0.1)
    assert_allclose(fit.confint(method="profile")["beta"], fit.confint()["beta"], rtol=1e-6)


def test_the_s_set_ends_where_the_profiled_criterion_is_critical():
    ((low, high),) = ml.gmm(linear_iv, DATA, THREE).confidence_set("beta[1]")
    for end in (low, high):
        best = optimize.minimize(lambda rest, end=end: updated_criterion([rest[0], end, rest[1]]), [1, -1]).fun
        assert_allclose(best, stats.chi2.isf(0.05, 3), rtol=1e-6)


def test_the_s_set_is_endless_with_irrelevant_instruments():
    pieces = ml.gmm(linear_iv, instruments(strength=0.0), THREE).confidence_set("beta[1]")
    assert (pieces[0][0], pieces[-1][1]) == (-np.inf, np.inf)


def test_j_and_s_tests_have_their_size():
    strong = ml.gmm(linear_iv, instruments(400 * 600), THREE, by=np.arange(400 * 600) // 600)
    assert np.mean(strong.j_test().pvalue < 0.1) == pytest.approx(0.1, abs=0.04)
    truth = {"beta": [1.0, 2.0, -1.0]}
    weak = (ml.gmm(linear_iv, instruments(300, seed, 0.1), THREE, weighting=np.eye(5)) for seed in range(200))
    assert np.mean([fit.test(truth, method="s").pvalue < 0.1 for fit in weak]) == pytest.approx(0.1, abs=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weighting": "best"}, "weighting must be"),
        ({"weighting": np.eye(2)}, "5 by 5"),
        ({"weighting": -np.eye(5)}, "no negative eigenvalue"),
        ({"weighting": np.eye(5), "first_weight": np.eye(5)}, "no use"),
        ({"cov": "observed"}, "no likelihood"),
        ({"weighting": np.full((Z.shape[1],) * 2, np.nan)}, "missing values"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(options, message):
    with pytest.raises(ml.InputError, match=message):
        ml.gmm(linear_iv, DATA, THREE, **options)


def test_too_few_moments_and_rows_that_are_not_finite_are_refused():
    with pytest.raises(ml.InputError, match="2 moments cannot determine 3"):
        ml.gmm(linear_iv, DATA | {"z": Z[:, :2]}, THREE)
    with pytest.raises(ml.InputError, match="row 2"):
        ml.gmm(lambda m, y: jnp.log(y) - m, [1.0, 2.0, -1.0], 0.0)


@pytest.mark.parametrize("seed", range(4))
def test_dummies_for_some_clusters_give_the_fit_with_their_means_taken_off(seed):
    data, dummies = instruments(seed=seed), np.eye(40)[GROUPS, :3]
    wide = data | {key: np.column_stack([data[key], dummies]) for key in "xz"}
    fit = ml.gmm(linear_iv, wide, {"beta": np.zeros(6)}, cov=ml.cluster(GROUPS))
    within = {key: values - dummies @ np.linalg.lstsq(dummies, values)[0] for key, values in data.items()}
    want = ml.gmm(linear_iv, within, THREE, cov=ml.cluster(GROUPS))
    assert_allclose(fit.params["beta"][:3], want.params["beta"], rtol=1e-5)
    assert_allclose(fit.se["beta"][:3], want.se["beta"], rtol=1e-5)
    assert_allclose(fit.j_test().statistic, want.j_test().statistic, rtol=1e-4)


@pytest.mark.parametrize("origin", [100, 2005])
def test_an_identity_weight_copes_with_years_and_their_squares(origin):
    year = origin + np.random.default_rng(0).integers(-15, 15, len(Y))
    x, z = (np.column_stack([part, year, year**2]) for part in (X, Z))
    with mpmath.workdps(80):
        exact = lambda values: mpmath.matrix(values.tolist())
        slopes = exact(z).T * exact(x)
        solver = (slopes.T * slopes) ** -1 * slopes.T * exact(z).T
        beta, influence = (np.array(part.tolist(), float) for part in (solver * exact(Y), solver))
    fit = partial(ml.gmm, linear_iv, {"x": x, "z": z, "y": Y}, {"beta": np.zeros(5)})
    one, errors = fit(weighting=np.eye(7)), np.linalg.norm(influence * (Y - x @ beta[:, 0]), axis=1)
    assert_allclose(one.params["beta"] / errors, beta[:, 0] / errors, atol=1e-4)
    assert_allclose(one.se["beta"], errors, rtol=1e-3)
    moments = np.column_stack([Z, year - origin, (year - origin) ** 2]) * (Y - x @ beta[:, 0])[:, None]
    centred = {"x": x, "z": np.column_stack([Z, year - origin, (year - origin) ** 2]), "y": Y}
    want = ml.gmm(linear_iv, centred, {"beta": np.zeros(5)}, weighting=np.linalg.inv(np.cov(moments.T)))
    assert_allclose(fit(weighting="two_step").params["beta"], want.params["beta"], rtol=1e-4)


def test_a_start_where_every_row_is_clipped_is_named_as_the_cause():
    with pytest.raises(ml.EstimationError, match=r"not_converged.*Start nearer"):
        ml.gmm(lambda centre, y: jnp.clip(y - centre, -1, 1), Y + 100, 0.0)


def test_central_moments_are_found_from_a_distant_start():
    def central(p, y):
        gap = y - p["mean"]
        return gap, gap**2 - p["sd"] ** 2, gap**3, gap**4 - 3 * p["sd"] ** 4

    y = np.random.default_rng(3).normal(2000, 8, 800)
    far, near = (ml.gmm(central, y, {"mean": start, "sd": ml.positive(1.0)}) for start in (0.0, 1990.0))
    assert_allclose(list(far.params.values()), list(near.params.values()), rtol=1e-7)
