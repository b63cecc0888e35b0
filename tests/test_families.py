"""The built-in families as distributions, against SciPy and mpmath."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from distributions import CASES, UNIVARIATE, log_density
from numpy.testing import assert_allclose
from scipy import stats

import mlestat as ml
from mlestat import families


@pytest.mark.parametrize("name", UNIVARIATE)
def test_density_and_tails_match_scipy(name):
    family, (params, reference) = getattr(families, name), CASES[name]
    peer = reference(**params)
    x = np.append(peer.ppf([1e-4, 0.1, 0.5, 0.8, 1 - 1e-4]), [-1e3, -0.5, 0.25, 1.5, 9, 11])
    x = x[:5] if name == "von_mises" else x[(x > -1e3) | (peer.support()[0] > -np.inf)]
    with np.errstate(all="ignore"):
        assert_allclose(family.logpdf(params, x), log_density(peer, x), rtol=1e-11, atol=1e-13)
        assert_allclose(family.logcdf(params, x), peer.logcdf(x), rtol=1e-8, atol=1e-12)
        assert_allclose(family.logsf(params, x), peer.logsf(x), rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("name", ["multivariate_normal", "dirichlet"])
def test_density_and_draws_of_vectors(name):
    family, (params, reference) = getattr(families, name), CASES[name]
    x, peer = np.asarray(family.sample(jax.random.key(0), params, 20_000)), reference(**params)
    assert_allclose(family.logpdf(params, x[:9]), [peer.logpdf(row) for row in x[:9]], rtol=1e-11)
    assert_allclose(np.cov(x.T), peer.cov() if name == "dirichlet" else peer.cov, rtol=0.08)
    with pytest.raises(ml.InputError, match="no logcdf"):
        family.logcdf(params, x)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in ["binomial", "geometric", "negative_binomial", "von_mises", "weibull", "gev", "gpd"]),
        ("poisson", {"rate": 1e9}),
        ("von_mises", {"kappa": 1e9}),
        ("von_mises", {"kappa": 1e-9}),
    ],
)
def test_draws_have_the_distribution(name, changes):
    params = CASES[name][0] | changes | ({"loc": 0.0} if name == "von_mises" else {})
    x, peer = np.asarray(getattr(families, name).sample(jax.random.key(1), params, 50_000)), CASES[name][1](**params)
    points = np.quantile(x, np.linspace(0.02, 0.98, 25), method="lower")
    assert np.abs((x[:, None] <= points).mean(axis=0) - peer.cdf(points)).max() < 1.8 / np.sqrt(x.size)


def gev_variate(x, loc, scale, shape):
    return mp.log1p(shape * (x - loc) / scale) / shape if shape else (x - loc) / scale


def gev_density(x, loc, scale, shape):
    y = gev_variate(x, loc, scale, shape)
    return -(1 + shape) * y - mp.exp(-y) - mp.log(scale)


def negative_binomial(x, mean, dispersion):
    rising = sum(mp.log1p(j * dispersion) for j in range(int(x)))
    decay = gev_variate(mean, 0, 1, dispersion) * (1 + x * dispersion)
    return rising + x * mp.log(mean) - decay - mp.loggamma(x + 1)


def von_mises_tail(x, loc, kappa):
    ends = [x - loc + step for step in (0, 0.01, 0.05, 0.3)] + [mp.pi]
    tail = mp.quad(lambda t: mp.exp(kappa * (mp.cos(t) - mp.cos(x - loc))), ends, method="gauss-legendre", maxdegree=4)
    return mp.log(tail / (2 * mp.pi * mp.besseli(0, kappa))) + kappa * mp.cos(x - loc)


complement = lambda hazard: mp.log1p(-mp.exp(-hazard)) if hazard > 1 else mp.log(-mp.expm1(-hazard))
EXACT = {
    "gev.logpdf": (gev_density, [(2, 0.5, 2, s) for s in (0, 1e-9, -1e-4, 0.13, 0.14, -0.9)]),
    "gev.logsf": (lambda *a: complement(mp.exp(-gev_variate(*a))), [(2000, 0, 2, 0), (1e90, 0, 1, 0.1), (-3, 0, 1, 0)]),
    "gpd.logcdf": (lambda x, *a: complement(gev_variate(x, 0, *a)), [(1e-30, 2, 0.3), (80, 1, 0), (1, 1, -0.5)]),
    "weibull.logcdf": (lambda x, k, s: complement((x / s) ** k), [(1e-200, 3, 2), (9, 3, 2), (1, 3, 2)]),
    "logistic.logcdf": (lambda x, m, s: -mp.log1p(mp.exp((m - x) / s)), [(1, 1, 2), (100, 0, 1), (-900, 0, 1)]),
    "negative_binomial.logpdf": (negative_binomial, [(7, 3, a) for a in (0, 1e-12, 1e-4, 0.099, 0.101, 50)]),
    "von_mises.logpdf": (
        lambda x, m, k: k * mp.cos(x - m) - mp.log(2 * mp.pi * mp.besseli(0, k)),
        [(1, 0.3, 0), (1, 0.3, 39), (1, 0.3, 41), (1e-4, 0, 1e8)],
    ),
    "von_mises.logsf": (von_mises_tail, [(2, 0, 500), (0.5, 0.5, 3)]),
}


@pytest.mark.parametrize("case", EXACT)
def test_values_and_two_derivatives_where_plain_formulas_fail(case):
    name, method = case.split(".")
    (exact, points), names = EXACT[case], list(CASES[name][0])
    own = lambda at, x: getattr(getattr(families, name), method)(dict(zip(names, at)), x)
    derivatives = jax.jit(lambda *a: (own(*a), jax.grad(own)(*a), jax.hessian(own)(*a)))
    units = np.eye(len(names), dtype=int)
    for x, *at in points:
        with mp.workdps(30):
            slope = lambda orders, x=x, at=at: float(mp.diff(lambda *p: exact(mp.mpf(x), *p), at, orders.tolist()))
            wanted = slope(0 * units[0]), list(map(slope, units)), [[slope(i + j) for i in units] for j in units]
        for found, right in zip(derivatives(jnp.array(at, float), float(x)), wanted):
            assert_allclose(found, right, rtol=1e-7, atol=1e-13 * np.abs(right).max(), err_msg=str((x, at)))


@pytest.mark.parametrize("name", ["weibull", "gev", "gpd", "geometric", "categorical"])
def test_values_outside_the_support_have_finite_derivatives(name):
    family, params = getattr(families, name), jax.tree.map(jnp.float64, CASES[name][0])
    x = jnp.array([-np.inf, -1e3, 0, 1, 1e3, np.inf])
    every = lambda p: jnp.stack([family.logpdf(p, x), family.logcdf(p, x), family.logsf(p, x)])
    values, slopes = jax.jit(lambda p: (every(p), jax.jacrev(every)(p)))(params)
    assert all(np.isfinite(slope).all() for slope in jax.tree.leaves(slopes))
    assert values[:, [0, -1]].tolist() == [[-np.inf, -np.inf], [-np.inf, 0], [0, -np.inf]]


def test_edges_of_the_parameters():
    assert families.poisson.logpdf({"rate": 0}, [0, 1]).tolist() == [0, -np.inf]
    assert jax.grad(lambda rate: families.poisson.logpdf({"rate": rate}, 0))(0.0) == -1
    assert families.bernoulli.logpdf({"p": 1}, [0, 1]).tolist() == [-np.inf, 0]
    limit = {"mean": 3, "dispersion": 0}
    assert_allclose(families.negative_binomial.logsf(limit, [0, 3, 30]), stats.poisson(3).logsf([0, 3, 30]))
    slope = jax.grad(lambda a: families.beta.logpdf({"a": a, "b": 1}, 0.3))(1.0)
    assert_allclose(slope, 1 + np.log(0.3))


def test_bad_parameters_give_nan_or_an_error():
    assert np.isnan(families.gamma.logpdf({"shape": -0.5, "scale": 1}, 1))
    assert np.isnan(families.categorical.logpdf({"p": [0.5, 0.6]}, 1))
    assert np.isnan(families.poisson.logpdf({"rate": 1}, np.nan))
    drawn = families.von_mises.sample(jax.random.key(0), {"loc": 0, "kappa": [1, -1]})
    assert np.isnan(drawn).tolist() == [False, True]
    with pytest.raises(ml.InputError, match="shape and scale, but got shape and rate"):
        families.gamma.logpdf({"shape": 1, "rate": 1}, 1)
    with pytest.raises(ml.InputError, match="does not fit"):
        families.poisson.sample(jax.random.key(0), {"rate": [1, 2]}, 5)


def test_a_hurdle_model_from_building_blocks():
    y, gamma = np.random.default_rng(0).gamma(2, size=300), families.gamma
    init = {"shape": ml.positive(1.0), "scale": ml.positive(1.0)}
    hurdle = lambda p, y: jnp.where(y > 0, jnp.log1p(-p["zero"]) + gamma.logpdf(p, y), jnp.log(p["zero"]))
    fit = ml.mle(hurdle, np.append(y, np.zeros(100)), init | {"zero": ml.bounded(0.5, 0, 1)})
    assert_allclose(list(fit.params.values()), [*stats.gamma.fit(y, floc=0)[::2], 0.25])
