"""Many fits at once, and the bootstrap. Each tool gets the rows in the form that it takes."""

from functools import partial

import numpy as np

from benchmarks.harness import Case
from benchmarks.likelihood_tools import find_model, flat_total, upload

ROWS = 200


def simulate_groups(name, columns, fits, random):
    return find_model(name).simulate(random, fits * ROWS, columns) | {"group": np.arange(fits * ROWS) // ROWS}


def groups_by_mlestat(name, columns):
    import mlestat as ml

    model = find_model(name)

    def fit(data):
        result = ml.mle(model.loglik, data, model.init(columns), by="group")
        return [np.column_stack(list(tree.values())) for tree in (result.params, result.se)]

    return fit


def groups_by_optimistix(name, columns):
    import jax
    import jax.numpy as jnp
    import optimistix

    start, total = flat_total(name, columns)

    def solve(data):
        cost = lambda theta, data: -total(theta, data) / ROWS
        theta = optimistix.minimise(cost, optimistix.BFGS(1e-7, 1e-7), start, data, throw=False).value
        return theta, jnp.sqrt(jnp.diag(jnp.linalg.inv(-jax.hessian(total)(theta, data))))

    together = jax.jit(jax.vmap(solve))
    return lambda data: together({k: v.reshape(-1, ROWS, *v.shape[1:]) for k, v in data.items() if k != "group"})


def groups(title, name, columns, fits, **options):
    tools = {"mlestat": groups_by_mlestat, "vmapped optimistix": groups_by_optimistix}
    bound = {tool: partial(make, name, columns) for tool, make in tools.items()}
    return Case(
        f"{title}, {fits:,} fits of {ROWS} rows", partial(simulate_groups, name, columns, fits), bound, 4, **options
    )


def bootstrap_by_mlestat(reps):
    import mlestat as ml

    def fit(data):
        result = ml.mle(find_model("logit").loglik, data, {"beta": np.zeros(10)}).bootstrap(reps)
        return result.params["beta"], result.se["beta"]

    return fit


def bootstrap_by_statsmodels(reps):
    import statsmodels.api as sm

    def fit(data):
        x, y, random = data["x"], data["y"], np.random.default_rng(0)
        beta = sm.Logit(y, x).fit(disp=False).params
        draws = (random.integers(y.size, size=y.size) for _ in range(reps))
        replicates = [sm.Logit(y[rows], x[rows], check_rank=False).fit(beta, disp=False).params for rows in draws]
        return beta, np.std(replicates, axis=0, ddof=1)

    return fit


CASES = {
    "groups-weibull": groups("Censored Weibull, 2 parameters", "weibull", 1, 10_000),
    "groups-logit": groups("Logit, 5 parameters", "logit", 5, 10_000),
    "groups-tobit": groups("Tobit, 4 parameters", "tobit", 3, 10_000),
    "bootstrap": Case(
        "Logit, 10 columns, 5,000 rows, 2,000 bootstrap replicates",
        lambda random: find_model("logit").simulate(random, 5000, 10),
        {"mlestat": partial(bootstrap_by_mlestat, 2000), "statsmodels": partial(bootstrap_by_statsmodels, 2000)},
        10,
        agreement=0.08,  # the tools draw different resamples
    ),
    "gpu-groups": groups("Censored Weibull, on the card", "weibull", 1, 10**6, device="gpu", upload=upload),
}
