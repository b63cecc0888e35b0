"""Compiled code is reused wherever it can be, and never where it would give an old answer."""

from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import mlestat as ml

Y = np.random.default_rng(0).normal(size=50)
SHIFT = 1.0


@pytest.fixture
def compilations():
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def location(shift, data=Y):
    """Least squares for the parameter at which `shift(parameter)` is the mean."""
    return ml.mle(lambda p, y: -((y - shift(p)) ** 2) / 2, data, 0.0)


def fit_poisson(rows):
    rng = np.random.default_rng(rows)
    data, offsets = {"x": rng.normal(size=(rows, 3)), "y": rng.poisson(2, rows)}, rng.normal(size=2) / 9
    loglik = lambda p, row: jax.scipy.stats.poisson.logpmf(
        row["y"], p["rate"] * jax.nn.softplus(row["x"] @ p["beta"] + jnp.sum(offsets))
    )
    return ml.mle(loglik, data, {"beta": np.zeros(3), "rate": ml.positive(1.0)}, cov="sandwich")


@pytest.mark.parametrize("sizes", [(300, 300, 301, 700), (100_000, 100_001, 90_000)], ids=["small", "large"])
def test_a_fresh_lambda_on_a_nearby_n_compiles_nothing(compilations, sizes):
    fit_poisson(sizes[0])
    assert compilations
    compilations.clear()
    for rows in sizes[1:]:
        assert fit_poisson(rows).nobs == rows
    assert not compilations


def add_shift(value):
    return value + SHIFT


def scan_step(state, _):
    return state + SHIFT, None


def loop_step(state):
    return state[0] + 1, state[1] + SHIFT


@jax.custom_jvp
def shifted_with_rule(value):
    return value + SHIFT


shifted_with_rule.defjvp(lambda primals, tangents: (shifted_with_rule(*primals), tangents[0]))

READERS = {
    "plain": add_shift,
    "scan": lambda p: lax.scan(scan_step, p, length=1)[0],
    "while_loop": lambda p: lax.while_loop(lambda state: state[0] < 1, loop_step, (0, p))[1],
    "cond": lambda p: lax.cond(p > 0, add_shift, add_shift, p),
    "checkpoint": jax.checkpoint(add_shift),
    "custom_jvp": shifted_with_rule,
    "fresh jit": lambda p: jax.jit(lambda value: value + SHIFT)(p),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_changed_global_is_seen(reader, monkeypatch, compilations):
    for shift in (1.0, 2.5, 1.0):
        compilations.clear()
        monkeypatch.setitem(globals(), "SHIFT", shift)
        assert_allclose(location(READERS[reader]).params, Y.mean() - shift)
    assert not compilations


@pytest.mark.parametrize("size", [2, 1000])
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: jax.jit(lambda p: f(p))], ids=["plain", "fresh jit"])
def test_a_changed_closure_array_is_seen_by_new_fits_only(size, wrap):
    table = np.ones(size)
    shift = lambda p: jnp.mean(p + table)
    first = location(wrap(shift))
    table[:] = 3
    assert_allclose(location(wrap(shift)).params, Y.mean() - 3)
    assert_allclose(first.scores()[:, 0], Y - Y.mean())


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_changed_custom_rule_is_seen(kind):
    """The function stays the same, and only the slope that its rule claims changes."""
    slope = np.ones(1)
    if kind == "jvp":
        identity = jax.custom_jvp(lambda p: p)
        identity.defjvp(lambda primals, tangents: (identity(*primals), jnp.sum(slope * tangents[0])))
    else:
        identity = jax.custom_vjp(lambda p: p)
        identity.defvjp(lambda p: (identity(p), None), lambda _, cotangent: (jnp.sum(slope * cotangent),))
    for claimed in (1.0, 1.25):
        slope[:] = claimed
        fit = location(identity)
        assert_allclose(fit.se, 1 / (claimed * np.sqrt(Y.size)))


CHANGES = {
    "one value": lambda y: y.__setitem__(7, y[7] + 1e-6),
    "a swap": lambda y: y.__setitem__([3, 4], y[[4, 3]]),
    "NaN": lambda y: y.__setitem__(-1, np.nan),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_changed_data_are_noticed(change, step):
    y = np.random.default_rng(1).normal(size=10_000)[::step]
    y[0] = np.nan
    loglik = lambda p, row: -((row["y"] - p) ** 2) / 2
    fit = ml.mle(loglik, {"y": y}, 0.0, missing="drop")
    mean = np.nanmean(y)
    CHANGES[change](y)
    assert_allclose(fit.params, mean)
    for request in (fit.scores, lambda: fit.with_cov("sandwich")):
        with pytest.raises(ml.InputError, match="'y' has changed since the fit"):
            request()
    assert_allclose(ml.mle(loglik, {"y": y}, 0.0, missing="drop").params, np.nanmean(y))


def test_later_changes_to_a_frame_weights_or_start_leave_a_fit_alone():
    frame, weights, start = pd.DataFrame({"y": Y, "unread": Y}), np.ones(Y.size), np.zeros(1)
    fit = ml.mle(lambda p, row: -((row["y"] - p[0]) ** 2) / 2, frame, start, weights=weights)
    frame["y"], frame.loc[0, "unread"], weights[:5], start[:] = 0.0, 1.0, 9, 9
    assert_allclose(fit.params, Y.mean())
    assert_allclose(fit.with_cov("sandwich").se, Y.std() / np.sqrt(Y.size))


def test_the_users_arrays_are_left_as_they_were():
    y = np.random.default_rng(1).normal(size=100_000)
    y[5] = np.nan
    given = [y, np.arange(y.size) % 3.0, np.array([0.5])]
    copies = [array.copy() for array in given]
    ml.mle(lambda p, y: -((y - p[0]) ** 2) / 2, y, given[2], weights=given[1], missing="drop").scores()
    for array, copy in zip(given, copies):
        assert array.flags.writeable
        assert_array_equal(array, copy)


def test_an_unchanged_function_is_not_traced_again(monkeypatch):
    loglik = lambda p, y: jax.scipy.stats.norm.logpdf(y, add_shift(p), np.pi)
    ml.mle(loglik, Y, 0.0)
    monkeypatch.setattr("mlestat.engine.tracing._trace", None)
    assert_allclose(ml.mle(loglik, Y[:40], 0.0).params, Y[:40].mean() - SHIFT)


class Holder:
    shift = 1.0


def hiding_places():
    """Each gives a function, and a way to change the number that it adds."""
    module, holder, nested, array = ModuleType("settings"), Holder(), {"a": [1.0]}, np.ones(1)
    module.shift, space = 1.0, {"settings": module}
    exec("def through_module(p): return p + settings.shift", space)

    def with_default(p, shift=1.0):
        return p + shift

    def with_attribute(p):
        return p + with_attribute.shift

    with_attribute.shift = 1.0
    mapped = jax.vmap(lambda p: p + array[0])
    return {
        "module": (space["through_module"], lambda v: setattr(module, "shift", v)),
        "closed-over module": (lambda p: p + module.shift, lambda v: setattr(module, "shift", v)),
        "object": (lambda p: p + holder.shift, lambda v: setattr(holder, "shift", v)),
        "class": (lambda p: p + Holder.shift, lambda v: setattr(Holder, "shift", v)),
        "list in a dict": (lambda p: p + nested["a"][0], lambda v: nested["a"].__setitem__(0, v)),
        "comprehension": (lambda p: sum([p + SHIFT for _ in range(1)]), lambda v: globals().update(SHIFT=v)),
        "default": (with_default, lambda v: setattr(with_default, "__defaults__", (v,))),
        "attribute": (with_attribute, lambda v: setattr(with_attribute, "shift", v)),
        "partial": (partial(lambda table, p: p + table[0], array), array.fill),
        "vmap": (lambda p: mapped(p[None])[0], array.fill),
        "globals()": (lambda p: p + globals()["SHIFT"], lambda v: globals().update(SHIFT=v)),
    }


@pytest.mark.parametrize("place", hiding_places())
def test_a_change_is_seen_wherever_it_hides(place):
    function, change = hiding_places()[place]
    for shift in (1.0, 2.5, 1.0):
        change(shift)
        assert_allclose(location(function).params, Y.mean() - shift)
