"""The error that a store on disk raises, and the wording shared by those who raise it."""

import difflib
from collections.abc import Hashable, Iterable
from pathlib import Path


class StoreError(OSError):
    """A path cannot serve as a store: it is none, or is damaged, too new, overwritten, or held by another writer."""


def damaged_shard(file: Path, fault: str) -> StoreError:
    return StoreError(
        f"The shard {file} {fault}. Restore it from a copy, read the other shards with "
        "open_store(path, skip_damaged=True), or capture again with overwrite=True."
    )


def unknown_name(
    kind: str, name: Hashable, known: Iterable[Hashable], owner: str = "These activations have"
) -> KeyError:
    names = [str(each) for each in known]
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return KeyError(f"There is no {kind} {name!r}.{hint} {owner}: {', '.join(names) or 'none'}.")
