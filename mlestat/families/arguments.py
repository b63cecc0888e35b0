"""Checks of what the user passes to a density."""

import reprlib
from contextlib import suppress
from typing import Any

import jax

from mlestat.errors import InputError
from mlestat.numerics.arrays import Array, namespace
from mlestat.numerics.elementwise import as_float
from mlestat.numerics.support import Support


def numbers(value: Any, name: str) -> Array:
    """As float64. A cast alone would also take dates and complex numbers."""
    with suppress(TypeError, ValueError):
        array = namespace(*jax.tree.leaves(value)).asarray(value)
        if value is not None and array.dtype.kind not in "SUTMmc":
            return as_float(array)
    raise InputError(f"{name} must hold real numbers, not {reprlib.repr(value)}.")


def require_support(support: Any) -> None:
    if not isinstance(support, Support):
        raise InputError(f"support must be an ml.Support, such as ml.Support.real, not {support!r}.")
