"""The versions of the installed libraries that decide a result."""

from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version


@cache
def library_versions(*others: str) -> dict[str, str]:
    """Of this package, torch, transformers and `others`, by name. Those that are not installed are left out."""
    found = {}
    for name in ("precompute-workbench", "torch", "transformers", *others):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found
