"""Several fits side by side."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from mlestat.errors import InputError
from mlestat.inference.specification import require_same_rows
from mlestat.results.fit import Fit
from mlestat.results.summary import Summary, format_number


def compare(fits: Mapping[str, Fit] | Sequence[Fit]) -> Summary:
    """A table with a column for each fit: estimates, standard errors in brackets, and AIC, BIC and TIC.

    The criteria are shown only if all fits are likelihoods on the same rows.
    """
    listed: Iterable[Any] = fits if isinstance(fits, Iterable) else []
    named = dict(fits) if isinstance(fits, Mapping) else {f"({i + 1})": fit for i, fit in enumerate(listed)}
    if not named or not all(isinstance(fit, Fit) for fit in named.values()):
        raise InputError("compare needs a list of fits, or a dict of names and fits.")
    for fit in named.values():
        fit._require_single("compare")
    cells = [
        dict(zip(fit.names, map(_cells, fit._vector, fit._errors, fit._description.held))) for fit in named.values()
    ]
    rows = []
    for term in dict.fromkeys(term for own in cells for term in own):
        rows += [[label, *(own.get(term, ("", ""))[i] for own in cells)] for i, label in enumerate((term, ""))]
    rows.append(["Observations", *(f"{int(fit.nobs):,}" for fit in named.values())])
    notes = [f"{name}: the status is {fit.status}." for name, fit in named.items() if fit.status != "converged"]
    try:
        _require_comparable(list(named.values()))
    except InputError as error:
        notes.append(f"No criteria are shown. {error}")
    else:
        rows.append(["Parameters", *(str(fit._report.free) for fit in named.values())])
        for label, member in {"Log-likelihood": "loglik", "AIC": "aic", "BIC": "bic", "TIC": "tic"}.items():
            if any(own := [_criterion(fit, member) for fit in named.values()]):
                rows.append([label, *own])
    covariances = {name: fit._description.covariance for name, fit in named.items()}
    facts = {f"Covariance of {name}": label for name, label in covariances.items()}
    facts = facts if len(set(covariances.values())) > 1 else {"Covariance": next(iter(covariances.values()))}
    return Summary("Estimates (standard errors)", ["", *map(str, named)], rows, facts, notes)


def _require_comparable(fits: Sequence[Fit]) -> None:
    for fit in fits:
        if fit._report.no_criteria is not None:
            raise InputError(fit._report.no_criteria)
    for fit in fits[1:]:
        require_same_rows(*(own._maximum("Checking that the rows are the same") for own in (fit, fits[0])))


def _cells(value: float, error: float, held: bool) -> tuple[str, str]:
    return format_number(value, error), "(fixed)" if held else f"({format_number(error)})"


def _criterion(fit: Fit, member: str) -> str:
    with suppress(InputError):
        return f"{getattr(fit, member):.2f}" if fit.ok else ""
    return ""
