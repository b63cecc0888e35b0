"""Small linear algebra that gives NaN on the host, as it does under a trace, rather than raising."""

from functools import cache

import numpy as np

from mlestat.numerics.arrays import Array, namespace


def inverse_root(matrix: Array) -> Array:
    """R with `R.T @ matrix @ R` the identity. Unlike eigenvectors, it has a derivative where eigenvalues tie.

    In a stack of matrices, only those that are not definite give NaN.
    """
    xp = namespace(matrix)
    try:
        return xp.linalg.inv(xp.linalg.cholesky(matrix)).mT
    except np.linalg.LinAlgError:
        return matrix * np.nan if matrix.ndim == 2 else np.array([inverse_root(each) for each in matrix])


@cache
def askew(size: int) -> np.ndarray:
    """A direction that no symmetry singles out, with each element between a half and one."""
    return np.random.default_rng(0).uniform(0.5, 1, size)
