"""Many fits of one problem: the one solver, batched, in slabs of bounded size.

Fits that a slab leaves unfinished are gathered into new slabs. Those that end without a plain certificate are
done again on the host, so that each status means what it does for a single fit.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.covariance.kinds import Covariance
from mlestat.covariance.units import Units
from mlestat.engine.devices import current_device
from mlestat.engine.program import COMPILER_OPTIONS
from mlestat.errors import InputError
from mlestat.fitting import host, traced
from mlestat.fitting.problem import Problem, Solution
from mlestat.fitting.progress import progress
from mlestat.numerics.arrays import Array
from mlestat.numerics.threads import parallel_map
from mlestat.solver import newton
from mlestat.solver.ascent import WELL_CONDITIONED
from mlestat.solver.loop import Approach
from mlestat.solver.newton import Strategy
from mlestat.solver.outcome import Outcome, Status

_PATIENCE = (10, 30, 150)  # steps in each round
_CPU_ELEMENTS, _CARD_ELEMENTS = 1 << 18, 1 << 28  # held at once by a slab
_LARGEST_ON_CPU = 1 << 21  # a fit that holds more is as quick by itself
_FEW = 12  # so few fits are done before a batch has compiled
_MOST_FRUGAL = 16  # parameters
_MOST_SOLVERS = 16  # kept for each program


class Slab(NamedTuple):
    """The rows of several fits. Arrays in `own` have a first axis of fits, and those in `shared` do not.

    The keys are the columns' positions, "frequencies", "weights", and for a resample "units" and "counts".
    """

    own: dict[str, Any]
    shared: dict[str, Any]


class Members(ABC):
    """The data sets on which a problem is to be solved."""

    sizes: np.ndarray  # the rows that each takes up in a slab
    is_resample = False

    @abstractmethod
    def slab(self, members: np.ndarray) -> Slab: ...

    @abstractmethod
    def single(self, member: int) -> tuple[Problem, Covariance]: ...


class Results(NamedTuple):
    """Along a first axis of members. The covariance of each is `basis @ meat @ basis.T`."""

    point: Array
    root: Array
    estimate: Array
    basis: Array
    meat: Array
    loglik: Array
    iterations: Array
    solved: Array
    running: Array
    stumbled: Array  # on a derivative that is not finite


@dataclass
class Batch:
    """`outcomes` has the members that were solved on the host, and `refusals` those that could not be."""

    results: Results
    df: np.ndarray
    label: str
    outcomes: dict[int, Outcome]
    refusals: dict[int, str]

    def statuses(self) -> dict[int, Status]:
        """Of the members that may not have converged."""
        found = {member: outcome.cause.status for member, outcome in self.outcomes.items()}
        return found | dict.fromkeys(self.refusals, Status.NOT_CONVERGED)

    def restart(self, member: int) -> np.ndarray | None:
        """Where a search for this member's solution is quickest to end."""
        results = self.results
        return (
            Approach(results.point[member], results.root[member], True, 0).restart if results.solved[member] else None
        )


def solve_all(
    problem: Problem, covariance: Covariance, members: Members, starts: np.ndarray | None, width: int | None = None
) -> Batch:
    """Members with a start of NaN, or all if there are no starts, begin where the problem says."""
    count, size, elements = members.sizes.size, problem.parameters.size, problem.parameters.values.size
    starts = np.broadcast_to(np.nan if starts is None else starts, (count, size))
    shapes = [(size,), (size, size), (elements,), (elements, size), (size, size), ()]
    blank = [*(np.full((count, *shape), np.nan) for shape in shapes), np.zeros(count, int)]
    batch = Batch(Results(*blank, *np.zeros((3, count), bool)), np.full(count, np.inf), "", {}, {})
    batch.results.point[:] = starts
    together = (problem.dependence.is_batchable or members.is_resample) and size > 0
    with progress(count, "fits") as bar:
        if together:
            _solve_together(problem, covariance, members, batch, width, bar.update)
        for member in np.flatnonzero(~batch.results.solved).tolist():
            _solve_alone(members, member, None if np.isnan(starts[member]).any() else starts[member], batch)
            bar.update()
    if not (covariance.is_batchable or members.is_resample):
        for member in np.flatnonzero(batch.results.solved).tolist():
            _solve_alone(members, member, batch.restart(member), batch)
    return batch


def _solve_together(
    problem: Problem, covariance: Covariance, members: Members, batch: Batch, width: int | None, tick: Any
) -> None:
    results, program = batch.results, problem.function.program
    on_cpu, held = current_device().platform == "cpu", members.sizes * program.cost.held
    waiting = held < (_LARGEST_ON_CPU if on_cpu else _CARD_ELEMENTS)
    waiting &= waiting.sum() > _FEW
    # Resamples share their rows, so from one start they also share the work of the first step.
    widths, common = {}, results.point[0].copy() if members.is_resample else None
    for rows in np.unique(members.sizes):
        most = _widest(int(rows * program.cost.held), on_cpu, members.is_resample)
        widths[rows] = width or min(most, 4 ** int(np.log(held.size) / np.log(4) + 1))
    for patience in _PATIENCE:
        solver = _slab_solver(problem, covariance if covariance.is_batchable else None, program)

        def run(chosen: np.ndarray, solver: Any = solver, patience: int = patience) -> tuple[np.ndarray, Results]:
            filled = np.resize(chosen, widths[members.sizes[chosen[0]]])
            starts = results.point[filled] if common is None else common
            return chosen, jax.device_get(solver.run(members.slab(filled), starts, patience))

        for chosen, found in parallel_map(run, list(_slabs(members.sizes, waiting, widths))):
            found = found._replace(iterations=found.iterations[: chosen.size] + results.iterations[chosen])
            for array, part in zip(results, found):
                array[chosen] = part[: chosen.size]
            batch.label = solver.label
            tick(int(results.solved[chosen].sum()))
        guard = results.stumbled.any() and program.more_cautious is not None
        program = (guard and program.more_cautious) or program
        waiting &= results.running | (results.stumbled & guard)


def _widest(held: int, on_cpu: bool, shares_rows: bool) -> int:
    """How many fits a slab may take. On shared rows they form matrix products, which pay to be wide."""
    if not on_cpu:
        return max(_CARD_ELEMENTS // held, 4)
    return min(max(_CPU_ELEMENTS // held, min(32, 2 * _LARGEST_ON_CPU // held) * shares_rows, 4), 1024)


def _slabs(sizes: np.ndarray, waiting: np.ndarray, widths: dict[int, int]) -> Iterator[np.ndarray]:
    for rows, width in widths.items():
        alike = np.flatnonzero(waiting & (sizes == rows))
        yield from (alike[start : start + width] for start in range(0, alike.size, width))


class _SlabSolver:
    """Holds no rows, so that it can be kept for later calls."""

    def __init__(self, problem: Problem, covariance: Covariance | None) -> None:
        self.problem, self.covariance, self.label = problem, covariance, ""
        self.run: Callable[..., Results] = jax.jit(self._solve_slab, compiler_options=COMPILER_OPTIONS)

    def _solve_slab(self, slab: Slab, starts: Array, patience: Array) -> Results:
        solve = partial(self._solve, slab.shared, patience)
        return jax.vmap(solve, (0, 0 if starts.ndim == 2 else None))(slab.own, starts)

    def _solve(self, shared: dict[str, Any], patience: Array, own: dict[str, Any], start: Array) -> Results:
        problem, covariance = member_problem(self.problem, self.covariance, shared | own)
        strategy = Strategy(patience=patience, frugal=start.size <= _MOST_FRUGAL)
        prepared, state = traced.search(problem, jnp.where(jnp.isnan(start), problem.start(), start), strategy)
        problem, point, root = problem.settled(prepared), newton.finish(state), state.curvature.root
        value, natural = state.evaluation.value + state.decrement / 2, problem.parameters.natural(point)
        basis, meat = problem.parameters.jacobian(point) @ root, jnp.eye(start.size)
        if covariance is not None:
            basis, (meat, self.label, _) = problem.variance(natural, basis, covariance)
        plain = state.certified & (state.curvature.eigenvalues[0] > WELL_CONDITIONED) & (state.creeping == 0)
        solved = plain & problem.accepts(value) & jnp.isfinite(meat).all()
        loglik = problem.loglik(natural, value)
        unfinished = (state.iterations >= patience) | (plain & ~solved)
        return Results(
            *(jnp.where(solved, point, state.point), root, natural, basis, meat),
            *(jnp.nan if loglik is None else loglik, state.iterations, solved, unfinished & ~solved),
            jnp.isfinite(state.evaluation.value) & ~state.evaluation.is_finite,
        )


def member_problem(problem: Problem, covariance: Any, arrays: dict[str, Any]) -> tuple[Problem, Any]:
    """The problem and covariance of one member, from its part of a slab."""
    frequencies = arrays.get("frequencies")
    if "units" in arrays:
        units: Units = arrays["units"]
        counts = arrays["counts"].astype(float)
        frequencies, covariance = units.frequencies(counts), units.covariance(counts, covariance or Covariance())
    columns = {int(key): values for key, values in arrays.items() if key.isdigit()}
    data = problem.data.with_values(columns, frequencies, arrays.get("weights"))
    return problem.on(replace(data, is_shared="units" in arrays), covariance), covariance


def _slab_solver(problem: Problem, covariance: Covariance | None, program: Any) -> _SlabSolver:
    key: Hashable = problem.key, covariance
    if key not in program.compiled:
        if len(program.compiled) >= _MOST_SOLVERS:
            program.compiled.clear()
        bare = replace(problem, function=problem.function.using(program))
        bare = bare.on(replace(problem.data.with_values({-1: [0]}), is_traced=True), covariance or Covariance())
        program.compiled[key] = _SlabSolver(bare, covariance)
    return program.compiled[key]


def _solve_alone(members: Members, member: int, start: np.ndarray | None, batch: Batch) -> None:
    try:
        solution = host.solve(*members.single(member), start=start)
        batch.outcomes[member] = solution.outcome
        _record(solution, member, batch)
    except InputError as error:
        batch.outcomes.pop(member, None)
        batch.refusals[member], batch.results.solved[member] = str(error), False
        _erase(batch.results, member)


def _erase(results: Results, member: int) -> None:
    for array in (results.estimate, results.basis, results.meat, results.loglik):
        array[member] = np.nan


def _record(solution: Solution, member: int, batch: Batch) -> None:
    results, outcome = batch.results, solution.outcome
    results.iterations[member] += outcome.iterations
    _erase(results, member)
    if outcome.cause.status.ok:
        (basis, meat), loglik = solution.reported_variance(), solution.loglik()
        results.estimate[member], results.loglik[member] = outcome.estimate, np.nan if loglik is None else loglik
        results.basis[member], results.meat[member], rank = 0, 0, min(basis.shape[1], results.meat.shape[1])
        results.basis[member, :, :rank], results.meat[member, :rank, :rank] = basis[:, :rank], meat.matrix[:rank, :rank]
        batch.df[member], batch.label = meat.df, batch.label or meat.label
    solution.problem.release()
