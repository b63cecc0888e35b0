"""An optax optimiser as a first stage. It only moves the start: Newton's method still finishes and certifies."""

from typing import Any

import jax
import numpy as np

from mlestat.errors import InputError
from mlestat.numerics.arrays import Array

_MOST_STEPS = 1000
_PATIENCE = 25  # steps over which the criterion must gain something


def check_solver(solver: Any) -> None:
    if solver is not None and not all(callable(getattr(solver, part, None)) for part in ("init", "update")):
        raise InputError(f"solver must be an optax optimiser, such as optax.lbfgs(), not {solver!r}.")


def first_stage(solver: Any, objective: Any, rows: int, start: np.ndarray) -> tuple[np.ndarray, int]:
    """The best point seen, and the steps. The loss is minus the mean criterion, so a rate suits any number of rows."""
    import optax  # type: ignore[import-untyped]

    def on_host(method: Any, point: Array) -> Array:
        with jax.disable_jit(False):
            return -np.asarray(method(np.asarray(point))) / rows

    @jax.custom_jvp
    def loss(point: Array) -> Array:
        return on_host(objective.value, point)

    @loss.defjvp
    def loss_and_slope(points: Any, moves: Any) -> tuple[Array, Array]:
        return loss(points[0]), moves[0] @ on_host(objective.gradient, points[0])

    optimiser, point, best = optax.with_extra_args_support(solver), jax.numpy.asarray(start), start
    state, lowest, mark, idle, steps = optimiser.init(point), np.inf, np.inf, 0, 0
    if optax.tree.get_all_with_path(state, "LookaheadState"):
        raise InputError(
            "optax.lookahead keeps two sets of parameters, and solver= has only one. Pass the optimiser that it wraps."
        )
    while steps < _MOST_STEPS and idle < _PATIENCE and start.size:
        value, gradient = on_host(objective.value, point), on_host(objective.gradient, point)
        if not np.isfinite(value + gradient.sum()):
            break
        if value < lowest:
            best, lowest = np.array(point), value
        mark, idle = (value, 0) if value < mark - 1e-3 / rows else (mark, idle + 1)
        with jax.disable_jit():  # a line search then runs as Python, and can call on data of any size
            move, state = optimiser.update(gradient, state, point, value=value, grad=gradient, value_fn=loss)
        if steps and np.abs(move).max() <= 1e-8 * np.abs(best).max():
            break
        point, steps = optax.apply_updates(point, move), steps + 1
    return best, steps
