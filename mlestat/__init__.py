"""Estimates and standard errors for your own likelihood, on JAX."""

from mlestat import families, special, storage
from mlestat.covariance.cluster import cluster
from mlestat.covariance.expected import expected
from mlestat.covariance.hac import hac
from mlestat.errors import EstimationError, InputError
from mlestat.estimators.gmm import gmm
from mlestat.estimators.mle import mle
from mlestat.estimators.moments import integrated, moments, simulated
from mlestat.estimators.study import study
from mlestat.families.densities import (
    check_density,
    cramer_rao_bound,
    fisher_information,
    kl_divergence,
    observed_information,
    score,
)
from mlestat.families.inverse import inverse
from mlestat.families.natural import ExponentialFamily
from mlestat.inputs.constraints import bounded, ordered, positive, positive_definite, simplex
from mlestat.inputs.design import design
from mlestat.inputs.streams import Stream
from mlestat.numerics.support import Support
from mlestat.precision import enable_float64
from mlestat.results.comparison import compare
from mlestat.results.fit import Fit

enable_float64()
storage.register()

__all__ = [
    "EstimationError",
    "ExponentialFamily",
    "Fit",
    "InputError",
    "Stream",
    "Support",
    "bounded",
    "check_density",
    "cluster",
    "compare",
    "cramer_rao_bound",
    "design",
    "expected",
    "families",
    "fisher_information",
    "gmm",
    "hac",
    "integrated",
    "inverse",
    "kl_divergence",
    "mle",
    "moments",
    "observed_information",
    "ordered",
    "positive",
    "positive_definite",
    "score",
    "simplex",
    "simulated",
    "special",
    "study",
]
