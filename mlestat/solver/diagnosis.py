"""Finds out what an uncertified ascent has come to. It never judges by the size of an estimate."""

from dataclasses import dataclass, field, replace

import numpy as np

from mlestat.solver import kinks
from mlestat.solver.ascent import Ascent, Footprint, climb
from mlestat.solver.newton import Strategy
from mlestat.solver.objective import Objective
from mlestat.solver.outcome import Cause, Outcome
from mlestat.solver.site import Site
from mlestat.solver.walk import Walk
from mlestat.solver.walls import slide_along_walls

_MOST_RESTARTS = 25
_ASYMPTOTIC = 0.8  # of `Walk.onset`; a quartic maximum gives 0.75
_EXTREME = 1e40  # or its inverse; much further, and powers of a parameter overflow in its derivatives
_ENDLESS = 800.0  # a logarithmic coordinate at which exp has reached 0 or infinity


def diagnose(objective: Objective, ascent: Ascent) -> Outcome:
    inquiry = _Inquiry(objective, ascent.state.unit, list(ascent.trail), ascent.iterations, ascent.met_wall)
    point = ascent.state.point
    for _ in range(_MOST_RESTARTS):
        site = inquiry.survey(point, np.ones(point.size, bool))
        found = inquiry.examine(site)
        if isinstance(found, Outcome):
            return replace(found, iterations=inquiry.iterations)
        point = inquiry.resume(found)
    site = inquiry.survey(point, np.ones(point.size, bool))
    return replace(inquiry.conclude(Cause.UNKNOWN, site), iterations=inquiry.iterations)


@dataclass
class _Inquiry:
    """Each examination gives an outcome, or a higher point from which to go on."""

    objective: Objective
    unit: float
    trail: list[Footprint]
    iterations: int
    met_wall: bool
    tried: set[str] = field(default_factory=set)

    def survey(self, point: np.ndarray, moving: np.ndarray) -> Site:
        site = Site.survey(self.objective, point, moving, self.unit, self.trail[0].point)
        self.iterations += site.iterations
        return site

    def resume(self, point: np.ndarray) -> np.ndarray:
        ascent = climb(self.objective.evaluate, point, Strategy(patience=200), self.unit)
        if ascent is None:
            return point
        self.trail += ascent.trail
        self.iterations, self.met_wall = self.iterations + ascent.iterations, ascent.met_wall
        return ascent.state.point

    def examine(self, site: Site) -> Outcome | np.ndarray:
        if not site.evaluation.is_finite:
            return self.conclude(Cause.UNKNOWN, site)
        if (pole := self.find_pole(site)) is not None:
            return pole
        if (better := site.better_nearby()) is not None:
            return better
        suspects = site.irregular(np.eye(site.point.size))
        if site.is_stationary and not suspects.any():
            return self.conclude(Cause.REGULAR, site)
        if not site.is_stationary and self.met_wall and (found := self.examine_walls(site)) is not None:
            return found
        if (found := self.examine_kinks(site, suspects)) is not None:
            return found
        return self.examine_profiles(site, suspects)

    def find_pole(self, site: Site) -> Outcome | None:
        """An ascent that ended only because floating point did, in its precision or in its range."""
        point, gradient, logarithmic = site.point, site.evaluation.gradient, self.objective.parameters.logarithmic
        size = np.where(logarithmic, point, np.log(np.abs(point)))
        outward = np.where(logarithmic, gradient, gradient * point) * np.sign(size)
        running = (np.abs(size) > np.log(_EXTREME)) & (outward > 1e-3 * self.unit)
        signs = np.sign(gradient) * (logarithmic | (size > 0))
        if not running.any():
            resolution, diagonal = self.objective.parameters.resolution(point), site.evaluation.hessian.diagonal()
            running = np.abs(diagonal) * resolution**2 + np.abs(gradient) * resolution > 1e-3 * self.unit
            blunt = [foot for foot in self.trail if foot.sharpness < 1e-12 * np.abs(diagonal).max()]
            if not running.any() or not blunt:
                return None
            nearby = [self.objective.evaluate(point + s * resolution * running).hessian.diagonal() for s in (4, -4)]
            if np.allclose(nearby, diagonal, rtol=0.1, atol=0):
                return None
            # A mean is pinned down to its last digit because a scale has collapsed: then blame the scale.
            collapsed = logarithmic & (np.abs(point - blunt[-1].point) > 5)
            running, signs = collapsed if collapsed.any() else running, np.sign(point - blunt[-1].point) * collapsed
        heading = self.limit(point, signs * running)
        culprits = self.owners(point, running)
        return self.conclude(Cause.UNBOUNDED, site, culprits, heading=heading, root=site.root[:, :0])

    def examine_walls(self, site: Site) -> Outcome | np.ndarray | None:
        if "walls" in self.tried:
            return None
        self.tried.add("walls")
        contact = slide_along_walls(site, self.trail)
        if contact is None or self.objective.value(contact.point) < site.value - 1e-5 * self.unit:
            return None
        self.iterations += contact.iterations
        if not contact.touching.any():
            return contact.point
        rest = self.survey(contact.point, ~contact.touching)
        touching = self.owners(rest.point, contact.touching)
        suspects = rest.irregular(np.eye(rest.point.size))
        found = self.examine_profiles(rest, suspects) if suspects.any() else self.conclude(Cause.REGULAR, rest)
        if not isinstance(found, Outcome) or not found.cause.status.ok:
            return found
        return replace(found, cause=Cause.SUPPORT, culprits=found.culprits | touching)

    def examine_kinks(self, site: Site, suspects: np.ndarray) -> Outcome | np.ndarray | None:
        rough = site
        if not site.is_stationary:
            point, steps = kinks.climb_over_kinks(site)
            self.iterations += steps
            evaluation = self.objective.evaluate(point)
            rough = replace(site, point=point, evaluation=evaluation) if evaluation.is_finite else site
            suspects = site.moving
        kinked = kinks.kinked_coordinates(rough, suspects)
        if kinked.any() and kinks.is_peak(rough):
            widths = kinks.widths(rough)
            return self.conclude(Cause.KINK, rough, self.owners(rough.point, kinked), root=np.diag(widths))
        if rough.value > site.value + 1e-3 * self.unit and site.is_better(rough.point, rough.value):
            return rough.point
        return None

    def examine_profiles(self, first: Site, suspects: np.ndarray) -> Outcome | np.ndarray:
        """Take the suspects in turn. One on a ridge or an edge is held, and the rest are looked at again."""
        site, cleared = first, np.zeros(first.point.size, bool)
        edges, ridge = np.zeros(first.point.size), self.straight_ridges(first)
        held = ridge.copy()
        while True:
            if (site.moving & held).any():
                site = self.survey(site.point, site.moving & ~held)
                suspects = site.irregular(np.eye(site.point.size)) & site.moving
            waiting = suspects & ~cleared
            if not waiting.any():
                break
            drift = self.late_drift(site)
            j = int(np.argmax(np.where(waiting, np.abs(drift) + 1e-3 * self.weakness(site), -1)))
            found = self.classify(site, j, drift)
            if isinstance(found, np.ndarray):
                return found
            kind, signs = found
            if kind == "regular":
                cleared[j] = True
            elif kind == "ridge":
                ridge[j] = held[j] = True
            elif kind == "limit" and np.isfinite(self.limit(site.point, signs * suspects)).all():
                edges[j], held[j] = signs[j], True
            elif kind == "unknown":
                return self.conclude(Cause.UNKNOWN, first)
            else:
                cause = Cause.RUNAWAY if kind == "limit" else Cause.UNBOUNDED
                signs = np.where(np.abs(drift) > 0.05, np.sign(drift), signs) * suspects
                return self.conclude(cause, first, heading=self.limit(site.point, signs), cleared=cleared)

        if not site.is_stationary or site.upward.size:
            return self.conclude(Cause.UNKNOWN, first)
        if edges.any():
            return self.conclude_on_edge(first, site, edges, ridge, cleared)
        if ridge.any():
            return self.conclude(Cause.RIDGE, first, self.blame(first, cleared, held), root=site.root)
        return self.conclude(Cause.REGULAR, site)

    def classify(self, site: Site, j: int, drift: np.ndarray) -> tuple[str, np.ndarray] | np.ndarray:
        """What the profile of one coordinate is like, and which way each coordinate runs with it."""
        sign = np.sign(drift[j]) if abs(drift[j]) > 0.01 else np.sign(site.evaluation.gradient[j]) or 1.0
        walks, endings, still = [Walk(site, j, sign), Walk(site, j, -sign)], [], np.zeros(site.point.size)
        for walk in walks:
            endings.append(walk.follow())
            if endings[-1].kind == "rises":
                return endings[-1].last.point
        falls = [ending.kind == "falls" for ending in endings]
        if all(falls):
            variance = site.root[j] @ site.root[j]
            ratios = [2 * variance * (site.value - e.last.value) / e.last.distance**2 for e in endings]
            if all(1 / 3 < ratio < 3 for ratio in ratios):
                return "regular", still
            return "ridge" if site.is_stationary else "unknown", still
        onset = walks[falls.index(True)].onset() if any(falls) else None
        if onset is not None:
            shape, station = onset
            chord = (site.point - station.point) / site.extent
            signs = np.sign(chord) * (np.abs(chord) > 0.1 * abs(chord[j]))
            if shape > _ASYMPTOTIC and site.decrement < 1e-2 * self.unit + 30 * site.noise:
                return "limit", signs
            if not site.is_stationary or site.noise > 1e-3 * self.unit:
                return "unbounded" if self.has_run_far(site, j) else "unknown", signs
        elif abs(drift[j]) > 0.05:  # with complete separation, many paths lead to the same limit
            return "limit", np.sign(drift) * (np.abs(drift) > 0.05)
        return "ridge" if site.is_stationary else "unknown", still

    def straight_ridges(self, site: Site) -> np.ndarray:
        """One coordinate to hold for each direction of no curvature, if all of them are level for a long way."""
        from scipy.linalg import qr

        held = np.zeros(site.point.size, bool)
        blind = np.isinf(site.spread) & site.moving
        for direction in site.reaching(site.null).T:
            far = (1e4, 1e9) if np.abs(direction / site.extent)[blind].max(initial=0) > 0.99 else ()
            for length in (0.3, 2.0, *far):
                for sign in (1, -1):
                    change = self.objective.value(site.point + sign * length * direction) - site.value
                    if not abs(change) < 10 * site.tolerance:
                        return held
        if site.null.size:
            scale = np.where(np.isfinite(site.spread), site.spread, 1.0)
            order = qr((site.null / scale[:, None]).T, mode="r", pivoting=True)[1]
            held[order[: site.null.shape[1]]] = True
        return held

    def late_drift(self, site: Site) -> np.ndarray:
        """How far, in extents, each coordinate moved over the last steps, if those approached a limit."""
        window = 10 * site.tolerance, max(1e-2 * self.unit, 1e4 * site.tolerance)
        late = [foot for foot in self.trail if window[0] < site.value - foot.value < window[1]]
        late = [foot for foot in late if _ASYMPTOTIC < (site.value - foot.value) / foot.decrement < 10]
        return (site.point - late[0].point) / site.extent if len(late) >= 3 else np.zeros(site.point.size)

    def weakness(self, site: Site) -> np.ndarray:
        """Between 0 and 1: how loosely the curvature pins each coordinate, for its extent."""
        error = np.sqrt(np.sum(site.root**2, axis=1) + 1e10 * np.sum(site.null**2, axis=1))
        return np.clip(np.log(error / site.extent + 1e-300) / 200 + 0.5, 0, 1)

    def has_run_far(self, site: Site, j: int) -> bool:
        if self.objective.parameters.logarithmic[j]:
            return bool(abs(site.point[j] - site.origin[j]) > 12)
        return bool(abs(site.point[j]) > 1e6 * max(abs(site.origin[j]), 1))

    def limit(self, point: np.ndarray, signs: np.ndarray) -> np.ndarray:
        """The natural values once each coordinate has run all the way in the direction of its sign."""
        parameters = self.objective.parameters
        end = np.where(parameters.logarithmic, _ENDLESS, np.inf) * signs
        return parameters.natural(np.where(signs != 0, end, point))

    def owners(self, point: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        """The elements that depend on any of the marked coordinates."""
        depends = self.objective.parameters.jacobian(np.clip(point, -1, 1) + 0.1) != 0
        return depends[:, coordinates].any(axis=1)

    def blame(self, site: Site, cleared: np.ndarray, held: np.ndarray | None = None) -> np.ndarray:
        jacobian = self.objective.parameters.jacobian(site.point)
        lost = ~jacobian.any(axis=1) & self.owners(site.point, site.moving)  # so far out that the slope is zero
        culprits = (site.irregular(jacobian) | lost) & self.owners(site.point, site.moving & ~cleared)
        if culprits.any():
            return culprits
        return self.owners(site.point, site.moving & ~cleared if held is None else held)

    def conclude_on_edge(
        self, first: Site, rest: Site, edges: np.ndarray, ridge: np.ndarray, cleared: np.ndarray
    ) -> Outcome:
        """A parameter that has lost its meaning on the edge, as a mean does at a weight of zero, is a culprit too."""
        estimate = self.limit(rest.point, edges)
        culprits = self.objective.parameters.on_edge(estimate)
        if ridge.any():
            inside = np.where(edges != 0, np.clip(rest.point, -2, 2), rest.point)
            away = Site.survey(self.objective, inside, edges == 0, self.unit, first.origin)
            culprits |= self.blame(first, cleared | (edges != 0), ridge)
            if away.null.size:
                return self.conclude(Cause.RIDGE, first, culprits, root=rest.root)
        outcome = self.conclude(
            Cause.CONSTRAINT, rest, culprits if culprits.any() else self.owners(rest.point, edges != 0)
        )
        return replace(outcome, estimate=self.limit(outcome.point, edges))

    def conclude(
        self,
        cause: Cause,
        site: Site,
        culprits: np.ndarray | None = None,
        *,
        heading: np.ndarray | None = None,
        root: np.ndarray | None = None,
        cleared: np.ndarray | None = None,
    ) -> Outcome:
        parameters, point = self.objective.parameters, site.point
        if cause in (Cause.REGULAR, Cause.CONSTRAINT) and site.decrement < 1e-8 * self.unit:
            polished = point + site.root @ (site.evaluation.gradient @ site.root)
            point = polished if self.objective.value(polished) > site.value - site.tolerance else point
        if culprits is None:
            cleared = np.zeros(point.size, bool) if cleared is None else cleared
            culprits = np.zeros(parameters.values.size, bool) if cause is Cause.REGULAR else self.blame(site, cleared)
        if root is None and cause is Cause.RUNAWAY:
            # Keep only the directions that bear on the elements which are still estimable.
            loadings = (parameters.jacobian(point) @ site.root)[~culprits & ~parameters.held]
            vectors, sizes, _ = np.linalg.svd(loadings.T / np.linalg.norm(loadings, axis=1), full_matrices=False)
            root = site.root @ vectors[:, sizes > 1e-12]
        elif root is None:
            root = site.root if cause.status.ok else site.root[:, :0]
        estimate = parameters.natural(point)
        if heading is not None and cause is Cause.RUNAWAY:
            heading = np.where(heading == estimate, np.nan, heading)
        return Outcome(cause, point, site.value, root, estimate, culprits, heading)
