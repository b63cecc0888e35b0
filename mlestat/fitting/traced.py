"""One fit inside `jit`, `vmap` or `grad`. Derivatives pass through it by the implicit function theorem."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.covariance.kinds import Covariance
from mlestat.fitting.problem import Problem, Solution
from mlestat.numerics.arrays import Array, branch, without_derivatives
from mlestat.numerics.matrices import inverse_root
from mlestat.solver import newton
from mlestat.solver.ascent import WELL_CONDITIONED
from mlestat.solver.loop import climb_traced
from mlestat.solver.newton import State, Strategy
from mlestat.solver.objective import Objective
from mlestat.solver.outcome import Cause, Outcome

_MANY_ROWS = 200_000
_DECISIVE = 50  # a gain for each parameter; noise gives about a half
_CONDITIONED = 1e-12  # below this scaled eigenvalue the standard errors have fewer than four digits


def search(problem: Problem, start: Array, strategy: Strategy) -> tuple[Any, State]:
    found = problem.prepare(start, strategy)
    assert found is not None
    return found[0], climb_traced(problem.settled(found[0]).objective, found[1], strategy)


def solve(problem: Problem, covariance: Covariance) -> tuple[Solution, Array]:
    """The solution, and whether it is certified."""
    parameters = problem.parameters
    if not parameters.size:
        point: Array = jnp.zeros(0)
        value, natural = problem.criterion.value(parameters.natural(point)), parameters.natural(point)
        outcome = Outcome(Cause.REGULAR, point, value, np.zeros((0, 0)), natural, np.zeros(natural.size, bool))
        return Solution(problem, outcome, covariance), jnp.isfinite(value)
    prepared, state = without_derivatives(lambda: search(problem, _warm_start(problem), Strategy(patience=500)))
    problem, frame = problem.settled(prepared), state.curvature.root
    point = implicit(lambda at: problem.following(at).objective.gradient(at), newton.finish(state), frame)
    problem = problem.following(point)
    value, _, hessian, _ = problem.objective.evaluate(point)
    root = frame @ inverse_root(-frame.T @ hessian @ frame)
    ok = state.certified & (state.curvature.eigenvalues[0] > _CONDITIONED) & problem.accepts(value)
    ok &= problem.is_smooth(point, root)
    natural = parameters.natural(point)
    outcome = Outcome(Cause.REGULAR, point, value, root, natural, np.zeros(natural.size, bool), None, state.iterations)
    return Solution(problem, outcome, covariance), ok


def _warm_start(problem: Problem) -> Array:
    """From a subsample, where the rows are so many that the passes saved outweigh compiling a second search."""
    start = jnp.asarray(problem.start())
    part = problem.criterion.subsample() if problem.has_likelihood and problem.data.rows > _MANY_ROWS else None
    if part is None:
        return start
    coarse, natural = Objective(part, problem.parameters), problem.parameters.natural
    state = climb_traced(coarse, start, Strategy(patience=50))
    # A gain that noise could explain may be on a lower peak than the start, which only all rows can show.
    is_decisive = state.evaluation.value - part.value(natural(start)) > _DECISIVE * start.size * state.unit
    is_higher = lambda: problem.criterion.value(natural(state.point)) >= problem.criterion.value(natural(start))
    is_sound = state.certified & (state.curvature.eigenvalues[0] > WELL_CONDITIONED)
    return jnp.where(is_sound & branch(is_decisive, lambda: True, is_higher), state.point, start)


def implicit(equations: Callable[[Array], Array], point: Array, frame: Array) -> Array:
    """A known root of the equations, made differentiable. `frame` whitens them, so that units do not matter."""

    def solve_linear(linear: Callable[[Array], Array], right: Array) -> Array:
        return frame @ (jnp.linalg.inv(jax.vmap(linear, 1, 1)(frame).T @ frame).T @ (frame.T @ right))

    return jax.lax.custom_root(equations, point, lambda _, known: known, solve_linear)
