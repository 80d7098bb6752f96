"""The text of a reply, token by token: whole characters only, and nothing that may yet become a stop string.

Streamed and unstreamed replies are both made of these pieces, so they cannot differ.
"""

from collections.abc import Callable, Collection, Sequence

Decode = Callable[[Sequence[int]], str]

_PARTIAL = "\ufffd"  # what a tokenizer decodes a part of a character to
_MOST_CONTEXT = 8  # tokens, which is more than a character takes


class Transcript:
    """The text of the tokens that follow `prompt`, without the `hidden` ones.

    A token's text depends on the one before it, which may for example decide on a space. So new tokens are decoded
    together with the last piece, and the time for each does not grow with the text.
    """

    def __init__(
        self, decode: Decode, prompt: Sequence[int] = (), stops: Sequence[str] = (), hidden: Collection[int] = ()
    ) -> None:
        self._decode, self._stops, self._hidden = decode, stops, hidden
        shown = [token for token in prompt if token not in hidden]
        ends = (shown[-count:] for count in range(1, _MOST_CONTEXT + 1))
        self._context = next((ids for ids in ends if not decode(ids).startswith(_PARTIAL)), shown[-1:])
        self._undecoded: list[int] = []
        self._held = ""  # decoded, and not yet given out
        self._given = 0  # characters
        self.offsets: list[int] = []  # where in the text each token starts
        self.settled = 0  # how many tokens have had their text given out
        self.is_stopped = False

    def add(self, token: int) -> str:
        """Returns the text that is now certain."""
        self.offsets.append(self._given + len(self._held))
        if token not in self._hidden:
            self._undecoded.append(token)
        return self._give(is_last=False)

    def finish(self) -> str:
        """Returns the rest, once no token will follow."""
        return "" if self.is_stopped else self._give(is_last=True)

    def _give(self, is_last: bool) -> str:
        if self._undecoded:
            before, whole = self._decode(self._context), self._decode(self._context + self._undecoded)
            piece = whole[len(before) :] if whole.startswith(before) else self._decode(self._undecoded)
            if is_last or not piece.endswith(_PARTIAL):
                self._held += piece
                self._context, self._undecoded = self._undecoded, []
        held = self._held
        if matches := [held.index(stop) for stop in self._stops if stop in held]:
            self.is_stopped, end = True, min(matches)
        elif is_last:
            end = len(held)
        else:
            doubtful = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
            end = next(doubtful, len(held))
        self._held, self._given = held[end:], self._given + end
        self._settle(is_last)
        return held[:end]

    def _settle(self, is_last: bool) -> None:
        """Tokens that hold only a stop string, or what follows it, are never settled."""
        if not self.is_stopped and (is_last or not (self._held or self._undecoded)):
            self.settled = len(self.offsets)
        while self.is_stopped and self.settled < len(self.offsets) and self.offsets[self.settled] < self._given:
            self.settled += 1
