"""Optional libraries, imported at first use."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        library = module.partition(".")[0]
        raise ImportError(
            f"This needs {library}. Run `pip install {library}`, or install mlestat with its [{extra}] extra."
        ) from error
