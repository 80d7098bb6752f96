"""The library's messages name keywords, and a panel has controls. Here the one is put into the words of the other."""

import contextlib
import re
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def reworded(remedies: Mapping[str, str]) -> Iterator[None]:
    """In the message of any error from the block, replace each of these patterns with its text."""
    try:
        yield
    except Exception as error:
        if len(error.args) == 1 and isinstance(message := error.args[0], str):
            for pattern, replacement in remedies.items():
                message = re.sub(pattern, replacement, message)
            error.args = (message,)
        raise
