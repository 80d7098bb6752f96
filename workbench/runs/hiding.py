"""Taking credentials out of plain data, wherever they stand: under keys, in lists, in URLs and inside texts."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote

from .credentials import Secrecy, is_words, looks_random, may_name_one, secrecy, secrecy_beside, words_of

HIDDEN = "<hidden>"
_LONG = 1000  # a longer value after a name that suggests a credential is hidden without a closer look

_KNOWN_FORM = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-(?=[\w-]{0,40}[A-Z\d])(?=[\w-]{0,40}\w{16})[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w+"
    r"|xox[a-z]-[\w-]{10,}|AKIA[0-9A-Z]{16})|(?<=Bearer )[\w.+/=-]{16,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]*-----|\Z)"
)
_NAME = re.compile(
    r"""(?<![\w-])(?:(?P<flag>-[\w-]+) +(?![-=])"""
    r"""|(?P<item>[A-Z-][\w-]+)\\*["'], *(?=\\*["'](?!--))"""  # a printed list: ['--api-key', ...]
    r"""|(?P<key>[\w-]+)(?:[ \t]*(?P<colon>:)(?!//)|\\*["']?[ \t]*[=:](?!//))[ \t]*)"""
)
_VALUE = re.compile(
    r"""(\\*["'])(?P<quoted>(?:\\.|[^\\])*?)\1|(?P<listed>\[[^][]*\]|\([^()]*\)|\{[^{}]*\})"""
    r"""|(?P<bare>(?:(?:Bearer|Basic|Token) )?[^\s&;]*[^\s&;,"'})])"""
)
_REST_OF_HEADER = re.compile(r"""(?P<bare>[^\n"']+)""")
_AFTER_A_HINT = re.compile(r"(?:\b(?:pass\w{0,6}|pwd|secret|basic)[ >/]|(?<!\S)(-p ?))([^\s<]+)", re.IGNORECASE)
_TOKEN = re.compile(r"[\w+/.~-]{20,}", re.ASCII)
_IDENTIFIERS = {"revision", "rev", "commit", "sha", "hash", "checksum", "md", "digest", "fingerprint", "id", "uuid"}

_URL = re.compile(r"""(?<![A-Za-z0-9+])([A-Za-z][A-Za-z0-9+]*)://((?:<hidden>|[^\s"<>])*[^\s"<'),.]|<hidden>)""")
_URL_PASSWORD = re.compile(r"^([^\s/:@]*:)([^\s/@]+)(?=@(?!sha256:))")
_VERSIONED = {"hf", "s3", "gs", "gcs", "az", "abfs", "abfss", "wasbs", "ssh"}  # in these, name@x is no login
_PLAIN_PARAMETERS = {"split", "subset", "config", "revision", "version", "format", "download", "raw", "sslmode"}


@dataclass
class Hider:
    """Replaces all that is a credential to at least the degree `least`, and notes in `secrets` what it replaced."""

    least: Secrecy
    secrets: list[str] = field(default_factory=list)

    def value(self, value: Any, key: str = "") -> Any:
        """A copy of data that JSON can hold. `key` is the key that it stands under."""
        if isinstance(value, dict):
            return self._dict(value, key)
        if isinstance(value, list):
            return self._list(value, key)
        return self.text(value, key) if isinstance(value, str) else value

    def _is_suggested(self, key: str, item: Any) -> bool:
        """Whether a text may be a credential by the keys further out, as in {"wandb": {"key": ...}}."""
        return self.least is Secrecy.MAYBE and isinstance(item, str) and secrecy(key, item) >= self.least

    def _hide(self, value: Any) -> str:
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                self._hide(item)
        elif isinstance(value, str | int):
            self.secrets.append(str(value))
        return HIDDEN

    def _dict(self, entries: dict[str, Any], outer: str) -> dict[str, Any]:
        # In {"name": "API_KEY", "value": ...}, the value's name is another entry.
        names = [item for key, item in entries.items() if key.lower() in ("name", "key") and isinstance(item, str)]
        found = {}
        for key, item in entries.items():
            beside = [secrecy_beside(name, item) for name in names if key.lower() == "value"]
            shown = self.text(key)
            while shown != key and (shown in found or shown in entries):
                shown += "'"
            is_hidden = max([secrecy(key, item), *beside]) >= self.least or self._is_suggested(f"{outer} {key}", item)
            found[shown] = self._hide(item) if is_hidden else self.value(item, key)
        return found

    def _list(self, items: list[Any], key: str) -> list[Any]:
        found = []
        # A name and its value are a pair such as a header, or ["--api-key", ...] on a command line.
        form = re.compile(r"[\w-]+" if len(items) == 2 else r"-[\w-]+|[A-Z_]+_[A-Z]+")
        for before, item in zip(["", *items], items, strict=False):
            is_value = isinstance(item, str) and not item.startswith("--")
            name = before if is_value and isinstance(before, str) and form.fullmatch(before) else ""
            is_hidden = (name and secrecy_beside(name, item) >= self.least) or self._is_suggested(key, item)
            found.append(self._hide(item) if is_hidden else self.value(item, f"{key} {name}"))
        return found

    def text(self, text: str, key: str = "") -> str:
        """The text with `<hidden>` for each credential in it. `key` is the key that it stands under."""
        if (data := _as_json(text)) is not None:
            hidden = self.value(data, key)
            if json.dumps(hidden) != json.dumps(data):
                return json.dumps(hidden, ensure_ascii=False)
        text = _URL.sub(lambda url: f"{url[1]}://{self._address(url[1], url[2], key)}", text)
        text = _KNOWN_FORM.sub(self._known_form, self._assignments(text))
        if self.least is not Secrecy.MAYBE:
            return text
        text = _AFTER_A_HINT.sub(self._after_a_hint, re.sub(r"\S+", self._word, text))
        return _TOKEN.sub(lambda token: self._hide(token[0]) if _is_opaque(token, key) else token[0], text)

    def _known_form(self, found: re.Match[str]) -> str:
        """A name such as sk-learn-LogisticRegression-v1 has the form of a key too."""
        is_sure = looks_random(found[0], 16) or found[0].startswith("-----")
        return self._hide(found[0]) if is_sure or self.least < Secrecy.SURELY else found[0]

    def _word(self, found: re.Match[str]) -> str:
        """Hide what stands where a login or a query would, in any kind of address, even a mangled or escaped one."""
        word = found[0]
        if re.search("%(?:3[ADF]|40)", word, re.IGNORECASE):
            return self._hide([word, unquote(word)])
        if "://" in word:  # it has been read as a URL
            return word
        login, at, host = word.rpartition("@")
        start, colon, password = login.partition(":")
        if password and not host.startswith("sha256:"):
            word = start + colon + self._hide(password) + at + host
        start, question, query = word.partition("?")
        return start + question + self._hide(query) if "=" in query else word

    def _after_a_hint(self, found: re.Match[str]) -> str:
        """Hide the end of `password x1y2`, `Basic eDp5` or `-pxyz`, and leave "password is" and `-p 80`."""
        value = found[2].strip(".,:;!?'\"()")
        is_plain = value.isdecimal() if found[1] else is_words(value)
        return found[0] if is_plain or not value else found[0].removesuffix(found[2]) + self._hide(found[2])

    def _assignments(self, text: str) -> str:
        """Hide the values in `password=x`, `"api_key": "x"`, `Authorization: x` and `--token x`."""
        kept, done, seen = [], 0, 0
        for found in _NAME.finditer(text):
            name, is_prose = found["flag"] or found["item"] or found["key"], found["colon"] is not None
            if found.start() < max(done, seen) or not may_name_one(name):
                continue
            is_header = is_prose and name.lower().endswith(("authorization", "cookie"))
            if not (value := (_REST_OF_HEADER if is_header else _VALUE).match(text, found.end())):
                continue
            start, end = value.span(value.lastgroup or 0)
            given = text[start:end]
            if _secrecy_in_text(name, given, is_prose) >= self.least:
                if self.least is Secrecy.MAYBE and value.lastgroup == "bare" and not is_header and given != HIDDEN:
                    self._hide(given)
                    end = _end_of_line(text, end)  # nothing says where a value without quotes ends
                kept += [text[done:start], self._hide(text[start:end])]
                done = end
            elif len(given) > _LONG:
                seen = end  # else a long value that holds many names would be read once for each
        return "".join([*kept, text[done:]])

    def _address(self, scheme: str, address: str, key: str) -> str:
        """What follows `://` in a URL. Only what is plainly no secret is kept in a file."""
        if self.least is not Secrecy.MAYBE:
            return _URL_PASSWORD.sub(lambda login: login[1] + self._hide(login[2]), address)
        login, at, rest = address.rpartition("@")
        is_before_host = scheme not in _VERSIONED and "@" in address.partition("/")[0]
        if at and (":" in login or is_before_host):  # a password may hold any character, also / and @
            self._hide([login, *re.split("[:@]", login)[1:]])
            return f"{HIDDEN}@{self._hide(rest) if re.search('[?#]', login) else self._location(rest, key)}"
        return self._location(address, key)

    def _location(self, location: str, key: str) -> str:
        location, mark, fragment = location.partition("#")
        location, question, query = location.partition("?")
        host, slash, path = location.partition("/")
        if path and {"hook", "hooks", "webhook", "webhooks"} & set(words_of(f"{key} {location}")):
            self._hide(path.rpartition("/")[2])
            path = self._hide(path)
        parts = re.split(r"([/;])", host + slash + path)
        location = "".join(self._hide(part) if _is_odd(part) else part for part in parts)
        query = "&".join(map(self._parameter, query.split("&"))) if query else ""
        return location + question + query + mark + (fragment and self._hide(fragment))

    def _parameter(self, parameter: str) -> str:
        name, equals, value = parameter.partition("=")
        if not equals or _is_odd(name):
            return self._hide(parameter)
        return parameter if name in _PLAIN_PARAMETERS and not _is_odd(value) else f"{name}={self._hide(value)}"


def _secrecy_in_text(name: str, value: str, is_prose: bool) -> Secrecy:
    """`is_prose` says that a bare colon stands between the two, as in "The secret: gold"."""
    if value.lower() in ("", "true", "false", "none", "null"):
        return Secrecy.NO
    if is_prose and value.rstrip(".").isalpha() and secrecy(name, value) < Secrecy.LIKELY:
        return Secrecy.NO
    return max(secrecy_beside(name, value), Secrecy.MAYBE if len(value) > _LONG else Secrecy.NO)


def _end_of_line(text: str, start: int) -> int:
    return end if (end := text.find("\n", start)) >= 0 else len(text)


def _as_json(text: str) -> Any:
    """The dict or list that a text spells, or None."""
    try:
        return json.loads(text) if text.lstrip().startswith(("{", "[")) else None
    except ValueError, RecursionError:
        return None


def _is_odd(part: str) -> bool:
    """Whether a part of a URL is anything but words and short numbers."""
    return looks_random(part, 10) or re.search(r"[A-Za-z0-9]{20}|\d{12}", part) is not None


def _is_opaque(token: re.Match[str], key: str) -> bool:
    """Whether it is long and random, and is neither a file's path nor a hash that is called one."""
    if not looks_random(token[0], 20):  # in base64, slashes may break it up
        return re.fullmatch(r"[^\W_][A-Za-z0-9+/]{39}", token[0]) is not None and not is_words(token[0])
    if looks_random(re.sub(r"(?<![A-Za-z0-9])[0-9a-f-]{20,}(?![A-Za-z0-9])", "", token[0]), 20):
        return True
    before = token.string[max(token.start() - 12, 0) : token.start()]
    return not ("/" in token[0] or before.endswith("@") or _IDENTIFIERS & set(words_of(f"{key} {before}")))


def without(text: str, secrets: Iterable[str]) -> str:
    """The text with `<hidden>` for these secrets and their long parts, also where a repr or a URL escapes them."""
    wholes = set(secrets)
    parts = {part for whole in wholes for part in re.findall(r"[\w-]{8,}", whole) if not part.isalpha()}
    forms = {form for x in wholes | parts for form in (x, repr(x)[1:-1], unquote(x), quote(x, "", errors="replace"))}
    forms.discard("")
    # A short one is hidden only as a word of its own, or else "1" would be cut from every number.
    patterns = [re.escape(x) if len(x) > 5 else rf"(?<!\w){re.escape(x)}(?!\w)" for x in sorted(forms, key=len)]
    return re.sub("|".join(reversed(patterns)), HIDDEN, text) if patterns else text
