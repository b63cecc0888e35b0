"""Maximum likelihood."""

from collections.abc import Callable, Mapping
from typing import Any

from mlestat.engine.tracing import require_scalar
from mlestat.estimators.common import bind, deliver, solve
from mlestat.estimators.likelihood import Likelihood
from mlestat.inference.covariances import as_covariance
from mlestat.inputs.parameters import Parameters
from mlestat.results.fit import Fit


def mle(
    loglik: Callable[[Any, Any], Any],
    data: Any,
    init: Any,
    *,
    frequencies: Any = None,
    weights: Any = None,
    cov: Any = None,
    fixed: Mapping[str, Any] | None = None,
    missing: str = "raise",
    strict: bool = True,
    starts: Any = None,
) -> Fit:
    """Maximise the sum over rows of `loglik(params, row)`.

    >>> import jax.numpy as jnp, mlestat as ml
    >>> waits = [1.0, 4.0, 0.5, 2.5]
    >>> fit = ml.mle(lambda p, y: jnp.log(p["rate"]) - p["rate"] * y, waits, {"rate": ml.positive(1.0)})
    >>> print(f"{fit.params['rate']:.3f} +- {fit.se['rate']:.3f}")
    0.500 +- 0.250

    Args:
        loglik: The log-likelihood of one observation, written with `jax.numpy`.
        data: An array, a pytree of arrays with rows on the first axis, or a data frame.
        init: The start: any pytree, whose leaves may be wrapped by a constraint such as `ml.positive`.
        frequencies: How often each row occurs, as an array or a column's name.
        weights: Sampling weights, as an array or a column's name. Their scale does not matter.
        cov: `"observed"` (the default), `"opg"` or `"sandwich"` (the default with `weights`).
        fixed: Values at which to hold leaves or elements, as in `{"sigma": 1, "beta[2]": 0}`.
        missing: `"raise"`, or `"drop"` to leave out rows with NaN in a column that is read.
        strict: Whether a fit that is not ok raises `EstimationError`, or is returned.
        starts: A number of starts in all, or a list of further ones. The highest maximum wins.
    """
    parameters = Parameters(init, fixed)
    function = bind(loglik, "loglik", parameters.layout, data, frequencies, weights, missing)
    require_scalar(function.traced, "loglik")
    default = "observed" if weights is None else "sandwich"
    covariance = as_covariance(default if cov is None else cov).bind(function.data)
    problem = Likelihood(function, parameters)
    outcome, others = solve(problem, starts)
    return deliver(problem, outcome, covariance, strict, others)
