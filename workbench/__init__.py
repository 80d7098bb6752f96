"""A workbench for studying the inside of language models.

Names load on first use, so that browsing a store imports neither torch nor transformers. `__init__.pyi` lists them.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
