"""Find a model's files in a folder, in the hub's cache or on the hub, and say why when they cannot be had.

A file that the model does not have is told apart from one that is out of reach: offline, gated or cut short.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME, cached_file


class _NotCachedError(OSError):
    """The cache lacks the file, and the hub was not asked or did not answer. So it may not exist at all."""


def is_at_hand(name: str, file: str, **where: Any) -> bool:
    """Whether the folder or the hub has it, or, where the hub is out of reach, the cache."""
    try:
        return _found(name, file, where) is not None
    except _NotCachedError:
        return False


def safetensors_of(name: str, variant: str | None = None, **where: Any) -> list[Path]:
    """The files of the weights, which are downloaded if need be. `where` is as in `from_pretrained`."""
    if files := _safetensors(name, variant, where):
        return files
    raise OSError(
        f"Offloading reads safetensors files, and {name!r} has no {_of_variant(SAFE_WEIGHTS_NAME, variant)}. If its "
        "weights are in another format, load it without memory= and save it with save_pretrained."
    )


@contextmanager
def explaining_missing_weights(name: str, variant: str | None = None, **where: Any) -> Iterator[None]:
    """For `from_pretrained`, which says of weights that are gated, not cached or cut short that the model has none."""
    try:
        yield
    except Exception as error:
        if _says_absent(error):
            _safetensors(name, variant, where)
        _name_a_broken_download(error, name)
        raise


def _safetensors(name: str, variant: str | None, where: dict[str, Any]) -> list[Path]:
    """None are given if the model is known to have none."""
    unknown = None
    for file in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME):
        try:
            path = _found(name, _of_variant(file, variant), where)
        except _NotCachedError as error:
            unknown = unknown or error
            continue
        if path is not None:
            return [path] if file == SAFE_WEIGHTS_NAME else _shards(name, path, where)
    others = (_of_variant(file, variant) for file in (WEIGHTS_NAME, WEIGHTS_INDEX_NAME))
    cache_only = where | {"local_files_only": True, "force_download": False}
    if unknown is None or any(is_at_hand(name, file, **cache_only) for file in others):
        return []
    raise unknown


def _shards(name: str, index: Path, where: dict[str, Any]) -> list[Path]:
    paths = []
    for file in sorted(set(json.loads(index.read_text())["weight_map"].values())):
        if (path := _found(name, file, where)) is None:
            raise OSError(f"{name!r} lacks {file}, which {index.name} lists. Download or save it again.")
        paths.append(path)
    return paths


def _found(name: str, file: str, where: dict[str, Any]) -> Path | None:
    """None if the model has no such file."""
    try:
        return Path(str(cached_file(name, file, **where)))
    except Exception as error:
        if _says_absent(error):
            return None
        if isinstance(error.__cause__, LocalEntryNotFoundError):
            raise _NotCachedError(
                f"{file} of {name!r} is not in the cache, and the hub is out of reach or switched off (by "
                "local_files_only= or HF_HUB_OFFLINE). Load the model once with a connection."
            ) from error
        if isinstance(error.__cause__, GatedRepoError):
            raise OSError(
                f"{name!r} is gated. Ask for access on its page of the hub, then log in or pass token=."
            ) from error
        _name_a_broken_download(error, name)
        raise


def _name_a_broken_download(error: Exception, name: str) -> None:
    """The hub's HTTP library, which is httpx or httpx2 by its version, raises errors that name no model."""
    cause = error.__cause__ if isinstance(error, OSError) else error
    if type(cause).__module__.startswith("httpx"):
        raise OSError(f"The download of {name!r} broke off. Load it again.\nThe cause: {cause}") from error


def _says_absent(error: Exception) -> bool:
    """transformers raises a bare OSError, with no cause, when it finds that there is no such file."""
    return type(error) is OSError and error.errno is None and error.__cause__ is None and "not appear to" in str(error)


def _of_variant(file: str, variant: str | None) -> str:
    return file if variant is None else f"{Path(file).stem}.{variant}{Path(file).suffix}"
