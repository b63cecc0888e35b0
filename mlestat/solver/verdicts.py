"""Turns what was found about coordinates into an outcome about the user's elements: culprits and valid errors."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mlestat.solver.outcome import Cause, Outcome
from mlestat.solver.site import Site
from mlestat.solver.walk import Station

Finding = Outcome | np.ndarray  # a verdict, or a higher point from which to climb on


def regular(site: Site) -> Outcome:
    site = site.polished()
    return _outcome(Cause.REGULAR, site, _nobody(site), site.root)


def unknown(site: Site) -> Outcome:
    return _outcome(Cause.UNKNOWN, site, _irregular_elements(site, site.moving))


def kink(site: Site, kinked: np.ndarray, root: np.ndarray) -> Outcome:
    """With no curvature to invert, the root only gives the coordinates a scale, for the outer product of scores."""
    return _outcome(Cause.KINK, site, owners(site, kinked), root)


def unbounded(site: Site, running: np.ndarray, end: np.ndarray) -> Outcome:
    parameters = site.objective.parameters
    heading, culprits = parameters.natural(end), owners(site, running)
    if np.isfinite(heading).all():  # a covariance becomes singular in all its elements, not in one
        culprits |= parameters.on_edge(heading)
    return replace(_outcome(Cause.UNBOUNDED, site, culprits), heading=heading)


def ridge(site: Site, culprits: np.ndarray, root: np.ndarray | None = None) -> Outcome:
    return _outcome(Cause.RIDGE, site, culprits, root)


def runaway(site: Site, doubted: np.ndarray, signs: np.ndarray, leader: int, path: Sequence[Station]) -> Outcome:
    """`path` has points on the way to the limit, along the profile of the coordinate `leader`."""
    parameters, culprits, root = site.objective.parameters, _irregular_elements(site, doubted), site.root
    jacobian = parameters.jacobian(site.point)
    if path and culprits.sum() > 1:
        # Beside a curved path, a straight probe makes estimable elements look irregular. So hold the path still.
        rest = site.holding(np.arange(site.point.size) == leader)
        guilty = displaced(rest, path) | rest.irregular(jacobian)
        if (culprits & guilty).any() and (culprits & ~guilty).any():
            culprits, root = culprits & guilty, rest.root
    # Keep only the directions that bear on the elements which are still estimable.
    loadings = (jacobian @ root)[~culprits & ~parameters.held]
    lengths = np.maximum(np.linalg.norm(loadings, axis=1), 1e-300)
    vectors, sizes, _ = np.linalg.svd(loadings.T / lengths, full_matrices=False)
    outcome = _outcome(Cause.RUNAWAY, site, culprits, root @ vectors[:, sizes > 1e-12])
    heading = parameters.natural(site.run_out(signs))
    return replace(outcome, heading=np.where(heading == outcome.estimate, np.nan, heading))


def on_constraint(rest: Site, edges: np.ndarray) -> Outcome:
    """`edges` has the signs in which the held coordinates reach their edges."""
    rest = rest.polished()
    parameters, end = rest.objective.parameters, rest.run_out(edges)
    # A variance can vanish through plain coordinates as well, which only come close to zero.
    vanished = ~rest.logarithmic & (np.abs(end) < 1e-4 * rest.spread)
    culprits = parameters.on_edge(parameters.natural(end))
    culprits |= parameters.on_edge(parameters.natural(np.where(vanished & np.isfinite(rest.spread), 0.0, end)))
    outcome = _outcome(Cause.CONSTRAINT, rest, culprits if culprits.any() else owners(rest, edges != 0), rest.root)
    return replace(outcome, estimate=parameters.natural(end))


def owners(site: Site, coordinates: np.ndarray) -> np.ndarray:
    """The elements that depend on any of the marked coordinates."""
    depends = site.objective.parameters.jacobian(np.clip(site.point, -1, 1) + 0.1) != 0
    return depends[:, coordinates].any(axis=1)


def displaced(site: Site, stations: Sequence[Station]) -> np.ndarray:
    """The elements that differ at some station by more than its lower criterion allows an estimable one."""
    parameters, moved = site.objective.parameters, _nobody(site)
    estimate, errors = parameters.natural(site.point), _errors(site)
    for station in stations:
        allowed = 3 * np.sqrt(2 * (abs(site.value - station.value) + 10 * site.tolerance))
        moved |= np.abs(parameters.natural(station.point) - estimate) > allowed * errors
    return moved


def unsteady(site: Site, stations: Sequence[Station]) -> np.ndarray:
    """The elements whose standard error depends on the place on a ridge, like the means of twin components."""
    changed = _nobody(site)
    for station in stations:
        there = site.moved_to(station.point)
        if there.root.shape == site.root.shape and there.is_stationary:
            changed |= np.abs(np.log(_errors(there) / _errors(site))) > 0.5
    return changed


def _errors(site: Site) -> np.ndarray:
    return np.linalg.norm(site.objective.parameters.push(site.point, site.root), axis=1)


def _irregular_elements(site: Site, doubted: np.ndarray) -> np.ndarray:
    """Among the owners of the doubted coordinates, those in which the criterion is not quadratic; or else all."""
    candidates, jacobian = owners(site, doubted), site.objective.parameters.jacobian(site.point)
    lost = ~jacobian.any(axis=1)  # so far out that the slope is zero
    culprits = (site.irregular(jacobian * candidates[:, None]) | lost) & candidates
    return culprits if culprits.any() else candidates


def _nobody(site: Site) -> np.ndarray:
    return np.zeros(site.objective.parameters.values.size, bool)


def _outcome(cause: Cause, site: Site, culprits: np.ndarray, root: np.ndarray | None = None) -> Outcome:
    root = site.root[:, :0] if root is None else root
    return Outcome(cause, site.point, site.value, root, site.objective.parameters.natural(site.point), culprits)
