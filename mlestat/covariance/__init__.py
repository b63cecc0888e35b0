"""The kinds of covariance, each written once for all estimators."""
