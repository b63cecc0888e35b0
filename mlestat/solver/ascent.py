"""Drives Newton's method from the host, starting on a subsample where there are many rows."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from mlestat.numerics.arrays import Array, choose
from mlestat.solver import newton
from mlestat.solver.newton import Curvature, Evaluation, State, Strategy
from mlestat.solver.objective import Evaluator, Objective

WELL_CONDITIONED = 1e-8  # above this scaled eigenvalue, a plain Hessian gives standard errors to seven digits
_ROUGH = Strategy(tolerance=0.5, boldness=0.2, patience=300)  # a subsample's maximum is many errors off anyway
_MOST_GRADIENT_STEPS = 15
_CLOSE = 5e-7  # the relative change that one more pass over many rows could make to the curvature


class Footprint(NamedTuple):
    point: np.ndarray
    value: float
    decrement: float
    sharpness: float  # the largest curvature


class Ascent(NamedTuple):
    state: State
    trail: list[Footprint]
    iterations: int
    met_wall: bool  # one of the last trial points lay where the criterion is not finite
    was_concave: bool  # all along the way

    @property
    def is_regular(self) -> bool:
        """Certified, and with nothing in its history that calls for a second look."""
        state = self.state
        moved = len(self.trail) > 1 and self.trail[0].decrement > 1e-20 * state.unit
        conditioned = state.curvature.eigenvalues[0] > WELL_CONDITIONED
        return bool(state.certified and conditioned and moved and not state.creeping)


def climb(
    evaluate: Evaluator,
    start: Array,
    strategy: Strategy,
    unit: float,
    first: Evaluation | None = None,
    drift: float = np.inf,
    aim: Callable[[State], State] = lambda state: state,
) -> Ascent | None:
    """Newton's method to its end, or None if the criterion is not finite at the start. `aim` may move each trial."""
    first = evaluate(start) if first is None else first
    if not first.is_finite:
        return None
    state = newton.init(start, first, strategy, unit, drift)
    trail, last_wall, least = [_footprint(state)], -np.inf, state.curvature.eigenvalues[0]
    while state.running:
        evaluation = evaluate((state := aim(state)).trial)
        if not abs(evaluation.value) < np.inf:
            last_wall = state.iterations
        state = newton.step(state, evaluation, strategy)
        if state.evaluation is evaluation:
            trail.append(_footprint(state))
            least = min(least, state.curvature.eigenvalues[0])
    met_wall, was_concave = state.iterations - last_wall < 12, least > -WELL_CONDITIONED
    return Ascent(state, trail, int(state.iterations), bool(met_wall), bool(was_concave))


def _footprint(state: State) -> Footprint:
    sharpness = np.abs(state.evaluation.hessian.diagonal()).max()
    return Footprint(state.point, state.evaluation.value, state.decrement, sharpness)


def with_gradient_steps(objective: Objective, state: State) -> State:
    """Where a Hessian costs many gradients, those go on from where Newton's step ends."""
    is_plain_step = state.undamped and state.curvature.is_definite and state.decrement > state.unit
    if not (objective.criterion.has_dear_hessian and is_plain_step):
        return state
    point, _ = _follow_gradients(objective, state.point, state.curvature.root, 1e-9 * state.unit, 1.0)
    return state if np.array_equal(point, state.point) else state._replace(trial=point)


def climb_from_subsample(objective: Objective, start: Array, strategy: Strategy) -> Ascent | None:
    """Converge on a subsample, go on with gradients alone, and take the exact Hessian once, at the end.

    A subsample that is unlike the whole may have lost a weak signal, and lead away from the start to another peak.
    It is then followed only if the criterion was concave all the way, and if it ends higher than the start.
    """
    criterion = objective.criterion.subsample()
    if criterion is not None or objective.criterion.has_dear_hessian:
        objective.criterion.expect_gradients(objective.parameters.natural(start))
    if criterion is None or (rough := _climb_roughly(Objective(criterion, objective.parameters), start)) is None:
        return None
    unit, share = rough.state.unit, criterion.rows / objective.criterion.rows
    guide = rough.state.curvature._replace(root=rough.state.curvature.root * np.sqrt(share))
    point, steps = rough.state.point, 0
    if guide.is_definite:
        enough = max(strategy.tolerance, _CLOSE**2 * objective.criterion.rows / 2) * unit
        contraction = point.size / criterion.rows
        point, steps = _follow_gradients(objective, newton.finish(rough.state), guide.root, enough, contraction)
    exact = objective.evaluate(point)
    is_alike = _agrees(guide, exact)
    if not (exact.is_finite and (is_alike or rough.was_concave)):
        return None
    drift = 0.0 if is_alike and _will_not_drift(exact, guide, share, criterion.rows, unit) else np.inf
    aim = partial(with_gradient_steps, objective)
    ascent = climb(objective.evaluate, point, strategy._replace(patience=50), unit, exact, drift, aim)
    assert ascent is not None
    end, was_concave = ascent.state.evaluation, rough.was_concave and ascent.was_concave
    is_alike = is_alike and (end is exact or _agrees(guide, end))
    if not (is_alike or (was_concave and not objective.evaluate(start).value > end.value + ascent.state.decrement)):
        return None
    iterations = rough.iterations + steps + ascent.iterations
    return ascent._replace(trail=[rough.trail[0], *ascent.trail], iterations=iterations, was_concave=was_concave)


def _climb_roughly(objective: Objective, start: Array) -> Ascent | None:
    """To within a standard error of a maximum, or None."""
    if (rough := climb_from_subsample(objective, start, _ROUGH)) is None:
        first = objective.evaluate(start)
        rough = climb(objective.evaluate, start, _ROUGH, objective.unit(first), first)
    return rough if rough is not None and rough.state.decrement < _ROUGH.tolerance * rough.state.unit else None


def _agrees(guide: Curvature, exact: Evaluation) -> bool:
    """Whether the subsample's curvature is that of all rows, within a factor of three in every direction."""
    if not (guide.is_definite and exact.is_finite):
        return False
    ratios = 1 - np.linalg.eigvalsh(guide.drift(exact.hessian))
    return bool(1 / 3 < ratios.min() <= ratios.max() < 3)


def _will_not_drift(exact: Evaluation, guide: Curvature, share: float, rows: int, unit: float) -> bool:
    """Whether the curvature changes by less than `_CLOSE` over the Newton step that remains.

    Over one standard error it changes by about 1 / sqrt(n), with n the rows that inform a direction. How far the
    subsample's variances are from the exact ones shows that count, which is small for a rare category.
    """
    root = newton.decompose(exact.hessian).root
    error = np.abs(np.sum(root**2, axis=1) / np.sum(guide.root**2, axis=1) - 1).max()
    return bool(np.linalg.norm(exact.gradient @ root) * np.sqrt(share / unit) * max(error / 4, rows**-0.5) < _CLOSE)


def _follow_gradients(
    objective: Objective, origin: Array, root: Array, enough: float, contraction: float
) -> tuple[Array, int]:
    """BFGS from the subsample's curvature, for as long as it closes in fast. The best point, and the passes."""
    inverse, position, best = np.eye(origin.size), np.zeros(origin.size), origin
    move, previous, decrement = position, None, np.inf
    for passes in range(1, _MOST_GRADIENT_STEPS + 1):
        slope = objective.gradient(origin + root @ position) @ root
        if previous is not None:
            inverse = bfgs_update(inverse, move, previous - slope)
        move, before, previous = inverse @ slope, decrement, slope
        decrement = slope @ move
        if not 0 <= decrement < before / 2:
            return best, passes
        best, position = origin + root @ position, position + move
        if decrement * (decrement / before if passes > 1 else contraction) < enough / 2:
            break
        # Where any pass is dear, as a read is, a second gradient pays only if it takes the place of a Hessian.
        if objective.criterion.has_flat_cost and (passes > 1 or decrement * contraction**2 > enough):
            break
    return origin + root @ position, passes


def bfgs_update(inverse: Array, move: Array, fall: Array) -> Array:
    """The inverse curvature that also explains the fall of the gradient over the last move."""
    product, image = move @ fall, inverse @ fall
    half = move[:, None] * (move * (1 + fall @ image / product) / 2 - image) / product
    return choose(product > 0, inverse + half + half.T, inverse)
