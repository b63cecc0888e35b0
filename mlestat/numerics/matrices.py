"""Small linear algebra that gives NaN on the host, as it does under a trace, rather than raising."""

from functools import cache

import numpy as np

from mlestat.numerics.arrays import Array, namespace


def inverse_root(matrix: Array) -> Array:
    """R with `R.T @ matrix @ R` the identity. Unlike eigenvectors, it has a derivative where eigenvalues tie.

    In a stack of matrices, only those that are not definite give NaN.
    """
    try:
        return _invert_lower(namespace(matrix).linalg.cholesky(matrix)).mT
    except np.linalg.LinAlgError:
        return matrix * np.nan if matrix.ndim == 2 else np.array([inverse_root(each) for each in matrix])


def _invert_lower(lower: Array) -> Array:
    """NumPy has no inverse for triangles. Taking a large one by halves spares the work on its zeros."""
    if (xp := namespace(lower)) is not np or lower.ndim > 2 or (half := len(lower) // 2) < 32:
        return xp.linalg.inv(lower)
    first, last = _invert_lower(lower[:half, :half]), _invert_lower(lower[half:, half:])
    return np.block([[first, np.zeros((half, len(last)))], [-last @ (lower[half:, :half] @ first), last]])


@cache
def askew(size: int) -> np.ndarray:
    """A direction that no symmetry singles out, with each element between a half and one."""
    return np.random.default_rng(0).uniform(0.5, 1, size)


def is_definite(matrix: np.ndarray) -> bool:
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return False
    return True
