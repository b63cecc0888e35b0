"""The values that the built-in families can take."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from mlestat.numerics.arrays import Array, namespace
from mlestat.numerics.support import Support

Params: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True)
class Domain:
    text: str
    lower: float = -math.inf
    upper: Callable[[Params], Array] = lambda _: math.inf
    has_lower: bool = False  # whether the lower end belongs to it

    is_discrete: ClassVar[bool] = False
    axes: ClassVar[int] = 0  # of one observation

    def contains(self, params: Params, x: Array) -> Array:
        return (x >= self.lower if self.has_lower else x > self.lower) & (x < self.upper(params))

    def stand_in(self, params: Params, x: Array) -> Array:
        """A value at which every formula is finite, to compute with in place of one that is outside."""
        return params.get("loc", 0.5) if self.lower < 0 else 0.5 * params.get("scale", 1.0)

    def locate(self, params: Params, x: Array) -> tuple[Array, Array, Array]:
        """The point at which to take a tail, whether no mass is at or below it, and whether none is above."""
        return x, x <= self.lower, x >= self.upper(params)

    @property
    def support(self) -> Support:
        return Support.interval(self.lower, self.upper({}))


class Whole(Domain):
    is_discrete = True

    def contains(self, params: Params, x: Array) -> Array:
        return (x >= self.lower) & (x <= self.upper(params)) & (x < math.inf) & (x == namespace(x).floor(x))

    def stand_in(self, params: Params, x: Array) -> Array:
        return self.lower

    def locate(self, params: Params, x: Array) -> tuple[Array, Array, Array]:
        x = namespace(x).floor(x)
        return x, x < self.lower, x >= self.upper(params)

    @property
    def support(self) -> Support:
        return Support.counts


class Vectors(Domain):
    axes = 1

    def contains(self, params: Params, x: Array) -> Array:
        return super().contains(params, x).all(axis=-1)


class Shares(Vectors):
    def contains(self, params: Params, x: Array) -> Array:
        return super().contains(params, x) & adds_to_one(x)

    def stand_in(self, params: Params, x: Array) -> Array:
        return 1 / x.shape[-1]


def adds_to_one(x: Array) -> Array:
    return abs(x.sum(axis=-1) - 1) < 1e-6  # float32 comes as close as this


REAL = Domain("finite numbers")
POSITIVE = Domain("numbers above 0", 0.0)
NOT_NEGATIVE = Domain("numbers from 0 up", 0.0, has_lower=True)
COUNTS = Whole("whole numbers from 0 up", 0.0)
