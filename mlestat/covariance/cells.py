"""Sums of row vectors within clusters whose rows are scattered over batches and processes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mlestat.engine.parted import PartedFunction
from mlestat.engine.vectors import RowVectors
from mlestat.inputs.labels import encode, intersect, join, read_labels


class Cells(NamedTuple):
    """A vector for each combination of labels."""

    labels: Sequence[np.ndarray]
    vectors: np.ndarray

    def within(self, codes: np.ndarray, count: int) -> np.ndarray:
        """In NumPy, because a compiled sum would be compiled again for each count."""
        return np.array([np.bincount(codes, column, count) for column in self.vectors.T]).reshape(-1, count).T


def sum_by_labels(vectors: RowVectors, sources: Sequence[Any]) -> Cells:
    """The weighted sum in each cell of these sets of labels, in one pass."""
    cells = _accumulate(filter(None, vectors.data.gather(lambda: _accumulate(_blocks(vectors, sources)), "cells")))
    assert cells is not None
    return cells


def _blocks(vectors: RowVectors, sources: Sequence[Any]) -> Iterator[Cells]:
    function = vectors.function
    assert isinstance(function, PartedFunction)
    positions = [function.data.position(source, "ml.cluster") for source in sources]
    for part in function.parts(labels=[position for position in positions if position is not None]):
        data = part.data
        labels = [data.select(read_labels(data, source, "ml.cluster")) for source in sources]
        for rows, block in replace(vectors, function=part).weighted_blocks(data.frequencies, data.weights):
            yield Cells([own[rows] for own in labels], block)


def _accumulate(pieces: Iterable[Cells]) -> Cells | None:
    """Pieces wait until they outnumber the cells so far, which keeps the work in proportion to the rows."""
    waiting: list[Cells] = []
    for piece in pieces:
        waiting.append(piece)
        if sum(len(each.vectors) for each in waiting) >= 2 * len(waiting[0].vectors):
            waiting = [_merge(waiting)]
    return _merge(waiting) if waiting else None


def _merge(pieces: Sequence[Cells]) -> Cells:
    labels = [join(each) for each in zip(*(piece.labels for piece in pieces))]
    codes, count = intersect([(codes, distinct.size) for distinct, codes in map(encode, labels)])
    member = np.empty(count, np.intp)
    member[codes] = np.arange(codes.size)
    stacked = Cells(labels, np.concatenate([piece.vectors for piece in pieces]))
    return Cells([own[member] for own in labels], stacked.within(codes, count))
