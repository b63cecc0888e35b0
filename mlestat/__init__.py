"""Estimates and standard errors for your own likelihood, on JAX."""

from mlestat import special
from mlestat.errors import EstimationError, InputError
from mlestat.estimators.mle import mle
from mlestat.inputs.constraints import bounded, ordered, positive, positive_definite, simplex
from mlestat.precision import enable_float64
from mlestat.results.fit import Fit

enable_float64()

__all__ = [
    "EstimationError",
    "Fit",
    "InputError",
    "bounded",
    "mle",
    "ordered",
    "positive",
    "positive_definite",
    "simplex",
    "special",
]
