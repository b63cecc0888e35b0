"""A maximum in so many parameters that their dense covariance was never formed."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mlestat.covariance.cluster import Cluster
from mlestat.covariance.effects import Effects
from mlestat.covariance.kinds import Covariance, Observed, Sandwich, Variance
from mlestat.engine.sums import VectorSum
from mlestat.fitting import host
from mlestat.fitting.problem import Solution
from mlestat.numerics.limits import MOST_DENSE, too_large

COVARIANCES = 'Use cov="observed", "sandwich" or ml.cluster.'


def suits_many(covariance: Covariance) -> bool:
    return isinstance(covariance, Observed | Sandwich | Cluster)


@dataclass(frozen=True, eq=False)
class LargeSolution(Solution, ABC):
    """The root of its outcome has no columns."""

    @abstractmethod
    def effects(self) -> Effects | None:
        """What completes `reported_variance`. None if errors are found only on demand, by `along`."""

    def along(self, jacobian: np.ndarray) -> Variance:
        """A variance that is exact for combinations of the rows of `jacobian`."""
        effects = self.effects()
        assert effects is not None
        return effects.along(self.reported_variance(), jacobian)

    def beside_table(self, quantity: VectorSum | None) -> tuple[Solution, VectorSum | None] | None:
        """The solution with the effects concentrated out, and the quantity in its terms, if that reads no effect."""
        return None

    def dense(self, request: str, alternative: str) -> Solution:
        """The same maximum with its full Hessian."""
        if (size := self.natural.size) > MOST_DENSE:
            raise too_large(request, size, size, alternative)
        return replace(self._dense, covariance=self.covariance)

    @cached_property
    def _dense(self) -> Solution:
        problem = self.problem.on(self.problem.data, self.covariance)
        start = self.outcome.point if self.outcome.cause.status == "converged" else None
        with problem.revisited():
            return host.solve(problem, self.covariance, start=start)
