"""A family in its usual parameters."""

import math
import pkgutil
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.engine.simulation import require_count
from mlestat.errors import InputError
from mlestat.families.domains import Domain, Params, adds_to_one
from mlestat.families.family import Family, only_column
from mlestat.families.forms import Formula, Moments, Plain, Sufficient
from mlestat.families.model import Model
from mlestat.inputs.columns import Column
from mlestat.inputs.constraints import Constrained
from mlestat.inputs.data import Data
from mlestat.inputs.layout import listing, suggest
from mlestat.inputs.parameters import Parameters
from mlestat.inputs.transforms import Simplex
from mlestat.numerics.arrays import Array, is_traced
from mlestat.numerics.elementwise import as_float

_MOST_CATEGORIES = 1000  # that are taken from the data


@dataclass(frozen=True, eq=False, repr=False)
class BuiltIn(Family):
    """A distribution, whose parameters are a dict.

    >>> import mlestat as ml
    >>> print(f"{ml.families.gamma.logsf({'shape': 1, 'scale': 2}, 5000.0):.1f}")
    -2500.0

    Parameters and values broadcast against each other. Outside the support, logarithms are exactly -inf or 0,
    with finite derivatives. Parameters outside their limits give NaN.
    """

    name: str
    defaults: Mapping[str, Any] | Callable[[int], Mapping[str, Any]]  # with their limits; of the size, for vectors
    domain: Domain
    form: Plain | Sufficient | Callable[[int], Sufficient]
    moments: Moments
    draw: Callable[[Array, Params, tuple[int, ...]], Array]
    below: Formula | None = None  # the log of the mass up to a point inside the support
    above: Formula | None = None
    period: float | None = None
    trials: str | None = None  # a whole number that bounds the support, and so must be fixed
    caution: Callable[[Params], str | None] = lambda _: None

    def logpdf(self, params: Params, x: Any) -> Array:
        """The logarithm of the density, or of the probability for a discrete family."""
        params, x = self._read(params), as_float(x, "x")
        if self.domain.axes and x.shape[-1:] != (self._size(params),):
            raise InputError(f"x must have {self._size(params)} numbers on its last axis, not the shape {x.shape}.")
        return self._logpdf(params, x)

    def logcdf(self, params: Params, x: Any) -> Array:
        """The logarithm of the chance of a value up to and including x."""
        return self._log_tail(self._read(params), as_float(x, "x"), is_upper=False)

    def logsf(self, params: Params, x: Any) -> Array:
        """The logarithm of the chance of a value above x."""
        return self._log_tail(self._read(params), as_float(x, "x"), is_upper=True)

    def sample(self, key: Array, params: Params, shape: int | Sequence[int] | None = None) -> Array:
        """Independent draws, as floats. `shape` is by default that of the parameters; vectors add an axis to it."""
        if not isinstance(key, jax.Array | np.ndarray):
            raise InputError(f"key must be a random key, such as jax.random.key(0), not {key!r}.")
        params = self._read(params)
        own = jax.eval_shape(self._poison, params).shape
        sizes = own if shape is None else shape if isinstance(shape, Iterable) else [shape]
        wanted = tuple(require_count("Each size in shape", size, 0) for size in sizes)
        if len(own) > len(wanted) or any(have not in (1, want) for have, want in zip(own[::-1], wanted[::-1])):
            raise InputError(f"The parameters describe distributions of shape {own}, which does not fit {wanted}.")
        return self._sample(key, params, wanted)

    @property
    def is_discrete(self) -> bool:
        return self.domain.is_discrete

    def __repr__(self) -> str:
        return f"families.{self.name}({', '.join(self._limits(1))})"

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"mlestat.families:{self.name}",)

    @partial(jax.jit, static_argnums=0)
    def _logpdf(self, params: Params, x: Array) -> Array:
        domain = self.domain
        inside, axes = domain.contains(params, x), tuple(range(-domain.axes, 0))
        safe = jnp.where(jnp.expand_dims(inside, axes), x, domain.stand_in(params, x))
        outside = jnp.where(jnp.isnan(x).any(axes), jnp.nan, jnp.where(inside, 0.0, -jnp.inf))
        # Added rather than selected, so that an exponential family stays affine in what it takes from x.
        return self._form(self._size(params)).log_density(params, safe) + outside + self._poison(params)

    @partial(jax.jit, static_argnames=("self", "is_upper"))
    def _log_tail(self, params: Params, x: Array, is_upper: bool) -> Array:
        if (tail := self.above if is_upper else self.below) is None:
            raise InputError(f"The {self.name} family is of vectors, so it has no logcdf or logsf.")
        point, none_below, none_above = self.domain.locate(params, x)
        value = tail(params, jnp.where(none_below | none_above, self.domain.stand_in(params, x), point))
        empty, full = (none_above, none_below) if is_upper else (none_below, none_above)
        value = jnp.where(empty, -jnp.inf, jnp.where(full, 0.0, value))
        return jnp.where(jnp.isnan(x), jnp.nan, value) + self._poison(params)

    @partial(jax.jit, static_argnums=(0, 3))
    def _sample(self, key: Array, params: Params, shape: tuple[int, ...]) -> Array:
        poison, limits = self._poison(params), self._limits(self._size(params))
        spread = lambda axes: jnp.expand_dims(poison, tuple(range(-axes, 0)))
        safe = {  # a rejection sampler might never end on parameters that are not valid
            name: jnp.where(jnp.isnan(spread(np.ndim(own.value))), own.value, params[name])
            for name, own in limits.items()
        }
        return self.draw(key, safe, shape) + spread(self.domain.axes)

    def _poison(self, params: Params) -> Array:
        """Zero for each set of parameters that is valid, and NaN for the others."""
        valid = jnp.asarray(True)
        for name, own in self._limits(self._size(params)).items():
            value, axes = params[name], tuple(range(-np.ndim(own.value), 0))
            valid &= ((value >= own.lower) & (value <= own.upper)).all(axes)
            if own.coupling is Simplex:
                valid &= (value >= 0).all(axes) & adds_to_one(value)
            if name == self.trials:
                valid &= value == jnp.floor(value)
        return jnp.where(valid, 0.0, jnp.nan)

    def _read(self, params: Params) -> Params:
        """Other keys are left alone, so a model can pass all its parameters."""
        limits = self._limits(1)
        if not isinstance(params, Mapping) or not limits.keys() <= params.keys():
            given = listing(list(params)) if isinstance(params, Mapping) else f"a {type(params).__name__}"
            raise InputError(f"The {self.name} family needs a dict with {listing(list(limits))}, but got {given}.")
        params = {name: as_float(params[name], name) for name in limits}
        for name, own in self._limits(self._size(params)).items():
            shape = np.shape(own.value)
            if shape and params[name].shape[-len(shape) :] != shape:
                raise InputError(f"The shape of {name} must end in {shape}, but is {params[name].shape}.")
        return params

    def _size(self, params: Params) -> int:
        """Of a vector, or the number of categories."""
        shape = jnp.shape(params[next(iter(self._limits(1)))])
        return shape[-1] if shape and callable(self.defaults) else 1

    def _limits(self, size: int) -> dict[str, Constrained]:
        defaults = self.defaults(size) if callable(self.defaults) else self.defaults
        return {name: own if isinstance(own, Constrained) else Constrained(own) for name, own in defaults.items()}

    def _form(self, size: int) -> Plain | Sufficient:
        return self.form(size) if callable(self.form) else self.form

    @property
    def _role(self) -> str:
        return f"The {self.name} family"

    def _key(self, model: Model) -> Hashable:
        return self, self.trials and (is_traced(trials := model.known[self.trials]) or float(trials))

    def _model(self, data: Data, positions: Sequence[int], init: Any, fixed: Any, by_likelihood: bool) -> Model:
        wanted = "a vector" if self.domain.axes else "a number"
        is_table = self.domain.axes and len(positions) > 1 and all(len(data.columns[i].shape) == 1 for i in positions)
        column = data.columns[positions[0] if is_table else only_column(data, positions, wanted)]
        shape = (len(positions),) if is_table else column.shape[1:]
        if len(shape) != self.domain.axes:
            raise InputError(
                f"The {self.name} family needs {wanted} in each row, but the rows of {column.name!r} have the shape "
                f"{shape}."
            )
        for option, given in (("init", init), ("fixed", fixed)):
            if not isinstance(given, Mapping | None):
                raise InputError(f"{option} must be a dict with some of {listing(list(self._limits(1)))}.")
        init, size = init or {}, math.prod(shape)
        if callable(self.defaults) and not self.domain.axes:
            size = _count_categories(data, column, {**init, **(fixed or {})}.get("p"))
        limits = self._limits(size) | ({} if by_likelihood else dict(self.moments.limits))
        parameters = Parameters.read(limits | {name: _started(name, own, limits) for name, own in init.items()}, fixed)
        layout, values = parameters.layout, parameters.layout.unflatten(parameters.values)
        if self.trials is not None:
            trials = (fixed or {}).get(self.trials)
            if trials is None or not (is_traced(trials) or (trials >= 1 and trials % 1 == 0)):
                raise InputError(f'Give the number of trials, a whole number, as in fixed={{"{self.trials}": 10}}.')
        started = np.concatenate([np.full(math.prod(leaf.shape), leaf.name in init) for leaf in layout.leaves])
        contains = partial(self.domain.contains, values) if self.domain.lower > -math.inf else None
        support = f"{self._role} takes {self.domain.text}."
        return Model(self, self._form(size), parameters, started, tuple(positions), contains, support)


def _started(name: str, start: Any, limits: Mapping[str, Constrained]) -> Constrained:
    """The user's start, within both its own limits and the family's."""
    if name not in limits:
        raise InputError(f"init names {name!r}, which is not a parameter. {suggest(name, limits)}")
    own, start = limits[name], start if isinstance(start, Constrained) else Constrained(start)
    if np.shape(start.value) != np.shape(own.value):
        raise InputError(f"The start of {name} must have the shape {np.shape(own.value)}, not {np.shape(start.value)}.")
    lower, upper = np.maximum(own.lower, start.lower), np.minimum(own.upper, start.upper)
    return replace(start, lower=lower, upper=upper, coupling=own.coupling or start.coupling)


def _count_categories(data: Data, column: Column, shares: Any) -> int:
    column.is_coded = False  # positions among categories are just what this family takes
    if shares is not None:
        return max(np.size(getattr(shares, "value", shares)), 2)
    if data.is_streamed or data.is_joint or is_traced(column.values):
        raise InputError(
            'The number of categories must be known before these rows are seen. Pass init={"p": ...} with equal shares.'
        )
    values = np.asarray(column.values, float)
    if (largest := values.max(initial=1, where=np.isfinite(values))) >= _MOST_CATEGORIES:
        raise InputError(
            f"Categories are numbered from 0, but {column.name!r} goes up to {largest:g}. Number them anew, or if "
            'there are so many, pass init={"p": ...}.'
        )
    return int(largest) + 1
