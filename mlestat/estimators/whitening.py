"""A basis in which moments are uncorrelated with unit variance, so that their units and overlap do not matter."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlestat.numerics.arrays import Array, branch, namespace

_FLOOR = 1e-14  # of an eigenvalue that rounding could have produced
_ACCURATE = 1e-5  # above this eigenvalue one pass gives ten digits
_NULL = 1e-9  # after a second pass, so 1e-23 before it


class Whitening(NamedTuple):
    basis: Array
    null: Array  # the columns that do not vary from row to row, and were scaled by their slopes instead

    @property
    def redundant(self) -> np.ndarray:
        """Which moments enter those columns."""
        spread = np.linalg.norm(np.linalg.inv(self.basis)[~self.null], axis=0)
        loadings = np.abs(self.basis[:, self.null]) * np.where(spread > 0, spread, 1.0)[:, None]
        return (loadings > 1e-4 * loadings.max(axis=0)).any(axis=1)


def whiten(variance_in: Callable[[Array], Array], guess: Array, jacobian: Array, sizes: Array) -> Whitening:
    """`variance_in(basis)` is a pass over the rows. A standard deviation that is tiny beside `sizes` is rounding."""
    xp = namespace(guess, jacobian)
    matrix = xp.nan_to_num(variance_in(guess), posinf=0.0, neginf=0.0)
    spread = xp.sqrt(xp.abs(matrix.diagonal()))
    constant = spread <= 1e-13 * (sizes @ xp.abs(guess))
    scale = xp.where(constant, 1.0, spread)
    # A negative eigenvalue for the constant moments keeps them apart from combinations that are constant.
    matrix = xp.where(constant | constant[:, None], 0.0, matrix / scale / scale[:, None]) - 2.0 * xp.diag(constant)
    eigenvalues, vectors = xp.linalg.eigh(matrix)
    null = eigenvalues < -1
    basis = (guess / scale) @ vectors / xp.sqrt(xp.maximum(xp.abs(eigenvalues), _FLOOR))

    def refine() -> Whitening:
        again = xp.nan_to_num(variance_in(basis), posinf=0.0, neginf=0.0)
        eigenvalues, vectors = xp.linalg.eigh(xp.where(null | null[:, None], 0.0, again) - 2.0 * xp.diag(null))
        still = eigenvalues < _NULL
        divisors = xp.where(eigenvalues < -1, 1.0, xp.where(still, 1 / _FLOOR, eigenvalues))
        return Whitening(basis @ vectors / xp.sqrt(divisors), still)

    basis, null = branch(xp.all(null | (eigenvalues > _ACCURATE)), lambda: Whitening(basis, null), refine)
    if xp is np and not null.any():
        return Whitening(basis, null)
    jacobian = xp.nan_to_num(jacobian, posinf=0.0, neginf=0.0)
    slopes = basis.T @ jacobian
    slopes = xp.where(null[:, None] & (abs(slopes) < 1e-9 * abs(basis.T) @ abs(jacobian)), 0.0, slopes)
    precision = xp.sum(slopes**2 * ~null[:, None], axis=0)
    reach = xp.sqrt(slopes**2 @ (1 / xp.where(precision > 0, precision, np.inf)))
    return Whitening(basis / xp.where(null & (reach > 0), reach, 1.0), null)
