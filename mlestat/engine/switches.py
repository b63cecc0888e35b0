"""Reads from a graph whether a function could jump as the parameters move."""

from typing import Any

import jax
import numpy as np

from mlestat.engine.graph import DATA, PARAMETERS, Graph, Node
from mlestat.numerics import jaxprs

_DISCRETE = {
    *("lt", "le", "gt", "ge", "lt_to", "le_to", "sign", "floor", "ceil", "round", "rem"),
    *("argmax", "argmin", "sort", "top_k"),
}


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
    if node.name in jaxprs.CONTROL_FLOW:
        steps = jaxprs.nested_equations(node.params)
        return any(_is_discrete(step.name, step.inputs[:1], step.params) for step in steps)
    is_many = node.depends & DATA or any(source.size > 1 for source in node.inputs)
    return bool(is_many) and _is_discrete(node.name, node.inputs[:1], node.params)


def _is_discrete(name: str, inputs: Any, params: Any) -> bool:
    is_real = lambda dtype: jax.dtypes.issubdtype(dtype, np.floating)
    rounds = name in _DISCRETE or (name == "convert_element_type" and not is_real(params["new_dtype"]))
    return rounds and any(is_real(getattr(value, "aval", value).dtype) for value in inputs)


def _is_never_finite(node: Node) -> bool:
    while not node.depends and node.name in ("broadcast_in_dim", "convert_element_type"):
        node = node.inputs[0]
    return node.name == "constant" and node.is_real and not np.isfinite(node.params["value"]).any()
