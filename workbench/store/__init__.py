"""Activations on disk: a folder of immutable HDF5 shards, written piece by piece and read as one xarray Dataset.

The way down is `writer` -> `schema` -> `shard` -> `hdf5`; the way up is `reader` -> `manifest` -> `shard_reader`.
`single` keeps any one Dataset in one such file, for runs. `blocks` has the checksums of arrays, and `checksums` those
of JSON. Importing this package registers the `wb` accessor. It knows nothing of models.
"""

from .accessor import WorkbenchAccessor
from .batches import shuffled_batches
from .errors import StoreError
from .listing import list_stores
from .pieces import concat, narrow
from .precision import STORAGE_DTYPES
from .reader import open_store
from .text import label_variable
from .writer import StoreWriter

__all__ = [
    "STORAGE_DTYPES",
    "StoreError",
    "StoreWriter",
    "WorkbenchAccessor",
    "concat",
    "label_variable",
    "list_stores",
    "narrow",
    "open_store",
    "shuffled_batches",
]
