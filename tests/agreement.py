"""Compares two routes to the same fit."""

import numpy as np
from numpy.testing import assert_allclose


def assert_same(fit, expected):
    """The solver stops once the curvature is within 5e-7 of that at the maximum, whichever way it came."""
    assert_allclose(fit.params, expected.params, rtol=1e-8, atol=1e-9)
    assert_allclose(fit.se, expected.se, rtol=0, atol=1e-8)
    scale = np.outer(expected.se, expected.se)
    assert_allclose(fit.cov / scale, expected.cov / scale, atol=1e-6)
    assert getattr(fit, "nobs", None) == getattr(expected, "nobs", None)
