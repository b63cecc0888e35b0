"""The numbers that plots draw, against closed forms, SciPy and statsmodels."""

import pickle
import re

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from distributions import CASES, draw, log_density
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats

import mlestat as ml

plt.switch_backend("Agg")
RANDOM = np.random.default_rng(0)
X = sm.add_constant(RANDOM.normal(size=(24, 2)) + 1)
Y = X @ [1, 0.5, -1] + RANDOM.normal(size=24)
LABELS = ["one", r"$\oops$", "a_b"]
OLS = sm.OLS(Y, X).fit()
ERRORS = OLS.bse * np.sqrt(21 / 24)  # by maximum likelihood
Z = stats.norm.ppf(0.975)


def normal(p, y):
    return norm.logpdf(y, p["mean"], p["sd"])


def fit_normal(y=Y, **options):
    return ml.mle(normal, y, {"mean": 3.0, "sd": ml.positive(5.0)}, **options)


def drawn(ax, label):
    (line,) = [line for line in ax.lines if label in line.get_label()]
    return line.get_xydata().T


def intervals(ax):
    return np.array([[segment[:, 0] for segment in lines.get_segments()] for lines in ax.collections])


def bars(ax):
    return np.array([(bar.get_x(), bar.get_x() + bar.get_width(), bar.get_height()) for bar in ax.patches]).T


def texts(artists):
    return [artist.get_text() for artist in artists]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def fit():
    init = {"beta": pd.Series(0.0, LABELS), "sd": ml.positive(1.0)}
    return ml.mle(lambda p, row: norm.logpdf(row["y"], row["x"] @ p["beta"], p["sd"]), {"x": X, "y": Y}, init)


def test_coefficients(fit):
    ax = fit.plot(names="beta", level=0.9)
    assert texts(ax.get_yticklabels()) == [f"beta[{label}]" for label in LABELS]
    assert_allclose(ax.lines[0].get_xdata(), OLS.params)
    assert_allclose(intervals(ax)[0].T, stats.norm.interval(0.9, OLS.params, ERRORS))
    total = pickle.loads(pickle.dumps(fit)).delta(lambda p: 2 * p["beta"][0]).plot()
    assert_allclose(intervals(total)[0, 0], stats.norm.interval(0.95, 2 * OLS.params[0], 2 * ERRORS[0]))


def test_profile_intervals_of_coefficients(fit):
    reach = ERRORS[2] * np.sqrt(24 * np.expm1(Z**2 / 24))
    ax = fit.plot(names="beta[a_b]", method="profile")
    assert_allclose(intervals(ax)[0, 0], OLS.params[2] + np.array([-reach, reach]), rtol=1e-5)


def test_coefficients_by_group():
    grouped, halves = fit_normal(by=np.repeat([r"$\oops$", "_b"], 12)), Y.reshape(2, 12)
    ax = grouped.plot()
    ax.figure.canvas.draw()
    assert texts(ax.get_legend().get_texts()) == [r"$\oops$", "_b"]
    assert_allclose([line.get_xdata() for line in ax.lines[:2]], np.transpose([halves.mean(1), halves.std(1)]))
    ax = grouped.plot(names="mean")
    assert texts(ax.get_yticklabels()) == [r"$\oops$", "_b"]
    assert_allclose(intervals(ax)[0].T, stats.norm.interval(0.95, halves.mean(1), halves.std(1) / np.sqrt(12)))
    with pytest.raises(ml.InputError, match="one fit at a time"):
        grouped.plot("profile")
    with pytest.raises(ml.InputError, match="too many"):
        fit_normal(by=np.arange(24) // 2).plot()


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("coefficients", None),
        ("profile", "beta[1]"),
        ("region", None),
        ("path", "beta[1]"),
        ("path", ["sd", "beta[1]"]),
    ],
)
def test_labels_are_plain_text_on_the_given_axes(fit, kind, names):
    figure, ax = plt.subplots()
    assert fit.plot(kind, names, ax=ax) is ax
    assert plt.get_fignums() == [figure.number]
    figure.canvas.draw()  # as mathematics, \oops would raise
    assert r"beta[$\oops$]" in [ax.get_xlabel(), ax.get_ylabel(), *texts(ax.get_yticklabels())]


@pytest.mark.parametrize("power", [1, 2])
def test_profile_of_an_element_or_a_quantity(fit, power):
    ax = fit.plot("profile", "sd") if power == 1 else fit.delta(lambda p: p["sd"] ** 2).plot("profile")
    (values, heights), variance = drawn(ax, "profile"), OLS.ssr / 24
    ratio = variance / values ** (2 / power)
    assert_allclose(heights, 12 * (np.log(ratio) + 1 - ratio), atol=1e-4)
    assert max(heights[[0, -1]]) < -(Z**2) / 2
    assert_allclose(drawn(ax, "quadratic")[1], -24 * ((values / variance ** (power / 2) - 1) / power) ** 2, atol=1e-6)
    assert_allclose(drawn(ax, "95%")[1], -(Z**2) / 2)


def test_profile_from_a_boundary():
    ax = ml.mle(lambda mean, y: norm.logpdf(y, mean), [-1.0, 0.0], ml.positive(1.0)).plot("profile")
    values, heights = drawn(ax, "profile")
    assert 0 < values[0] < 1e-3
    assert_allclose(heights, -(values**2) - values, atol=1e-3)


def test_a_runaway_is_shown_as_one():
    runaway = ml.mle(lambda rate, y: y * rate - jnp.exp(rate), [0.0, 0.0], 0.0, strict=False)
    values, heights = drawn(runaway.plot("profile"), "profile")
    assert_allclose(heights, -2 * np.exp(values), atol=1e-3)
    ax = runaway.plot(method="profile")
    assert "no_maximum" in ax.get_title("right")
    assert "<" in [line.get_marker() for line in ax.lines]
    assert_allclose(np.diff(drawn(runaway.plot("path", "theta"), "steps")[1])[-5:], -1)  # Newton's step on exp


def test_region_refits_the_other_parameters(fit):
    ax, critical = fit.plot("region", ["beta[a_b]", "beta[one]"], level=0.9), stats.chi2.ppf(0.9, 2)
    precision = np.linalg.inv(OLS.cov_params()[np.ix_([2, 0], [2, 0])] * 21 / 24)

    def distance(label):
        gaps = drawn(ax, label).T - OLS.params[[2, 0]]
        return np.sum(gaps @ precision * gaps, axis=1)

    assert_allclose(distance("Wald"), critical)
    assert_allclose(24 * np.log1p(distance("likelihood ratio") / 24), critical, rtol=1e-4)


def test_region_of_a_constrained_element_or_of_quantities():
    single = fit_normal()
    for result, power in [(single, 1), (single.delta(lambda p: (p["mean"], p["sd"] ** 2)), 2)]:
        means, spreads = drawn(result.plot("region"), "likelihood ratio")
        heights = stats.norm.logpdf(Y[:, None], means, spreads ** (1 / power)).sum(axis=0)
        assert_allclose(2 * (stats.norm.logpdf(Y, Y.mean(), Y.std()).sum() - heights), stats.chi2.ppf(0.95, 2), 1e-3)


def test_a_clustered_region_is_the_ellipse_of_an_f_test(fit):
    clusters = np.arange(24) % 8
    clustered = fit.with_cov(ml.cluster(clusters))
    ax = clustered.plot("region")
    assert texts(ax.get_legend().get_texts()) == ["95% Wald", "estimate"]
    covariance = sm.OLS(Y, X).fit(cov_type="cluster", cov_kwds={"groups": clusters}).cov_params()[:2, :2] * 21 / 23
    gaps = drawn(ax, "Wald").T - OLS.params[:2]
    assert_allclose(np.sum(gaps @ np.linalg.inv(covariance) * gaps, axis=1), 2 * stats.f.ppf(0.95, 2, 7))
    with pytest.raises(ml.InputError, match="would be wrong here"):
        clustered.plot("region", method="profile")


def test_path_leads_from_the_start_to_the_maximum():
    single = fit_normal()
    path = drawn(single.plot("path", ["mean", "sd"]), "steps")
    assert_allclose(path[:, [0, -1]].T, [[3, 5], [Y.mean(), Y.std()]], rtol=1e-5)
    heights = stats.norm.logpdf(Y[:, None], *path).sum(axis=0)
    assert_allclose(drawn(single.plot("path"), "steps")[1], heights[-1] - heights, atol=1e-8)


def test_moment_fits_have_plots():
    moments = ml.gmm(lambda beta, row: row["x"] * (row["y"] - row["x"] @ beta), {"x": X, "y": Y}, np.zeros(3))
    assert_allclose(drawn(moments.plot("path", "theta[1]"), "steps")[1, [0, -1]], [0, OLS.params[1]], atol=1e-6)
    assert_allclose(drawn(moments.plot("region"), "estimate").ravel(), OLS.params[:2])


def test_bootstrap_against_the_normal_limit():
    replicated = fit_normal().bootstrap(200)
    ax = replicated.plot()
    left, right, heights = bars(ax)
    assert_allclose(heights * (right - left) * 200, np.histogram(replicated.replicates["mean"], [*left, 99])[0], atol=1)
    values, density = drawn(ax, "normal limit")
    assert_allclose(density, stats.norm.pdf(values, Y.mean(), Y.std() / np.sqrt(24)), rtol=1e-6)


def test_study_against_the_normal_limit():
    simulate = lambda key, rate, n: jax.random.exponential(key, (n,)) / rate
    estimator = lambda y: ml.mle(lambda rate, y: jnp.log(rate) - rate * y, y, ml.positive(1.0))
    study = ml.study(simulate, estimator, 2.0, n=16, reps=201)
    ax = study.plot()
    for label, error in {"normal limit": np.median(study.estimates) / 4, "Cramér-Rao": 2 / 4}.items():
        values, density = drawn(ax, label)
        assert_allclose(density, stats.norm.pdf(values, 2, error), rtol=1e-4)
    with pytest.raises(ml.InputError, match="no n=5, only 16"):
        study.plot(n=5)


def test_far_outliers_are_counted_but_not_shown():
    study = ml.study(lambda key, centre, n: centre + jax.random.cauchy(key, (n,)), jnp.mean, 0.0, n=[2, 5], reps=400)
    ax = study.plot()
    left, right, heights = bars(ax)
    inside = np.mean((left[0] - 1e-9 <= study.estimates[1]) & (study.estimates[1] <= right[-1] + 1e-9))
    assert_allclose(heights @ (right - left), inside)
    shown = re.search(r"([\d.]+)% out of view", texts(ax.get_legend().get_texts())[-1])
    assert_allclose(float(shown[1]), 100 * (1 - inside), atol=0.06)
    assert ax.get_xlim()[1] < 2 * right[-1]


@pytest.mark.parametrize(
    ("plot", "message"),
    [
        (lambda fit: fit.plot("profil"), "Did you mean 'profile'"),
        (lambda fit: fit.plot(names="bta"), "Did you mean 'beta'"),
        (lambda fit: fit.plot(level=95), "between 0 and 1"),
        (lambda fit: fit.plot(method="lr"), "method must be"),
        (lambda fit: fit.plot(ax=plt.figure()), "not a Figure"),
        (lambda fit: fit.plot("profile", "beta"), "of one element"),
        (lambda fit: fit.plot("region", "sd"), "of two elements"),
        (lambda fit: fit.plot("region", ["sd", "sd"]), "no joint region"),
        (lambda fit: fit.plot("path", "beta"), "one or two elements"),
        (lambda fit: fit.plot("density"), "family.fit"),
        (lambda fit: fit.with_cov("sandwich").plot("profile"), "would be wrong"),
        (lambda fit: fit.delta(lambda p: p["sd"]).plot("path"), "is of a fit"),
        (lambda fit: pickle.loads(pickle.dumps(fit)).plot("path"), "pickling"),
        (lambda _: fit_normal(fixed={"sd": 1}).plot("profile", "sd"), "is fixed"),
    ],
)
def test_bad_requests_are_refused(fit, plot, message):
    with pytest.raises(ml.InputError, match=message):
        plot(fit)


@pytest.mark.parametrize("name", ["weibull", "poisson"])
def test_a_family_against_its_data(name):
    x = draw(name, 100)
    fit = getattr(ml.families, name).fit({"w": np.ones(100), "x": x}, frequencies="w")
    peer, shares = CASES[name][1](**fit.params), (np.arange(100) + 0.5) / 100
    points, heights = drawn(fit.plot("density"), "fitted")
    assert_allclose(heights, np.exp(log_density(peer, points)))
    pairs = np.unique(np.column_stack([peer.ppf(shares), np.sort(x)]), axis=0)
    assert_allclose(fit.plot("qq").collections[0].get_offsets(), pairs)


def test_angles_are_plotted_around_their_mode():
    fit = ml.families.von_mises.fit(draw("von_mises"))
    fitted, observed = fit.plot("qq").collections[0].get_offsets().data.T
    assert np.median(np.abs(fitted - observed)) < 0.1
