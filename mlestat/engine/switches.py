"""Reads from a graph whether a function could jump as the parameters move."""

from collections.abc import Iterable
from itertools import permutations
from typing import Any

import jax
import numpy as np

from mlestat.engine.graph import DATA, PARAMETERS, Graph, Node
from mlestat.numerics import jaxprs

_NESTING = (*jaxprs.CONTROL_FLOW, *jaxprs.CUSTOM)  # a library's custom rule goes by the name of its function
_STEPPED = ("sign", "floor", "ceil", "round", "rem")
_HARMLESS = ("eq", "ne", "is_finite")  # they hold almost everywhere or almost nowhere


def has_switches(graph: Graph) -> bool:
    """Whether the result hangs on a comparison, rounding or sign of a value that depends on the parameters."""
    seen, pending = set(), [graph.output]
    while pending:
        node = pending.pop()
        if node.depends & PARAMETERS and node not in seen:
            if _is_switch(node):
                return True
            seen.add(node)
            is_wall = node.name == "select_n" and any(map(_is_never_finite, node.inputs[1:]))
            pending.extend(node.inputs[is_wall:])
    return False


def _is_switch(node: Node) -> bool:
    """A test of one parameter is none: it holds for all rows alike, so the derivative at the estimate is right."""
    if node.name in _NESTING:
        steps = jaxprs.nested_equations(node.params)
        return any(_is_discrete(step.name, step.inputs, step.outputs) for step in steps)
    step = node.inputs[0] if node.name == "result" else node
    if step.name in _NESTING or not (node.depends & DATA or any(s.size > 1 for s in step.inputs)):
        return False
    moving = [source for source in step.inputs if source.depends & PARAMETERS]
    return _is_discrete(step.name, moving, [node] if node.shape is not None else []) or _is_sign_in_disguise(node)


def _is_discrete(name: str, inputs: Iterable[Any], outputs: Iterable[Any]) -> bool:
    """Whether a step rounds real numbers, or makes integers or truth values of them."""
    rounds = name in _STEPPED or (name not in _HARMLESS and not all(map(_is_real, outputs)))
    return rounds and any(map(_is_real, inputs))


def _is_real(value: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(value, "aval", value).dtype, np.floating)


def _is_sign_in_disguise(node: Node) -> bool:
    """As `x / abs(x)` and `maximum(x, y) == x` are."""
    kinks = {"div": ("abs",), "eq": ("abs", "max", "min"), "ne": ("abs", "max", "min")}.get(node.name)
    return bool(kinks and any(one.name in kinks and other in one.inputs for one, other in permutations(node.inputs)))


def _is_never_finite(node: Node) -> bool:
    while not node.depends and node.name in ("broadcast_in_dim", "convert_element_type"):
        node = node.inputs[0]
    return node.name == "constant" and node.is_real and not np.isfinite(node.params["value"]).any()
