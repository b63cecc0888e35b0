"""Labels of any type, for groups and clusters, as codes that count from zero."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlestat.errors import InputError
from mlestat.inputs.data import Data
from mlestat.inputs.layout import listing
from mlestat.numerics.arrays import is_traced

_MIXED = "The labels hold {} values, which cannot be sorted together. Store them all as numbers, as text or as dates."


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


def join(pieces: Sequence[np.ndarray]) -> np.ndarray:
    """The labels of several batches, in a type that neither merges nor splits any. None may be missing."""
    pieces = [piece for piece in pieces if piece.size] or pieces[:1]
    kinds = {piece.dtype.kind for piece in pieces}
    if len(kinds) > 1 and kinds <= {*"biufO"} and any(map(_is_long, pieces)):
        if any(piece.dtype.kind == "f" and _is_long(piece) for piece in pieces):
            raise InputError(
                "Labels beyond 2**53 are integers in some batches and floats in others, where they have lost digits. "
                'Read the column with one type, as with dtype="Int64".'
            )
        return np.concatenate(pieces, dtype=object)
    try:
        return np.concatenate([p.astype("datetime64") if "M" in kinds and p.dtype == object else p for p in pieces])
    except (TypeError, ValueError) as error:
        raise InputError(_MIXED.format(listing(sorted({str(piece.dtype) for piece in pieces})))) from error


def _is_long(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "iuf" and max(-float(labels.min()), float(labels.max())) >= 2**53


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
    try:
        ordered = sorted(set(labels), key=lambda label: (isinstance(label, str), label))
    except TypeError as error:
        raise InputError(_MIXED.format(listing(sorted({type(label).__name__ for label in labels})))) from error
    positions = {label: position for position, label in enumerate(ordered)}
    return np.fromiter(ordered, object), np.fromiter(map(positions.get, labels), np.intp, labels.size)


def intersect(groupings: Sequence[tuple[np.ndarray, int]]) -> tuple[np.ndarray, int]:
    """The codes and the count of the cells that several groupings form together."""
    codes, count = groupings[0]
    for other, other_count in groupings[1:]:
        distinct, codes = encode(codes * other_count + other)
        count = distinct.size
    return codes, count
