"""The two exceptions that mlestat raises."""

import inspect
import traceback
import warnings
from itertools import takewhile
from typing import Any


class InputError(ValueError):
    """The data, the start, the function or a request cannot be used as given."""


class EstimationError(RuntimeError):
    """No estimate could be certified. `fit` holds the last state, with its status and culprits."""

    def __init__(self, message: str, fit: Any = None) -> None:
        super().__init__(message)
        self.fit = fit


def warn(text: str) -> None:
    """A warning that points at the user's line, however deep in the package it arises."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    inside = list(takewhile(lambda module: module.startswith("mlestat."), modules))
    warnings.warn(text, stacklevel=len(inside) + 1)
