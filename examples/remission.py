"""Weeks in remission from leukaemia under 6-MP or a placebo (Freireich and others, 1963), as a censored Weibull."""

import jax.numpy as jnp
import numpy as np

import mlestat as ml

placebo = [1, 1, 2, 2, 3, 4, 4, 5, 5, 8, 8, 8, 8, 11, 11, 12, 12, 15, 17, 22, 23]
drug, censored = [6, 6, 6, 7, 10, 13, 16, 22, 23], [6, 9, 10, 11, 17, 19, 20, 25, 32, 32, 34, 35]
data = {"weeks": placebo + drug + censored, "treated": np.arange(42) >= 21, "relapsed": np.arange(42) < 30}


def loglik(p, row):  # one patient
    scale = jnp.exp(p["intercept"] + p["effect"] * row["treated"])
    hazard = (row["weeks"] / scale) ** p["shape"]
    return row["relapsed"] * jnp.log(p["shape"] * hazard / row["weeks"]) - hazard


fit = ml.mle(loglik, data, {"intercept": 0.0, "effect": 0.0, "shape": ml.positive(1.0)})
print(fit)
