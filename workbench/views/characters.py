r"""Characters that a tokenizer split into bytes. `token_text` holds each such byte as `\xNN`, which nobody can read."""

import itertools
import re

import numpy as np
import xarray as xr

from .rows import jumps, samples_of

_BYTE = re.compile(r"\\x([89a-f][0-9a-f])")
_ESCAPED = 0xDC00  # Python's "surrogateescape" stands for the byte b with the character of this code plus b


def readable_tokens(array: xr.DataArray, *, running: bool = False) -> list[str]:
    r"""Get the text of each token, with the characters that span several tokens put together again.

    Only tokens that follow one another in a sample are joined. Bytes whose neighbours the array lacks stay as `\xNN`.

    Parameters
    ----------
    array
        An array along `token`. Without the coordinate `token_text`, tokens are called by their index.
    running
        By default each token shows every character that it has a byte of, and which part it is, as a label needs.
        If true, a character stands only in its last token, so that the texts join up to the original.

    Returns
    -------
    list of str
        One text for each token.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> tokens = wb.capture(model, "a日", "post_mlp", layers=[0])["token_id"]
    >>> wb.views.readable_tokens(tokens), wb.views.readable_tokens(tokens, running=True)
    (['a', '日(1/2)', '日(2/2)'], ['a', '', '日'])
    """
    named = array["token_text" if "token_text" in array.coords else "token"]
    texts = list(map(str, np.broadcast_to(named.values, array.sizes["token"])))
    rows = np.flatnonzero([bool(_BYTE.search(text)) for text in texts])
    if len(rows):
        is_apart = (np.diff(rows) > 1) | jumps(array)[rows[1:]] | (np.diff(samples_of(array)[rows]) != 0)
        for stretch in np.split(rows, np.flatnonzero(is_apart) + 1):
            own = slice(stretch[0], stretch[-1] + 1)
            texts[own] = _joined(texts[own], running)
    return texts


def _joined(texts: list[str], running: bool) -> list[str]:
    pieces = [_bytes_of(text) for text in texts]
    owners = (index for index, piece in enumerate(pieces) for _ in piece)
    found, parts = [""] * len(texts), [""] * len(texts)
    for character in b"".join(pieces).decode(errors="surrogateescape"):
        size = len(character.encode(errors="surrogateescape"))
        holders = sorted(set(itertools.islice(owners, size)))
        for number, index in enumerate(holders[-1:] if running else holders, 1):
            found[index] += character.encode(errors="surrogateescape").decode(errors="backslashreplace")
            if len(holders) > 1 and not running:
                parts[index] = f"({number}/{len(holders)})"
    return [text + part for text, part in zip(found, parts, strict=True)]


def _bytes_of(text: str) -> bytes:
    return _BYTE.sub(lambda byte: chr(_ESCAPED + int(byte[1], 16)), text).encode(errors="surrogateescape")
