"""Each status, on several models of its kind. Models are shared between tests, and so is their compiled code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy import stats
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy.optimize import linprog, nnls

import mlestat as ml
from mlestat.inputs.parameters import Parameters
from mlestat.solver import search
from mlestat.solver.newton import Evaluation
from mlestat.solver.objective import Criterion, Objective

seeds = pytest.mark.parametrize("seed", range(3))
LOCATION_SCALE = {"mu": 0.0, "sigma": ml.positive(1.0)}
COEFFICIENTS = {"b": np.zeros(3)}
REGRESSION = {"b": np.zeros(3), "sigma": ml.positive(1.0)}


def expect(status, culprits, loglik, data, init, **options):
    fit = ml.mle(loglik, data, init, strict=False, **options)
    assert fit.status == status, fit.message
    if culprits is not None:
        assert fit.culprits == tuple(culprits.split())
    assert all(np.isnan(fit.cov[i, i]) for i, name in enumerate(fit.names) if name in fit.culprits)
    return fit


def design(seed, n):
    random = np.random.default_rng(seed)
    return random, np.column_stack([np.ones(n), random.normal(size=(n, 2))])


def least_squares_errors(x, y):
    q, r = np.linalg.qr(x)
    return np.sqrt(np.mean((y - q @ (q.T @ y)) ** 2)) * np.linalg.norm(np.linalg.inv(r), axis=1)


def logit(p, row):
    eta = row["x"] @ p["b"]
    return row["y"] * eta - jax.nn.softplus(eta)


def probit(p, row):
    return stats.norm.logcdf((2 * row["y"] - 1) * (row["x"] @ p["b"]))


def cloglog(p, row):
    hazard = jnp.exp(row["x"] @ p["b"])
    return jnp.where(row["y"] > 0, jnp.log(-jnp.expm1(-hazard)), -hazard)


def linear(p, row):
    return stats.norm.logpdf(row["y"], row["x"] @ p["b"], p["sigma"])


def normal(p, y):
    return stats.norm.logpdf(y, p["mu"], p["sigma"])


def ordinal(p, y):
    below = jnp.concatenate([jnp.zeros(1), jax.nn.sigmoid(p["cuts"]), jnp.ones(1)])
    return jnp.log(jnp.diff(below)[y])


def negative_binomial(p, y):
    mu, k = p["mu"], p["size"]
    return gammaln(y + k) - gammaln(k) - gammaln(y + 1) + k * jnp.log(k / (k + mu)) + y * jnp.log(mu / (k + mu))


def student(p, y):
    df, z = p["df"], (y - p["mu"]) / p["sigma"]
    constant = gammaln((df + 1) / 2) - gammaln(df / 2) - jnp.log(df * jnp.pi) / 2
    return constant - jnp.log(p["sigma"]) - (df + 1) / 2 * jnp.log(1 + z * z / df)


def gamma(p, y):
    return stats.gamma.logpdf(y, p["shape"], scale=p["scale"])


def mixture(p, y):
    return jax.nn.logsumexp(jnp.log(p["w"]) + stats.norm.logpdf(y, p["mu"], p["sigma"]))


def added_variance(p, row):
    return stats.norm.logpdf(row["y"], p["mu"], jnp.sqrt(row["v"] + p["tau2"]))


def absolute_error(p, row):
    return -jnp.abs(row["y"] - row["x"] @ p["b"]) / p["sigma"] - jnp.log(2 * p["sigma"])


def cauchy(mu, y):
    return -jnp.log1p((y - mu) ** 2)


# no_maximum


@pytest.mark.parametrize("n", [6, 200])
@pytest.mark.parametrize("link", [logit, probit, cloglog])
def test_complete_separation(link, n):
    _, x = design(1, n)
    expect("no_maximum", "b[0] b[1] b[2]", link, {"x": x, "y": 1.0 * (x[:, 1] > x[:, 2])}, COEFFICIENTS)


def test_separation_by_raw_years_is_no_kink():
    random, x = design(0, 400)
    x[:, 1] = random.integers(1990, 2020, 400)
    expect("no_maximum", None, logit, {"x": x, "y": 1.0 * (x[:, 1] > 2005)}, COEFFICIENTS)


@pytest.mark.parametrize(("link", "n"), [(logit, 60), (probit, 60), (cloglog, 60), (logit, 100_000)])
def test_a_separated_level_leaves_the_fit_of_the_other_rows(link, n):
    random, x = design(2, n)
    x[:, 2] = np.arange(n) < 3
    y = np.maximum(random.logistic(size=n) < x[:, 1], x[:, 2])
    fit = expect("no_maximum", "b[2]", link, {"x": x, "y": y}, COEFFICIENTS)
    assert "b[2] goes to +infinity" in fit.message
    if link is logit:
        share = 1 / (1 + np.exp(-x[3:, :2] @ fit.params["b"][:2]))
        assert_allclose((y[3:] - share) @ x[3:, :2], 0, atol=1e-4)
        assert_allclose(fit.cov[:2, :2], np.linalg.inv(x[3:, :2].T * share * (1 - share) @ x[3:, :2]), rtol=1e-5)


def test_multinomial_with_an_empty_cell():
    loglik = lambda p, row: jax.nn.log_softmax(jnp.append(0.0, p["b"][row["group"]]))[row["y"]]
    data = {"group": np.array([0, 0, 0, 0, 1, 1, 1]), "y": np.array([0, 1, 2, 2, 0, 1, 1])}
    fit = expect("no_maximum", "b[1,1]", loglik, data, {"b": np.zeros((2, 2))})
    assert_allclose(fit.se["b"].ravel()[:3], np.sqrt([2, 1.5, 1.5]), rtol=1e-5)


@pytest.mark.parametrize(
    ("levels", "status", "culprits"),
    [
        ([1, 2, 3], "no_maximum", "cuts[0]"),
        ([0, 1, 2], "no_maximum", "cuts[2]"),
        ([0, 1, 3], "boundary", "cuts[1] cuts[2]"),
    ],
)
def test_ordinal_model_with_an_empty_level(levels, status, culprits):
    fit = expect(status, culprits, ordinal, np.resize(levels, 45), {"cuts": ml.ordered([-1.0, 0.0, 1.0])})
    errors = fit.se["cuts"]
    assert_allclose(errors[np.isfinite(errors)], 1 / np.sqrt(45 * 2 / 9), rtol=1e-4)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("n", [20, 400])
def test_limits_hidden_by_rounding(seed, n):
    random = np.random.default_rng(seed)
    counts = 1.0 * random.binomial(6, 0.7, n)
    fit = expect("no_maximum", "size", negative_binomial, counts, {"mu": ml.positive(1.0), "size": ml.positive(1.0)})
    assert_allclose(fit.se["mu"], np.sqrt(counts.mean() / n), rtol=1e-3)
    y = random.uniform(0, 7, n)
    fit = expect("no_maximum", "df", student, y, LOCATION_SCALE | {"df": ml.positive(5.0)})
    assert "df goes to +infinity" in fit.message
    assert_allclose(fit.se["mu"], y.std() / np.sqrt(n), rtol=1e-3)


@pytest.mark.parametrize("n", [1, 30])
def test_constant_data_are_unbounded(n):
    assert "sigma goes to 0" in expect("no_maximum", "sigma", normal, np.full(n, -2.6), LOCATION_SCALE).message
    init = {"shape": ml.positive(1.0), "scale": ml.positive(1.0)}
    assert "without bound" in expect("no_maximum", "shape scale", gamma, np.full(n, 2.6), init).message


def test_an_exact_fit_is_unbounded():
    _, x = design(0, 12)
    expect("no_maximum", "sigma", linear, {"x": x, "y": x @ [1.0, 2.0, 3.0]}, REGRESSION)


def test_a_component_collapses_on_an_outlier():
    y = np.append(np.random.default_rng(0).normal(size=20), 9.3)
    init = {"w": ml.simplex([0.9, 0.1]), "mu": np.array([0.0, 9.0]), "sigma": ml.positive(np.ones(2))}
    expect("no_maximum", "sigma[1]", mixture, y, init)


def test_strict_raises_with_the_last_state():
    with pytest.raises(ml.EstimationError, match="no_maximum") as raised:
        ml.mle(normal, np.ones(5), LOCATION_SCALE)
    assert not raised.value.fit.ok


# boundary


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_a_variance_of_zero_in_any_units(unit):
    data = {"y": unit * np.linspace(0.5, 1.5, 25), "v": np.full(25, unit**2)}
    fit = expect("boundary", "tau2", added_variance, data, {"mu": 0.0, "tau2": ml.positive(1.0)})
    assert fit.params["tau2"] == 0
    assert_allclose([fit.params["mu"], fit.se["mu"]], [unit, unit / 5], rtol=1e-6)


@seeds
def test_positive_coefficients_match_nonnegative_least_squares(seed):
    random, x = design(seed, 50)
    y = x @ [-1.0, 2.0, -1.0] + random.normal(size=50)
    fit = expect("boundary", "b[0] b[2]", linear, {"x": x, "y": y}, REGRESSION | {"b": ml.positive(np.ones(3))})
    assert_allclose(fit.params["b"], nnls(x, y)[0], atol=1e-7)


def test_a_mean_on_its_upper_bound():
    y = np.linspace(1, 4, 9)
    fit = expect("boundary", "mu", normal, y, LOCATION_SCALE | {"mu": ml.bounded(0.0, -1, 1)})
    assert_allclose([fit.params["mu"], fit.params["sigma"]], [1, np.sqrt(np.mean((y - 1) ** 2))], rtol=1e-7)


def test_shares_of_zero():
    fit = expect(
        "boundary", "w[0] w[2]", lambda p, y: jnp.log(p["w"][y]), np.array([1, 3, 3, 3]), {"w": ml.simplex([0.25] * 4)}
    )
    assert_allclose(fit.params["w"], [0, 0.25, 0, 0.75], atol=1e-8)
    assert_allclose(fit.se["w"][1], np.sqrt(0.25 * 0.75 / 4), rtol=1e-6)


@pytest.mark.parametrize("signal", [0.0, 2.0])
def test_a_singular_covariance_is_the_truncated_sample_one(signal):
    def loglik(p, y):
        (a, b), (_, d) = p["cov"] + jnp.eye(2)
        determinant = a * d - b * b
        return -(jnp.log(determinant) + (d * y[0] ** 2 - 2 * b * y[0] * y[1] + a * y[1] ** 2) / determinant) / 2

    random = np.random.default_rng(0)
    y = signal * random.normal(size=(40, 1)) + 0.5 * random.normal(size=(40, 2))
    fit = expect("boundary", "cov[0,0] cov[0,1] cov[1,0] cov[1,1]", loglik, y, {"cov": ml.positive_definite(np.eye(2))})
    values, vectors = np.linalg.eigh(y.T @ y / 40)
    assert_allclose(fit.params["cov"], vectors * np.maximum(values - 1, 0) @ vectors.T, atol=1e-5)


@pytest.mark.parametrize("impossible", [-np.inf, -1e10])
@pytest.mark.parametrize("start_on_edge", [False, True])
def test_shifted_exponential(impossible, start_on_edge):
    loglik = lambda p, y: jnp.where(y >= p["mu"], (p["mu"] - y) / p["sigma"] - jnp.log(p["sigma"]), impossible)
    y = 3 + np.random.default_rng(0).exponential(2, 25)
    fit = expect("boundary", "mu", loglik, y, LOCATION_SCALE | {"mu": y.min() * start_on_edge})
    excess = y.mean() - y.min()
    assert_allclose([fit.params["mu"], fit.params["sigma"], fit.se["sigma"]], [y.min(), excess, excess / 5], rtol=1e-6)


@pytest.mark.parametrize("n", [8, 400])
def test_uniform_errors_give_the_minimax_regression(n):
    loglik = lambda p, row: jnp.where(abs(row["y"] - row["x"] @ p["b"]) <= p["sigma"], -jnp.log(p["sigma"]), -jnp.inf)
    random, x = design(0, n)
    y = x.sum(axis=1) + random.uniform(-1, 1, n)
    fit = expect(
        "boundary", "b[0] b[1] b[2] sigma", loglik, {"x": x, "y": y}, REGRESSION | {"sigma": ml.positive(20.0)}
    )
    want = linprog([0, 0, 0, 1], np.c_[np.r_[x, -x], -np.ones(2 * n)], np.r_[y, -y], bounds=(None, None)).x
    assert_allclose([*fit.params["b"], fit.params["sigma"]], want, atol=1e-6)


# not_identified


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_an_estimable_slope_keeps_its_error_beside_collinear_columns(unit):
    random, x = design(0, 30)
    x[:, 1], y = unit, random.normal(size=30)
    fit = expect("not_identified", "b[0] b[1]", linear, {"x": x, "y": y}, REGRESSION)
    assert_allclose(fit.se["b"][2], least_squares_errors(x[:, ::2], y)[1], rtol=1e-6)


@pytest.mark.parametrize("start", [(1.0, 1.0), (1.0, 0.0), (0.0, 0.0)])
def test_a_circular_ridge(start):
    loglik = lambda p, y: stats.norm.logpdf(y, p["mu"], jnp.sqrt(1 + p["a"] ** 2 + p["b"] ** 2))
    y = np.linspace(-4, 6, 16)
    fit = expect("not_identified", "a b", loglik, y, {"mu": 0.0, "a": start[0], "b": start[1]})
    assert_allclose(fit.se["mu"], y.std() / 4, rtol=1e-5)


def test_a_ridge_that_ends_on_constraints():
    loglik = lambda p, y: stats.bernoulli.logpmf(y, p["present"] * p["seen"])
    init = {"present": ml.bounded(0.5, 0, 1), "seen": ml.bounded(0.5, 0, 1)}
    expect("not_identified", "present seen", loglik, np.array([1.0, 0, 0, 1, 1]), init)


def test_a_flat_top_gets_no_standard_error():
    expect("not_identified", "theta", cauchy, np.array([1.0, 3.0]), 5.0)


@pytest.mark.parametrize(("rows", "seed"), [(50, 4), (2000, 3), (2000, 9)])
def test_a_broken_stick_ends_at_a_shallow_kink(rows, seed):
    random = np.random.default_rng(seed)
    x = random.uniform(0, 10, rows)
    y = 1 + 0.2 * x + 0.7 * np.maximum(x - 5, 0) + random.normal(size=rows)

    def loglik(p, row):
        mean = p["b"][0] + p["b"][1] * row[0] + p["b"][2] * jnp.maximum(row[0] - p["knot"], 0)
        return stats.norm.logpdf(row[1], mean, p["sigma"])

    fit = ml.mle(loglik, (x, y), {"b": np.array([1, 0.2, 0.7]), "knot": 5.0, "sigma": ml.positive(1.0)})
    assert (fit.status, fit.culprits) == ("not_smooth", ("knot",))
    knot = x[abs(x - fit.params["knot"]).argmin()]
    expected = np.linalg.lstsq(np.c_[np.ones(rows), x, np.maximum(x - knot, 0)], y)[0]
    assert_allclose([*fit.params["b"], fit.params["knot"]], [*expected, knot], atol=1e-5)


@pytest.mark.parametrize("code", [99_999_999, 1e12])
def test_a_far_outlier_makes_a_kink_and_no_ridge(code):
    random, x = design(0, 500)
    y = 1.0 * (random.logistic(size=500) < x[:, 1])
    x[0, 1], y[0] = code, 0
    fit = expect("not_smooth", "b[1]", logit, {"x": x, "y": y}, COEFFICIENTS)
    rest = sm.Logit(y[1:], x[1:, ::2]).fit(disp=False)
    assert_allclose([*fit.params["b"], fit.loglik], [rest.params[0], 0, rest.params[1], rest.llf], atol=1e-4)


def test_collinear_columns_at_a_kink():
    random, x = design(0, 21)
    x[:, 2] = 2 * x[:, 1]
    expect("not_identified", "b[1] b[2]", absolute_error, {"x": x, "y": random.normal(size=21)}, REGRESSION)


# not_smooth


@seeds
def test_least_absolute_deviations_match_the_linear_programme(seed):
    random, x = design(seed, 41)
    y = x.sum(axis=1) + random.laplace(size=41)
    fit = expect("not_smooth", "b[0] b[1] b[2]", absolute_error, {"x": x, "y": y}, REGRESSION)
    least = -linprog(-y, A_eq=x.T, b_eq=np.zeros(3), bounds=(-1, 1)).fun  # by duality
    assert_allclose(fit.params["sigma"], least / 41, rtol=1e-6)
    assert np.isnan(fit.se["sigma"]) and np.isfinite(fit.with_cov("opg").cov).all()


def test_a_change_point_is_searched_for_without_a_slope():
    loglik = lambda p, row: stats.poisson.logpmf(row["y"], jnp.where(row["year"] < p["change"], *p["rates"]))
    year = np.arange(1900.0, 1960.0)
    data = {"year": year, "y": np.where(year < 1915, 9.0, 1.0)}
    fit = expect("not_smooth", "change", loglik, data, {"change": 1940.0, "rates": ml.positive(np.ones(2))})
    assert 1914 < fit.params["change"] <= 1915
    assert_allclose(fit.params["rates"], [9, 1], rtol=1e-5)


# converged


@seeds
@pytest.mark.parametrize("kind", ["units", "years", "offset"])
def test_awkward_regressions(kind, seed):
    random, x = design(seed, 5 + 40 * seed)
    y = random.normal(size=len(x))
    if kind == "years":
        x = random.uniform(1990, 2020, (len(x), 1)) ** [0, 1, 2]
    x = x * [1, 1e-8, 1e8] if kind == "units" else x
    fit = expect("converged", "", linear, {"x": x, "y": y + 1e9 * (kind == "offset")}, REGRESSION)
    assert_allclose(fit.se["b"], least_squares_errors(x, y), rtol=1e-4)


@pytest.mark.parametrize("mean", [1e-2, 1e-4])
def test_a_maximum_just_inside_a_constraint(mean):
    y = np.linspace(-1, 1, 9) + mean
    fit = expect("converged", "", normal, y, LOCATION_SCALE | {"mu": ml.positive(1.0)})
    assert_allclose([fit.params["mu"], fit.se["mu"]], [mean, y.std() / 3], rtol=1e-5)


def test_a_start_on_a_plateau():
    y = 3e7 * np.linspace(-1, 1, 9)
    fit = expect(
        "converged", "", added_variance, {"y": y, "v": np.full(9, 1e14)}, {"mu": 0.0, "tau2": ml.positive(1.0)}
    )
    assert_allclose(fit.params["tau2"], y.var() - 1e14, rtol=1e-6)


def test_a_huge_shape_is_finite():
    y = np.random.default_rng(0).gamma(1e6, 1e-3, 50)
    fit = expect("converged", "", gamma, y, {"shape": ml.positive(1.0), "scale": ml.positive(1.0)})
    assert_allclose(fit.params["shape"], 0.5 / (np.log(y.mean()) - np.log(y).mean()), rtol=1e-5)


@pytest.mark.parametrize("start", ["maximum", "zero likelihood"])
def test_special_starts(start):
    y = np.linspace(1, 4, 9)
    init = {"mu": y.mean(), "sigma": y.std()} if start == "maximum" else {"mu": 0.0, "sigma": 0.0}
    assert_allclose(expect("converged", "", normal, y, init).se["mu"], y.std() / 3, rtol=1e-7)


def test_a_symmetric_start_is_left():
    """Rounding decides the way off the saddle, and about 3% of samples then end on another peak."""
    init, found = {"w": ml.simplex([0.5, 0.5]), "mu": np.zeros(2), "sigma": ml.positive(np.ones(2))}, 0
    for seed in range(20):
        y = np.random.default_rng(seed).normal([0.0, 15.0], size=(30, 2))
        fit = ml.mle(mixture, y.ravel(), init, strict=False)
        assert fit.status in ("converged", "no_maximum") and np.ptp(fit.params["mu"]) > 1e-3
        found += fit.ok and np.allclose(np.sort(fit.params["mu"]), y.mean(axis=0), atol=1e-6)
    assert found >= 16


@pytest.mark.parametrize("successes", [3, 5])
def test_a_softplus_by_hand_started_on_its_seam(successes):
    loglik = lambda eta, y: y * eta - jnp.where(eta > 0, eta, 0) - jnp.log1p(jnp.exp(-jnp.abs(eta)))
    y = 1.0 * (np.arange(10) < successes)
    fit = expect("converged", "", loglik, y, 0.0)
    assert_allclose([jax.nn.sigmoid(fit.params), fit.se], [y.mean(), (10 * y.var()) ** -0.5], rtol=1e-6)


@pytest.mark.parametrize("starts", [[7.0, 8.2], 12])
def test_several_starts_report_distinct_maxima(starts):
    fit = expect("converged", "", cauchy, np.array([-8.0, 7.5, 8.0, 8.5]), -7.0, starts=starts)
    assert fit.params > 7 and [other.params < -7 for other in fit.other_maxima] == [True]


# not_converged, and other criteria


def test_a_wrong_derivative_is_no_success():
    loglik = lambda eta, y: y * eta - jax.lax.stop_gradient(jnp.exp(eta))
    expect("not_converged", "theta", loglik, np.array([2.0, 4.0]), 0.0)


class Distance(Criterion):
    """Like a GMM criterion: at most zero, with no rows and no barrier."""

    unit = 1.0

    def __init__(self, conditions):
        value = lambda theta: -50 * jnp.sum(jnp.square(jnp.array(conditions(*theta))))
        self.derivatives = jax.jit(lambda theta: (value(theta), jax.grad(value)(theta), jax.hessian(value)(theta)))

    def evaluate(self, natural):
        value, gradient, hessian = map(np.asarray, self.derivatives(natural))
        return Evaluation(value, gradient, hessian, -value)

    def along(self, natural, directions):
        evaluation = self.evaluate(natural)
        return evaluation._replace(hessian=directions.T @ evaluation.hessian @ directions)


@pytest.mark.parametrize(
    ("conditions", "status", "culprits"),
    [
        (lambda a, b: [a - 2, a * b - 6], "converged", [False, False]),
        (lambda a, b: [a - 2, b + 1], "boundary", [False, True]),
        (lambda a, b: [jnp.exp(a), b - 3], "no_maximum", [True, False]),
        (lambda a, b: [a * b - 6], "not_identified", [True, True]),
    ],
)
def test_any_criterion_is_diagnosed(conditions, status, culprits):
    parameters = Parameters({"a": 1.0, "b": ml.positive(1.0)})
    outcome = search.maximise(Objective(Distance(conditions), parameters), parameters.start)
    assert (outcome.cause.status, outcome.culprits.tolist()) == (status, culprits)
