"""Labels of any type, for groups and clusters, as codes that count from zero."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlestat.errors import InputError
from mlestat.inputs.data import Data
from mlestat.numerics.arrays import is_traced


def read_labels(data: Data, source: Any, option: str) -> np.ndarray:
    """One label for each of the user's rows. None may be missing in a row that counts."""
    column = data.column(source, option)
    if is_traced(column.source):
        raise InputError(f"{option} must be known outside jit, vmap and grad. Close over a NumPy array of labels.")
    labels, missing = column.labels()
    if data.select(missing).any():
        rows = data.describe_rows(data.select(missing))
        raise InputError(f"{option} has no label in {rows}. Drop those rows, or give them a label of their own.")
    return labels


def encode(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels, sorted, and each row's position among them."""
    if labels.dtype.kind in "iu" and int(labels.max()) - int(labels.min()) < 4 * labels.size:
        least = labels.min()  # counting is many times quicker than sorting
        offsets = np.subtract(labels, least, dtype=np.intp)
        present = np.bincount(offsets) > 0
        distinct = np.flatnonzero(present).astype(labels.dtype) + least
        return distinct, offsets if present.all() else (np.cumsum(present) - 1)[offsets]
    if labels.dtype != object:
        return np.unique(labels, return_inverse=True)
    ordered = sorted(set(labels), key=lambda label: (isinstance(label, str), label))
    positions = {label: position for position, label in enumerate(ordered)}
    return np.fromiter(ordered, object), np.fromiter(map(positions.get, labels), np.intp, labels.size)


def intersect(groupings: Sequence[tuple[np.ndarray, int]]) -> tuple[np.ndarray, int]:
    """The codes and the count of the cells that several groupings form together."""
    codes, count = groupings[0]
    for other, other_count in groupings[1:]:
        distinct, codes = encode(codes * other_count + other)
        count = distinct.size
    return codes, count
