"""A log-density and its probe as they are at one moment, in a form that `jax.jit` can safely cache on."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mlestat.errors import InputError
from mlestat.numerics.jaxprs import fingerprint

HUGE = 1e300  # stands in for infinity, so that sums and differences stay numbers


@dataclass(frozen=True)
class _Formula:
    key: Hashable
    jaxpr: Any = field(compare=False)
    probe: Any  # the structure of its result


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Integrand:
    """Several integrands at once: the density times each of the factors 1, probe[0], probe[1], ..."""

    constants: list[Array]
    formula: _Formula = field(metadata={"static": True})

    def evaluate(self, points: Array) -> tuple[Array, Any]:
        """The log-density and the probe at each point."""
        at = lambda point: jax.core.eval_jaxpr(self.formula.jaxpr, self.constants, point)
        log_density, *leaves = jax.vmap(at)(points)
        return log_density, jax.tree.unflatten(self.formula.probe, leaves)

    def __call__(self, points: Array) -> tuple[Array, Array]:
        """The log-density at each point, with NaN read as no mass, and a row of factors for each."""
        log_density, probe = self.evaluate(points)
        factors = [jax.vmap(jnp.ravel)(leaf) for leaf in jax.tree.leaves([jnp.ones(len(points)), probe])]
        return jnp.where(jnp.isnan(log_density), -jnp.inf, jnp.minimum(log_density, HUGE)), jnp.hstack(factors)


def capture(log_density: Callable[..., Any], probe: Callable[..., Any] | None, shape: tuple) -> Integrand:
    """Traced afresh, so that a changed closure is seen."""

    def evaluate(point: Array) -> tuple[Array, Any]:
        value = jnp.asarray(log_density(point), dtype=float)
        if value.shape:
            raise InputError(f"log_density must return one number for one point, not an array of shape {value.shape}.")
        return value, jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype=float), probe(point) if probe else None)

    traced, (_, result) = jax.make_jaxpr(evaluate, return_shape=True)(jax.ShapeDtypeStruct(shape, float))
    return Integrand(list(traced.consts), _Formula(fingerprint(traced), traced.jaxpr, jax.tree.structure(result)))
