"""The stores in a folder, from their manifests, their indexes and their shards' sizes."""

import os
from pathlib import Path

import pandas as pd

from .manifest import MANIFEST, Manifest
from .reader import check_store


def list_stores(root: str | os.PathLike[str] = ".") -> pd.DataFrame:
    """A row for each store at `root` or up to two folders below it: its name, status, origin and path."""
    root, rows = Path(root).expanduser().absolute(), []
    for folder in sorted(file.parent for depth in ("", "*/", "*/*/") for file in root.glob(depth + MANIFEST)):
        row = {"name": folder.name if folder == root else str(folder.relative_to(root)), "path": str(folder)}
        try:
            manifest = Manifest.read(folder)
        except OSError as error:
            if any(folder.glob(f"{'[0-9a-f]' * 12}.jsonl")):  # else it is another program's manifest
                rows.append(row | {"status": "damaged", "error": str(error)})
            continue
        row["status"] = "unfinished" if manifest.shards is None else "finished"
        try:
            check_store(folder)
        except OSError as error:
            row |= {"status": "damaged", "error": str(error)}
        origin = {key: value for key, value in manifest.origin.items() if key not in ("versions", "state")}
        rows.append(origin | row | {"storage_dtype": manifest.dtype})
    columns = dict.fromkeys(["name", "status", *(key for row in rows for key in row), "error", "path"])
    return pd.DataFrame(rows, columns=list(columns), dtype=object)
