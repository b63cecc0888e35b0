"""A weighted histogram that far outliers do not flatten."""

import numpy as np

from mlestat.results.plots import canvas
from mlestat.results.plots.canvas import Axes

_FAR = 8  # interquartile ranges


def draw_histogram(ax: Axes, values: np.ndarray, weights: np.ndarray, label: str, is_whole: bool = False) -> np.ndarray:
    """The heights are densities among all values, also where some are out of view. Returns the edges."""
    lower, upper = np.quantile(values, [0.25, 0.75], weights=weights, method="inverted_cdf")
    spread = upper - lower or np.ptp(values) or 1.0
    seen = values[(lower - _FAR * spread <= values) & (values <= upper + _FAR * spread)]
    if is_whole:
        width = np.ceil((np.ptp(seen) + 1) / 60)
        edges = np.arange(seen.min(), seen.max() + width + 1, width) - 0.5
    else:
        count = np.ptp(seen) * values.size ** (1 / 3) / (2 * spread)  # the rule of Freedman and Diaconis
        edges = np.histogram_bin_edges(seen, int(np.clip(count, 5, 60)))
    shares = np.histogram(values, edges, weights=weights)[0] / weights.sum()
    if seen.size < values.size:
        label += f" ({100 * (1 - shares.sum()):.2g}% out of view)"
    bars = {"align": "edge", "edgecolor": "white", "linewidth": 0.5}
    ax.bar(edges[:-1], shares / np.diff(edges), np.diff(edges), label=label, **canvas.BARS, **bars)
    return edges
