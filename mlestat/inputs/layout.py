"""How the elements of a pytree of numbers line up in one vector, and what they are called."""

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from mlestat.errors import InputError
from mlestat.inputs.trees import Outline, element_names
from mlestat.numerics.arrays import Array


@dataclass(frozen=True)
class Leaf:
    name: str
    shape: tuple[int, ...]
    labels: tuple[Any, ...] | None = None


@dataclass(frozen=True)
class Layout:
    outline: Outline
    leaves: tuple[Leaf, ...]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(name for leaf in self.leaves for name in element_names(leaf.name, leaf.shape, leaf.labels))

    @cached_property
    def spans(self) -> list[slice]:
        ends = list(accumulate(math.prod(leaf.shape) for leaf in self.leaves))
        return [slice(start, end) for start, end in zip([0, *ends], ends)]

    def unflatten(self, vector: Array, axis: int = 0) -> Any:
        """The pytree whose elements lie along `axis`. The other axes stay before and after each leaf's own."""
        before, after = vector.shape[:axis], vector.shape[axis + 1 :]
        parts = [vector[(slice(None),) * axis + (span,)] for span in self.spans]
        shapes = [before + leaf.shape + after for leaf in self.leaves]
        return self.outline.build([part.reshape(shape)[()] for part, shape in zip(parts, shapes)])

    def named(self, mask: Array) -> tuple[str, ...]:
        return tuple(self.names[position] for position in np.flatnonzero(mask))

    def assign(self, values: Mapping[str, Any], option: str) -> tuple[np.ndarray, np.ndarray]:
        """The positions that `{name: value}` names, by leaf or by element, and the value for each."""
        if not isinstance(values, Mapping):
            raise InputError(f"{option} must be a dict of names and values, not a {type(values).__name__}.")
        assigned: dict[int, float] = {}
        for name, value in values.items():
            positions = self.find(name, option)
            try:
                numbers = np.broadcast_to(np.asarray(value, dtype=float), positions.shape)
            except (TypeError, ValueError):
                raise InputError(
                    f"{option} needs a number or an array of shape {positions.shape} for {name}, not {value!r}."
                ) from None
            if not np.all(np.isfinite(numbers)):
                raise InputError(f"{option} gives {name} the value {value!r}, which is not finite.")
            for position, number in zip(positions.flat, numbers.flat):
                if assigned.setdefault(int(position), number) != number:
                    raise InputError(f"{option} gives {self.names[position]} two different values.")
        return np.array(list(assigned), dtype=int), np.array(list(assigned.values()), dtype=float)

    def find(self, name: str, option: str) -> np.ndarray:
        """The positions of a leaf, in its shape, or of one element."""
        for leaf, span in zip(self.leaves, self.spans):
            if name == leaf.name:
                return np.arange(span.start, span.stop).reshape(leaf.shape)
        numbered = [name for leaf in self.leaves for name in element_names(leaf.name, leaf.shape)]
        for known, spelling in ((self.names, name), (numbered, str(name).replace(", ", ","))):
            if spelling in known:
                return np.array(known.index(spelling))
        known = [*(leaf.name for leaf in self.leaves), *self.names]
        raise InputError(f"{option} names {name!r}, which is not a parameter. {suggest(name, known)}")


def suggest(name: Any, known: Iterable[Any]) -> str:
    """A sentence that offers the nearest of the known names, or lists them."""
    choices = list(dict.fromkeys(map(str, known)))
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"The names are {listing(choices)}."


def listing(items: Sequence[Any], most: int = 8) -> str:
    """`a`, `a and b`, `a, b and c`, or the first few and how many more."""
    words = [str(item) for item in items[:most]]
    if len(items) > most:
        words.append(f"{len(items) - most:,} more")
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
