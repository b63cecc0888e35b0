"""A chain rule in which zero times anything is zero.

Plain autodiff multiplies the zero weight of an unused `jnp.where` branch by that branch's slope, which may
be infinite or NaN. Guarded steps cost more to compile, so they are used only once a derivative has failed.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from mlestat.engine.rules import SPECIAL_NAMES
from mlestat.numerics.arrays import Array
from mlestat.numerics.jaxprs import Equation

_CURVED = SPECIAL_NAMES | {
    *("mul", "div", "pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "max", "min", "clamp"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc", "erf_inv", "polygamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("bessel_i0e", "bessel_i1e", "xlogy", "xlog1py", "logaddexp", "logaddexp2", "logit", "erfcx", "i0"),
}


def is_elementwise(name: str, equation: Equation) -> bool:
    """Whether a step works element by element, with a slope that is not constant."""
    scalar = not any(getattr(atom, "aval", atom).shape for atom in [*equation.inputs, *equation.outputs])
    return name in _CURVED or (equation.name == "custom_jvp_call" and scalar)


def guard(function: Callable[..., Array]) -> Callable[..., Array]:
    """The same elementwise function, with derivatives of every order that use the absorbing product."""
    guarded = jax.custom_jvp(lambda *inputs: function(*inputs))

    def differentiate(inputs: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        value = guarded(*inputs)
        change = jnp.zeros_like(value)
        for position, tangent in enumerate(tangents):
            if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0:
                slope = guard(_slope(function, position))(*inputs)
                change += _absorbing_product.bind(slope, jnp.broadcast_to(tangent, value.shape))
        return value, jax.lax.optimization_barrier(change)  # or XLA repeats a long chain in each of its uses

    guarded.defjvp(differentiate, symbolic_zeros=True)
    return guarded


def _slope(function: Callable[..., Array], position: int) -> Callable[..., Array]:
    def slope(*inputs: Array) -> Array:
        point = inputs[position]
        vary = lambda value: function(*inputs[:position], value, *inputs[position + 1 :])
        result = jax.jvp(vary, (point,), (jnp.ones_like(point),))[1]
        # An infinite value, such as an open-ended cut point, stays where it is.
        saturated = ~jnp.isfinite(result) & reduce(jnp.logical_or, map(jnp.isinf, inputs))
        return jnp.where(jnp.isinf(point) | saturated, 0.0, result)

    return slope


def _multiply(a: Array, b: Array) -> Array:
    return jnp.where((a == 0) | (b == 0), 0.0, a * b)


def _multiply_batches(operands: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int]:
    aligned = [a[None] if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(operands, axes)]
    return _absorbing_product.bind(*jnp.broadcast_arrays(*aligned)), 0


# A primitive, because reverse mode must be able to transpose it in either argument.
_absorbing_product = Primitive("absorbing_product")
_absorbing_product.def_impl(_multiply)
_absorbing_product.def_abstract_eval(lambda a, b: a.update(weak_type=False))
ad.defbilinear(
    _absorbing_product,
    lambda cotangent, _, b: _absorbing_product.bind(cotangent, b),
    lambda cotangent, a, _: _absorbing_product.bind(a, cotangent),
)
batching.primitive_batchers[_absorbing_product] = _multiply_batches
mlir.register_lowering(_absorbing_product, mlir.lower_fun(_multiply, multiple_results=False))
