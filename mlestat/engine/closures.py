"""Tells, without running a function, that it is the same as before: its code, and all that the code can reach.

Whatever might hide a change, such as an object, an import or a call of NumPy, leaves it with no description.
"""

import dis
import sys
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

_LIBRARIES = ("jax", "math", "mlestat")
_BUILTINS = {f.__name__ for f in (abs, dict, enumerate, float, int, len, list, max, min, range, sum, tuple, zip)}
_SCALARS = (type(None), bool, int, float, str, np.float64, np.int64, np.bool_)
_UNSEEN_EFFECTS = ("IMPORT_NAME", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "LOAD_BUILD_CLASS")
_MOST_ELEMENTS, _MOST_ITEMS, _DEEPEST = 10_000, 100, 12  # beyond these, tracing is quicker


class _Opaque(Exception):
    pass


def describe(function: Callable[..., Any]) -> Hashable | None:
    """Equal for two functions only if they give the same trace."""
    try:
        return _describe(function, 0)
    except (_Opaque, ValueError):  # the second is an empty cell
        return None


def _describe(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return kind, repr(value)
    if kind is np.ndarray or (isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)):
        if value.size > _MOST_ELEMENTS or getattr(value.dtype, "kind", "O") not in "biuf":
            raise _Opaque
        return kind, value.dtype, value.shape, np.asarray(value).tobytes()
    if kind is np.ufunc or _is_from_library(value):
        return value
    if kind is FunctionType and not vars(value):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        reached = [_look_up(value.__globals__, *read) for read in _global_reads(value.__code__)]
        kind, parts = value.__code__, [value.__defaults__, value.__kwdefaults__, *cells, *reached]
    elif kind is partial and not vars(value):
        parts = [value.func, value.args, value.keywords]
    elif kind in (tuple, list, dict) and len(value) <= _MOST_ITEMS:
        parts = value.items() if kind is dict else value
    else:
        raise _Opaque
    if depth > _DEEPEST:
        raise _Opaque
    return kind, *(_describe(part, depth + 1) for part in parts)


def _is_from_library(value: Any) -> bool:
    """A module, or a name at the top of one. What `jax.vmap(f)` returns is neither."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES
    if not callable(value):
        return False
    module, name = str(getattr(value, "__module__", "")), str(getattr(value, "__name__", ""))
    return module.partition(".")[0] in _LIBRARIES and getattr(sys.modules.get(module), name, None) is value


def _look_up(namespace: dict[str, Any], name: str, attribute: str | None) -> Any:
    if name not in namespace:
        if name not in _BUILTINS:
            raise _Opaque
        return None
    value = namespace[name]
    return getattr(value, attribute, object()) if attribute and isinstance(value, ModuleType) else value


@lru_cache(maxsize=1024)
def _global_reads(code: CodeType) -> list[tuple[str, str | None]]:
    """Each global that the code reads, with the attribute that it takes from it at once."""
    steps = list(dis.get_instructions(code))
    if any(step.opname in _UNSEEN_EFFECTS for step in steps):
        raise _Opaque
    reads = [
        (step.argval, following.argval if following.opname in ("LOAD_ATTR", "LOAD_METHOD") else None)
        for step, following in pairwise(steps)
        if step.opname == "LOAD_GLOBAL"
    ]
    inner = [read for nested in code.co_consts if isinstance(nested, CodeType) for read in _global_reads(nested)]
    return list(dict.fromkeys(reads + inner))
