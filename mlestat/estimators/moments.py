"""The method of moments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from mlestat.covariance.kinds import as_covariance
from mlestat.engine.binding import bind
from mlestat.engine.reduction import CANCELLATION
from mlestat.engine.simulation import make_key, require_count
from mlestat.engine.sums import VectorSum
from mlestat.engine.tracing import flatten_result
from mlestat.errors import InputError
from mlestat.estimators.common import fit_problem, require_hessian_room
from mlestat.estimators.conditions import MomentProblem
from mlestat.estimators.gmm import read_weighting
from mlestat.inference.resampling import require_random
from mlestat.inputs.layout import Layout
from mlestat.inputs.parameters import Parameters
from mlestat.inputs.processes import jointly
from mlestat.numerics.arrays import Array
from mlestat.numerics.support import Support
from mlestat.results.fit import Fit
from mlestat.solver.outcome import JUMPS, Outcome

Statistic = Callable[[Any], Any]


@dataclass(frozen=True)
class IntegratedMean:
    logpdf: Callable[[Any, Any], Any]
    support: Support


@dataclass(frozen=True)
class SimulatedMean:
    simulate: Callable[[Array, Any], Any]
    draws: int
    seed: int

    def sample(self, statistic: Statistic, params: Any) -> Array:
        keys = jax.random.split(make_key(self.seed), self.draws)
        return jax.vmap(lambda key: flatten_result(statistic(self.simulate(key, params)), "statistic")[0].ravel())(keys)


def integrated(logpdf: Callable[[Any, Any], Any], support: Support) -> IntegratedMean:
    """The `mean` for `ml.moments`, from `logpdf(params, x)`, which need not be normalised, and its support."""
    if not isinstance(support, Support):
        raise InputError(f"ml.integrated needs an ml.Support, such as ml.Support.real, not {support!r}.")
    return IntegratedMean(logpdf, support)


def simulated(simulate: Callable[[Array, Any], Any], draws: int = 10_000, seed: int = 0) -> SimulatedMean:
    """The `mean` for `ml.moments`, from fixed draws of `simulate(key, params)`, which gives one row.

    The row must be a smooth function of the parameters for a given key. The draws' noise enters the errors.
    """
    return SimulatedMean(simulate, require_count("draws", draws, 2), require_count("seed", seed, 0))


class _Moments(MomentProblem):
    title = "Method of moments"

    @property
    def can_jump(self) -> bool:
        return self.weighting.noise is not None or super().can_jump

    def judge(self, outcome: Outcome) -> Outcome:
        outcome = super().judge(outcome)
        if self.weighting.noise is not None and outcome.cause in JUMPS:
            raise InputError(
                "The simulated mean jumps as the parameters move, so its derivative would give wrong errors. A draw "
                "or the statistic is discrete, as a comparison is. Smooth that step, or use ml.integrated."
            )
        return outcome


@jointly
def moments(
    statistic: Statistic,
    mean: Callable[[Any], Any] | IntegratedMean | SimulatedMean,
    data: Any,
    init: Any,
    *,
    frequencies: Any = None,
    weights: Any = None,
    cov: Any = None,
    fixed: Mapping[str, Any] | None = None,
    by: Any = None,
    missing: str = "raise",
    strict: bool = True,
) -> Fit:
    """Solve `mean(params)` = the sample mean of `statistic(row)`. With more moments than parameters it is GMM.

    >>> import mlestat as ml
    >>> mean = lambda p: (p["mu"], p["mu"] ** 2 + p["sigma"] ** 2)
    >>> fit = ml.moments(lambda x: (x, x**2), mean, [1.0, 3.0, 5.0, 7.0], {"mu": 0.0, "sigma": ml.positive(1.0)})
    >>> print(f"{fit.params['mu']:.3f} {fit.params['sigma']:.3f}")
    4.000 2.236

    The covariance is D S D' / n, where S is that of the statistic and D is the derivative of the inverse of
    `mean`. It holds whether or not the data come from the model.

    Args:
        statistic: A function of one row: a number, a vector or any pytree.
        mean: Its expectation as a function of the parameters, `ml.integrated(...)` or `ml.simulated(...)`.

    The other arguments are those of `ml.mle`.
    """
    parameters = Parameters.read(init, fixed)
    require_hessian_room(parameters)
    if not (callable(statistic) and (callable(mean) or isinstance(mean, IntegratedMean | SimulatedMean))):
        raise InputError("statistic must be a function of a row, and mean a function of the parameters.")

    def conditions(params: Any, row: Any) -> Any:
        observed, layout = flatten_result(statistic(row), "statistic")
        return layout.unflatten(observed.ravel() - _expectation(statistic, mean, params, layout))

    function = bind(conditions, "statistic or mean", parameters.layout, data, frequencies, weights, missing)
    if by is None and function.reduction is not None and function.reduction.cancels:
        raise InputError(CANCELLATION)
    covariance = as_covariance("sandwich" if cov is None else cov).bind(function.data)
    weighting = read_weighting(function, parameters, covariance)
    if isinstance(mean, SimulatedMean):
        require_random(mean.simulate, jax.tree.map(jnp.asarray, parameters.layout.unflatten(parameters.values)))
        spread = lambda params: jnp.cov(mean.sample(statistic, params), rowvar=False) / mean.draws
        weighting = replace(weighting, noise=VectorSum.of_parameters(spread, parameters.layout, "simulate"))
    return fit_problem(_Moments(function, parameters, weighting), covariance, by, strict)


def _expectation(statistic: Statistic, mean: Any, params: Any, layout: Layout) -> Array:
    if isinstance(mean, SimulatedMean):
        return mean.sample(statistic, params).mean(axis=0)
    if isinstance(mean, IntegratedMean):
        flat = lambda x: flatten_result(statistic(x), "statistic")[0].ravel()
        return mean.support.expectation(flat, lambda x: mean.logpdf(params, x))
    return in_order_of(layout, "statistic", mean(params), "mean")


def in_order_of(layout: Layout, owner: str, result: Any, role: str) -> Array:
    """A result as a vector that matches another. Two dicts are matched by key, and anything else by position."""
    values, own = flatten_result(result, role)
    if len(own.names) != len(layout.names):
        raise InputError(f"{owner} gives {len(layout.names)} numbers, but {role} gives {len(own.names)}.")
    if not isinstance(layout.outline.container, tuple) or not isinstance(own.outline.container, tuple):
        return values.ravel()
    if set(own.names) != set(layout.names):
        raise InputError(f"{owner} gives {list(layout.names)}, but {role} gives {list(own.names)}.")
    return values.ravel()[jnp.array([own.names.index(name) for name in layout.names])]
