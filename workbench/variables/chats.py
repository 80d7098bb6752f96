"""Where the turns of a chat lie in its text. This is found by rendering, so no template's markers need to be known."""

import itertools
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import TemplateError

Message = Mapping[str, Any]

_CLOSED: Mapping[str, bool] = {"add_generation_prompt": False}
# The ways in which a chat may end, by the role of its last turn.
_ENDINGS = {
    "user": ({"add_generation_prompt": True}, _CLOSED),
    "assistant": (_CLOSED, {"continue_final_message": True}),
}
_PLACEHOLDER = "WbContentOfATurn"


@dataclass(frozen=True)
class Chat:
    """Messages, and the options of `apply_chat_template` that say how their text ends."""

    messages: Sequence[Message]
    ending: Mapping[str, bool]

    def text(self, tokenizer: Any) -> str:
        return tokenizer.apply_chat_template(list(self.messages), tokenize=False, **self.ending)

    def _with_other_content(self, turn: int) -> Iterator[Chat]:
        """Two chats that differ from this one, and from each other, only in what one turn says."""
        return (self._saying({turn: text}) for text in ("0", "a"))

    def _saying(self, texts: Mapping[int, str]) -> Chat:
        messages = list(self.messages)
        for turn, text in texts.items():
            has_parts = isinstance(messages[turn].get("content"), list)
            messages[turn] = {**messages[turn], "content": [{"type": "text", "text": text}] if has_parts else text}
        return replace(self, messages=messages)

    def contents(self, role: str, tokenizer: Any) -> Iterator[tuple[int, int]]:
        """The start and stop of the characters that depend on the content of each turn with this role."""
        text = self.text(tokenizer)
        turns = [
            turn for turn, message in enumerate(self.messages) if message["role"] == role and message.get("content")
        ]
        if (found := self._contents_as_given(turns, text, tokenizer)) is not None:
            yield from found
            return
        for turn in turns:
            texts = [text, *(other.text(tokenizer) for other in self._with_other_content(turn))]
            yield _shared_start(texts), len(text) - _shared_start([each[::-1] for each in texts])

    def _contents_as_given(self, turns: list[int], text: str, tokenizer: Any) -> list[tuple[int, int]] | None:
        """The same from one rendering, if the template does no more to these turns than trim them."""
        contents = [self.messages[turn]["content"] for turn in turns]
        around = self._saying(dict.fromkeys(turns, _PLACEHOLDER)).text(tokenizer).split(_PLACEHOLDER)
        if len(around) == len(turns) + 1 and all(isinstance(content, str) for content in contents):
            for written in (contents, [content.strip() for content in contents]):
                parts = list(itertools.chain.from_iterable(zip(around, [*written, ""], strict=True)))
                if "".join(parts) == text:
                    ends = list(itertools.accumulate(map(len, parts[:-2])))
                    return list(zip(ends[::2], ends[1::2], strict=True))
        return None

    @staticmethod
    def parsed(text: str, tokenizer: Any) -> Chat | None:
        """The chat that the template renders as exactly this text, if its turns alternate and it is the only one."""
        found: dict[int, Chat] = {}  # by the length of what the template writes before the first turn
        for opening in (["user"], ["system", "user"]) if tokenizer.chat_template else ():
            with suppress(TemplateError, ValueError, StopIteration):  # there is no such chat
                first, *inside, _ = _markers([*opening, "assistant", "user"], _CLOSED, tokenizer)
                readings = _readings(text.removeprefix(first), opening, inside, tokenizer)
                chat = next(chat for chat in readings if chat.text(tokenizer) == text)
                if found.setdefault(len(first), chat) is not chat:
                    return None  # the template does not mark a system turn
        # Some templates write the system's turn inside the user's, and some make one up where there is none.
        return found[max(found)] if found else None


def _readings(rest: str, opening: list[str], inside: list[str], tokenizer: Any) -> Iterator[Chat]:
    """The chats that begin with these roles, and would come of cutting a text at the markers between turns."""
    *once, before_assistant, before_user = inside
    roles = itertools.chain(opening, itertools.cycle(["assistant", "user"]))
    markers = itertools.chain(once, itertools.cycle([before_assistant, before_user]))
    messages = list[Message]()
    for role, marker in zip(roles, markers, strict=False):
        content, found, rest = rest.partition(marker) if marker else (rest, "", "")
        if not found:
            break
        messages.append({"role": role, "content": content})
    if role == "assistant":  # all that follows the user's turn may be the template's prompt for a reply
        yield Chat(messages, _ENDINGS["user"][0])
    for ending in _ENDINGS.get(role, ()):
        last = _markers([*opening, *["assistant"] * (role == "assistant")], ending, tokenizer)[-1]
        yield Chat([*messages, {"role": role, "content": content.removesuffix(last)}], ending)


def _shared_start(texts: Sequence[str]) -> int:
    """How many first characters the texts have in common."""
    first, *others = texts
    lengths = range(1, len(first) + 1)
    return bisect_left(lengths, True, key=lambda length: not all(text.startswith(first[:length]) for text in others))


def _markers(roles: Sequence[str], ending: Mapping[str, bool], tokenizer: Any) -> list[str]:
    """What the template writes before, between and after turns with these roles."""
    messages = [{"role": role, "content": _PLACEHOLDER} for role in roles]
    markers = Chat(messages, ending).text(tokenizer).split(_PLACEHOLDER)
    if len(markers) != len(roles) + 1:
        raise ValueError("The template does not write each turn once.")
    return markers
