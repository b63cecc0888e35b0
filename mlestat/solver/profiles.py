"""Ridges, limits and the edges of constraints, told apart by the profile of each suspect coordinate."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from mlestat.solver import verdicts
from mlestat.solver.site import Site
from mlestat.solver.trail import ASYMPTOTIC, FAR, Trail
from mlestat.solver.verdicts import Finding
from mlestat.solver.walk import Station, Walk

_DRIFTING = 0.05  # in extents, over the last steps of an ascent


class Shape(Enum):
    PEAK = auto()
    SPIKE = auto()  # a peak that is far blunter than its curvature at the very top says
    LEVEL = auto()
    LIMIT = auto()  # rises ever more slowly towards one end
    UNBOUNDED = auto()
    UNKNOWN = auto()


class Profile(NamedTuple):
    shape: Shape
    signs: np.ndarray  # which way each coordinate runs, where the profile leads to an end
    stations: Sequence[Station] = ()  # other points on it that are about as high


def examine_approach(site: Site, trail: Trail) -> Finding | None:
    """A limit that rounding errors hide from any probe, but that the ascent was plainly heading for."""
    if trail.has_turned_back or (seen := trail.last_clear_view(site)) is None:
        return None
    (view, run), trail.has_turned_back = seen, True
    drift = (view.point - run[0].point) / view.extent * view.suspects
    if not drift.any():
        return None
    leader, signs = int(np.argmax(np.abs(drift))), np.sign(drift) * (np.abs(drift) > 0.05 * np.abs(drift).max())
    if not _ends_on_edge(view, signs):
        return verdicts.runaway(view, view.moving, signs, leader, [Station(0.0, run[0].point, run[0].value)])
    found = examine(view, trail, signs)
    # On such an approach, the Newton decrement is the gain that is still to come.
    return found if isinstance(found, np.ndarray) else replace(found, value=view.value + view.decrement)


def examine(first: Site, trail: Trail, known_edges: np.ndarray | None = None) -> Finding:
    """Take the suspects in turn. One on a ridge or an edge is held, and the rest are looked at again."""
    straight, edges = _straight_ridges(first), np.zeros(first.point.size) if known_edges is None else known_edges
    site, ridges = first.holding(straight | (edges != 0)), straight.copy()
    cleared, stations = np.zeros(first.point.size, bool), list[Station]()
    while (waiting := site.suspects & ~cleared).any():
        drift, beside = trail.late_drift(site), _edges_beside(site, waiting)
        j = int(np.argmax(np.where(waiting, 1e3 * np.abs(beside) + np.abs(drift) + 1e-3 * _weakness(site), -1)))
        profile = _trace(site, j, drift, beside[j], bool(edges.any()))
        if isinstance(profile, np.ndarray):
            return profile
        signs = profile.signs * site.suspects
        if profile.shape is Shape.UNKNOWN:
            return verdicts.unknown(first)
        if profile.shape is Shape.SPIKE:
            return verdicts.kink(first, site.suspects, first.root)
        if profile.shape is Shape.PEAK:
            cleared[j] = True
            continue
        if profile.shape is Shape.LEVEL:
            ridges[j] = True
            stations += profile.stations
        elif profile.shape is Shape.LIMIT and (signs[j] == beside[j] or _ends_on_edge(site, signs)):
            edges[j] = signs[j]
        else:
            signs = np.where(np.abs(drift) > _DRIFTING, np.sign(drift) * site.suspects, signs)
            if profile.shape is Shape.UNBOUNDED:
                return verdicts.unbounded(first, signs != 0, first.run_out(signs))
            path = profile.stations or [Station(0.0, foot.point, foot.value) for foot in trail.approach(site)]
            return verdicts.runaway(first, first.moving & ~cleared, signs, j, () if ridges.any() else path)
        site = site.holding(ridges | (edges != 0))

    if not site.is_stationary or site.upward.size:
        return verdicts.unknown(first)
    if not ridges.any() and not edges.any():
        return verdicts.regular(site)
    undetermined = verdicts.displaced(site, stations) | verdicts.unsteady(site, stations[:1])
    if straight.any():
        undetermined |= first.in_null_space(first.objective.parameters.jacobian(first.point))
    if ridges.any() and not undetermined.any():
        undetermined = verdicts.owners(site, ridges)
    if not edges.any():
        return verdicts.ridge(first, undetermined, site.root)
    outcome = verdicts.on_constraint(site, edges)
    # An element can lose its meaning on an edge, as a component's mean does at a weight of zero.
    culprits = outcome.culprits | undetermined
    if (undetermined & ~outcome.culprits).any() and _is_flat_off_edges(site, edges):
        return verdicts.ridge(first, culprits, site.root)
    return replace(outcome, culprits=culprits)


def _trace(site: Site, j: int, drift: np.ndarray, edge: float, is_on_edge: bool) -> Profile | np.ndarray:
    """The profile of one coordinate, or a higher point on it. `edge` is a side known to be level to its end."""
    sign = edge or np.sign(drift[j] if abs(drift[j]) > _DRIFTING / 5 else site.evaluation.gradient[j]) or 1.0
    walks, endings = [Walk(site, j, -sign)] if edge else [Walk(site, j, sign), Walk(site, j, -sign)], []
    for walk in walks:
        endings.append(walk.follow())
        if endings[-1].kind == "rises":
            return endings[-1].last.point
    still, falling = np.zeros(site.point.size), [walk for walk, end in zip(walks, endings) if end.kind == "falls"]
    stations = [station for ending in endings for station in (ending.level, ending.last)]
    is_level = site.is_stationary and any(station.distance for station in stations)
    otherwise = Profile(Shape.LEVEL if is_level else Shape.UNKNOWN, still, stations)
    if len(falling) == 2:
        variance = site.root[j] @ site.root[j]
        ratios = [2 * variance * (site.value - end.last.value) / end.last.distance**2 for end in endings]
        # With no level stretch, one blunt side is enough: the other may be the cliff that a far outlier makes.
        bluntness = max(ratios) if any(end.level.distance for end in endings) else min(ratios)
        if bluntness < 1 / 3 and site.is_stationary and site.moving.all() and not site.null.size:
            return Profile(Shape.SPIKE, still)
        return Profile(Shape.PEAK, still) if all(1 / 3 < ratio < 3 for ratio in ratios) else otherwise

    if is_on_edge and not falling:
        return otherwise  # the coordinate has lost its meaning there, however it drifted on the way
    onset = falling[0].onset() if falling else None
    if onset is not None:
        shape, station = onset
        if station.value > site.value:
            return station.point
        chord = (site.point - station.point) / site.extent
        signs = np.sign(chord) * (np.abs(chord) > 0.1 * abs(chord[j]))
        signs[j] = np.sign(chord[j])
        if shape > ASYMPTOTIC and site.decrement < 1e-2 * site.unit + 30 * site.noise:
            return Profile(Shape.LIMIT, signs, [station])
        is_unsettled = not site.is_stationary or site.noise > 1e-3 * site.unit
        if is_unsettled and abs(drift[j]) < _DRIFTING:
            return Profile(Shape.UNBOUNDED if _has_run_far(site, j) else Shape.UNKNOWN, signs)
    # Rounding can hide the shape, and complete separation has many paths to one limit. The ascent has still seen it.
    if drift[j] * sign > _DRIFTING and (onset is None or falling[0].sign != sign):
        return Profile(Shape.LIMIT, np.sign(drift) * (np.abs(drift) > _DRIFTING))
    return otherwise


def _straight_ridges(site: Site) -> np.ndarray:
    """One coordinate to hold for each direction of no curvature, if all of them are level for a long way."""
    from scipy.linalg import qr

    held = np.zeros(site.point.size, bool)
    if site.null.size and all(map(site.is_level, site.null.T)):
        scale = np.where(np.isfinite(site.spread), site.spread, 1.0)
        order = qr((site.null / scale[:, None]).T, mode="r", pivoting=True)[1]
        held[order[: site.null.shape[1]]] = True
    return held


def _edges_beside(site: Site, candidates: np.ndarray) -> np.ndarray:
    """For each coordinate, the side on which it can go alone to the edge of its constraint for free, or zero."""
    sides = np.zeros(site.point.size)
    for j in np.flatnonzero(candidates & site.logarithmic):
        for sign in (1, -1):
            move = sign * np.eye(site.point.size)[j]
            if _ends_on_edge(site, move):
                sides[j] += sign * (abs(site.objective.value(site.point + 30 * move) - site.value) < site.tolerance)
    return sides


def _ends_on_edge(site: Site, signs: np.ndarray) -> bool:
    return bool(np.isfinite(site.objective.parameters.natural(site.run_out(signs))).all())


def _is_flat_off_edges(site: Site, edges: np.ndarray) -> bool:
    """Whether a ridge is the model's own, and not there only because of the edges."""
    inside = np.where(edges != 0, np.clip(site.point, -2, 2), site.point)
    return bool(Site.survey(site.objective, inside, edges == 0, site.unit, site.origin).null.size)


def _weakness(site: Site) -> np.ndarray:
    """Between 0 and 1: how loosely the curvature pins each coordinate, for its extent."""
    error = np.sqrt(np.sum(site.root**2, axis=1) + 1e10 * np.sum(site.null**2, axis=1))
    return np.clip(np.log(error / site.extent + 1e-300) / 200 + 0.5, 0, 1)


def _has_run_far(site: Site, j: int) -> bool:
    if site.logarithmic[j]:
        return bool(abs(site.point[j] - site.origin[j]) > FAR)
    return bool(abs(site.point[j]) > np.exp(FAR) * max(abs(site.origin[j]), 1))
