"""What is computed on one tile of rows. Each kernel is a pure function, compiled by its `Program`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp

from mlestat.engine.graph import Node, derive
from mlestat.engine.lifted import Lifted
from mlestat.engine.tile import MIXED, Rows
from mlestat.numerics.arrays import Array


def values(rows: Rows, parameters: Array) -> Array:
    return rows.each(partial(rows.at, parameters))


def sizes(rows: Rows, parameters: Array, _: Array) -> Array:
    """Each row's absolute value, as a vector of one."""
    return jnp.abs(values(rows, parameters)).reshape(rows.weights.size, -1).sum(axis=1, keepdims=True)


def total(rows: Rows, parameters: Array) -> Array:
    return jnp.tensordot(rows.weights, values(rows, parameters), 1)


def gradient(rows: Rows, parameters: Array) -> Array:
    """Without the value, so that the compiler drops the terms that depend on the data alone."""
    return rows.mode.jacobian(partial(total, rows))(parameters)


def gradients(rows: Rows, parameters: Array) -> Array:
    return rows.each(lambda row: rows.mode.jacobian(partial(rows.at, row=row))(parameters))


def scores(rows: Rows, parameters: Array, directions: Array) -> Array:
    """Each row's derivative along each column of `directions`."""
    return gradients(rows, parameters) @ directions


def projected(rows: Rows, parameters: Array, directions: Array) -> Array:
    """Each row's vector of values, along each column of `directions`."""
    return values(rows, parameters).reshape(rows.weights.size, -1) @ directions


@cache
def moments_of(kernel: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    """A kernel that sums another's row vectors, and their outer products with a given power of the weights."""

    def moments(rows: Rows, power: Array, centre: Array, *arguments: Array) -> tuple[Array, Array]:
        vectors = kernel(rows, *arguments) - centre
        squared = rows.weights**2 / jnp.where(rows.frequencies > 0, rows.frequencies, 1)
        weighted = vectors * jnp.where(power == 2, squared, rows.weights)[:, None]
        # XLA's matrix product is half as quick if it has to transpose by itself.
        return rows.weights @ vectors, jax.lax.optimization_barrier(vectors.T) @ weighted

    return moments


def hessian_times(rows: Rows, parameters: Array, directions: Array) -> tuple[Array, Array, Array]:
    """The totals, the gradient, and the Hessian times each row of `directions`."""
    differentiate = rows.mode.jacobian(lambda at: rows.totals(values(rows, at)), has_aux=True)
    slope, products, totals = rows.mode.along(differentiate, parameters, directions)
    return totals, slope, products


def hessian_along(rows: Rows, parameters: Array, directions: Array) -> tuple[Array, Array, Array]:
    """The totals, the gradient, and the Hessian in the basis of the columns of `directions`.

    Each row is differentiated along the directions themselves, so what nearly cancels does so before it is
    squared. That keeps twice the digits that transforming a finished Hessian would.
    """
    totals, slope, products = hessian_times(rows, parameters, directions.T)
    return totals, slope, products @ directions


def hessian(rows: Rows, parameters: Array) -> tuple[Array, Array, Array, Array]:
    """The totals, the gradient, the Hessian, and the size of the terms that may have cancelled on its diagonal."""
    if rows.mode != MIXED or rows.graph.is_centred:
        return *hessian_along(rows, parameters, jnp.eye(parameters.size)), jnp.zeros(())
    lifted = Lifted(rows, parameters)
    totals, slope, curvature, sizes = lifted.second_derivatives()
    matrix = lifted.pull_columns(lifted.pull_columns(curvature)) + jax.jacfwd(lifted.pull)(parameters, slope)
    if lifted.structure.may_cancel(parameters.size):
        sizes = jnp.sum(sizes[:, None] * lifted.pull_columns(jnp.eye(slope.size)) ** 2, axis=0)
    else:
        sizes = jnp.zeros(())
    return totals, lifted.pull(parameters, slope), matrix, sizes


def hessians(rows: Rows, points: Array) -> tuple[Array, ...]:
    return jax.vmap(partial(hessian, rows._replace(are_shared=True)))(points)


def jacobian(rows: Rows, parameters: Array) -> tuple[Array, Array]:
    """The total of a vector of values, and its derivative by the parameters."""
    if rows.mode != MIXED:
        both = lambda at: (total(rows, at).ravel(),) * 2
        return rows.mode.jacobian(both, has_aux=True)(parameters)[::-1]
    lifted = Lifted(rows, parameters)
    sums, slopes = lifted.first_derivatives()
    return sums, lifted.pull_columns(slopes)


def combined_hessian(rows: Rows, parameters: Array, multipliers: Array) -> tuple[Array, ...]:
    """`hessian`, for a linear combination of a vector of values."""
    return hessian(_combine(rows, multipliers), parameters)


def values_and_combined_scores(rows: Rows, parameters: Array, multipliers: Array, directions: Array) -> Array:
    """Each row's values and the gradient of their combination, end to end, along each column of `directions`."""
    own = values(rows, parameters).reshape(rows.weights.size, -1)
    return jnp.hstack([own, scores(_combine(rows, multipliers), parameters, jnp.eye(parameters.size))]) @ directions


def _combine(rows: Rows, multipliers: Array) -> Rows:
    graph, factors = rows.graph, Node("input", None, (), multipliers.shape, float)
    output = derive(lambda values, factors: jnp.sum(values * factors), graph.output, factors, shape=())
    graph = replace(graph, constants=[*graph.constants, factors], output=output)
    return rows._replace(graph=graph, constants=[*rows.constants, multipliers])
