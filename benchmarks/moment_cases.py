"""GMM beside linearmodels and statsmodels."""

import numpy as np

from benchmarks.harness import Case


def simulate_iv(random, rows=10**6, parameters=10, instruments=20):
    z, shock = random.standard_normal((rows, instruments)), random.standard_normal(rows)
    z[:, 0] = 1
    x = z[:, :parameters].copy()
    x[:, -2:] = z[:, parameters - 2 :] @ random.normal(0, 0.3, (instruments - parameters + 2, 2)) + shock[:, None]
    return {"x": x, "z": z, "y": x @ random.standard_normal(parameters) + shock * (1 + 0.5 * np.abs(z[:, 1]))}


def iv_by_mlestat():
    import mlestat as ml

    def fit(data):
        first = np.linalg.inv(data["z"].T @ data["z"])
        conditions = lambda beta, row: row["z"] * (row["y"] - row["x"] @ beta)
        result = ml.gmm(conditions, data, np.zeros(data["x"].shape[1]), weighting="two_step", first_weight=first)
        return result.params, result.se

    return fit


def iv_by_linearmodels():
    from linearmodels.iv import IVGMM

    def fit(data):
        x, z = data["x"], data["z"]
        result = IVGMM(data["y"], x[:, :-2], x[:, -2:], z[:, x.shape[1] - 2 :], center=True).fit()
        return result.params, result.std_errors

    return fit


def simulate_exponential(random, rows=10**5):
    z, shock = random.standard_normal((rows, 10)), random.standard_normal(rows)
    z[:, 0] = 1
    x = np.column_stack([z[:, :5], 0.3 * z[:, 5:].sum(axis=1) + 0.5 * shock])
    return {"x": x, "z": z, "y": np.exp(x @ np.linspace(0.3, -0.3, 6)) * (1 + 0.3 * shock)}


def exponential_by_mlestat():
    import jax.numpy as jnp

    import mlestat as ml

    def fit(data):
        conditions = lambda beta, row: row["z"] * (row["y"] * jnp.exp(-row["x"] @ beta) - 1)
        result = ml.gmm(conditions, data, np.zeros(6), weighting="two_step")
        return result.params, result.se

    return fit


def exponential_by_statsmodels():
    from statsmodels.sandbox.regression.gmm import GMM

    class Model(GMM):
        def momcond(self, beta):
            return self.instrument * (self.endog * np.exp(-self.exog @ beta) - 1)[:, None]

    def fit(data):
        result = Model(data["y"], data["x"], data["z"]).fit(np.zeros(6), maxiter=2, optim_args={"disp": 0})
        return result.params, result.bse

    return fit


CASES = {
    "iv": Case(
        "Two-step linear IV, 10 parameters, 20 instruments, 1,000,000 rows",
        simulate_iv,
        {"mlestat": iv_by_mlestat, "linearmodels": iv_by_linearmodels},
        10,
    ),
    "gmm": Case(
        "Two-step exponential GMM, 6 parameters, 10 moments, 100,000 rows",
        simulate_exponential,
        {"mlestat": exponential_by_mlestat, "statsmodels": exponential_by_statsmodels},
        20,
    ),
}
