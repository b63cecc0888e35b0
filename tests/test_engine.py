"""The engine's value, gradient and Hessian against plain JAX, whatever the function and the memory layout."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from jax import lax
from jax.scipy import special, stats
from numpy.testing import assert_allclose

import mlestat as ml
from mlestat.engine import pieces
from mlestat.engine.binding import bind
from mlestat.engine.structure import find_structure
from mlestat.estimators.likelihood import RowSum
from mlestat.inputs.parameters import Parameters


def engine(loglik, data, point, frequencies=None):
    """The only use of private names: the derivatives at a point, and in how many directions a row is moved."""
    parameters = Parameters(point)
    function = bind(loglik, "loglik", parameters.layout, data, frequencies, None, "raise")
    return SimpleNamespace(
        derivatives=lambda: tuple(RowSum(function).evaluate(parameters.values))[:3],
        directions=lambda: find_structure(function.program.graph).directions,
    )


def plain(loglik, data, point):
    """The same from `jax.hessian`, with the elements in the order of `point`."""
    ends = np.cumsum([np.size(leaf) for leaf in point.values()])

    def total(vector):
        params = {name: part.reshape(np.shape(point[name])) for name, part in zip(point, jnp.split(vector, ends))}
        return jax.vmap(loglik, (None, 0))(params, data).sum()

    vector = np.concatenate([np.ravel(leaf) for leaf in point.values()])
    everything = jax.jit(lambda at: (total(at), jax.grad(total)(at), jax.hessian(total)(at)))
    return everything.lower(vector).compile({"xla_backend_optimization_level": 0})(vector)


def assert_same(found, expected, tolerance=1e-10):
    for ours, theirs in zip(found, expected, strict=True):
        assert np.isfinite(theirs).all()
        assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance * np.abs(theirs).max())


def assert_exact(loglik, data, point, reference=None):
    assert_same(engine(loglik, data, point).derivatives(), plain(reference or loglik, data, point))


RNG = np.random.default_rng(0)
N = 37
DATA = {name: RNG.normal(size=(N, *shape)) for name, shape in {"x": [4], "X": [3, 4], "y": [], "age": []}.items()}
DATA |= {"g": RNG.integers(0, 4, N), "seen": RNG.random(N) < 0.5}
POINT = {name: RNG.normal(size=shape) / 4 for name, shape in {"b": 4, "B": (4, 3), "v": 8, "a": (), "s": ()}.items()}

# Each spelling of linear indices, with the number of values through which it meets a row.
SPELLINGS = {
    "x @ b": (1, lambda p, r: r["x"] @ p["b"]),
    "b @ x": (1, lambda p, r: p["b"] @ r["x"]),
    "dot": (1, lambda p, r: jnp.dot(r["x"], p["b"])),
    "vdot": (1, lambda p, r: jnp.vdot(p["b"], r["x"])),
    "einsum": (1, lambda p, r: jnp.einsum("ij,ji", r["X"], p["B"])),
    "sum": (1, lambda p, r: jnp.sum(r["x"] * p["b"])),
    "masked sum": (1, lambda p, r: (p["b"] * r["x"] * r["seen"]).sum()),
    "mean": (1, lambda p, r: jnp.mean(r["x"] * p["b"])),
    "x @ B": (3, lambda p, r: r["x"] @ p["B"]),
    "B.T @ x": (3, lambda p, r: p["B"].T @ r["x"]),
    "x @ B + intercepts": (3, lambda p, r: r["x"] @ p["B"] + p["v"][:3]),
    "X @ b": (3, lambda p, r: r["X"] @ p["b"]),
    "X @ B": (9, lambda p, r: r["X"] @ p["B"]),
    "batched sum": (3, lambda p, r: jnp.sum(r["X"] * p["B"].T, axis=1)),
    "slices": (2, lambda p, r: jnp.tanh(r["x"] @ p["v"][:4]) * (r["x"] @ p["v"][4:])),
    "intercept in the vector": (1, lambda p, r: p["v"][0] + r["x"] @ p["v"][1:5]),
    "several": (3, lambda p, r: jnp.sin(r["x"] @ p["b"]) * (r["X"][0] @ p["v"][:4]) / jnp.exp(p["s"])),
    "nested jit": (1, lambda p, r: jax.jit(lambda b, x: jax.jit(jnp.dot)(x, b))(p["b"], r["x"])),
    "written out": (1, lambda p, r: p["a"] + p["s"] * r["age"] - r["y"] / 2 * p["b"][1] + r["g"]),
    "stack": (1, lambda p, r: jnp.stack([1.0, r["age"], r["g"], r["seen"]]) @ p["b"]),
    "array": (1, lambda p, r: jnp.array([1.0, r["age"], r["age"] ** 2, r["y"]]) @ p["b"]),
    "bent coefficients": (1, lambda p, r: r["x"] @ jnp.exp(p["b"] * p["s"])),
    "group effect": (5, lambda p, r: p["b"][r["g"]] + r["x"] @ p["v"][:4]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_linear_indices_are_found(spelling):
    count, index = SPELLINGS[spelling]
    loglik = lambda p, row: -jnp.log1p(jnp.sum(jnp.exp(index(p, row))) * row["y"] ** 2)
    assert engine(loglik, DATA, POINT).directions() <= count


LINKS = [jnp.tanh, jnp.sin, jnp.negative, jax.nn.softplus, lambda u: u, lambda u: u**2, lambda u: u / 3]
JOINS = [
    jnp.add,
    jnp.subtract,
    jnp.multiply,
    jnp.logaddexp,
    lambda u, v: u / (2 + jnp.cos(v)),
    lambda u, v: jnp.where(u > 0.1, u, v),
    lambda u, v: u + v * u,
]
OTHERS = [lambda p, r: p["a"], lambda p, r: r["age"], lambda p, r: jnp.exp(p["v"][:3]), lambda p, r: r["X"][:, 0]]


def generate(rng, leaves):
    """A random expression that uses each of the leaves."""
    link = rng.choice(LINKS)
    if len(leaves) == 1:
        return lambda p, row: link(leaves[0](p, row))
    cut, join = rng.integers(1, len(leaves)), rng.choice(JOINS)
    left, right = generate(rng, leaves[:cut]), generate(rng, leaves[cut:])
    return lambda p, row: link(join(left(p, row), right(p, row)))


@pytest.mark.parametrize("seed", range(8))
def test_generated_models(seed):
    rng = np.random.default_rng(seed)
    indices = [index for _, index in SPELLINGS.values()][seed % 8 :: 8]  # the seeds cover all spellings
    model = generate(rng, rng.permutation([*indices, *rng.choice(OTHERS, 2)]))
    assert_exact(lambda p, row: jnp.sum(jnp.cos(model(p, row) - row["y"])), DATA, POINT)


@jax.custom_jvp
def doubled_slope(u):
    return jnp.sin(u)


doubled_slope.defjvp(lambda primals, tangents: (doubled_slope(*primals), 2 * jnp.cos(*primals) * tangents[0]))


@jax.custom_vjp
def reverse_only(u):
    return lax.stop_gradient(jnp.sin(u))


reverse_only.defvjp(lambda u: (jnp.sin(u), u), lambda u, cotangent: (jnp.cos(u) * cotangent,))


def recursion(p, row):
    step = lambda state, x: (jnp.tanh(p["a"] * state + x @ p["b"]), state**2)
    return lax.scan(step, row["y"], row["X"])[1].sum()


def loop_of_varying_length(p, row):
    step = lambda state: (state[0] + 1, jnp.sin(state[1]) * p["a"] + row["y"])
    return lax.while_loop(lambda state: state[0] < row["g"], step, (0, row["x"] @ p["b"]))[1] ** 2


def loop_unrolled(p, row):
    state = row["x"] @ p["b"]
    for trip in range(3):
        state = jnp.where(trip < row["g"], jnp.sin(state) * p["a"] + row["y"], state)
    return state**2


OPAQUE = {
    "scan": recursion,
    "cond": lambda p, r: lax.cond(r["seen"], lambda u: jnp.exp(u * p["a"]), jnp.sin, r["x"] @ p["b"]),
    "switch": lambda p, r: lax.switch(r["g"], [jnp.sin, jnp.exp, special.log_ndtr], p["a"] * r["x"] @ p["b"]),
    "checkpoint": lambda p, r: jax.checkpoint(recursion)(p, r),
    "custom_jvp": lambda p, r: doubled_slope(r["x"] @ p["b"]) * doubled_slope(p["a"]),
    "solve": lambda p, r: r["x"] @ jnp.linalg.solve(jnp.eye(4) + jnp.outer(p["b"], p["b"]) * r["y"] ** 2, r["x"]),
    "sort": lambda p, r: jnp.sum(jnp.sort(p["b"] * r["x"]) ** 2 * jnp.arange(4)),
    "interp": lambda p, r: jnp.interp(r["y"], jnp.arange(4.0) - 2, p["b"]) ** 2,
    "random draws": lambda p, r: special.logsumexp(p["a"] * r["y"] * jax.random.normal(jax.random.key(0), (5,))),
}
SMALL = {"b": POINT["b"], "a": POINT["a"]}


@pytest.mark.parametrize("name", OPAQUE)
def test_functions_without_structure(name):
    assert_exact(OPAQUE[name], DATA, SMALL)


def test_a_custom_vjp():
    model = lambda sine: lambda p, row: sine(row["x"] @ p["b"]) * sine(p["a"])
    assert_exact(model(reverse_only), DATA, SMALL, model(jnp.sin))


def test_special_functions_under_the_users_own_grad():
    model = lambda hazard: lambda p, row: hazard(row["x"] @ p["b"]) * p["a"]
    reference = model(lambda u: stats.norm.pdf(u) / stats.norm.cdf(u))
    assert_exact(model(jax.grad(special.log_ndtr)), DATA, SMALL, reference)
    value = engine(lambda p, y: p * jax.grad(special.betaln)(y, 3.0), [2.0], 1.0).derivatives()[0]
    assert_allclose(value, scipy.special.digamma(2) - scipy.special.digamma(5))


@pytest.mark.parametrize("betaln", [special.betaln, ml.special.betaln], ids=["jax", "mlestat"])
def test_special_functions_under_the_users_own_vmap(betaln):
    shapes = 1 + np.arange(9.0).reshape(3, 3)
    value = lambda a, b, axes: engine(
        lambda p, y: p * jnp.sum(jax.vmap(betaln, axes)(a * y, b * y) * shapes), [1.0], 1.0
    ).derivatives()[0]
    expected = lambda a, b: np.sum(scipy.special.betaln(a, b) * shapes)
    assert_allclose(value(shapes[0], shapes, 0), expected(shapes[0][:, None], shapes))
    assert_allclose(value(shapes, shapes, (0, 1)), expected(shapes, shapes.T))


@pytest.mark.parametrize("length", [1200, 1201])
def test_a_long_scan(length):
    def filtered(p, y):
        def step(carry, pair):
            level, count = carry
            error = pair[0] - level.sum() * pair[1]
            return (jnp.tanh(level * p["b"] + p["a"] * error), count + 1), (error, level * count)

        (last, _), (errors, levels) = jax.lax.scan(step, (p["b"], 0), (y, jnp.cos(y)))
        decayed = jax.lax.fori_loop(0, length, lambda _, own: own * jnp.cos(p["a"] / 20), y[0])
        return last.sum() + decayed - errors**2 @ np.linspace(0, 1, length) + levels[::7].mean()

    assert_exact(filtered, np.random.default_rng(0).normal(size=(2, length)), {"a": 0.3, "b": np.array([0.5, -0.2])})


def test_a_while_loop():
    assert_exact(loop_of_varying_length, DATA, SMALL, loop_unrolled)


# Where y is negative, each of these is NaN or infinite, or has such a slope.
HAZARDS = {
    "log": lambda u, y: jnp.log(jnp.exp(u) * jnp.maximum(y, 0)) ** 2,
    "power": lambda u, y: (y * jnp.exp(u)) ** (1 + u**2),
    "overflow": lambda u, y: jnp.exp(u**2 + jnp.where(y < 0, 1e4, 0)),
    "open limit": lambda u, y: stats.norm.cdf(jnp.where(y < 0, jnp.inf, y) / jnp.exp(u)),
    "tail": lambda u, y: stats.gamma.logsf(jnp.sqrt(y) * jnp.exp(u), 2.0),
    "product": lambda u, y: (jnp.log(y) * jnp.ones(2)) @ jnp.stack([u, u**2]),
    "lookup": lambda u, y: jnp.stack([u, u**2])[jnp.where(y < 0, 5, 1)] ** 2,
}


@pytest.mark.parametrize("name", HAZARDS)
def test_an_unused_branch_does_no_harm(name):
    def model(safe):
        return lambda p, r: jnp.where(r["y"] > 0, HAZARDS[name](r["x"] @ p["b"], safe(r["y"])), p["a"] ** 3)

    assert_exact(model(lambda y: y), DATA, SMALL, model(jnp.abs))


def test_an_unused_branch_with_a_design_that_is_not_finite():
    def model(safe):
        return lambda p, r: jnp.where(r["y"] > 0, jnp.sin(jnp.log(safe(r["y"]) * r["x"] ** 2) @ p["b"]), p["a"] ** 3)

    assert_exact(model(lambda y: y), DATA, SMALL, model(jnp.abs))


def logit(beta, row):
    index = row["x"] @ beta
    return row["y"] * index - jax.nn.softplus(index)


def logit_derivatives(beta, x, y, counts=1.0):
    x = x.astype(float)
    index = x @ beta
    chance = scipy.special.expit(index)
    value = np.sum(counts * (y * index - np.logaddexp(0, index)))
    return value, (counts * (y - chance)) @ x, -(x.T * (counts * chance * (1 - chance))) @ x


def simulate_logit(rows, seed=1):
    rng = np.random.default_rng(seed)
    x = np.c_[np.ones(rows), rng.integers(-3, 4, (rows, 4))]
    return x, rng.random(rows) < scipy.special.expit(x @ BETA)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


BETA = np.array([0.3, -0.5, 0.2, 0.0, 0.1])
LAYOUTS = {
    "rows": lambda x: x,
    "column-major": np.asfortranarray,
    "strided": lambda x: np.repeat(np.repeat(x, 2, axis=0), 3, axis=1)[::2, ::3],
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "part of a column-major array": lambda x: np.asfortranarray(np.r_[x, x])[: len(x)],
    "unaligned": lambda x: np.frombuffer(b"1" + x.tobytes(), offset=1).reshape(x.shape),
    "read-only": read_only,
    "big-endian": lambda x: x.astype(">f8"),
    "float32": lambda x: x.astype(np.float32),
    "int8": lambda x: x.astype(np.int8),
    "jax": jnp.asarray,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_and_number_of_blocks(layout):
    for rows in (1, 513, 70_001, 200_003):
        x, y = simulate_logit(rows)
        found = engine(logit, {"x": LAYOUTS[layout](x), "y": y}, BETA).derivatives()
        assert_same(found, logit_derivatives(BETA, x, y))


@pytest.mark.parametrize(("shape", "dtype"), [((2,), float), ((5,), np.int8), ((3, 3), np.float32), ((16,), float)])
def test_a_large_column_major_array_is_read_in_place(monkeypatch, shape, dtype):
    monkeypatch.setattr(pieces, "KEPT_BYTES", 0)
    monkeypatch.setattr(pieces, "copy_rows", None)
    rng, loglik = np.random.default_rng(0), lambda beta, row: logit(beta, row | {"x": row["x"].ravel()})
    for rows in (2**18 - 1, 2**18, 150_001):
        x, y, beta = rng.integers(-3, 4, (rows, *shape)), rng.random(rows) < 0.4, rng.normal(size=shape).ravel() / 9
        found = engine(loglik, {"x": np.asfortranarray(x, dtype), "y": y}, beta).derivatives()
        assert_same(found, logit_derivatives(beta, x.reshape(rows, -1), y))


def test_columns_that_are_stacked_in_the_function():
    """With frequencies; and under a trace, with derivatives in the data."""
    x, y, beta = np.c_[np.ones(N), DATA["x"][:, :2]], 1.0 * DATA["seen"], POINT["b"][:3]
    stacked = lambda beta, row: logit(beta, {"x": jnp.array([1.0, row["u"], row["v"]]), "y": row["y"]})
    data, counts = {"u": x[:, 1], "v": x[:, 2], "y": y}, np.arange(N) % 3
    assert_same(engine(stacked, data, beta, counts).derivatives(), logit_derivatives(beta, x, y, counts))
    by_columns = jax.jacobian(lambda u: ml.mle(stacked, data | {"u": u}, np.zeros(3)).params)(x[:, 1])
    estimate = ml.mle(stacked, data, np.zeros(3)).params
    moved = lambda step: logit_derivatives(estimate, x + step * np.outer(np.eye(N)[0], [0, 1, 0]), y)[1]
    expected = -np.linalg.solve(logit_derivatives(estimate, x, y)[2], (moved(1e-5) - moved(-1e-5)) / 2e-5)
    assert_allclose(by_columns[:, 0], expected, rtol=1e-6)


def test_frequencies_with_zeros_across_blocks():
    x, y = simulate_logit(150_001)
    counts = np.arange(len(y)) % 3
    found = engine(logit, {"x": x, "y": y}, BETA, counts).derivatives()
    assert_same(found, logit_derivatives(BETA, x, y, counts))


def test_narrow_types_are_widened():
    data = {"k": np.array([1000, 30_000], np.int16), "f": np.array([0.1, 0.7], np.float32), "m": np.array([True] * 2)}
    loglik = lambda a, r: a * (special.gammaln(r["k"] ** 2) + jnp.log(r["f"]) + jnp.log1p(r["m"]) * ~~r["m"])
    expected = scipy.special.gammaln(data["k"].astype(float) ** 2) + np.log(data["f"].astype(float)) + np.log(2)
    assert_allclose(engine(loglik, data, 1.0).derivatives()[0], expected.sum(), rtol=1e-14)


@pytest.mark.parametrize("shape", [(1, 20_000), (3, 20_000), (1400, 2000)])
def test_rows_that_hold_a_whole_series(shape):
    y = np.random.default_rng(0).normal(1, 2, shape)
    fit = ml.mle(lambda p, y: jax.scipy.stats.norm.logpdf(y, *p).sum(), y, (0.0, ml.positive(1.0)))
    assert_allclose(fit.params, [y.mean(), y.std()], rtol=1e-9)
    assert_allclose(fit.se, y.std() / np.sqrt([y.size, 2 * y.size]), rtol=1e-6)


@pytest.mark.parametrize("arrangement", ["shuffled", "sorted", "rare category"])
def test_the_subsample_start_changes_nothing(arrangement):
    x, y = simulate_logit(120_000)
    if arrangement == "sorted":
        order = np.lexsort([x[:, 1], y])
        x, y = x[order], y[order]
    if arrangement == "rare category":
        x[:, 3] = np.arange(len(y)) % 10_000 == 17
    beta = np.zeros(5)
    for _ in range(8):
        _, gradient, hessian = logit_derivatives(beta, x, y)
        beta -= np.linalg.solve(hessian, gradient)
    fit, errors = ml.mle(logit, {"x": x, "y": y}, np.zeros(5)), np.sqrt(np.diag(np.linalg.inv(-hessian)))
    assert_allclose(fit.params / errors, beta / errors, atol=1e-6)
    assert_allclose(fit.se, errors, rtol=1e-6)


def jax_t_logsf(y, df, scale):
    return jnp.log(special.betainc(df / 2, 0.5, df / (df + (y / scale) ** 2)) / 2)


# The user's log-density and log-survival in plain jax.scipy, which cannot differentiate them twice; and SciPy's.
CENSORED = {
    "gamma": (
        lambda y, a, b: stats.gamma.logpdf(y, a, scale=b),
        lambda y, a, b: stats.gamma.logsf(y, a, scale=b),
        lambda a, b: scipy.stats.gamma(a, scale=b),
    ),
    "beta": (stats.beta.logpdf, lambda y, a, b: jnp.log1p(-special.betainc(a, b, y)), scipy.stats.beta),
    "t": (lambda y, a, b: stats.t.logpdf(y, a, scale=b), jax_t_logsf, lambda a, b: scipy.stats.t(a, scale=b)),
}


def differenced(function, point, step=1e-3):
    """The value, gradient and Hessian from central differences."""
    moves = step * np.eye(len(point))
    slope = lambda at: np.array([function(at + move) - function(at - move) for move in moves]) / (2 * step)
    bend = np.array([slope(point + move) - slope(point - move) for move in moves]) / (2 * step)
    return function(point), slope(point), bend


@pytest.mark.parametrize("name", CENSORED)
def test_censored_models_in_plain_jax(name):
    logpdf, logsf, peer = CENSORED[name]
    y = peer(3, 2).rvs(400, random_state=2)
    limit = np.quantile(y, 0.8)
    seen = y < limit
    loglik = lambda p, row: jnp.where(row["seen"], logpdf(row["y"], *p), logsf(row["y"], *p))
    fit = ml.mle(loglik, {"y": np.minimum(y, limit), "seen": seen}, ml.positive([1.0, 1.0]))
    total = lambda p: peer(*p).logpdf(y[seen]).sum() + np.sum(~seen) * peer(*p).logsf(limit)
    value, gradient, hessian = differenced(total, fit.params)
    assert_allclose(fit.loglik, value, rtol=1e-11)
    assert_allclose(gradient * fit.se, 0, atol=1e-4)
    assert_allclose(fit.cov, np.linalg.inv(-hessian), rtol=1e-4)


def test_the_log_of_a_tail_does_not_underflow():
    loglik = lambda p, y: stats.gamma.logsf(y, p[0]) + jnp.log(1 - special.gammainc(p[0], y))
    assert_allclose(engine(loglik, [2000.0], [2.0]).derivatives()[0], 2 * (np.log(2001) - 2000), rtol=1e-13)


@pytest.mark.parametrize("gap", [-700.0, -40.0, -1.0, 0.0, 3.0, 40.0, 700.0])
def test_logaddexp_keeps_its_curvature_where_one_term_dominates(gap):
    value, gradient, hessian = engine(lambda p, y: jnp.logaddexp(p[0] + y, p[1]), [gap], np.zeros(2)).derivatives()
    shares = scipy.special.expit([gap, -gap])
    assert_allclose([value, *gradient], [np.logaddexp(gap, 0), *shares], rtol=1e-14)
    assert_allclose(hessian, shares.prod() * np.array([[1, -1], [-1, 1]]), rtol=1e-14)


def test_betaln_is_right_at_equal_shapes():
    """Here the second derivative in jax 0.10 is wrong. A vector follows a scalar call, inside the user's jit."""
    both = jax.jit(lambda a, b: special.betaln(a, b) + special.betaln(a, b * jnp.ones(2)).sum())
    found = engine(lambda p, y: both(p[0], p[1] * y), [1.0], [3.0, 3.0]).derivatives()
    psi, trigamma = scipy.special.digamma([3, 6]), scipy.special.polygamma(1, [3, 6])
    expected = scipy.special.betaln(3, 3), np.full(2, psi[0] - psi[1]), trigamma[0] * np.eye(2) - trigamma[1]
    assert_same(found, [3 * part for part in expected], 1e-12)


@pytest.mark.parametrize("amplitude", [0.04, 0.3])
def test_a_subsample_does_not_lead_away_from_a_weak_signal(amplitude):
    wave = lambda p, t: p[0] * jnp.sin(p[2] * t) + p[1] * jnp.cos(p[2] * t)
    times, start = np.linspace(-500, 500, 100_000), np.array([amplitude, 0, 2])
    for seed in range(15, 25):
        heights = 0.04 * np.sin(2 * times) + np.random.default_rng(seed).normal(size=times.size)
        fit = ml.mle(lambda p, row: -((row[1] - wave(p, row[0])) ** 2) / 2, (times, heights), start)
        assert abs(fit.params[2] - 2) < 4 * np.sqrt(2 / times.size) / (0.04 * times.std())  # the Cramér-Rao bound
