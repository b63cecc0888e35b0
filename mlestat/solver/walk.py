"""Walks along the profile of one coordinate, refitting the others, to see what lies on that side of a site."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from mlestat.solver import newton
from mlestat.solver.ascent import climb
from mlestat.solver.newton import Strategy
from mlestat.solver.objective import restrict
from mlestat.solver.site import Site

_REFIT = Strategy(patience=80, tolerance=1e-11)
_MOST_STATIONS = 60


class Station(NamedTuple):
    distance: float
    point: np.ndarray
    value: float


class Ending(NamedTuple):
    """`open` means that the criterion never fell, as far as it could be followed."""

    kind: Literal["rises", "falls", "open"]
    last: Station
    level: Station  # the last one before a fall


@dataclass(frozen=True)
class Walk:
    site: Site
    coordinate: int
    sign: float

    @property
    def others(self) -> np.ndarray:
        return self.site.moving & (np.arange(self.site.point.size) != self.coordinate)

    def follow(self, depth: float = 0.0) -> Ending:
        """Take growing steps, until the criterion has fallen by `depth` and by more than rounding."""
        site = self.site
        step, longest, reach = self._pace()
        path, peak, setbacks = [Station(0.0, site.point, site.value)], site.value, 0
        usual_noise = site.noise
        while path[-1].distance < reach and setbacks < 6 and len(path) < _MOST_STATIONS:
            station = self._station(path, path[-1].distance + step)
            if station is None:
                step, setbacks = step / 4, setbacks + 1
                continue
            change = abs(station.value - peak)
            noise = site.noise_at(station.point) if site.is_noisy or change > site.tolerance else 0.0
            usual_noise = max(usual_noise, noise) if len(path) == 1 and site.is_noisy else usual_noise
            if change < 10 * noise:
                if noise > 10 * usual_noise and (station.value > peak or not depth):
                    break  # further out, rounding errors can stand still and pass for a rise
            elif station.value < peak - max(site.tolerance, depth):
                if peak == site.value:
                    return Ending("falls", station, path[-1])
                break
            elif station.value > peak + site.tolerance:
                peak = station.value
            path.append(station)
            step = min(step * (2 if change > site.tolerance / 1000 or setbacks else 3), longest)
        best = max(path, key=lambda station: station.value)
        return Ending("open", path[-1], path[-1]) if peak == site.value else Ending("rises", best, best)

    def _pace(self) -> tuple[float, float, float]:
        """The first step, the longest, and the whole distance."""
        extent, spread = self.site.extent[self.coordinate], self.site.spread[self.coordinate]
        step = min(spread, extent / 25)
        is_outward = self.sign * (self.site.point - self.site.origin)[self.coordinate] > 0
        if self.site.is_noisy and is_outward and spread > extent / 10:
            return step, np.inf, extent / 12  # errors that grow with the coordinate soon drown the criterion
        if not self.site.logarithmic[self.coordinate]:
            # With no curvature at all, nothing says in which units the coordinate is measured.
            return step, np.inf, extent * (1e9 if np.isinf(spread) else 4)
        # A start in the wrong units can lie on a plateau that is many powers of ten from any effect.
        return (step, max(4.0, extent / 5), 4 * extent + 60) if spread > 100 else (step, np.inf, 4 * extent)

    def onset(self) -> tuple[float, Station] | None:
        """How the criterion begins to fall: the drop times the curvature, over the squared slope, and where.

        That is 1/2 beside a quadratic maximum or the end of a ridge, 0 at a kink, and about 1 or more on the
        way back from a limit that is only approached. If the walk had stepped over a hump, the station is on that.
        """
        site = self.site
        depth = max(1e-7 * site.unit, 100 * site.noise, 30 * site.decrement)
        kind, low, high = self.follow(depth)
        if kind != "falls":
            return None
        for _ in range(20):
            if site.value - low.value < min(1e3 * depth, max(10 * depth, 0.1 * site.unit)):
                return self._shape(low), low
            middle = self._station([low, high], (low.distance + high.distance) / 2)
            if middle is None:
                break
            if site.is_better(middle.point, middle.value):
                return 0.0, middle
            low, high = (middle, high) if site.value - middle.value > depth else (low, middle)
        return 0.0, low

    def _shape(self, station: Station) -> float:
        evaluation, j = self.site.objective.evaluate(station.point), self.coordinate
        slope, curvature = evaluation.gradient[j], -evaluation.hessian[j, j]
        if self.others.any() and evaluation.is_finite:
            root = newton.decompose(restrict(evaluation, self.others).hessian).root
            coupling = evaluation.hessian[j, self.others] @ root
            slope, curvature = (
                slope + coupling @ (evaluation.gradient[self.others] @ root),
                curvature - coupling @ coupling,
            )
        return float((self.site.value - station.value) * curvature / slope**2)

    def _station(self, path: list[Station], distance: float) -> Station | None:
        """The profile at this distance, or None if the other coordinates cannot be refitted there."""
        site, others = self.site, self.others
        guesses = [path[-1].point.copy(), _extrapolate(path[-3:], distance)]
        guesses.append(_extrapolate(path[-2:], distance))
        if len(path) == 1:
            guesses[1:] = [site.point + self.sign * distance * site.tangent(self.coordinate)]
        for guess in guesses:
            guess[self.coordinate] = site.point[self.coordinate] + self.sign * distance
        value, point = max(((site.objective.value(guess), guess) for guess in guesses), key=lambda pair: pair[0])
        if self._is_blurred(point):
            return None
        if not others.any() or np.isinf(value):
            return Station(distance, point, value) if np.isfinite(value) else None
        ascent = climb(site.objective.over(point, others), point[others], _REFIT, site.unit)
        if ascent is None:
            return None
        point[others], value = ascent.state.point, float(ascent.state.evaluation.value)
        # An unfinished refit gives a lower bound, which can prove a rise but not a fall.
        unfinished = ascent.state.decrement > (site.value - value) / 100 > site.tolerance / 100
        return None if unfinished else Station(distance, point, value)

    def _is_blurred(self, point: np.ndarray) -> bool:
        """Whether the walk has come so near a constraint that the natural values no longer follow it."""
        j, resolution = self.coordinate, self.site.objective.parameters.resolution
        return bool(self.site.logarithmic[j] and resolution(point)[j] > max(1e-3, 2 * resolution(self.site.point)[j]))


def _extrapolate(stations: list[Station], distance: float) -> np.ndarray:
    """Lagrange's polynomial through the stations."""
    total = np.zeros_like(stations[0].point)
    for station in stations:
        rest = [other.distance for other in stations if other is not station]
        total += station.point * np.prod([(distance - at) / (station.distance - at) for at in rest])
    return total
