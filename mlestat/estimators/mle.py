"""Maximum likelihood."""

from collections.abc import Callable, Mapping
from typing import Any

from mlestat.covariance.kinds import as_covariance
from mlestat.engine.binding import bind
from mlestat.engine.tracing import require_scalar
from mlestat.estimators.likelihood import Likelihood
from mlestat.estimators.penalties import as_penalty
from mlestat.estimators.routes import fit_likelihood
from mlestat.inputs.parameters import Parameters
from mlestat.inputs.processes import jointly
from mlestat.results.fit import Fit
from mlestat.solver.first_stage import check_solver


@jointly
def mle(
    loglik: Callable[[Any, Any], Any],
    data: Any,
    init: Any,
    *,
    frequencies: Any = None,
    weights: Any = None,
    cov: Any = None,
    fixed: Mapping[str, Any] | None = None,
    by: Any = None,
    missing: str = "raise",
    strict: bool = True,
    penalty: Any = None,
    starts: Any = None,
    solver: Any = None,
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
        cov: `"observed"` (the default), `"sandwich"` (the default with `weights`), `"opg"`, `ml.cluster`,
            `ml.hac` or `ml.expected`.
        fixed: Values at which to hold leaves or elements, as in `{"sigma": 1, "beta[2]": 0}`.
        by: A label for each row, or a column's name, for one fit per label.
        missing: `"raise"`, or `"drop"` to leave out rows with NaN in a column that is read.
        strict: Whether a fit that is not ok raises `EstimationError`, or is returned.
        penalty: A function of the parameters to subtract from the log-likelihood, or `"firth"`.
        starts: A number of starts in all, or a list of further ones. The highest maximum wins.
        solver: An optax optimiser, to run from `init` before Newton's method takes over.
    """
    check_solver(solver)
    parameters = Parameters.read(init, fixed)
    function = bind(loglik, "loglik", parameters.layout, data, frequencies, weights, missing)
    require_scalar(function.traced, "loglik")
    default = "observed" if weights is None else "sandwich"
    covariance = as_covariance(default if cov is None else cov).bind(function.data)
    problem = Likelihood(function, parameters, as_penalty(penalty, parameters, covariance))
    return fit_likelihood(problem, covariance, by, strict, starts, solver)
