"""The parameter space: the user's natural values, and the free coordinates behind them."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.errors import InputError
from mlestat.inputs.constraints import Constrained
from mlestat.inputs.layout import Layout, Leaf, listing
from mlestat.inputs.starts import has_tracer, read_labels, read_limits, read_numbers, stand_in, wrap_leaves
from mlestat.inputs.transforms import Coupled, Interval
from mlestat.inputs.trees import flatten
from mlestat.numerics.arrays import EPSILON, Array, namespace, under_transformation

_MANY = 300  # coordinates, beyond which a sparse Jacobian is quicker


class _Group(NamedTuple):
    """Elements that one constraint ties together."""

    transform: Coupled
    elements: np.ndarray
    coordinates: slice


class Parameters:
    """`init` and `fixed`, checked. Coordinates come first for the lone elements, then for each group."""

    @classmethod
    def read(cls, init: Any, fixed: Mapping[str, Any] | None = None) -> "Parameters":
        """Traced values cannot be checked, so known ones stand in for them until the layout is settled."""
        if not under_transformation():
            return cls(init, fixed)
        outline, wrapped = wrap_leaves(init)[::2]
        unseen = (
            {name: value for name, value in fixed.items() if has_tracer(value)} if isinstance(fixed, Mapping) else {}
        )
        if not unseen and not has_tracer([wrapper.value for wrapper in wrapped]):
            return cls(init, fixed)
        known = outline.build([stand_in(wrapper) if has_tracer(wrapper.value) else wrapper for wrapper in wrapped])
        free = cls(known)
        positions = {name: free.layout.find(name, "fixed") for name in unseen}
        parameters = cls(known, {**(fixed or {}), **{name: free.values[at] for name, at in positions.items()}})
        start = jnp.concatenate([jnp.ravel(jnp.asarray(wrapper.value, float)) for wrapper in wrapped])
        parameters.start = parameters.unconstrain(start)
        for name, value in unseen.items():
            twins = parameters._twins[positions[name]]
            parameters.values = jnp.asarray(parameters.values).at[positions[name]].set(value).at[twins].set(value)
        return parameters

    def __init__(self, init: Any, fixed: Mapping[str, Any] | None = None) -> None:
        outline, names, wrapped = wrap_leaves(init)
        starts = [read_numbers(name, leaf.value) for name, leaf in zip(names, wrapped)]
        if not sum(start.size for start in starts):
            raise InputError("init holds no parameters. Give a number or an array for each.")
        described = [Leaf(name, s.shape, read_labels(w.value)) for name, s, w in zip(names, starts, wrapped)]
        self.layout, self._wrapped = Layout(outline, tuple(described)), wrapped
        start = np.concatenate([start.ravel() for start in starts])
        self.lower, self.upper = np.hstack([read_limits(leaf, w) for leaf, w in zip(described, wrapped)])

        self.values: Array = start.copy()
        self.held = np.zeros(start.size, bool)
        if fixed is not None:
            positions, numbers = self.layout.assign(fixed, "fixed")
            self.values[positions], self.held[positions] = numbers, True
        self._check_limits()

        lone = ~self.held
        for span, wrapper in zip(self.layout.spans, wrapped):
            lone[span] &= wrapper.coupling is None
        self._lone = np.flatnonzero(lone)
        self._interval = Interval(self.lower[lone], self.upper[lone])
        self._groups: list[_Group] = []
        self._twins = np.arange(start.size)  # each element's mirror image in a symmetric matrix
        self.size = self._lone.size
        for leaf, span, wrapper in zip(described, self.layout.spans, wrapped):
            if wrapper.coupling is not None:
                self._add_groups(leaf, span, wrapper.coupling, start)

        self.logarithmic = np.concatenate(
            [self._interval.logarithmic, *(group.transform.logarithmic() for group in self._groups)]
        )
        self.start = self.unconstrain(start)
        # Where each element comes from among the held values, the lone elements and the groups.
        self._source = np.arange(start.size)
        moving = np.concatenate([self._lone, *(group.elements for group in self._groups)])
        self._source[moving] = start.size + np.arange(moving.size)
        self._is_identity = self._lone.size == start.size and not self.logarithmic.any()

    @property
    def key(self) -> Hashable:
        """Equal for two spaces only if their coordinates mean the same."""
        arrays = (self.lower, self.upper, self.held, self.values[self.held])
        return *(array.tobytes() for array in arrays), *((g.transform, g.elements.tobytes()) for g in self._groups)

    def holding(self, positions: np.ndarray, values: np.ndarray) -> "Parameters":
        """The same space with more elements fixed."""
        names = self.layout.names
        fixed = {names[i]: self.values[i] for i in np.flatnonzero(self.held)}
        return Parameters(
            self.layout.outline.build(self._wrapped), fixed | {names[i]: v for i, v in zip(positions, values)}
        )

    def is_coupled(self, leaf: int) -> bool:
        return self._wrapped[leaf].coupling is not None

    def without(self, leaf: int) -> "Parameters":
        """The space in which one held number stands for a leaf."""
        wrapped, span = list(self._wrapped), self.layout.spans[leaf]
        wrapped[leaf], outside = Constrained(0.0), self.held.copy()
        outside[span] = False
        fixed = {self.layout.names[i]: self.values[i] for i in np.flatnonzero(outside)}
        return Parameters(self.layout.outline.build(wrapped), fixed | {self.layout.leaves[leaf].name: 0.0})

    def coordinates_with(self, span: slice, others: np.ndarray, own: np.ndarray) -> np.ndarray:
        """From the coordinates of the space without a leaf, and one for each element of that leaf."""
        at = np.searchsorted(self._lone, span.start)
        return np.concatenate([others[:at], own[~self.held[span]], others[at:]])

    def free_directions(self) -> np.ndarray:
        """A basis of the directions in which the natural values can move."""
        with jax.core.eval_context():
            return np.asarray(self.jacobian(np.zeros(self.size)))

    def coordinates_of(self, start: Any) -> np.ndarray:
        """Another start, given as a pytree like the first, with or without its wrappers."""
        _, names, leaves = flatten(start, "theta")
        given = {name: leaf.value if isinstance(leaf, Constrained) else leaf for name, leaf in zip(names, leaves)}
        if {name: np.shape(value) for name, value in given.items()} != {
            own.name: own.shape for own in self.layout.leaves
        }:
            raise InputError(f"Each of starts must have the names and shapes of init, but one is {start!r}.")
        wrapped = [replace(first, value=given[leaf.name]) for leaf, first in zip(self.layout.leaves, self._wrapped)]
        return self.unconstrain(Parameters(self.layout.outline.build(wrapped)).values)

    def away_from_edges(self, free: np.ndarray) -> np.ndarray:
        """A start near a point, but not so near an edge that a search could not leave it, or would meet rounding."""
        return np.clip(free, *(np.where(self.logarithmic, self.start + side * 5, side * np.inf) for side in (-1, 1)))

    def place(self, natural: np.ndarray) -> np.ndarray:
        """Coordinates near these values, or those of the start wherever the values have none."""
        try:
            free = self.unconstrain(natural)
        except np.linalg.LinAlgError:
            return self.start
        xp = namespace(free)
        return xp.where(xp.isfinite(free), free, self.start)

    def unconstrain(self, natural: Array) -> Array:
        groups = [group.transform.unconstrain(natural[group.elements]) for group in self._groups]
        return namespace(natural).concatenate([self._interval.unconstrain(natural[self._lone]), *groups])

    def natural(self, free: Array) -> Array:
        if self._is_identity:
            return free
        lone = self._interval.expand(free[: self._lone.size])[0]
        groups = [g.transform.constrain(free[g.coordinates], self.values[g.elements]) for g in self._groups]
        return namespace(free, self.values).concatenate([self.values, lone, *groups])[self._source]

    def jacobian(self, free: Array) -> Array:
        """The derivative of each element by each coordinate."""
        return np.eye(self.size) if self._is_identity else self.derivatives(free, np.zeros(self.values.size))[0]

    def push(self, free: Array, moves: Array) -> Array:
        """Moves of the coordinates, in columns, as moves of the elements."""
        if self.size > _MANY and namespace(free, moves) is np:
            return self.sparse_derivatives(free, np.zeros(self.values.size))[0] @ moves
        return self.jacobian(free) @ moves

    def derivatives(self, free: Array, gradient: Array) -> tuple[Array, Array]:
        """The Jacobian, and what the bending of the coordinates adds to a Hessian with this natural gradient."""
        xp = namespace(free, gradient)
        jacobians, curvatures = self._blocks(free, gradient, xp.diag)
        held = xp.zeros((self.values.size, 0))
        return _block_diagonal([held, *jacobians])[self._source], _block_diagonal(curvatures)

    def sparse_derivatives(self, free: np.ndarray, gradient: np.ndarray) -> tuple[Any, Any]:
        from scipy.sparse import block_diag, diags_array

        jacobians, curvatures = self._blocks(free, gradient, diags_array)
        held = np.zeros((self.values.size, 0))
        return block_diag([held, *jacobians], "csr")[self._source], block_diag(curvatures, "csr")

    def _blocks(self, free: Array, gradient: Array, diagonal: Any) -> tuple[list[Array], list[Array]]:
        xp = namespace(free, gradient)
        _, slope, bend = self._interval.expand(free[: self._lone.size])
        jacobians, curvatures = [diagonal(slope)], [diagonal(bend * gradient[self._lone])]
        for transform, elements, coordinates in self._groups:
            jacobian, curvature = transform.derivatives(free[coordinates], self.values[elements], gradient[elements])
            jacobians.append(xp.asarray(jacobian) * ~self.held[elements, None])
            curvatures.append(xp.asarray(curvature))
        return jacobians, curvatures

    def pull_back(self, free: Array, gradient: Array, hessian: Array) -> tuple[Array, Array]:
        """A gradient and Hessian on the natural scale, as those in the coordinates."""
        if self._is_identity:
            return gradient, hessian
        xp = namespace(free, gradient)
        if xp is np and not self._groups:  # the Jacobian is diagonal
            (_, slope, bend), own = self._interval.expand(free), gradient[self._lone]
            return own * slope, hessian[self._lone][:, self._lone] * slope * slope[:, None] + np.diag(own * bend)
        if self.held.any():  # a derivative may be infinite at a value that is held on an edge
            gradient, hessian = xp.where(self.held, 0, gradient), xp.where(self.held | self.held[:, None], 0, hessian)
        jacobian, curvature = self.derivatives(free, gradient)
        return gradient @ jacobian, jacobian.T @ hessian @ jacobian + curvature

    def resolution(self, free: np.ndarray) -> np.ndarray:
        """The smallest change of each coordinate that rounding does not swallow."""
        jacobian = np.abs(self.jacobian(free))
        needed = np.where(jacobian > 0, np.abs(self.natural(free))[:, None] / jacobian, np.inf).min(axis=0)
        return EPSILON * np.maximum(np.abs(free), needed)

    def on_edge(self, natural: np.ndarray) -> np.ndarray:
        """Which of the elements that are not held lie on the edge of their constraint."""
        edge = (natural == self.lower) | (natural == self.upper)
        for group in self._groups:
            edge[group.elements] = group.transform.on_edge(natural[group.elements])
        return edge & ~self.held

    def tangent_projection(self) -> np.ndarray:
        """Removes from a natural gradient the part that would leave a simplex or break a symmetry."""
        projection = np.eye(self.values.size)
        for transform, elements, _ in self._groups:
            unheld = type(transform)((False,) * transform.size)
            origin = np.zeros(unheld.logarithmic().size)
            with jax.core.eval_context():
                jacobian = np.asarray(unheld.derivatives(origin, *np.zeros((2, transform.size)))[0])
            projection[np.ix_(elements, elements)] = jacobian @ np.linalg.pinv(jacobian)
        return projection

    def _check_limits(self) -> None:
        inside = (self.lower < self.values) & (self.values < self.upper)
        closed = (self.lower <= self.values) & (self.values <= self.upper)
        for position in np.flatnonzero(~np.where(self.held, closed, inside))[:1]:
            name, value = self.layout.names[position], self.values[position]
            limits = f"{self.lower[position]:g} and {self.upper[position]:g}"
            if self.held[position]:
                raise InputError(f"{name} is fixed at {value:g}, outside its limits of {limits}.")
            if not np.isfinite(value):
                raise InputError(f"The start of {name} is {value:g}. Give it a finite start.")
            raise InputError(f"The start of {name} is {value:g}, but must lie strictly between {limits}.")

    def _add_groups(self, leaf: Leaf, span: slice, coupling: type[Coupled], start: np.ndarray) -> None:
        own = leaf.shape[-coupling.axes :]
        if len(own) < coupling.axes or len(set(own)) > 1 or 0 in own:
            kind = "a vector" if coupling.axes == 1 else "a square matrix"
            raise InputError(f"{leaf.name} must be {kind} to be {coupling.requirement}; its shape is {leaf.shape}.")
        for elements in np.arange(span.start, span.stop).reshape(-1, math.prod(own)):
            self._twins[elements] = elements.reshape(own).T.ravel()
            self._mirror_held(elements, self._twins[elements])
            transform = coupling(tuple(self.held[elements].tolist()))
            if not transform.contains(start[elements]):
                shown = start[elements].reshape(own).tolist()
                raise InputError(f"The start of {leaf.name} must be {coupling.requirement}, but is {shown}.")
            if any(transform.held) and not transform.admits(self.values[elements]):
                names = listing([self.layout.names[i] for i in elements if self.held[i]])
                raise InputError(f"With {names} fixed as given, {leaf.name} cannot be {coupling.requirement}.")
            self.lower[elements], self.upper[elements] = transform.limits()
            count = transform.logarithmic().size
            self._groups.append(_Group(transform, elements, slice(self.size, self.size + count)))
            self.size += count
            if not count:  # such as the last share of a simplex
                self.values[elements] = transform.constrain(np.zeros(0), self.values[elements])
                self.held[elements] = True

    def _mirror_held(self, elements: np.ndarray, mirrored: np.ndarray) -> None:
        """Holding one element of a symmetric matrix holds its twin."""
        held = self.held[elements]
        for position in elements[held & self.held[mirrored] & (self.values[elements] != self.values[mirrored])]:
            raise InputError(f"{self.layout.names[position]} and its mirror image are fixed at different values.")
        self.values[mirrored[held]], self.held[mirrored[held]] = self.values[elements[held]], True


def _block_diagonal(blocks: list[Array]) -> Array:
    if len(blocks) == 1:
        return blocks[0]
    xp, width, rows, left = namespace(*blocks), sum(block.shape[1] for block in blocks), [], 0
    for block in blocks:
        height, own = block.shape
        rows.append(xp.concatenate([xp.zeros((height, left)), block, xp.zeros((height, width - left - own))], axis=1))
        left += own
    return xp.concatenate(rows)
