"""Float64 is a whole-program setting in JAX, so mlestat turns it on at import."""

import os

import jax

from mlestat.errors import InputError


def enable_float64() -> None:
    """Turn float64 on, unless the environment makes the choice."""
    if "JAX_ENABLE_X64" not in os.environ and not jax.config.read("jax_enable_x64"):
        jax.config.update("jax_enable_x64", True)
        jax.clear_caches()  # a NumPy array traced in 32 bits crashes when it is used in 64


def require_float64() -> None:
    if not jax.config.read("jax_enable_x64"):
        raise InputError(
            "JAX is in 32-bit mode, in which a maximum cannot be certified. Unset JAX_ENABLE_X64, "
            'or call jax.config.update("jax_enable_x64", True) before fitting.'
        )
