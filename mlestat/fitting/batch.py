"""Many fits of one problem: the one solver, batched, in slabs of bounded size.

Fits that a slab leaves unfinished are gathered into new slabs. Those that end without a plain certificate are
done again on the host, so that each status means what it does for a single fit.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np

from mlestat.covariance.kinds import Covariance
from mlestat.engine.devices import current_device
from mlestat.errors import InputError
from mlestat.fitting import host
from mlestat.fitting.problem import Problem, Solution
from mlestat.fitting.progress import progress
from mlestat.fitting.slabs import Results, Round, Rows, SlabSolver
from mlestat.inputs.labels import encode
from mlestat.numerics.threads import parallel_map
from mlestat.solver.loop import Approach
from mlestat.solver.outcome import Outcome, Status

_ROUNDS = Round(20, 1 / 8), Round(40, 1 / 8), Round(150, 0.0)
_CPU_ELEMENTS, _CARD_ELEMENTS = 1 << 18, 1 << 28  # held at once by a slab
_LARGEST_ON_CPU = 1 << 21  # a fit that holds more is as quick by itself
_PRODUCT_WIDTH = 40  # no power of two, at which the fits' columns would evict each other from the cache
_FEW = 12  # so few fits are done before a batch has compiled


class Members(ABC):
    """The data sets on which a problem is to be solved."""

    problem: Problem
    covariance: Covariance
    sizes: np.ndarray  # the rows that each takes up in a slab
    is_resample = False

    @property
    def shared(self) -> Rows:
        """What all of them have in common."""
        return Rows({})

    @abstractmethod
    def slab(self, members: np.ndarray) -> Rows:
        """The rest, along a first axis of members."""

    @abstractmethod
    def single(self, member: int) -> tuple[Problem, Covariance]: ...


@dataclass
class Batch:
    """`outcomes` has the members that were solved on the host, and `refusals` those that could not be."""

    results: Results
    df: np.ndarray
    label: str = ""
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    refusals: dict[int, str] = field(default_factory=dict)

    @staticmethod
    def blank(starts: np.ndarray, elements: int) -> "Batch":
        count, size = starts.shape
        rank = max(size, 1)  # with all parameters fixed, a covariance still has a column of zeros
        shapes = [(size, size), (elements,), (elements, rank), (rank, rank), ()]
        numbers = [np.full((count, *shape), np.nan) for shape in shapes]
        results = Results(starts.copy(), *numbers, np.zeros(count, int), *np.zeros((3, count), bool))  # type: ignore[call-arg]
        return Batch(results, np.full(count, np.inf))

    def statuses(self) -> dict[int, Status]:
        """Of the members that may not have converged."""
        found = {member: outcome.cause.status for member, outcome in self.outcomes.items()}
        return found | dict.fromkeys(self.refusals, Status.NOT_CONVERGED)

    def restart(self, member: int) -> np.ndarray | None:
        """Where a search for this member's solution is quickest to end."""
        if not self.results.solved[member]:
            return None
        return Approach(self.results.point[member], self.results.root[member], True, 0).restart


def solve_all(members: Members, starts: np.ndarray | None, width: int | None = None) -> Batch:
    """Members with a start of NaN, or all if there are no starts, begin where the problem says."""
    problem, count = members.problem, members.sizes.size
    starts = np.broadcast_to(np.nan if starts is None else starts, (count, problem.parameters.size))
    batch = Batch.blank(starts, problem.parameters.values.size)
    with progress(count, "fits") as bar:
        if (problem.dependence.is_batchable or members.is_resample) and problem.parameters.size:
            _solve_together(members, batch, width, bar.update)
        for member in np.flatnonzero(~batch.results.solved).tolist():
            _solve_alone(members, member, None if np.isnan(starts[member]).any() else starts[member], batch)
            bar.update()
    if not (members.covariance.is_batchable or members.is_resample):
        for member in np.flatnonzero(batch.results.solved).tolist():
            _solve_alone(members, member, batch.restart(member), batch)
    return batch


def _solve_together(members: Members, batch: Batch, width: int | None, tick: Callable[[int], Any]) -> None:
    results, program = batch.results, members.problem.function.program
    on_cpu, held = current_device().platform == "cpu", program.cost.held
    waiting = members.sizes * held < (_LARGEST_ON_CPU if on_cpu else _CARD_ELEMENTS)
    if waiting.sum() <= _FEW:
        return
    enough = 4 ** int(np.log(waiting.size) / np.log(4) + 1)  # for all members, and of few values, as each compiles
    widths = {
        rows: width or min(_widest(rows * held, on_cpu, members.is_resample), enough)
        for rows in encode(members.sizes)[0].tolist()
    }
    # Resamples share their rows, so from one start they also share the work of the first step.
    common, shared = results.point[0].copy() if members.is_resample else None, members.shared

    def run(solver: SlabSolver, limits: Round, chosen: np.ndarray) -> Results:
        filled = np.resize(chosen, widths[members.sizes[chosen[0]]])
        starts = results.point.take(filled, axis=0) if common is None else common
        found = solver.run(members.slab(filled), shared, starts, limits)
        return jax.tree.map(lambda part: part[: chosen.size], jax.device_get(found))

    for limits in _ROUNDS:
        solver = SlabSolver.find(members.problem, members.covariance, program)
        slabs = list(_slabs(members.sizes, waiting, widths))
        for chosen, found in zip(slabs, parallel_map(partial(run, solver, limits), slabs)):
            places = slice(chosen[0], chosen[-1] + 1) if chosen[-1] - chosen[0] < chosen.size else chosen
            for array, part in zip(results, found._replace(iterations=found.iterations + results.iterations[places])):
                array[places] = part
            batch.label = solver.label
            tick(int(found.solved.sum()))
        waiting &= results.running | (results.stumbled & (program.more_cautious is not None))
        if results.stumbled.any():
            program = program.more_cautious or program


def _widest(held: int, on_cpu: bool, shares_rows: bool) -> int:
    """How many fits a slab may take. On shared rows they form matrix products, which pay to be wide."""
    if not on_cpu:
        return max(_CARD_ELEMENTS // held, 4)
    least = min(_PRODUCT_WIDTH, 2 * _LARGEST_ON_CPU // held) if shares_rows else 0
    return min(max(_CPU_ELEMENTS // held, least, 4), 1024)


def _slabs(sizes: np.ndarray, waiting: np.ndarray, widths: dict[int, int]) -> Iterator[np.ndarray]:
    for rows, width in widths.items():
        alike = np.flatnonzero(waiting & (sizes == rows))
        yield from (alike[start : start + width] for start in range(0, alike.size, width))


def _solve_alone(members: Members, member: int, start: np.ndarray | None, batch: Batch) -> None:
    for array in (batch.results.estimate, batch.results.basis, batch.results.meat, batch.results.loglik):
        array[member] = np.nan
    try:
        solution = host.solve(*members.single(member), start=start)
        batch.outcomes[member] = solution.outcome
        _record(solution, member, batch)
    except InputError as error:
        batch.outcomes.pop(member, None)
        batch.refusals[member], batch.results.solved[member] = str(error), False


def _record(solution: Solution, member: int, batch: Batch) -> None:
    results, outcome = batch.results, solution.outcome
    results.iterations[member] += outcome.iterations
    if outcome.cause.status.ok:
        (basis, meat), loglik = solution.reported_variance(), solution.loglik()
        results.estimate[member], results.loglik[member] = outcome.estimate, np.nan if loglik is None else loglik
        results.basis[member], results.meat[member], rank = 0, 0, min(basis.shape[1], results.meat.shape[1])
        results.basis[member, :, :rank], results.meat[member, :rank, :rank] = basis[:, :rank], meat.matrix[:rank, :rank]
        batch.df[member], batch.label = meat.df, batch.label or meat.label
    solution.problem.release()
