"""What all families share: the fit."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mlestat.covariance.cluster import Cluster
from mlestat.covariance.kinds import as_covariance
from mlestat.engine.binding import attach
from mlestat.engine.memo import Memo
from mlestat.engine.scanning import Scanning
from mlestat.engine.tracing import Trace, trace
from mlestat.errors import InputError
from mlestat.estimators.common import fit_problem
from mlestat.estimators.gmm import read_weighting
from mlestat.families.forms import Moments, Sufficient
from mlestat.families.model import Model
from mlestat.families.pooling import Pooling
from mlestat.families.problems import FamilyLikelihood, FamilyMoments, FamilyProblem
from mlestat.inputs.data import Data
from mlestat.inputs.layout import listing
from mlestat.inputs.parts import read_data
from mlestat.inputs.processes import jointly
from mlestat.numerics.arrays import Array
from mlestat.precision import require_float64
from mlestat.results.fit import Fit

_traces: "Memo[tuple[Trace, Pooling | None]]" = Memo()


class Family(ABC):
    moments: Moments
    period: float | None = None  # of values that are angles, and of the parameter `loc`

    @jointly
    def fit(
        self,
        data: Any,
        init: Any = None,
        method: str = "mle",
        *,
        frequencies: Any = None,
        weights: Any = None,
        cov: Any = None,
        fixed: Mapping[str, Any] | None = None,
        by: Any = None,
        missing: str = "raise",
        strict: bool = True,
    ) -> Fit:
        """Estimate the parameters, from a start that the data suggest.

        >>> import mlestat as ml
        >>> fit = ml.families.poisson.fit([0, 1, 2, 3], frequencies=[10, 20, 10, 10])
        >>> print(f"{fit.params['rate']:.3f} +- {fit.se['rate']:.3f}")
        1.400 +- 0.167

        Args:
            data: The values: an array, a series or an `ml.Stream`, or a table whose other columns are all named
                by options.
            init: Starts for some or all of the parameters. One that is wrapped, as by `ml.bounded`, brings its limits.
            method: `"mle"`, or `"moments"` to match the mean, the variance and so on.
            cov: As for `ml.mle`, or `"expected"` for the expected information.

        The other arguments are those of `ml.mle`.
        """
        if method not in ("mle", "moments"):
            raise InputError(f'method must be "mle" or "moments", not {method!r}.')
        require_float64()
        rows, by_likelihood = read_data(data), method == "mle"
        default = "observed" if by_likelihood and weights is None else "sandwich"
        covariance = as_covariance(default if cov is None else cov)
        options = [frequencies, weights, by, *(covariance.labels if isinstance(covariance, Cluster) else ())]
        named = {option for option in options if isinstance(option, str)}
        for name in named - {column.name for column in rows.columns}:
            rows.column(name, "An option")
        positions = [i for i, column in enumerate(rows.columns) if column.name not in named]
        model = self._model(rows, positions, init, fixed, by_likelihood)

        traced, pooling = self._trace(model, rows, by_likelihood)
        scanning = Scanning.of(traced, rows) if all(option is None for option in (frequencies, weights, by)) else None
        summary = pooling.summarise(scanning) if pooling and scanning else None
        function = attach(traced, self._role, rows, frequencies, weights, missing)
        covariance = covariance.bind(function.data)
        problem: FamilyProblem
        if by_likelihood:
            problem = FamilyLikelihood(function, model.parameters, own=model, pooling=pooling)
        else:
            weighting = read_weighting(function, model.parameters, covariance)
            problem = FamilyMoments(function, model.parameters, weighting, own=model, pooling=pooling)
        if summary is not None and function.data is rows:
            vars(problem)["summary"] = summary
        # A finite summary shows that every row is in the support.
        if not rows.is_traced and (by is not None or problem.summary is None):
            model.refuse_outside(function)
            if pooling is not None and pooling.form.is_users:
                pooling.refuse_not_finite(function)
        if not rows.is_traced and by is None:
            model.parameters.start = problem.start()  # later searches fall back on it, so it needs the data's scale
        return fit_problem(problem, covariance, by, strict)

    def _trace(self, model: Model, data: Data, by_likelihood: bool) -> tuple[Trace, Pooling | None]:
        key, layout, form = self._key(model), model.parameters.layout, model.form

        def create() -> tuple[Trace, Pooling | None]:
            formula = model.of_row(form.log_density if by_likelihood else self.moments.conditions)
            traced = trace(formula, layout, data, self._role)
            return traced, Pooling.of(model, data) if isinstance(form, Sufficient) else None

        if key is None or data.is_traced:
            return create()
        columns = tuple((column.shape[1:], column.dtype, column.is_coded) for column in data.columns)
        traced, pooling = _traces.get((key, by_likelihood, layout, model.positions, data.outline, columns), create)
        return traced, replace(pooling, form=form) if pooling and isinstance(form, Sufficient) else None

    def unwrap(self, params: Any, x: Array) -> Array:
        """The values as the distribution function takes them. That changes only angles."""
        return x if self.period is None else x - self.period * np.round((x - params["loc"]) / self.period)

    @property
    @abstractmethod
    def is_discrete(self) -> bool: ...

    @property
    @abstractmethod
    def _role(self) -> str:
        """What errors call the log-density."""

    @abstractmethod
    def _key(self, model: Model) -> Hashable | None:
        """Equal for two calls only if their formulas are the same. None if that cannot be told."""

    @abstractmethod
    def _model(self, data: Data, positions: Sequence[int], init: Any, fixed: Any, by_likelihood: bool) -> Model:
        """`positions` are those of the columns that no option names."""


def only_column(data: Data, positions: Sequence[int], shape: str) -> int:
    if len(positions) != 1:
        names = listing([repr(data.columns[i].name) for i in positions]) or "none"
        raise InputError(
            f"The data must be one column, with {shape} in each row, beside any that options name. But that leaves "
            f"{names}. Select the one to fit."
        )
    return positions[0]
