"""Covariances, intervals and tests, from scores and curvature."""
