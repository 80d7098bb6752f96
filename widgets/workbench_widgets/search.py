"""Finding runs and stores by what people type: `gpt2 lr<0.01 layers=[4, 5] status=finished`."""

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .catalogue import Item

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
_VALUE = r""""[^"]*"?|'[^']*'|\[(?:[^][]|\[[^][]*\])*\]?|\([^()]*\)?"""  # one that is still being typed, too
_TERM = re.compile(rf"""([^\s<>=!,]+)\s*({"|".join(_OPERATORS)})\s*({_VALUE}|[^\s,]*)|("[^"]*"|[^\s,]+)""")
_WORDS = {"none": None, "null": None, "true": True, "false": False}


def found_by(query: str, items: Sequence[Item]) -> list[Item]:
    """The items for which every term holds. A word is looked for in all values."""
    found = list(items)
    for key, sign, wanted, word in _TERM.findall(query.casefold()):
        if word:
            word = word.strip('"')
            found = [item for item in found if any(word in str(value).casefold() for value in item.values.values())]
        elif wanted:
            # A key means a setting if any item has such a setting, so that it means the same in all rows.
            is_logged = not any(_named(key, item.values, False) for item in items)
            holds = all if sign == "!=" else any
            found = [
                item
                for item in found
                if (own := _named(key, item.values, is_logged)) and holds(_compares(x, sign, wanted) for x in own)
            ]
    return found


def _named(key: str, values: Mapping[str, Any], is_logged: bool) -> list[Any]:
    """The values that a key names in full, or else those whose dotted key ends with it."""
    own = {name.casefold(): value for name, value in values.items() if name.startswith("last.") == is_logged}
    whole = [own[name] for name in (key, f"config.{key}", f"last.{key}") if name in own]
    end = "." + key.removeprefix("last." if is_logged else "config.")
    return whole or [value for name, value in own.items() if name.endswith(end)]


def _compares(value: Any, sign: str, wanted: str) -> bool:
    if isinstance(value, str):
        return _OPERATORS[sign](value.casefold(), wanted.strip("\"'"))
    try:
        typed = _typed(ast.parse(wanted, mode="eval").body)
        if typed != typed:  # NaN
            value, typed = repr(value), repr(typed)
        return _OPERATORS[sign](_folded(value), typed)
    except SyntaxError, ValueError, TypeError:  # no value of this kind, or one with no order, such as None
        return sign == "!="


def _typed(tree: ast.expr) -> Any:
    """A literal in lower case, whose texts need no quotes."""
    if isinstance(tree, ast.List | ast.Tuple):
        return list(map(_typed, tree.elts))
    if (text := ast.unparse(tree)) in ("nan", "inf", "-inf"):
        return float(text)
    return _WORDS.get(text, text) if isinstance(tree, ast.Name) else ast.literal_eval(tree)


def _folded(value: Any) -> Any:
    return list(map(_folded, value)) if isinstance(value, list) else value.casefold() if type(value) is str else value
