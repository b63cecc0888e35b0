"""Rows that are never in one memory at once: those of a stream, of several processes, or both."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple, NoReturn, TypeVar

import jax
import numpy as np

from mlestat.errors import InputError
from mlestat.inputs import processes
from mlestat.inputs.census import Census, Count
from mlestat.inputs.columns import Column
from mlestat.inputs.data import Data, Screen
from mlestat.inputs.headings import Heading, read_part, require_same_names
from mlestat.inputs.reader import Reader, Request
from mlestat.inputs.streams import Stream
from mlestat.inputs.trees import Outline
from mlestat.numerics.arrays import under_transformation

T = TypeVar("T")

_NO_ROWS = "The data have no rows."


class _Survey(NamedTuple):
    census: Census  # of this process
    total: Count
    earlier: int  # rows, in the processes before this one
    share: float  # of their rows, that all have in their samples


def read_data(data: Any) -> Data:
    is_joint = processes.is_joint()
    if isinstance(data, Stream):
        if under_transformation():
            raise InputError("A stream cannot be read under jit, vmap or grad. Make the call outside them.")
        reader = Reader(data)
        return PartedData.agreed(reader, reader.example, is_joint)
    if not is_joint:
        return Data.read(data)
    own = read_part(data)
    return PartedData.agreed(own and Data(*own), own, is_joint)


class PartedData(Data):
    """Its columns have no values, and its `frequencies` and `weights` only say whether there are any.

    The first pass, whatever it is for, also counts and samples the rows. Asking for a count before that makes one.
    """

    def __init__(
        self,
        own: Reader | Data | None,
        outline: Outline,
        headings: Sequence[Heading],
        is_joint: bool,
        is_streamed: bool,
    ) -> None:
        super().__init__(outline, [heading.column() for heading in headings], is_streamed=is_streamed)
        self._own, self._headings, self._is_joint = own, headings, is_joint
        self._screen = Screen((), {}, "raise")
        self._survey: _Survey | None = None
        self._may_have_changed = False

    @classmethod
    def agreed(
        cls, own: Reader | Data | None, example: tuple[Outline, list[Column]] | None, is_joint: bool
    ) -> "PartedData":
        """A process with no rows learns the columns from the others."""
        offer = example and (example[0], [Heading.of(column) for column in example[1]], isinstance(own, Reader))
        offers = [each for each in (processes.exchange(offer, "columns") if is_joint else [offer]) if each]
        if not offers:
            raise InputError("The stream has no rows, or is spent." if isinstance(own, Reader) else _NO_ROWS)
        outlines, headings, streamed = zip(*offers)
        names = [[heading.name for heading in theirs] for theirs in headings]
        for theirs in names:
            require_same_names(theirs, names[0], "of a process")
        if any(outline != outlines[0] for outline in outlines):
            raise InputError("The processes give their columns in different orders, or in different containers.")
        return cls(own, outlines[0], [Heading.widest(each) for each in zip(*headings)], is_joint, any(streamed))

    def prepare(self, read: Sequence[int], frequencies: Any, weights: Any, missing: str) -> "PartedData":
        """The checks of a stream's values are left to the passes."""
        self._screen = Screen.of(read, frequencies, weights, missing)
        vars(self).update(dict.fromkeys(self._screen.options, True))
        for option, source in self._screen.options.items():
            self.position(source, option)
        if isinstance(self._own, Data):
            self._require_alike(self._own, read)
            self._own = self._own.screened(self._screen)
        return self

    def position(self, source: Any, option: str) -> int | None:
        """Of the column that an option names. None for an array, which only rows in memory can have."""
        if isinstance(source, str):
            return self.columns.index(self.column(source, option))
        if isinstance(self._own, Reader):
            raise InputError(f"With a stream, {option} must be the name of a column, which each batch then holds.")
        return None

    def parts(self, request: Request) -> Iterator[Data]:
        """One pass over this process's rows. All processes make it together, and to its end."""
        if self._survey is None and (self.weights is None or not request.needs_scale):
            return self._first_pass(request)
        scale = self.weight_scale
        if isinstance(self._own, Data):
            return (part for part in self._pass(request) if part.rows)
        return (part.rescaled(scale) for part in self._pass(request) if part.rows)

    def sample(self, size: int) -> Data:
        """About this many rows, or as many as the first pass kept. Each stays in its process."""
        survey = self._surveyed()
        own = survey.census.sample(self, min(size / self.rows, survey.share))
        if not self.is_joint:
            return own or self.sample(2 * size)
        sample = PartedData(own and own.rescaled(1.0), self.outline, self._headings, True, False)
        sample._screen = self._screen
        vars(sample).update(frequencies=self.frequencies, weights=self.weights)
        return sample

    def gather(self, compute: Callable[[], T], step: Any = None) -> list[T]:
        if not self.is_joint:
            return [compute()]
        with processes.sharing_failure():
            return processes.exchange(compute(), step)

    def require_in_memory(self, purpose: str) -> NoReturn:
        where = "are shared among several processes" if self.is_joint else "come from a stream"
        raise InputError(
            f"{purpose} needs all rows in memory at once, but they {where}. Fit a sample in memory for it."
        )

    def require_unchanged(self) -> None:
        """Left to the next pass, where a failure reaches all processes."""
        self._may_have_changed = True

    def select(self, values: Any) -> NoReturn:
        self.require_in_memory("This")

    @property
    def is_joint(self) -> bool:
        return self._is_joint

    @property
    def rows(self) -> int:
        return self._surveyed().total.rows

    @property
    def earlier_rows(self) -> int:
        return self._surveyed().earlier

    @property
    def nobs(self) -> int:
        return self._surveyed().total.nobs

    @property
    def weight_scale(self) -> float:
        return 1.0 if self.weights is None else self._surveyed().total.mass / self.nobs

    @weight_scale.setter
    def weight_scale(self, _: float) -> None:
        """It is found by the survey."""

    @property
    def dropped_rows(self) -> int:
        return self._surveyed().total.dropped

    def _surveyed(self) -> _Survey:
        if self._survey is None:
            self.gather(lambda: all(part.rows for part in self._first_pass(Request({}))))
        assert self._survey is not None
        return self._survey

    def _first_pass(self, request: Request) -> Iterator[Data]:
        census = Census({i: self._headings[i].row_shape for i in self._screen.read})
        for part in self._pass(request):
            census.add(part)
            if part.rows:
                yield part
        step = self._screen._replace(options=dict.fromkeys(self._screen.options))
        counts, shares = zip(*self.gather(lambda: (census.count, census.share), step))
        total = reduce(Count.plus, counts)
        if not total.rows:
            raise self._screen.no_rows_left(total.dropped) if total.length else InputError(_NO_ROWS)
        earlier = sum(count.rows for count in counts[: jax.process_index() * self.is_joint])
        self._survey = _Survey(census, total, earlier, min(shares))
        if isinstance(self._own, Data):
            self._own = self._own.rescaled(self.weight_scale)

    def _pass(self, request: Request) -> Iterator[Data]:
        own, screen = self._own, self._screen
        if isinstance(own, Reader):
            options = [self.position(source, option) for option, source in screen.options.items()]
            checked: Mapping[Any, np.dtype] = dict.fromkeys([*screen.read, *options], np.dtype(float))
            for part in own.parts(self, self._headings, request._replace(numbers={**checked, **request.numbers})):
                yield part.screened(screen)
        elif own is not None:
            if self._may_have_changed:
                own.require_unchanged()
                self._may_have_changed = False
            self._require_alike(own, [i for i in request.numbers if i not in screen.read])
            yield own

    def _require_alike(self, own: Data, positions: Sequence[int]) -> None:
        for i in positions:
            self._headings[i].require_alike(own.columns[i], "in this process")
