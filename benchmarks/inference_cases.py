"""Profile intervals, covariances and small fits."""

import itertools
from functools import partial

import numpy as np

from benchmarks.harness import Case
from benchmarks.likelihood_tools import find_model, flat_total


def profile_by_mlestat():
    import mlestat as ml

    model = find_model("weibull")

    def fit(data):
        result = ml.mle(model.loglik, data, model.init(9))
        return np.vstack(list(result.confint(method="profile").values())), np.sqrt(np.diag(result.cov))[:, None]

    return fit


def weibull_in_numpy(data):
    log_time, event, x = np.log(data["time"]), data["event"], data["x"]

    def cost(theta):
        z = (log_time - x @ theta[:-1]) / np.exp(theta[-1])
        return np.exp(z).sum() - event @ (z - theta[-1] - log_time)

    return cost


def minuit(cost, size, **options):
    from iminuit import Minuit

    solver = Minuit(cost, np.zeros(size), **options)
    solver.errordef = Minuit.LIKELIHOOD
    return solver.migrad().hesse()


def profile_by_minos(with_gradient):
    if with_gradient:
        import jax

        total = flat_total("weibull", 9)[1]
        value, gradient = (jax.jit(f(lambda *at: -total(*at))) for f in (lambda f: f, jax.grad))

    def fit(data):
        if with_gradient:
            data = jax.device_put(data)
            solver = minuit(lambda theta: value(theta, data), 10, grad=lambda theta: np.asarray(gradient(theta, data)))
        else:
            solver = minuit(weibull_in_numpy(data), 10)
        reaches = [(error.lower, error.upper) for error in solver.minos(cl=0.95).merrors.values()]
        return np.array(solver.values)[:, None] + reaches, np.array(solver.errors)[:, None]

    return fit


def on_shrinking_data(fit):
    """Each repeat sees another length, and the answer is that of the first."""
    lengths, answers = itertools.cycle(range(500, 450, -1)), []

    def call(data):
        length = next(lengths)
        answers.append(fit({name: values[:length] for name, values in data.items()}))
        return answers[0]

    return call


def small_by_mlestat():
    from benchmarks.likelihood_tools import by_mlestat

    return on_shrinking_data(by_mlestat("weibull", 5))


def small_by_iminuit():
    def fit(data):
        solver = minuit(weibull_in_numpy(data), 6)
        return solver.values, solver.errors

    return on_shrinking_data(fit)


def small_by_statsmodels():
    from statsmodels.base.model import GenericLikelihoodModel

    def fit(data):
        cost = weibull_in_numpy(data)
        model = GenericLikelihoodModel(data["time"], data["x"], loglike=lambda theta: -cost(theta))
        model.df_model, model.df_resid, model.k_extra = 4, len(data["x"]) - 6, 1
        result = model.fit(np.zeros(6), method="bfgs", disp=False)
        return result.params, result.bse

    return on_shrinking_data(fit)


def simulate_clusters(random):
    return find_model("logit").simulate(random, 10**6, 50) | {"cluster": random.integers(0, 10**5, 10**6)}


def covariance_by_mlestat(clustered):
    import mlestat as ml

    fits = []

    def errors(data):
        fits[:] = fits or [ml.mle(find_model("logit").loglik, data, {"beta": np.zeros(50)})]
        result = fits[0].with_cov(ml.cluster("cluster") if clustered else "sandwich")
        return result.params["beta"], result.se["beta"]

    return errors


def covariance_by_statsmodels(clustered):
    import statsmodels.api as sm
    from statsmodels.stats import sandwich_covariance

    fits = []

    def errors(data):
        fits[:] = fits or [sm.Logit(data["y"], data["x"], check_rank=False).fit(disp=False)]
        result = fits[0]
        cov = sandwich_covariance.cov_cluster(result, data["cluster"]) if clustered else None
        cov = sandwich_covariance.cov_white_simple(result) if cov is None else cov
        return result.params, np.sqrt(np.diag(cov))

    return errors


def covariance(title, clustered):
    tools = {"mlestat": covariance_by_mlestat, "statsmodels": covariance_by_statsmodels}
    bound = {tool: partial(make, clustered) for tool, make in tools.items()}
    return Case(f"{title} of a finished logit, 50 columns, 1,000,000 rows", simulate_clusters, bound, 2)


CASES = {
    "profile": Case(
        "Censored Weibull, 10 parameters, 10,000 rows: fit and all profile intervals",
        lambda random: find_model("weibull").simulate(random, 10**4, 9),
        {
            "mlestat": profile_by_mlestat,
            "MINOS on NumPy": partial(profile_by_minos, False),
            "MINOS on JAX": partial(profile_by_minos, True),
        },
        10,
    ),
    "sandwich": covariance("Sandwich", False),
    "cluster": covariance("Covariance by 100,000 clusters", True),
    "small": Case(
        "Censored Weibull, 6 parameters, about 500 rows, another length at each call",
        lambda random: find_model("weibull").simulate(random, 500, 5),
        {"mlestat": small_by_mlestat, "iminuit": small_by_iminuit, "statsmodels generic": small_by_statsmodels},
        1.5,
    ),
}
