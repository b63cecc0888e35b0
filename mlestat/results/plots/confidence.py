"""What the likelihood says about one or two quantities, against what their covariance says."""

from contextlib import suppress
from typing import Any

import numpy as np

from mlestat.errors import InputError
from mlestat.inference import region
from mlestat.inference.profile import Profile
from mlestat.inference.wald import critical_value
from mlestat.results.plots import canvas
from mlestat.results.plots.canvas import Axes, Names

_AFFORDABLE = 3e7  # operations in one Hessian, of which a contour takes several hundred


def plot_profile(result: Any, names: Names, level: float, ax: Axes) -> Axes:
    (position,) = canvas.choose(result._description.layout, names, ~result._description.held, 1)
    profile, critical = result._profiles()[position], critical_value(level)
    if profile is None:
        raise InputError(f"{result.names[position]} is fixed, so it has no profile.")
    estimate, error = result._vector[position], result._errors[position]
    with profile.solution.problem.revisited() as problem:
        values = _profile_grid(profile, estimate, critical)
        heights = -profile.drops(values)
    ax = canvas.axes(ax, profile.name, f"{problem.criterion_name} less its maximum")
    ax.plot(values, heights, label="profile", **canvas.FOUND)
    if error > 0:
        ax.plot(values, -(((values - estimate) / error) ** 2) / 2, label="quadratic approximation", **canvas.THEORY)
    ax.axhline(-(critical**2) / 2, label=f"{100 * level:g}% limit", **canvas.GUIDE)
    ax.set_ylim(-0.9 * critical**2, 0.04 * critical**2)
    canvas.legend(ax)
    return ax


def _profile_grid(profile: Profile, estimate: float, critical: float) -> np.ndarray:
    """To beyond the limits. A side with no limit gets some multiples of the other's length."""
    ends = profile.limits(1.35 * critical)
    finite = ends[np.isfinite(ends)]
    if profile.open_side and finite.size and np.isinf(ends).any():
        estimate = profile.limits(0.3)[np.isfinite(ends)][0]  # the estimate is at infinity
    reach = 3 * np.abs(finite - estimate).max(initial=0) or max(abs(estimate), 1.0)
    low, high = np.where(np.isinf(ends), estimate + np.sign(ends) * reach, ends)
    values = np.linspace(low, high, 61)
    margin = 1e-4 * (high - low)  # a profile is followed on a scale that ends just short of an edge
    return np.unique(np.append(values, estimate).clip(profile.scale.lower + margin, profile.scale.upper - margin))


def plot_region(result: Any, names: Names, level: float, method: str | None, ax: Axes) -> Axes:
    described = result._description
    positions = canvas.choose(described.layout, names, result._errors > 0, 2)
    labels, centre = [result.names[at] for at in positions], result._vector[positions]
    exact = result._exact_along(np.equal.outer(positions, np.arange(described.held.size)))
    covariance = np.asarray(exact._basis[positions] @ exact._meat @ exact._basis[positions].T)
    if not (covariance[0, 0] > 0 and covariance[0, 1] ** 2 < (1 - 1e-12) * covariance[0, 0] * covariance[1, 1]):
        raise InputError(
            f"{labels[0]} and {labels[1]} have no joint region: one is fixed or has no standard error, or each "
            "determines the other. Name two others."
        )
    contour = None
    if method == "profile":
        contour = _contour(result, positions, level, np.inf)
    elif method is None:
        with suppress(InputError):  # where the ratio is not valid, the ellipse stands alone
            contour = _contour(result, positions, level, _AFFORDABLE)

    ax = canvas.axes(ax, labels[0], labels[1], 4.2)
    if contour is not None:
        ax.plot(*contour.T, label=f"{100 * level:g}% likelihood ratio", **canvas.FOUND)
    ellipse = region.wald_edge(np.asarray(centre), covariance, level, float(described.df))
    ax.plot(*ellipse.T, label=f"{100 * level:g}% Wald", **canvas.THEORY)
    ax.plot(*centre, **canvas.ESTIMATE)
    canvas.legend(ax)
    return ax


def _contour(result: Any, positions: np.ndarray, level: float, budget: float) -> np.ndarray | None:
    with result._solution("A likelihood-ratio region").problem.revisited() as problem:
        if problem.data.rows * (30 + problem.parameters.size**2) > budget:
            return None
        profiles = result._profiles()
        return region.ratio_edge((profiles[positions[0]], profiles[positions[1]]), level)
