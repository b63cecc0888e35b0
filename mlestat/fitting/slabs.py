"""The compiled program that solves several fits of one problem side by side."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mlestat.covariance.kinds import Covariance
from mlestat.covariance.units import Units
from mlestat.engine.program import COMPILER_OPTIONS, Program
from mlestat.fitting.problem import Problem
from mlestat.numerics.arrays import Array, choose
from mlestat.solver import newton
from mlestat.solver.ascent import WELL_CONDITIONED, bfgs_update
from mlestat.solver.loop import begin_traced
from mlestat.solver.newton import State, Strategy
from mlestat.solver.objective import Objective

_FITS = "fits"  # the mapped axis
_MOST_FRUGAL = 16  # parameters
_MOST_SOLVERS = 16  # kept for each program
_MOST_GRADIENT_STEPS = 8
_NEAR = 1e-13  # a decrement from which one more Hessian is likely to give the certificate


class Rows(NamedTuple):
    """What a fit reads. A resample has the counts of its units in place of frequencies."""

    columns: dict[int, Array]  # by position
    frequencies: Array | None = None
    weights: Array | None = None
    units: Units | None = None
    counts: Array | None = None

    def over(self, shared: "Rows") -> "Rows":
        """These rows, with whatever they lack taken from the shared ones."""
        others = (common if own is None else own for own, common in zip(self[1:], shared[1:]))
        return Rows(shared.columns | self.columns, *others)

    def pose(self, problem: Problem, covariance: Covariance) -> tuple[Problem, Covariance]:
        """The problem and its covariance on these rows."""
        frequencies = self.frequencies
        if self.units is not None and self.counts is not None:
            counts = self.counts.astype(float)
            frequencies, covariance = self.units.frequencies(counts), self.units.covariance(counts, covariance)
        data = problem.data.with_values(self.columns, frequencies, self.weights)
        return problem.on(replace(data, is_shared=self.units is not None), covariance), covariance


class Results(NamedTuple):
    """Along a first axis of fits. The covariance of each is `basis @ meat @ basis.T`."""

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


class Round(NamedTuple):
    """A slab stops after `patience` steps, or once no more than the share `stragglers` of its fits still run."""

    patience: int
    stragglers: float


class SlabSolver:
    """Holds no rows, so that it can be kept for later calls. Without a covariance it finds only the estimates."""

    def __init__(self, problem: Problem, covariance: Covariance | None) -> None:
        self.problem, self.covariance, self.label = problem, covariance, ""
        self.run: Callable[..., Results] = jax.jit(self._solve_slab, compiler_options=COMPILER_OPTIONS)

    @staticmethod
    def find(problem: Problem, covariance: Covariance, program: Program) -> "SlabSolver":
        batched = covariance if covariance.is_batchable else None
        key = problem.key, batched
        if key not in program.compiled:
            if len(program.compiled) >= _MOST_SOLVERS:
                program.compiled.clear()
            no_rows = replace(problem.data.with_values({-1: [0]}), is_traced=True)
            bare = replace(problem, function=problem.function.using(program)).on(no_rows, batched or Covariance())
            program.compiled[key] = SlabSolver(bare, batched)
        return program.compiled[key]

    def _solve_slab(self, own: Rows, shared: Rows, starts: Array, limits: Round) -> Results:
        """`own` has a first axis of fits, and so has `starts` unless they all begin at one point."""
        solve = partial(self._solve, shared, limits)
        return jax.vmap(solve, (0, 0 if starts.ndim == 2 else None), axis_name=_FITS)(own, starts)

    def _solve(self, shared: Rows, limits: Round, own: Rows, start: Array) -> Results:
        rows = own.over(shared)
        problem, covariance = rows.pose(self.problem, self.covariance or Covariance())
        strategy = Strategy(patience=limits.patience, frugal=start.size <= _MOST_FRUGAL)
        prepared: Any = problem.prepare(jnp.where(jnp.isnan(start), problem.start(), start), strategy)
        problem, is_resample = problem.settled(prepared[0]), rows.units is not None
        state = begin_traced(problem.objective, prepared[1], strategy)
        if is_resample:
            state = _aim_by_gradients(problem.objective, state)
        state = _climb(problem.objective, state, strategy, limits.stragglers)

        point, root = newton.finish(state), state.curvature.root
        value, natural = state.evaluation.value + state.decrement / 2, problem.parameters.natural(point)
        basis, meat = problem.parameters.push(point, root), jnp.eye(start.size)
        if self.covariance is not None or is_resample:
            basis, (meat, self.label, _) = problem.variance(natural, basis, covariance)
        plain = state.certified & (state.curvature.eigenvalues[0] > WELL_CONDITIONED) & (state.creeping == 0)
        solved = plain & problem.accepts(value) & jnp.isfinite(meat).all()
        solved &= is_resample or problem.is_smooth(point, root)  # a resample is wanted only for its estimate
        loglik = problem.loglik(natural, value)
        return Results(
            point=jnp.where(solved, point, state.point),
            root=root,
            estimate=natural,
            basis=basis * problem.spread_factor(covariance),
            meat=meat,
            loglik=jnp.nan if loglik is None else loglik,
            iterations=state.iterations,
            solved=solved,
            running=(state.running | (state.iterations >= limits.patience) | plain) & ~solved,
            stumbled=jnp.isfinite(state.evaluation.value) & ~state.evaluation.is_finite,
        )


def _climb(objective: Objective, state: State, strategy: Strategy, stragglers: Array) -> State:
    def goes_on(state: State) -> Array:
        return state.running & (jax.lax.pmean(1.0 * state.running, _FITS) > stragglers)

    advance = lambda state: newton.step(state, objective.evaluate(state.trial), strategy)
    return jax.lax.while_loop(goes_on, advance, state)


class _Secant(NamedTuple):
    """BFGS, in coordinates in which the curvature at the start is the identity."""

    target: Array
    move: Array  # the last part of the way there, which no gradient has checked
    slope: Array  # before that move
    inverse: Array
    steps: Array
    is_closing: Array


def _aim_by_gradients(objective: Objective, state: State) -> State:
    """Moves the first trial point nearer the maximum, for as long as gradients close in fast.

    On shared rows a gradient costs a fifth of a Hessian. The solver judges the trial as it would any other.
    """
    root = state.curvature.root

    def advance(last: _Secant) -> _Secant:
        slope = objective.gradient(state.point + root @ last.target) @ root
        inverse = bfgs_update(last.inverse, last.move, last.slope - slope)
        move = inverse @ slope
        decrement, before = slope @ move, last.slope @ last.move
        is_far = decrement**2 / before > _NEAR * state.unit
        further = _Secant(last.target + move, move, slope, inverse, last.steps + 1, is_far)
        return choose((decrement > 0) & (decrement < before / 4), further, last._replace(is_closing=False))

    slope, usable = state.evaluation.gradient @ root, state.undamped & state.curvature.is_definite
    first = _Secant(slope, slope, slope, jnp.eye(slope.size), 0, usable)
    last = jax.lax.while_loop(lambda own: own.is_closing & (own.steps < _MOST_GRADIENT_STEPS), advance, first)
    return state._replace(trial=jnp.where(usable, state.point + root @ last.target, state.trial))
