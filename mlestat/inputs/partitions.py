"""The columns that folders named like `year=2020` give to the files within them."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from mlestat.errors import InputError
from mlestat.extras import require

_NULL = "__HIVE_DEFAULT_PARTITION__"


def read_keys(files: Sequence[str], root: str, used: Collection[str] = ()) -> list[dict[str, Any]]:
    """Each file's keys, as Arrow scalars. Folders in `root` give none.

    pyarrow's own partitioning knows only text and small integers, and fails if the files hold the column too.
    """
    outer = () if root in files else root.replace("\\", "/").split("/")
    folders = ([f.split("=", 1) for f in file.split("/")[:-1] if "=" in f and f not in outer] for file in files)
    keys = [{unquote(name): unquote(text) for name, text in pairs} for pairs in folders]
    values = {}
    for name in {name for own in keys for name in own}:
        texts = sorted({own[name] for own in keys if name in own})
        values[name] = dict(zip(texts, _parse(name, texts, name in used)))
    return [{name: values[name][text] for name, text in own.items()} for own in keys]


def _parse(name: str, texts: Sequence[str], is_used: bool) -> Any:
    """Integers, floats or booleans if all the texts are, and if that merges none."""
    pyarrow = require("pyarrow", "parquet")
    given = pyarrow.array([None if text == _NULL else text for text in texts], pyarrow.string())
    for kind in ("int64", "float64", "bool"):
        with suppress(pyarrow.ArrowInvalid):
            values = given.cast(kind)
            if len(values.unique()) == len(given):
                return values
            if kind == "int64":
                if is_used:
                    raise InputError(
                        f"The folders of column {name!r} spell one number in several ways, like {name}=01 and "
                        f"{name}=1. Rename them: alike if they are one value, or with a letter if they are labels."
                    )
                return values
    return given


def natural_order(path: str) -> list[float | str]:
    """A sorting key by which `month=2` precedes `month=10`, so that a series stays in order."""
    return [float(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"([0-9]+\.?[0-9]*)", path))]
