"""The result of an estimator."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from mlestat.covariance.kinds import as_covariance
from mlestat.engine.simulation import Simulator
from mlestat.engine.sums import VectorSum
from mlestat.engine.tracing import trace
from mlestat.errors import InputError
from mlestat.fitting.problem import Problem, Solution
from mlestat.inference import nested, specification, tests, weak
from mlestat.inference.hypothesis import TestResult
from mlestat.inference.resampling import choose_resamples
from mlestat.numerics.arrays import Array, is_traced, namespace
from mlestat.results.bootstrap import Bootstrap
from mlestat.results.description import Description
from mlestat.results.estimate import Estimate, Source, register
from mlestat.solver.outcome import Cause, Status

STATUSES = tuple(Status)  # a status travels as its position here; those that are ok come first
OK_STATUSES = sum(status.ok for status in STATUSES)
_NOT_CONVERGED = STATUSES.index(Status.NOT_CONVERGED)
TESTS = {"lr": tests.ratio_test, "distance": tests.ratio_test, "score": tests.score_test, "s": tests.s_test}


class Numbers(NamedTuple):
    status: Array
    iterations: Array
    nobs: Array
    loglik: Array | None


@dataclass(frozen=True, eq=False)
class Report:
    free: int  # parameters
    no_criteria: str | None  # why there is no AIC or BIC
    message: str | None = None
    culprits: tuple[str, ...] = ()
    facts: Mapping[str, str] | None = None  # once the source, which would tell them, is gone

    @staticmethod
    def of(problem: Problem, message: str | None = None, culprits: tuple[str, ...] = ()) -> "Report":
        return Report(problem.parameters.size, problem.refuse_criteria(), message, culprits)


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Estimate):
    """An immutable result, and a JAX pytree. Print it for the coefficient table."""

    _numbers: Numbers
    _report: Report

    @classmethod
    def assemble(cls, solution: Solution, certified: Array | None = None, **more: Any) -> Self:
        """`certified` is for a traced solution, which has no diagnosis. `more` has the fields of a subclass."""
        problem, outcome = solution.problem, solution.outcome
        (basis, meat), loglik = solution.reported_variance(), solution.loglik()
        description, source = describe(problem, meat.label, meat.df), Source(lambda: solution, certified is not None)
        status, report = STATUSES.index(outcome.cause.status), Report.of(problem)
        if outcome.culprits.any():
            message = outcome.explain(description.layout.names, problem.criterion.name)
            report = Report.of(problem, message, description.layout.named(outcome.culprits))
        xp = namespace(outcome.estimate, certified)
        vector = xp.array(outcome.estimate)
        if certified is not None:
            spoil, status = xp.where(certified, 1.0, np.nan), xp.where(certified, status, _NOT_CONVERGED)
            vector, basis, loglik = spoil * vector, spoil * basis, None if loglik is None else spoil * loglik
        numbers = Numbers(status, outcome.iterations, problem.data.nobs, loglik)
        return cls(vector, basis, meat.matrix, description, source, numbers, report, **more)._checked()

    @property
    def status(self) -> Any:
        """A string, or an array of them for many fits. Inside a trace only `ok` is known."""
        if is_traced(self._numbers.status):
            raise InputError("A status is text, which cannot be traced. Use fit.ok, or return the fit itself.")
        codes = np.asarray(self._numbers.status)
        return np.array(STATUSES, str)[codes] if codes.ndim else STATUSES[int(codes)]

    @property
    def ok(self) -> Array:
        return self._numbers.status < OK_STATUSES

    @property
    def message(self) -> str:
        """What the status means for this fit, and what to do next."""
        return self._report.message or (Cause.REGULAR if np.all(self.ok) else Cause.UNCERTIFIED).text

    @property
    def culprits(self) -> tuple[str, ...]:
        """The elements that the status is about."""
        return self._report.culprits

    @property
    def iterations(self) -> Array:
        return self._numbers.iterations

    @property
    def nobs(self) -> Array:
        return self._numbers.nobs

    @property
    def loglik(self) -> Array:
        """Without any penalty."""
        if self._numbers.loglik is None:
            raise InputError(f"A fit by {self._description.title.lower()} has no log-likelihood.")
        return self._numbers.loglik

    @property
    def aic(self) -> Array:
        return self._criterion(2 * self._report.free)

    @property
    def bic(self) -> Array:
        return self._criterion(namespace(self.nobs).log(self.nobs) * self._report.free)

    @property
    def tic(self) -> Array:
        """Takeuchi's criterion: AIC with a penalty that also holds under a wrong model."""
        return self._criterion(2 * self._ask("TIC", specification.effective_parameters))

    @property
    def other_maxima(self) -> tuple["Fit", ...]:
        """The other distinct maxima that `starts=` found, highest first."""
        assemble = lambda s: tuple(Fit.assemble(replace(s, outcome=other, others=())) for other in s.others)
        return self._ask("other_maxima", assemble)

    def with_cov(self, cov: Any) -> "Fit":
        """The same estimate under another covariance, which intervals and tests then follow."""

        def change(solution: Solution) -> Fit:
            covariance = as_covariance(cov).bind(solution.problem.data)
            solution.problem.check(covariance)
            return Fit.assemble(replace(solution, covariance=covariance), self.ok if is_traced(self.ok) else None)

        return self._ask("with_cov", change)

    def scores(self) -> Array:
        """Each row's gradient at the estimate, without weights: one column for each of `names`."""
        return self._ask("scores", lambda solution: solution.problem.scores(solution.natural))

    def influence(self) -> Array:
        """How far the estimate moves, to first order, for one more copy of each row: one column for each of `names`."""

        def compute(solution: Solution) -> Array:
            vectors = solution.problem.linearise(solution.natural, solution.basis)[1]
            vectors = replace(vectors, function=vectors.function.with_zero_weights())
            weights = 1.0 if vectors.data.weights is None else vectors.data.select(vectors.data.weights)[:, None]
            return weights * vectors.collect() @ self._basis.T

        return self._ask("influence", compute)

    def average(self, function: Callable[[Any, Any], Any]) -> Estimate:
        """`delta` for the weighted mean of `function(params, row)` over the rows, which are taken as given."""
        with self._maximum("average").problem.revisited() as problem:
            traced = trace(function, self._description.layout, problem.data, "The function")
            return self._transformed(VectorSum(problem.function.alongside(traced)), "Average over the rows")

    def test(self, null: Any, method: str = "wald") -> TestResult:
        """Test a null hypothesis under the covariance of this fit.

        >>> import jax.numpy as jnp, mlestat as ml
        >>> fit = ml.mle(lambda p, y: y * p["a"] - jnp.exp(p["a"]), [2, 0, 3, 4, 1], {"a": 0.0})
        >>> fit.test({"a": 0}, method="score")
        Score test of a = 0: 5, p = 0.02535 (chi-square with 1 df)

        Args:
            null: `{name: value}`, a function of the parameters that is zero under the null, or for `"lr"` the
                fit of a smaller model.
            method: `"wald"`, `"lr"` or `"score"`. For moment conditions `"lr"` is the distance test, and `"s"`
                is the Stock-Wright test, which holds under weak identification.
        """
        if isinstance(null, Fit):
            if method not in ("wald", "lr"):
                raise InputError(f"Two fits are compared by their likelihood ratio, not by method={method!r}.")
            return nested.compare_nested(self._maximum("A test"), null._maximum("A test"))
        if method == "wald":
            self._require_estimate()
            result = super().test(null)
            if not callable(null) and (read := self._read_null(null)).signs.any():
                self._ask("A test of a null on a boundary", partial(tests.require_identified, read))
            return result
        if method not in tuple(TESTS):
            raise InputError(f'method must be "wald", "lr", "score" or "s", not {method!r}.')
        return self._ask("A test", lambda solution: TESTS[method](self._read_null(null), solution))

    def j_test(self) -> TestResult:
        """Hansen's test of the over-identifying restrictions."""
        self._require_ok("The J test")
        return self._ask("j_test", lambda s: s.problem.j_test(s.outcome.value, s.covariance))

    def confidence_set(self, name: str, level: float = 0.95) -> list[tuple[float, float]]:
        """The intervals of values that the S test does not reject. There may be none, several or endless ones."""
        return self._ask("confidence_set", weak.confidence_set, name, level)

    def vuong_test(self, other: "Fit", correction: str | None = None) -> TestResult:
        """Whether this model or another, not nested in it, is nearer the truth. `correction` is "aic" or "bic"."""
        if not isinstance(other, Fit):
            raise InputError(f"vuong_test needs another fit, not a {type(other).__name__}.")
        with other._solution("vuong_test").problem.revisited():
            return self._ask("vuong_test", specification.vuong_test, other._solution("vuong_test"), correction)

    def information_matrix_test(self) -> TestResult:
        """A test that the variance of the scores equals the curvature, as it does if the model is right."""
        return self._ask("information_matrix_test", specification.information_matrix_test)

    def bootstrap(
        self,
        reps: int = 2000,
        *,
        seed: int = 0,
        method: str | None = None,
        block_length: int | None = None,
        simulate: Simulator | None = None,
        batch_size: int | None = None,
    ) -> Bootstrap:
        """Fit again on resampled data, from the estimate.

        Args:
            reps: The number of replicates.
            seed: The same seed gives the same replicates, whatever the batch size.
            method: `"rows"`, `"clusters"`, `"blocks"` or `"parametric"`. By default it follows the covariance.
            block_length: In rows. By default the bandwidth of Bartlett's kernel.
            simulate: `simulate(key, params, row)`, which returns newly drawn columns. A family has its own.
            batch_size: How many replicates are solved at once. By default, what suits the device.
        """

        def run(solution: Solution) -> Bootstrap:
            resamples = choose_resamples(solution, reps, seed, method, block_length, simulate)
            return Bootstrap.run(solution, resamples, self._description, batch_size)

        return self._ask("A bootstrap", run)

    def _ask(self, request: str, answer: Callable[..., Any], *arguments: Any) -> Any:
        solution = self._solution(request)
        with solution.problem.revisited():
            return answer(solution, *arguments)

    @property
    def _has_failed(self) -> bool:
        """Whether this is one fit, which is known not to be ok."""
        return not is_traced(self.ok) and not np.ndim(self.ok) and not self.ok

    def _require_estimate(self) -> None:
        if self._has_failed and self.status == Status.NOT_CONVERGED:
            raise InputError("A test needs an estimate, and this fit did not converge.")

    def _require_ok(self, request: str) -> None:
        if self._has_failed:
            raise InputError(f"{request} needs an estimate, and the status of this fit is {self.status}.")

    def _criterion(self, penalty: Array) -> Array:
        if self._report.no_criteria is not None:
            raise InputError(self._report.no_criteria)
        return penalty - 2 * self.loglik

    def _facts(self) -> dict[str, str]:
        if self._report.facts is not None:
            return dict(self._report.facts)
        if self._vector.ndim > 1:
            counts = zip(*np.unique(self.status, return_counts=True))
            return {"Status": ", ".join(f"{count:,} {status}" for status, count in counts)} | super()._facts()
        facts = {"Status": f"{self.status} after {int(self.iterations):,} iterations"}
        facts["Observations"] = f"{round(float(self.nobs)):,}"
        if self._numbers.loglik is not None:
            facts["Log-likelihood"] = f"{self.loglik:.3f}"
            with suppress(InputError):
                facts["Log-likelihood"] += f" (AIC {self.aic:.2f}, BIC {self.bic:.2f})"
        if self._source is not None and self.ok:
            solution = self._source.solution
            facts["Observations"] = solution.problem.data.describe()
            facts |= solution.problem.facts(solution.outcome.value, solution.covariance)
        return facts | super()._facts()

    def _notes(self) -> list[str]:
        notes = [self.message] * bool(np.any(self._numbers.status)) + super()._notes()
        if self._source is None or self._vector.ndim > 1 or not self.ok:
            return notes
        notes += filter(None, [self._source.solution.problem.caution(self._vector)])
        if others := self._source.solution.others:
            values = ", ".join(f"{other.value:.3f}" for other in others)
            notes.append(f"Other starts found other maxima, at which the criterion is {values}. See other_maxima.")
        return notes + self._checks()

    def _checks(self) -> list[str]:
        with suppress(InputError):  # the data may have changed, which should not keep a table from printing
            return list(filter(None, [self._ask("The table", specification.disagreement)]))
        return []


def describe(problem: Problem, covariance: str, df: Array, groups: np.ndarray | None = None) -> Description:
    own, periods = problem.parameters, getattr(problem, "periods", None)
    return Description(own.layout, own.lower, own.upper, own.held, problem.title, covariance, df, (), groups, periods)


register(Fit, "_numbers")
