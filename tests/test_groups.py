import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from models import NORMAL, THREE, counts, instruments, linear_iv, log_rate, normal, poisson, take
from numpy.testing import assert_allclose

import mlestat as ml

RANDOM = np.random.default_rng(0)
SIZES = np.concatenate([RANDOM.integers(3, 40, 60), [5000]])
LABELS = RANDOM.permutation(np.repeat([f"site {i:02}" for i in range(SIZES.size)], SIZES))
Y = RANDOM.normal(5, 3, LABELS.size)


@pytest.mark.slow
def test_unsorted_uneven_groups_get_their_own_estimates():
    fit, want = ml.mle(normal, Y, NORMAL, by=LABELS), pd.Series(Y).groupby(LABELS)
    assert fit.groups.tolist() == list(want.groups)
    assert_allclose([fit.params["mu"], fit.params["sigma"]], [want.mean(), want.std(ddof=0)], rtol=1e-8)
    assert_allclose(fit.se["mu"], want.std(ddof=0) / np.sqrt(SIZES), rtol=1e-6)
    assert_allclose(fit.loglik, -SIZES / 2 * (1 + np.log(2 * np.pi * want.var(ddof=0))), rtol=1e-10)
    assert_allclose([fit.nobs, fit.bic], [SIZES, 2 * np.log(SIZES) - 2 * fit.loglik])
    assert (fit.status == "converged").all()
    assert (fit.cov.shape, fit.confint()["mu"].shape) == ((61, 2, 2), (61, 2))
    assert_allclose(fit.delta(lambda p: p["sigma"] ** 2).se, want.var(ddof=0) * np.sqrt(2 / SIZES), rtol=1e-6)


def test_one_group_is_a_full_fit():
    fit, alone = ml.mle(normal, Y, NORMAL, by=LABELS), ml.mle(normal, Y[LABELS == "site 07"], NORMAL)
    group = fit["site 07"]
    assert_allclose(group.confint(method="profile")["sigma"], alone.confint(method="profile")["sigma"], rtol=1e-6)
    assert_allclose(group.scores(), alone.scores(), atol=1e-7)
    assert_allclose(fit.test({"mu": 4}, method="lr").pvalue[7], alone.test({"mu": 4}, method="lr").pvalue, rtol=1e-6)
    for label in ("site 99", ["site 01"]):
        with pytest.raises(KeyError, match="no group"):
            fit[label]
    for ask in (alone.test, alone.vuong_test):
        with pytest.raises(ml.InputError, match="one fit at a time"):
            ask(fit)


def test_with_all_parameters_fixed_nothing_varies():
    options = {"data": Y[:40], "init": NORMAL, "fixed": {"mu": 1, "sigma": 2}}
    assert_allclose(ml.mle(normal, by=np.arange(40) % 2, **options).se["mu"], [0, 0])
    assert ml.mle(normal, **options).bootstrap(3).se == {"mu": 0, "sigma": 0}


@pytest.mark.slow
def test_weights_frequencies_and_dropped_rows_follow_their_groups():
    weights, y = 1 + np.arange(Y.size) % 5, np.where(np.arange(Y.size) % 50 == 7, np.nan, Y)
    for option in ("weights", "frequencies"):
        fit = ml.mle(normal, y, NORMAL, by=LABELS, missing="drop", **{option: weights})
        own = fit.groups[20] == LABELS
        alone = ml.mle(normal, y[own], NORMAL, missing="drop", **{option: weights[own]})
        assert_allclose(fit.cov[20], alone.cov, rtol=1e-5, atol=1e-9)
        assert_allclose([fit.loglik[20], fit.nobs[20]], [alone.loglik, alone.nobs])


def test_failed_groups_get_their_status_and_one_warning():
    y = np.random.default_rng(0).poisson(2, (30, 8)).astype(float)
    y[[3, 17]] = 0
    with pytest.warns(UserWarning, match="2 of 30 groups failed") as caught:
        fit = ml.mle(log_rate, y.ravel(), 0.0, by=np.arange(240) // 8)
    assert len(caught) == 1
    assert np.flatnonzero(fit.status == "no_maximum").tolist() == np.flatnonzero(~fit.ok).tolist() == [3, 17]
    assert_allclose(fit.params, np.log(np.where(fit.ok, y.mean(axis=1), np.nan)), atol=1e-8)
    assert (fit[3].culprits, fit[4].culprits) == (("theta",), ())
    assert "-infinity" in fit[3].message
    assert fit.to_frame().iloc[3][["group", "term", "status", "nobs"]].tolist() == [3, "theta", "no_maximum", 8]


@pytest.mark.parametrize("sizes", [np.full(30, 8), 3 + np.arange(30) % 6])
@pytest.mark.parametrize("names", [np.arange(30), np.arange(30) * 7 % 30, np.arange(30) % 29])
def test_groups_in_runs_with_slow_ones_among_them(sizes, names):
    labels = np.repeat(names, sizes)
    y = (1 + np.arange(labels.size) % 3) * np.where(labels % 10, 1, 1e-6)
    fit, want = ml.mle(log_rate, y, 0.0, by=labels), pd.Series(y).groupby(labels)
    assert_allclose([fit.params, fit.se, fit.nobs], [np.log(want.mean()), want.sum() ** -0.5, want.size()], rtol=1e-7)


def test_boundaries_and_impossible_rows_stay_within_their_group():
    y = np.abs(Y[:200]).reshape(20, 10)
    y[2] *= -1
    y[5, 0] = 1e200
    with pytest.warns(UserWarning, match="1 of 20"):
        fit = ml.mle(normal, y.ravel(), NORMAL | {"mu": ml.positive(1.0)}, by=np.arange(200) // 10)
    assert fit.status[[2, 5, 6]].tolist() == ["boundary", "not_converged", "converged"]
    assert_allclose([fit.params["mu"][2], fit.params["sigma"][2]], [0, np.sqrt(np.mean(y[2] ** 2))])
    assert "row 50" in fit[5].message


@pytest.mark.slow
def test_other_covariances_and_labels_by_name():
    data = counts(1500) | {"day": np.arange(1500).astype("M8[D]")[np.arange(1500) % 15], "firm": np.arange(1500) % 7}
    fit, own = ml.mle(poisson, data, THREE, by="day"), take(data, slice(2, None, 15))
    model = sm.Poisson(own["y"], own["x"])
    assert_allclose(fit.with_cov("sandwich").cov[2], model.fit(disp=0, cov_type="HC0").cov_params(), rtol=1e-6)
    want = model.fit(disp=0, cov_type="cluster", cov_kwds={"groups": own["firm"], "use_correction": False})
    assert_allclose(fit.with_cov(ml.cluster("firm"))["1970-01-03"].cov, want.cov_params() * 7 / 6, rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"weighting": "two_step"}, {"cov": ml.hac(2)}])
def test_gmm_by_group_equals_single_fits(options):
    data = instruments(3000)
    fit = ml.gmm(linear_iv, data, THREE, by=np.arange(3000) // 200, **options)
    alone = ml.gmm(linear_iv, take(data, slice(400, 600)), THREE, **options)
    assert_allclose(fit.params["beta"][2], alone.params["beta"], rtol=1e-6)
    assert_allclose(fit.cov[2], alone.cov, rtol=1e-5)


def test_new_data_reuse_the_compiled_batch_and_changed_constants_do_not():
    shift = np.zeros(())
    shifted = lambda p, y: normal(p, y - shift)
    before = ml.mle(shifted, Y[:400], NORMAL, by=np.arange(400) % 20).params["mu"]
    shift[()] = 1
    assert_allclose(ml.mle(shifted, Y[:400], NORMAL, by=np.arange(400) % 20).params["mu"], before - 1)
