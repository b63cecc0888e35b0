"""Each feature through each way of calling it, at three sizes, on models that nothing was tuned on.

An entry of `FEATURES` is mlestat's way and the peer's, as functions from the data to estimates and errors.
"""

import argparse
import sys
import warnings
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import scipy.stats
import statsmodels.api as sm
from linearmodels.iv import IVGMM

import mlestat as ml
from benchmarks import harness
from benchmarks.models import design

SIZES = {200: 1, 20_000: 2, 2_000_000: 2}  # rows, and the ratio to reach
COLUMNS = 7
NAMES = [f"x{j}" for j in range(1, COLUMNS)]
FORMULA = " + ".join(NAMES[:-1]) + " + C(level)"


def simulate(random, rows):
    x, index = design(random, rows, COLUMNS)
    mean = np.exp(0.3 + 0.4 * index())
    z = np.column_stack([x[:, :-1], x[:, -1:] + random.standard_normal((rows, 3))])
    return {
        "x": x,
        "z": z,
        "event": 1.0 * (random.exponential(size=rows) < mean / 2),
        "count": 1.0 * random.poisson(mean * random.gamma(2, 0.5, rows)),
        "amount": mean * random.gamma(3, 1 / 3, rows),
        "share": random.beta(2, 5, rows),
        "level": random.integers(4, size=rows),
        "unit": random.integers(rows // 100 + 1, size=rows),
        "firm": random.integers(rows // 8, size=rows),
        "weight": random.uniform(0.5, 2, rows),
    }


def cloglog(beta, row):
    rate = jnp.exp(row["x"] @ beta)
    return jnp.where(row["event"] == 1, jnp.log(-jnp.expm1(-rate)), -rate)


def poisson(beta, row):
    return jax.scipy.stats.poisson.logpmf(row["count"], jnp.exp(row["x"] @ beta))


def poisson_by_name(p, row):
    eta = p["intercept"] + sum(p[name] * row[name] for name in NAMES)
    return jax.scipy.stats.poisson.logpmf(row["count"], jnp.exp(eta))


def negative_binomial(p, row):
    mean, size = jnp.exp(row["x"] @ p["beta"]), 1 / p["alpha"]
    return jax.scipy.stats.nbinom.logpmf(row["count"], size, size / (size + mean))


def expected_count(beta, row):
    return jnp.exp(row["x"] @ beta)


def ours(result):
    trees = (result.params, result.se)
    return [np.hstack(list(tree.values())) if isinstance(tree, dict) else np.ravel(tree) for tree in trees]


def theirs(result):
    return result.params, result.bse


def fit(data, **options):
    return ml.mle(poisson, data, np.zeros(COLUMNS), **options)


def peer(data, columns=COLUMNS, start=None, **options):
    return sm.Poisson(data["count"], data["x"][:, :columns], check_rank=False).fit(start, disp=False, **options)


def once(make):
    """Preparation that both tools are spared, such as building a frame or the fit that is asked about."""
    made = []
    return lambda data: made[0] if made else made.append(make(data)) or made[0]


def _columns(data):
    return dict(zip(NAMES, data["x"].T[1:])) | {key: data[key] for key in ("count", "level")}


pandas_frame = once(lambda data: pd.DataFrame(_columns(data)))
polars_frame = once(lambda data: pl.DataFrame(_columns(data)))
finished, peer_finished = once(fit), once(peer)


def by_name(frame):
    return ours(ml.mle(poisson_by_name, frame, dict.fromkeys(["intercept", *NAMES], 0.0)))


def peer_by_name(data):
    frame = pandas_frame(data)
    return theirs(sm.Poisson(frame["count"], sm.add_constant(frame[NAMES]), check_rank=False).fit(disp=False))


def with_formula(data):
    rows = ml.design(pandas_frame(data), scalars=["count"], x=FORMULA)
    return map(np.sort, ours(ml.mle(poisson, rows, rows.zeros("x"))))


def peer_formula(data):
    return map(np.sort, theirs(sm.Poisson.from_formula(f"count ~ {FORMULA}", pandas_frame(data)).fit(disp=False)))


def streamed(data):
    starts = range(0, len(data["x"]), 50_000)
    return ours(fit(ml.Stream(lambda: ({key: data[key][i : i + 50_000] for key in ("x", "count")} for i in starts))))


@cache
def jitted():
    return jax.jit(lambda data: (lambda result: (result.params, result.se))(fit(data)))


def glm(data, response, family, **options):
    return theirs(sm.GLM(data[response], data["x"], family, **options).fit(method="newton"))


def likelihood_ratio(data):
    return finished(data).test({"theta[5]": 0, "theta[6]": 0}, method="lr").statistic, 1.0


def peer_likelihood_ratio(data):
    whole = peer_finished(data)
    return 2 * (whole.llf - peer(data, COLUMNS - 2, whole.params[:-2]).llf), 1.0


def marginal_effects(data):
    return ours(finished(data).average(lambda beta, row: beta[1:] * expected_count(beta, row)))


def peer_marginal_effects(data):
    effects = peer_finished(data).get_margeff()
    return effects.margeff, effects.margeff_se


def peer_predictions(data):
    predictions = peer_finished(data).get_prediction(data["x"])
    return predictions.predicted, predictions.se


def instrumented(data):
    return ours(ml.gmm(lambda b, row: row["z"] * (row["amount"] - row["x"] @ b), data, np.zeros(COLUMNS)))


def peer_instrumented(data):
    x, z = data["x"], data["z"]
    result = IVGMM(data["amount"], x[:, :-1], x[:, -1:], z[:, COLUMNS - 1 :], center=True).fit(iter_limit=100)
    return result.params, result.std_errors


def beta_moments(data):
    mean = lambda p: jnp.cumprod((p[0] + np.arange(2)) / (p.sum() + np.arange(2)))
    return ours(ml.moments(lambda y: jnp.array([y, y**2]), mean, data["share"], ml.positive(np.ones(2))))


def peer_beta_moments(data):
    return scipy.stats.beta.fit(data["share"], floc=0, fscale=1, method="MM")[:2], np.nan


def grouped(data):
    return ours(ml.mle(lambda b, row: poisson(b, {**row, "x": row["x"][:2]}), data, np.zeros(2), by="unit"))


def peer_grouped(data):
    order = np.argsort(data["unit"])
    parts = np.split(order, np.flatnonzero(np.diff(data["unit"][order])) + 1)
    fits = [peer({"count": data["count"][rows], "x": data["x"][rows, :2]}) for rows in parts]
    return np.hstack([own.params for own in fits]), np.hstack([own.bse for own in fits])


def replicates(data):
    return min(1000, 2 * 10**7 // len(data["x"]))


def bootstrapped(data):
    return finished(data).bootstrap(replicates(data)).params, finished(data).se


def peer_bootstrapped(data):
    random, whole, rows = np.random.default_rng(0), peer_finished(data), len(data["x"])
    for _ in range(replicates(data)):
        drawn = random.integers(rows, size=rows)
        peer({key: data[key][drawn] for key in ("x", "count")}, start=whole.params)
    return theirs(whole)


FEATURES = {
    "arrays": (
        lambda d: ours(ml.mle(cloglog, d, np.zeros(COLUMNS))),
        lambda d: glm(d, "event", sm.families.Binomial(sm.families.links.CLogLog())),
    ),
    "constraint": (
        lambda d: ours(ml.mle(negative_binomial, d, {"beta": np.zeros(COLUMNS), "alpha": ml.positive(1.0)})),
        lambda d: theirs(sm.NegativeBinomial(d["count"], d["x"], check_rank=False).fit(disp=False, maxiter=200)),
    ),
    "pandas": (lambda d: by_name(pandas_frame(d)), peer_by_name),
    "polars": (lambda d: by_name(polars_frame(d)), peer_by_name),
    "formula": (with_formula, peer_formula),
    "stream": (streamed, lambda d: theirs(peer(d))),
    "jit": (lambda d: jitted()({key: d[key] for key in ("x", "count")}), lambda d: theirs(peer(d))),
    "weights": (
        lambda d: ours(fit(d, weights="weight")),
        lambda d: theirs(
            sm.GLM(d["count"], d["x"], sm.families.Poisson(), var_weights=d["weight"]).fit(cov_type="HC0")
        ),
    ),
    "cluster": (
        lambda d: ours(fit(d, cov=ml.cluster("firm"))),
        lambda d: theirs(peer(d, cov_type="cluster", cov_kwds={"groups": d["firm"]})),
    ),
    "hac": (
        lambda d: ours(fit(d, cov=ml.hac(8))),
        lambda d: theirs(peer(d, cov_type="HAC", cov_kwds={"maxlags": 8})),
    ),
    "lr-test": (likelihood_ratio, peer_likelihood_ratio),
    "average": (marginal_effects, peer_marginal_effects),
    "predict": (lambda d: ours(finished(d).predict(expected_count, d)), peer_predictions),
    "gmm": (instrumented, peer_instrumented),
    "moments": (beta_moments, peer_beta_moments),
    "family": (
        lambda d: ours(ml.families.weibull.fit(d["amount"])),
        lambda d: (scipy.stats.weibull_min.fit(d["amount"], floc=0)[::2], np.nan),
    ),
    "by": (grouped, peer_grouped),
    "bootstrap": (bootstrapped, peer_bootstrapped),
}


PEERS = {"gmm": "linearmodels", "moments": "scipy", "family": "scipy"}


def time_feature(feature, rows):
    """Both tools in one fresh process."""
    warnings.simplefilter("ignore")
    data = simulate(np.random.default_rng(0), rows)
    return harness.in_turns([harness.Stopwatch(tool, data, 0.5).take_turn for tool in FEATURES[feature]])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("features", nargs="*", help=f"of {', '.join(FEATURES)}; all if none is given")
    parser.add_argument("--rows", nargs="+", type=int, default=list(SIZES))
    arguments, met = parser.parse_args(), True
    print(f"{'':11}{'rows':>10}{'first':>9}{'repeat':>11}{'peer':>14}{'repeat':>11}{'ratio':>8}{'gap':>8}")
    for feature in arguments.features or FEATURES:
        for rows in arguments.rows:
            own, other = harness.in_fresh_process(time_feature, feature, rows)
            ratio, gap = other.repeat / own.repeat, harness.disagreement(own, other)
            verdict = " MISSED" * (ratio < SIZES.get(rows, 0)) + " ANSWERS DIFFER" * (not gap < 0.03)
            times = f"{own.first:8.2f}s{own.repeat:10.4f}s{PEERS.get(feature, 'statsmodels'):>14}{other.repeat:10.4f}s"
            print(f"{feature:11}{rows:10,}{times}{ratio:7.1f}x{gap:8.0e}{verdict}", flush=True)
            met &= not verdict
    sys.exit(not met)


if __name__ == "__main__":
    main()
