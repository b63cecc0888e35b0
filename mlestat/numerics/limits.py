"""The sizes beyond which a dense matrix is not attempted."""

from mlestat.errors import InputError

MOST_DENSE = 3_000  # parameters for which a full Hessian is chosen, where there is another way
MOST_ENTRIES = 10**8  # in one matrix, for 0.8 GB; working with it takes several copies


def require_room(subject: str, rows: int, columns: int, alternative: str) -> None:
    if rows * columns > MOST_ENTRIES:
        raise too_large(subject, rows, columns, alternative)


def too_large(subject: str, rows: int, columns: int, alternative: str) -> InputError:
    size = 8e-9 * rows * columns
    shown = f"{size:,.1f} GB" if size >= 0.1 else f"{1e3 * size:.0f} MB"
    return InputError(f"{subject} needs a matrix of {rows:,} x {columns:,} ({shown}): too large. {alternative}")
