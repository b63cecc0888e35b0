"""Poisson regressions with many fixed effects. Only the slopes are compared: pyfixest gives the effects no errors."""

from functools import partial

import numpy as np

from benchmarks.harness import Case

COLUMNS = 10


def simulate(rows, groups, others, random):
    """Each group has a count above zero, without which its effect would have no maximum."""
    group, effects = random.permutation(rows) % groups, random.normal(size=groups) / 2
    x = random.normal(size=(rows, COLUMNS)) + effects[group, None] / 2
    y = random.poisson(np.exp(x @ np.linspace(-0.2, 0.3, COLUMNS) + effects[group])).astype(float)
    y[np.unique(group, return_index=True)[1]] += np.bincount(group, y) == 0
    return {"x": x, "y": y, "group": group} | ({"other": random.integers(others, size=rows)} if others else {})


def by_mlestat(groups, others):
    import jax.numpy as jnp
    from jax.scipy.special import gammaln

    import mlestat as ml

    def loglik(p, row):
        index = row["x"] @ p["beta"] + p["alpha"][row["group"]] + (p["gamma"][row["other"]] if others else 0)
        return row["y"] * index - jnp.exp(index) - gammaln(row["y"] + 1)

    def fit(data):
        start = {"beta": np.zeros(COLUMNS), "alpha": np.zeros(groups)} | ({"gamma": np.zeros(others)} if others else {})
        found = ml.mle(loglik, data, start, fixed={"gamma[0]": 0} if others else None)
        return found.params["beta"], found.se["beta"]

    return fit


def by_pyfixest():
    import pandas as pd
    import pyfixest

    names = [f"x{i}" for i in range(COLUMNS)]
    unadjusted = pyfixest.ssc(k_adj=False, G_adj=False)

    def fit(data):
        codes = {name: data[name] for name in ("group", "other") if name in data}
        frame = pd.DataFrame(data["x"], columns=names).assign(y=data["y"], **codes)
        formula = f"y ~ {' + '.join(names)} | {' + '.join(codes)}"
        found = pyfixest.fepois(formula, frame, vcov="iid", ssc=unadjusted, copy_data=False, store_data=False)
        return found.coef(), found.se()

    return fit


def effects(rows, groups, others=0):
    counts = f"{groups:,} + {others:,}" if others else f"{groups:,}"
    title = f"Poisson, {COLUMNS} columns and {counts} fixed effects, {rows:,} rows"
    tools = {"mlestat": partial(by_mlestat, groups, others), "pyfixest": by_pyfixest}
    return Case(title, partial(simulate, rows, groups, others), tools, 2)


CASES = {
    "effects": effects(10**6, 10**4),
    "effects-many": effects(10**6, 10**5),
    "effects-two-way": effects(50_000, 3500, 1500),
}
