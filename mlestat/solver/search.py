"""From a start to an outcome: repair the start, climb, diagnose, and retry before giving up."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mlestat.numerics.matrices import askew
from mlestat.solver import newton
from mlestat.solver.ascent import Ascent, climb, climb_from_subsample, with_gradient_steps
from mlestat.solver.diagnosis import diagnose
from mlestat.solver.newton import Evaluation, Strategy
from mlestat.solver.objective import Objective
from mlestat.solver.outcome import Cause, Outcome
from mlestat.solver.site import Site
from mlestat.solver.trail import has_lingered

# Each shape of trust region reaches maxima that the others miss.
_RETRIES = (Strategy(spherical=True, radius=0.1, patience=500), Strategy(memory=0.9, radius=np.inf, patience=500))


def from_starts(objective: Objective, starts: Iterable[np.ndarray]) -> list[Outcome]:
    return [outcome for start in starts if (outcome := maximise(objective, start)) is not None]


def maximise(objective: Objective, start: np.ndarray) -> Outcome | None:
    """None if the criterion or its derivatives are not finite at the start, nor at any point tried in its place."""
    with np.errstate(all="ignore"):
        if not start.size:
            return _evaluate_only(objective, start)
        warm = climb_from_subsample(objective, start, Strategy())
        if warm is not None and warm.state.certified:
            outcome = _settle(objective, warm)
            if outcome.cause is Cause.REGULAR:
                return outcome
        if (repaired := _repair(objective, start)) is None:
            return None
        start, first = repaired
        unit = objective.unit(first)
        ascent = climb(objective.evaluate, start, Strategy(), unit, first, aim=partial(with_gradient_steps, objective))
        assert ascent is not None
        outcome = _settle(objective, ascent)
        for strategy in _RETRIES:
            if outcome.cause in (Cause.REGULAR, Cause.UNBOUNDED):
                break
            outcome = _retry(objective, outcome, start, strategy, unit)
        if outcome.cause in (Cause.RIDGE, Cause.UNKNOWN):
            outcome = _break_symmetry(objective, outcome, unit)
        return outcome


def _settle(objective: Objective, ascent: Ascent) -> Outcome:
    if not ascent.is_regular or has_lingered(ascent):
        return diagnose(objective, ascent)
    state = ascent.state
    point = newton.finish(state)
    estimate = objective.parameters.natural(point)
    value, innocent = float(state.evaluation.value + state.decrement / 2), np.zeros(estimate.size, bool)
    return Outcome(Cause.REGULAR, point, value, state.curvature.root, estimate, innocent, None, ascent.iterations)


def _retry(objective: Objective, best: Outcome, start: np.ndarray, strategy: Strategy, unit: float) -> Outcome:
    """Another path replaces the first only if it gets higher, or as high with a verdict where that had none."""
    ascent = climb(objective.evaluate, _nudge(start, 1e-3), strategy, unit)
    if ascent is None:
        return best
    margin = 1e-6 * unit + 1e-9 * ascent.state.evaluation.magnitude
    gain, outcome, spent = ascent.state.evaluation.value - best.value, best, ascent.iterations
    if best.cause is Cause.UNKNOWN or gain > margin:
        everything = np.ones(start.size, bool)
        sites = [Site.survey(objective, point, everything, unit, start) for point in (best.point, ascent.state.point)]
        margin += min(30 * max(site.noise for site in sites), unit)
    if best.cause is Cause.UNKNOWN or gain > margin:
        other = _settle(objective, ascent)
        spent, needed = other.iterations, margin if other.cause is Cause.UNKNOWN else -margin
        if other.cause is Cause.UNBOUNDED or other.value > best.value + needed:
            outcome = other
    return replace(outcome, iterations=best.iterations + spent)


def _break_symmetry(objective: Objective, best: Outcome, unit: float) -> Outcome:
    """Components that start alike can end as twins, on a ridge below the maximum. A start far off may part them."""
    for start in scatter(best.point, best, objective.parameters.logarithmic, 2):
        ascent = climb(objective.evaluate, start, Strategy(patience=100), unit)
        if ascent is not None and ascent.state.certified and ascent.state.evaluation.value > best.value + 1e-3 * unit:
            other = _settle(objective, ascent)
            if other.cause is Cause.REGULAR:
                return replace(other, iterations=best.iterations + other.iterations)
    return best


def _evaluate_only(objective: Objective, start: np.ndarray) -> Outcome | None:
    """With every parameter fixed there is nothing to search for."""
    value, estimate = objective.value(start), objective.parameters.natural(start)
    if not np.isfinite(value):
        return None
    return Outcome(Cause.REGULAR, start, value, np.zeros((0, 0)), estimate, np.zeros(estimate.size, bool))


def _nudge(start: np.ndarray, size: float) -> np.ndarray:
    return start + size * askew(start.size) * np.where(start, np.abs(start), 1e-3)


def _repair(objective: Objective, start: np.ndarray) -> tuple[np.ndarray, Evaluation] | None:
    for candidate in _substitutes(start, objective.parameters.logarithmic):
        evaluation = objective.evaluate(candidate)
        if evaluation.is_finite and evaluation.magnitude < 1e100:
            return candidate, evaluation
    return None


def _substitutes(start: np.ndarray, logarithmic: np.ndarray) -> Iterator[np.ndarray]:
    """The start; then just beside it, off a singular point; then with coefficients at zero or scales widened."""
    yield start
    yield _nudge(start, 1e-2)
    shrunk = start * logarithmic
    yield shrunk
    for size in (1.0, 3.0, 7.0, 12.0, 20.0):
        for axis in np.eye(start.size)[logarithmic][:6]:
            yield from (start + size * axis, start - size * axis)
        if logarithmic.sum() > 1:
            yield start + size * logarithmic


def scatter(start: np.ndarray, found: Outcome, logarithmic: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """Further starts, around the given one and the first maximum in turn, at growing distances. Seeded."""
    random = np.random.default_rng(0)
    centres = [start, found.point] if found.cause.status.ok else [start]
    errors = np.sqrt(np.sum(found.root**2, axis=1)) if found.cause is Cause.REGULAR else 0.0
    spread = np.max(np.broadcast_arrays(*map(np.abs, centres), 3 * errors), axis=0)
    spread = np.where(logarithmic | (spread == 0), 1.0, spread)
    for i in range(count):
        yield centres[i % len(centres)] + (1.0, 0.3, 2.5)[i % 3] * spread * random.standard_normal(start.size)


def rank(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The winner, then the other distinct maxima from the highest down.

    A limit that is approached beats a lower maximum. A spike of unbounded likelihood does not: where a model
    has those, as a mixture does, it is a local maximum that estimates consistently.
    """
    ordered = sorted(outcomes, key=lambda o: (o.cause in (Cause.UNBOUNDED, Cause.UNKNOWN), -o.value))
    kept = ordered[:1]
    for outcome in ordered[1:]:
        if outcome.cause.status.ok and not any(_coincide(outcome, other) for other in kept):
            kept.append(outcome)
    return kept


def _coincide(one: Outcome, other: Outcome) -> bool:
    if not np.isclose(one.value, other.value, rtol=1e-9, atol=1e-5):
        return False
    if not (one.cause is other.cause is Cause.REGULAR):
        return one.cause is other.cause and np.array_equal(one.culprits, other.culprits)
    return bool(np.all(np.abs(one.point - other.point) <= 0.01 * np.sqrt(np.sum(one.root**2, axis=1))))
