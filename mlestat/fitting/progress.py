"""A progress bar for long work, in a terminal or a notebook, and nowhere else."""

import sys
from typing import Any


def progress(total: int, unit: str) -> Any:
    in_notebook = "ipykernel" in sys.modules
    from tqdm import tqdm  # the plain bar also draws in a notebook, and needs no widgets

    return tqdm(total=total, unit=f" {unit}", delay=3, leave=False, disable=False if in_notebook else None)
