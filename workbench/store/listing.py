"""The stores in a folder, from their manifests, their indexes and their shards' sizes."""

import os
from pathlib import Path

import pandas as pd

from .manifest import MANIFEST, Manifest
from .reader import check_store


def list_stores(root: str | os.PathLike[str] = ".") -> pd.DataFrame:
    """List the stores in a folder, without reading their activations.

    Parameters
    ----------
    root
        A store, or a folder with stores up to two levels below it.

    Returns
    -------
    pandas.DataFrame
        A row for each store, with its name, its status (finished, unfinished or damaged), its origin and its path.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> _ = wb.capture(model, "Good morning", "post_mlp", layers=[0], to="stores/greetings")
    >>> wb.list_stores("stores")[["name", "status"]].values.tolist()
    [['greetings', 'finished']]
    """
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
