"""A log-density and its probe as they are at one moment, in a form that `jax.jit` can safely cache on."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from mlestat.errors import InputError
from mlestat.numerics.jaxprs import fingerprint

HUGE = 1e300  # stands in for infinity, so that sums and differences stay numbers


@dataclass(frozen=True)
class _Formula:
    key: Hashable
    jaxpr: Any = field(compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Integrand:
    """Several integrands at once: the density times each of the factors 1, probe[0], probe[1], ..."""

    constants: list[Array]
    formula: _Formula = field(metadata={"static": True})

    def __call__(self, points: Array) -> tuple[Array, Array]:
        """The log-density at each point, with NaN read as no mass, and a row of factors for each."""
        evaluate = lambda point: jax.core.eval_jaxpr(self.formula.jaxpr, self.constants, point)
        log_density, factors = jax.vmap(evaluate)(points)
        return jnp.where(jnp.isnan(log_density), -jnp.inf, jnp.minimum(log_density, HUGE)), factors


def capture(log_density: Callable[..., Any], probe: Callable[..., Any] | None, shape: tuple) -> Integrand:
    """Trace afresh, so that a changed closure is seen, and cut off the derivatives of all closed over."""

    def evaluate(point: Array) -> tuple[Array, Array]:
        value = jnp.asarray(log_density(point), dtype=float)
        if value.shape:
            raise InputError(f"log_density must return one number for one point, not an array of shape {value.shape}.")
        factors = jax.tree.leaves([1.0, probe(point) if probe else None])
        return value, jnp.concatenate([jnp.asarray(factor, dtype=float).ravel() for factor in factors])

    traced = jax.make_jaxpr(evaluate)(jax.ShapeDtypeStruct(shape, float))
    return Integrand(lax.stop_gradient(list(traced.consts)), _Formula(fingerprint(traced), traced.jaxpr))
