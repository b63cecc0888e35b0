"""One fit for each label."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from mlestat.covariance.kinds import as_covariance
from mlestat.errors import EstimationError, InputError, warn
from mlestat.fitting import host
from mlestat.fitting.batch import Batch, solve_all
from mlestat.fitting.groups import Groups
from mlestat.inference.hypothesis import TestResult
from mlestat.inputs.layout import listing, suggest
from mlestat.results.estimate import Source, no_source, register
from mlestat.results.fit import OK_STATUSES, STATUSES, Fit, Numbers, Report, describe


@dataclass(frozen=True, eq=False)
class Details:
    """The message and culprits of each group that has some, and the way back to its rows."""

    verdicts: Mapping[int, tuple[str, tuple[str, ...]]]
    members: Groups | None = None
    batch: Batch | None = None


@dataclass(frozen=True, eq=False, repr=False)
class GroupedFit(Fit):
    """Every array has a first axis in the order of `groups`, and `fit[label]` is one group's `Fit`."""

    _details: Details

    @staticmethod
    def solve(members: Groups, starts: np.ndarray | None = None) -> "GroupedFit":
        problem = members.problem
        batch = solve_all(members, starts)
        results, names = batch.results, problem.parameters.layout
        verdicts: dict[int, Any] = {member: (message, ()) for member, message in batch.refusals.items()}
        for member, outcome in batch.outcomes.items():
            if outcome.culprits.any():
                verdicts[member] = outcome.explain(names.names, problem.criterion_name), names.named(outcome.culprits)
        label = batch.label.partition(" (")[0] if batch.df.min() < np.inf else batch.label  # less one group's count
        codes = np.zeros(batch.df.size, int)
        for member, status in batch.statuses().items():
            codes[member] = STATUSES.index(status)
        loglik = results.loglik if problem.has_likelihood else None
        numbers = Numbers(codes, results.iterations, members.nobs, loglik)
        culprits = tuple(name for name in names.names if any(name in own for _, own in verdicts.values()))
        report = Report.of(problem, _count_failures(members.labels, codes), culprits)
        description, details = describe(problem, label, batch.df, members.labels), Details(verdicts, members, batch)
        fit = GroupedFit(results.estimate, results.basis, results.meat, description, None, numbers, report, details)
        if starts is None and not fit.ok.all():
            warn(fit.message)
        return fit

    @property
    def groups(self) -> np.ndarray:
        """The labels, sorted."""
        return self._labels.copy()

    def __len__(self) -> int:
        return len(self._vector)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.groups)

    def __getitem__(self, label: Any) -> Fit:
        position = None
        with suppress(TypeError, ValueError):  # a list of labels, or text that is no date among dates
            position = self._positions.get(_hashable(label, self._labels.dtype))
        if position is None:
            raise KeyError(f"There is no group {label!r}. {suggest(label, self.groups[:1000])}")
        message, culprits = self._details.verdicts.get(position, (None, ()))
        members, batch, source = self._details.members, self._details.batch, None
        if members is not None and batch is not None and position not in batch.refusals:

            def solve_again() -> Any:
                with members.problem.revisited():
                    return host.solve(*members.single(position), start=batch.restart(position))

            source = Source(solve_again)
        arrays = jax.tree.map(lambda array: array[position], (self._vector, self._basis, self._meat, self._numbers))
        description = replace(self._description, df=self._description.df[position], groups=None)
        report = replace(self._report, message=message, culprits=culprits, facts=None)
        return Fit(*arrays[:3], description, source, arrays[3], report)  # type: ignore[call-arg]

    def with_cov(self, cov: Any) -> "GroupedFit":
        members, batch = self._details.members, self._details.batch
        if members is None or batch is None:
            raise no_source("with_cov")
        with members.problem.revisited() as problem:
            covariance = as_covariance(cov).bind(problem.data)
            problem.check(covariance)
            starts = np.where(batch.results.solved[:, None], batch.results.point, np.nan)
            return GroupedFit.solve(members.with_covariance(covariance), starts)

    def test(self, null: Any, method: str = "wald") -> TestResult:
        """One statistic and p-value for each group; NaN for one that failed."""
        return self._test_each(lambda fit: fit.test(null, method))

    def j_test(self) -> TestResult:
        return self._test_each(Fit.j_test)

    @property
    def _labels(self) -> np.ndarray:
        return np.asarray(self._description.groups)

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return {_hashable(label, self._labels.dtype): position for position, label in enumerate(self._labels)}

    def _each(self, answer: Any) -> list[Any]:
        """None for a group that cannot answer. If none can, the refusal stands."""
        answers, refusal = [], InputError("No group has an estimate.")
        for label, ok in zip(self.groups, self.ok):
            try:
                answers.append(answer(self[label]) if ok else None)
            except (InputError, EstimationError) as error:
                answers.append(None)
                refusal = error  # type: ignore[assignment]
        refused = sum(own is None for own in answers) - np.count_nonzero(~self.ok)
        if all(own is None for own in answers):
            raise refusal
        if refused:
            warn(f"{refused:,} groups with an estimate give NaN here. The last said: {refusal}")
        return answers

    def _test_each(self, test: Any) -> TestResult:
        results = self._each(test)
        numbers = np.array([(np.nan, np.nan) if own is None else (own.statistic, own.pvalue) for own in results])
        return replace(next(filter(None, results)), statistic=numbers[:, 0], pvalue=numbers[:, 1])

    def _profile_limits(self, level: float, positions: Any = slice(None)) -> np.ndarray:
        limits = self._each(lambda fit: fit._profile_limits(level, positions))
        blank = np.full((len(self.names), 2), np.nan)[positions]
        return np.array([blank if own is None else own for own in limits])

    def _notes(self) -> list[str]:
        """A caution is about a range of some element, so the groups at the extremes show if any has one."""
        members, estimates = self._details.members, self._vector[self.ok]
        if members is None or not estimates.size:
            return super()._notes()
        extremes = estimates[np.union1d(estimates.argmin(axis=0), estimates.argmax(axis=0))]
        cautions = dict.fromkeys(filter(None, map(members.problem.caution, extremes)))
        return super()._notes() + [f"For some groups: {caution}" for caution in cautions]

    def _tidy(self, level: float) -> dict[str, Any]:
        repeat = lambda values: np.repeat(values, len(self.names))
        return super()._tidy(level) | {"status": repeat(self.status).tolist(), "nobs": repeat(self.nobs)}


def _hashable(label: Any, dtype: np.dtype) -> Any:
    """Dates are equal across their types, but do not hash alike."""
    return np.datetime64(label).astype(dtype).item() if dtype.kind == "M" else label


def _count_failures(labels: np.ndarray, codes: np.ndarray) -> str | None:
    parts = []
    for code in np.unique(codes[codes > 0]):
        own = labels[codes == code]
        parts.append(f"{own.size:,} {STATUSES[code]} ({listing(own, 3)})")
    failed = np.count_nonzero(codes >= OK_STATUSES)
    text = f"{failed:,} of {codes.size:,} groups failed and have NaN estimates. The statuses other than converged are "
    return f"{text}{listing(parts)}. See fit[label].message for the cause." if parts else None


register(GroupedFit, "_numbers")
