"""A user's exponential family, in its natural parameters."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.engine.closures import describe
from mlestat.engine.simulation import require_count
from mlestat.engine.tracing import flatten_result, trace
from mlestat.errors import EstimationError, InputError
from mlestat.families.family import Family, only_column
from mlestat.families.forms import Moments, Sufficient
from mlestat.families.model import Model, value_in
from mlestat.inputs.constraints import Constrained
from mlestat.inputs.data import Data
from mlestat.inputs.parameters import Parameters
from mlestat.numerics.arrays import Array
from mlestat.numerics.elementwise import as_float
from mlestat.numerics.panels import FAR_COUNTS, FAR_ROUNDING
from mlestat.numerics.support import Support, extremes, require_support


@dataclass(frozen=True, eq=False)
class ExponentialFamily(Family):
    """The densities exp(eta . statistic(x) - log_partition(eta) + log_base(x)).

    >>> import jax.numpy as jnp, mlestat as ml
    >>> poisson = ml.ExponentialFamily(lambda x: x, jnp.exp, lambda x: -ml.special.gammaln(x + 1), ml.Support.counts)
    >>> fit = poisson.fit([2, 0, 3, 4, 1])
    >>> print(f"{poisson.mean(fit.params):.3f} {fit.se**2:.3f}")
    2.000 0.100

    Args:
        statistic: From one observation to a number, or a vector or tuple of them. `eta` has the same shape.
        log_partition: A function of `eta`. If it is left out, it is summed or integrated over `support`.
        log_base: A function of one observation. By default zero.
        support: Where the observations lie. A fit refuses others.
    """

    statistic: Callable[[Any], Any]
    log_partition: Callable[[Array], Array] | None = None
    log_base: Callable[[Any], Array] | None = None
    support: Support | None = None

    def __post_init__(self) -> None:
        for name in ("statistic", "log_partition", "log_base"):
            if not callable(given := getattr(self, name)) and (given is not None or name == "statistic"):
                raise InputError(f"{name} must be a function, not {given!r}.")
        if self.support is not None:
            require_support(self.support)
        elif self.log_partition is None:
            raise InputError("An exponential family needs a log_partition, or a support over which to compute it.")

    def mean(self, eta: Array) -> Array:
        """Of the statistic: the gradient of the log-partition."""
        return self.cumulants(eta, 1)

    def information(self, eta: Array) -> Array:
        """Of one observation: the covariance of the statistic, and the Hessian of the log-partition."""
        return self.cumulants(eta, 2)

    def cumulants(self, eta: Array, order: int) -> Array:
        """The statistic's joint cumulants of this order, with that many axes. Order 0 is the log-partition."""
        derivative = self._log_partition
        for _ in range(require_count("order", order, 0)):
            derivative = jax.jacfwd(derivative)
        return derivative(as_float(eta, "eta"))

    def natural(self, mean: Array) -> Array:
        """The `eta` that has this mean. If there is none it raises `InputError`, or gives NaN under jit or vmap."""
        mean = as_float(mean, "mean")
        try:
            eta = _OfMeans(**vars(self)).fit(mean[None]).params
        except EstimationError as error:
            raise InputError(
                f"No single eta has the mean {mean}: it lies on the edge of what the family can reach, or beyond, or "
                f"the statistic is redundant. The search ended in {error.fit.status}."
            ) from None
        return jnp.asarray(eta)

    def logpdf(self, eta: Array, x: Any) -> Array:
        """For one observation. With a support, x may also hold many, and those outside it get -inf."""
        eta, partition = as_float(eta, "eta"), self.cumulants(eta, 0)
        if self.support is None:
            return self._log_unnormalised(eta, x) - partition
        x, shape = as_float(x, "x"), self.support.shape
        inside = self.support.contains(x)
        points = jnp.where(inside[(..., *[None] * len(shape))], x, self.support.inner).reshape(-1, *shape)
        values = jax.vmap(partial(self._log_unnormalised, eta))(points).reshape(inside.shape) - partition
        absent = jnp.isnan(x).reshape(*inside.shape, -1).any(axis=-1)
        return values + jnp.where(absent, jnp.nan, jnp.where(inside, 0.0, -jnp.inf))

    def kl(self, eta: Array, other: Array) -> Array:
        """The Kullback-Leibler divergence: the mean under `eta` of its log-density less that of `other`."""
        eta, other = as_float(eta, "eta"), as_float(other, "other")
        if eta.shape != other.shape:
            raise InputError(f"eta has the shape {eta.shape}, but other has {other.shape}.")
        partition, slope = jax.jvp(self._log_partition, (eta,), (other - eta,))
        return self._log_partition(other) - partition - slope

    @property
    def is_discrete(self) -> bool:
        if self.support is None:
            raise InputError("Give the family a support, to tell a density from probabilities.")
        return self.support.is_discrete

    def caution(self, eta: Array) -> None:
        """An exponential family is regular wherever it has a maximum."""

    @property
    def moments(self) -> Moments:  # type: ignore[override]
        return Moments(lambda eta, x: self._statistic(x).ravel() - self.mean(eta).ravel())

    def _statistic(self, x: Any) -> Array:
        return flatten_result(self.statistic(x), "statistic")[0]

    def _log_base(self, x: Any) -> Array:
        return 0.0 if self.log_base is None else _one_number(self.log_base(x), "log_base")

    def _log_unnormalised(self, eta: Array, x: Any) -> Array:
        return _product(eta, self._statistic(x)) + self._log_base(x)

    def _log_partition(self, eta: Array) -> Array:
        if self.log_partition is not None:
            return _one_number(self.log_partition(eta), "log_partition")
        assert self.support is not None
        return self.support.log_integral(partial(self._log_unnormalised, eta))

    def _walls(self, points: np.ndarray, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mass must fall off towards each end of the support, which is a linear condition on `eta`."""
        both = lambda x: jnp.append(self._statistic(x), self._log_base(x))
        outer, inner = np.asarray(jax.jit(jax.vmap(jax.vmap(both)))(points.T))
        rises = np.nan_to_num(np.where(np.isinf(outer), outer, outer - inner))
        allowed = np.log(distances[:, 1] / distances[:, 0])
        if self.is_discrete and np.isfinite(far := np.asarray(jax.jit(both)(FAR_COUNTS[-1]))).all():
            rises, allowed = np.vstack([rises, far]), np.append(allowed, FAR_ROUNDING * FAR_COUNTS[-1])
        sizes = np.abs(rises[:, :-1]).max(axis=1)
        offsets = (allowed - rises[:, -1]) / sizes
        return (rises[:, :-1] / sizes[:, None])[np.isfinite(offsets)], offsets[np.isfinite(offsets)]

    @property
    def _form(self) -> Sufficient:
        ends = None if self.support is None else extremes(self.support)
        return Sufficient(
            statistic=self._statistic,
            kernel=lambda eta, statistic: _product(eta, statistic) - self._log_partition(eta),
            expected=self.mean,
            log_base=None if self.log_base is None else lambda _, x: self._log_base(x),
            size=lambda eta, mean: np.abs(np.ravel(eta)) @ np.abs(np.ravel(mean)),
            walls=None if ends is None else partial(self._walls, *ends),
            is_integrated=ends is not None and self.log_partition is None,
        )

    @property
    def _role(self) -> str:
        return "statistic, log_partition or log_base"

    def _key(self, model: Model) -> Hashable | None:
        described = describe((self.statistic, self.log_partition, self.log_base))  # type: ignore[arg-type]
        return described and (type(self), self.support, described)

    def _model(self, data: Data, positions: Sequence[int], init: Any, fixed: Any, by_likelihood: bool) -> Model:
        support, is_bare = self.support, self.support is not None
        if support is not None:
            position = only_column(data, positions, f"a point of {support}")
            if (shape := data.columns[position].shape[1:]) != support.shape:
                raise InputError(f"The rows have the shape {shape}, but a point of {support} has {support.shape}.")
        elif len(positions) == 1:
            with suppress(Exception):  # a statistic that picks its column by name takes the whole row
                jax.eval_shape(self._statistic, jax.ShapeDtypeStruct(data.columns[positions[0]].shape[1:], float))
                is_bare = True
        chosen, statistic = tuple(positions) if is_bare else None, self.statistic
        of_row = lambda _, row: statistic(value_in(row, chosen))
        shape = trace(of_row, Parameters(0.0).layout, data, "statistic").program.graph.output.shape
        if init is not None:
            start = init.value if isinstance(init, Constrained) else init
            if np.size(start) != math.prod(shape) or np.ndim(start) > 1 or isinstance(start, dict):
                raise InputError(f"init must be an array of the shape {shape}, as the statistic is, not {start!r}.")
            shape, init = np.shape(start), list(init) if isinstance(init, tuple) else init
        parameters = Parameters.read(np.zeros(shape) if init is None else init, fixed)
        started, contains = np.full(math.prod(shape), init is not None), None if support is None else support.contains
        return Model(self, self._form, parameters, started, chosen, contains, f"The family lives on {support}.")


class _OfMeans(ExponentialFamily):
    """The same family, fitted to values of its statistic."""

    def _model(self, data: Data, *_: Any) -> Model:
        form, parameters = (
            replace(self._form, statistic=lambda t: t, log_base=None),
            Parameters(np.zeros(data.columns[0].shape[1:])),
        )
        return Model(self, form, parameters, np.zeros(parameters.size, bool), None, None, "")


def _one_number(value: Array, role: str) -> Array:
    if jnp.size(value) != 1:
        raise InputError(f"{role} must return one number, but returned an array of shape {jnp.shape(value)}.")
    return jnp.reshape(value, ())


def _product(eta: Array, statistic: Array) -> Array:
    if eta.size != statistic.size:
        raise InputError(f"eta has {eta.size} elements, but the statistic has {statistic.size}.")
    return jnp.sum(eta.ravel() * statistic.ravel())
