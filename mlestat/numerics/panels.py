"""How a continuum or the counts are cut into panels, and where the nodes of a panel lie.

A panel is a row (anchor, near, far), and a position in it is a fraction from 0 to 1. Each panel has two sets
of nodes: a survey that includes its ends and judges it, and a shorter rule that is handed to the caller.
"""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial.chebyshev import chebvander

from mlestat.numerics.arrays import EPSILON
from mlestat.numerics.integrand import Integrand

NODES = 16
FARTHEST = 1e60  # a fifth power does not overflow here, which would pass for a tail that ends
# Counts beyond the panels, where a log-density shows a divergence if it exceeds what rounding could add for each.
FAR_COUNTS, FAR_ROUNDING = 10.0 ** np.arange(15, 296, 20), 1e-8
_NEAREST = 1e-290
_FIRST_EDGES = (1e-16, 1e-3, 0.1, 10.0, 1e3, 1e5, 1e9)  # closest together at the scales of everyday data
_SCAN = 256
_OCTAVES = 40
_GUARD = 0.05  # a survey also looks this far beyond each end, to tell a peak from a slope


class Sample(NamedTuple):
    points: Array
    log_density: Array
    factors: Array
    log_stretch: Array  # of the map from fractions to points


class Nodes(NamedTuple):
    """Nodes as fractions. The first row of `checks` integrates a survey, and the others give its error."""

    rule: np.ndarray
    weights: np.ndarray
    survey: np.ndarray
    checks: np.ndarray


@dataclass(frozen=True)
class Continuum:
    """Panels are even in the log of the distance to their anchor: the nearer finite end, or else zero.

    That turns the power laws of heavy tails and of singular ends into smooth exponentials.
    """

    lower: float
    upper: float
    negligible: ClassVar[float] = -50.0
    spacing: ClassVar[float] = EPSILON

    def _rays(self) -> list[np.ndarray]:
        """For each half of the support: its anchor, then the edges of its first panels going outwards."""
        ends = [(end, sign) for end, sign in ((self.lower, 1), (self.upper, -1)) if np.isfinite(end)]
        rays = []
        for anchor, sign in ends or [(0.0, 1), (0.0, -1)]:
            nearest = max(abs(np.nextafter(anchor, sign * np.inf) - anchor), _NEAREST)
            last = (self.lower + self.upper) / 2 if len(ends) == 2 else anchor + sign * FARTHEST
            steps = [step for step in _FIRST_EDGES if 4 * nearest < step < abs(last - anchor) / 2]
            rays.append(np.array([anchor, *(anchor + sign * step for step in (nearest, *steps)), last]))
        return rays

    def extremes(self) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of a point where the panels stop and one further in, and their distances to the anchor."""
        pairs = [(ray[0], ray[1], ray[0] + 256 * (ray[1] - ray[0])) for ray in self._rays()]
        if np.isinf(self.upper - self.lower):
            pairs += [(ray[0], ray[-1], ray[0] + (ray[-1] - ray[0]) / 256) for ray in self._rays()]
        table = np.array(pairs)
        return table[:, 1:], np.abs(table[:, 1:] - table[:, :1])

    def first_panels(self, integrand: Integrand) -> Array:
        """Scan densely and cut at the sharpest peaks: a peak on the edge of a panel cannot be lost."""

        def cut(panel: Array) -> Array:
            fractions = np.linspace(0, 1, _SCAN)
            values = self.sample(integrand, panel, fractions).log_density
            left, middle, right = values[:-2], values[1:-1], values[2:]
            drops = jnp.where((middle > left) & (middle >= right), middle - jnp.minimum(left, right), 0.0)
            fraction = jnp.where(drops.max() > 0.01, (jnp.argmax(drops) + 1) / (_SCAN - 1), 0.5)
            return _halves(panel, _locate(panel, fraction))

        panels = [(ray[0], near, far) for ray in self._rays() for near, far in pairwise(ray[1:])]
        return jax.vmap(cut)(jnp.array(panels)).reshape(-1, 3)

    def nodes(self, panel: Array) -> Nodes:
        return _nodes(np.inf)

    def sample(self, integrand: Integrand, panel: Array, fractions: Array | np.ndarray) -> Sample:
        anchor, near, far = panel
        # Keep a hair inside the panel, so that a jump on its edge is not seen.
        low, high = jnp.minimum(near, far), jnp.maximum(near, far)
        points = _locate(panel, fractions)
        inside = jnp.clip(points, low + 2 * EPSILON * jnp.abs(low), high - 2 * EPSILON * jnp.abs(high))
        points = jnp.where((fractions < 0) | (fractions > 1), points, inside)
        points = jnp.clip(points, np.nextafter(self.lower, np.inf), np.nextafter(self.upper, -np.inf))
        log_density, factors = integrand(points)
        log_distance = jnp.log(jnp.abs(near - anchor)) + fractions * _span(panel)
        if any(ray[0] for ray in self._rays()):
            # Beside an end such as 1, rounding moves a node by much of its distance. Undo that for a pole.
            rounded = jnp.log(jnp.abs(points - anchor))
            power = (log_density[-2] - log_density[1]) / (rounded[-2] - rounded[1])
            log_distance += jnp.where((power < 0) & (power > -1), power, 0.0) * (log_distance - rounded)
        return Sample(points, log_density, factors, log_distance + jnp.log(_span(panel)))

    def split(self, integrand: Integrand, panel: Array, column: Array, peak: Array) -> Array:
        """Cut at a jump or kink of this column's integrand, or else at `peak`, or else towards the trouble.

        Zooming in eightfold shrinks a second difference 64 times where the integrand is smooth, 8 times at
        a kink and not at all at a jump. Halving would spend some forty panels on each break.
        """
        anchor, near, far = panel
        is_point = lambda window: jnp.abs(window[2] - window[1]) <= EPSILON * jnp.abs(window[1])

        def zoom(state: tuple) -> tuple:
            window, previous, _, steps = state
            fractions = np.linspace(0, 1, 17)
            points = jnp.where(fractions == 1, window[2], _locate(window, fractions))
            log_density, factors = integrand(points)
            log_values = log_density + fractions * _span(window)
            values = jnp.exp(log_values - log_values.max()) * jnp.nan_to_num(factors[:, column])
            bends = jnp.abs(jnp.diff(values, 2)) / jnp.abs(values).max()
            worst, bend = jnp.argmax(bends), bends.max()
            broken = (24 * bend >= previous) | (bend < 1e-9)  # below that, rounding hides the kink
            return jnp.stack([anchor, points[worst], points[worst + 2]]), bend, broken, steps + 1

        unfinished = lambda state: state[2] & ~is_point(state[0]) & (state[3] < 24)
        window, bend, *_ = lax.while_loop(unfinished, zoom, (panel, jnp.zeros(()), jnp.array(True), 0))
        spot = (window[1] + window[2]) / 2
        clearance = jnp.minimum(jnp.abs(spot - near), jnp.abs(spot - far))
        place = _span(jnp.stack([anchor, near, spot])) / _span(panel)
        fraction = jnp.where(place < 0.1, 0.22, jnp.where(place > 0.9, 0.78, 0.5))
        fallback = _locate(panel, jnp.where(jnp.isnan(peak), fraction, jnp.clip(peak, 0.04, 0.96)))
        # Close to an end only a plain jump is worth a cut: shaving slivers off a pole would never finish.
        is_clear = (jnp.abs(place - 0.5) < 0.4999) | (bend > 0.1)
        is_break = is_point(window) & is_clear & (clearance > 64 * EPSILON * jnp.abs(spot))
        return _halves(panel, jnp.where(is_break, spot, fallback))


@dataclass(frozen=True)
class Counts:
    """A panel holds the whole numbers from `near` up to but not including `far`: a power of two of them."""

    negligible: ClassVar[float] = -600.0  # the mean of a rare event lies wholly in terms that look negligible
    spacing: ClassVar[float] = 0.0

    def extremes(self) -> tuple[np.ndarray, np.ndarray]:
        points = NODES * 2.0**_OCTAVES / np.array([[1, 256]])
        return points, points

    def first_panels(self, integrand: Integrand) -> Array:
        edges = [0.0, *(NODES * 2.0 ** np.arange(1, _OCTAVES + 1))]
        return jnp.array([(0.0, near, far) for near, far in pairwise(edges)])

    def nodes(self, panel: Array) -> Nodes:
        octave = jnp.round(jnp.log2((panel[2] - panel[1]) / NODES)).astype(int)
        tables = zip(*(_nodes(NODES * 2.0**k) for k in range(_OCTAVES)))
        return jax.tree.map(lambda table: jnp.asarray(table)[octave], Nodes(*map(np.stack, tables)))

    def sample(self, integrand: Integrand, panel: Array, fractions: Array | np.ndarray) -> Sample:
        _, near, far = panel
        points = jnp.maximum(near + jnp.floor(fractions * (far - near)), 0.0)
        return Sample(points, *integrand(points), jnp.full_like(points, jnp.log(far - near)))

    def split(self, integrand: Integrand, panel: Array, column: Array, peak: Array) -> Array:
        return _halves(panel, (panel[1] + panel[2]) / 2)


def _span(panel: Array) -> Array:
    anchor, near, far = panel
    return jnp.log1p((far - near) / (near - anchor))


def _locate(panel: Array, fractions: Array | np.ndarray) -> Array:
    """Measured from the panel's own edge, so that a narrow panel far from its anchor keeps every digit."""
    anchor, near, _ = panel
    return near + (near - anchor) * jnp.expm1(fractions * _span(panel))


def _halves(panel: Array, cut: Array) -> Array:
    return jnp.where(np.array([[0, 0, 1], [0, 1, 0]], dtype=bool), cut, panel)


@cache
def _nodes(cells: float) -> Nodes:
    """The nodes for the mean over the midpoints of this many equal cells; with infinitely many, an integral.

    The rule is Gauss's, from the recurrence of the discrete Legendre polynomials, and the survey is
    Chebyshev's. On a lattice both move to the nearest midpoints, which halves the rule's degree.
    """
    k = np.arange(1, NODES)
    roots, vectors = np.linalg.eigh(np.diag(k * np.sqrt((1 - (k / cells) ** 2) / (4 * k**2 - 1)), -1))
    rule, weights = (roots + 1) / 2, vectors[0] ** 2
    survey = (1 - np.cos(np.linspace(0, np.pi, 2 * NODES + 1))) / 2
    basis = lambda fractions, degree: chebvander(2 * fractions - 1, degree)
    degree = 2 * NODES if np.isinf(cells) else NODES + 3
    means = weights @ basis(rule, degree)
    means[2 * NODES :] = 1 / (1 - degree**2)  # the one degree that is beyond Gauss
    if np.isfinite(cells):
        rank = np.arange(survey.size)
        distinct = np.clip(np.round(survey * (cells - 1)), rank, cells - survey.size + rank)
        survey = ((distinct if cells > survey.size else np.minimum(rank, cells - 1)) + 0.5) / cells
        rule = (np.floor(rule * cells) + 0.5) / cells
        weights = np.linalg.solve(basis(rule, NODES - 1).T, means[:NODES])
    # The survey's last four Chebyshev coefficients are of the degree at which the rule stops being exact.
    coefficients = np.linalg.pinv(basis(survey, degree), rcond=1e-10)
    checks = np.vstack([means @ coefficients, coefficients[-4:] * (cells > NODES)])
    return Nodes(rule, weights, np.concatenate([[-_GUARD], survey, [1 + _GUARD]]), checks)
