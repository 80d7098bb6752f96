"""Telling a credential from a setting. In this field `target_token` is a setting, and `hub_token` is not."""

import re
from typing import Any

HIDDEN = "<hidden>"

_SECRETS = {"password", "passwd", "pwd", "passphrase", "secret", "credential", "authorization", "auth", "cookie"}
_SECRETS |= {"apikey", "accesskey", "secretkey", "privatekey", "authtoken", "accesstoken", "apitoken", "pat"}
_GUARDED = set(  # a key or token of one of these is a credential
    "access account anthropic api auth aws azure bearer bot comet encryption gh github gitlab hf hub "  # noqa: SIM905
    "huggingface license ndif neptune oauth openai private refresh secret session signing slack ssh wandb".split()
)
_UNLIKE_A_WORD = {"token": re.compile(r"(?=.*[\d_-]|.{20})[\w.+/=:-]{8,}"), "key": re.compile(r"(?=.*\d)[\w+=-]{24,}")}
_WITHIN_TEXT = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w+|xox[a-z]-[\w-]{10,}|AKIA[0-9A-Z]{16})"
    r"|(?<=://)[^/\s@]+(?=@)"  # user:password@host
    r"|(?<=Bearer )[\w.+/=-]{16,}"
)
_PARAMETER = re.compile(r"((?:[?&;]|(?<!\S)--)([\w-]+)[= ])([^\s&;]+)")  # ?token=..., --api-key ...


def is_credential(key: str, value: Any) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key)] or [""]
    if words[-2:] == ["key", "id"]:
        words.pop()
    last = words[-1]
    if last.endswith("s") and not isinstance(value, int | float):  # `api_keys`, but not `max_api_tokens`
        last = last[:-1]
    if last in _SECRETS or ("password" in words and isinstance(value, str)):
        return True
    if last not in _UNLIKE_A_WORD:
        return False
    looks_like_one = isinstance(value, str) and _UNLIKE_A_WORD[last].fullmatch(value) is not None
    return looks_like_one or not _GUARDED.isdisjoint(words)


def scrubbed(text: str) -> str:
    """Without what is a credential by its form alone."""
    text = _PARAMETER.sub(lambda found: found[1] + HIDDEN if is_credential(found[2], found[3]) else found[0], text)
    return _WITHIN_TEXT.sub(HIDDEN, text)
