"""Reads from a graph whether a function is affine in the parameters, or in a few values of the row."""

from mlestat.engine.graph import BOTH, DATA, PARAMETERS, Graph, Node, ancestry

_LINEAR = {
    *("add", "sub", "neg", "reduce_sum", "cumsum", "copy", "reshape", "squeeze", "broadcast_in_dim", "transpose"),
    *("concatenate", "stack", "unstack", "split", "slice", "rev", "pad", "result"),
}
_LINEAR_IN_EITHER = {"mul", "dot_general"}
_LINEAR_IN_FIRST = {"div", "xlogy", "xlog1py", "lookup"}
_MOST_FEATURES = 64  # their scatter costs the square of this for each row


def is_affine_in_parameters(graph: Graph) -> bool:
    steps = [node for node in ancestry([graph.output]) if node.inputs and node.depends & PARAMETERS]
    return all(_is_linear(node, PARAMETERS) for node in steps)


def features(graph: Graph) -> list[Node]:
    """The values of the row in which the function is affine, such as a sufficient statistic; or none."""
    mixed = [node for node in ancestry([graph.output]) if node.depends == BOTH]
    found = list(dict.fromkeys(source for node in mixed for source in node.inputs if source.depends == DATA))
    affine = all(_is_linear(node, DATA) for node in mixed) and all(node.is_real for node in found)
    return found if affine and sum(node.size for node in found) <= _MOST_FEATURES else []


def added_logarithms(graph: Graph) -> list[Node]:
    """The logarithms of data that are only added or rearranged, so that the function's sum needs only their sums."""
    nodes = ancestry([graph.output])
    bent = ancestry(source for node in nodes if node.name not in _LINEAR for source in node.inputs)
    return [node for node in nodes if node.name == "log" and node.depends == DATA and node not in bent]


def _is_linear(node: Node, varying: int) -> bool:
    varies = [bool(source.depends & varying) for source in node.inputs]
    if node.name in _LINEAR_IN_EITHER:
        return sum(varies) == 1
    if node.name in _LINEAR_IN_FIRST:
        return not any(varies[1:])
    return node.name in _LINEAR or (node.name == "select_n" and not varies[0])
