"""For each built-in family, some parameters and its counterpart in SciPy."""

import numpy as np
from scipy import stats

CASES = {
    "normal": ({"mean": 1.0, "sd": 2.0}, lambda mean, sd: stats.norm(mean, sd)),
    "lognormal": ({"meanlog": 1.0, "sdlog": 0.5}, lambda meanlog, sdlog: stats.lognorm(sdlog, 0, np.exp(meanlog))),
    "exponential": ({"rate": 2.0}, lambda rate: stats.expon(0, 1 / rate)),
    "gamma": ({"shape": 2.5, "scale": 3.0}, lambda shape, scale: stats.gamma(shape, 0, scale)),
    "beta": ({"a": 2.0, "b": 5.0}, stats.beta),
    "bernoulli": ({"p": 0.3}, stats.bernoulli),
    "binomial": ({"n": 8, "p": 0.3}, lambda n, p: stats.binom(round(n), p)),
    "categorical": ({"p": np.array([0.25, 0.625, 0.125])}, lambda p: stats.rv_discrete(values=(range(len(p)), p))),
    "poisson": ({"rate": 4.0}, lambda rate: stats.poisson(rate)),
    "geometric": ({"p": 0.2}, stats.geom),
    "von_mises": ({"loc": 3.0, "kappa": 2.0}, stats.vonmises),
    "weibull": ({"shape": 1.7, "scale": 3.0}, lambda shape, scale: stats.weibull_min(shape, 0, scale)),
    "student_t": ({"df": 6.0, "loc": 1.0, "scale": 2.0}, stats.t),
    "negative_binomial": (
        {"mean": 5.0, "dispersion": 0.4},
        lambda mean, dispersion: stats.nbinom(1 / dispersion, 1 / (1 + mean * dispersion)),
    ),
    "logistic": ({"loc": 1.0, "scale": 2.0}, stats.logistic),
    "gumbel": ({"loc": 1.0, "scale": 2.0}, stats.gumbel_r),
    "gev": ({"loc": 1.0, "scale": 2.0, "shape": 0.1}, lambda loc, scale, shape: stats.genextreme(-shape, loc, scale)),
    "gpd": ({"scale": 2.0, "shape": -0.2}, lambda scale, shape: stats.genpareto(shape, 0, scale)),
    "multivariate_normal": ({"mean": [1.0, 2.0], "cov": [[1.0, 0.5], [0.5, 2.0]]}, stats.multivariate_normal),
    "dirichlet": ({"alpha": [1.0, 2.0, 3.0]}, stats.dirichlet),
}
UNIVARIATE = list(CASES)[:-2]


def log_density(peer, x):
    return peer.logpmf(x) if hasattr(getattr(peer, "dist", peer), "logpmf") else peer.logpdf(x)


def draw(name, size=400, seed=0, **changes):
    params, reference = CASES[name]
    return reference(**params | changes).rvs(size=size, random_state=np.random.default_rng(seed))
