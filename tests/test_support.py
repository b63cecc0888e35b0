"""Sums and integrals over a support, against closed forms and mpmath."""

import math
import subprocess
import sys
from functools import cache

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax.scipy.special import gammaln, logsumexp

from mlestat.errors import InputError
from mlestat.numerics.quadrature import adaptive_rule
from mlestat.numerics.support import Support

UNIT = Support.interval(0, 1)


def normal(x, mean, sd):
    return -0.5 * ((x - mean) / sd) ** 2 - jnp.log(sd * math.sqrt(2 * math.pi))


def student(x, df, centre):
    constant = gammaln((df + 1) / 2) - gammaln(df / 2) - 0.5 * jnp.log(df * math.pi)
    return constant - (df + 1) / 2 * jnp.log1p((x - centre) ** 2 / df)


def gamma(x, shape, scale):
    return (shape - 1) * jnp.log(x / scale) - x / scale - gammaln(shape) - jnp.log(scale)


def lognormal(x, mean, sd):
    return normal(jnp.log(x), mean, sd) - jnp.log(x)


def beta(x, a, b):
    return (a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-x) + gammaln(a + b) - gammaln(a) - gammaln(b)


def poisson(k, mean):
    return jax.scipy.stats.poisson.logpmf(k, mean)  # -inf between the whole numbers


def negative_binomial(k, size, mean):
    ways = gammaln(k + size) - gammaln(size) - gammaln(k + 1)
    return ways - size * jnp.log1p(mean / size) - k * jnp.log1p(size / mean)


def laplace(x, mode, left, right):
    return jnp.where(x < mode, (x - mode) / left, (mode - x) / right) - jnp.log(left + right)


def uniform(x, lower, upper):
    return jnp.where((lower <= x) & (x <= upper), -jnp.log(upper - lower), -jnp.inf)


def pareto(x, start, shape):
    return jnp.where(x >= start, -(1 + 1 / shape) * jnp.log1p(shape * (x - start)), -jnp.inf)


def extreme_value(x, centre, shape):
    log_t = -jnp.log1p(shape * (x - centre)) / shape  # NaN outside its own support
    return (shape + 1) * log_t - jnp.exp(log_t)


def mixture(x, *means_and_sds):
    means, sds = jnp.array(means_and_sds[::2]), jnp.array(means_and_sds[1::2])
    return logsumexp(normal(x, means, sds)) - math.log(len(means))


# Every density here integrates to one.
DENSITIES = {
    normal: (Support.real, [(0, 1), (1e6, 1), (0, 1e-8), (0, 1e8), (-3, 0.01), (1e30, 1e29)]),
    student: (Support.real, [(1, 0), (1, 1e6), (0.3, 0), (5, -2), (30, 1e6)]),
    gamma: (Support.positive, [(0.05, 1), (1, 1), (3, 1e-9), (1e4, 1e5)]),
    lognormal: (Support.positive, [(0, 1), (20, 0.01), (-5, 8)]),
    beta: (UNIT, [(0.5, 0.5), (2000, 3), (1, 1), (0.1, 2)]),
    poisson: (Support.counts, [(1e-3,), (5,), (700,), (1e4,)]),
    negative_binomial: (Support.counts, [(1, 3), (1, 1e4), (0.1, 1e4), (50, 1e3)]),
    laplace: (Support.real, [(0, 1, 1), (0.3, 1, 1), (1e6, 1, 5), (-7, 1e-3, 10)]),
    uniform: (Support.real, [(0, 1), (3, 4), (-1, 10), (100, 103)]),
    pareto: (Support.real, [(0, 0.5), (2, -0.3), (2, -0.7), (2.2189553377700264, -0.4404152638813169)]),
    extreme_value: (Support.real, [(0, 0.3), (10, -0.3), (-4, -0.8), (1, 1.5)]),
    mixture: (
        Support.real,
        [
            (0, 1, 1e3, 1, 1e6, 1),
            (-50, 1, 0, 1, 50, 0.1),
            (1000, 1, 1030, 1, 1060, 1),
            (0, 100, 1e3, 1, -1e4, 3),
        ],
    ),
}


@cache
def integrator(density):
    def integrate(parameters):
        log_density = lambda x: density(x, *parameters)
        rule = DENSITIES[density][0].rule(log_density)
        return logsumexp(rule.log_weights + jax.vmap(log_density)(rule.points)), rule.error

    compiled = jax.jit(integrate)
    return lambda *parameters: tuple(map(float, compiled(np.array(parameters, dtype=float))))


@pytest.mark.parametrize("density", DENSITIES)
def test_densities_integrate_to_one(density):
    for parameters in DENSITIES[density][1]:
        log_integral, error = integrator(density)(*parameters)
        assert abs(log_integral) < 1e-10, parameters
        assert error < 1e-8, parameters


@pytest.mark.parametrize(
    ("density", "parameters", "limit"),
    [
        (poisson, (1e6,), 1e-8),
        (poisson, (1e9,), 1e-5),
        (gamma, (1e6, 1), 1e-8),
        (normal, (1e9, 1), 1e-6),
        (pareto, (2, -2), 1e-6),
    ],
)
def test_the_error_owns_up_to_rounding(density, parameters, limit):
    log_integral, error = integrator(density)(*parameters)
    assert abs(log_integral) < 3 * error < 3 * limit


@pytest.mark.slow
def test_random_densities_integrate_to_one():
    rng = np.random.default_rng(0)
    size = lambda low, high: 10 ** rng.uniform(low, high)
    place = lambda high: rng.choice([-1, 1]) * size(-2, high)
    for _ in range(300):
        for density, parameters in [
            (normal, (place(5), size(0, 8))),
            (student, (size(-0.3, 2), place(5))),
            (gamma, (size(-1.2, 3), size(-8, 8))),
            (poisson, (size(-5, 4),)),
            (laplace, (place(4), size(-1, 3), size(-1, 3))),
            (pareto, (place(1), rng.uniform(-1, 2))),
            (mixture, (place(3), size(-0.3, 0.3), place(4), size(-0.3, 0.3), place(5), size(-0.3, 0.3))),
        ]:
            log_integral, error = integrator(density)(*parameters)
            assert abs(log_integral) < 1e-10 and error < 1e-8, (density, parameters)


@pytest.mark.parametrize(
    ("density", "parameters"),
    [
        (gamma, (-0.5, 1)),
        (beta, (1, 1e-3)),
        (normal, (0, 1e70)),
        (normal, (0, -1)),
        (uniform, (1e6, 1e6 + 1)),
        (pareto, (2, -50)),
    ],
)
def test_the_error_is_infinite_where_the_rule_fails(density, parameters):
    assert integrator(density)(*parameters)[1] == math.inf


def test_von_mises_with_its_mode_at_the_ends():
    circle = Support.interval(-math.pi, math.pi)
    kappas = np.array([0.0, 2.0, 1e4])
    found = jax.vmap(lambda kappa: circle.log_integral(lambda x: -kappa * jnp.cos(x)))(kappas)
    expected = [float(mpmath.log(2 * mpmath.pi * mpmath.besseli(0, kappa))) for kappa in kappas]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10)


def cumulants(log_partition, eta):
    """The first four derivatives, from one nest of forward passes."""
    tower = lambda eta: [log_partition(eta)]
    for _ in range(4):
        tower = lambda eta, lower=tower: (lambda v, d: [*v, d[-1]])(*jax.jvp(lower, (eta,), (1.0,)))
    return jax.jit(tower)(eta)[1:]


def test_cumulants_of_a_poisson():
    log_partition = lambda eta: Support.counts.log_integral(lambda k: eta * k - gammaln(k + 1))
    np.testing.assert_allclose(cumulants(log_partition, math.log(7)), 7, rtol=1e-9)


def test_cumulants_at_a_pole():
    log_partition = lambda shape: Support.positive.log_integral(lambda x: (shape - 1) * jnp.log(x) - x)
    expected = [float(mpmath.polygamma(order, 0.05)) for order in range(4)]
    np.testing.assert_allclose(cumulants(log_partition, 0.05), expected, rtol=1e-8)


def test_reverse_derivatives_are_not_poisoned_where_the_density_is_nan():
    log_partition = lambda eta: Support.real.log_integral(lambda x: eta[0] * jnp.log(x) + eta[1] * x)
    hessian = jax.jit(jax.jacrev(jax.jacrev(log_partition)))(np.array([2.0, -2.0]))
    np.testing.assert_allclose(hessian, [[float(mpmath.polygamma(1, 3)), 0.5], [0.5, 0.75]], rtol=1e-10)


def test_expectation_of_a_pytree_and_its_gradient():
    def moments(rate):
        return Support.positive.expectation(lambda x: {"x": jnp.array([x, x**2]), "tail": x > 1}, lambda x: -rate * x)

    value, slope = jax.jvp(moments, (2.0,), (1.0,))
    np.testing.assert_allclose([*value["x"], value["tail"]], [0.5, 0.5, math.exp(-2)], rtol=1e-10)
    np.testing.assert_allclose([*slope["x"], slope["tail"]], [-0.25, -0.5, -math.exp(-2)], rtol=1e-10)


@pytest.mark.slow
def test_moments_of_a_t_are_right_or_refused():
    variance = lambda df: Support.real.expectation(jnp.square, lambda x: student(x, df, 0.0))
    np.testing.assert_allclose(jax.vmap(variance)(np.array([5, 2.5, 2, 1])), [5 / 3, 5, np.nan, np.nan], 1e-10)
    with pytest.raises(InputError, match="expectation does not exist"):
        Support.real.expectation(lambda x: x, lambda x: student(x, 1.0, 0.0))


def test_a_probe_that_is_unbounded_at_a_pole():
    mean_log = UNIT.expectation(lambda x: jnp.log1p(-x), lambda x: beta(x, 0.5, 0.5))
    assert mean_log == pytest.approx(-2 * math.log(2), rel=3e-8)


def test_an_overflow_does_not_pass_for_convergence():
    generating = lambda t: Support.positive.expectation(lambda x: jnp.exp(t * x), lambda x: -x)
    np.testing.assert_allclose(jax.vmap(generating)(np.array([0.5, 1.0, 2.0])), [2, np.nan, np.nan], 1e-10)


@pytest.mark.slow
def test_refusals_name_their_cause_and_give_nan_under_a_trace():
    log_partition = lambda eta, **options: Support.counts.log_integral(
        lambda k: eta[0] * k - eta[1] * gammaln(k + 1), **options
    )
    noisy = np.array([math.log(1e9), 1.0])
    for eta, cause in [
        ([0.1, 0], "diverges"),
        ([0, 0], "diverges"),
        ([np.nan, 1], "no mass"),
        (noisy, "tolerance"),
    ]:
        with pytest.raises(InputError, match=cause):
            log_partition(np.array(eta, dtype=float))
    assert log_partition(noisy, tolerance=1e-4) == pytest.approx(1e9, abs=1e-4)
    with pytest.raises(InputError, match="diverges"):
        jax.grad(log_partition)(jnp.array([0.1, 0.0]))
    value, gradient = jax.jit(jax.value_and_grad(log_partition))(np.array([0.1, 0.0]))
    assert np.isnan(value) and np.isnan(gradient).all()


def test_repeat_calls_are_compiled_once_and_never_stale():
    rate = np.array([2.0])
    log_density = lambda k: -jnp.sum(rate * k)
    geometric = lambda: pytest.approx(-math.log(-math.expm1(-rate[0])), abs=1e-10)
    assert Support.counts.log_integral(log_density) == geometric()
    compiled = adaptive_rule._cache_size()
    rate[0] = 1e-6
    assert Support.counts.log_integral(log_density) == geometric()
    assert adaptive_rule._cache_size() == compiled


def test_a_changed_number_in_a_closure_is_seen():
    support, excluded = Support.values([0, 1, 2]), 0.0
    log_density = lambda x: jnp.where(x == excluded, -jnp.inf, 0.0)
    assert support.expectation(lambda x: x, log_density) == pytest.approx(1.5)
    excluded = 2.0
    assert support.expectation(lambda x: x, log_density) == pytest.approx(0.5)


def test_finite_sets():
    eta = jnp.array([0.0, 1.0, -2.0])
    means = jax.grad(lambda eta: Support.values(np.eye(3)).log_integral(lambda x: x @ eta))(eta)
    np.testing.assert_allclose(means, np.exp(eta) / np.exp(eta).sum(), rtol=1e-14)
    slope = jax.grad(lambda power: Support.values([-1, 0, 1, 2]).log_integral(lambda x: power * jnp.log(x)))
    assert slope(1.0) == pytest.approx(2 * math.log(2) / 3)
    with pytest.raises(InputError, match="NaN or infinite"):
        Support.values([0, 1]).expectation(jnp.log, lambda x: 0.0)
    with pytest.raises(InputError, match=r"\+inf"):
        Support.values([0, 1]).log_integral(lambda x: -jnp.log(x))


@pytest.mark.parametrize("convert", [np.array, jnp.array])
def test_contains(convert):
    x = convert([-1, 0, 0.5, 1, 2, np.inf, np.nan])
    for support, expected in [
        (Support.real, [1, 1, 1, 1, 1, 0, 0]),
        (Support.positive, [0, 0, 1, 1, 1, 0, 0]),
        (Support.counts, [0, 1, 0, 1, 1, 0, 0]),
        (UNIT, [0, 1, 1, 1, 0, 0, 0]),
        (Support.values([-1, 2]), [1, 0, 0, 0, 1, 0, 0]),
    ]:
        np.testing.assert_array_equal(support.contains(x), expected)
    np.testing.assert_array_equal(Support.values(np.eye(2)).contains(convert([[0, 1], [1, 1]])), [1, 0])


def test_supports_are_values():
    assert {Support.interval(-np.inf, np.inf), Support.values((0, 1))} == {
        Support.real,
        Support.values([0, 1]),
    }
    assert len({Support.real, Support.positive, Support.counts, UNIT}) == 4
    assert repr(UNIT) == "Support.interval(0.0, 1.0)"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Support.interval(1, 0), "lower < upper"),
        (lambda: Support.interval(0, np.nan), "lower < upper"),
        (lambda: Support.interval(1, 1 + 1e-15), "too narrow"),
        (lambda: jax.jit(lambda end: Support.interval(0, end))(1.0), "fixed numbers"),
        (lambda: Support.values([]), "one or more"),
        (lambda: Support.values([1, 1]), "distinct"),
        (lambda: Support.values([[1], [1, 2]]), "one length"),
        (lambda: Support.values(np.eye(2)).contains(np.eye(3)), "shape"),
        (lambda: Support.real.rule(lambda x: jnp.array([x, x])), "one number"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_importing_is_light():
    check = "import sys, jax, mlestat.numerics.support; assert not (jax.live_arrays() or 'scipy' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
