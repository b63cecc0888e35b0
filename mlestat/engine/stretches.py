"""Runs a long scan as a loop over short ones. On a CPU, XLA's loops are twenty times slower with large arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from mlestat.numerics import jaxprs
from mlestat.numerics.arrays import Array

_LONG = 1024
_SIZES = range(320, 63, -1)


def in_stretches(equation: jaxprs.Equation, params: dict[str, Any]) -> Callable[..., Any]:
    """The step, bound to these parameters. Only a long forward scan is changed."""
    if equation.name != "scan" or params["reverse"] or (length := params["length"]) <= _LONG:
        return equation.bind(params)
    if (counts := jaxprs.scan_counts(equation)) is None:
        return equation.bind(params)
    fixed, carried = counts
    size = next((own for own in _SIZES if not length % own), _SIZES[0])  # a remainder is a second loop to compile
    whole = length - length % size

    def scan(*inputs: Array) -> list[Array]:
        def advance(steps: int, carry: Sequence[Array], series: Sequence[Array]) -> tuple[list[Array], list[Array]]:
            outputs = equation.bind(params | {"length": steps})(*inputs[:fixed], *carry, *series)
            return list(outputs[:carried]), list(outputs[carried:])

        carry, series = list(inputs[fixed : fixed + carried]), inputs[fixed + carried :]
        folded = [own[:whole].reshape(whole // size, size, *own.shape[1:]) for own in series]
        carry, results = jax.lax.scan(partial(advance, size), carry, folded, whole // size)
        results = [own.reshape(whole, *own.shape[2:]) for own in results]
        if whole < length:
            carry, rest = advance(length - whole, carry, [own[whole:] for own in series])
            results = [jnp.concatenate(pair) for pair in zip(results, rest)]
        return [*carry, *results]

    return scan
