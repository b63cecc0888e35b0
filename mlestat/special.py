"""Special functions for likelihoods, with accurate derivatives in every argument.

All are elementwise, broadcast their arguments, compute in float64, and work under `jit`, `vmap` and both
modes of differentiation.
"""

from mlestat.numerics.gamma import betaln, digamma, gammaln, log_rising, polygamma, trigamma
from mlestat.numerics.normal import log_ndtr

__all__ = ["betaln", "digamma", "gammaln", "log_ndtr", "log_rising", "polygamma", "trigamma"]
