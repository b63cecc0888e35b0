"""Bootstrap replicates and simulated estimates, against their normal limit."""

from typing import Any

import numpy as np

from mlestat.errors import InputError
from mlestat.inference.wald import critical_value
from mlestat.inputs.layout import listing
from mlestat.results.plots import canvas
from mlestat.results.plots.canvas import Axes, Names
from mlestat.results.plots.histogram import draw_histogram


def plot_bootstrap(result: Any, names: Names, ax: Axes) -> Axes:
    estimate = result._estimate
    (position,) = canvas.choose(estimate._description.layout, names, ~estimate._description.held, 1)
    draws, centre, error = result._draws[:, position], estimate._vector[position], estimate._errors[position]
    subject, errors = result.names[position], {"normal limit": error}
    return _plot(ax, subject, draws, f"{_count(draws, result.reps)} replicates", ("estimate", centre), errors)


def plot_study(result: Any, names: Names, n: int | None, ax: Axes) -> Axes:
    sizes = result.n.tolist()
    if n is not None and n not in sizes:
        raise InputError(f"The study has no n={n!r}, only {listing(sizes)}.")
    size = sizes.index(max(sizes) if n is None else n)
    estimates = result._estimates[size]
    succeeded = np.isfinite(estimates).all(axis=1)
    if succeeded.sum() < 2:
        raise InputError(f"Too few samples of {sizes[size]:,} rows have an estimate.")
    (position,) = canvas.choose(result._layout, names, np.ptp(estimates[succeeded], axis=0) > 0, 1)
    draws, target = estimates[succeeded, position], ("target", result._target[position])
    subject = f"{result.names[position]} at n = {sizes[size]:,}"
    if (reported := _errors_behind(result._limits[size, succeeded, position], draws, result.level)).size:
        errors = {"normal limit": np.median(reported)}
    else:
        errors = {"normal, equal variance": draws.std(ddof=1)}
    if (bound := result._bounds[size, position]) > 0:
        errors["Cramér-Rao"] = np.sqrt(bound)
    return _plot(ax, subject, draws, f"{_count(draws, result.reps)} estimates", target, errors)


def _errors_behind(limits: np.ndarray, estimates: np.ndarray, level: float) -> np.ndarray:
    """The standard errors that gave these intervals. On a log scale the ratio of the two arms shows the bending."""
    from scipy.special import exprel

    below, above = np.abs(limits.T - estimates)
    with np.errstate(all="ignore"):
        errors = above / exprel(np.log(above / below)) / critical_value(level)
    return errors[np.isfinite(errors)]


def _count(draws: np.ndarray, reps: int) -> str:
    return f"{reps:,}" if draws.size == reps else f"{draws.size:,} of {reps:,}"


def _plot(
    ax: Axes, subject: str, draws: np.ndarray, label: str, mark: tuple[str, float], errors: dict[str, float]
) -> Axes:
    """A histogram, and a normal density about the mark for each standard error."""
    if not np.ptp(draws) > 0:
        raise InputError(f"All {label} of {subject} are equal, so there is no distribution to draw.")
    ax, (name, centre) = canvas.axes(ax, subject, "density"), mark
    edges = draw_histogram(ax, draws, np.ones(draws.size), label)
    for (curve, error), style in zip(errors.items(), [{}, {"color": "C1", "linestyle": ":", "linewidth": 1.5}]):
        if not error > 0:
            continue
        reach = min(3.5 * error, np.abs(edges - centre).max() * 1.5)
        values = np.linspace(min(edges[0], centre - reach), max(edges[-1], centre + reach), 301)
        density = np.exp(-(((values - centre) / error) ** 2) / 2) / (error * np.sqrt(2 * np.pi))
        ax.plot(values, density, label=curve, **canvas.THEORY | style)
    ax.axvline(centre, label=name, **canvas.GUIDE | {"color": "0.4", "zorder": 2})
    canvas.legend(ax)
    return ax
