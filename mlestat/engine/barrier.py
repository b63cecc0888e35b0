"""Adds a logarithmic barrier wherever a small change of the parameters would make a row impossible."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp

from mlestat.engine.graph import PARAMETERS, Graph, Node, ancestry, derive, evaluate
from mlestat.numerics.arrays import Array

_COMPARISONS = ("lt", "le", "gt", "ge")
# The argument of each of these that must stay above a limit, and the limit.
_DOMAINS = {"log": (0, 0), "log1p": (0, -1), "sqrt": (0, 0), "pow": (0, 0), "xlogy": (1, 0), "xlog1py": (1, -1)}
IMPOSSIBLE = 1e5  # a fall this deep is someone's stand-in for minus infinity
_MOST_EDGES = 32


def with_barrier(graph: Graph) -> Graph:
    """The graph gains a last constant, the barrier's weight."""
    weight = Node("input", None, (), (), float)
    inputs = [*graph.constants, *graph.leaves, *graph.columns.values()]
    terms: list[Node] = []
    for node in ancestry([graph.output]):
        if len(terms) < _MOST_EDGES and (edge := _edge(node)) is not None:
            margin, crossed = edge
            beyond = derive(_evaluator(graph.output, [*inputs, node]), *inputs, crossed, shape=())
            terms.append(derive(_log_distance, margin, graph.output, beyond, shape=()))
    output = derive(lambda value, weight, *terms: value + weight * sum(terms), graph.output, weight, *terms, shape=())
    return replace(graph, constants=[*graph.constants, weight], output=output)


def _edge(node: Node) -> tuple[Node, Node] | None:
    """The signed distance from the point at which a step changes its nature, and its result beyond that point."""
    if node.name in _COMPARISONS and node.depends & PARAMETERS and node.inputs[0].is_real:
        flipped = Node("derived", jnp.logical_not, (node,), node.shape, bool)
        for side, other in (node.inputs, node.inputs[::-1]):
            if side.name == "abs":  # two edges, with no kink halfway between them
                return derive(
                    lambda x, limit: (limit - x) * (limit + x), *side.inputs, other, shape=node.shape
                ), flipped
        return derive(jnp.subtract, *node.inputs, shape=node.shape), flipped
    if node.name in _DOMAINS:
        position, limit = _DOMAINS[node.name]
        argument = node.inputs[position]
        if argument.depends & PARAMETERS and argument.is_real:
            undefined = derive(lambda: jnp.full(node.shape, jnp.nan), shape=node.shape)
            return derive(lambda value: value - limit, argument, shape=argument.shape), undefined
    return None


def _evaluator(output: Node, known: list[Node]) -> Callable[..., Array]:
    return lambda *values: evaluate([output], dict(zip(known, jax.lax.stop_gradient(values))))[0]


def _log_distance(margin: Array, value: Array, beyond: Array) -> Array:
    is_edge = ~(beyond > value - IMPOSSIBLE) & jnp.isfinite(margin) & (margin != 0)
    return jnp.sum(jnp.log(jnp.abs(jnp.where(is_edge, margin, 1.0))))
