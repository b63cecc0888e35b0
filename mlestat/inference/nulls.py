"""A null hypothesis, and the best parameters that satisfy it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mlestat.engine.sums import VectorSum
from mlestat.errors import EstimationError, InputError
from mlestat.fitting.problem import Solution
from mlestat.inference.restraint import Combinations, Restrained
from mlestat.inputs.layout import listing
from mlestat.numerics.arrays import Array, is_traced
from mlestat.solver import search
from mlestat.solver.objective import Criterion, Objective
from mlestat.solver.outcome import Cause, Outcome


class Restricted(NamedTuple):
    natural: np.ndarray
    value: float
    outcome: Outcome


@dataclass(frozen=True)
class FixedValues:
    positions: np.ndarray
    values: np.ndarray
    signs: np.ndarray  # for a value on the edge of its range, the direction that leads inside
    text: str

    def at(self, natural: Array) -> tuple[Array, Array]:
        """What is zero under the null, and its Jacobian."""
        return natural[self.positions] - self.values, self.positions[:, None] == np.arange(natural.size)

    def maximise(self, criterion: Criterion, solution: Solution) -> Restricted:
        found = self._hold(criterion, solution, self.values)
        if found is None and self.signs.any():
            # Many a density is only a limit on the edge, as a negative binomial is at a dispersion of zero.
            natural, start = solution.natural, solution.problem.parameters.values
            errors = np.linalg.norm(solution.basis, axis=1)[self.positions]
            reach = np.where(errors > 0, errors, np.abs(start[self.positions] - self.values) / 10)
            step = 1e-3 * self.signs * np.maximum(np.abs(natural[self.positions] - self.values), reach)
            if (found := self._hold(criterion, solution, self.values + step)) is not None:
                found = found._replace(value=found.value - criterion.gradient(found.natural)[self.positions] @ step)
        if found is None:
            raise InputError(f"The data are impossible, or the criterion is not finite, with {self.text}.")
        return found

    def _hold(self, criterion: Criterion, solution: Solution, values: np.ndarray) -> Restricted | None:
        free, outcome = solution.problem.parameters, solution.outcome
        parameters = free.holding(self.positions, values)
        guesses = [
            solution.natural if outcome.cause is Cause.REGULAR else free.natural(free.away_from_edges(outcome.point))
        ]
        if outcome.cause is Cause.REGULAR:
            shift = np.linalg.lstsq(solution.basis[self.positions], values - solution.natural[self.positions])[0]
            guesses.insert(0, free.natural(outcome.point + outcome.root @ shift))
        starts = [*(parameters.place(guess) for guess in guesses), parameters.start]
        found: list[Outcome] = []
        for start in starts:
            found += search.from_starts(Objective(criterion, parameters), [start])
            if found and found[-1].cause is Cause.REGULAR:
                break
        if not found:
            return None
        best = search.rank(found)[0]
        return Restricted(parameters.natural(best.point), best.value, best)


@dataclass(frozen=True)
class Restrictions:
    function: VectorSum

    text = "the restrictions"

    @property
    def signs(self) -> np.ndarray:
        return np.zeros(self.function.size)

    def at(self, natural: Array) -> tuple[Array, Array]:
        return self.function.first(natural)

    def maximise(self, criterion: Criterion, solution: Solution) -> Restricted:
        """By the augmented Lagrangian: stiffen a spring, and move its anchor, until it holds them at zero."""
        parameters = solution.problem.parameters
        slopes = self.at(solution.natural)[1] @ solution.basis
        whitening = independent_combinations(slopes, self.at(solution.natural)[0])
        restrained = Restrained(criterion, Combinations(self.function, whitening), np.zeros(len(whitening)), 1.0)
        point = solution.outcome.point
        for _ in range(30):
            outcome = search.maximise(Objective(restrained, parameters), point)
            if outcome is None or not outcome.cause.status.ok:
                break
            point, natural = outcome.point, parameters.natural(outcome.point)
            gaps = restrained.quantities.first(natural)[0]
            force = restrained.stiffness * (gaps - restrained.anchor)
            if np.abs(gaps).max() < 1e-6:
                return Restricted(natural, outcome.value + restrained.energy(gaps) - force @ gaps, outcome)
            stiffness = min(10 * restrained.stiffness, 1e6)
            restrained = replace(restrained, anchor=-force / stiffness, stiffness=stiffness)
        raise EstimationError(
            "No maximum under the restrictions was found. They may have no solution inside the constraints; "
            "for a null on the edge of one, give it as {name: value}."
        )


Null = FixedValues | Restrictions


def read_null(null: Mapping[str, Any] | Callable[[Any], Any], space: Any) -> Null:
    """`space` has the elements' `layout`, `lower`, `upper` and `held`, as the parameters and any result do."""
    layout, lower, upper, held = space.layout, space.lower, space.upper, space.held
    if callable(null):
        return Restrictions(VectorSum.of_parameters(null, layout, "null"))
    positions, values = layout.assign(null, "null")
    if not positions.size:
        raise InputError("The null names no parameter.")
    for position, value in zip(positions, values):
        name = layout.names[position]
        if held[position]:
            raise InputError(f"The null names {name}, which is fixed in this fit.")
        if not lower[position] <= value <= upper[position]:
            raise InputError(f"The null puts {name} at {value:g}, outside {lower[position]:g} to {upper[position]:g}.")
    signs = 1.0 * (values == lower[positions]) - (values == upper[positions])
    text = listing([f"{layout.names[i]} = {value:g}" for i, value in zip(positions, values)])
    return FixedValues(positions, values, signs, text)


def independent_combinations(slopes: Array, gaps: Array) -> Array:
    """The matrix that turns restrictions, some perhaps implied by others, into ones with orthonormal slopes."""
    if is_traced(slopes, gaps):
        return np.eye(len(slopes))
    lengths = np.linalg.norm(slopes, axis=1)
    if not np.all(lengths > 0):
        raise InputError(
            "A restriction has no standard error: its gradient is zero at the estimate, or it involves a culprit "
            'of the status. Write it in another form, or test fixed values with method="lr".'
        )
    vectors, sizes, _ = np.linalg.svd(slopes / lengths[:, None])
    rank = np.count_nonzero(sizes > 1e-11)
    if np.abs(gaps / lengths @ vectors[:, rank:]).max(initial=0) > 1e-6 * (1 + np.abs(gaps / lengths).max()):
        raise InputError("The restrictions contradict each other or a constraint, or outnumber the parameters.")
    return (vectors[:, :rank] / sizes[:rank]).T / lengths
