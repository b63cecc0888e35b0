"""Several devices and processes. JAX fixes both when it starts, so the scenarios run in processes of their own."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_same
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import mlestat as ml
from mlestat.engine import blocks, devices
from mlestat.inputs import processes

ROWS = 16_000


def simulate():
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(ROWS), rng.normal(size=(ROWS, 2))]
    return {
        "x": x,
        "y": 1.0 * (rng.logistic(size=ROWS) < x @ [0.3, 1.0, -0.5]),
        "count": rng.integers(0, 4, ROWS),
        "weight": rng.uniform(1, 9, ROWS) * np.linspace(1, 5, ROWS),
        "firm": rng.integers(0, 40, ROWS),
    }


DATA, OFFSET = simulate(), np.array([0.1, 0.0, 0.0])
EVERYTHING = {"frequencies": "count", "weights": "weight", "cov": ml.cluster("firm")}


def logit(beta, row):
    index = row["x"] @ (beta + OFFSET)
    return row["y"] * index - jax.nn.softplus(index)


def fit_logit(data, start=(0.0, 0.0, 0.0), **options):
    return ml.mle(logit, data, np.array(start), **options)


def fit_moments(data, **options):
    return ml.moments(lambda row: row["x"][1:] * row["y"], lambda mean: mean, data, np.zeros(2), **options)


def fit_gmm(data, **options):
    conditions = lambda beta, row: jnp.append(row["x"], row["x"][1] ** 2) * (row["y"] - row["x"] @ beta)
    return ml.gmm(conditions, data, np.zeros(3), **options)


def alone(estimator, data=DATA, **options):
    with jax.default_device(jax.local_devices()[0]):
        return estimator(data, **options)


def watch_staging(patch):
    """Notes the device of each block that is staged."""
    staged, stage = [], blocks.Blocks._stage

    def watched(self, span):
        staged.append(span.region.device)
        return stage(self, span)

    patch.setattr(blocks.Blocks, "_stage", watched)
    return staged


def pretend_cards(patch, room):
    for module in (blocks, devices):
        patch.setattr(module, "is_card", lambda device: True)
        patch.setattr(module, "_CARD_WORK", 0)
    patch.setattr(blocks, "room_on", lambda device: room)
    patch.setattr(blocks, "_CARD_ROWS", 1024)


def test_rows_that_overfill_a_card_are_sent_at_each_pass(monkeypatch):
    expected, data = fit_logit(DATA, cov="sandwich"), DATA | {"x": np.asfortranarray(DATA["x"])}
    staged, counts = watch_staging(monkeypatch), []
    for room in (np.inf, 100_000):
        pretend_cards(monkeypatch, room)
        assert_same(fit_logit(data, cov="sandwich"), expected)
        counts.append(len(staged) - sum(counts))
    assert counts[0] == 16 + 2 < counts[1] / 2  # with room, each block of the data and of the subsample goes once


@pytest.mark.parametrize("rows", [300, 1024, 1025, 5000])
@pytest.mark.parametrize("arrange", [np.asarray, np.asfortranarray, lambda x: x.repeat(2, 1)[:, ::2], np.float32])
def test_a_card_counts_each_row_once(monkeypatch, rows, arrange):
    data = {name: values[:rows] for name, values in DATA.items()} | {"x": arrange(DATA["x"][:rows])}
    expected = [fit_logit(data, **options) for options in ({}, EVERYTHING)]
    scores = [fit.scores() for fit in expected]
    pretend_cards(monkeypatch, np.inf)
    for options, fit, own in zip(({}, EVERYTHING), expected, scores):
        assert_same(found := fit_logit(data, **options), fit)
        assert_allclose(found.scores(), own, atol=1e-8)


def four_devices():
    jax.config.update("jax_num_cpu_devices", 4)
    patch, local = pytest.MonkeyPatch(), jax.local_devices()
    staged, expected, weighted = watch_staging(patch), fit_logit(DATA), fit_logit(DATA, **EVERYTHING)
    scores = expected.scores()
    assert set(staged) == {local[0]}, "small data stay on one device"

    def check(data, used):
        staged.clear()
        fit = fit_logit(data)
        assert set(staged) == set(used)
        assert_same(fit, expected)
        assert_allclose(fit.scores(), scores, atol=1e-8)
        assert_same(fit_logit(data, **EVERYTHING), weighted)

    def shard(mesh, *axes, names=tuple(DATA)):
        place = lambda name: jax.device_put(DATA[name], NamedSharding(mesh, PartitionSpec(*axes)))
        return DATA | {name: place(name) for name in names}

    explicit, backwards = jax.make_mesh((4,), ("rows",)), Mesh(np.array(local[:1:-1]), "rows")
    check(shard(explicit, "rows"), local)
    check(shard(backwards, "rows", names=["x"]), local[2:])
    check(shard(backwards, "rows") | {"y": shard(explicit, "rows")["y"]}, local)
    check(shard(explicit), local[:1])
    with jax.default_device(local[1]):
        check(shard(explicit, "rows"), local[1:2])
    with pytest.raises(ml.InputError, match="row 9000"):
        missing = np.where(np.arange(ROWS) == 9000, np.nan, DATA["y"])
        fit_logit(DATA | {"y": jax.device_put(missing, NamedSharding(explicit, PartitionSpec("rows")))})

    patch.setattr(devices, "_SPLIT_WORK", 1)
    check(DATA, local)
    assert_same(fit_logit(ml.Stream(lambda: [DATA])), expected)
    with jax.default_device(local[2]):
        check(DATA, local[2:3])

    pretend_cards(patch, 50_000)
    check(shard(backwards, "rows", names=["x", "count"]), local[2:])
    patch.setattr(devices, "_CARD_WORK", 10**9)
    check(shard(backwards, "rows"), local[:1])  # little work is left to the CPU

    for labels in (DATA["firm"], np.sort(DATA["firm"]), np.arange(ROWS) // 400):
        on_devices = shard(backwards, "rows", names=["x"]) | {
            "firm": jax.device_put(labels, shard(backwards, "rows")["y"].sharding)
        }
        for options in ({}, {"frequencies": "count", "weights": "weight"}):
            found, wanted = (fit_logit(data, by="firm", **options) for data in (on_devices, DATA | {"firm": labels}))
            assert_allclose([found.params, found.se], [wanted.params, wanted.se], rtol=1e-7)


def two_processes(rank, port):
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address, initialization_timeout=60)

    def own(boundary=5000, data=DATA):
        return {name: np.split(column, [boundary])[rank] for name, column in data.items()}

    def check(estimator, data, **options):
        fit = estimator(data, **options)
        assert_same(fit, alone(estimator, **options))
        assert len(set(processes.exchange(fit.params.tobytes() + fit.cov.tobytes()))) == 1
        return fit

    for estimator in (fit_logit, fit_moments, fit_gmm):
        check(estimator, own())
        check(estimator, own(), **EVERYTHING)
    check(fit_logit, own(0), **EVERYTHING)
    check(fit_moments, own(ROWS))
    check(fit_logit, own(3))
    check(fit_logit, ml.Stream(lambda: [own()]), **EVERYTHING)
    check(fit_logit, ml.Stream(lambda: [DATA] * rank))
    check(fit_logit, ml.Stream(lambda: [own()]) if rank else own())
    by_arrays = fit_logit(own(), frequencies=own()["count"], weights=own()["weight"], cov=ml.cluster(own()["firm"]))
    assert_same(by_arrays, alone(fit_logit, **EVERYTHING))
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "rows"), PartitionSpec("rows"))
    spread = {name: jax.make_array_from_process_local_data(sharding, rows) for name, rows in own(ROWS // 2).items()}
    check(fit_logit, spread, **EVERYTHING)

    mine = own(data={name: column.copy() for name, column in DATA.items()})
    fit, expected = fit_logit(mine), alone(fit_logit)
    if rank:  # none of these may wait for the other process
        assert "16,000" in str(fit)
        fit.confint(), fit.delta(jnp.exp), fit.predict(logit, own(ROWS - 5))
    for method in ("lr", "score"):
        assert_allclose(*(each.test({"theta[2]": -0.45}, method).statistic for each in (fit, expected)), rtol=1e-6)
    assert_same(fit.average(logit), expected.average(logit))

    spoil = lambda name, value: own(data=DATA | {name: np.where(np.arange(ROWS) == 5007, value, DATA[name])})
    frame = {name: own()[name] for name in ("y", "weight", "count")}
    mine["y"][0] += rank
    for call, message in [
        (lambda: fit.with_cov("sandwich"), "has changed since the fit"),
        (lambda: fit_logit(spoil("y", np.nan)), r"missing .*\(row 7\)"),
        (lambda: fit_moments(ml.Stream(lambda: [spoil("y", np.inf)])), r"infinite .*\(row 7\)"),
        (lambda: fit_logit(spoil("firm", np.nan), cov=ml.cluster("firm")), "no label"),
        (lambda: ml.mle(lambda a, row: jnp.log(row["weight"] + a**2), spoil("weight", -(np.e**50)), 0.0), "process 1"),
        (lambda: fit_logit(own() | {"y": own()["y"][rank:]}), "Every array needs one entry per row"),
        (lambda: fit_logit(own() | {"x": own()["x"][:, rank:]}), "shape"),
        (lambda: fit_logit(own() | ({"more": own()["y"]} if rank else {})), "columns of a process differ"),
        (lambda: fit_logit(own(), start=[0, 0, np.nan if rank else 0]), "theta"),
        (lambda: fit_logit(own(), start=[0, 0, rank / 10]), "not making the same call"),
        (lambda: fit_logit(own(), cov=["observed", "sandwich"][rank]), "not making the same call"),
        (lambda: ml.moments(lambda row: row["y"] + rank, lambda mean: mean, own(), 0.0), "not making the same call"),
        (lambda: fit_logit(ml.design(frame, y="y", x="scale(weight) + count")), "make one design"),
        (lambda: fit_logit(own(), cov=ml.hac(3)), "one process"),
        (lambda: fit_logit(own()).bootstrap(10), "shared among several processes"),
        (lambda: alone(fit_logit, spread), "spread over several processes"),
        (lambda: fit_logit({name: column[:0] for name, column in DATA.items()}), "no rows"),
    ]:
        with pytest.raises(ml.InputError, match=message):
            call()
    check(fit_logit, own())


def launch(*calls):
    """Runs each call of a function of this file in a process of its own, all at once."""
    paths = os.pathsep.join(map(str, [Path(__file__).parent, Path(ml.__file__).parents[1]]))
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": paths}
    with ExitStack() as stack:
        logs, children = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in calls], []
        for call, log in zip(calls, logs):
            command = [sys.executable, "-c", f"import test_devices; test_devices.{call}"]
            children.append(stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log)))
            stack.callback(children[-1].kill)
        try:
            assert not any(child.wait(timeout=300) for child in children)
        finally:
            for log in logs:
                log.seek(0)
                print(log.read())


@pytest.mark.slow
def test_four_devices():
    launch("four_devices()")


@pytest.mark.slow
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch(f"two_processes(0, {port})", f"two_processes(1, {port})")
