"""What is computed on one block of rows. Each kernel is a pure function, compiled by its `Program`."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mlestat.engine.graph import Graph, Node, evaluate, split
from mlestat.engine.structure import Structure, Term, find_structure
from mlestat.numerics.arrays import Array


class Mode(NamedTuple):
    """How first and second derivatives are taken. A while loop allows only forward mode, `custom_vjp` only reverse."""

    first: str
    second: str

    def jacobian(self, function: Callable[[Any], Any], has_aux: bool = False) -> Callable[[Any], Any]:
        return (jax.jacrev if self.first == "reverse" else jax.jacfwd)(function, has_aux=has_aux)

    def along(self, gradient: Callable[[Array], Any], point: Array, directions: Array) -> tuple[Array, Array, Any]:
        """A gradient, the Hessian times each row of `directions`, and the gradient's auxiliary result."""
        if self.second == "forward":
            push = lambda direction: jax.jvp(gradient, (point,), (direction,), has_aux=True)
            return jax.vmap(push, out_axes=(None, 0, None))(directions)
        value, pull, extra = jax.vjp(gradient, point, has_aux=True)
        return value, jax.vmap(pull)(directions)[0], extra


MIXED, FORWARD, REVERSE = Mode("reverse", "forward"), Mode("forward", "forward"), Mode("reverse", "reverse")


class Rows(NamedTuple):
    """A function on one block. Rows that only fill the block up have a weight of zero."""

    graph: Graph
    mode: Mode
    constants: Sequence[Array]
    columns: Sequence[Array]
    frequencies: Array
    weights: Array  # frequencies times sampling weights

    def each(self, function: Callable[..., Any], *batched: Any) -> Any:
        return jax.vmap(function, axis_size=self.weights.size)(self.columns, *batched)

    def at(self, parameters: Array, row: Sequence[Array], known: dict[Node, Array] | None = None) -> Array:
        return evaluate([self.graph.output], self.graph.given(self.constants, parameters, row) | (known or {}))[0]

    def totals(self, values: Array) -> tuple[Array, Array]:
        """The weighted sum; and again, beside the sum of absolute values, which sets the size of rounding errors."""
        total = self.weights @ values
        return total, jnp.stack([total, self.weights @ jnp.abs(values)])


def values(rows: Rows, parameters: Array) -> Array:
    return rows.each(partial(rows.at, parameters))


def total(rows: Rows, parameters: Array) -> Array:
    return jnp.tensordot(rows.weights, values(rows, parameters), 1)


def gradient(rows: Rows, parameters: Array) -> Array:
    """Without the value, so that the compiler drops the terms that depend on the data alone."""
    return rows.mode.jacobian(partial(total, rows))(parameters)


def scores(rows: Rows, parameters: Array, directions: Array) -> Array:
    """Each row's derivative along each column of `directions`."""
    return rows.each(lambda row: rows.mode.jacobian(partial(rows.at, row=row))(parameters)) @ directions


@cache
def moments_of(kernel: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    """A kernel that sums another's row vectors, and their outer products with a given power of the weights."""

    def moments(rows: Rows, power: Array, centre: Array, *arguments: Array) -> tuple[Array, Array]:
        vectors = kernel(rows, *arguments) - centre
        squared = rows.weights**2 / jnp.maximum(rows.frequencies, 1)
        return rows.weights @ vectors, (vectors * jnp.where(power == 2, squared, rows.weights)[:, None]).T @ vectors

    return moments


def hessian_along(rows: Rows, parameters: Array, directions: Array) -> tuple[Array, Array, Array]:
    """The totals, the gradient, and the Hessian in the basis of the columns of `directions`.

    Each row is differentiated along the directions themselves, so what nearly cancels does so before it is
    squared. That keeps twice the digits that transforming a finished Hessian would.
    """
    differentiate = rows.mode.jacobian(lambda at: rows.totals(values(rows, at)), has_aux=True)
    slope, products, totals = rows.mode.along(differentiate, parameters, directions.T)
    return totals, slope, products @ directions


def hessian(rows: Rows, parameters: Array) -> tuple[Array, Array, Array]:
    """The totals, the gradient and the Hessian."""
    graph = rows.graph
    if rows.mode != MIXED:
        return hessian_along(rows, parameters, jnp.eye(parameters.size))
    structure = find_structure(graph)
    lifted = [*(index.term.coefficients for index in structure.indices), *structure.scalars]
    totals, slope, curvature = _lifted_derivatives(rows, parameters, structure)

    def lift(parameters: Array) -> Array:
        parts = evaluate(lifted, graph.given(rows.constants, parameters))
        return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, parts)])

    def pull(parameters: Array, cotangent: Array) -> Array:
        return jax.vjp(lift, parameters)[1](cotangent)[0]

    pull_columns = jax.vmap(partial(pull, parameters), in_axes=1)
    bending = jax.jacfwd(pull)(parameters, slope)
    return totals, pull(parameters, slope), pull_columns(pull_columns(curvature)) + bending


def _lifted_derivatives(rows: Rows, parameters: Array, structure: Structure) -> tuple[Array, Array, Array]:
    """The totals, with the gradient and Hessian in the indices' coefficients and the scalars."""
    given = partial(rows.graph.given, rows.constants, parameters)
    nodes, terms = [index.node for index in structure.indices], [index.term for index in structure.indices]
    indices = rows.each(lambda row: evaluate(nodes, given(row)))
    designs = rows.each(lambda row: evaluate([term.design for term in terms], given(row)))
    scalars = evaluate(structure.scalars, given())

    def core(indices: list[Array], scalars: list[Array]) -> tuple[Array, Array]:
        def one(row: Sequence[Array], own: list[Array]) -> Array:
            return rows.at(parameters, row, dict(zip([*nodes, *structure.scalars], [*own, *scalars])))

        return rows.totals(rows.each(one, indices))

    def slopes(shift: Array) -> tuple[tuple[list[Array], Array], Array]:
        """Moving an index of all rows at once gives every row's curvature in it, since rows do not interact."""
        moved = [value + step for value, step in zip([*indices, *scalars], split(shift, [*nodes, *structure.scalars]))]
        (by_index, by_scalar), totals = jax.grad(core, (0, 1), has_aux=True)(moved[: len(nodes)], moved[len(nodes) :])
        return (by_index, jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, by_scalar)])), totals

    count = structure.directions
    (by_index, by_scalar), (within, among_scalars), totals = MIXED.along(slopes, jnp.zeros(count), jnp.eye(count))
    first_scalar = count - by_scalar.size
    slope, upper, start = [], {}, 0
    for j, (term, design) in enumerate(zip(terms, designs)):
        slope.append(_contract(design, by_index[j][None], term)[:, 0])
        for i in range(j + 1):
            curvature = within[i][start : start + nodes[j].size]
            upper[i, j] = _cross(designs[i], curvature, design, terms[i], term)
        upper[j, len(terms)] = _contract(design, within[j][first_scalar:], term)
        start += nodes[j].size
    upper[len(terms), len(terms)] = among_scalars[first_scalar:]
    sides = range(len(terms) + 1)
    curvature = jnp.block([[upper[i, j] if i <= j else upper[j, i].T for j in sides] for i in sides])
    return totals, jnp.concatenate([*slope, by_scalar]), curvature


def _contract(design: Array, slopes: Array, term: Term) -> Array:
    """X'G: several sets of per-row slopes in an index, as columns of slopes in its coefficients."""
    slopes = slopes.reshape(len(slopes), len(design), *term.extent)
    return jnp.einsum("nbmc,snbmk->bcks", design, slopes).reshape(term.coefficients.size, len(slopes))


def _cross(left: Array, curvature: Array, right: Array, left_term: Term, right_term: Term) -> Array:
    """X'WZ, where W holds each row's second derivatives between two indices."""
    curvature = curvature.reshape(*right_term.extent, len(left), *left_term.extent)
    # In (row, batch, m, k) of the left index, then (batch, m, c, k) of the right one.
    weighted = curvature.transpose(3, 4, 5, 6, 0, 1, 2)[..., None, :] * right[:, None, None, None, ..., None]
    block = jnp.einsum("nbmc,nbmkBCK->bckBCK", left, weighted.sum(axis=5))
    return block.reshape(left_term.coefficients.size, right_term.coefficients.size)
