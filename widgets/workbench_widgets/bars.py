"""transformers prints a bar whenever it reads or writes weights. A panel has its own status, and prints nothing."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def without_bars() -> Iterator[None]:
    """Hide the bars that transformers makes on this thread. Those of a cell that runs meanwhile still show."""
    from transformers.utils.logging import set_tqdm_hook  # not above, since browsing runs does without it

    quiet: threading.Thread | None = threading.current_thread()

    def hook(make: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if threading.current_thread() is quiet:
            return make(*args, **options | {"disable": True})
        return make(*args, **options) if previous is None else previous(make, args, options)

    previous = None
    previous = set_tqdm_hook(hook)
    try:
        yield
    finally:
        quiet = None  # another panel's block may put this hook back
        set_tqdm_hook(previous)
