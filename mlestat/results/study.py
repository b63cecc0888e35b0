"""What a simulation study found."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mlestat.inputs.layout import Layout
from mlestat.results.frames import make_frame
from mlestat.results.plots.sampling import plot_study
from mlestat.results.summary import Summary


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """Each measure is a pytree like the truth, with a first axis of sample sizes if `n` was a list.

    All but `failures` are over the samples that have an estimate.
    """

    _layout: Layout
    _target: np.ndarray
    n: np.ndarray
    _listed: bool
    level: float
    _estimates: np.ndarray  # by size, sample and element
    _limits: np.ndarray
    _bounds: np.ndarray

    @property
    def names(self) -> tuple[str, ...]:
        return self._layout.names

    @property
    def reps(self) -> int:
        return self._estimates.shape[1]

    @property
    def estimates(self) -> Any:
        """With an axis of samples, and NaN for one that has no estimate."""
        return self._layout.unflatten(self._estimates if self._listed else self._estimates[0], 1 + self._listed)

    @property
    def bias(self) -> Any:
        return self._shaped("bias")

    @property
    def variance(self) -> Any:
        return self._shaped("variance")

    @property
    def rmse(self) -> Any:
        return self._shaped("rmse")

    @property
    def coverage(self) -> Any:
        """The share of Wald intervals that hold the target. An estimate with no interval counts as a miss."""
        return self._shaped("coverage")

    @property
    def efficiency(self) -> Any:
        """The Cramér-Rao bound over the variance, or NaN if no likelihood is known."""
        return self._shaped("efficiency")

    @property
    def failures(self) -> Any:
        """The share of samples with no estimate: a number for each size."""
        return self._shaped("failures")

    @property
    def mc_error(self) -> dict[str, Any]:
        """The Monte Carlo standard error of each measure, by its name."""
        return {measure: self._shaped(measure, 1) for measure in self._measures}

    def summary(self) -> Summary:
        tidy, rows = self._tidy(), []
        for i, (size, term) in enumerate(zip(tidy["n"], tidy["term"])):
            pairs = [(tidy[measure][i], tidy[f"{measure}_mc_error"][i]) for measure in self._measures]
            rows.append([term, f"{size:,}", *("" if np.isnan(a) else f"{a:.3g} ({b:.1g})" for a, b in pairs)])
        facts = {"Samples": f"{self.reps:,} of each size", "Intervals": f"Wald, {100 * self.level:g}%"}
        return Summary("Simulation study (Monte Carlo errors in brackets)", ["", "n", *self._measures], rows, facts)

    def to_frame(self, backend: str = "pandas") -> Any:
        return make_frame(self._tidy(), backend)

    def plot(self, name: str | None = None, *, n: int | None = None, ax: Any = None) -> Any:
        """Matplotlib axes with one element's estimates against their normal limit, by default at the largest `n`."""
        return plot_study(self, name, n, ax)

    def __repr__(self) -> str:
        return self.summary().to_text()

    def _repr_html_(self) -> str:
        return self.summary().to_html()

    @cached_property
    def _measures(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        ok = np.isfinite(self._estimates).all(axis=2, keepdims=True)
        count = ok.sum(axis=1)

        def mean(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            centre = np.where(ok, values, 0).sum(axis=1) / count
            return centre, np.sqrt(np.where(ok, (values - centre[:, None]) ** 2, 0).sum(axis=1) / count / (count - 1))

        with np.errstate(all="ignore"):
            errors = self._estimates - self._target
            bias, squared = mean(errors), mean(errors**2)
            variance = mean((errors - bias[0][:, None]) ** 2 * (count / (count - 1))[:, None])
            covered = 1.0 * (self._limits[..., 0] <= self._target) * (self._target <= self._limits[..., 1])
            efficiency, failed = self._bounds / variance[0], (1 - count / self.reps) + 0 * self._target
            return {
                "bias": bias,
                "variance": variance,
                "rmse": (np.sqrt(squared[0]), squared[1] / (2 * np.sqrt(squared[0]))),
                "coverage": mean(np.where(np.isnan(self._limits).all(axis=(1, 3))[:, None], np.nan, covered)),
                "efficiency": (efficiency, efficiency * variance[1] / variance[0]),
                "failures": (failed, np.sqrt(failed * (1 - failed) / self.reps)),
            }

    def _shaped(self, measure: str, part: int = 0) -> Any:
        values = self._measures[measure][part][slice(None) if self._listed else 0]
        return values[..., 0][()] if measure == "failures" else self._layout.unflatten(values, int(self._listed))

    def _tidy(self) -> dict[str, Any]:
        tidy: dict[str, Any] = {"n": np.repeat(self.n, len(self.names)), "term": list(self.names) * self.n.size}
        for measure, (values, errors) in self._measures.items():
            tidy |= {measure: values.ravel(), f"{measure}_mc_error": errors.ravel()}
        return tidy
