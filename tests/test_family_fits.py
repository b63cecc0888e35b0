"""Fits of the built-in families."""

import gc
import math
import pickle
import weakref

import jax
import mpmath
import numpy as np
import pandas as pd
import pytest
from distributions import CASES, draw, log_density
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import mlestat as ml
from mlestat import families
from mlestat.inputs import columns
from mlestat.numerics.logarithms import sum_of_logs

X = draw("gamma")
LABELS = np.arange(X.size) % 20


def vector(tree):
    return np.concatenate([np.ravel(leaf) for leaf in tree.values()])


def gamma_mle(x):
    return stats.gamma.fit(x, floc=0)[::2]


def gamma_errors(shape, scale, size):
    information = [[special.polygamma(1, shape), 1], [1, shape]]
    return np.sqrt(np.linalg.inv(information).diagonal() / size) * [1, scale]


@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in ("binomial", "categorical", "multivariate_normal")]
)
def test_the_fit_is_at_the_maximum_of_scipys_density(name):
    x, reference = draw(name), CASES[name][1]
    fit = getattr(families, name).fit(x)
    if name == "dirichlet":
        total = lambda at: reference(at).logpdf(x.T).sum()
    else:
        total = lambda at: log_density(reference(**dict(zip(fit.params, at))), x).sum()
    at = vector(fit.params)
    assert_allclose(fit.loglik, total(at), rtol=1e-11)
    assert_allclose(approx_fprime(at, total, centered=True) * vector(fit.se), 0, atol=1e-5)
    assert_allclose(np.linalg.inv(-approx_hess(at, total)).diagonal() ** 0.5, vector(fit.se), rtol=1e-3)


def test_shares_and_covariances_have_closed_forms():
    x = draw("binomial")
    fit = families.binomial.fit(x, fixed={"n": 8})
    assert_allclose([fit.params["p"], fit.loglik], [x.mean() / 8, stats.binom(8, x.mean() / 8).logpmf(x).sum()])
    assert_allclose(families.binomial.fit(x, fixed={"n": 9}).params["p"], x.mean() / 9)
    x = draw("categorical")
    shares, fit = np.bincount(x) / x.size, families.categorical.fit(pd.Series(list("abc"), dtype="category")[x])
    assert_allclose(fit.cov, (np.diag(shares) - np.outer(shares, shares)) / x.size)
    x = draw("multivariate_normal") + np.array([1e9, 0])
    fit, cov = families.multivariate_normal.fit(pd.DataFrame(x)), np.cov((x - [1e9, 0]).T, bias=True)
    assert_allclose(fit.params["cov"], cov, rtol=1e-10)
    assert_allclose(fit.se["cov"] ** 2, (np.outer(cov.diagonal(), cov.diagonal()) + cov**2) / len(x))


@pytest.mark.parametrize(
    ("name", "wanted"),
    [("lognormal", "mv"), ("weibull", "mv"), ("negative_binomial", "mv"), ("gpd", "mv"), ("student_t", "mvk")],
)
def test_moment_fits_match_the_sample_moments(name, wanted):
    x = draw(name)
    fit, sample = getattr(families, name).fit(x, method="moments"), [x.mean(), x.var(), stats.kurtosis(x)]
    assert_allclose(CASES[name][1](**fit.params).stats(wanted), sample[: len(wanted)], rtol=1e-7)
    assert ("not valid" in str(fit)) == (fit.params.get("df", 9) <= 8)


@pytest.mark.parametrize("shape", [-0.3, 0.0, 0.1])
def test_gev_moments_on_both_sides_of_zero(shape):
    x = draw("gev", 4000, shape=shape)
    fit = families.gev.fit(x, method="moments")
    assert_allclose(CASES["gev"][1](**fit.params).stats("mvs"), [x.mean(), x.var(), stats.skew(x)], rtol=1e-5)


@pytest.mark.parametrize("method", ["mle", "moments"])
def test_a_normal_far_from_zero(method):
    x = 1e9 + draw("normal", mean=0, sd=1)
    fit, gaps = families.normal.fit(x, method=method), x - 1e9
    assert_allclose(fit.params["mean"], 1e9 + gaps.mean(), rtol=3e-16)
    assert_allclose([fit.params["sd"], fit.se["mean"]], gaps.std() * np.array([1, x.size**-0.5]), rtol=1e-7)


def test_a_log_likelihood_of_zero_is_no_small_unit():
    fit = families.normal.fit((X - X.mean()) / X.std() / np.sqrt(2 * np.pi * np.e), {"sd": 3})
    assert_allclose([fit.loglik, fit.params["sd"]], [0, (2 * np.pi * np.e) ** -0.5], atol=1e-10)


def test_units_do_not_matter():
    x = draw("gev", 200, loc=0, scale=1, shape=0.2)
    small, large = families.gev.fit(x), families.gev.fit(5e4 + 8e3 * x)
    assert_allclose(vector(large.params), vector(small.params) * [8e3, 8e3, 1] + [5e4, 0, 0], rtol=1e-8)
    assert_allclose(vector(large.se), vector(small.se) * [8e3, 8e3, 1], rtol=1e-6)
    fit = families.gamma.fit(x := draw("gamma", 30, shape=0.2, scale=1e8))
    assert_allclose([vector(fit.params), vector(fit.se)], [gamma_mle(x), gamma_errors(*gamma_mle(x), 30)], rtol=1e-8)


def test_field_cases():
    x = draw("exponential", 50)
    fit = families.exponential.fit(2 * x / x.mean())
    ratios = fit.confint(method="profile")["rate"] / 0.5
    assert_allclose([fit.params["rate"], fit.se["rate"]], [0.5, 0.5 / np.sqrt(50)])
    assert_allclose(100 * (ratios - 1 - np.log(ratios)), stats.chi2(1).ppf(0.95), rtol=1e-6)
    with pytest.raises(ml.InputError, match=r"row 50\), first with -1"):
        families.exponential.fit(np.append(x, -1))
    fit = families.negative_binomial.fit(x := draw("binomial", 300, p=0.5))
    assert (fit.status, fit.params["dispersion"]) == ("boundary", 0)
    assert_allclose(fit.loglik, stats.poisson(x.mean()).logpmf(x).sum())
    fits = families.gamma.fit(X), families.gamma.fit(X, fixed={"shape": 2})
    assert_allclose([fit.aic + 2 * fit.loglik for fit in fits], [4, 2])


@pytest.mark.parametrize(
    ("name", "x", "status"),
    [
        ("poisson", [0, 0, 0], "boundary"),
        ("bernoulli", [True, True], "boundary"),
        ("categorical", [0, 2, 2], "boundary"),
        ("normal", [3.1, 3.1, 3.1], "no_maximum"),
        ("gamma", np.full(50, 3.1), "no_maximum"),
        ("gamma", draw("gamma", shape=1e13), "no_maximum"),
        ("exponential", [0.0, 0.0], "no_maximum"),
        ("student_t", np.linspace(0, 1, 50), "no_maximum"),
    ],
)
def test_samples_without_an_interior_maximum(name, x, status):
    assert getattr(families, name).fit(x, strict=False).status == status


def test_a_known_shape_moves_the_start_to_cover_the_rows():
    x = draw("gpd", shape=0.1)
    fit = families.gpd.fit(x, fixed={"shape": -0.6})
    assert_allclose(fit.params["scale"], stats.genpareto.fit(x, fc=-0.6, floc=0, scale=x.max())[2], rtol=1e-4)
    assert "not normally distributed" in str(fit)


def test_options_by_the_names_of_columns():
    frame = pd.DataFrame({"count": LABELS % 3, "x": X, "g": LABELS})
    repeated = np.repeat(X, frame["count"])
    for options in ({"frequencies": "count"}, {"weights": "count"}):
        fit = families.gamma.fit(frame, cov=ml.cluster("g"), **options)
        peer = ml.mle(
            families.gamma.logpdf,
            X,
            {"shape": ml.positive(1.0), "scale": ml.positive(1.0)},
            cov=ml.cluster(LABELS),
            **dict.fromkeys(options, LABELS % 3),
        )
        assert_allclose(vector(fit.params), gamma_mle(repeated))
        assert_allclose(fit.cov, peer.cov, rtol=1e-7)
        assert_allclose(fit.loglik, peer.loglik)
    holed = pd.Series(np.append(X, np.nan), name="x")
    for data in (holed, holed.to_frame()):
        fit = families.gamma.fit(data, {"scale": ml.bounded(1.0, 0, 50)}, missing="drop")
        assert_allclose(vector(pickle.loads(pickle.dumps(fit)).params), gamma_mle(X))


@pytest.mark.parametrize("name", ["normal", "gumbel"])
def test_groups_find_their_own_starts(name):
    x = np.exp(LABELS) * (5 + draw(name))
    fit = getattr(families, name).fit({"x": x, "g": LABELS}, by="g")
    wanted = [CASES[name][1](0, 1).dist.fit(x[label == LABELS] / np.exp(label)) for label in range(20)]
    assert_allclose(np.stack(list(fit.params.values())).T / np.exp(np.arange(20))[:, None], wanted, rtol=1e-7)


def test_fits_under_transformations():
    fit = jax.jit(jax.vmap(families.gamma.fit))(np.stack([X, 1e6 * X, X - 1]))
    assert fit.ok.tolist() == [True, True, False]
    assert_allclose(fit.params["scale"][:2], gamma_mle(X)[1] * np.array([1, 1e6]))
    slopes = jax.jit(jax.grad(lambda x: families.normal.fit(x).params["sd"]))(X)
    assert_allclose(slopes, (X - X.mean()) / X.std() / X.size)


@pytest.mark.slow
def test_expected_information():
    fit = families.normal.fit(X, fixed={"mean": 0}, cov="expected")
    assert_allclose(fit.se["sd"], np.sqrt(np.mean(X**2) / 2 / X.size))
    fit = families.von_mises.fit(draw("von_mises"), fixed={"kappa": 5}, cov="expected")
    assert_allclose(fit.se["loc"] ** -2, 400 * 5 * special.i1(5) / special.i0(5))
    fit = families.gpd.fit(draw("gpd")).with_cov("expected")
    scale, shape = fit.params.values()
    assert_allclose(400 * fit.cov, (1 + shape) * np.array([[2 * scale**2, -scale], [-scale, 1 + shape]]), rtol=1e-6)
    with pytest.raises(ml.InputError, match="for the fit of a family"):
        ml.mle(lambda mean, x: -((x - mean) ** 2), X, 0.0, cov="expected")


@pytest.mark.slow
def test_simulation_needs_no_simulator():
    fit = families.exponential.fit({"x": X})
    assert_allclose(fit.bootstrap(500, method="parametric").se["rate"], fit.se["rate"], rtol=0.12)
    estimator = lambda x: families.exponential.fit(x, method="moments")
    study = ml.study(families.exponential.sample, estimator, {"rate": 2.0}, n=200, reps=1000)
    assert_allclose(study.efficiency["rate"], 1, atol=0.15)


@pytest.mark.parametrize("name", ["normal", "gamma", "poisson", "multivariate_normal"])
def test_an_exponential_family_reads_a_stream_once(name):
    family, x, reads = getattr(families, name), draw(name) + 1e9 * (name == "normal"), []
    fit = family.fit(ml.Stream(lambda: reads.append(1) or np.array_split(x, 7)))
    assert str(fit) and len(reads) == 1
    assert_allclose(
        [vector(fit.params), vector(fit.se)], [vector(part) for part in (family.fit(x).params, family.fit(x).se)]
    )


@pytest.mark.parametrize("name", ["gamma", "poisson"])
def test_the_sandwich_of_a_stream_needs_no_further_read(name):
    family, frame, reads = getattr(families, name), pd.DataFrame({"x": draw(name), "w": 1e3 * X}), []
    stream = lambda rows: ml.Stream(lambda: reads.append(1) or [rows[:150], rows[150:]])
    for rows, options in [(frame, {"weights": "w"}), (frame[["x"]], {"cov": "sandwich"})]:
        assert_allclose(family.fit(stream(rows), **options).cov, family.fit(rows, **options).cov, rtol=1e-9)
    assert len(reads) == 2


def test_a_stream_of_any_family_is_checked_by_row():
    stream = lambda x: ml.Stream(lambda: np.array_split(x, 7))
    assert_allclose(vector(families.weibull.fit(stream(X)).params), stats.weibull_min.fit(X, floc=0)[::2], rtol=1e-4)
    for family in (families.weibull, families.gamma):
        with pytest.raises(ml.InputError, match="row 400"):
            family.fit(stream(np.append(X, 0)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: families.poisson.fit([1, 2.5]), r"row 1\), first with 2.5"),
        (lambda: families.beta.fit([0.5, 1], method="moments"), "strictly between"),
        (lambda: families.gamma.fit([1, 2, 0, 3], by=[0, 0, 1, 1]), "row 2"),
        (lambda: families.binomial.fit([1, 9], fixed={"n": 8}), "row 1"),
        (lambda: families.binomial.fit([1, 2]), "number of trials"),
        (lambda: families.dirichlet.fit([[0.5, 0.5, 0.1]] * 2), "add up to 1"),
        (lambda: families.gamma.fit({"a": X, "b": X}), "'a' and 'b'"),
        (lambda: families.gamma.fit(np.ones((5, 2))), "a number in each row"),
        (lambda: families.gamma.fit(["a", "b"]), "text"),
        (lambda: families.gamma.fit({"x": X}, weights="w"), "not a column"),
        (lambda: families.gamma.fit(X, {"shap": 1}), "Did you mean 'shape'"),
        (lambda: families.gamma.fit(X, {"shape": -1}), "strictly between"),
        (lambda: families.gamma.fit(X, method="mm"), "method must be"),
        (lambda: families.gamma.fit(X, method="moments", cov="expected"), "no likelihood"),
        (lambda: jax.jit(families.categorical.fit)(LABELS), "number of categories"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ml.InputError, match=message):
        call()


@pytest.mark.parametrize("far", [1e7, 999_999_999])
def test_a_first_row_that_is_far_out_and_hardly_counts_costs_no_digits(far):
    values = np.random.default_rng(0).normal(size=1000)
    fit = ml.families.normal.fit(np.append(far, values), weights=np.append(1e-30, np.ones(1000)))
    assert_allclose([fit.params["mean"], fit.params["sd"]], [values.mean(), values.std()], rtol=1e-9)


@pytest.fixture
def many():
    """Enough rows that the one pass of a fit also serves as their checksum."""
    return np.random.default_rng(0).poisson(3.0, 2_200_000) + 1.0


@pytest.mark.parametrize("name", ["normal", "poisson", "gamma"])
@pytest.mark.parametrize("change", [np.ndarray.sort, lambda x: x.put(-1, x[-1] + 1), lambda x: x.put(7, np.nan)])
def test_many_rows_are_scanned_once_and_a_change_still_shows(many, monkeypatch, name, change):
    monkeypatch.setattr(columns, "checksum", lambda values: pytest.fail("a second scan"))
    fit = getattr(ml.families, name).fit(many)
    mean = fit.with_cov("sandwich").delta(lambda p: p.get("mean", math.prod(p.values())))
    assert_allclose([mean.params, mean.se**2], [many.mean(), many.var() / many.size], rtol=1e-9)
    change(many)
    with pytest.raises(ml.InputError, match="has changed"):
        fit.scores()


@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize("distance", [1, 512, 2048, 2**20, 2**21])
def test_a_block_of_rows_that_moves_by_a_round_distance_shows(offset, distance):
    x = offset + 1.0 * (np.arange(2**22) < 2048)
    fit = families.normal.fit(x)
    x[:] = np.roll(x, distance)
    with pytest.raises(ml.InputError, match="has changed"):
        fit.scores()


def test_a_vector_of_many_millions_is_read_in_long_blocks():
    x = np.random.default_rng(0).normal(1e6, 2, 8_400_001)
    fit = families.normal.fit(x)
    assert_allclose(vector(fit.params), [x.mean(), x.std()], rtol=1e-11)
    x[[0, -1]] = x[[-1, 0]]
    with pytest.raises(ml.InputError, match="has changed"):
        fit.scores()


def test_a_value_that_jax_takes_for_zero_is_named():
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(ml.InputError, match=r"row 2\b.*takes for zero"):
        families.gamma.fit([1.0, 2.0, 1e-310, 3.0])


@pytest.mark.parametrize(("bad", "message"), [(np.nan, "missing"), (np.inf, "infinite"), (-1.0, "outside the support")])
def test_a_bad_value_among_many_rows_is_named(many, bad, message):
    many[2_000_001] = bad
    with pytest.raises(ml.InputError, match=f"{message}.*row 2000001"):
        ml.families.poisson.fit(many)


def test_a_missing_value_among_many_rows_is_dropped_although_the_statistic_hides_it(many):
    many[::3] = np.nan
    family = ml.ExponentialFamily(lambda x: 1.0 * (x > 3), log_partition=jax.nn.softplus)
    fit = family.fit(many, 0.0, missing="drop")
    assert_allclose(jax.nn.sigmoid(fit.params), (many[~np.isnan(many)] > 3).mean(), rtol=1e-9)


@pytest.mark.parametrize(
    "values",
    [
        lambda random: 10 ** random.uniform(-307, 308, 512),
        lambda random: 1 - 1e-9 * random.random(512),
        lambda random: random.gamma(0.5, size=(24, 3)),
        lambda random: np.repeat([np.finfo(float).tiny, np.sqrt(0.5), 1, np.sqrt(2), np.finfo(float).max], 16),
    ],
)
def test_a_sum_of_logarithms_by_products_is_exact_to_the_last_bit_of_each_value(values):
    x = values(np.random.default_rng(0))
    exact = np.apply_along_axis(lambda own: float(mpmath.fsum(map(mpmath.log, own))), 0, x)
    assert (abs(sum_of_logs(x) - exact) < 2**-52 * (1 + abs(np.log(x))).sum(axis=0)).all()


@pytest.mark.parametrize("bad", [0.0, -1.0, np.inf, np.nan])
def test_two_values_with_no_logarithm_do_not_cancel_in_a_product(bad):
    assert np.isnan(sum_of_logs(np.r_[bad, bad, np.ones(14)]))


@pytest.mark.parametrize(("shape", "scale"), [(0.03, 1.0), (2.5, 1e-60), (1e4, 1e-4)])
def test_a_gamma_fit_of_many_rows_solves_the_likelihood_equations(shape, scale):
    x = np.random.default_rng(0).gamma(shape, scale, 150_001)
    fit = families.gamma.fit(x)
    expected, _, scale = stats.gamma.fit(x, floc=0)
    assert_allclose(vector(fit.params), [expected, scale], rtol=1e-9)
    assert_allclose(fit.loglik, stats.gamma.logpdf(x, expected, scale=scale).sum(), rtol=1e-9)


def test_a_dirichlet_fit_of_many_rows_matches_the_mean_logarithms():
    x = np.random.default_rng(0).dirichlet([0.2, 1, 2, 3, 4], 150_001)
    alpha = families.dirichlet.fit(x).params["alpha"]
    assert_allclose(special.digamma(alpha) - special.digamma(alpha.sum()), np.log(x).mean(axis=0), rtol=1e-9)


def test_a_dropped_fit_of_many_rows_frees_them_with_no_garbage_collection():
    x = np.random.default_rng(0).normal(size=(2_200_000, 2))  # its columns are copied, so JAX holds none of it
    ml.families.normal.fit(x[:, 0].copy())  # the first fit compiles, which leaves garbage of its own
    alive = weakref.ref(x)
    gc.disable()
    try:
        ml.families.normal.fit(x[:, 0])
        del x
        assert alive() is None
    finally:
        gc.enable()
