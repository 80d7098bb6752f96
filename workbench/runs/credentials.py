"""Judging whether a value is a credential. In this field `target_token` is a setting, and `hub_token` is not.

There are degrees, so that a wrong guess does little harm. A value that may be a credential is kept out of the stored
config and the name, but still tells one config from another. Only a value that surely is one is ignored altogether.
"""

import enum
import re
from typing import Any


class Secrecy(enum.IntEnum):
    """How likely a value is to be a credential."""

    NO = 0
    MAYBE = 1
    LIKELY = 2  # it is also taken out of a sweep's results, where a wrong guess loses a value
    SURELY = 3


# These patterns match a key whose words are in lower case and joined by underscores.
_SERVICE = "anthropic|aws|azure|comet|gh|github|gitlab|hf|hub|huggingface|ndif|neptune|openai|slack|wandb"
_ISSUER = rf"(?:^|_)(?:{_SERVICE}|api|access|auth|oauth|bearer|refresh)"
_KIND = "secret|private|session|account|signing|encryption|license|ssh"
_PASSWORD = re.compile(r"(?:password|passwd|passphrase)$")
_ISSUED = re.compile(
    rf"{_ISSUER}_?(?:(?:{_KIND}|bot|app|read|write)_)*(?:key|token|secret)s?(?:_id)?$"
    r"|(?:apikey|accesskey|apitoken|client_?secret|git(?:hub|lab)_pat|(?:amz|goog)_(?:signature|security_token))$"
)
_NEVER_A_SETTING = re.compile(
    rf"(?:{_SERVICE})_(?:(?:api|access|auth)_)?token|(?:(?:{_SERVICE})_)?(?:api_?keys?|client_secret|secret_access_key)"
)
_SUGGESTIVE = re.compile(
    rf"(?:secret|password|(?:^|_)(?:pwd|credential|authorization|auth|cookie|(?:{_KIND})_?(?:key|token)))s?$"
)
_MENTIONED = re.compile(  # api_key_prod, token_hf, redis_pass
    r"(?:^|_)(?:pass(?:wo?r?d|code|phrase)?|pwd?|secret|cred(?:ential)?|auth|login|netrc|api_key"
    rf"|(?:token|key)s?_(?:{_SERVICE}))s?(?:_|$)"
)
_ABOUT_ONE = re.compile(  # api_key_file, forward_pass
    r"_(?:env|file|path|name|var|word|type|mode)$|(?:^|_)(?:forward|backward|first|second|last|low|high)_pass|^pass_"
)
_AMBIGUOUS = re.compile(r"(?:^|_)(token|key|pat|sig|signature)s?$")
_LOGIN_FLAGS = ("-u", "--user", "--proxy-user")  # these take user:password

_AUTHORIZATION = re.compile(r"(?:Bearer|Basic|Token) \S{8,}$", re.IGNORECASE)
_WORDS = re.compile(r"(?:(?:(?:[A-Z]?[a-z]{1,24}|[A-Z]{1,12})\d{0,3}|\d{1,6})(?:[_./-]+|\Z))+")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def words_of(key: str) -> list[str]:
    """The words of a key in lower case: `wandbApiKey` gives wandb, api and key."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key)]


def looks_random(text: str, length: int = 12) -> bool:
    """Whether the text has a UUID, or a stretch of `length` or more letters and digits that does not read as words."""
    for stretch in re.findall(rf"[A-Za-z0-9]{{{length},}}", text):
        pieces = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", stretch)
        if len(stretch) < (3 if len(stretch) < 20 else 4) * len(pieces):
            return True
        if len(stretch) >= 20 and re.search(r"^[0-9a-f]+$|[b-df-hj-np-tv-xz]{6}", stretch):
            return True
    return _UUID.search(text) is not None


def is_words(text: str) -> bool:
    """Whether the text is only words and short numbers, joined as in `subject_last` or `gpt2-xl`."""
    return _WORDS.fullmatch(text) is not None


def may_name_one(key: str) -> bool:
    """Whether any value could be taken for a credential because of this key."""
    name = "_".join(words_of(key))
    patterns = _PASSWORD, _ISSUED, _SUGGESTIVE, _MENTIONED, _AMBIGUOUS
    return key in _LOGIN_FLAGS or any(pattern.search(name) for pattern in patterns)


def secrecy(key: str, value: Any) -> Secrecy:
    """How likely it is that a dict holds a credential, given one of its keys and the value under it."""
    name = "_".join(words_of(key))
    is_text = isinstance(value, str)
    if isinstance(value, bool | float) or (isinstance(value, int) and abs(value) < 1000):  # use_auth, p_password
        return Secrecy.NO
    is_count = isinstance(value, int) or (is_text and value.isdecimal() and name.endswith("tokens"))
    if is_count and name.endswith(("s", "token_id")):  # max_api_tokens
        return Secrecy.NO
    if _PASSWORD.search(name) or _ISSUED.search(name):
        if _is_no_setting(name, value):
            return Secrecy.SURELY
        return Secrecy.MAYBE if name.endswith("_key") else Secrecy.LIKELY  # hf_key may name a model
    if _SUGGESTIVE.search(name):
        return Secrecy.SURELY if value is None or (is_text and _AUTHORIZATION.match(value)) else Secrecy.MAYBE
    if _MENTIONED.search(name) and not _ABOUT_ONE.search(name) and isinstance(value, str | list):
        return Secrecy.NO if name == "pass" and is_words(str(value)) else Secrecy.MAYBE
    if not is_text:
        return Secrecy.NO
    if not (ending := _AMBIGUOUS.search(name)) or not re.fullmatch(r"[\w.+/=:%-]{8,}", value, re.ASCII):
        return Secrecy.NO
    if name == "token":  # this is how the Hub's own functions name a credential, so only plain words pass
        if looks_random(value, 20):
            return Secrecy.LIKELY
        if re.search(r"[\d-]|(?:secret|token)_|_(?:secret|token)|^hf_", value, re.IGNORECASE):
            return Secrecy.MAYBE
    is_odd = re.search(r"[\d_-]|.{20}" if ending[1] == "token" else r"^(?=.*\d)[\w+=-]{24,}$", value)
    return Secrecy.MAYBE if looks_random(value) or (is_odd and not is_words(value)) else Secrecy.NO


def _is_no_setting(name: str, value: Any) -> bool:
    """Under a key that names a credential. `password="swordfish"` may still be what an experiment varies."""
    if isinstance(value, list):
        return all(_is_no_setting(name, item) for item in value)
    if not isinstance(value, str):
        return value is None
    if _NEVER_A_SETTING.fullmatch(name) or value in ("", f"<{name.upper()}>"):  # TrainingArguments writes <HUB_TOKEN>
        return True
    return re.fullmatch(r"[^\s/<\[]+", value) is not None and looks_random(value, 16)


def secrecy_beside(name: str, value: Any) -> Secrecy:
    """The same for a value that only stands after a name, in a list or a text, where both may be ordinary words."""
    is_evident = isinstance(value, str) and (looks_random(value) or _AUTHORIZATION.match(value))
    if isinstance(value, str) and name in _LOGIN_FLAGS and ":" in value:
        return Secrecy.MAYBE
    return min(secrecy(name, value), Secrecy.SURELY if is_evident else Secrecy.MAYBE)
