"""Data that are read anew for each pass."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

from mlestat.errors import InputError
from mlestat.extras import require
from mlestat.inputs import tables
from mlestat.inputs.columns import Column, read_columns
from mlestat.inputs.headings import read_part, require_same_names
from mlestat.inputs.trees import Outline

Batch = tuple[Outline, list[Column]]
FilePath = str | os.PathLike[str]

_PARQUET_BUFFER = 1 << 18  # bytes for each column


class Stream:
    """Data larger than memory, for any estimator: a function that returns a fresh iterator of batches.

    >>> import mlestat as ml
    >>> stream = ml.Stream(lambda: ({"y": [1.0 * i, 2.0 * i]} for i in range(5)))
    >>> fit = ml.moments(lambda row: row["y"], lambda mean: mean, stream, 0.0)
    >>> print(f"{fit.params:.1f} from {fit.nobs} rows")
    3.0 from 10 rows

    Args:
        make_batches: Called once for each pass, on a thread of its own. Every pass must give the same rows in the
            same order. A batch is anything that an estimator takes as data, with any number of rows.
    """

    _may_overwrite = True  # a batch that it has handed over

    def __init__(self, make_batches: Callable[[], Iterable[Any]]) -> None:
        if not callable(make_batches):
            raise InputError(
                f"ml.Stream needs a function that returns a fresh iterator of batches, not a "
                f"{type(make_batches).__name__}, because a fit may read the data several times."
            )
        self._make_batches = make_batches
        self._last: Iterable[Any] | None = None

    @staticmethod
    def parquet(path: FilePath | Iterable[FilePath]) -> "Stream":
        """A Parquet file, a list of them, or a folder in the order of its paths. Only the columns in use are read.

        Folders named like `year=2020` give a column. This needs pyarrow.
        """
        try:
            paths = os.fspath(path) if isinstance(path, str | os.PathLike) else [os.fspath(each) for each in path]
        except TypeError as error:
            raise InputError(f"ml.Stream.parquet needs a path or a list of paths: {error}.") from None
        return _Parquet(paths)

    def _peek(self) -> tuple[Batch | None, Iterator[Batch] | None]:
        """A batch that shows the columns, if there is one; and the whole pass, if that had to begin for it."""
        batches = self._read((), 1)
        first = next(batches, None)
        return first, chain([first] if first else [], batches)

    def _read(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        """The batches that have rows, with at least the named columns, and this many rows where there is a choice."""
        batches = self._make_batches()
        is_batch = isinstance(batches, Mapping) or hasattr(batches, "shape") or tables.as_table(batches) is not None
        if is_batch or not isinstance(batches, Iterable):
            raise InputError(
                f"The function of an ml.Stream must return an iterator or a list of batches, not a "
                f"{type(batches).__name__}."
            )
        if batches is self._last and isinstance(batches, Iterator):
            raise InputError(
                "The stream's function returned the same iterator again, which is spent. It must start a fresh one "
                "at each call, as a generator function does."
            )
        self._last, expected = batches, None
        for number, batch in enumerate(batches):
            try:
                part = read_part(batch)
            except InputError as error:
                raise InputError(f"In batch {number:,} of the stream: {error}") from None
            if part is not None:
                found = [column.name for column in part[1]]
                require_same_names(found, expected := expected or found, f"in batch {number:,} of the stream")
                yield part


class _Parquet(Stream):
    _may_overwrite = False

    def __init__(self, path: str | list[str]) -> None:
        self._path = path
        self._arrow, self._parquet, self._dataset = (
            require(module, "parquet") for module in ("pyarrow", "pyarrow.parquet", "pyarrow.dataset")
        )
        self._find_files()

    def _peek(self) -> tuple[Batch | None, None]:
        """The schema tells all but the lengths of lists and the categories, for which one row is read."""
        schema, types = self._find_files().schema, self._arrow.types
        telling = (types.is_list, types.is_large_list, types.is_dictionary)
        vague = [field.name for field in schema if any(test(field.type) for test in telling)]
        row = next(self._tables(vague, 1), None) if vague else {}
        if row is None:
            return None, None
        blank = lambda field: self._arrow.nulls(1, field.type)
        return read_columns({f.name: row[f.name] if f.name in vague else blank(f) for f in schema}), None

    def _read(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        return map(read_columns, self._tables(names, rows))

    def _find_files(self) -> Any:
        with self._refusing_damage(self._path if isinstance(self._path, str) else "A file of the list"):
            dataset = self._dataset.dataset(self._path, format="parquet", partitioning="hive")
        if not dataset.files:
            raise InputError(f"There are no Parquet files in {self._path}.")
        return dataset

    def _tables(self, names: Sequence[str], rows: int) -> Iterator[Any]:
        """A file at a time: a dataset's scanner would fill in absent columns, and read far ahead."""
        for fragment in self._find_files().get_fragments():
            keys = self._dataset.get_partition_keys(fragment.partition_expression)
            with (
                self._refusing_damage(fragment.path),
                self._parquet.ParquetFile(
                    fragment.path,
                    filesystem=fragment.filesystem,
                    buffer_size=_PARQUET_BUFFER,
                    pre_buffer=False,
                    page_checksum_verification=True,
                ) as file,
            ):
                stored = [name for name in names if name in file.schema_arrow.names]
                constant = [name for name in names if name in keys and name not in stored]
                require_same_names(stored + constant, names, f"of {fragment.path}")
                for table in file.iter_batches(rows, columns=stored):
                    for name in constant:
                        table = table.append_column(name, self._arrow.repeat(keys[name], len(table)))
                    if len(table):
                        yield table

    @contextmanager
    def _refusing_damage(self, path: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise InputError(f"There is no file or folder {error}.") from None
        except (OSError, self._arrow.ArrowInvalid) as error:
            raise InputError(f"{path} cannot be read as Parquet. Is it cut short, or damaged? {error}") from error
