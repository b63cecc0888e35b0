"""Simulation studies of an estimator."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.engine.binding import bind
from mlestat.engine.devices import current_device
from mlestat.engine.program import COMPILER_OPTIONS
from mlestat.engine.simulation import make_key, require_count
from mlestat.engine.tracing import flatten_result
from mlestat.errors import EstimationError, InputError
from mlestat.estimators.criteria import RowSum
from mlestat.fitting.progress import progress
from mlestat.inference.resampling import require_random
from mlestat.inference.wald import critical_value
from mlestat.inputs.layout import Layout
from mlestat.inputs.processes import separately
from mlestat.numerics.arrays import Array
from mlestat.numerics.jaxprs import raw_bits
from mlestat.numerics.threads import parallel_map
from mlestat.results.estimate import Estimate
from mlestat.results.fit import Fit
from mlestat.results.study import Study

_CPU_ROWS, _CARD_ROWS = 1 << 15, 1 << 24  # in a slab


def study(
    simulate: Callable[[Array, Any, int], Any],
    estimator: Callable[[Any], Any],
    truth: Any,
    *,
    n: int | Sequence[int],
    reps: int = 1000,
    seed: int = 0,
    level: float = 0.95,
    target: Any = None,
    loglik: Callable[[Any, Any], Any] | None = None,
    batch_size: int | None = None,
) -> Study:
    """Repeat `estimator(simulate(key, truth, n))`, and report how the estimates are distributed.

    >>> import jax, mlestat as ml
    >>> simulate = lambda key, mean, n: mean + jax.random.normal(key, (n,))
    >>> estimator = lambda y: ml.mle(lambda mean, y: -((y - mean) ** 2) / 2, y, 0.0)
    >>> result = ml.study(simulate, estimator, 3.0, n=25, reps=20_000)
    >>> print(f"{result.rmse:.2f} {result.coverage:.2f} {result.failures:.1f}")
    0.20 0.95 0.0

    Args:
        simulate: Draws a data set of `n` rows, with `jax.random`.
        estimator: From data to a fit, a `delta` quantity or a plain pytree. It is batched with `jax.vmap`.
        truth: What `simulate` receives.
        n: A sample size, or a list of them.
        level: Of the Wald intervals whose coverage is counted.
        target: What the estimator estimates, if that is not `truth`: a function of it, or a projection.
        loglik: The model behind the Cramér-Rao bound. By default that of the estimator, if it has one.
        batch_size: How many samples are solved at once. It does not change the result.
    """
    sizes = [require_count("n", size) for size in (n if np.ndim(n) and np.size(n) else [n])]  # type: ignore[union-attr]
    critical_value(level)
    aim, layout = flatten_result(truth if target is None else target, "truth", "theta")
    if loglik is not None and target is not None:
        raise InputError("The Cramér-Rao bound is for the truth, so loglik= cannot be used with target=.")
    trial = _Trial(simulate, estimator, truth, level, np.ravel(aim), layout, loglik, target is None)
    key, reps = make_key(seed), require_count("reps", reps, 2)
    with progress(reps * len(sizes), "samples") as bar:
        runs = [trial.repeat(jax.random.fold_in(key, size), size, reps, batch_size, bar.update) for size in sizes]
    return Study(layout, trial.aim, np.array(sizes), bool(np.ndim(n)), level, *map(np.stack, zip(*runs)))


@dataclass
class _Trial:
    simulate: Callable[[Array, Any, int], Any]
    estimator: Callable[[Any], Any]
    truth: Any
    level: float
    aim: np.ndarray
    layout: Layout
    loglik: Any
    aims_at_truth: bool

    def repeat(
        self, key: Array, size: int, reps: int, batch_size: int | None, tick: Callable[[int], Any]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The estimates, their limits, and the Cramér-Rao bound."""
        room = _CPU_ROWS if current_device().platform == "cpu" else _CARD_ROWS
        width = min(max(room // size, 1) if batch_size is None else require_count("batch_size", batch_size), reps)
        draw = lambda member: self.simulate(jax.random.fold_in(key, member), self.truth, size)
        slabs, found = [np.arange(start, start + width) for start in range(0, reps, width)], []
        compiled = self._compile(draw, slabs[0], size)
        for members, result in zip(slabs, parallel_map(lambda members: jax.device_get(compiled(members)), slabs)):
            found.append(result)
            tick(int(np.isfinite(result[0][members < reps]).all(axis=1).sum()))
        estimates, limits, informations, directions = (np.concatenate(part)[:reps] for part in zip(*found))
        # Only the host can tell a maximum on a boundary, which is an estimate, from a failure.
        alone, answers = jax.jit(draw), {}
        for member in np.flatnonzero(~np.isfinite(estimates).all(axis=1)):
            data = jax.device_get(alone(member))
            digest = sha256(b"".join(np.asarray(raw_bits(leaf)).tobytes() for leaf in jax.tree.leaves(data))).digest()
            if digest not in answers:  # discrete samples that fail are often the same, such as all zeros
                answers[digest] = self._alone(data)
            estimates[member], limits[member] = answers[digest]
            tick(1)
        return estimates, limits, _bound(informations.mean(axis=0), directions[0])

    def _compile(self, draw: Callable[[Array], Any], members: np.ndarray, size: int) -> Any:
        together = jax.jit(jax.vmap(lambda member: self._traced(draw(member))), compiler_options=COMPILER_OPTIONS)
        try:
            require_random(self.simulate, self.truth, size)
            lowered = together.lower(members)
        except InputError:
            raise
        except Exception as error:
            reason = next(iter(str(error).strip().splitlines()), "")
            raise InputError(
                "simulate(key, truth, n) and estimator(data) are traced, so write them with jax.random and jax.numpy. "
                f"One of them failed, with {type(error).__name__}: {reason}"
            ) from error
        return lowered.compile()

    def _alone(self, data: Any) -> tuple[Array, Array]:
        try:
            with warnings.catch_warnings(action="ignore"), separately():
                result = self.estimator(data)
        except (EstimationError, InputError):
            return np.nan, np.nan
        return self._read(result) if not isinstance(result, Fit) or result.ok else (np.nan, np.nan)

    def _traced(self, data: Any) -> tuple[Array, ...]:
        result, size = self.estimator(data), self.aim.size
        information, directions = jnp.full((size, size), np.nan), np.eye(size)
        problem = result._solution("A study").problem if isinstance(result, Fit) and self.aims_at_truth else None
        if problem is not None:
            order = self._order(result._description.layout)
            directions = problem.parameters.free_directions()[order]
        if self.loglik is not None:
            information = -RowSum(bind(self.loglik, "loglik", self.layout, data)).evaluate(self.aim).hessian
        elif problem is not None and (model := problem.model()) is not None:
            information = -RowSum(model).evaluate(self.aim[np.argsort(order)]).hessian[order][:, order]
        return *self._read(result), information, directions

    def _read(self, result: Any) -> tuple[Array, Array]:
        if isinstance(result, Estimate):
            order = self._order(result._description.layout)
            turns = result._description.turns(result._vector, self.aim, order)
            return result._vector[order] - turns, result._wald_limits(self.level)[order] - turns[:, None]
        vector, layout = flatten_result(result, "estimator", "theta")
        return vector.ravel()[self._order(layout)], np.full((self.aim.size, 2), np.nan)

    def _order(self, layout: Layout) -> np.ndarray:
        """Where each element of the target lies in a result."""
        single = len(layout.leaves) == len(self.layout.leaves) == 1
        own, wanted = _unlabelled(layout, single), _unlabelled(self.layout, single)
        if sorted(own) != sorted(wanted):
            raise InputError(
                f"The estimator gives {list(layout.names)}, but the truth has {list(self.layout.names)}. "
                "If it estimates something else, give that as target=."
            )
        return np.array([own.index(name) for name in wanted])


def _unlabelled(layout: Layout, single: bool) -> list[tuple[str, int]]:
    return [("" if single else leaf.name, i) for leaf in layout.leaves for i in range(math.prod(leaf.shape))]


def _bound(information: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Cramér and Rao's, where the parameters can move along the columns of `free`."""
    if not (np.isfinite(information).all() and np.linalg.slogdet(reduced := free.T @ information @ free).sign):
        return np.full(len(free), np.nan)
    return (free @ np.linalg.solve(reduced, free.T)).diagonal()
