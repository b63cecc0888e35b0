"""Criteria that are sums: over rows, and of a likelihood and its penalty."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mlestat.engine import kernels
from mlestat.engine.barrier import with_barrier
from mlestat.engine.centring import cancels, centred, without_lost
from mlestat.engine.lookups import Lookups, find_tables
from mlestat.engine.rows import RowFunction
from mlestat.numerics.arrays import Array
from mlestat.solver.newton import Evaluation
from mlestat.solver.objective import Criterion

_FEWEST_POINTS, _WORTH_COMPILING = 8, 100_000  # to evaluate in one pass; the second is points times rows
_WORTH_LOOKING_UP = 2_000_000  # rows times parameters
_MOST_LOOKUPS = 8  # in one row, whose memory grows with their square


@dataclass
class RowSum(Criterion):
    function: RowFunction

    def __post_init__(self) -> None:
        self.rows = self.function.data.nobs
        self.has_flat_cost = self.function.data.is_streamed or self.function.is_small
        self.has_dear_hessian = not self.has_flat_cost and self.function.has_dear_hessian

    @cached_property
    def _sums_by_level(self) -> bool:
        """Otherwise each row would be differentiated in every element of the tables that it reads."""
        data, program = self.function.data, self.function.program
        if data.is_traced:
            return False
        rows = data.rows if data.is_part or data.is_streamed or data.is_joint else data.length
        is_large = rows * program.cost.read > _WORTH_LOOKING_UP
        return is_large and 0 < sum(map(len, find_tables(program.graph).values())) <= _MOST_LOOKUPS

    def evaluate(self, natural: Array) -> Evaluation:
        if self._sums_by_level:
            by_level = lambda part: Lookups(part).derivatives(natural, np.arange(natural.size))[:3]
            (value, magnitude), gradient, hessian = self.function.over_parts(by_level, "levels", natural)
            return Evaluation(value, gradient, hessian, magnitude)
        (value, magnitude), gradient, hessian, sizes = self.function.derivatives(kernels.hessian, natural)
        if self.function.data.is_traced:
            hessian = without_lost(hessian, sizes)
        elif cancels(hessian, sizes):
            self.function.program = self.function.program.variant(centred)
            return self.evaluate(natural)
        return Evaluation(value, gradient, hessian, magnitude)

    def along(self, natural: Array, directions: Array) -> Evaluation:
        (value, magnitude), gradient, hessian = self.function.derivatives(kernels.hessian_along, natural, directions)
        return Evaluation(value, gradient, hessian, magnitude)

    def evaluate_each(self, points: Sequence[Array], most: int) -> list[Evaluation]:
        """Points that are taken together are filled up to `most`, which is then the only shape to compile."""
        if len(points) < _FEWEST_POINTS or self.function.data.rows * most < _WORTH_COMPILING:
            return super().evaluate_each(points, most)
        function = self.function.using(self.function.program.for_points(most))
        sums = function.sum(kernels.hessians, np.resize(points, (most, points[0].size)))
        found = []
        for point, (value, magnitude), gradient, hessian, sizes in zip(points, *sums):
            own = Evaluation(value, gradient, hessian, magnitude)
            found.append(own if own.is_finite and not cancels(hessian, sizes) else self.evaluate(point))  # with care
        return found

    def value(self, natural: Array) -> Array:
        if self.function.is_small and not self.function.data.is_traced:
            return self.function.sum(kernels.hessian, natural)[0][0]
        return self.function.sum(kernels.total, natural)

    def gradient(self, natural: Array) -> Array:
        if self.function.data.is_traced:
            return self.function.sum(kernels.gradient, natural)
        if not self.function.is_small and np.isfinite(gradient := self.function.sum(kernels.gradient, natural)).all():
            return gradient
        return self.evaluate(natural).gradient

    def expect_gradients(self, natural: Array) -> None:
        if not self.function.is_small:
            self.function.anticipate(kernels.gradient, natural)

    def subsample(self) -> "RowSum | None":
        function = self.function.subsample()
        return None if function is None else RowSum(function)

    def with_barrier(self, weight: float) -> "RowSum":
        return RowSum(self.function.variant(with_barrier, np.asarray(weight)))


@dataclass
class Total(Criterion):
    likelihood: Criterion
    bonus: Criterion  # minus the penalty
    share: float = 1.0  # of the bonus, for a share of the rows

    name = "penalised log-likelihood"

    def __post_init__(self) -> None:
        self.rows, self.has_flat_cost = self.likelihood.rows, self.likelihood.has_flat_cost
        self.has_dear_hessian = self.likelihood.has_dear_hessian

    def evaluate(self, natural: Array) -> Evaluation:
        return self._add(self.likelihood.evaluate(natural), self.bonus.evaluate(natural))

    def along(self, natural: Array, directions: Array) -> Evaluation:
        return self._add(self.likelihood.along(natural, directions), self.bonus.along(natural, directions))

    def value(self, natural: Array) -> Array:
        return self.likelihood.value(natural) + self.share * self.bonus.value(natural)

    def gradient(self, natural: Array) -> Array:
        return self.likelihood.gradient(natural) + self.share * self.bonus.gradient(natural)

    def expect_gradients(self, natural: Array) -> None:
        self.likelihood.expect_gradients(natural)

    def subsample(self) -> "Total | None":
        part = self.likelihood.subsample() if self.bonus.rows == 1 else None
        return None if part is None else Total(part, self.bonus, self.share * part.rows / self.rows)

    def with_barrier(self, weight: float) -> "Total | None":
        walled = self.likelihood.with_barrier(weight)
        return None if walled is None else Total(walled, self.bonus, self.share)

    def _add(self, likelihood: Evaluation, bonus: Evaluation) -> Evaluation:
        return Evaluation(*(own + self.share * added for own, added in zip(likelihood, bonus)))
