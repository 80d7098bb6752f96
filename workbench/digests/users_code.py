"""Tell the user's own code, which may change at any time, from that of installed packages."""

import functools
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any

# These count as installed wherever they lie.
_LIBRARIES = {"workbench", "torch", "transformers", "transformers_modules", "peft", "accelerate", "xarray", "dask"}


def is_users(code: Any) -> bool:
    """Whether a module, or the module of a class or a function, lies outside the installed packages."""
    module = code if isinstance(code, ModuleType) else sys.modules.get(getattr(code, "__module__", None) or "")
    return module is None or _is_users_module(module)


@functools.cache
def _is_users_module(module: ModuleType) -> bool:
    folders = vars(module).get("__path__") or ()  # a package may have no __init__.py
    file = Path(vars(module).get("__file__") or next((f"{folder}/__init__.py" for folder in folders), ""))
    return module.__name__ == "__main__" or not (
        file.suffix != ".py"
        or module.__name__.partition(".")[0] in _LIBRARIES
        or {"site-packages", "dist-packages"} & set(file.parts)
        or file.is_relative_to(sysconfig.get_path("stdlib"))
    )
