"""Pytrees that keep the order in which the user wrote a dict, where JAX would sort the keys."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

_PLAIN = np.generic | int | float | str


@dataclass(frozen=True)
class Outline:
    """The containers of a pytree, without its leaves."""

    container: Any = None  # a dict's keys, one level of a treedef, or None for a leaf
    children: tuple["Outline", ...] = ()

    def build(self, leaves: Sequence[Any]) -> Any:
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> Any:
        if self.container is None:
            return next(leaves)
        children = [child._build(leaves) for child in self.children]
        if isinstance(self.container, tuple):
            return dict(zip(self.container, children))
        return self.container.unflatten(children)


def flatten(tree: Any, root: str) -> tuple[Outline, list[str], list[Any]]:
    """The outline, and each leaf with its name: `outer.inner`, `pair[0]`, or `root` where it has none."""
    found: list[tuple[str, Any]] = []
    outline = _visit(tree, "", root, found)
    return outline, [name for name, _ in found], [leaf for _, leaf in found]


def _visit(node: Any, name: str, root: str, found: list[tuple[str, Any]]) -> Outline:
    """Not a closure: one that calls itself would keep the leaves alive until the next garbage collection."""
    if isinstance(node, Mapping):
        return Outline(tuple(node), tuple(_visit(node[key], _member(name, key), root, found) for key in node))
    if not _is_leaf(node):
        entries, treedef = jax.tree_util.tree_flatten_with_path(node, is_leaf=_other_than(node))
        if not (len(entries) == 1 and entries[0][1] is node):
            return Outline(treedef, tuple(_visit(own, _entry(name, key, root), root, found) for (key,), own in entries))
    found.append((name or root, node))
    return Outline()


def _entry(name: str, key: Any, root: str) -> str:
    if isinstance(key, jax.tree_util.GetAttrKey):
        return _member(name, key.name)
    return f"{name or root}[{key.idx if hasattr(key, 'idx') else key.key}]"


def element_names(name: str, shape: tuple[int, ...], labels: Sequence[Any] | None = None) -> list[str]:
    """`sigma`, `beta[1]`, `cov[0,1]`, or `beta[age]` where there are labels."""
    if not shape:
        return [name]
    if labels is None:
        labels = [",".join(map(str, index)) for index in np.ndindex(shape)]
    return [f"{name}[{label}]" for label in labels]


def _member(name: str, key: Any) -> str:
    return f"{name}.{key}" if name else str(key)


def _other_than(node: Any) -> Callable[[Any], bool]:
    return lambda other: other is not node


def _is_leaf(node: Any) -> bool:
    """An array or a plain value, or nested lists of plain values, which users mean as an array."""
    if not isinstance(node, list):
        return isinstance(node, np.ndarray | _PLAIN)
    while isinstance(node, list) and node:
        node = node[0]
    return isinstance(node, list | _PLAIN) or node is None
