"""The two exceptions that mlestat raises."""

from typing import Any


class InputError(ValueError):
    """The data, the start, the function or a request cannot be used as given."""


class EstimationError(RuntimeError):
    """No estimate could be certified. `fit` holds the last state, with its status and culprits."""

    def __init__(self, message: str, fit: Any = None) -> None:
        super().__init__(message)
        self.fit = fit
