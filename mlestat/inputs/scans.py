"""Reads the rows of a large array with no large copy, and leaves no mapped file resident."""

from collections.abc import Callable

import jax
import numpy as np

from mlestat.numerics.arrays import Array
from mlestat.numerics.memory import mapped_file, release_pages
from mlestat.numerics.threads import parallel_map

_SCAN_ELEMENTS = 1 << 20
RUN = 2 + np.sin(np.arange(2048) ** 1.5)  # weights for the checksum of consecutive values


def take_rows(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`take` is several times quicker than indexing, but would first copy an array that is not contiguous."""
    if len(rows) > 1 and np.ptp(rows) * (values.size // len(values)) > 4 * _SCAN_ELEMENTS and mapped_file(values):
        return np.concatenate([take_rows(values, half) for half in np.array_split(rows, 2)])
    if values.flags.c_contiguous:
        taken = values.take(rows, axis=0)
    else:
        taken = values.T.take(rows, axis=-1).T if values.flags.f_contiguous else values[rows]
    release_pages(values)
    return taken


def copy_rows(values: np.ndarray, rows: slice | np.ndarray, target: np.ndarray) -> None:
    """`target[...] = values[rows]`, without a copy in between where NumPy allows that."""
    if isinstance(rows, slice):
        target[...] = values[rows]
    elif values.dtype != target.dtype or not values.flags.forc or mapped_file(values):
        target[...] = take_rows(values, rows)
    elif values.flags.c_contiguous:
        values.take(rows, 0, target, "clip")
    else:
        for entry in np.ndindex(values.shape[1:]):
            values[:, *entry].take(rows, 0, target[:, *entry], "clip")


def rows_where(values: Array, test: Callable[[Array], Array]) -> np.ndarray:
    """The rows in which any entry meets a test."""
    step = _scan_rows(values) if isinstance(values, np.ndarray) else len(values)

    def scan(start: int) -> np.ndarray:
        found = test(values[start : start + step]).any(axis=tuple(range(1, values.ndim)))
        release_pages(values)
        return np.asarray(found)

    with jax.core.eval_context():
        return np.concatenate([scan(start) for start in range(0, len(values), step)])


def checksum(values: Array) -> np.ndarray:
    """Sums of short runs, weighted by position so that a shuffle shows. It is finite only if every value is."""
    if not isinstance(values, np.ndarray):
        with jax.core.eval_context():
            return np.asarray(values.sum())
    if values.flags.forc:
        values = values.ravel("K")
    step = _scan_rows(values)

    def scan(start: int) -> np.ndarray:
        flat = values[start : start + step].ravel().astype(float, copy=False)
        with np.errstate(all="ignore"):
            sums = _weigh(flat)
            # Missing values may be dropped, and must not hide a change in the others.
            sums = sums if np.isfinite(sums).all() else np.append(_weigh(np.nan_to_num(flat)), np.nan)
        release_pages(values)
        return sums

    return scan(0) if len(values) <= step else np.concatenate([*parallel_map(scan, range(0, len(values), step))])


def _weigh(flat: np.ndarray) -> np.ndarray:
    whole = flat.size - flat.size % RUN.size
    rest = flat[None, whole:] @ RUN[: flat.size - whole]
    return np.concatenate([np.vecdot(flat[:whole].reshape(-1, RUN.size), RUN), rest]) if whole else rest


def _scan_rows(values: np.ndarray) -> int:
    return max(_SCAN_ELEMENTS * len(values) // max(values.size, 1), 1)
