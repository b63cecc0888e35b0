"""The replicates of a bootstrap, and the intervals that follow from them."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlestat.engine.simulation import require_count
from mlestat.errors import EstimationError, InputError, warn
from mlestat.fitting.batch import solve_all
from mlestat.fitting.problem import Solution
from mlestat.inference import wald
from mlestat.inference.resampling import Resamples
from mlestat.inputs.layout import listing
from mlestat.inputs.transforms import Interval
from mlestat.results.description import Description
from mlestat.results.estimate import Estimate
from mlestat.results.frames import make_frame
from mlestat.results.plots.sampling import plot_bootstrap
from mlestat.results.summary import Summary, format_number, limit_headings


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap:
    """A failed replicate is NaN in `replicates`, is counted in `failed`, and is left out of everything else."""

    _estimate: Estimate
    _replicates: Estimate
    _influence: np.ndarray  # of each unit, in the basis of the estimate
    _counts: np.ndarray  # how many units each stands for
    _scheme: str
    failures: Mapping[str, int]  # by status

    @staticmethod
    def run(solution: Solution, resamples: Resamples, description: Description, batch_size: int | None) -> "Bootstrap":
        problem, units, outcome = solution.problem, resamples.units, solution.outcome
        width = None if batch_size is None else require_count("batch_size", batch_size)
        start = problem.parameters.start if outcome.cause.status == "boundary" else outcome.point
        batch = solve_all(resamples, start, width)
        failures = Counter(str(status) for status in batch.statuses().values() if not status.ok)
        if resamples.reps - failures.total() < 2:
            raise EstimationError(f"Too few replicates have an estimate: {_describe(failures)}.")
        covariance = units.covariance(units.original, solution.covariance)
        basis, meat = replace(solution, covariance=covariance).reported_variance()
        description = replace(description, covariance=meat.label, df=np.inf, notes=_confined_note(resamples))
        estimate = Estimate(np.array(outcome.estimate), basis, meat.matrix, description, None)
        draws = np.where(resamples.confined, np.nan, batch.results.estimate)
        replicates = Estimate(draws, batch.results.basis, batch.results.meat, description, None)
        influence = np.full((units.original.size, basis.shape[1]), np.nan)
        if outcome.cause.status == "converged":
            vectors, weights = problem.linearise(solution.natural, solution.basis)[1].collect(), problem.data.weights
            influence = units.totals(vectors if weights is None else vectors * problem.data.select(weights)[:, None])
        result = Bootstrap(estimate, replicates, influence, units.original, resamples.label, dict(failures))
        if result.failed:
            warn(result._notes()[0])
        return result

    @property
    def names(self) -> tuple[str, ...]:
        return self._estimate.names

    @property
    def params(self) -> Any:
        """The estimate from the data themselves."""
        return self._estimate.params

    @property
    def replicates(self) -> Any:
        """A pytree like `params`, with a first axis of replicates."""
        return self._replicates.params

    @property
    def reps(self) -> int:
        return len(self._replicates._vector)

    @property
    def failed(self) -> int:
        return sum(self.failures.values())

    @property
    def se(self) -> Any:
        return self._estimate._unflatten(self._draws.std(axis=0, ddof=1))

    @property
    def cov(self) -> np.ndarray:
        return np.atleast_2d(np.cov(self._draws, rowvar=False))

    @property
    def bias(self) -> Any:
        return self._estimate._unflatten(self._draws.mean(axis=0) - self._estimate._vector)

    def confint(self, level: float = 0.95, method: str = "percentile") -> Any:
        """Limits by `"percentile"`, `"bca"` or `"studentised"`, as a pytree like `params` with a last axis of two."""
        return self._estimate._unflatten(self._limits(level, method))

    def delta(self, function: Callable[[Any], Any]) -> "Bootstrap":
        """The bootstrap of `function(params)`, from the same replicates."""
        replicates = self._replicates.delta(function)
        vector = np.where(self._succeeded[:, None], replicates._vector, np.nan)
        return replace(self, _estimate=self._estimate.delta(function), _replicates=replace(replicates, _vector=vector))

    def summary(self, level: float = 0.95, method: str = "percentile") -> Summary:
        header = ["", "estimate", "std. error", "bias", *limit_headings(level)]
        rows = [
            [name, format_number(value, error), format_number(error), *map(format_number, rest, [np.nan, error, error])]
            for name, value, error, *rest in zip(*self._tidy(level, method).values())
        ]
        facts = {"Replicates": f"{self.reps:,}, by {self._scheme}; {self.failed:,} failed", "Intervals": method}
        return Summary("Bootstrap", header, rows, facts, self._notes())

    def to_frame(self, level: float = 0.95, method: str = "percentile", backend: str = "pandas") -> Any:
        return make_frame(self._tidy(level, method), backend)

    def plot(self, name: str | None = None, *, ax: Any = None) -> Any:
        """Matplotlib axes with the replicates of one element, by default the first, against its normal limit."""
        return plot_bootstrap(self, name, ax)

    def __repr__(self) -> str:
        return self.summary().to_text()

    def _repr_html_(self) -> str:
        return self.summary().to_html()

    @property
    def _succeeded(self) -> np.ndarray:
        return ~np.isnan(self._replicates._meat).all(axis=(1, 2))

    @property
    def _draws(self) -> np.ndarray:
        return self._replicates._vector[self._succeeded]

    def _notes(self) -> list[str]:
        note = (
            f"{self.failed:,} of {self.reps:,} replicates have no estimate ({_describe(self.failures)}). Errors and "
            "intervals come from the others, and are too narrow if the failed ones are the extreme ones."
        )
        return [note] * bool(self.failed) + list(self._estimate._description.notes)

    def _tidy(self, level: float, method: str) -> dict[str, Any]:
        estimate, (low, high) = self._estimate._vector, self._limits(level, method).T
        numbers = {"estimate": estimate, "std_error": self._draws.std(axis=0, ddof=1)}
        numbers |= {"bias": self._draws.mean(axis=0) - estimate, "conf_low": low, "conf_high": high}
        return {"term": list(self.names)} | numbers

    def _limits(self, level: float, method: str) -> np.ndarray:
        critical, draws = wald.critical_value(level), self._draws
        tails = np.array([1 - level, 1 + level]) / 2
        if method == "percentile":
            return _quantiles(draws, tails)
        if method not in ("bca", "studentised", "studentized"):
            raise InputError(f'method must be "percentile", "bca" or "studentised", not {method!r}.')
        if np.isnan(self._influence).any():
            raise InputError(f'method={method!r} needs a smooth interior maximum. Use "percentile".')
        with np.errstate(all="ignore"):
            limits = self._bca(critical) if method == "bca" else self._studentised(tails)
        return np.where(np.ptp(draws, axis=0)[:, None] == 0, draws[0][:, None], limits)

    def _bca(self, critical: float) -> np.ndarray:
        """Efron's correction for bias and skewness, with the acceleration from the units' influence."""
        from scipy.special import ndtr, ndtri

        draws, estimate = self._draws, self._estimate._vector
        ties = np.abs(draws - estimate) <= 1e-9 * draws.std(axis=0)
        bias = ndtri(np.mean(np.where(ties, 0.5, draws < estimate), axis=0))[:, None]
        influence = self._influence @ self._estimate._basis.T
        influence -= self._counts @ influence / self._counts.sum()
        acceleration = (self._counts @ influence**3 / (self._counts @ influence**2) ** 1.5 / 6)[:, None]
        points = bias + np.array([-critical, critical])
        shares = ndtr(bias + points / np.maximum(1 - acceleration * points, 0))
        return np.array(
            [_quantiles(own, tails) if np.isfinite(tails).all() else tails for own, tails in zip(draws.T, shares)]
        )

    def _studentised(self, tails: np.ndarray) -> np.ndarray:
        """On the log or logit scale of a constrained element."""
        scale = Interval(self._estimate._description.lower, self._estimate._description.upper)
        centre, draws = scale.unconstrain(self._estimate._vector), scale.unconstrain(self._draws)
        pivots = (draws - centre) * scale.expand(draws)[1] / self._replicates._errors[self._succeeded]
        # A replicate on an edge has no standard error, and lies beyond all others.
        pivots = np.where(np.isnan(pivots), np.sign(draws - centre) * 1e300, pivots)
        error = self._estimate._errors / scale.expand(centre)[1]
        return scale.expand(centre - _quantiles(pivots, tails[::-1]).T * error)[0].T


def _confined_note(resamples: Resamples) -> tuple[str, ...]:
    if not resamples.confined.any():
        return ()
    names = listing(resamples.problem.parameters.layout.named(resamples.confined))
    return (f"Only one cluster informs each of {names}, so resampling clusters gives them no errors.",)


def _quantiles(draws: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """At position (reps + 1) times the share."""
    return np.quantile(draws, shares, axis=0, method="weibull").T


def _describe(failures: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in failures.items())
