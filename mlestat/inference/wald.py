"""Wald intervals and p-values."""

import math
from numbers import Real
from statistics import NormalDist

import numpy as np

from mlestat.errors import InputError
from mlestat.inputs.transforms import Interval
from mlestat.numerics.arrays import Array, namespace


def critical_value(level: float, df: Array = np.inf) -> Array:
    """The two-sided point of the normal distribution, or of t. SciPy is slow to import, so only t uses it."""
    if not (isinstance(level, Real) and 0 < level < 1):
        raise InputError(f"level must lie between 0 and 1, as in 0.95, not {level!r}.")
    if np.isinf(df).all():
        return -NormalDist().inv_cdf((1 - level) / 2)
    from scipy.special import stdtrit

    return -stdtrit(df, (1 - level) / 2)


def two_sided_pvalue(statistic: np.ndarray, df: Array = np.inf) -> np.ndarray:
    if np.isinf(df).all():
        return np.reshape([math.erfc(abs(z) / math.sqrt(2)) for z in statistic.flat], statistic.shape)
    from scipy.special import stdtr

    return 2 * stdtr(df, -np.abs(statistic))


def interval(estimate: Array, error: Array, critical: Array, lower: np.ndarray, upper: np.ndarray) -> Array:
    """Limits along a new last axis, formed on the log or logit scale of an element that has a range."""
    xp, scale = namespace(estimate, error), Interval(lower, upper)
    with np.errstate(all="ignore"):
        centre = scale.unconstrain(estimate)
        width = critical * error / scale.expand(centre)[1]
        ends = [xp.where(error == 0, estimate, scale.expand(centre + side * width)[0]) for side in (-1, 1)]
    return xp.stack(ends, axis=-1)
