"""The covariance of a large table of effects with everything else, in a size linear in their number.

A row moves the estimate by `basis @ z`, as in any fit, and the effect that it reads by a further `spread * u`,
where z and u are its whitened scores. So the meat gains a thin border for z with u, and a sparse block for u.
"""

from typing import Any, NamedTuple

import numpy as np

from mlestat.covariance.cluster import Cluster
from mlestat.covariance.kinds import Covariance, Observed, Variance
from mlestat.engine.lookups import level_sums
from mlestat.engine.vectors import RowVectors
from mlestat.numerics.arrays import Array, namespace


class Effects(NamedTuple):
    """The block of the meat among the effects is `totals.T @ diag(factors) @ totals`."""

    start: int  # the position of the first effect among the elements
    spread: np.ndarray  # each one's standard error, were all other parameters known
    border: np.ndarray
    totals: Any  # sparse, with a column for each effect
    factors: np.ndarray

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.spread.size)

    def diagonal(self, variance: Variance) -> Array:
        crossed = (variance.basis[self.span] * self.border).sum(axis=1)
        added = self.spread * (2 * crossed + self.spread * (self.factors @ self.totals.power(2)))
        return variance.diagonal + namespace(added).pad(added, (self.start, len(variance.basis) - self.span.stop))

    def matrix(self, variance: Variance) -> np.ndarray:
        matrix, crossed = variance.matrix, variance.basis @ (self.border.T * self.spread)
        matrix[:, self.span] += crossed
        matrix[self.span] += crossed.T
        scaled = self.totals * self.spread
        matrix[self.span, self.span] += ((scaled.T * self.factors) @ scaled).toarray()
        return matrix

    def along(self, variance: Variance, jacobian: np.ndarray) -> Variance:
        """A variance with a few more columns, which is exact for combinations of the rows of `jacobian`."""
        loadings = np.nan_to_num(jacobian[:, self.span] * self.spread, posinf=0.0, neginf=0.0).T
        read = np.flatnonzero(loadings.any(axis=1))
        frame = np.linalg.qr(loadings[read])[0]
        added = np.zeros((len(variance.basis), frame.shape[1]))
        added[self.start + read] = self.spread[read, None] * frame
        border, scaled = frame.T @ self.border[read], self.totals[:, read]
        scaled_frame = (scaled.T * self.factors) @ (scaled @ frame)
        meat = np.block([[variance.meat.matrix, border.T], [border, frame.T @ scaled_frame]])
        return Variance(np.hstack([variance.basis, added]), variance.meat._replace(matrix=meat))


def effects_meat(
    covariance: Covariance, vectors: RowVectors, levels: np.ndarray, count: int, own: Any
) -> tuple[np.ndarray, Any, np.ndarray]:
    """The border, totals and factors. `own()` gives each kept row's whitened score in the effect of its level."""
    from scipy.sparse import csc_array, diags_array, eye_array, vstack

    data, border = vectors.data, np.zeros((count, vectors.basis.shape[1]))
    if isinstance(covariance, Observed):
        return border, eye_array(count, format="csc"), np.ones(count)
    scores = own()
    if not isinstance(covariance, Cluster):
        weighted = covariance.smooth(scores, data)  # type: ignore[attr-defined]
        for rows, block in vectors.weighted_blocks():
            border += level_sums(levels[rows], count, weighted[rows], block)
        return border, diags_array(np.sqrt(np.bincount(levels, weighted * scores, count)), format="csc"), np.ones(count)
    weighted = scores * data.factors
    parts = [csc_array((weighted, (codes[:], levels)), (size, count)) for codes, size in covariance.groupings]
    factors = np.repeat(covariance.factors(), [size for _, size in covariance.groupings])
    totals = vstack(parts, format="csc")
    return (totals.T * factors) @ np.vstack(vectors.totals(*covariance.groupings)), totals, factors
