"""Maxima on the edge of the support, beyond which the likelihood is zero: an interior-point method."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlestat.solver import profiles, verdicts
from mlestat.solver.ascent import climb
from mlestat.solver.newton import Strategy
from mlestat.solver.objective import Objective
from mlestat.solver.outcome import Cause, Outcome
from mlestat.solver.site import Site
from mlestat.solver.trail import Trail
from mlestat.solver.verdicts import Finding

# A heavy barrier first, or the path hugs the walls and crawls.
_WEIGHTS = np.array([0.3, 0.1, 0.03, *10.0 ** -np.arange(2, 13)])
_CLIFF = 1e5  # a sudden fall this deep is someone's stand-in for minus infinity


class Contact(NamedTuple):
    point: np.ndarray
    touching: np.ndarray  # the coordinates on which an edge that is reached depends


def examine(site: Site, trail: Trail) -> Finding | None:
    if site.is_stationary or trail.has_followed_walls:
        return None
    retreat = _retreat(site)
    if not (trail.met_wall or retreat.any()):
        return None
    trail.has_followed_walls = True
    earlier = [foot.point for foot in trail.footprints if foot.value < site.value - 0.1 * site.unit]
    for start in [(earlier or [trail.origin])[-1], *([site.point + retreat] if retreat.any() else [])]:
        contact = _slide(site, start, trail)
        if contact is not None and site.objective.value(contact.point) > site.value - 1e-5 * site.unit:
            return _examine_rest(site, contact, trail) if contact.touching.any() else contact.point
    return None


def _retreat(site: Site) -> np.ndarray:
    """A short step away from the walls that block single coordinates."""
    scale = np.minimum(site.spread, site.extent)
    steps = np.maximum(1e-9 * scale, 16 * site.objective.parameters.resolution(site.point))
    floor = site.value - _CLIFF * site.unit
    blocked = [[site.objective.value(site.point + s * step) < floor for step in np.diag(steps)] for s in (1, -1)]
    return 1e3 * steps * np.subtract(blocked[1], blocked[0], dtype=float)


def _slide(site: Site, point: np.ndarray, trail: Trail) -> Contact | None:
    """Maximise with a logarithmic barrier at every row's edge, and let the barrier fade."""
    objective, reached, stiffness = site.objective, np.inf, None
    for weight in _WEIGHTS * site.unit:
        criterion = objective.criterion.with_barrier(weight)
        if criterion is None:
            return None
        strategy = Strategy(patience=200, tolerance=weight / 1e3 / site.unit)
        ascent = climb(Objective(criterion, objective.parameters).evaluate, point, strategy, site.unit)
        if ascent is None or not ascent.state.decrement < weight:
            if ascent is not None and weight > 0.02 * site.unit:
                continue  # with several walls to a row, a heavy barrier can outweigh the likelihood
            break
        point, reached, stiffness = ascent.state.point, weight, np.abs(ascent.state.evaluation.hessian.diagonal())
        trail.iterations += ascent.iterations
    if stiffness is None or reached > 1e-6 * site.unit:
        return None
    return Contact(point, stiffness > 1e3 * np.abs(objective.evaluate(point).hessian.diagonal()))


def _examine_rest(site: Site, contact: Contact, trail: Trail) -> Finding:
    """The coordinates that touch no wall may still have a trouble of their own."""
    rest = Site.survey(site.objective, contact.point, ~contact.touching, site.unit, site.origin)
    found = profiles.examine(rest, trail) if rest.suspects.any() else verdicts.regular(rest)
    if not isinstance(found, Outcome):
        return found
    culprits = found.culprits | verdicts.owners(rest, contact.touching)
    return replace(found, cause=Cause.SUPPORT if found.cause.status.ok else found.cause, culprits=culprits)
