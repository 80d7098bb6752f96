"""Work on the workers of a Dask cluster. Its names load on first use, since `distributed` is optional.

`tasks` runs any function over many items, and `pickling` packs it; neither imports torch. `jobs` adds a model
(`models`) and the hooks that hold on it (`carried_hooks`), which may keep no state there (`kept_state`).
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
