"""Small linear algebra that gives NaN on the host, as it does under a trace, rather than raising."""

import numpy as np

from mlestat.numerics.arrays import Array, namespace


def inverse_root(matrix: Array) -> Array:
    """R with `R.T @ matrix @ R` the identity. Unlike eigenvectors, it has a derivative where eigenvalues tie."""
    xp = namespace(matrix)
    try:
        return xp.linalg.inv(xp.linalg.cholesky(matrix)).T
    except np.linalg.LinAlgError:
        return matrix * np.nan
