"""A close look at the point where an ascent ended: its true curvature, its rounding noise, what is irregular."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mlestat.numerics.arrays import EPSILON
from mlestat.solver import newton
from mlestat.solver.ascent import WELL_CONDITIONED, climb
from mlestat.solver.newton import Evaluation, Strategy
from mlestat.solver.objective import Objective, restrict

_SINGULAR = 1e-10  # after whitening, so 1e-24 before it: columns that agree to twelve digits
_POLISH = Strategy(patience=25)
_ENDLESS = 800.0  # a logarithmic coordinate at which exp has reached 0 or infinity
_UNEVEN = np.sqrt([0.3, 0.5, 0.7, 0.41, 0.97, 0.61, 0.83])  # so that steps in several coordinates do not cancel


@dataclass(frozen=True)
class Site:
    """`root @ root.T` is the inverse curvature, apart from the directions in `null`, where there is none."""

    objective: Objective
    point: np.ndarray
    evaluation: Evaluation
    moving: np.ndarray  # the coordinates that are not being held
    unit: float
    origin: np.ndarray  # where the search began
    root: np.ndarray
    null: np.ndarray
    upward: np.ndarray  # directions in which the criterion curves up
    iterations: int = 0

    @classmethod
    def survey(
        cls, objective: Objective, point: np.ndarray, moving: np.ndarray, unit: float, origin: np.ndarray
    ) -> "Site":
        """Where the curvature is near singular, Newton's method is finished in whitened coordinates."""
        evaluation, none = objective.evaluate(point), np.zeros((point.size, 0))
        site = cls(objective, point, evaluation, moving, unit, origin, none, none, none)
        if not moving.any() or not evaluation.is_finite:
            return site
        root, eigenvalues = newton.decompose(restrict(evaluation, moving).hessian)
        root = np.eye(point.size)[:, moving] @ root
        site = replace(site, root=root, upward=root[:, eigenvalues < 0])
        return site if np.abs(eigenvalues).min() > WELL_CONDITIONED else site._whitened()

    def _whitened(self) -> "Site":
        hessian = self.objective.along(self.point, self.root).hessian
        if not np.isfinite(hessian).all():
            return self
        eigenvalues, vectors = np.linalg.eigh(-hessian)
        singular = np.abs(eigenvalues) < _SINGULAR
        basis = self.root @ vectors[:, ~singular] / np.sqrt(np.abs(eigenvalues[~singular]))
        site = replace(self, root=basis, null=self.root @ vectors[:, singular], upward=basis[:, :0])
        if singular.all():
            return site
        evaluate = lambda shift: self.objective.along(self.point + basis @ shift, basis)
        ascent = climb(evaluate, np.zeros(basis.shape[1]), _POLISH, self.unit)
        if ascent is None:
            return site
        point, (root, eigenvalues) = self.point + basis @ ascent.state.point, ascent.state.curvature
        if not (evaluation := self.objective.evaluate(point)).is_finite:
            return site
        site = replace(site, point=point, evaluation=evaluation, root=basis @ root)
        return replace(site, upward=site.root[:, eigenvalues < 0], iterations=ascent.iterations)

    def moved_to(self, point: np.ndarray) -> "Site":
        return Site.survey(self.objective, point, self.moving, self.unit, self.origin)

    def holding(self, held: np.ndarray) -> "Site":
        return replace(self, moving=self.moving & ~held).moved_to(self.point) if (held & self.moving).any() else self

    def polished(self) -> "Site":
        """After the last Newton steps. Near a constraint they change the curvature, however little they gain."""
        site = self
        for _ in range(4):
            if not 1e-26 * site.unit < site.decrement < 1e-8 * site.unit:
                break
            closer = site.moved_to(site.point + site.root @ (site.evaluation.gradient @ site.root))
            is_alike = closer.root.shape == site.root.shape and not closer.upward.size
            if not (is_alike and closer.decrement < site.decrement / 10 and closer.value > self.value - self.tolerance):
                break
            site = closer
        return site

    @property
    def logarithmic(self) -> np.ndarray:
        return self.objective.parameters.logarithmic

    def log_size(self, point: np.ndarray) -> np.ndarray:
        return np.where(self.logarithmic, point, np.log(np.abs(point)))

    def run_out(self, signs: np.ndarray) -> np.ndarray:
        """The point once each coordinate has run all the way in the direction of its sign."""
        return np.where(signs != 0, np.where(self.logarithmic, _ENDLESS, np.inf) * signs, self.point)

    @property
    def value(self) -> float:
        return float(self.evaluation.value)

    @cached_property
    def decrement(self) -> float:
        return float(np.sum((self.evaluation.gradient @ self.root) ** 2))

    @cached_property
    def is_stationary(self) -> bool:
        slopes = np.abs(self.evaluation.gradient @ self.reaching(self.null))
        sizes = np.abs(self.evaluation.gradient) @ np.abs(self.reaching(self.null))
        level = np.all(slopes <= np.maximum(1e-6 * self.unit + 1e-9 * self.evaluation.magnitude, 1e-6 * sizes))
        return bool(level and self.decrement < 1e-8 * self.unit + 30 * self.noise)

    @cached_property
    def extent(self) -> np.ndarray:
        """For each coordinate, a distance that is long by the standard of its own values."""
        extent = np.maximum(np.abs(self.point), np.abs(self.point - self.origin))
        extent = np.maximum(extent, np.minimum(self.spread, 1.0))
        return np.where(self.logarithmic, np.maximum(extent, 1.0), extent)

    @cached_property
    def spread(self) -> np.ndarray:
        """Each coordinate's standard error, were all others known."""
        return np.sqrt(self.unit / np.abs(self.evaluation.hessian.diagonal()))

    def reaching(self, directions: np.ndarray) -> np.ndarray:
        """The columns, scaled so that no coordinate moves by more than its extent."""
        return directions / np.max(np.abs(directions) / self.extent[:, None], axis=0)

    def is_level(self, direction: np.ndarray) -> bool:
        """Whether the criterion stays the same for a long way along a straight line."""
        direction = self.reaching(direction[:, None])[:, 0]
        # With no curvature at all, nothing says in which units a coordinate is measured.
        is_blind = np.abs(direction / self.extent)[np.isinf(self.spread)].max(initial=0) > 0.99
        is_alone = np.sum(np.abs(direction / self.extent) > 1e-6) == 1
        lengths = (0.3, 2.0, 1e4, 1e9) if is_blind and is_alone else (0.3, 2.0)
        values = (self.objective.value(self.point + s * length * direction) for length in lengths for s in (1, -1))
        return all(abs(value - self.value) < 10 * self.tolerance for value in values)

    @cached_property
    def noise(self) -> float:
        return self.noise_at(self.point)

    @property
    def tolerance(self) -> float:
        """The smallest change of the criterion that is surely real."""
        return 1e-9 * self.unit + 25 * self.noise

    @property
    def is_noisy(self) -> bool:
        """Whether the criterion is a small difference of large terms."""
        return self.noise > 1e-10 * self.unit + 100 * EPSILON * self.evaluation.magnitude

    def noise_at(self, point: np.ndarray) -> float:
        """The rounding error of the criterion, from its third differences over steps too short to see it bend."""
        step = np.where(np.isfinite(self.spread), np.minimum(1e-5 * self.spread, 1e-4 * self.extent), 0)
        step = np.maximum(step, 2 * self.objective.parameters.resolution(point)) * self.moving
        step = np.where(np.isfinite(step), step, 0) * _UNEVEN[np.arange(point.size) % _UNEVEN.size]
        for stretch in (1, 100, 10_000):  # coarse rounding can hide short steps altogether
            values = np.array([self.objective.value(point + i * stretch * step) for i in range(-5, 6)])
            if np.ptp(values) or not np.isfinite(self.spread[self.moving]).all():
                break
        # Each side by itself, so that a kink or a wall at the point does not pass for noise.
        sides = [values[:6], values[5:]]
        if not all(map(np.ptp, sides)):  # coarse rounding can leave one side level, so only the other can show it
            sides = [side for side in (values[:5], values[6:]) if np.ptp(side)]
        errors = [np.sqrt(np.mean(np.diff(side, 3) ** 2) / 20) for side in sides]
        measured = min((error for error in errors if np.isfinite(error)), default=0.0)
        magnitude = float(self.evaluation.magnitude)
        # Where every row is fitted perfectly, the curvature is blind to cliffs within those steps.
        return min(max(float(measured), EPSILON * magnitude), magnitude / 10)

    @cached_property
    def suspects(self) -> np.ndarray:
        """The coordinates in which the criterion is not quadratic."""
        return self.irregular(np.eye(self.point.size)) & self.moving

    def irregular(self, functions: np.ndarray) -> np.ndarray:
        """For each row, a linear function of the coordinates: whether the criterion is not quadratic in it.

        A move along the function's own profile must lower the criterion by what the curvature predicts.
        """
        wanted = min(max(1e-6 * self.unit, 300 * self.noise, 100 * self.decrement), 0.3 * self.unit)
        verdicts = self.in_null_space(functions)
        for i, loadings in enumerate(functions @ self.root):
            if not verdicts[i] and loadings.any():
                move = self.root @ (loadings / np.linalg.norm(loadings)) * np.sqrt(2 * wanted)
                drops = self.value - np.array([self.objective.value(self.point + s * move) for s in (1, -1)])
                verdicts[i] = not (np.all(np.abs(drops / wanted - 1) < 0.6) and abs(drops.mean() / wanted - 1) < 0.3)
        return verdicts

    def in_null_space(self, functions: np.ndarray) -> np.ndarray:
        scale = np.where(np.isfinite(self.spread), self.spread, 1.0)
        null = np.linalg.qr(self.null / scale[:, None])[0]
        scaled = functions * scale * self.moving
        return np.linalg.norm(scaled @ null, axis=1) > 1e-7 * np.linalg.norm(scaled, axis=1)

    def tangent(self, coordinate: int) -> np.ndarray:
        """How the other coordinates follow, at first order, when this one is moved by one and they are refitted."""
        flat = self.in_null_space(np.eye(self.point.size)[[coordinate]])[0]
        root = self.null if flat else self.root
        return root @ root[coordinate] / (root[coordinate] @ root[coordinate])

    def better_nearby(self) -> np.ndarray | None:
        """A higher point along a direction of upward curvature: the way off a saddle."""
        for direction in self.upward.T[:3]:
            for length in (1.0, -1.0, 0.1, -0.1, 0.003, -0.003):
                move = length * np.sqrt(self.unit) * direction
                # Curvature that is only noise points far out, to where the values are nothing else.
                is_wild = self.is_noisy and np.any(np.abs(move) > np.where(self.logarithmic, 2, self.extent / 4))
                if not is_wild and self.is_better(self.point + move):
                    return self.point + move
        return None

    def is_better(self, point: np.ndarray, value: float | None = None) -> bool:
        gain = (self.objective.value(point) if value is None else value) - self.value
        return gain > self.tolerance and gain > 10 * self.noise_at(point)
