"""Judging whether a value is a credential. In this field `target_token` is a setting, and `hub_token` is not.

There are two degrees, so that a wrong guess does little harm. A value that may be a credential is kept out of files and
names, but still tells one config from another. Only a value that surely is one is ignored altogether.
"""

import enum
import re
from typing import Any


class Secrecy(enum.IntEnum):
    """How likely a value is to be a credential."""

    NO = 0
    MAYBE = 1
    SURELY = 2


# These patterns match a key whose words are in lower case and joined by underscores.
_SERVICE = "anthropic|aws|azure|comet|gh|github|gitlab|hf|hub|huggingface|ndif|neptune|openai|slack|wandb"
_ISSUER = rf"(?:^|_)(?:{_SERVICE}|api|access|auth|oauth|bearer|refresh)"
_KIND = "secret|private|session|account|signing|encryption|license|ssh"
_PASSWORD = re.compile(r"(?:password|passwd|passphrase)$")
_ISSUED = re.compile(
    rf"{_ISSUER}_?(?:(?:{_KIND}|bot|app|read|write)_)*(?:key|token|secret)s?(?:_id)?$"
    r"|(?:apikey|accesskey|apitoken|client_?secret|git(?:hub|lab)_pat|(?:amz|goog)_(?:signature|security_token))$"
)
_SUGGESTIVE = re.compile(
    rf"(?:secret|password|(?:^|_)(?:pwd|credential|authorization|auth|cookie|(?:{_KIND})_?(?:key|token)))s?$"
)
_QUALIFIED = re.compile(  # api_key_prod, token_hf, db_pass
    rf"(?:^|_)(?:password|(?:api|secret)_key|(?:token|key)_(?:{_SERVICE}))(?:_|$)"
    r"|(?:^|_)(?:db|database|smtp|proxy|user|admin)_(?:pass|pw)$|^(?:pass|pw|creds)$"
)
_ABOUT_ONE = re.compile(r"_(?:env|file|path|name|var|header)$")  # api_key_file
_AMBIGUOUS = re.compile(r"(?:^|_)(token|key|pat|sig|signature)s?$")
_LOGIN_FLAGS = ("-u", "--user", "--proxy-user")  # these take user:password

_AUTHORIZATION = re.compile(r"(?:Bearer|Basic|Token) \S{8,}$", re.IGNORECASE)
_WORDS = re.compile(r"(?:(?:(?:[A-Z]?[a-z]{1,24}|[A-Z]{1,12})\d{0,3}|\d{1,6})(?:[_./-]+|\Z))+")  # subject_last, gpt2-xl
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


def may_name_one(key: str) -> bool:
    """Whether any value could be taken for a credential because of this key."""
    name = "_".join(words_of(key))
    patterns = _PASSWORD, _ISSUED, _SUGGESTIVE, _QUALIFIED, _AMBIGUOUS
    return key in _LOGIN_FLAGS or any(pattern.search(name) for pattern in patterns)


def secrecy(key: str, value: Any) -> Secrecy:
    """How likely it is that a dict holds a credential, given one of its keys and the value under it."""
    name = "_".join(words_of(key))
    is_text = isinstance(value, str)
    is_number = isinstance(value, int | float) or (is_text and value.isdecimal() and name.endswith("tokens"))
    if isinstance(value, bool) or (is_number and name.endswith(("s", "token_id"))):  # use_auth, max_api_tokens
        return Secrecy.NO
    if _PASSWORD.search(name) or _ISSUED.search(name):
        return Secrecy.MAYBE if is_text and _could_be_setting(name, value) else Secrecy.SURELY
    if _SUGGESTIVE.search(name):
        return Secrecy.SURELY if value is None or (is_text and _AUTHORIZATION.match(value)) else Secrecy.MAYBE
    if not is_text:
        return Secrecy.NO
    if _QUALIFIED.search(name) and not _ABOUT_ONE.search(name):
        return Secrecy.NO if name == "pass" and _WORDS.fullmatch(value) else Secrecy.MAYBE
    if not (ending := _AMBIGUOUS.search(name)) or not re.fullmatch(r"[\w.+/=:%-]{8,}", value, re.ASCII):
        return Secrecy.NO
    if name == "token":  # this is how the Hub's own functions name a credential, so only plain words pass
        if looks_random(value, 20):
            return Secrecy.SURELY
        if re.search(r"[\d-]|(?:secret|token)_|_(?:secret|token)|^hf_", value, re.IGNORECASE):
            return Secrecy.MAYBE
    is_odd = re.search(r"[\d_-]|.{20}" if ending[1] == "token" else r"^(?=.*\d)[\w+=-]{24,}$", value)
    return Secrecy.MAYBE if looks_random(value) or (is_odd and not _WORDS.fullmatch(value)) else Secrecy.NO


def _could_be_setting(name: str, value: str) -> bool:
    """`hf_key="gpt2"` may name a model, and `api_token="<API>"` may be a token of the vocabulary."""
    if re.search(rf"(?:{_SERVICE})_key$", name):
        return _WORDS.fullmatch(value) is not None
    is_placeholder = value.endswith("_TOKEN>")  # TrainingArguments writes <HUB_TOKEN> for its own
    return name.endswith("api_token") and not is_placeholder and re.search(r"[\s<\[]", value) is not None


def secrecy_beside(name: str, value: Any) -> Secrecy:
    """The same for a value that only stands after a name, in a list or a text, where both may be ordinary words."""
    is_evident = isinstance(value, str) and (looks_random(value) or _AUTHORIZATION.match(value))
    if isinstance(value, str) and name in _LOGIN_FLAGS and ":" in value:
        return Secrecy.MAYBE
    return min(secrecy(name, value), Secrecy.SURELY if is_evident else Secrecy.MAYBE)
