"""Pickled results keep their numbers and tables, in another process and from the first format on."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlestat as ml
from mlestat import storage

# `make_results()` and their tables, pickled while the format was 1. It must never be written again.
FORMAT_1 = Path(__file__).parent / "reference" / "format_1.pickle"

COUNTS = np.array([2, 0, 3, 4, 1, 5, 2, 3, 0, 0, 0, 0])
SITES = np.repeat(["east", "north", "west"], 4)
Z = np.arange(12.0)


def make_results():
    poisson = lambda p, y: y * p["b"][0] - jnp.exp(p["b"][0]) * p["exposure"]
    init, fixed = {"exposure": ml.positive(1.0), "b": pd.Series({"log rate": 0.0})}, {"exposure": 1}
    fit = ml.mle(poisson, COUNTS, init, fixed=fixed)
    with pytest.warns(UserWarning, match="1 of 3 groups failed"):
        grouped = ml.mle(poisson, COUNTS, init, fixed=fixed, by=SITES)
    conditions = lambda mean, row: (row[0] - mean) * jnp.array([1, row[1]])
    return {
        "fit": fit,
        "clustered": fit.with_cov(ml.cluster(SITES)),
        "failed": ml.mle(poisson, COUNTS[8:], init, fixed=fixed, strict=False),
        "by": grouped,
        "gmm": ml.gmm(conditions, (COUNTS, Z), 0.0, weighting="two_step"),
        "delta": fit.delta(lambda p: {"rate": jnp.exp(p["b"][0])}),
        "bootstrap": fit.bootstrap(10),
    }


def tables(result):
    table = result.summary()
    return [str(result), table.to_html(), table.to_markdown(), table.to_latex()]


@pytest.fixture(scope="module")
def results():
    return make_results()


@pytest.fixture(scope="module")
def returned(results):
    """From a process that has none of the functions: the results pickled once more, and its own view of them."""
    script = (
        "import pickle, sys; results = pickle.load(sys.stdin.buffer);"
        "seen = {name: (str(own), own.params, own.se, own.cov, own.confint()) for name, own in results.items()};"
        "pickle.dump((results, seen), sys.stdout.buffer)"
    )
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(results), capture_output=True, check=True)
    return pickle.loads(done.stdout)


@pytest.mark.parametrize("name", ["fit", "clustered", "failed", "by", "gmm", "delta", "bootstrap"])
def test_a_result_survives_another_process(results, returned, name):
    original, restored, seen = results[name], returned[0][name], returned[1][name]
    assert seen[0] == str(original)
    jax.tree.map(assert_array_equal, seen[1:], (original.params, original.se, original.cov, original.confint()))
    assert type(restored) is type(original) and tables(restored) == tables(original)
    pd.testing.assert_frame_equal(restored.to_frame(), original.to_frame())
    for member in ("names", "status", "message", "culprits", "nobs", "iterations", "groups", "failed"):
        assert_array_equal(getattr(restored, member, None), getattr(original, member, None))


def test_a_group_of_a_restored_fit_keeps_its_diagnosis(results, returned):
    for site in ("east", "west"):
        original, restored = results["by"][site], returned[0]["by"][site]
        assert (restored.status, restored.message) == (original.status, original.message)
    assert restored.culprits == ("b[log rate]",)


@pytest.mark.parametrize(
    "request_", [lambda f: f.with_cov("sandwich"), lambda f: f.confint(method="profile"), lambda f: f.bootstrap(10)]
)
def test_what_needs_the_data_is_refused(returned, request_):
    with pytest.raises(ml.InputError, match="original fit"):
        request_(returned[0]["fit"])


def test_a_pickle_holds_no_data():
    assert len(pickle.dumps(ml.mle(lambda m, y: -((y - m) ** 2), np.arange(10_000) % 2, 0.0))) < 2000


def test_the_first_format_opens_whole():
    stored = pickle.loads(FORMAT_1.read_bytes())
    results = {name: result for name, (result, _) in stored.items()}
    assert [name for name, (result, text) in stored.items() if str(result).split() != text.split()] == []
    fit, mean, total = results["fit"], COUNTS.mean(), COUNTS.sum()
    assert list(fit.params) == ["exposure", "b"] and fit.names == ("exposure", "b[log rate]")
    assert_allclose([fit.params["b"][0], fit.se["b"][0]], [np.log(mean), total**-0.5])
    assert_allclose(fit.aic, 2 - 2 * total * (np.log(mean) - 1))
    assert_allclose(fit.test({"b": 0}).statistic, total * np.log(mean) ** 2)
    assert_allclose(fit.delta(lambda p: jnp.exp(p["b"][0])).se, results["delta"].se["rate"])
    assert_allclose(results["delta"].se["rate"], mean / total**0.5)
    by_site = (COUNTS - mean).reshape(3, 4).sum(axis=1)
    assert_allclose(results["clustered"].se["b"], (1.5 * by_site @ by_site) ** 0.5 / total)
    assert results["failed"].status == "no_maximum"
    assert list(results["by"].status) == ["converged", "converged", "no_maximum"]
    assert_allclose(results["by"]["north"].params["b"], np.log(COUNTS[4:8].mean()))
    assert results["bootstrap"].replicates["b"].shape == (10, 1)
    assert np.isfinite(results["bootstrap"].confint(method="bca")["b"]).all()


def test_a_pickle_names_only_numpy_and_one_function(results):
    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add("numpy" if module.split(".")[0] == "numpy" else f"{module}.{name}")
            return super().find_class(module, name)

    for content in (FORMAT_1.read_bytes(), pickle.dumps(results)):
        named = set()
        Recorder(io.BytesIO(content)).load()
        assert named == {"numpy", "mlestat.storage.restore"}


def test_a_newer_format_is_refused(results, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT", storage.FORMAT + 1)
        content = pickle.dumps(results["fit"])
    with pytest.raises(ml.InputError, match="newer mlestat"):
        pickle.loads(content)
