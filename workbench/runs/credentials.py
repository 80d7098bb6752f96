"""Telling a credential from a setting. In this field `target_token` is a setting, and `hub_token` is not."""

import itertools
import re
from typing import Any

HIDDEN = "<hidden>"

_SECRETS = {"password", "passwd", "pwd", "passphrase", "secret", "credential", "authorization", "auth", "cookie"}
_SECRETS |= {"apikey", "accesskey", "secretkey", "privatekey"}
_SECRETS |= {"authtoken", "accesstoken", "apitoken", "hftoken", "hubtoken"}
_ENDINGS = ("password", "passwd", "secret", "apikey", "secretkey", "accesskey", "apitoken")  # as in PGPASSWORD
_GUARDED = set(  # a key or token of one of these is a credential
    "access account anthropic api auth aws azure bearer comet encryption gh github gitlab hf hub "  # noqa: SIM905
    "huggingface license ndif neptune oauth openai private refresh secret session signing slack ssh wandb".split()
)
_UNLIKE_A_WORD = {"token": re.compile(r"(?=.*[\d_-]|.{20})[\w.+/=:-]{8,}"), "key": re.compile(r"(?=.*\d)[\w+=-]{24,}")}
_WORDS = re.compile(r"(?:(?:(?:[A-Z]?[a-z]{1,24}|[A-Z]{1,12})\d{0,3}|\d{1,4})(?:[_./-]+|\Z))+")  # subject_last, gpt2-xl
_WITHIN_TEXT = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-(?=[\w-]*[A-Z\d])[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w+|xox[a-z]-[\w-]{10,}|AKIA[0-9A-Z]{16})"
    r"|(?<=://)(?<!hf://)[^/\s]+(?=@)"  # user:password@host, but not a model@revision
    r"|(?<=Bearer )[\w.+/=-]{16,}"
)
_PARAMETER = re.compile(r"((?<![\w-])((?:--[\w-]+(?= (?!--)))|[\w-]+(?==))[= ])([^\s&;]+)")  # ?token=..., --api-key ...


def is_credential(key: str, value: Any) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key)] or [""]
    if isinstance(value, bool):  # `use_auth`
        return False
    if words[-2:] == ["key", "id"]:
        words.pop()
    last = words[-1]
    if last.endswith("s") and not isinstance(value, int | float):  # `api_keys`, but not `max_api_tokens`
        last = last[:-1]
    if last in _SECRETS or last.endswith(_ENDINGS):
        return True
    if isinstance(value, str) and (last == "pat" or "password" in words or _is_qualified(words)):
        return True
    if last not in _UNLIKE_A_WORD:
        return False
    if not _GUARDED.isdisjoint(words):
        return True
    if not isinstance(value, str) or not _UNLIKE_A_WORD[last].fullmatch(value):
        return False
    # A bare `token` is how the Hub's own functions name a credential, so there only plain words pass.
    if words == ["token"] and re.search(r"\d|-|secret|token|^hf_", value, re.IGNORECASE):
        return True
    return not _WORDS.fullmatch(value)


def _is_qualified(words: list[str]) -> bool:
    """`token_hf`, `api_key_prod` and `db_pass`, but not `api_key_file` or `forward_pass`."""
    if words[-1] == "pass":
        return not {"db", "database", "smtp", "proxy", "user", "admin"}.isdisjoint(words)
    if words[-1] in ("env", "file", "path", "name", "var", "header"):
        return False
    pairs = set(itertools.pairwise(words))
    services = ("hf", "hub", "huggingface", "wandb", "openai", "anthropic", "github")
    return bool(pairs & {("api", "key"), ("secret", "key"), *itertools.product(("token", "key"), services)})


def scrubbed(text: str) -> str:
    """Without what is a credential by its form alone."""
    kept, at, start = [], 0, 0
    while found := _PARAMETER.search(text, start):
        start = found.end(1)  # a setting's value may hold a credential: url=https://host?token=...
        if is_credential(found[2], found[3]):
            kept += [text[at:start], HIDDEN]
            at = start = found.end()
    return _WITHIN_TEXT.sub(HIDDEN, "".join([*kept, text[at:]]))
