"""Estimates with their intervals."""

from typing import Any

import numpy as np

from mlestat.errors import InputError
from mlestat.results.plots import canvas
from mlestat.results.plots.canvas import Axes, Names

_MOST_COLOURS = 10
_MOST_LABELS = 60


def plot_coefficients(result: Any, names: Names, level: float, method: str | None, ax: Axes) -> Axes:
    """A row for each element, with a colour for each group; or for one element, a row for each group."""
    described = result._description
    positions = canvas.choose(described.layout, names, ~described.held)
    vectors = np.asarray(result._vector).reshape(-1, len(result.names))[:, positions]
    limits = _limits(result, positions, level, method).reshape(*vectors.shape, 2)
    rows, subject = [result.names[at] for at in positions], "estimate"
    series = list(map(str, range(len(vectors)) if described.groups is None else described.groups))
    if result._vector.ndim > 1 and positions.size == 1:
        vectors, limits, rows, series, subject = vectors.T, limits.swapaxes(0, 1), series, rows, rows[0]
    if len(series) > _MOST_COLOURS:
        raise InputError(f"{len(series):,} groups are too many to tell apart. Plot one element: names={rows[0]!r}.")

    height = min(1.0 + len(rows) * (0.18 + 0.1 * len(series)), 12)
    ax = canvas.axes(ax, f"{subject}, with {100 * level:g}% {'profile ' * (method == 'profile')}interval", "", height)
    places = np.arange(len(rows)) + (np.arange(len(series))[:, None] - (len(series) - 1) / 2) * 0.7 / len(series)
    style = {"linestyle": "none", "marker": "o", "markersize": 4.5 if len(rows) <= _MOST_LABELS else 2}
    points = [ax.plot(*pair, label=label, **style)[0] for *pair, label in zip(vectors, places, series)]
    for ends, own, drawn in zip(limits, places, points):
        _draw_intervals(ax, ends, own, drawn.get_color(), limits[np.isfinite(limits)], vectors)
    if ((described.lower[positions] < 0) & (described.upper[positions] > 0)).any() and _is_near_zero(limits):
        ax.axvline(0, **canvas.GUIDE)
    step = -(-len(rows) // _MOST_LABELS)
    ax.set_yticks(range(0, len(rows), step), rows[::step], **canvas.PLAIN)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    if hasattr(result, "ok") and not np.ndim(result.ok) and not result.ok:
        ax.set_title(f"not estimates: the status is {result.status}", loc="right", fontsize="small", **canvas.PLAIN)
    if len(series) > 1:
        canvas.legend(ax, points)
    return ax


def _limits(result: Any, positions: np.ndarray, level: float, method: str | None) -> np.ndarray:
    if method == "profile":
        return result._profile_limits(level, positions)
    return np.asarray(result._wald_limits(level))[..., positions, :]


def _draw_intervals(ax: Axes, ends: np.ndarray, places: np.ndarray, colour: Any, *others: np.ndarray) -> None:
    """An endless interval runs past all else, and ends in an arrowhead."""
    extent = np.concatenate([own[np.isfinite(own)] for own in others])
    if not extent.size:
        return
    margin = 0.1 * (np.ptp(extent) or 1.0)
    shown = np.clip(ends, extent.min() - margin, extent.max() + margin)
    ax.hlines(places, *shown.T, color=colour, linewidth=1.4)
    for side, marker in enumerate("<>"):
        if (endless := np.isinf(ends[:, side])).any():
            ax.plot(shown[endless, side], places[endless], marker, color=colour, markersize=5)


def _is_near_zero(limits: np.ndarray) -> bool:
    """Whether a line at zero leaves room to see the intervals."""
    finite = limits[np.isfinite(limits)]
    return bool(finite.size and np.abs(finite).min() <= 2 * np.ptp(finite))
