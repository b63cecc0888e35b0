"""Estimates and standard errors for your own likelihood, on JAX."""

from mlestat.errors import EstimationError, InputError
from mlestat.precision import enable_float64

enable_float64()

__all__ = ["EstimationError", "InputError"]
