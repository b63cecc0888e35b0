"""A large table of effects, against statsmodels with dummies, closed forms and the dense fit of the same model."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlestat as ml
from mlestat.results.large import LargeFit

ROWS, GROUPS, YEARS = 3000, 60, 55
START = {"alpha": np.zeros(GROUPS), "beta": np.zeros(2)}


def poisson(p, row):
    index = row["x"] @ p["beta"] + p["alpha"][row["group"]] + p.get("constant", 0)
    index += p["gamma"][row["year"]] if "gamma" in p else 0
    return row["y"] * index - jnp.exp(index) - jax.scipy.special.gammaln(row["y"] + 1)


def normal(p, row):
    return norm.logpdf(row["y"], row["x"] @ p["beta"] + p["alpha"][row["group"]], p["sigma"])


@pytest.fixture(scope="module")
def data():
    random = np.random.default_rng(0)
    group, year, effects = random.integers(GROUPS, size=ROWS), random.integers(YEARS, size=ROWS), random.random(GROUPS)
    x = random.normal(size=(ROWS, 2)) + effects[group, None]
    y = random.poisson(np.exp(x @ [0.3, -0.2] + effects[group] + np.sin(year) / 3))
    return {"x": x, "y": y.astype(float), "group": group, "year": year}


@pytest.fixture(scope="module")
def fit(data):
    fit = ml.mle(poisson, data, START)
    assert isinstance(fit, LargeFit)
    return fit


def dummies(data):
    return np.hstack([np.eye(GROUPS)[data["group"]], data["x"]])


def by_statsmodels(data, design=None, **options):
    design = dummies(data) if design is None else design
    return sm.Poisson(data["y"], design).fit(method="newton", disp=0, tol=1e-12, **options)


@pytest.fixture(scope="module")
def peer(data):
    return by_statsmodels(data)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in tree.values()])


def assert_same(fit, params, cov):
    assert_allclose(flat(fit.params), params, atol=1e-8)
    assert_allclose(flat(fit.se), np.sqrt(cov.diagonal()), rtol=1e-6)
    assert_allclose(fit.cov, cov, atol=1e-7 * np.abs(cov).max())


def test_estimates_errors_and_criteria(fit, peer):
    assert_same(fit, peer.params, peer.cov_params())
    assert_allclose([fit.loglik, fit.aic, fit.bic], [peer.llf, peer.aic, peer.bic], rtol=1e-12)
    assert_allclose(fit.confint()["alpha"], peer.conf_int()[:GROUPS], atol=1e-7)
    assert_allclose(fit.to_frame()["p_value"], peer.pvalues, atol=1e-6)


def sandwich(peer, *labels, weights=1.0):
    scores, bread = peer.model.score_obs(peer.params) * weights, peer.normalized_cov_params

    def meat(codes):
        distinct, codes = np.unique(codes, return_inverse=True)
        totals = np.eye(distinct.size)[codes].T @ scores
        return totals.T @ totals * distinct.size / (distinct.size - 1)

    if len(labels) == 2:
        return bread @ (meat(labels[0]) + meat(labels[1]) - meat(labels[0] * 1000 + labels[1])) @ bread
    return bread @ (meat(*labels) if labels else scores.T @ scores) @ bread


@pytest.mark.filterwarnings("ignore:The variance of", "ignore:invalid value")  # two-way, as in the reference
@pytest.mark.parametrize("labels", [(), ("group",), ("year",), ("year", "group")])
def test_robust_errors_of_all_parameters_and_of_their_combinations(fit, peer, data, labels):
    robust = fit.with_cov(ml.cluster(*labels) if labels else "sandwich")
    expected = sandwich(peer, *(data[name] for name in labels))
    assert_same(robust, peer.params, expected)
    matrix = np.random.default_rng(1).normal(size=(2, GROUPS + 2)) * (np.arange(GROUPS + 2) % 3 == 0)
    chosen = robust.delta(lambda p: matrix @ jnp.concatenate([p["alpha"], p["beta"]]))
    assert_allclose(chosen.cov, matrix @ expected @ matrix.T, rtol=1e-6)


@pytest.mark.slow
def test_tests_and_profiles(fit, peer, data):
    contrast = np.eye(GROUPS + 2)[[3, GROUPS]] - [[1], [0]] * np.eye(GROUPS + 2)[4]
    wald = fit.test(lambda p: jnp.array([p["alpha"][3] - p["alpha"][4], p["beta"][0]]))
    assert_allclose(wald.statistic, peer.wald_test(contrast, scalar=True).statistic, rtol=1e-6)
    assert_allclose(fit.test({"alpha[5]": 0}).statistic, peer.tvalues[5] ** 2, rtol=1e-6)
    without = lambda column: 2 * (peer.llf - by_statsmodels(data, np.delete(dummies(data), column, 1)).llf)
    assert_allclose(fit.test({"beta[1]": 0}, method="lr").statistic, without(-1), rtol=1e-8)
    assert_allclose(fit.test(lambda p: p["beta"][1], method="lr").statistic, without(-1), rtol=1e-6)
    assert_allclose(fit.test({"alpha[5]": 0}, method="lr").statistic, without(5), rtol=1e-8)
    for limit in fit.delta(lambda p: p["beta"][0]).confint(method="profile"):
        held = ml.mle(poisson, data, START, fixed={"beta[0]": limit})
        assert_allclose(fit.test(held).pvalue, 0.05, rtol=1e-4)
    pooled = ml.mle(lambda p, row: poisson(p, row | {"group": 0}), data, START | {"alpha": np.zeros(1)})
    assert pooled.test(fit).df == fit.test(pooled).df == GROUPS - 1
    assert "AIC" in str(ml.compare({"pooled": pooled, "effects": fit}))


def test_averages_and_predictions(fit, peer, data):
    mean = lambda p, row: jnp.exp(row["x"] @ p["beta"] + p["alpha"][row["group"]])
    slopes = dummies(data) * peer.predict()[:, None]
    assert_allclose(fit.average(mean).se ** 2, slopes.mean(0) @ peer.cov_params() @ slopes.mean(0), rtol=1e-6)
    predicted = fit.predict(mean, {name: column[:7] for name, column in data.items()})
    assert_allclose(predicted.cov, slopes[:7] @ peer.cov_params() @ slopes[:7].T, atol=1e-8)


def test_the_rest_of_the_interface_works_while_a_dense_hessian_fits(fit, peer):
    scores = peer.model.score_obs(peer.params)
    assert_allclose(fit.scores(), scores, atol=1e-6)
    assert_allclose(fit.influence(), scores @ peer.cov_params(), atol=1e-7)
    assert_allclose(fit.with_cov("opg").cov, np.linalg.inv(scores.T @ scores), atol=1e-8)


def test_a_fit_passes_through_jit(fit):
    assert_allclose(jax.jit(lambda fit: fit.se["alpha"])(fit), fit.se["alpha"])


def test_a_pickle_keeps_the_covariance(fit):
    robust = fit.with_cov(ml.cluster("year"))
    restored, gap = pickle.loads(pickle.dumps(robust)), lambda p: p["alpha"][1] - p["beta"][0]
    assert str(restored) == str(robust)
    assert_allclose(restored.delta(gap).se, robust.delta(gap).se, rtol=1e-12)
    assert_allclose(jax.tree.map(lambda leaf: leaf, robust).se["alpha"], robust.se["alpha"])


def test_two_way_effects(data):
    start = {"gamma": np.zeros(YEARS)} | START
    fit = ml.mle(poisson, data, start, fixed={"gamma[0]": 0}, cov=ml.cluster("group"))
    peer = by_statsmodels(data, np.hstack([np.eye(YEARS)[data["year"], 1:], dummies(data)]))
    assert_same(fit, np.append(0, peer.params), np.pad(sandwich(peer, data["group"]), (1, 0)))
    free = ml.mle(poisson, data, start, strict=False)
    assert free.status == "not_identified" and set(free.culprits) == set(free.names[:-2])
    assert_allclose(free.se["beta"], peer.bse[-2:], rtol=1e-6)


def test_an_intercept_with_one_effect_held(data):
    fit = ml.mle(poisson, data, START | {"constant": 0.0}, fixed={"alpha[0]": 0})
    peer = by_statsmodels(data, np.hstack([dummies(data)[:, 1:], np.ones((ROWS, 1))]))
    assert_same(fit, np.append(0, peer.params), np.pad(peer.cov_params(), (1, 0)))


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "size", "frequencies": "count"},
        {"weights": "size", "cov": ml.cluster("year")},
        {"penalty": lambda p: 50 * jnp.sum(p["beta"] ** 2), "cov": "sandwich"},
    ],
)
def test_options_and_constraints_agree_with_the_dense_fit(data, options):
    random = np.random.default_rng(2)
    data = data | {"size": random.random(ROWS), "count": random.integers(3, size=ROWS)}
    start = {"sigma": ml.positive(1.0), "alpha": ml.bounded(np.ones(GROUPS), -5, np.inf), "beta": np.zeros(2)}
    large, dense = (ml.mle(normal, data, start, starts=starts, **options) for starts in (None, 1))
    assert isinstance(large, LargeFit) and not isinstance(dense, LargeFit)
    assert_same(large, flat(dense.params), dense.cov)
    assert_allclose(large.loglik, dense.loglik, rtol=1e-11)


def test_a_group_with_no_counts_has_no_maximum(data):
    data = data | {"y": data["y"] * (data["group"] != 7)}
    with pytest.raises(ml.EstimationError, match=r"alpha\[7\] goes to -infinity") as caught:
        ml.mle(poisson, data, START)
    fit, rest = caught.value.fit, {name: column[data["group"] != 7] for name, column in data.items()}
    assert fit.status == "no_maximum" and fit.culprits == ("alpha[7]",) and np.isnan(fit.se["alpha"][7])
    assert_allclose(np.delete(flat(fit.se), 7), by_statsmodels(rest, np.delete(dummies(rest), 7, 1)).bse, rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"starts": 1}], ids=["concentrated", "dense"])
def test_groups_with_no_counts_are_no_clusters_and_identify_nothing(data, options):
    empty, region = data["group"] % 30 < 1, data["group"] % 30
    data = data | {"y": data["y"] * ~empty}
    fit = ml.mle(poisson, data, START, cov=ml.cluster(region), strict=False, **options)
    rest = {name: column[~empty] for name, column in data.items()}
    theirs = {"cov_type": "cluster", "cov_kwds": {"groups": region[~empty], "use_correction": False}}
    peer = by_statsmodels(rest, dummies(rest)[:, dummies(rest).any(axis=0)], **theirs)
    assert_allclose(fit.se["beta"], peer.bse[-2:] * np.sqrt(29 / 28), rtol=1e-6)
    assert "29 clusters" in str(fit)
    assert np.isnan(fit.with_cov(ml.cluster(empty)).se["beta"]).all()
    data["x"] = np.c_[data["x"][:, 0], data["x"][:, 1] * empty]
    assert np.isnan(ml.mle(poisson, data, START, strict=False, **options).se["beta"]).tolist() == [False, True]


def test_groups_of_very_different_sizes_converge(data):
    shares = 10.0 ** -(np.arange(GROUPS) % 4 * 5)
    fit = ml.mle(poisson, data | {"y": data["y"] * shares[data["group"]]}, START)
    expected = np.bincount(data["group"], np.exp(data["x"] @ fit.params["beta"]))
    assert_allclose(fit.params["alpha"], np.log(shares * np.bincount(data["group"], data["y"]) / expected), atol=1e-2)


def test_a_trend_in_calendar_years_keeps_its_digits(data):
    year, group = 2015.0 + data["year"] % 5, data["group"]
    fit = ml.mle(normal, data | {"x": np.c_[year, year**2]}, START | {"sigma": ml.positive(1.0)})
    centred = sm.OLS(data["y"], np.c_[np.eye(GROUPS)[group], year - 2017, (year - 2017) ** 2]).fit()
    assert_allclose(fit.se["beta"][1], centred.bse[-1] * np.sqrt(centred.df_resid / ROWS), rtol=1e-6)


def test_a_rate_of_zero_is_on_the_boundary(data):
    counts = {"group": data["group"], "y": data["y"] * (data["group"] != 7)}
    loglik = lambda rate, row: row["y"] * jnp.log(rate[row["group"]]) - rate[row["group"]]
    fit, sizes = ml.mle(loglik, counts, ml.positive(np.ones(GROUPS))), np.bincount(data["group"])
    means = np.bincount(data["group"], counts["y"]) / sizes
    assert fit.status == "boundary" and fit.culprits == ("theta[7]",)
    assert_allclose(fit.params, means, rtol=1e-8)
    assert_allclose(fit.se, np.sqrt(np.where(means > 0, means, np.nan) / sizes), rtol=1e-7)


def test_what_the_effects_absorb_is_not_identified(data, peer):
    effects = {f"alpha[{i}]" for i in range(GROUPS)}
    fit = ml.mle(poisson, data, START | {"constant": 0.0}, strict=False)
    assert fit.status == "not_identified" and set(fit.culprits) == effects | {"constant"}
    assert_allclose(fit.se["beta"], peer.bse[-2:], rtol=1e-6)
    x = np.column_stack([data["x"][:, 0], np.cos(data["group"]) * 1e3])
    fit = ml.mle(poisson, data | {"x": x}, START, strict=False)
    assert fit.status == "not_identified" and set(fit.culprits) == effects | {"beta[1]"}
    fit = ml.mle(poisson, data | {"group": np.maximum(data["group"], 1)}, START, strict=False)
    assert fit.status == "not_identified" and fit.culprits == ("alpha[0]",)


def test_separation_beside_the_effects(data):
    rare = (data["y"] == 0) & (data["year"] < 5)
    fit = ml.mle(poisson, data | {"x": np.column_stack([data["x"][:, 0], rare])}, START, strict=False)
    assert fit.status == "no_maximum" and fit.culprits == ("beta[1]",) and np.isfinite(fit.se["alpha"]).all()


@pytest.mark.parametrize(("shift", "code"), [(1, 60), (-1, -1)])
def test_an_index_out_of_range_is_refused(data, shift, code):
    with pytest.raises(ml.InputError, match=f"the index {code} from column 'group' is outside"):
        ml.mle(poisson, data | {"group": data["group"] + shift}, START)


def test_a_hundred_thousand_effects_have_their_closed_form():
    random, count = np.random.default_rng(3), 100_000
    group = np.repeat(np.arange(count), 3)
    x = random.normal(size=(group.size, 1))
    y = x[:, 0] + random.normal(size=count)[group] + random.normal(size=group.size)
    start = {"alpha": np.zeros(count), "beta": np.zeros(1), "sigma": ml.positive(1.0)}
    fit = ml.mle(normal, {"x": x, "y": y, "group": group}, start)
    (mean_x, mean_y), (x, y) = zip(
        *((own.mean(1), own - own.mean(1)[:, None]) for own in np.reshape([x[:, 0], y], (2, -1, 3)))
    )
    slope = np.sum(x * y) / np.sum(x * x)
    variance = np.mean((y - slope * x) ** 2)
    assert_allclose(fit.params["alpha"], mean_y - slope * mean_x, atol=1e-8)
    assert_allclose(fit.se["alpha"] ** 2, variance * (1 / 3 + mean_x**2 / np.sum(x * x)), rtol=1e-7)
    gap = fit.delta(lambda p: p["alpha"][0] - p["alpha"][-1])
    assert_allclose(gap.se**2, variance * (2 / 3 + (mean_x[0] - mean_x[-1]) ** 2 / np.sum(x * x)), rtol=1e-7)
    assert len(pickle.dumps(fit)) < 20e6
    text = str(fit)
    assert "alpha[4]" in text and "alpha[5]" not in text and "sigma" in text and "99,995 more rows" in text
    requests = [lambda: fit.cov, fit.bootstrap, lambda: fit.delta(lambda p: p["alpha"]), lambda: fit.with_cov("opg")]
    for request in [*requests, lambda: fit.confint(method="profile"), fit.scores]:
        with pytest.raises(ml.InputError, match=r"x 100,002 \(\d+\.0 GB\)"):
            request()
