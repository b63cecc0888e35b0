"""Distributions in their usual parameters, to fit as they are or to use inside a likelihood.

>>> import mlestat as ml
>>> fit = ml.families.exponential.fit([1.0, 4.0, 0.5, 2.5])
>>> print(f"{fit.params['rate']:.3f} +- {fit.se['rate']:.3f}")
0.500 +- 0.250
"""

from mlestat.families.circular import von_mises
from mlestat.families.continuous import beta, exponential, gamma, logistic, lognormal, normal, student_t, weibull
from mlestat.families.discrete import bernoulli, binomial, categorical, geometric, negative_binomial, poisson
from mlestat.families.extremes import gev, gpd, gumbel
from mlestat.families.multivariate import dirichlet, multivariate_normal

__all__ = [
    "bernoulli",
    "beta",
    "binomial",
    "categorical",
    "dirichlet",
    "exponential",
    "gamma",
    "geometric",
    "gev",
    "gpd",
    "gumbel",
    "logistic",
    "lognormal",
    "multivariate_normal",
    "negative_binomial",
    "normal",
    "poisson",
    "student_t",
    "von_mises",
    "weibull",
]
