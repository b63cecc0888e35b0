"""The delta method: the estimate of a function of the parameters, with its first-order covariance."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.engine import kernels
from mlestat.engine.rows import RowFunction
from mlestat.engine.sums import VectorSum
from mlestat.errors import InputError
from mlestat.inputs.data import Data
from mlestat.inputs.layout import Layout, Leaf
from mlestat.numerics.arrays import Array, is_traced, namespace
from mlestat.numerics.matrices import askew


class Transformed(NamedTuple):
    vector: Array
    basis: Array
    constant: np.ndarray
    stationary: np.ndarray  # the gradient is zero at the estimate alone, where the first-order method fails


def project(jacobian: Array, basis: Array) -> Array:
    """`jacobian @ basis`, in which an element with no standard error spoils only what depends on it."""
    xp = namespace(jacobian, basis)
    if xp is np and np.isfinite(product := jacobian @ basis).all():
        return product
    unknown, moves = xp.isnan(basis).any(axis=-1, keepdims=True), (basis != 0).any(axis=-1)
    product = xp.where(moves[..., None, :], jacobian, 0.0) @ xp.where(unknown, 0.0, basis)
    return xp.where((jacobian != 0) @ unknown, np.nan, product)


def transform(quantity: VectorSum, vector: Array, basis: Array, layout: Layout) -> Transformed:
    """The mean over its rows of a quantity, for one estimate or a batch of them."""
    count, none = quantity.function.data.nobs, np.zeros(quantity.size, bool)
    if vector.ndim > 1:
        values, jacobians = over_batch(quantity, VectorSum.first, vector)
        return Transformed(values, project(jacobians, basis), none, none)
    values, jacobian = quantity.first(vector)
    slopes = project(jacobian, basis)
    if is_traced(slopes):
        return Transformed(values / count, slopes / count, none, none)
    if np.isnan(values).any() and np.isfinite(vector).all() and count > 1:
        raise InputError(quantity.function.explain_not_finite(vector, "The function", layout, "the estimate"))
    nearby = vector + np.where(np.isnan(basis), 0, basis) @ askew(basis.shape[1]) / 100
    beside = project(quantity.first(nearby)[1], basis)
    own, other = np.linalg.norm(slopes, axis=1), np.linalg.norm(beside, axis=1)
    stationary = (other > 1e4 * own) & (other > 1e-13 * np.abs(values))
    slopes = np.where((stationary | np.isnan(values))[:, None], np.nan, slopes)
    return Transformed(values / count, slopes / count, (own + other == 0) & ~np.isnan(values), stationary)


def over_batch(quantity: VectorSum, method: Callable[[VectorSum, Array], Any], vectors: Array) -> Any:
    """A method of a function of the parameters alone, for each row of `vectors`."""
    compiled = quantity.function.program.compiled
    if method not in compiled:
        traced = quantity.function.traced._replace(constants=[])
        single = lambda constants: VectorSum(RowFunction(traced._replace(constants=constants), Data.single_row(True)))
        compiled[method] = jax.jit(jax.vmap(lambda constants, at: method(single(constants), at), (None, 0)))
    flat = compiled[method](quantity.function.traced.constants, vectors.reshape(-1, vectors.shape[-1]))
    results = jax.tree.map(lambda part: part.reshape(*vectors.shape[:-1], *part.shape[1:]), flat)
    return results if is_traced(*jax.tree.leaves(results)) else jax.device_get(results)


def per_row(function: RowFunction, vector: Array, basis: Array) -> tuple[Transformed, Layout]:
    """A quantity in each row. Each leaf of its result gains a first axis of rows."""
    result, rows, xp = function.traced.result, function.data.rows, namespace(vector)
    if not is_traced(basis) and np.isfinite(basis).all() and basis.any(axis=1).all():
        values, slopes = linearise_rows(function, vector, basis)
    else:
        values, gradients = linearise_rows(function, vector)
        slopes = project(gradients, basis)

    def by_leaf(array: Array) -> Array:
        parts = [array[:, span].reshape(-1, *array.shape[2:]) for span in result.spans]
        return xp.concatenate(parts) if len(parts) > 1 else parts[0]

    layout = Layout(result.outline, tuple(Leaf(leaf.name, (rows, *leaf.shape)) for leaf in result.leaves))
    none = np.zeros(values.size, bool)
    return Transformed(by_leaf(values), by_leaf(slopes), none, none), layout


def linearise_rows(function: RowFunction, vector: Array, *directions: Array) -> tuple[Array, Array]:
    """By row and element, the value and its gradient, or its slopes along the columns of one matrix.

    Slopes are guarded if they fail alone, as those of a fit are.
    """
    both = function.collect(_values_and_slopes, vector, *directions)
    xp, values, slopes = namespace(both), both[..., 0], both[..., 1:]
    if xp is np and np.isfinite(both.sum()):
        return values, slopes
    if xp is np and function.program.more_cautious and not np.isfinite(slopes[np.isfinite(values)]).all():
        return linearise_rows(function.using(function.program.more_cautious), vector, *directions)
    return values, xp.where(xp.isnan(values)[..., None], np.nan, slopes)


def _values_and_slopes(rows: kernels.Rows, parameters: Array, *directions: Array) -> Array:
    values = kernels.values(rows, parameters).reshape(rows.weights.size, -1, 1)
    slopes = (kernels.scores if directions else kernels.gradients)(rows, parameters, *directions)
    return jnp.dstack([values, slopes.reshape(*values.shape[:2], -1)])
