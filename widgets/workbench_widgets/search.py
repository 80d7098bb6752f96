"""Finding runs and stores by what people type: `gpt2 lr<0.01 status=finished`."""

import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
_TERM = re.compile(rf"""([^\s<>=!,]+)\s*({"|".join(_OPERATORS)})\s*("[^"]*"|[^\s,]*)|("[^"]*"|[^\s,]+)""")


def matches(query: str, values: Mapping[str, Any]) -> bool:
    """Every term must hold. A word is looked for in all values; a key may be the end of a dotted one."""
    for key, sign, wanted, word in _TERM.findall(query.casefold()):
        if word:
            holds = any(word.strip('"') in str(value).casefold() for value in values.values())
        else:
            own = [value for name, value in values.items() if f".{name.casefold()}".endswith(f".{key}")]
            holds = not wanted or any(_compares(value, sign, wanted.strip('"')) for value in own)
        if not holds:
            return False
    return True


def _compares(value: Any, sign: str, wanted: str) -> bool:
    if isinstance(value, int | float) and not isinstance(value, bool):
        try:
            return _OPERATORS[sign](value, float(wanted))
        except ValueError:
            return sign == "!="
    return _OPERATORS[sign](str(value).casefold(), wanted)
