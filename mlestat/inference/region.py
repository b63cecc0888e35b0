"""The edges of joint confidence regions for two quantities."""

from dataclasses import dataclass

import numpy as np

from mlestat.inference.profile import Profile
from mlestat.inference.restraint import Restrained, refit

_STIFF = 1e4  # per squared standard error
_FARTHEST = 30  # times the radius of the quadratic approximation


def radius(level: float, df: float = np.inf) -> float:
    """The root of the chi-square point with two degrees of freedom, or of twice that of F(2, df)."""
    chi_square = -2 * np.log1p(-level)
    return float(np.sqrt(chi_square if np.isinf(df) else df * np.expm1(chi_square / df)))


def wald_edge(centre: np.ndarray, covariance: np.ndarray, level: float, df: float) -> np.ndarray:
    return centre + radius(level, df) * _directions(200) @ np.linalg.cholesky(covariance).T


def ratio_edge(pair: tuple[Profile, Profile], level: float, rays: int = 60) -> np.ndarray:
    """The points at which the likelihood-ratio test just rejects, with all else refitted.

    There is one on each ray from the estimate, or NaN where the region is open or a refit fails.
    """
    solution = pair[0].solution
    centre, slopes = _Plane(pair, np.zeros(2), np.eye(2)).first(solution.natural)
    spread = np.linalg.cholesky(slopes @ solution.basis @ (slopes @ solution.basis).T)
    plane, critical = _Plane(pair, centre, np.linalg.inv(spread)), radius(level)
    edge, last = np.full((rays, 2), np.nan), (critical, solution.outcome.point)
    for i, direction in enumerate(_directions(rays)[:-1]):
        if (found := plane.crossing(direction, critical, *last)) is not None:
            edge[i], last = centre + spread @ direction * found[0], found
    closed = np.vstack([edge, edge[:1]])
    return np.column_stack([own.scale.expand(values)[0] for own, values in zip(pair, closed.T)])


@dataclass(frozen=True)
class _Plane:
    """Two quantities, in coordinates in which their quadratic approximation is a circle about the origin."""

    pair: tuple[Profile, Profile]
    centre: np.ndarray
    whitening: np.ndarray

    def first(self, natural: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, slopes = map(np.concatenate, zip(*(own.quantity.first(natural) for own in self.pair)))
        return self.whitening @ (values - self.centre), self.whitening @ slopes

    def second(self, natural: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
        one, other = (multipliers @ self.whitening)[:, None]
        return self.pair[0].quantity.second(natural, one) + self.pair[1].quantity.second(natural, other)

    def crossing(
        self, direction: np.ndarray, critical: float, distance: float, point: np.ndarray
    ) -> tuple[float, np.ndarray] | None:
        """How far along a ray the depth is critical, and the refit there: Newton's method inside a bracket."""
        solution, inside, outside = self.pair[0].solution, 0.0, np.inf
        for _ in range(15):
            depth, goal = np.inf, np.nan
            spring = Restrained(solution.problem.criterion, self, distance * direction, _STIFF)
            if (found := refit(solution, spring, point)) is not None:
                point, depth = found.point, np.sqrt(2 * (found.drop + found.force @ found.force / _STIFF))
                goal = distance + (critical - depth) * depth / (found.force @ direction)
            if abs(depth - critical) < 0.01 and abs(goal - distance) < 0.01 * distance:
                return goal, point
            inside, outside = (distance, outside) if depth < critical else (inside, distance)
            if inside > _FARTHEST * critical:
                break
            distance = min(goal if inside < goal < outside else (inside + outside) / 2, 2 * distance)
        return None


def _directions(count: int) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, count + 1)
    return np.column_stack([np.cos(angles), np.sin(angles)])
