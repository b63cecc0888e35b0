"""What all plots share: the axes, plain labels, and the choice of elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlestat.errors import InputError
from mlestat.extras import require
from mlestat.inputs.layout import Layout, listing

Axes = Any
Names = str | Sequence[str] | None

PLAIN = {"parse_math": False, "usetex": False}  # a user's dollar signs and underscores mean themselves
FOUND = {"color": "C0"}
THEORY = {"color": "0.15", "linestyle": "--", "linewidth": 1.1}
GUIDE = {"color": "0.7", "linewidth": 0.8, "zorder": 0}
BARS = {"color": "C0", "alpha": 0.4}
ESTIMATE = {"color": "0.15", "marker": "+", "markersize": 9, "linestyle": "none", "label": "estimate", "zorder": 3}


def axes(ax: Axes, xlabel: str, ylabel: str, height: float = 3.6) -> Axes:
    """The user's axes, or new ones, with these labels."""
    if ax is None:
        _, ax = require("matplotlib.pyplot", "plot").subplots(figsize=(5.4, height), layout="constrained")
        ax.spines[["top", "right"]].set_visible(False)
    elif not isinstance(ax, require("matplotlib.axes", "plot").Axes):
        raise InputError(f"ax must be one Matplotlib Axes, not a {type(ax).__name__}.")
    ax.set_xlabel(xlabel, **PLAIN)
    ax.set_ylabel(ylabel, **PLAIN)
    return ax


def legend(ax: Axes, handles: Sequence[Any] | None = None) -> None:
    """Above the axes, where it hides nothing, or beside them if it is long."""
    handles = handles or ax.get_legend_handles_labels()[0]
    labels = [handle.get_label() for handle in handles]
    above = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": len(labels), "columnspacing": 1.2}
    beside = {"loc": "upper left", "bbox_to_anchor": (1.02, 1)}
    place = above if sum(len(label) + 7 for label in labels) < 72 else beside
    box = ax.legend(handles, [""] * len(labels), frameon=False, fontsize="small", borderaxespad=0.2, **place)
    for text, label in zip(box.get_texts(), labels):  # Matplotlib may skip a label that starts with an underscore
        text.set(text=label, **PLAIN)


def whole_ticks(axis: Any) -> None:
    axis.set_major_locator(require("matplotlib.ticker", "plot").MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def choose(layout: Layout, names: Names, default: np.ndarray, count: int | None = None) -> np.ndarray:
    """The positions of the named leaves and elements, or the first `count` of those marked in `default`."""
    if names is None:
        positions = np.flatnonzero(default)[:count]
    else:
        listed = names if isinstance(names, Sequence) and not isinstance(names, str) else [names]
        positions = np.array([at for name in listed for at in layout.find(name, "The plot").flat], int)
    if not positions.size or positions.size != (count or positions.size):
        found = listing([layout.names[at] for at in positions]) or "none"
        wanted = {None: "some elements", 1: "one element", 2: "two elements"}[count]
        raise InputError(f"This plot is of {wanted} that can vary, but has {found}.")
    return positions
