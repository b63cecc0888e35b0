"""Results as data frames."""

from collections.abc import Mapping
from typing import Any

from mlestat.errors import InputError
from mlestat.extras import require

_EXTRAS = {"pandas": "formula", "polars": "polars", "pyarrow": "parquet"}


def make_frame(columns: Mapping[str, Any], backend: Any) -> Any:
    import narwhals

    if backend not in tuple(_EXTRAS):
        raise InputError(f'backend must be "pandas", "polars" or "pyarrow", not {backend!r}.')
    require(backend, _EXTRAS[backend])
    return narwhals.from_dict(dict(columns), backend=backend).to_native()
