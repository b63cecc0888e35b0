"""Functions that read single elements of large tables of parameters, as in `alpha[row["group"]]`.

Each table becomes a constant, and each lookup gains a shift of zero. A row's derivative in the shift is its
derivative in the element that it reads, so sums over each level's rows give all that the tables need.
"""

from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.engine import kernels
from mlestat.engine.centring import cancels, centred
from mlestat.engine.graph import BOTH, PARAMETERS, Graph, Node, ancestry, evaluate
from mlestat.engine.ranges import LOOKUP
from mlestat.engine.rows import RowFunction
from mlestat.engine.vectors import RowVectors
from mlestat.numerics.arrays import Array

SMALL_TABLE = 50  # up to this, a dense Hessian is as quick as sums by level


def is_lookup(node: Node) -> bool:
    """Whether the node takes elements from a table of the parameters, at places that the row alone decides."""
    if node.name == "gather":  # as from jnp.take, which may also fill in a number that is not from the table
        if node.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
            return False
    elif node.name != LOOKUP:
        return False
    table, *places = node.inputs
    return node.depends == BOTH and table.depends == PARAMETERS and not any(i.depends & PARAMETERS for i in places)


def find_tables(graph: Graph) -> dict[int, list[Node]]:
    """By position, the large leaves that are used through lookups of one element alone, with those lookups."""
    nodes = ancestry([graph.output])
    users = {
        position: [node for node in nodes if leaf in node.inputs]
        for position, leaf in enumerate(graph.leaves)
        if leaf.size > SMALL_TABLE
    }
    return {i: own for i, own in users.items() if own and all(is_lookup(node) and node.size == 1 for node in own)}


class Lookups:
    """Rows are differentiated in the elements outside the tables, and then in one shift for each lookup."""

    def __init__(self, function: RowFunction) -> None:
        graph = function.program.graph
        tables = find_tables(graph)
        self.size = sum(leaf.size for leaf in graph.leaves)
        numbers = np.split(np.arange(self.size), np.cumsum([leaf.size for leaf in graph.leaves])[:-1])
        self._numbers = [numbers[i].reshape(graph.leaves[i].shape) for i in tables]
        self.others = np.concatenate([np.zeros(0, int), *(own for i, own in enumerate(numbers) if i not in tables)])
        self.leaves = [i for i, lookups in tables.items() for _ in lookups]  # the one that each lookup reads
        self._firsts = [numbers[i][0] for i in self.leaves]
        self.function = function.using(function.program.variant(_with_shifts))

    @cached_property
    def positions(self) -> np.ndarray:
        """For each lookup and each kept row, the element that is read. Out of range, the value is NaN anyway."""
        function, point = self.at(np.zeros(self.size))
        found = function.collect(_all_positions, point).T
        return np.ascontiguousarray(np.fmax(found, np.array(self._firsts)[:, None]), np.intp)

    @cached_property
    def factors(self) -> np.ndarray:
        data = self.function.data
        return np.ones(data.rows) * data.factors

    def at(self, natural: np.ndarray, rows: np.ndarray | None = None) -> tuple[RowFunction, np.ndarray]:
        """The function with these tables, on all kept rows or some of them, and the point at which to take it."""
        function = self.function if rows is None else self.function.on(self.function.data.only(rows))
        tables = [part for numbers in self._numbers for part in (natural[numbers], numbers.astype(float))]
        return function.variant(_unchanged, *tables), np.append(natural[self.others], np.zeros(len(self.leaves)))

    def hessian(self, natural: np.ndarray) -> tuple[Array, Array, Array]:
        """The totals, the gradient and the Hessian. Any guard that these need is kept for the other kernels."""
        function, point = self.at(natural)
        totals, gradient, hessian, sizes = function.derivatives(kernels.hessian, point)
        if cancels(hessian, sizes):
            self.function.program = self.function.program.variant(centred)
            return self.hessian(natural)
        if function.program.caution > self.function.program.caution:
            self.function.program = function.program
        return totals, gradient, hessian

    def derivatives(self, natural: np.ndarray, slots: np.ndarray, apart: int | None = None) -> tuple[Array, ...]:
        """The totals, and the gradient and Hessian with each element at its slot.

        The table of the lookup `apart` is left out. Its first, second and cross derivatives follow, for each element.
        """
        size, plain, dense = slots[-1] + 1, self.others.size, slots[self.others]
        totals, slope, curvature = self.hessian(natural)
        gradient, hessian = np.zeros(size), np.zeros((size, size))
        gradient[dense], hessian[np.ix_(dense, dense)] = slope[:plain], curvature[:plain, :plain]
        count = slots.size - size + (apart is not None)
        sums, cross = np.zeros((count, slope.size + 1)), np.zeros((count, size))
        function, point = self.at(natural)
        for rows, block in _numbered(function.each(_across_shifts, point)):
            factors = self.factors[rows]
            places = {i: slots[self.positions[i, rows]] for i in range(len(self.leaves)) if i != apart}
            for i, own in places.items():
                summed = level_sums(own, size, factors, block[:, i])
                gradient += summed[:, -1]
                hessian[:, dense] += summed[:, :plain]
                hessian[dense] += summed[:, :plain].T
                for j, other in places.items():
                    np.add.at(hessian.ravel(), own * size + other, factors * block[:, i, plain + j])
            if apart is not None:
                levels = self.positions[apart, rows] - self._firsts[apart]
                sums += level_sums(levels, count, factors, block[:, apart])
                for i, own in places.items():
                    np.add.at(cross.ravel(), levels * size + own, factors * block[:, i, plain + apart])
        cross[:, dense] = sums[:, :plain]
        return totals, gradient, hessian, sums[:, -1], sums[:, plain + (apart or 0)], cross

    def hessian_along(self, natural: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """As `kernels.hessian_along`, for directions with a row for every element."""
        function, point = self.at(natural)
        return function.sum(_hessian_along, point, self.others, jnp.asarray(directions))

    def scores(self, natural: np.ndarray, directions: np.ndarray) -> RowVectors:
        function, point = self.at(natural)
        return RowVectors(function, _scores, (point, self.others, jnp.asarray(directions)))

    def in_shift(
        self, natural: np.ndarray, lookup: int, rows: np.ndarray | None = None
    ) -> Iterator[tuple[slice, Array]]:
        """Each row's value, its first two derivatives in one lookup, and its absolute value."""
        function, point = self.at(natural, rows)
        return _numbered(function.each(_in_shift(lookup), point))


def level_sums(levels: np.ndarray, count: int, factors: np.ndarray, block: np.ndarray) -> np.ndarray:
    """The weighted sum of each level's rows. A sparse product is several times quicker than a scatter."""
    from scipy.sparse import csc_array

    return csc_array((factors, levels, np.arange(levels.size + 1)), shape=(count, levels.size)) @ block


def _numbered(blocks: Iterator[Array]) -> Iterator[tuple[slice, Array]]:
    start = 0
    for block in blocks:
        yield slice(start, start := start + len(block)), block


def _unchanged(graph: Graph) -> Graph:
    return graph


def _with_shifts(graph: Graph) -> Graph:
    """Each table gives way to two constants: its values, and its elements' positions among the parameters."""
    tables, constants, shifts, shifted = find_tables(graph), list(graph.constants), [], {}
    rebuild = lambda node, inputs: Node(
        node.name, node.function, inputs, node.shape, node.dtype, 0, node.params, node.work
    )
    for position, lookups in tables.items():
        sources = [Node("input", None, (), graph.leaves[position].shape, float) for _ in range(2)]
        constants += sources
        for lookup in lookups:
            value, place = (rebuild(lookup, (source, *lookup.inputs[1:])) for source in sources)
            shifts.append(Node("shift", None, (), lookup.shape, float, PARAMETERS, {"position": place}))
            shifted[lookup] = Node("add", jnp.add, (value, shifts[-1]), lookup.shape, float)
    for node in ancestry([graph.output]):
        if node not in shifted and any(source in shifted for source in node.inputs):
            shifted[node] = rebuild(node, tuple(shifted.get(source, source) for source in node.inputs))
    leaves = [leaf for position, leaf in enumerate(graph.leaves) if position not in tables]
    return Graph(constants, [*leaves, *shifts], graph.columns, shifted.get(graph.output, graph.output))


def _shifts(graph: Graph) -> list[Node]:
    return [leaf for leaf in graph.leaves if leaf.name == "shift"]


def _positions(rows: kernels.Rows, point: Array, row: list[Array]) -> Array:
    places = [shift.params["position"] for shift in _shifts(rows.graph)]
    return jnp.concatenate([place.ravel() for place in evaluate(places, rows.graph.given(rows.constants, point, row))])


def _all_positions(rows: kernels.Rows, point: Array) -> Array:
    return rows.each(partial(_positions, rows, point))


def _own_directions(rows: kernels.Rows, point: Array, row: list[Array], others: Array, directions: Array) -> Array:
    return jnp.vstack([directions[others], directions[jnp.nan_to_num(_positions(rows, point, row)).astype(int)]])


def _second(rows: kernels.Rows, row: list[Array], point: Array, directions: Array) -> tuple[Array, Array, Array]:
    """One row's gradient, its Hessian times each row of `directions`, and its value."""
    gradient = rows.mode.jacobian(lambda at: (rows.at(at, row),) * 2, has_aux=True)
    return rows.mode.along(gradient, point, directions)


def _across_shifts(rows: kernels.Rows, point: Array) -> Array:
    """For each row and lookup, the second derivatives with all elements and shifts, and then the first one."""
    count = len(_shifts(rows.graph))

    def of_row(row: list[Array]) -> Array:
        gradient, products, _ = _second(rows, row, point, np.eye(count, point.size, point.size - count))
        return jnp.hstack([products, gradient[-count:, None]])

    return rows.each(of_row)


@cache
def _in_shift(lookup: int) -> Callable[..., Array]:
    def kernel(rows: kernels.Rows, point: Array) -> Array:
        node = _shifts(rows.graph)[lookup]

        def of_row(row: list[Array]) -> Array:
            both = lambda shift: (rows.at(point, row, {node: shift.reshape(node.shape)}),) * 2
            slope, bend, value = rows.mode.along(rows.mode.jacobian(both, has_aux=True), jnp.zeros(()), jnp.ones(1))
            return jnp.stack([value, slope, bend[0], jnp.abs(value)])

        return rows.each(of_row)

    return kernel


def _scores(rows: kernels.Rows, point: Array, others: Array, directions: Array) -> Array:
    def of_row(row: list[Array]) -> Array:
        gradient = rows.mode.jacobian(partial(rows.at, row=row))(point)
        own = _own_directions(rows, point, row, others[:0], directions)
        return gradient[: others.size] @ directions[others] + gradient[others.size :] @ own

    return rows.each(of_row)


def _hessian_along(rows: kernels.Rows, point: Array, others: Array, directions: Array) -> Array:
    own = rows.each(lambda row: _own_directions(rows, point, row, others, directions))
    products = rows.each(lambda row, own: _second(rows, row, point, own.T)[1], own)
    return jnp.einsum("n,nak,nkb->ab", rows.weights, products, own)
