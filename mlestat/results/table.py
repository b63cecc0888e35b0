"""The coefficient table, as tidy columns and as cells to print."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mlestat.inference.wald import two_sided_pvalue
from mlestat.results.description import Description
from mlestat.results.summary import format_number, format_pvalue, limit_headings


def tidy_columns(described: Description, vector: np.ndarray, errors: np.ndarray, limits: np.ndarray) -> dict[str, Any]:
    # Zero is on or beyond the edge for a scale or a probability, where a z test would be wrong.
    testable = (described.lower < 0) & (described.upper > 0) & (errors > 0)
    statistic, names = vector / np.where(testable, errors, np.nan), described.layout.names
    numbers = {
        "estimate": vector,
        "std_error": errors,
        "statistic": statistic,
        "p_value": two_sided_pvalue(statistic, np.expand_dims(described.df, -1)),
        "conf_low": limits[..., 0],
        "conf_high": limits[..., 1],
    }
    fits = vector.size // len(names)
    groups = np.arange(fits) if described.groups is None else described.groups
    labels: dict[str, Any] = {"group": np.repeat(groups, len(names))} if vector.ndim > 1 else {}
    return labels | {"term": list(names) * fits} | {key: column.ravel() for key, column in numbers.items()}


def header(described: Description, level: float) -> list[str]:
    statistic = "z" if np.isinf(described.df).all() else "t"
    return ["", "estimate", "std. error", statistic, "p-value", *limit_headings(level)]


def cells(described: Description, tidy: Mapping[str, Any], shown: Iterable[int]) -> list[list[str]]:
    rows = []
    for i in shown:
        term, value, error, statistic = (tidy[key][i] for key in ("term", "estimate", "std_error", "statistic"))
        held, digits = described.held[i % described.held.size], 2 if abs(statistic) < 1e5 else 0
        test = ["", ""] if np.isnan(statistic) else [f"{statistic:.{digits}f}", format_pvalue(tidy["p_value"][i])]
        limits = tidy["conf_low"][i], tidy["conf_high"][i]
        ends = ["" if held or np.isnan(end) else format_number(end, error) for end in limits]
        name = f"{tidy['group'][i]}: {term}" if "group" in tidy else term
        rows.append([name, format_number(value, error), "fixed" if held else format_number(error), *test, *ends])
    return rows
