"""Turns a jaxpr into a graph: calls inlined, repeats merged, all in float64, with safer rules put in."""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.engine import rules
from mlestat.engine.centring import centre_body
from mlestat.engine.graph import DATA, PARAMETERS, Graph, Node, ancestry, evaluate
from mlestat.engine.guard import guard, is_elementwise
from mlestat.engine.ranges import Shadows
from mlestat.engine.stretches import in_stretches
from mlestat.numerics import jaxprs
from mlestat.numerics.arrays import Array

_NARROW = (np.dtype(np.float32), np.dtype(np.float16), np.dtype(jnp.bfloat16))
_TYPICAL_TRIPS = 50  # of a while loop


def import_graph(body: jaxprs.Body, leaf_count: int, guarded: bool = False) -> Graph:
    """The first inputs are the parameter leaves, and the rest are columns. Closed-over arrays become inputs."""
    constants = [_input(v, 0) for v in body.constants]
    inputs = [_input(v, PARAMETERS if i < leaf_count else DATA) for i, v in enumerate(body.inputs)]
    (output,) = _Importer(guarded).run(body, inputs, constants)
    needed = set(ancestry([output]))
    columns = {position: node for position, node in enumerate(inputs[leaf_count:]) if node in needed}
    return Graph(constants, inputs[:leaf_count], columns, output, guarded)


def snapshot(constant: Array) -> Array:
    """A float64 copy, out of reach of later changes to the user's array."""
    return constant if isinstance(constant, jax.Array) and constant.dtype not in _NARROW else _widen(constant)


def _widen(array: Array) -> np.ndarray:
    array = np.array(array)
    return array.astype(_wide(array.dtype))


def _wide(dtype: Any) -> Any:
    return np.dtype(float) if dtype in _NARROW else dtype


def _input(variable: Any, depends: int) -> Node:
    return Node("input", None, (), variable.aval.shape, _wide(variable.aval.dtype), depends)


class _Importer:
    def __init__(self, guarded: bool) -> None:
        self.guarded, self.shadows = guarded, Shadows()
        self.seen: dict[Hashable, Any] = {}

    def run(self, body: jaxprs.Body, inputs: Sequence[Node], constants: Sequence[Node] | None = None) -> list[Node]:
        if constants is None:
            constants = [self.constant(snapshot(value)) for value in body.constants.values()]
        nodes = dict(zip([*body.constants, *body.inputs], [*constants, *inputs]))

        def find(atom: Any) -> Node:
            return self.literal(atom) if isinstance(atom, np.ndarray) else nodes[atom]

        for equation in body.equations:
            nodes.update(zip(equation.outputs, self.step(equation, [find(atom) for atom in equation.inputs])))
        return [find(atom) for atom in body.outputs]

    def constant(self, value: Array) -> Node:
        return Node("constant", lambda: value, (), value.shape, value.dtype, params={"value": value})

    def literal(self, value: np.ndarray) -> Node:
        if value.dtype in _NARROW:  # by way of its shortest decimal, which undoes the rounding of a typed 0.1
            value = value.astype(np.float32).astype(str).astype(float)
        key = (value.dtype, value.shape, value.tobytes())
        if key not in self.seen:
            self.seen[key] = self.constant(value)
        return self.seen[key]

    def step(self, equation: jaxprs.Equation, inputs: list[Node]) -> Sequence[Node]:
        replacement = rules.replacement(equation, inputs)
        if replacement is None and not self.guarded:  # a dot product has no guard
            replacement = rules.as_dot_product(equation, inputs)
        if replacement is None and equation.inlinable is not None:
            return self.run(jaxprs.read(equation.inlinable), inputs)
        if equation.name == "convert_element_type" and inputs[0].dtype == _wide(equation.params["new_dtype"]):
            return inputs
        key = (equation.name, jaxprs.describe_params(equation), *inputs)
        if key not in self.seen:
            outputs = self.create(equation, inputs, replacement)
            self.seen[key] = [self.shadows.follow(equation, inputs, output) for output in outputs]
        return self.seen[key]

    def create(self, equation: jaxprs.Equation, inputs: list[Node], rule: rules.Rule | None) -> list[Node]:
        types = [(v.aval.shape, _wide(v.aval.dtype)) for v in equation.outputs]
        name, params, work, several = equation.library_function or equation.name, None, 0, False
        if rule is not None:
            name, function, inputs, params = rule
        else:
            function, work = self.bind(equation)
            several = equation.primitive.multiple_results
        if several and len(types) == 1:
            function, several = _first(function), False
        if several:
            results = Node(name, function, tuple(inputs), None, None, params=equation.params, work=work)
            return [Node("result", itemgetter(i), (results,), *kind) for i, kind in enumerate(types)]
        node = Node(name, function, tuple(inputs), *types[0], params=params or equation.params, work=work)
        if self.guarded and node.is_real and node.depends & PARAMETERS and is_elementwise(name, equation):
            node.function = guard(function)
        return [node]

    def bind(self, equation: jaxprs.Equation) -> tuple[Callable[..., Any], int]:
        params, work = dict(equation.params), 0
        nested = [key for key, value in params.items() if any(map(jaxprs.is_jaxpr, jax.tree.leaves(value)))]
        if not nested:
            return equation.bind({k: _wide(v) if isinstance(v, np.dtype) else v for k, v in params.items()}), 0
        if equation.name in jaxprs.CONTROL_FLOW:
            for key in nested:
                bodies, tree = jax.tree.flatten(params[key])
                rebuilt, works = zip(*map(self.rebuild, bodies))
                params[key], work = jax.tree.unflatten(tree, rebuilt), work + sum(works)
            work *= params.get("length", _TYPICAL_TRIPS if equation.name == "while" else 1)
        # A nested body keeps the types with which it was traced.
        declared = [getattr(atom, "aval", atom).dtype for atom in equation.inputs]
        call = in_stretches(equation, params)

        def function(*inputs: Array) -> Any:
            return jax.tree.map(lambda out: _cast(out, _wide(out.dtype)), call(*map(_cast, inputs, declared)))

        return function, work

    def rebuild(self, closed: Any) -> tuple[Any, int]:
        """The body of a loop or branch with the same rules put in, and the work of one trip."""
        body = jaxprs.read(closed)
        inputs = [_input(variable, PARAMETERS) for variable in body.inputs]
        centre_body(outputs := _Importer(self.guarded).run(body, inputs))

        def function(*values: Array) -> list[Array]:
            results = evaluate(outputs, {node: _cast(value, node.dtype) for node, value in zip(inputs, values)})
            return [_cast(result, getattr(atom, "aval", atom).dtype) for result, atom in zip(results, body.outputs)]

        types = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype, weak_type=v.aval.weak_type) for v in body.inputs]
        return jax.make_jaxpr(function)(*types), sum(node.size + node.work for node in ancestry(outputs))


def _first(function: Callable[..., Sequence[Array]]) -> Callable[..., Array]:
    return lambda *inputs: function(*inputs)[0]


def _cast(value: Array, dtype: Any) -> Array:
    return value if value.dtype == dtype else value.astype(dtype)
