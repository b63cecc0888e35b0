"""Covariances that allow for autocorrelation between rows in time order."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from mlestat.covariance.kinds import Covariance, Meat, Robust
from mlestat.engine.vectors import RowVectors
from mlestat.errors import InputError
from mlestat.inputs.data import Data
from mlestat.numerics.arrays import Array, is_traced, namespace

_MOST_BANDED = 64  # lags; with more, a Fourier transform is quicker
_STRETCH = 1 << 15  # numbers; the copies that their products need then fit the cache


class _Kernel(NamedTuple):
    title: str
    weight: Callable[[Array], Array]  # of lag over bandwidth, above zero
    reach: float  # in bandwidths: beyond it the weights are zero, or below 1e-7
    order: int
    constant: float  # of the bandwidth with the least mean squared error (Andrews, 1991)


def _bartlett(x: Array) -> Array:
    return namespace(x).maximum(1 - x, 0)


def _parzen(x: Array) -> Array:
    return namespace(x).where(x < 0.5, 1 - 6 * x**2 * (1 - x), 2 * _bartlett(x) ** 3)


def _quadratic_spectral(x: Array) -> Array:
    xp, angle = namespace(x), 1.2 * np.pi * x
    return xp.where(angle < 1e-2, 1 - angle**2 / 10, 3 * (xp.sin(angle) / angle - xp.cos(angle)) / angle**2)


_KERNELS = {
    "bartlett": _Kernel("Bartlett", _bartlett, 1, 1, 1.1447),
    "parzen": _Kernel("Parzen", _parzen, 1, 2, 2.6614),
    "quadratic_spectral": _Kernel("quadratic spectral", _quadratic_spectral, 1453, 2, 1.3221),
}


def hac(lags: float | None = None, kernel: str = "bartlett") -> Covariance:
    """Allow for heteroskedasticity and autocorrelation. The rows must be in time order.

    Lag l has the weight k(l / b), where the bandwidth b is `lags + 1`. There is no prewhitening and no
    small-sample factor, so Bartlett's kernel gives the plain Newey-West estimator.

    Args:
        lags: The number of lags. If absent, b comes from Andrews's AR(1) rule, with every score counting alike
            whatever its units.
        kernel: `"bartlett"`, `"parzen"` or `"quadratic_spectral"`.
    """
    name = "quadratic_spectral" if kernel in ("qs", "quadratic-spectral") else kernel
    if name not in tuple(_KERNELS):
        raise InputError(f'kernel must be "bartlett", "parzen" or "quadratic_spectral", not {kernel!r}.')
    if lags is not None and (isinstance(lags, bool) or not isinstance(lags, Real) or not 0 <= lags < math.inf):
        raise InputError(f"lags must be a number from 0 up, or None for the automatic choice, not {lags!r}.")
    return Hac(name, None if lags is None else float(lags) + 1)


@dataclass(frozen=True)
class Hac(Robust):
    kernel: str
    bandwidth: Array  # or None, for the automatic choice

    def bind(self, data: Data) -> "Hac":
        if data.frequencies is not None:
            traced = ' or, under jit, vmap or grad, with missing="drop"' * data.is_traced
            raise InputError(f"ml.hac needs one row for each period, so it cannot be used with frequencies={traced}.")
        if data.is_joint:
            raise InputError("ml.hac needs the rows in time order in one process, but several processes share them.")
        if self.bandwidth is not None and self.bandwidth > data.rows:
            raise InputError(f"ml.hac has {self.bandwidth - 1:g} lags, but there are only {data.rows:,} rows.")
        return self

    def tuned(self, vectors: RowVectors) -> "Hac":
        if self.bandwidth is not None:
            return self
        kernel, rows, rho = _KERNELS[self.kernel], vectors.data.rows, _autocorrelations(vectors)
        xp = namespace(rho)
        roughness = xp.mean(4 * rho**2 / ((1 - rho**2) ** 2 if kernel.order == 1 else (1 - rho) ** 4))
        bandwidth = kernel.constant * (roughness * rows) ** (1 / (2 * kernel.order + 1))
        return replace(self, bandwidth=xp.clip(bandwidth, 1e-3, rows))

    def meat(self, vectors: RowVectors) -> Meat:
        tuned = self.tuned(vectors)
        weights = tuned._weights(vectors.data.rows)
        products = _banded_products if len(weights) <= _MOST_BANDED else _spectral_products
        matrix: Array = 0.0
        for earlier, rows in _with_history(vectors, len(weights)):
            matrix += products(rows, weights) - (products(rows[:earlier], weights) if earlier else 0.0)
        if is_traced(vectors.data.weights):  # rows of zero weight are still there, which is harmless only at the ends
            counted = vectors.data.factors != 0
            is_unbroken = jnp.diff(1 * counted, prepend=0).clip(0).sum() == 1
            matrix *= jnp.where(counted.all() if self.bandwidth is None else is_unbroken, 1.0, np.nan)
        chosen = "automatic " * (self.bandwidth is None) + "bandwidth"
        chosen += "" if is_traced(tuned.bandwidth) else f" {tuned.bandwidth:.4g}"
        return Meat(matrix, f"HAC ({_KERNELS[self.kernel].title} kernel, {chosen}, no prewhitening or correction)")

    def smooth(self, values: Array, data: Data) -> Array:
        xp = namespace(values)
        spectrum, length = _spectrum(self._weights(data.rows), data.rows)
        return xp.fft.irfft(xp.fft.rfft(values * data.factors, length) * spectrum, length)[: data.rows] * data.factors

    def _weights(self, rows: int) -> Array:
        """For the lags from one up."""
        kernel = _KERNELS[self.kernel]
        last = rows - 1 if is_traced(self.bandwidth) else min(rows - 1, int(kernel.reach * self.bandwidth))
        return kernel.weight(np.arange(1, last + 1) / self.bandwidth)


def _with_history(vectors: RowVectors, lags: int) -> Iterator[tuple[int, Array]]:
    """Each stretch of weighted vectors behind up to `lags` earlier rows, with the count of those."""
    history = np.zeros((0, vectors.basis.shape[1]))
    length = max(_STRETCH // history.shape[1], 64 * lags, vectors.data.is_traced * vectors.data.length, 1)
    for part in vectors.parts():
        for _, block in part.weighted_blocks(part.data.weights):
            for start in range(0, len(block), length):
                stretch = block[start : start + length]
                rows = namespace(block).concatenate([history, stretch]) if len(history) else stretch
                yield len(history), rows
                history = rows[max(len(rows) - lags, 0) :]


def _spectrum(weights: Array, rows: int) -> tuple[Array, int]:
    """The transform of the two-sided weights, at a length that keeps the ends of the rows apart."""
    from scipy.fft import next_fast_len

    xp, weights = namespace(weights), weights[:rows]
    length = 2 * next_fast_len((rows + len(weights)) // 2 + 1, real=True)
    return 1 + 2 * xp.fft.rfft(xp.concatenate([xp.zeros(1), weights]), length).real, length


def _banded_products(rows: Array, weights: Array) -> Array:
    """The sum over all pairs of rows of their outer product times the weight of their lag.

    In tiles that are no shorter than the longest lag, a row meets only its own tile and the one before.
    """
    xp, length, width = namespace(rows, weights), max(len(weights), 16), rows.shape[1]
    tiles = xp.concatenate([rows, xp.zeros((-len(rows) % length, width))]).reshape(-1, length, width)
    by_lag = xp.concatenate([xp.array([0.5]), weights, xp.zeros(2 * length)])  # a negative lag reads a zero
    lags = np.subtract.outer(np.arange(length), np.arange(length))
    products = lambda later, earlier: later.reshape(-1, width).T @ earlier.reshape(-1, width)
    half = products(tiles, by_lag[lags] @ tiles) + products(tiles[1:], by_lag[lags + length] @ tiles[:-1])
    return half + half.T


def _spectral_products(rows: Array, weights: Array) -> Array:
    """The same, by Parseval's theorem."""
    spectrum, length = _spectrum(weights, len(rows))
    twice = np.concatenate([[1], np.full(length // 2 - 1, 2), [1]]) / length  # for the frequencies that rfft omits
    transform = namespace(rows, weights).fft.rfft(rows.T, length)
    return sum((part * (spectrum * twice)) @ part.T for part in (transform.real, transform.imag))


def _autocorrelations(vectors: RowVectors) -> Array:
    """The slope of each score or moment on its previous value, in the user's own terms rather than the basis."""
    xp = namespace(vectors.basis)
    lengths = xp.linalg.norm(vectors.basis, axis=1)
    axes = xp.linalg.pinv(vectors.basis / xp.where(lengths > 0, lengths, 1)[:, None]) * (lengths > 0)
    sums: Array = 0.0
    for _, rows in _with_history(vectors, 1):
        series = rows @ axes
        before, after = series[:-1], series[1:]
        sums += namespace(series).stack([part.sum(axis=0) for part in (before, after, before * after, before**2)])
    before, after, products, squares = sums
    xp, pairs = namespace(sums), max(vectors.data.rows - 1, 1)
    spread = squares - before**2 / pairs
    rho = xp.clip((products - before * after / pairs) / xp.where(spread > 0, spread, 1), -0.99, 0.99)
    return rho if is_traced(rho) or not (spread > 0).any() else rho[spread > 0]
