"""From the name of a plot to the function that draws it."""

from typing import Any

from mlestat.errors import InputError
from mlestat.extras import require
from mlestat.inference.wald import critical_value
from mlestat.inputs.layout import suggest
from mlestat.numerics.arrays import is_traced
from mlestat.results.plots.canvas import Axes, Names
from mlestat.results.plots.coefficients import plot_coefficients
from mlestat.results.plots.confidence import plot_profile, plot_region
from mlestat.results.plots.distribution import plot_density, plot_quantiles
from mlestat.results.plots.path import plot_path

_KINDS = ("coefficients", "profile", "region", "density", "qq", "path")


def plot_estimate(result: Any, kind: str, names: Names, level: float, method: str | None, ax: Axes) -> Axes:
    require("matplotlib", "plot")
    critical_value(level)
    if kind not in _KINDS:
        raise InputError(f"There is no plot of kind {kind!r}. {suggest(kind, _KINDS)}")
    if method not in (None, "wald", "profile"):
        raise InputError(f'method must be "wald" or "profile", not {method!r}.')
    if is_traced(result._vector):
        raise InputError("A plot cannot be drawn under jit, vmap or grad. Return the fit, and plot it outside.")
    if kind == "coefficients":
        return plot_coefficients(result, names, level, method, ax)
    result._require_single(f"A plot of kind {kind!r}")
    if kind == "profile":
        return plot_profile(result, names, level, ax)
    if kind == "region":
        return plot_region(result, names, level, method, ax)
    if not hasattr(result, "status"):
        raise InputError(f"A plot of kind {kind!r} is of a fit, not of a quantity derived from one.")
    if kind == "path":
        return plot_path(result, names, ax)
    return plot_density(result, ax) if kind == "density" else plot_quantiles(result, ax)
