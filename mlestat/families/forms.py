"""The parts from which a family is declared."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp

from mlestat.families.domains import Params
from mlestat.inputs.constraints import Constrained
from mlestat.numerics.arrays import Array, namespace

Formula = Callable[[Any, Any], Array]  # of the parameters and a value


class Sample(NamedTuple):
    """Some of the data, from which to take a start. It holds NumPy arrays on the host, and JAX's under a trace."""

    x: Array
    shares: Array  # the weights, with a sum of one
    known: Params  # the parameters that the user has fixed or started

    @property
    def xp(self) -> Any:
        return namespace(self.x, self.shares, *self.known.values())

    def mean_and_sd(self, values: Array) -> tuple[Array, Array]:
        mean = self.shares @ values
        return mean, (self.shares @ (values - mean) ** 2) ** 0.5

    def median_and_spread(self) -> tuple[Array, Array]:
        """The spread is the interquartile range, or the standard deviation where ties make that zero."""
        xp = self.xp
        order = xp.argsort(self.x)
        ranks = (xp.cumsum(self.shares[order])[:, None] < xp.asarray([0.25, 0.5, 0.75])).sum(axis=0)
        low, median, high = self.x[order[ranks]]
        return median, xp.where(high > low, high - low, self.mean_and_sd(self.x)[1])


@dataclass(frozen=True)
class Plain:
    """A log-density that needs all the rows."""

    log_density: Formula
    start: Callable[[Sample], Params]
    has_moving_ends: bool = False  # so that, with a parameter known, a start must allow for every row


@dataclass(frozen=True)
class Sufficient:
    """The log-density `kernel(params, statistic(x)) + log_base(params, x)`, of an exponential family.

    The kernel is affine in the statistic, so its mean over the rows is its value at the statistic's mean. Or it
    is quadratic, and `spread(params, covariance)` is what the statistic's covariance adds: that form is for a
    location, where raw squares would cancel. The base may depend only on parameters that must be fixed.
    """

    statistic: Callable[[Any], Any]
    kernel: Formula
    expected: Callable[[Any], Any]  # the statistic's mean under the model, and for a spread its covariance too
    start: Callable[..., Any] | None = None  # from the statistic's mean and covariance, and the known parameters
    log_base: Formula | None = None
    spread: Formula | None = None
    size: Formula | None = None  # of the kernel's terms, in NumPy, where they can be far larger than their sum
    walls: Callable[[], tuple[Array, Array]] | None = None  # its integral is finite only if `normals @ eta < offsets`
    is_integrated: bool = False  # whether the kernel holds a quadrature, which can fail

    @property
    def is_users(self) -> bool:
        """Its start must then be sought, and its statistic checked."""
        return self.start is None

    def log_density(self, params: Any, x: Any) -> Array:
        value = self.kernel(params, self.statistic(x))
        return value if self.log_base is None else value + self.log_base(params, x)


@dataclass(frozen=True)
class Moments:
    """`conditions(params, x)` has a mean of zero. They exist only within `limits`."""

    conditions: Formula
    limits: Mapping[str, Constrained] = field(default_factory=dict)
    caution: Callable[[Params], str | None] = lambda _: None


def central(moments: Callable[[Params], tuple[Array, ...]], orders: tuple[int, ...] = (2, 3)) -> Formula:
    """Conditions on the mean, and then on central moments, which do not cancel as raw ones do."""

    def conditions(params: Params, x: Array) -> Array:
        mean, *higher = moments(params)
        return jnp.stack([x - mean, *((x - mean) ** order - moment for order, moment in zip(orders, higher))])

    return conditions


def heavy_tail(is_heavy: Callable[[Params], Array], where: str) -> Callable[[Params], str | None]:
    text = f'With {where} the sample moments have no variance, so these errors are not valid. Use method="mle".'
    return lambda params: text if is_heavy(params) else None
