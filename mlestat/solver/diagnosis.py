"""Finds out what an uncertified ascent has come to. It never judges by the size of an estimate.

Each examination gives an outcome, or a higher point from which to climb on, or None if its cause is not the one.
"""

from dataclasses import replace

import numpy as np

from mlestat.solver import kinks, poles, profiles, verdicts, walls
from mlestat.solver.ascent import Ascent
from mlestat.solver.objective import Objective
from mlestat.solver.outcome import Outcome
from mlestat.solver.site import Site
from mlestat.solver.trail import Trail
from mlestat.solver.verdicts import Finding

_MOST_RESTARTS = 25


def diagnose(objective: Objective, ascent: Ascent) -> Outcome:
    trail, point, unit = Trail(ascent), ascent.state.point, ascent.state.unit
    for _ in range(_MOST_RESTARTS):
        site = Site.survey(objective, point, np.ones(point.size, bool), unit, trail.origin)
        trail.iterations += site.iterations
        found = _examine(site, trail)
        if isinstance(found, Outcome):
            return replace(found, iterations=trail.iterations)
        point = trail.climb_on(objective, found, unit)
    return replace(verdicts.unknown(site.moved_to(point)), iterations=trail.iterations)


def _examine(site: Site, trail: Trail) -> Finding:
    if not site.evaluation.is_finite:
        return verdicts.unknown(site)
    if (limit := profiles.examine_approach(site, trail)) is not None:
        return limit
    if (pole := poles.examine(site, trail)) is not None:
        return pole
    if site.is_stationary and (higher := site.better_nearby()) is not None:
        return higher
    if site.is_stationary and not site.suspects.any():
        return verdicts.regular(site)
    for examine in (walls.examine, kinks.examine):
        if (found := examine(site, trail)) is not None:
            return found
    if not site.is_stationary and (higher := site.better_nearby()) is not None:
        return higher
    return profiles.examine(site, trail)
