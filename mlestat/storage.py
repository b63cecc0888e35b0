"""Pickling. A result is stored as a record of plain values with a format number, never as its classes.

Pickles name `restore`, so that function must keep its place, and must open every format that was ever written.
"""

import copyreg
from dataclasses import replace
from typing import Any

import numpy as np

from mlestat.covariance.effects import Effects
from mlestat.errors import InputError
from mlestat.inputs.layout import Layout, Leaf
from mlestat.inputs.trees import flatten
from mlestat.results.bootstrap import Bootstrap
from mlestat.results.description import Description
from mlestat.results.estimate import Estimate
from mlestat.results.fit import STATUSES, Fit, Numbers, Report
from mlestat.results.grouped import Details, GroupedFit
from mlestat.results.large import LargeFit

FORMAT = 1
_DESCRIBED = ("lower", "upper", "held", "title", "covariance", "df", "notes", "groups")


def restore(record: dict[str, Any]) -> Any:
    if record["format"] > FORMAT:
        raise InputError(f"This result has format {record['format']}, from a newer mlestat. Upgrade to open it.")
    if "replicates" in record:
        keys = ("estimate", "replicates", "influence", "counts", "scheme", "failures")
        return Bootstrap(*(record[key] for key in keys))
    layout = Layout(flatten(record["tree"], "")[0], tuple(Leaf(*leaf) for leaf in record["leaves"]))
    common = (
        record["vector"],
        record["basis"],
        record["meat"],
        Description(layout, **{key: record[key] for key in _DESCRIBED}, periods=record.get("periods")),
        None,
    )
    if "status" not in record:
        return Estimate(*common)
    codes = np.vectorize(STATUSES.index)(record["status"])
    numbers = Numbers(codes if codes.ndim else int(codes), record["iterations"], record["nobs"], record["loglik"])
    report = Report(*(record[key] for key in ("free", "no_criteria", "message", "culprits", "facts")))
    if "effects" in record:
        return LargeFit(*common, numbers, report, _restore_effects(record["effects"]))
    if "verdicts" not in record:
        return Fit(*common, numbers, report)
    return GroupedFit(*common, numbers, report, Details(record["verdicts"]))


def _record(result: Estimate) -> dict[str, Any]:
    own = result._description
    record = {
        "tree": own.layout.outline.build([np.zeros(())] * len(own.layout.leaves)),
        "leaves": [(leaf.name, leaf.shape, leaf.labels) for leaf in own.layout.leaves],
        "vector": np.asarray(result._vector),
        "basis": np.asarray(result._basis),
        "meat": np.asarray(result._meat),
    }
    record |= {key: getattr(own, key) for key in _DESCRIBED}
    if own.periods is not None:
        record["periods"] = own.periods
    if not isinstance(result, Fit):
        return record
    report = replace(result._report, facts=result._facts())
    record["notes"] = tuple(note for note in result._notes() if note != result.message)
    record |= {key: getattr(report, key) for key in ("free", "no_criteria", "message", "culprits", "facts")}
    for key in ("iterations", "nobs", "loglik"):
        value = getattr(result._numbers, key)
        record[key] = None if value is None else np.asarray(value)[()]
    record["status"] = np.asarray(result.status, str)
    if isinstance(result, LargeFit):
        return record | {"effects": _effects_record(result._effects)}
    return record | ({"verdicts": dict(result._details.verdicts)} if isinstance(result, GroupedFit) else {})


def _effects_record(effects: Effects | None) -> dict[str, Any] | None:
    if effects is None:
        return None
    return effects._asdict() | {"totals": (effects.totals.data, effects.totals.indices, effects.totals.indptr)}


def _restore_effects(record: dict[str, Any] | None) -> Effects | None:
    if record is None:
        return None
    from scipy.sparse import csc_array

    totals = csc_array(record["totals"], (record["factors"].size, record["spread"].size))
    return Effects(**record)._replace(totals=totals)


def _bootstrap_record(result: Bootstrap) -> dict[str, Any]:
    private = {key: getattr(result, f"_{key}") for key in ("estimate", "replicates", "influence", "counts", "scheme")}
    return private | {"failures": dict(result.failures)}


def register() -> None:
    for kind in (Estimate, Fit, GroupedFit, LargeFit):
        copyreg.pickle(kind, lambda result: (restore, ({"format": FORMAT} | _record(result),)))
    copyreg.pickle(Bootstrap, lambda result: (restore, ({"format": FORMAT} | _bootstrap_record(result),)))
