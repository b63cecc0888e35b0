"""Special functions for likelihoods, with accurate derivatives in every argument.

All are elementwise, broadcast their arguments, compute in float64, and work under `jit`, `vmap` and both
modes of differentiation.
"""

from mlestat.numerics.gamma import betaln, digamma, gammaln, log_rising, polygamma, trigamma
from mlestat.numerics.incomplete import (
    betainc,
    gammainc,
    gammaincc,
    log_betainc,
    log_betaincc,
    log_gammainc,
    log_gammaincc,
    t_cdf,
    t_logcdf,
)
from mlestat.numerics.normal import log_ndtr

__all__ = [
    "betainc",
    "betaln",
    "digamma",
    "gammainc",
    "gammaincc",
    "gammaln",
    "log_betainc",
    "log_betaincc",
    "log_gammainc",
    "log_gammaincc",
    "log_ndtr",
    "log_rising",
    "polygamma",
    "t_cdf",
    "t_logcdf",
    "trigamma",
]
