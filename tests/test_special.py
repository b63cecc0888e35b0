"""The special functions against mpmath: values, gradients and Hessians, in every mode and at the edges."""

import subprocess
import sys
from functools import cache
from itertools import count, product

import jax
import jax.numpy as jnp
import jax.scipy.special as jax_special
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mlestat import InputError, special

INF, NAN = np.inf, np.nan
MODES = {
    "forward": (jax.jacfwd, jax.jacfwd),
    "mixed": (jax.jacfwd, jax.jacrev),
    "reverse": (jax.jacrev, jax.jacrev),
}
# The members of a family are compiled together, because compiling is most of what these tests cost.
FAMILIES = {
    "betaln": [special.betaln],
    "log_rising": [special.log_rising],
    "log_ndtr": [special.log_ndtr],
    "gamma": [special.log_gammainc, special.log_gammaincc, special.gammainc, special.gammaincc],
    "beta": [special.log_betainc, special.log_betaincc, special.betainc],
    "t": [special.t_logcdf, special.t_cdf],
}


@pytest.fixture(autouse=True)
def many_digits():
    with mp.workdps(90):
        yield


@cache
def compiled(family, mode):
    """Value, gradient and Hessian of one member, in one row. A traced index picks the member."""
    outer, inner = MODES[mode]

    def row(member, point):
        def function(point):
            value = jnp.stack([f(*point) for f in FAMILIES[family]])[member]
            return value, value

        def gradient(point):
            slopes, value = inner(function, has_aux=True)(point)
            return slopes, (value, slopes)

        hessian, (value, slopes) = outer(gradient, has_aux=True)(point)
        return jnp.concatenate([value[None], slopes, hessian.ravel()])

    return jax.jit(row)


def computed(family, points, mode="forward"):
    """Axes: point, member of the family, then value, gradient and flattened Hessian."""
    members = range(len(FAMILIES[family]))
    return np.array([[compiled(family, mode)(i, np.array(p, float)) for i in members] for p in points])


def expected(reference, points):
    """The same from central differences of an mpmath function, with a relative step of 1e-20."""
    rows = []
    for point in points:
        steps = [mp.mpf(value or 1) / 10**20 for value in point]
        axes = range(len(point))

        @cache
        def at(sign, *moved, point=point, steps=steps):
            arguments = [value + sign * moved.count(i) * steps[i] for i, value in enumerate(point)]
            return np.atleast_1d(reference(*arguments))

        bend = lambda *moved, at=at: at(1, *sorted(moved)) + at(-1, *sorted(moved)) - 2 * at(0)
        slopes = [(at(1, i) - at(-1, i)) / (2 * steps[i]) for i in axes]
        hessian = [
            (bend(i) if i == j else (bend(i, j) - bend(i) - bend(j)) / 2) / (steps[i] * steps[j])
            for i, j in product(axes, axes)
        ]
        rows.append(np.array([at(0), *slopes, *hessian], float).T)
    return np.array(rows)


def assert_close(actual, desired, relative, absolute=1e-290):
    """Like assert_allclose, with tolerances that broadcast."""
    wrong = ~(np.abs(actual - desired) <= relative * np.abs(desired) + absolute)
    assert not wrong.any(), (np.argwhere(wrong), actual[wrong], desired[wrong])


def exact_gammaln(x):
    return mp.loggamma(x).real


def exact_log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


def continued_fraction(numerators):
    """1 / (1 + d1 / (1 + d2 / ...)). mpmath's own incomplete functions give up on huge shapes."""
    total, ratio, inverse, settled = mp.mpf(1), mp.mpf(1), 0, 0
    for d in numerators:
        ratio, inverse = 1 + d / ratio, 1 / (1 + d * inverse)
        total *= ratio * inverse
        settled = settled + 1 if abs(ratio * inverse - 1) < 1e-75 else 0
        if settled == 2:
            return 1 / total


def both_tails(log_tail, is_lower):
    """Log lower, log upper, lower, upper."""
    tail = mp.exp(log_tail) if log_tail > -1e5 else mp.mpf(0)
    logs = [log_tail, mp.log1p(-tail)][:: 1 if is_lower else -1]
    return [*logs, *[tail, 1 - tail][:: 1 if is_lower else -1]]


def with_plain(logs_and_plain):
    """Derivatives of a probability near one would drown in its value, so take them from the other tail."""
    log_lower, log_upper, lower, upper = np.moveaxis(logs_and_plain, 1, 0)
    lower_is_small = lower[:, :1] < 0.5
    slopes = np.where(lower_is_small, lower[:, 1:], -upper[:, 1:])
    lower, upper = np.hstack([lower[:, :1], slopes]), np.hstack([upper[:, :1], -slopes])
    return np.stack([log_lower, log_upper, lower, upper], axis=1)


def exact_gamma(a, x):
    front = a * mp.log(x) - x - mp.loggamma(a)
    if x < a + 20:
        terms = ((m // 2 if m % 2 == 0 else -a - m // 2) * x / ((a + m - 1) * (a + m)) for m in count(1))
        return both_tails(front + mp.log(continued_fraction(terms) / a), is_lower=True)
    terms = (m * (a - m) / ((x - a + 2 * m) ** 2 - 1) for m in count(1))
    return both_tails(front + mp.log(continued_fraction(terms) / (x - a + 1)), is_lower=False)


def exact_beta(a, b, x):
    is_lower = x < (a + 1) / (a + b + 2)
    if not is_lower:
        a, b, x = b, a, 1 - x
    factor = lambda m, odd: -(a + m) * (a + b + m) if odd else m * (b - m)
    terms = (factor(*divmod(m, 2)) * x / ((a + m - 1) * (a + m)) for m in count(1))
    front = a * mp.log(x) + b * mp.log1p(-x) + mp.loggamma(a + b) - mp.loggamma(a + 1) - mp.loggamma(b)
    return both_tails(front + mp.log(continued_fraction(terms)), is_lower)


def exact_t(x, df):
    log_outside = exact_beta(df / 2, mp.mpf(0.5), df / (df + x * x))[0]
    return both_tails(log_outside - mp.log(2), is_lower=x < 0)


def test_the_references_agree_with_mpmath():
    a, b = mp.mpf(2.5), mp.mpf(7.25)
    for x in map(mp.mpf, (0.1, 0.9)):
        assert mp.almosteq(exact_beta(a, b, x)[2], mp.betainc(a, b, 0, x, regularized=True), 1e-60)
        assert mp.almosteq(exact_gamma(a, 50 * x)[2], mp.gammainc(a, 0, 50 * x, regularized=True), 1e-60)
    assert mp.almosteq(exact_t(b, mp.mpf(1))[2], 0.5 + mp.atan(b) / mp.pi, 1e-60)


@pytest.mark.parametrize("order", [-1, 0, 1, 2, 3, 6])
def test_gammaln_and_its_derivatives(order):
    rng = np.random.default_rng(0)
    x = np.concatenate([10 ** rng.uniform(-12, 15, 30), rng.uniform(-15, 25, 40), [-1e-9, 0.5, 1, 2, 10]])
    desired = np.array([exact_gammaln(v) if order < 0 else mp.psi(order, v) for v in x], float)
    derivative = special.gammaln
    for _ in range(order + 1):
        derivative = jax.grad(derivative)
    named = {-1: special.gammaln, 0: special.digamma, 1: special.trigamma}
    for function in (jax.vmap(derivative), named.get(order, lambda x: special.polygamma(order, x))):
        assert_close(np.asarray(function(x)), desired, 2e-14, 1e-14 if order < 1 else 0)


def test_gammaln_at_poles_zeros_and_infinities():
    x = np.array([0, -1, -2, INF, -INF, NAN])
    assert_array_equal(special.gammaln(x), [INF, INF, INF, INF, INF, NAN])
    assert_array_equal(special.digamma(x), [-INF, NAN, NAN, INF, NAN, NAN])
    assert_array_equal(special.trigamma(x), [INF, INF, INF, 0, INF, NAN])
    assert_array_equal(special.gammaln(np.array([1, 2])), 0)
    assert_array_equal(special.betaln(np.array([0, 1, 1]), np.array([1, INF, NAN])), [INF, -INF, NAN])


@pytest.mark.parametrize("order", [-1, 1.5, np.arange(2)])
def test_polygamma_refuses_a_bad_order(order):
    with pytest.raises(InputError, match="order of polygamma"):
        special.polygamma(order, 1.0)


SHAPES = [1e-8, 1e-3, 0.5, 3, 9.9, 10.1, 47.3, 1e6, 1e10]


@pytest.mark.parametrize("mode", MODES)
def test_betaln(mode):
    points = [*product(SHAPES, SHAPES), (-0.5, 2.2), (20.2, -10.5), (-1.3, -2.4)]
    desired = expected(lambda a, b: exact_gammaln(a) + exact_gammaln(b) - exact_gammaln(a + b), points)
    # A derivative in one shape is a difference across the other, so a relatively tiny other costs digits.
    loss = np.array([max(min(a, 10) / abs(b), min(b, 10) / abs(a), 10) for a, b in points])
    assert_close(computed("betaln", points, mode), desired, 1e-14 * loss[:, None, None])


def test_log_rising():
    points = [*product([*SHAPES, 1e15], [1e-3, 0.5, 7, 300, 1e12]), (1e10, -3), (30, -25), (-2.5, 2)]
    desired = expected(lambda x, k: exact_gammaln(x + k) - exact_gammaln(x), points)
    loss = np.array([max(min(x, 10) / k, 10) for x, k in points])
    assert_close(computed("log_rising", points), desired, 1e-14 * loss[:, None, None])
    assert_allclose(computed("log_rising", [(3, 0), (1e10, 0)])[:, 0, [0, 1, 3]], 0, atol=1e-26)


@pytest.mark.parametrize("mode", MODES)
def test_log_ndtr(mode):
    points = [(x,) for x in [-1e15, -1e8, -1e4, -200, -40, *np.linspace(-20, 20, 81), -1e-9, 1e-9, 37]]
    assert_close(computed("log_ndtr", points, mode), expected(exact_log_ndtr, points), 1e-14)
    edges = computed("log_ndtr", [(INF,), (-INF,), (NAN,)], mode)[:, 0]
    assert_allclose(edges[:, :2], [[0, 0], [-INF, INF], [NAN, NAN]])
    assert edges[0, 2] == 0


def test_third_derivatives():
    third = lambda f, x: jax.jit(jax.jacfwd(jax.jacfwd(jax.jacfwd(f))))(x)
    for x in (-6.0, 0.0, 2.0):
        assert_allclose(third(special.log_ndtr, x), float(mp.diff(exact_log_ndtr, x, 3)), rtol=1e-11)
    desired = mp.diff(lambda a: mp.gammainc(a, 5 * a, regularized=True), 1.5, 3)
    assert_allclose(third(lambda a: special.gammaincc(a, 5 * a), 1.5), float(desired), rtol=1e-11)


def random_shapes(rng, size):
    return 10 ** np.where(rng.random(size) < 0.3, rng.uniform(-8, 8, size), rng.uniform(-1.5, 2, size))


@cache
def gamma_cases():
    rng = np.random.default_rng(1)
    points = [(a, a + rng.choice([-1, 1]) * rng.uniform(2, 6) * a**0.5) for a in [40, 300, 1e4, 1e6, 1e10]]
    points += [(3.5, 3.5), (200, 200), (2.1, 2.05), (0.099, 2), (0.101, 2), (1e10, 1e-100), (0.3, 1e12)]
    points += product([1e-8, 1e-3, 0.7, 12.5], [1e-100, 1e-5, 1.9, 2.1, 30, 1e4])
    points += zip(random_shapes(rng, 30), 10 ** rng.uniform(-2, 2.5, 30))
    return np.array(points), with_plain(expected(exact_gamma, points))


@cache
def beta_cases():
    rng = np.random.default_rng(2)
    points = [(1e10, 3e10, 0.24999), (1e6, 1e6, 0.502), (30, 1e10, 3e-9), (1e10, 0.4, 1 - 1e-10)]
    points += [(3.5, 3.5, 0.49), (4.2, 4.1, 0.5), (0.05, 3.9, 0.5), (0.05, 4.1, 0.5), (2.5, 1.5, 1e-30)]
    points += product([1e-6, 1e-3, 1e6], [2e-6, 0.6, 2e6], [1e-7, 0.6])
    points += zip(random_shapes(rng, 20), random_shapes(rng, 20), rng.random(20))
    return np.array(points), with_plain(expected(exact_beta, points))[:, :3]


@cache
def t_cases():
    points = list(product([-1e8, -30, -1.1, -0.9, 1e-6, 0.2, 4.5], [1e-3, 0.7, 5, 60, 1e6, 1e10]))
    return np.array(points), with_plain(expected(exact_t, points))[:, [0, 2]]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("family", "cases"), [("gamma", gamma_cases), ("beta", beta_cases)])
def test_incomplete_gamma_and_beta(family, cases, mode):
    points, desired = cases()
    shapes = points[:, :-1]
    # Rounding x moves a tail by about sqrt(shape) roundings, and a tiny shape costs the Hessian digits.
    tolerance = (2e-12 + 2e-14 * np.sqrt(shapes.max(axis=1)))[:, None, None]
    actual, hessian = computed(family, points, mode), 1 + points.shape[1]
    assert_close(actual[..., :hessian], desired[..., :hessian], tolerance)
    # A second derivative can pass through zero, so it is also measured against the product of two slopes.
    slopes = np.abs(desired[..., 1:hessian]) / np.sqrt(np.abs(desired[..., :1]) + 1e-290)
    products = np.einsum("pmi,pmj->pmij", slopes, slopes).reshape(desired[..., hessian:].shape)
    relative = 10 * tolerance + 1e-13 / shapes.min(axis=1)[:, None, None]
    assert_close(actual[..., hessian:], desired[..., hessian:], relative, tolerance * products + 1e-290)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_student_t(mode):
    points, desired = t_cases()
    # Derivatives in df are of order 1 / df ** 2 and come from terms of order 1 / df.
    in_df = np.array([0, 0, 1, 0, 1, 1, 1])
    tolerance = 1e-11 + 1e-14 * points[:, 1, None, None] * in_df
    absolute = np.where(np.arange(7) == 3, 1e-16 * (np.abs(points[:, :1, None]) < 1), 1e-290)
    assert_close(computed("t", points, mode), desired, tolerance, absolute)


def test_student_t_at_zero_and_infinite_df():
    density = lambda df: mp.gamma((df + 1) / 2) / mp.gamma(df / 2) / mp.sqrt(mp.pi * df)
    mixed = float(mp.diff(density, 5))
    desired = [0.5, float(density(mp.mpf(5))), 0, 0, mixed, mixed, 0]
    assert_allclose(computed("t", [(0, 5)], "reverse")[0, 1], desired, rtol=1e-12, atol=1e-16)
    x = [-50, -3, -0.5, 1.5]
    normal = computed("t", [(value, INF) for value in x])[:, 0, [0, 1, 3]]
    assert_allclose(normal, expected(exact_log_ndtr, [(value,) for value in x])[:, 0], rtol=1e-11)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize(
    ("family", "point", "values"),
    [
        ("gamma", (0.5, 0), [-INF, 0, 0, 1]),
        ("gamma", (3, INF), [0, -INF, 1, 0]),
        ("beta", (0.5, 3, 0), [-INF, 0, 0]),
        ("beta", (3, 0.5, 1), [0, -INF, 1]),
        ("t", (-INF, 4), [-INF, 0]),
        ("t", (INF, 4), [0, 1]),
    ],
)
def test_ends_of_the_support_have_zero_derivatives(family, point, values, mode):
    (rows,) = computed(family, [point], mode)
    assert_array_equal(rows[:, 0], values)
    assert_array_equal(rows[:, 1:], 0)


def test_limits_and_invalid_input_follow_jax():
    shapes = [-1, 0, 1.5, INF, NAN]
    points = [p for p in product(shapes, shapes) if p[0] != INF]  # JAX's versions differ there
    assert_allclose(computed("gamma", points)[:, 2, 0], jax_special.gammainc(*np.transpose(points)))
    points = list(product(shapes, shapes, [-0.5, 0, 0.3, 1, 1.5, NAN]))
    assert_allclose(computed("beta", points)[:, 2, 0], jax_special.betainc(*np.transpose(points)))
    assert np.isnan(computed("t", [(1, 0), (1, -2), (NAN, 3), (1, NAN), (INF, -1)])[..., 0]).all()


def test_integers_broadcast_and_batch():
    column, row = np.array([[1001], [3]], np.int32), np.array([1, 2, 5], np.int32)
    assert_allclose(special.gammaln(column)[0], float(mp.loggamma(1001)), rtol=1e-15)
    exact_slopes = {
        special.betaln: lambda a, b: mp.psi(0, a) - mp.psi(0, a + b),
        special.log_gammaincc: lambda a, x: mp.diff(lambda a: exact_gamma(a, x)[1], a, h=1e-20),
    }
    for function, slope in exact_slopes.items():
        assert function(column, row).shape == (2, 3)
        actual = jax.jit(jax.vmap(jax.grad(lambda a, f=function: f(a, row).sum())))(np.array([0.5, 3.0]))
        desired = [float(sum(slope(mp.mpf(a), int(v)) for v in row)) for a in (0.5, 3.0)]
        assert_allclose(actual, desired, rtol=1e-12)


def test_import_creates_no_array_and_loads_no_scipy_functions():
    script = (
        "import sys, jax, mlestat.special;"
        "jax.config.update('jax_num_cpu_devices', 2);"  # raises once an array has been made
        "assert not {'scipy.special', 'scipy.stats'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
