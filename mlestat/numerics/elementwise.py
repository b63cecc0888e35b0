"""Small tools shared by the special functions."""

import reprlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from mlestat.errors import InputError
from mlestat.numerics.arrays import namespace


def as_float(value: Any, name: str = "An argument") -> Array:
    """Left alone, JAX takes the logarithm of an int32 in float32. A cast alone would take dates and complex numbers."""
    with suppress(TypeError, ValueError):
        array = namespace(*jax.tree.leaves(value)).asarray(value)
        if value is not None and array.dtype.kind not in "SUTMmc":
            return jnp.asarray(array, dtype=float)
    raise InputError(f"{name} must hold real numbers, not {reprlib.repr(value)}.")


def horner(coefficients: Iterable[float], x: Array) -> Array:
    """The polynomial with these coefficients, constant term first, as straight-line arithmetic."""
    *rest, leading = map(float, coefficients)
    total = jnp.full_like(x, leading)
    for coefficient in reversed(rest):
        total = total * x + coefficient
    return total


def polynomial(coefficients: Sequence[float]) -> Callable[[Array], Array]:
    """`horner` as a single step. Differentiated term by term under a guard, it takes half a minute to compile."""
    slope = cache(lambda: polynomial([power * c for power, c in enumerate(coefficients)][1:] or [0.0]))
    return with_partials(lambda x: slope()(x))(lambda x: horner(coefficients, x))


def with_partials(*partials: Callable[..., Array]) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """Give an elementwise function its derivatives, one function of the same arguments for each argument.

    Arguments that are not being differentiated cost nothing, and an infinite slope in one does no harm.
    """

    def decorate(function: Callable[..., Array]) -> Callable[..., Array]:
        @jax.custom_jvp
        @jax.jit
        @wraps(function)
        def differentiable(*arguments: Array) -> Array:
            # Without the barrier XLA copies the arithmetic into every entry of a Hessian that uses it.
            return lax.optimization_barrier(function(*arguments))

        def rule(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
            value = differentiable(*primals)
            terms = [
                partial(*primals) * tangent
                for partial, tangent in zip(partials, tangents)
                if not isinstance(tangent, SymbolicZero)
            ]
            return value, sum(terms, jnp.zeros_like(value))

        differentiable.defjvp(rule, symbolic_zeros=True)
        return differentiable

    return decorate
