"""The cluster of each of very many rows, without an array that long."""

from typing import Any

import numpy as np

from mlestat.errors import InputError
from mlestat.inputs.columns import read_column
from mlestat.inputs.labels import encode

_PIECE = 1 << 18  # rows


def number(labels: np.ndarray) -> tuple[Any, int]:
    """Each row's position among the distinct labels, and how many those are."""
    if labels.size > 4 * _PIECE and labels.dtype.kind in "iuf":
        codes = _LookedUp(labels)
        return codes, codes.distinct.size
    distinct, positions = encode(labels)
    return positions, distinct.size


class _LookedUp:
    """Gives the codes of a slice of rows, from the user's own labels."""

    def __init__(self, labels: np.ndarray) -> None:
        self.column = read_column("ml.cluster", labels)
        self.labels, _ = labels, self.column.checksum
        pieces = [encode(labels[start : start + _PIECE])[0] for start in range(0, labels.size, _PIECE)]
        self.distinct, self.table = encode(np.concatenate(pieces))[0], None
        if labels.dtype.kind != "f" and (span := int(self.distinct[-1]) - int(self.distinct[0])) < 4 * _PIECE:
            self.table = np.zeros(span + 1, np.intp)  # many times quicker than a search
            self.table[self._offsets(self.distinct)] = np.arange(self.distinct.size)

    def __getitem__(self, rows: slice) -> np.ndarray:
        if not rows.start and self.column.has_changed():  # once in each pass
            raise InputError("The labels of ml.cluster have changed since the fit, which shares them. Pass a copy.")
        labels = self.labels[rows]
        return self.distinct.searchsorted(labels) if self.table is None else self.table[self._offsets(labels)]

    def _offsets(self, labels: np.ndarray) -> np.ndarray:
        return np.subtract(labels, self.distinct[0], dtype=np.intp)
