"""All that mlestat assumes about the inside of a jaxpr, which differs between versions of JAX."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from mlestat.numerics.arrays import Array

_JAX = Path(jax.__file__).parent / "_src"
# Derivative rules defined in these places close over nothing that a user could change.
_LIBRARIES = (
    *(str(_JAX / part) for part in ("scipy", "nn", "numpy", "ops", "third_party", "lax/other.py", "lax/erf.py")),
    str(Path(__file__).parent),
)
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr", "closed_call": "call_jaxpr"}
CONTROL_FLOW = ("scan", "while", "cond")
CUSTOM = ("custom_jvp_call", "custom_vjp_call")
_RULE_PARAMETERS = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")
_RULE_DEPTH = 2

_fingerprints: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()


class Equation(NamedTuple):
    """One step of a jaxpr. An input is a variable, or a NumPy array for a literal."""

    name: str
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    params: dict[str, Any]
    primitive: Any = None
    library_function: str | None = None  # the name of the function of JAX or mlestat that this step calls

    def bind(self, params: dict[str, Any]) -> Callable[..., Any]:
        return lambda *inputs: self.primitive.bind(*inputs, **self.primitive.get_bind_params(params))

    @property
    def inlinable(self) -> Any:
        """The body of a plain call. A custom rule has none: its derivative is not that of its body."""
        return self.params[_CALLS[self.name]] if self.name in _CALLS else None


class Body(NamedTuple):
    constants: dict[Any, Array]
    inputs: Sequence[Any]
    equations: list[Equation]
    outputs: Sequence[Any]


def read(closed: Any) -> Body:
    jaxpr = getattr(closed, "jaxpr", closed)
    constants = dict(zip(jaxpr.constvars, getattr(closed, "consts", ())))
    return Body(constants, jaxpr.invars, list(_equations(jaxpr)), [_atom(v) for v in jaxpr.outvars])


def users_inner_steps(closed: Any) -> list[Any]:
    """The steps of the loops and branches that the user wrote, outside any `jit`."""
    steps = []
    for eqn in getattr(closed, "jaxpr", closed).eqns:
        if eqn.primitive.name != "jit":
            for body in core.jaxprs_in_params(eqn.params):
                if not _origin(body)[1].startswith((str(_JAX), *_LIBRARIES)):
                    steps += body.eqns
                steps += users_inner_steps(body)
    return steps


def nested_equations(params: Any) -> Iterator[Equation]:
    """The plain steps in a nested body, at any depth, apart from those behind a library's custom derivative."""
    for body in core.jaxprs_in_params(params):
        for equation in _equations(body):
            if equation.name not in (*CONTROL_FLOW, *_CALLS):
                yield equation
            if equation.name not in CUSTOM or equation.library_function is None:
                yield from nested_equations(equation.params)


def scan_counts(scan: Equation) -> tuple[int, int] | None:
    """How many inputs are the same at each step, and how many are carried, if the shapes of its body tell."""
    body = read(scan.params["jaxpr"])
    if (len(body.inputs), len(body.outputs)) != (len(scan.inputs), len(scan.outputs)):
        return None
    rank = lambda atom: (atom if isinstance(atom, np.ndarray) else atom.aval).ndim
    unscanned = lambda outer, inner: sum(rank(one) == rank(other) for one, other in zip(outer, inner))
    carried = unscanned(scan.outputs, body.outputs)
    return unscanned(scan.inputs, body.inputs) - carried, carried


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def _is_literal(variable: Any) -> bool:
    return isinstance(variable, core.Literal)


def _atom(variable: Any) -> Any:
    return np.array(variable.val, variable.aval.dtype) if _is_literal(variable) else variable


def _equations(jaxpr: Any) -> Iterator[Equation]:
    position = 0
    while position < len(jaxpr.eqns):
        eqn = jaxpr.eqns[position]
        inputs, end = [_atom(v) for v in eqn.invars], _end_of_betaln(jaxpr, position)
        if end is None:
            yield Equation(eqn.primitive.name, inputs, eqn.outvars, eqn.params, eqn.primitive, _library_function(eqn))
        else:
            yield Equation("betaln", inputs, jaxpr.eqns[end - 1].outvars, {}, library_function="betaln")
        position = end or position + 1


def _end_of_betaln(jaxpr: Any, start: int) -> int | None:
    """jax 0.10 leaves no call for betaln, only the steps from its min(a, b) onwards."""
    eqns, end = jaxpr.eqns, start + 1
    if eqns[start].primitive.name != "min" or not _within_betaln(eqns[start]):
        return None
    while end < len(eqns) and eqns[end].primitive.name != "min" and _within_betaln(eqns[end]):
        end += 1
    # Under the user's own `grad` or `jvp`, other values pass in and out of these steps.
    used = lambda steps: {id(v) for eqn in steps for v in eqn.invars if not _is_literal(v)}
    inner = {id(v) for eqn in eqns[start : end - 1] for v in eqn.outvars}
    escapes = inner & (used(eqns[end:]) | set(map(id, jaxpr.outvars)))
    enters = used(eqns[start:end]) - inner - used([eqns[start]])
    ends_in_choice = eqns[end - 1].params.get("name") == "_where" and len(eqns[end - 1].outvars) == 1
    return end if ends_in_choice and not escapes and not enters else None


def _within_betaln(eqn: Any) -> bool:
    traceback = eqn.source_info.traceback
    source = str(_JAX / "third_party" / "scipy" / "betaln.py")
    return traceback is not None and any(frame.file_name == source for frame in traceback.frames)


def _library_function(eqn: Any) -> str | None:
    body = eqn.params.get("call_jaxpr" if eqn.primitive.name in CUSTOM else "jaxpr")
    if body is None:
        return None
    traced = eqn.params.get("jvp_jaxpr_fun") or eqn.params.get("bwd")
    if traced is not None and not _origin(traced)[1].startswith(_LIBRARIES):
        return None
    name, path = _origin(getattr(body, "jaxpr", body))
    return name.lstrip("_") if path.startswith(_LIBRARIES) else None


def _origin(traced: Any) -> tuple[str, str]:
    name, _, path = (traced.debug_info.func_src_info or "").partition(" at ")
    return name, path


def fingerprint(closed: Any, depth: int = _RULE_DEPTH) -> Hashable:
    """Equal for two jaxprs only if they, and their derivatives, compute the same from the same constants.

    Printed text would not do: it hides nested constants, custom rules and callbacks.
    """
    jaxpr = getattr(closed, "jaxpr", closed)
    numbers = {v: i for i, v in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def refer(variable: Any) -> Hashable:
        return _describe(_atom(variable), 0) if _is_literal(variable) else numbers[variable]

    parts: list[Hashable] = [len(jaxpr.constvars), *((v.aval.shape, v.aval.dtype) for v in numbers)]
    for eqn in jaxpr.eqns:
        parts.append((eqn.primitive, _describe_step(eqn, depth) if eqn.params else (), *map(refer, eqn.invars)))
        for variable in eqn.outvars:
            numbers[variable] = len(numbers)
    return (*parts, *map(refer, jaxpr.outvars))


def describe_params(equation: Equation) -> Hashable:
    """Equal for two steps of one jaxpr only if they do the same. A user's custom rule equals no other."""
    if equation.name in CUSTOM and equation.library_function is None:
        return object()
    return _describe_params(equation.params, _RULE_DEPTH), equation.library_function


def _describe_step(eqn: Any, depth: int) -> Hashable:
    described = _describe_params(eqn.params, depth)
    if eqn.primitive.name not in CUSTOM:
        return described
    return described, _library_function(eqn) or (_describe_rule(eqn, depth - 1) if depth else None)


def _describe_params(params: dict[str, Any], depth: int) -> Hashable:
    return tuple((key, _describe(value, depth)) for key, value in params.items() if key not in _RULE_PARAMETERS)


def _describe(value: Any, depth: int) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, tuple | list):
        return tuple(_describe(item, depth) for item in value)
    if is_jaxpr(value):
        if depth == _RULE_DEPTH and value not in _fingerprints:  # JAX hands back the same body for `jnp.where`
            _fingerprints[value] = fingerprint(value)
        body = _fingerprints[value] if depth == _RULE_DEPTH else fingerprint(value, depth)
        return body, _describe_constants(value)
    try:
        hash(value)
    except TypeError:
        return object()
    return value


def _describe_constants(closed: Any) -> Hashable:
    return tuple(_describe(np.asarray(raw_bits(c)), 0) for c in getattr(closed, "consts", ()))


def raw_bits(constant: Array) -> Array:
    is_key = jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
    return jax.random.key_data(constant) if is_key else constant


def _describe_rule(eqn: Any, depth: int) -> Hashable:
    """What a user's derivative rule computes now, with the current values of all that it closes over."""
    call = Equation("", (), (), {}, eqn.primitive).bind(eqn.params)
    inexact = [i for i, v in enumerate(eqn.invars) if jax.dtypes.issubdtype(v.aval.dtype, np.inexact)]
    moving = [i for i in inexact if i >= eqn.params["num_consts"]]

    def derivative(*inputs: Array) -> Any:
        def function(*values: Array) -> list[Array]:
            given = dict(zip(moving, values))
            outputs = call(*(given.get(i, value) for i, value in enumerate(inputs)))
            return [out for out in outputs if jax.dtypes.issubdtype(out.dtype, np.inexact)]

        values = [inputs[i] for i in moving]
        if eqn.primitive.name == "custom_jvp_call":
            return jax.jvp(function, values, values)
        outputs, pull = jax.vjp(function, *values)
        return pull(outputs)

    try:
        closed = jax.make_jaxpr(derivative)(*(jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars))
    except Exception:  # such a rule may never be needed; if it is, the kernel reports the error
        return object()
    return fingerprint(closed, depth), _describe_constants(closed)
