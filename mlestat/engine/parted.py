"""A function of rows that come in parts: it adds up the in-memory function of each part, over all processes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, NoReturn, Self

import jax
import numpy as np

from mlestat.engine.graph import Graph, ancestry
from mlestat.engine.rows import RowFunction
from mlestat.inputs.data import Data
from mlestat.inputs.layout import Layout
from mlestat.inputs.parts import PartedData
from mlestat.inputs.reader import Request
from mlestat.numerics.arrays import Array
from mlestat.numerics.jaxprs import raw_bits


class PartedFunction(RowFunction):
    data: PartedData
    _resident: RowFunction | None = None  # on this process's rows, if they are in memory, with its staged blocks

    def agreed(self) -> Self:
        """Refuses a function that differs between the processes, as one with a constant from its own rows does."""
        if self.data.is_joint:
            nodes = ancestry([self.program.graph.output])
            constants = [*self.traced.constants, *(node.params["value"] for node in nodes if node.name == "constant")]
            self.data.gather(lambda: None, ([(node.name, node.shape) for node in nodes], _bits(constants)))
        return self

    def on(self, data: Data) -> RowFunction:
        if isinstance(data, PartedData):
            return PartedFunction(self.traced._replace(program=self.program), data)
        return super().on(data)

    def variant(self, transform: Callable[[Graph], Graph], *constants: Array) -> RowFunction:
        traced = self.traced._replace(constants=[*self.traced.constants, *constants])
        return self.alongside(traced._replace(program=self.program.variant(transform)))

    def parts(self, needs_scale: bool = True, labels: Sequence[int] = ()) -> Iterator[RowFunction]:
        numbers = {position: node.dtype for position, node in self.program.graph.columns.items()}
        for part in self.data.parts(Request(numbers, labels, needs_scale)):
            function = self._resident if self._resident and self._resident.data is part else self.on(part)
            function.program = self.program
            self._resident = None if self.data.is_streamed else function
            yield function

    def release(self) -> None:
        self._resident = None

    @property
    def is_small(self) -> bool:
        return False

    def subsample(self) -> RowFunction | None:
        """Any sample is far cheaper than a read, so a stream starts on all that its first pass kept."""
        return self.sample(self.data.rows) if self.data.is_streamed else super().subsample()

    def sample(self, size: int) -> RowFunction:
        return self.on(self.data.sample(size))

    def anticipate(self, kernel: Callable[..., Any], *arguments: Array) -> None:
        """No block is at hand between passes."""

    def over_parts(self, compute: Callable[[RowFunction], Any], name: str, *arguments: Array) -> Any:
        """Every process adds the same numbers in the same order, so all take the same steps."""
        return _add(self.data.gather(lambda: _add(map(compute, self.parts())), (name, _bits(arguments))))

    def sum(self, kernel: Callable[..., Any], *arguments: Array) -> Any:
        return self.over_parts(lambda part: part.sum(kernel, *arguments), kernel.__name__, *arguments)

    def each(self, kernel: Callable[..., Any], *arguments: Array) -> NoReturn:
        self.data.require_in_memory("A result for each row, as from scores, influence or predict,")

    def digests(self, earlier_rows: int = 0) -> dict[str, np.ndarray]:
        def own() -> Iterator[dict[str, np.ndarray]]:
            position = earlier_rows + self.data.earlier_rows
            for part in self.parts():
                yield part.digests(position)
                position += part.data.rows

        return _add(self.data.gather(lambda: _add(own()), "digests"))

    def explain_not_finite(
        self, parameters: Array, subject: str, layout: Layout, place: str = "the start"
    ) -> str | None:
        explanations = (part.explain_not_finite(parameters, subject, layout, place) for part in self.parts())
        for process, text in enumerate(self.data.gather(lambda: next(filter(None, explanations), None), subject)):
            if text is not None:
                return f"In process {process}: " * self.data.is_joint + text
        return None


def _add(terms: Iterable[Any]) -> Any:
    """The sum of some pytrees. None stands for that of a process with no rows."""
    plus = lambda total, term: term if total is None else jax.tree.map(np.add, total, term)
    return reduce(plus, (term for term in terms if term is not None), None)


def _bits(arrays: Iterable[Array]) -> list[bytes]:
    return [np.asarray(raw_bits(array)).tobytes() for array in arrays]
