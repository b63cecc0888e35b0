"""A family as one call of `fit` sees it: with its parameters, and with the place of its values in a row."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import jax.numpy as jnp
import numpy as np

from mlestat.engine.rows import RowFunction
from mlestat.errors import InputError
from mlestat.families.domains import Params
from mlestat.families.forms import Formula, Plain, Sample, Sufficient
from mlestat.inputs.layout import listing
from mlestat.inputs.parameters import Parameters
from mlestat.inputs.trees import flatten
from mlestat.numerics.arrays import Array, namespace

_SAMPLED_ROWS = 4096


@dataclass(eq=False)
class Model:
    """It holds no rows, so that a batched solver can be kept for later calls."""

    family: Any
    form: Plain | Sufficient
    parameters: Parameters
    started: np.ndarray  # which elements the user has given a start
    positions: tuple[int, ...] | None  # of the columns that make up a value, or None if that is the row as it comes
    contains: Callable[[Array], Array] | None
    support: str  # in words

    def __post_init__(self) -> None:
        layout = self.parameters.layout
        self.is_known = self.started | self.parameters.held
        self.given = self.parameters.natural(self.parameters.start)  # with defaults for what is not known
        self.known: Params = {
            leaf.name: self.given[span].reshape(leaf.shape)[()]
            for leaf, span in zip(layout.leaves, layout.spans)
            if self.is_known[span].all()
        }

    @property
    def key(self) -> Hashable:
        return self.family, self.positions, self.started.tobytes(), self.parameters.values.tobytes()

    def poison(self, x: Array) -> Array:
        """Zero inside the support, and NaN outside it."""
        return 0.0 if self.contains is None else jnp.where(self.contains(x), 0.0, jnp.nan)

    def of_row(self, formula: Formula) -> Formula:
        """A function of the parameters and a value, as one of a row."""

        def apply(params: Any, row: Any) -> Array:
            x = value_in(row, self.positions)
            return formula(params, x) + self.poison(x)

        return apply

    def refuse_outside(self, function: RowFunction) -> None:
        """On a stream this is the first read, which the fit would need anyway."""

        def check(part: RowFunction) -> None:
            assert self.contains is not None and self.positions is not None
            values = _joined(part.kept_columns(), self.positions)
            if (outside := ~np.asarray(self.contains(values))).any():
                names = listing([repr(part.data.columns[i].name) for i in self.positions])
                raise InputError(
                    f"The value of {names} is outside the support in {part.data.describe_rows(outside)}, first "
                    f"with {np.asarray(values[np.argmax(outside)]).tolist()}. {self.support}"
                )

        if self.contains is not None:
            function.data.gather(lambda: len(list(map(check, function.parts()))), "support")

    def sample(self, function: RowFunction) -> Sample:
        positions = self.positions
        assert isinstance(self.form, Plain) and positions is not None
        read = lambda part: (_joined(part.kept_columns(), positions), np.ones(part.data.rows) * part.data.factors)
        pieces: list[tuple[Array, ...]] = []
        if function.data.is_traced:
            pieces.append(tuple(map(jnp.asarray, read(function))))
        else:
            some = function.sample(function.data.rows if self.known and self.form.has_moving_ends else _SAMPLED_ROWS)
            own = lambda: [tuple(map(np.asarray, read(part))) for part in some.parts()]
            pieces.extend(chain(*some.data.gather(own, "start")))
        x, weights = (namespace(*arrays).concatenate(arrays).astype(float) for arrays in zip(*pieces))
        return Sample(x, weights / weights.sum(), self.known)

    def coordinates(self, found: Any) -> Array:
        """A start from the data, in which what the user gave prevails, and defaults replace what is not valid."""
        parameters, (_, names, leaves) = self.parameters, flatten(found, "theta")
        xp, named = namespace(*leaves, self.given), dict(zip(names, leaves))
        natural = xp.concatenate([xp.ravel(named[leaf.name]) for leaf in parameters.layout.leaves])
        return parameters.place(xp.where(self.is_known, self.given, natural))


def value_in(row: Any, positions: tuple[int, ...] | None) -> Any:
    return row if positions is None else _joined(flatten(row, "data")[2], positions)


def _joined(columns: Any, positions: tuple[int, ...]) -> Array:
    """Several columns are the elements of a vector."""
    arrays = [columns[position] for position in positions]
    return arrays[0] if len(arrays) == 1 else namespace(*arrays).stack(arrays, axis=-1)
