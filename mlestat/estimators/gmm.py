"""The generalised method of moments."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mlestat.covariance.kinds import Covariance, Sandwich, as_covariance
from mlestat.engine.binding import bind
from mlestat.engine.rows import RowFunction
from mlestat.errors import InputError
from mlestat.estimators.common import fit_problem, require_hessian_room
from mlestat.estimators.conditions import MomentProblem
from mlestat.estimators.distances import Conditions
from mlestat.estimators.weighting import Weighting
from mlestat.inputs.parameters import Parameters
from mlestat.inputs.processes import jointly
from mlestat.numerics.arrays import Array, is_traced, namespace
from mlestat.results.fit import Fit

_WEIGHTINGS = ("iterated", "two_step", "cue")


@jointly
def gmm(
    conditions: Callable[[Any, Any], Any],
    data: Any,
    init: Any,
    *,
    weighting: Any = "iterated",
    first_weight: Any = None,
    centered: bool = True,
    frequencies: Any = None,
    weights: Any = None,
    cov: Any = None,
    fixed: Mapping[str, Any] | None = None,
    by: Any = None,
    missing: str = "raise",
    strict: bool = True,
) -> Fit:
    """Bring the mean over rows of `conditions(params, row)` to zero, or as near as the weighting allows.

    >>> import mlestat as ml
    >>> data = {"y": [1.0, 3.0, 2.0, 6.0], "x": [1.0, 1.0, 2.0, 2.0], "z": [1.0, 0.0, 1.0, 2.0]}
    >>> fit = ml.gmm(lambda slope, row: row["z"] * (row["y"] - slope * row["x"]), data, 0.0)
    >>> print(f"{fit.params:.4f}")
    2.1429

    An efficient fit reports inv(G' inv(S) G) / n, with the mean Jacobian G and the moments' covariance S at the
    estimate. Any other weight gets the full sandwich.

    Args:
        conditions: The moments of one observation: a number, a vector or any pytree.
        weighting: `"iterated"`, `"two_step"`, `"cue"`, or a matrix for one step.
        first_weight: The matrix of the first step. For `"two_step"` it is the identity if absent.
        centered: Whether the moments' mean is taken off before their covariance is estimated.
        cov: `"sandwich"` (the default), `ml.cluster` or `ml.hac`, which also define S; or `"misspecified"`.

    The other arguments are those of `ml.mle`.
    """
    parameters = Parameters.read(init, fixed)
    require_hessian_room(parameters)
    function = bind(conditions, "conditions", parameters.layout, data, frequencies, weights, missing)
    covariance = as_covariance("sandwich" if cov is None else cov).bind(function.data)
    problem = MomentProblem(
        function, parameters, read_weighting(function, parameters, covariance, weighting, first_weight, centered)
    )
    return fit_problem(problem, covariance, by, strict)


def read_weighting(
    function: RowFunction,
    parameters: Parameters,
    covariance: Covariance,
    weighting: Any = "iterated",
    first: Any = None,
    centred: bool = True,
) -> Weighting:
    count = function.program.graph.output.size
    if count < parameters.size:
        raise InputError(f"{count} moments cannot determine {parameters.size} parameters. Add moments, or fix some.")
    if not isinstance(weighting, str):
        if first is not None:
            raise InputError("With a matrix as weighting= there is only one step, so first_weight= has no use.")
        weighting, root = "one_step", _root(weighting, count, "weighting")
    elif weighting not in _WEIGHTINGS:
        raise InputError(f'weighting must be "iterated", "two_step", "cue" or a matrix, not {weighting!r}.')
    elif first is not None:
        root = _root(first, count, "first_weight")
    else:
        root = np.eye(count) if weighting == "two_step" else None
    if count == parameters.size:  # every weight then leads to the same root
        weighting, root = "exact", None
    return Weighting(Conditions(function, 0.0, bool(centred)), Sandwich(), weighting, root).under(covariance)


def _root(matrix: Any, count: int, option: str) -> Array:
    xp = namespace(matrix) if is_traced(matrix) else np
    matrix = xp.atleast_2d(xp.asarray(matrix, float))
    if matrix.shape != (count, count):
        raise InputError(f"{option} must be a {count} by {count} matrix, one row for each moment, not {matrix.shape}.")
    if xp is not np:
        return xp.linalg.cholesky(matrix)
    if np.isnan(matrix).any():
        raise InputError(f"{option} holds NaN. If it was computed from the data, leave out rows with missing values.")
    with np.errstate(all="ignore"):
        scale = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
        scaled = matrix / scale / scale[:, None]
    if np.isfinite(scaled).all() and np.allclose(scaled, scaled.T, rtol=0, atol=1e-4):
        eigenvalues, vectors = np.linalg.eigh((scaled + scaled.T) / 2)
        if eigenvalues[0] > -1e-12 and eigenvalues[-1] > 0:
            return scale[:, None] * vectors * np.sqrt(np.maximum(eigenvalues, 0))
    raise InputError(f"{option} must be a symmetric matrix with no negative eigenvalue, and not all zero.")
