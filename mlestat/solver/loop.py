"""Drives Newton's method inside a compiled program, where nothing can be diagnosed or raised."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.numerics.arrays import Array
from mlestat.numerics.matrices import askew
from mlestat.solver import newton, search
from mlestat.solver.newton import State, Strategy
from mlestat.solver.objective import Objective


class Approach(NamedTuple):
    point: Array
    root: Array  # `root @ root.T` is the inverse curvature
    solved: Array
    iterations: Array

    @property
    def restart(self) -> Array:
        """Just beside the point: a search that starts exactly where it ends is suspect, and takes longer."""
        return self.point + 1e-4 * self.root.sum(axis=1)


def begin_traced(objective: Objective, start: Array, strategy: Strategy) -> State:
    """The start is moved by a hair, off any point of symmetry or wrong derivative."""
    offsets = 1e-7 * askew(start.size)
    start = start + offsets * jnp.where(start == 0, 1e-6, start)
    first = objective.evaluate(start)
    return newton.init(start, first, strategy, objective.unit(first))


def climb_traced(objective: Objective, start: Array, strategy: Strategy) -> State:
    advance = lambda state: newton.step(state, objective.evaluate(state.trial), strategy)
    return jax.lax.while_loop(lambda state: state.running, advance, begin_traced(objective, start, strategy))


def approach(objective: Objective, start: Array, strategy: Strategy | None) -> Approach | None:
    """A maximum that is only a step towards an estimate. With a strategy it is traced, and without one on the host."""
    if strategy is not None:
        state = climb_traced(objective, start, strategy)
        return Approach(newton.finish(state), state.curvature.root, state.certified, state.iterations)
    outcome = search.maximise(objective, start)
    if outcome is None:
        return None
    ok = outcome.cause.status.ok
    return Approach(outcome.point, outcome.root * ok, np.bool_(ok), np.int64(outcome.iterations))
