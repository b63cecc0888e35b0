"""Families of vectors."""

import jax
import jax.numpy as jnp
import numpy as np

from mlestat import special
from mlestat.families import draws
from mlestat.families.builtin import BuiltIn
from mlestat.families.continuous import LOG_ROOT_TWO_PI, shapes_from_logs
from mlestat.families.domains import Params, Shares, Vectors
from mlestat.families.forms import Moments, Sufficient
from mlestat.inputs.constraints import positive, positive_definite
from mlestat.numerics.arrays import Array


def _whitener(p: Params) -> Array:
    root = jnp.linalg.cholesky(p["cov"])
    return jax.lax.linalg.triangular_solve(
        root, jnp.broadcast_to(jnp.eye(root.shape[-1]), root.shape), left_side=True, lower=True
    )


def _normal(p: Params, x: Array) -> Array:
    whitener = _whitener(p)
    z = jnp.einsum("...ij,...j->...i", whitener, x - p["mean"])
    return (jnp.log(jnp.diagonal(whitener, axis1=-2, axis2=-1)) - z**2 / 2 - LOG_ROOT_TWO_PI).sum(axis=-1)


def _normal_conditions(p: Params, x: Array) -> Array:
    gap = x - p["mean"]
    return jnp.concatenate([gap, (jnp.outer(gap, gap) - p["cov"])[np.tril_indices(x.size)]])


multivariate_normal = BuiltIn(
    "multivariate_normal",
    lambda size: {"mean": np.zeros(size), "cov": positive_definite(np.eye(size))},
    Vectors("vectors of finite numbers"),
    Sufficient(
        statistic=lambda x: x,
        kernel=_normal,
        spread=lambda p, cov: -jnp.sum((_whitener(p) @ cov) * _whitener(p)) / 2,
        start=lambda t, cov, _: {"mean": t, "cov": cov},
        expected=lambda p: (p["mean"], p["cov"]),
    ),
    Moments(_normal_conditions),
    draw=lambda key, p, shape: jax.random.multivariate_normal(key, p["mean"], p["cov"], shape),
)


def _dirichlet(p: Params, logs: Array) -> Array:
    alpha = p["alpha"]
    return ((alpha - 1) * logs - special.gammaln(alpha)).sum(axis=-1) + special.gammaln(alpha.sum(axis=-1))


def _dirichlet_conditions(p: Params, x: Array) -> Array:
    """The means, of which the last follows from the others, and the sum of the variances."""
    total = p["alpha"].sum()
    mean = p["alpha"] / total
    return jnp.append((x - mean)[:-1], jnp.sum((x - mean) ** 2 - mean * (1 - mean) / (total + 1)))


dirichlet = BuiltIn(
    "dirichlet",
    lambda size: {"alpha": positive(np.ones(size))},
    Shares("vectors of numbers above 0 that add up to 1", 0.0),
    Sufficient(
        statistic=jnp.log,
        kernel=_dirichlet,
        size=lambda p, t: p["alpha"].sum() * np.log1p(p["alpha"].sum()) - p["alpha"] @ t,
        start=lambda t, *_: {"alpha": shapes_from_logs(t)},
        expected=lambda p: special.digamma(p["alpha"]) - special.digamma(p["alpha"].sum()),
    ),
    Moments(_dirichlet_conditions),
    draw=lambda key, p, shape: draws.above_zero(jax.random.dirichlet(key, p["alpha"], shape)),
)
