"""Derivatives of functions with so many parameters that only vectors of that length may be formed."""

from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import jax
import numpy as np

from mlestat.engine import kernels
from mlestat.engine.blocks import Blocks, Cost, cut
from mlestat.engine.graph import DATA, PARAMETERS, Graph, Node, ancestry
from mlestat.engine.rows import RowFunction
from mlestat.engine.sums import VectorSum
from mlestat.engine.tile import REVERSE
from mlestat.numerics.arrays import Array


def in_long_tiles(function: RowFunction) -> RowFunction:
    """The function on tiles sized for one derivative, where a Hessian in all parameters would leave a few rows."""
    return _InLongTiles(function.traced._replace(program=function.program), function.data)


class _InLongTiles(RowFunction):
    is_small = True  # so that it is not searched for features, of which there would be too many

    @cached_property
    def blocks(self) -> Blocks:
        graph = self.program.graph
        width = max(sum(node.size for node in graph.columns.values()), 1)
        widest = max((node.size for node in ancestry([graph.output]) if node.depends & DATA), default=1)
        held, fixed = width + widest, 4 * sum(leaf.size for leaf in graph.leaves)
        return cut(self.data, list(graph.columns), Cost(width, held, 16 + held // 16, fixed))


def slopes(rows: kernels.Rows, parameters: Array, directions: Array) -> Array:
    """As `kernels.scores`, in forward mode, which needs no gradient for each row."""
    push = lambda direction: jax.jvp(partial(kernels.values, rows), (parameters,), (direction,))[1]
    return jax.vmap(push, 1, 1)(directions)


class WideSum(VectorSum):
    """A few values of many parameters, differentiated in reverse."""

    def first(self, natural: Array) -> tuple[Array, Array]:
        return in_long_tiles(self.function).derivatives(_reverse_jacobian, natural)


def without_leaf(function: RowFunction, leaf: int) -> RowFunction | None:
    """The function of a vector in which one element stands for a leaf, or None if it reads that leaf."""
    graph = function.program.graph
    if graph.leaves[leaf] in ancestry([graph.output]):
        return None
    return function.using(function.program.variant(_shrinking(leaf)))


def _reverse_jacobian(rows: kernels.Rows, parameters: Array) -> tuple[Array, Array]:
    return kernels.jacobian(rows._replace(mode=REVERSE), parameters)


@cache
def _shrinking(leaf: int) -> Any:
    def shrink(graph: Graph) -> Graph:
        single = Node("input", None, (), (), np.dtype(float), PARAMETERS)
        return replace(graph, leaves=[*graph.leaves[:leaf], single, *graph.leaves[leaf + 1 :]])

    return shrink
