"""Newton's method in a trust region, as a pure pair `init` and `step` that never sees data.

A driver evaluates the criterion at `state.trial` and hands the result to `step`, until `state.running` is false.
Steps and convergence are judged by the curvature, so that they do not depend on units.
"""

from typing import NamedTuple

import numpy as np

from mlestat.numerics.arrays import Array, branch, choose, dot, namespace, repeat
from mlestat.numerics.matrices import inverse_root

_FLAT = 1e-14  # an eigenvalue of the scaled curvature that rounding could have produced
_DAMPINGS = 2.0 ** np.arange(-50.0, 1.0, 0.5)[:, None]
_LARGE = 150  # parameters, beyond which steps that take cubic time are avoided
_PROBES = 64
STEADY = 0.4  # along a path to infinity, a Newton step changes the curvature by a factor of e or more


class Evaluation(NamedTuple):
    value: Array
    gradient: Array
    hessian: Array
    magnitude: Array  # the sum of the absolute values behind `value`

    @property
    def is_finite(self) -> Array:
        return namespace(self.hessian).isfinite(self.value + self.gradient.sum() + self.hessian.sum())


class Strategy(NamedTuple):
    """How the trust region is shaped: by the curvature, remembered for a while, or as a sphere."""

    memory: float = 0.5
    spherical: bool = False
    radius: float = 1.0  # of the first step, if the criterion is not concave at the start
    boldness: float = 0.0  # the share of a Newton step that it may take all the same
    patience: int = 1000
    frugal: bool = False  # elimination in place of eigenvectors, which are slow to find for a batch of small matrices
    tolerance: float = 0.0  # a Newton decrement that is good enough, even with no certificate


class Curvature(NamedTuple):
    """Minus the Hessian, decomposed. `root @ root.T` inverts it, with each eigenvalue made positive."""

    root: Array
    eigenvalues: Array  # ascending, after scaling the diagonal to one

    @property
    def is_definite(self) -> Array:
        return self.eigenvalues[0] > _FLAT

    def drift(self, hessian: Array) -> Array:
        """The relative change from this curvature to another, as a matrix."""
        return self.root.T @ hessian @ self.root + namespace(hessian).eye(len(hessian))

    def drift_size(self, hessian: Array) -> Array:
        """The norm of `drift`. That of a large matrix is told well enough by its products with some random signs."""
        if len(hessian) <= _LARGE:
            return _norm(self.drift(hessian).ravel())
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(hessian), _PROBES)) / _PROBES**0.5
        return _norm((self.root.T @ (hessian @ (self.root @ signs)) + signs).ravel())


class State(NamedTuple):
    point: Array
    evaluation: Evaluation
    curvature: Curvature
    decrement: Array  # the squared length of the Newton step, in standard errors
    scale: Array
    radius: Array
    unit: Array  # a change of the criterion that matters
    trial: Array
    predicted: Array
    undamped: Array
    iterations: Array
    creeping: Array  # the steps that gained almost nothing, yet changed the curvature
    certified: Array
    running: Array


def decompose(hessian: Array, scale: Array | None = None) -> Curvature:
    xp = namespace(hessian)
    scale = _scale_of(hessian) if scale is None else scale
    eigenvalues, vectors = xp.linalg.eigh(hessian / -scale / scale[:, None])
    return Curvature(vectors / scale[:, None] / xp.sqrt(xp.maximum(abs(eigenvalues), _FLAT)), eigenvalues)


def _scale_of(hessian: Array, least: Array = 0.0) -> Array:
    """The roots of the diagonal, with one where there is no curvature."""
    xp = namespace(hessian)
    scale = xp.maximum(xp.sqrt(abs(hessian.diagonal())), least)
    return scale + (scale <= 1e-150)


def eliminate(hessian: Array) -> Curvature:
    """`decompose` by symmetric elimination. Of the eigenvalues it gives only a lower bound on the first."""
    xp, order, scale = namespace(hessian), np.arange(len(hessian)), _scale_of(hessian)

    def clear(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        j, rest, root, pivots = state
        row, pivot = rest[j], rest[j, j]
        ratios = row * (order > j) / xp.maximum(xp.abs(pivot), _FLAT) * xp.sign(pivot)
        return (
            j + 1,
            rest - row[:, None] * ratios,
            root - ratios[:, None] * root[j],
            xp.where(order == j, pivot, pivots),
        )

    first = 0, hessian / -scale / scale[:, None], xp.eye(len(hessian)), scale
    _, _, root, pivots = repeat(lambda state: state[0] < len(hessian), clear, first)
    root = root.T / xp.sqrt(xp.maximum(xp.abs(pivots), _FLAT))
    return Curvature(root / scale[:, None], xp.minimum(pivots.min(), 1 / xp.sum(root**2))[None])


def _curvature(hessian: Array, strategy: Strategy) -> Curvature:
    if strategy.frugal:
        return eliminate(hessian)
    if len(hessian) > _LARGE and namespace(hessian) is np:  # Cholesky's method is much quicker than eigenvectors
        scale = _scale_of(hessian)
        root = inverse_root(hessian / -scale / scale[:, None])
        if (least := 1 / np.sum(root**2)) > 1e-6:  # a lower bound on the eigenvalues
            return Curvature(root / scale[:, None], np.array([least]))
    return decompose(hessian)


def init(point: Array, evaluation: Evaluation, strategy: Strategy, unit: Array, drift: Array = np.inf) -> State:
    """`drift` bounds the change of curvature that is still to come, if a previous stage has measured it."""
    xp = namespace(point, evaluation.hessian)
    no, zero = xp.asarray(False)[()], xp.asarray(0.0)[()]
    curvature = _curvature(evaluation.hessian, strategy)
    reach = strategy.boldness * xp.sqrt(xp.minimum(_decrement(evaluation, curvature), evaluation.magnitude))
    radius = xp.where(curvature.is_definite, np.inf, xp.maximum(strategy.radius * xp.sqrt(unit), reach))[()]
    blank = State(
        *(point, evaluation, curvature, zero, 0 * point, radius, zero + unit),
        *(point, zero, no, xp.asarray(0)[()], xp.asarray(0)[()], no, ~no),
    )
    state = _arrive(blank, point, evaluation, curvature, strategy)
    return _propose(state._replace(certified=_is_certified(state, drift)), strategy)


def step(state: State, evaluation: Evaluation, strategy: Strategy) -> State:
    xp = namespace(state.point, evaluation.hessian)
    move = state.trial - state.point
    gain = evaluation.value - state.evaluation.value
    # Rounding can hide a small gain in the values, or fake one. The slopes at the two ends still show it.
    slight = 1e-3 * state.unit + 1e-9 * state.evaluation.magnitude
    by_slopes = dot(state.evaluation.gradient + evaluation.gradient, move) / 2
    ratio = choose((state.predicted < slight) & (abs(gain) < slight), by_slopes, gain) / state.predicted
    accepted = evaluation.is_finite & (ratio > 1e-4)
    length = _norm(move * state.scale)

    def accept() -> State:
        curvature = _curvature(evaluation.hessian, strategy)
        new = _arrive(state, state.trial, evaluation, curvature, strategy)
        drift = state.curvature.drift_size(evaluation.hessian)
        steady = state.undamped & (drift < STEADY)
        to_come = drift * xp.sqrt(new.decrement / xp.maximum(state.decrement, 1e-300))
        # The radius is kept in terms of the step just taken, whatever has happened to the scale.
        taken = _norm(move * new.scale)
        growth = choose(ratio > 0.6, 3.0, choose(ratio > 0.25, 1.0, 0.5))
        return new._replace(
            radius=growth * xp.maximum(taken, length * state.undamped),
            creeping=state.creeping + (~steady & (state.decrement < 1e-4 * state.unit)),
            certified=steady & _is_certified(new, to_come),
        )

    def refuse() -> State:
        """A step that promised far more than the whole criterion was far too long."""
        return state._replace(radius=length / xp.clip(state.predicted / (state.evaluation.magnitude + slight), 4, 64))

    new = branch(accepted | (length == 0), accept, refuse)
    return _propose(new._replace(iterations=state.iterations + 1), strategy)


def finish(state: State) -> Array:
    """The point after the last Newton step, which is too short to need checking."""
    root = state.curvature.root
    return state.point + root @ (state.evaluation.gradient @ root)


def _norm(vector: Array) -> Array:
    return dot(vector, vector) ** 0.5


def _decrement(evaluation: Evaluation, curvature: Curvature) -> Array:
    slopes = evaluation.gradient @ curvature.root
    return dot(slopes, slopes)


def _is_certified(state: State, drift_to_come: Array) -> Array:
    """Definite curvature, a tiny Newton step, and no change of curvature over that step: Kantorovich's test."""
    return state.curvature.is_definite & (state.decrement < 1e-5 * state.unit) & (drift_to_come < 3e-8)


def _arrive(state: State, point: Array, evaluation: Evaluation, curvature: Curvature, strategy: Strategy) -> State:
    scale = 0 * point + 1 if strategy.spherical else _scale_of(evaluation.hessian, strategy.memory * state.scale)
    decrement = _decrement(evaluation, curvature)
    return state._replace(point=point, evaluation=evaluation, curvature=curvature, decrement=decrement, scale=scale)


def _propose(state: State, strategy: Strategy) -> State:
    xp = namespace(state.point, state.scale)
    gradient, newton = state.evaluation.gradient, finish(state) - state.point
    undamped = _norm(newton * state.scale) <= state.radius

    def damp() -> tuple[Array, Array]:
        """Levenberg's step, with the least damping that keeps it within the radius."""
        eigenvalues, vectors = xp.linalg.eigh(state.evaluation.hessian / -state.scale / state.scale[:, None])
        slopes, curvatures = (gradient / state.scale) @ vectors, xp.abs(eigenvalues)
        steps = slopes / (curvatures + _DAMPINGS * xp.sqrt(slopes @ slopes) / state.radius)
        best = steps[xp.argmax(xp.sum(steps**2, axis=1) <= 1.01 * state.radius**2)]
        return vectors @ best / state.scale, slopes @ best - curvatures @ best**2 / 2

    def damp_frugally() -> tuple[Array, Array]:
        """Levenberg's step, with a damping that is always enough."""
        damping = _norm(gradient / state.scale) / state.radius
        damping = damping * xp.where(state.curvature.is_definite, 0.5, 1.0) + ~state.curvature.is_definite
        root = eliminate(state.evaluation.hessian - xp.diag(damping * state.scale**2)).root
        move = root @ (gradient @ root)
        return move, gradient @ move + xp.clip(move @ state.evaluation.hessian @ move, -gradient @ move, 0) / 2

    move, predicted = branch(
        undamped, lambda: (newton, state.decrement / 2), damp_frugally if strategy.frugal else damp
    )
    trial = state.point + move
    exhausted = (state.iterations > 0) & (
        ((state.decrement < 1e-11 * state.unit) & (state.creeping > 1))
        | (state.creeping > 60)
        | (~undamped & (predicted < 1e-14 * state.unit))
        | (trial == state.point).all()
    )
    done = state.certified | exhausted | (state.decrement < strategy.tolerance * state.unit)
    running = ~done & (state.iterations < strategy.patience) & xp.isfinite(predicted)
    return state._replace(trial=trial, predicted=predicted, undamped=undamped, running=running)
