"""The data sets of a bootstrap. Each replicate has its own seed, so batching cannot change it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from mlestat.covariance.cluster import Cluster
from mlestat.covariance.hac import Hac
from mlestat.covariance.kinds import Covariance, Observed
from mlestat.covariance.units import BlockUnits, ClusterUnits, Units, independent_units
from mlestat.engine import kernels
from mlestat.engine.devices import current_device
from mlestat.engine.simulation import Simulator, make_key, require_count, resimulator
from mlestat.errors import InputError
from mlestat.fitting.batch import Members
from mlestat.fitting.problem import Problem, Solution
from mlestat.fitting.slabs import Rows
from mlestat.inputs.layout import listing
from mlestat.numerics.arrays import Array
from mlestat.numerics.matrices import askew

METHODS = ("rows", "clusters", "blocks", "parametric")
_TRACE = 1e-7  # of a cluster that was not drawn: enough to determine its own effect, and too little to move the rest


@dataclass
class Resamples(Members):
    problem: Problem
    covariance: Covariance
    units: Units
    reps: int
    seed: int
    confined: Array = field(default=np.False_, kw_only=True)  # the elements that only one cluster informs

    is_resample = True

    def __post_init__(self) -> None:
        self.sizes = np.full(self.reps, self.problem.data.rows)

    @property
    def label(self) -> str:
        return f"resampling {self.units.label}"

    @cached_property
    def rows(self) -> Rows:
        data = self.problem.data
        weights = None if data.weights is None else data.select(data.weights)
        return Rows(self.problem.function.kept_columns(), None, weights, self.units if self.is_resample else None)

    @property
    def shared(self) -> Rows:
        return jax.device_put(self.rows, current_device())

    def slab(self, members: np.ndarray) -> Rows:
        counts = self.units.draw([np.random.default_rng([self.seed, member]) for member in members])
        return Rows({}, counts=np.maximum(counts, _TRACE) if self.confined.any() else counts)

    def single(self, member: int) -> tuple[Problem, Covariance]:
        """Rows that were not drawn are left out, since they may be impossible at the replicate's estimate."""
        problem, covariance = self._pose(member)
        kept = np.flatnonzero(problem.data.factors)
        if isinstance(covariance, Cluster):
            covariance = replace(covariance, groupings=[(codes[kept], n) for codes, n in covariance.groupings])
        return problem.on(replace(problem.data, kept=kept), covariance), covariance

    def _pose(self, member: int) -> tuple[Problem, Covariance]:
        own = jax.tree.map(lambda values: np.asarray(values[0]), self.slab(np.array([member])))
        return own.over(self.rows).pose(self.problem, self.covariance)


@dataclass
class Simulations(Resamples):
    """Data drawn from the fitted model. The units serve only to measure skewness."""

    simulate: Simulator
    params: Any

    is_resample = False
    label = "simulating from the fit"

    @cached_property
    def _draw(self) -> Any:
        def simulate(key: Array, params: Any, row: Any) -> Any:
            if (drawn := self.simulate(key, params, row)) is not row:  # which has a refusal of its own
                require_random(self.simulate, params, row)
            return drawn

        draw, key = resimulator(self.problem.function, simulate, self.params), make_key(self.seed)
        return jax.jit(jax.vmap(lambda member: draw(jax.random.fold_in(key, member))))

    def slab(self, members: np.ndarray) -> Rows:
        return Rows(self._draw(members))

    def single(self, member: int) -> tuple[Problem, Covariance]:
        return self._pose(member)


def choose_resamples(
    solution: Solution, reps: int, seed: int, method: str | None, block_length: int | None, simulate: Simulator | None
) -> Resamples:
    """By default the scheme follows the covariance of the fit."""
    problem, covariance, data = solution.problem, solution.covariance, solution.problem.data
    data.require_in_memory("A bootstrap")
    reps, seed = require_count("reps", reps, 2), require_count("seed", seed, 0)
    if data.is_traced:
        raise InputError("A bootstrap cannot run under jit, vmap or grad.")
    if method is None:
        method = "clusters" if isinstance(covariance, Cluster) else "blocks" if isinstance(covariance, Hac) else "rows"
        method = "parametric" if simulate is not None else "blocks" if block_length is not None else method
    if method not in METHODS:
        raise InputError(f"method must be one of {', '.join(map(repr, METHODS))}, not {method!r}.")
    if (simulate is not None and method != "parametric") or (block_length is not None and method != "blocks"):
        raise InputError(f"method={method!r} takes no {'simulate' if simulate else 'block_length'}=.")
    if not solution.outcome.cause.status.ok or (solution.outcome.cause.status == "boundary" and method != "parametric"):
        raise InputError(
            f"The status is {solution.outcome.cause.status}, where resampling is inconsistent. On a boundary, use a "
            "profile interval, or simulate from the fit with simulate=."
        )
    if method == "clusters" and not isinstance(covariance, Cluster):
        raise InputError("To resample clusters, name them first: fit.with_cov(ml.cluster(labels)).bootstrap(...).")
    units = independent_units(data, covariance if method == "clusters" else Observed())
    if method in ("blocks", "parametric") and data.frequencies is not None:
        raise InputError(f"method={method!r} needs one row for each observation, so it cannot follow frequencies=.")
    if method == "blocks":
        units = BlockUnits(data.rows, _block_length(solution, block_length))
    if method != "parametric":
        data.require_several("Resampling")
        confined = _confined(solution, units)
        return Resamples(problem.recentred(solution.natural), covariance, units, reps, seed, confined=confined)
    if not callable(simulate := simulate or getattr(problem, "simulator", None)):
        raise InputError("A parametric bootstrap needs simulate=, a function of (key, params, row).")
    params = problem.parameters.layout.unflatten(solution.outcome.estimate)
    return Simulations(problem, units.covariance(units.original, covariance), units, reps, seed, simulate, params)


def _confined(solution: Solution, units: Units) -> np.ndarray:
    """The elements that only one cluster informs, such as its fixed effect. A resample without it leaves them free."""
    problem, free = solution.problem, ~solution.problem.parameters.held
    if not isinstance(units, ClusterUnits) or problem.is_penalised:
        return np.zeros_like(free)
    # Beside the estimate, where no slope vanishes by a row being fitted exactly.
    beside = problem.parameters.natural(solution.outcome.point + 1e-3 * solution.outcome.root.sum(axis=1))
    informed = np.count_nonzero(units.totals(problem.function.collect(_squared_slopes, beside)), axis=0)
    confined = free & (informed == 1)
    if confined.any() and getattr(problem, "restrictions", 0):
        raise InputError(
            f"Only one cluster informs each of {listing(problem.parameters.layout.named(confined))}, so resamples of "
            "clusters cannot determine them. Use fit.se, which is clustered, or take each cluster's means off the "
            "columns in place of its dummy."
        )
    return confined


def _squared_slopes(rows: kernels.Rows, parameters: Array) -> Array:
    """Of a combination of each row's values in which none cancel."""
    mixed = lambda row, at: rows.at(at, row).ravel() @ askew(rows.graph.output.size)
    return rows.each(lambda row: rows.mode.jacobian(partial(mixed, row))(parameters) ** 2)


def require_random(simulate: Callable[..., Any], *arguments: Any) -> None:
    """A simulator is traced once, so draws from NumPy would be the same in every sample."""
    traced = jax.make_jaxpr(lambda key: (simulate(key, *arguments), None)[1])(make_key(0)).jaxpr
    if not any(value is traced.invars[0] for step in traced.eqns for value in step.invars):
        raise InputError("simulate does not use its key, so all its samples would be equal. Draw with jax.random.")


def _block_length(solution: Solution, given: int | None) -> int:
    """Blocks of b rows match Bartlett's kernel at a bandwidth of b."""
    rows, covariance = solution.problem.data.rows, solution.covariance
    if given is None:
        own = covariance if isinstance(covariance, Hac) and covariance.kernel == "bartlett" else Hac("bartlett", None)
        given = max(round(own.tuned(solution.problem.linearise(solution.natural, solution.basis)[1]).bandwidth), 1)
    if require_count("block_length", given) > rows // 2:
        raise InputError(f"Blocks of {given:,} rows are too long to resample {rows:,} rows.")
    return given
