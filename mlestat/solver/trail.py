"""The path that led to a site. Far out, where rounding has drowned the criterion, it is the best evidence left."""

import numpy as np

from mlestat.solver.ascent import Ascent, Footprint, climb
from mlestat.solver.newton import Strategy
from mlestat.solver.objective import Objective
from mlestat.solver.site import Site

# Of the gain still to come, over the Newton decrement. A quadratic maximum gives 1/2 and a quartic one 3/4.
ASYMPTOTIC = 0.8
FAR = 12.0  # the log of a factor by which a parameter must have grown or shrunk to count as having run far
_STRIDES = 3  # in a row, to show a pattern


class Trail:
    def __init__(self, ascent: Ascent) -> None:
        self.footprints, self.origin = list(ascent.trail), ascent.trail[0].point
        self.iterations, self.met_wall = ascent.iterations, ascent.met_wall
        self.has_followed_walls = self.has_turned_back = False

    def climb_on(self, objective: Objective, point: np.ndarray, unit: float) -> np.ndarray:
        ascent = climb(objective.evaluate, point, Strategy(patience=200), unit)
        if ascent is None:
            return point
        self.footprints += ascent.trail
        self.iterations, self.met_wall = self.iterations + ascent.iterations, ascent.met_wall
        return ascent.state.point

    def approach(self, site: Site) -> list[Footprint]:
        """The last steps that stand out from rounding, if they closed in as slowly as on a limit."""
        least, most = 10 * site.tolerance, max(1e-2 * site.unit, 1e4 * site.tolerance)
        is_late = lambda foot: max(least, ASYMPTOTIC * foot.decrement) < site.value - foot.value < most
        late = list(filter(is_late, self.footprints))
        return late if len(late) >= 3 else []

    def late_drift(self, site: Site) -> np.ndarray:
        """How far, in extents, each coordinate moved over the approach."""
        approach = self.approach(site)
        return (site.point - approach[0].point) / site.extent if approach else np.zeros(site.point.size)

    def last_clear_view(self, site: Site) -> tuple[Site, list[Footprint]] | None:
        """Where even strides towards a limit were broken off by rounding errors, not by a maximum; and those strides.

        Beyond that place the values mean nothing: they can show a peak, a kink or a plateau that is not there.
        """
        linear, outward = _linear_steps(self.footprints, site.unit), (site.point - self.origin) / site.extent
        for end in range(linear.size, _STRIDES - 1, -1):
            if not linear[end - _STRIDES : end].all():
                continue
            run = self.footprints[end - _STRIDES : end + 1]
            steps = np.diff([foot.point for foot in run], axis=0) / site.extent
            progress = steps @ steps[0] / (steps[0] @ steps[0])
            is_onward = min((site.point - run[0].point) / site.extent @ steps[0], steps[0] @ outward) > 0
            if not (progress.min() > 0.85 and is_onward and run[-1].value - run[0].value > run[0].decrement / 2):
                continue
            view = site.moved_to(run[-1].point)
            is_drowning = view.is_noisy and view.decrement < 1e3 * view.noise and view.noise < 1e-3 * view.unit
            return (view, run) if is_drowning else None
        return None

    def late_growth(self, site: Site) -> np.ndarray:
        """The logs of the factors by which the coordinates grew over the last long run, if its gains kept coming."""
        for foot in reversed(self.footprints):
            growth = site.log_size(site.point) - site.log_size(foot.point)
            growth[~np.isfinite(growth)] = 0
            if np.abs(growth).max() > FAR:
                return growth * (site.value - foot.value > 0.1 * FAR * site.unit)
        return np.zeros(site.point.size)


def has_lingered(ascent: Ascent) -> bool:
    """Whether an ascent closed in linearly, as on a limit. Rounding errors far out can then fake its certificate."""
    return len(ascent.trail) > _STRIDES and _linear_steps(ascent.trail, ascent.state.unit).sum() >= _STRIDES


def _linear_steps(footprints: list[Footprint], unit: float) -> np.ndarray:
    """Which steps cut a small decrement by only a modest factor, where near a maximum they would square it."""
    decrements = np.array([foot.decrement for foot in footprints])
    before, after = decrements[:-1], decrements[1:]
    return (before < unit) & (after > 0.2 * before) & (after < 0.8 * before)
