"""One formula, and the coding that formulaic learns for it."""

import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlestat.errors import InputError
from mlestat.extras import require
from mlestat.inputs import tables
from mlestat.inputs.layout import listing
from mlestat.inputs.mentions import Mentions
from mlestat.inputs.variables import Variables


@dataclass(frozen=True, eq=False)
class Formula:
    """A design row, or a scalar, whose text is one Python expression."""

    title: str  # as the user wrote it, for messages
    is_scalar: bool
    spec: Any  # formulaic's terms; once they have been evaluated, with the levels, centres and knots
    mentions: Mentions
    kinds: Mapping[str, str]  # of the columns that it reads
    context: Mapping[str, Any]  # what it takes from the caller, as that was when the design was made
    labels: tuple[Any, ...] | None = None  # the columns of a design row, or the levels of a scalar

    @classmethod
    def parse(cls, key: str, text: Any, is_scalar: bool, frame: Variables, caller: Mapping[str, Any]) -> "Formula":
        if not isinstance(text, str):
            raise InputError(f"{key} must be a formula, as a string, not a {type(text).__name__}.")
        title = f"{key}={text!r}"
        terms, mentions = _parse(title, text, is_scalar, frame)
        for name in mentions.columns:
            if name not in frame:
                raise InputError(f"{title} names {name!r}, which is not a column. {frame.suggest(name)}")
        kinds = {name: frame.kind(name) for name in [*mentions.columns, *mentions.values] if name in frame}
        # A number called `scale` among the caller's variables must not hide the transform.
        context = {name: caller[name] for name in mentions.functions if callable(caller.get(name))}
        for name in mentions.values:
            if name in caller and name not in frame:
                if _has_rows(caller[name], frame):
                    raise InputError(f"{title} takes rows from {name!r}, outside the frame. Make it a column.")
                context[name] = caller[name]
        if context.get("np") is np:  # formulaic has its own, and a module cannot be pickled
            del context["np"]
        return cls(title, is_scalar, terms, mentions, kinds, context)

    @property
    def coding(self) -> str:
        """All that it has learnt from the data, to the last digit."""
        levels = [state.get("categories") for _, state in self.spec.encoder_state.values()]
        with np.printoptions(floatmode="unique", threshold=sys.maxsize, legacy="1.25"):
            return repr((self.labels, levels, self.spec.transform_state))

    def gaps(self, frame: Variables) -> dict[str, np.ndarray]:
        """The rows that each column misses, unless the formula itself deals with them."""
        return {name: frame.gaps(name) for name in self.kinds if name in self.mentions.strict}

    def evaluate(self, frame: Variables, complete: np.ndarray) -> tuple["Formula", np.ndarray]:
        """The formula with its coding, and its values, which are missing outside the `complete` rows."""
        if not complete.any():
            return self, np.full(complete.shape if self.is_scalar else (complete.size, len(self.labels or ())), np.nan)
        if self.mentions.neighbourly and np.count_nonzero(np.diff(complete, prepend=False, append=False)) > 2:
            raise InputError(
                f"{self.title} uses {listing(sorted(self.mentions.neighbourly))}, which would reach across rows "
                "with missing values. Compute that column in the frame first."
            )
        matrix, factors = self._materialise(frame, complete)
        spec, undefined = matrix.model_spec, np.zeros(len(matrix), bool)
        values, labels = np.array(matrix, float), tuple(spec.column_names) or None
        for expression, factor in factors.items():
            _, state = spec.encoder_state.get(expression, (None, {}))
            levels, own = state.get("categories"), factor.values.__wrapped__
            if levels is not None:
                own = self._codes(expression, own, levels)
                undefined |= own < 0  # formulaic gives these rows zeros in every dummy
            if self.is_scalar:
                values, labels = self._scalar(own, levels), levels and tuple(levels)
        if not values.size:
            raise InputError(f'{self.title} has no columns. For an intercept alone, write "1".')
        return replace(self, spec=spec, labels=labels), _spread(values, complete, undefined)

    def _materialise(self, frame: Variables, rows: np.ndarray) -> tuple[Any, Mapping[str, Any]]:
        pandas, formulaic = require("pandas", "formula"), require("formulaic", "formula")
        series = {name: frame.series(name, rows, kind) for name, kind in self.kinds.items()}
        table = pandas.DataFrame(series, index=pandas.RangeIndex(rows.sum()), copy=False)
        materialiser = formulaic.materializers.PandasMaterializer(table, self.context)
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                # Unseen levels are refused afterwards, by name.
                warnings.simplefilter("ignore", formulaic.errors.DataMismatchWarning)
                warnings.filterwarnings("ignore", "Constructing a Categorical")
                matrix = materialiser.get_model_matrix(self.spec, output="numpy", na_action="ignore")
        except Exception as error:
            self._require_no_dates(materialiser.factor_cache)
            if isinstance(error.__cause__, NameError) and (name := error.__cause__.name):
                unknown = f"names {name!r}, which is not a column, nor known where ml.design is called"
                raise InputError(f"{self.title} {unknown}. {frame.suggest(name)}") from None
            raise InputError(f"{self.title} cannot be evaluated. {error}") from error
        self._require_no_dates(materialiser.factor_cache)
        return matrix, materialiser.factor_cache

    def _require_no_dates(self, factors: Mapping[str, Any]) -> None:
        for expression, factor in factors.items():
            is_level = factor.metadata.kind.value == "categorical"
            if not is_level and tables.widened(getattr(factor.values, "dtype", np.dtype(float))) is None:
                raise InputError(
                    f"In {self.title}, {expression} holds {factor.values.dtype} values, where numbers are needed. "
                    "Convert dates to days or years, and wrap levels in C(...)."
                )

    def _codes(self, expression: str, values: Any, levels: list[Any]) -> np.ndarray:
        """Each row's position among the levels, or -1 where it has none."""
        pandas = require("pandas", "formula")
        values = np.asarray(values, object)
        codes = pandas.Index(levels, dtype=object).get_indexer(values)
        if unseen := list(map(repr, dict.fromkeys(values[(codes < 0) & pandas.notna(values)]))):
            raise InputError(
                f"In {self.title}, {expression} meets {listing(unseen, 5)}, for which it has no coding. "
                f"Its levels are {listing([repr(level) for level in levels])}."
            )
        return codes

    def _scalar(self, values: Any, levels: list[Any] | None) -> np.ndarray:
        if levels is not None and "C" not in self.mentions.functions:
            name = next(iter(self.kinds), "column")
            raise InputError(
                f"{self.title} holds text or categories, where a number is needed. Compare it with a level, as in "
                f'"{name} == {levels[-1]!r}", or write "C({name})" for the position of each level.'
            )
        if np.ndim(values) != 1:
            raise InputError(f"{self.title} must give one number for each row. Give each number a keyword.")
        return np.array(values)


def _parse(title: str, text: str, is_scalar: bool, frame: Variables) -> tuple[Any, Mentions]:
    formulaic = require("formulaic", "formula")
    types, method = formulaic.parser.types, "lookup" if text in frame else "python"
    advice = 'Give each side a keyword of its own, as in y="visits", x="age + income".'
    try:
        terms = formulaic.Formula([types.Term([types.Factor(text, eval_method=method)])] if is_scalar else text)
        if isinstance(terms, formulaic.SimpleFormula):
            factors = [factor for term in terms for factor in term.factors]
            texts = lambda how: [factor.expr for factor in factors if factor.eval_method.value == how]
            return terms, Mentions.find(texts("lookup"), texts("python"))
    except Exception as error:
        if "~" not in text:
            reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
            advice = f"{reason}. A name that Python cannot read goes between backticks."
    raise InputError(f"{title} cannot be read. {advice}")


def _has_rows(value: Any, frame: Variables) -> bool:
    shape = getattr(value, "shape", None)
    return isinstance(shape, tuple) and shape[:1] == (frame.length,)


def _spread(values: np.ndarray, complete: np.ndarray, undefined: np.ndarray) -> np.ndarray:
    """NaN in the other rows, or a mask where booleans and integers have to keep their type."""
    present = complete.copy()
    present[complete] = ~undefined
    if present.all():
        return values
    if values.dtype.kind == "f":
        return tables.spread(values[~undefined], present)
    masked = np.ma.MaskedArray(np.zeros(present.size, values.dtype), mask=True)
    masked[present] = values[~undefined]
    return masked
