"""A column as a label: all numbers, all booleans or all text, and text wherever a number would lose something.

A missing label is "" among texts, and NaN among numbers. Booleans of which some are missing become 1.0, 0.0 and NaN.
"""

import json
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,18}")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}[.,][0-9]{3}")
_NOT_FINITE = ("nan", "inf", "-inf")
_TRUTHS = {"true": True, "false": False}


def from_cells(cells: Sequence[str], separator: str) -> Sequence[Any]:
    """The cells of a CSV file, which are all text. An empty one is a missing label."""
    distinct = set(cells)
    if all(cell.lower() in _TRUTHS for cell in distinct if cell):
        return from_values([_TRUTHS.get(cell.lower()) for cell in cells])
    if all(map(_WHOLE.fullmatch, distinct)):
        return from_values(list(map(int, cells)))
    distinct.discard("")
    marks = {mark for mark in ".," if any(mark in cell for cell in distinct)}
    # Spreadsheets that write 0,5 separate with semicolons or tabs. There, 1,234 may be a thousand or about one.
    has_commas = (separator == ";" and marks) or (separator == "\t" and marks == {","})
    if has_commas and (len(marks) > 1 or all(_THOUSANDS.fullmatch(x) or _WHOLE.fullmatch(x) for x in distinct)):
        return cells
    spelled = {cell: cell.replace("\N{MINUS SIGN}", "-").replace(",", "." if has_commas else ",") for cell in distinct}
    finite = [text for text in spelled.values() if text.lower() not in _NOT_FINITE]
    if not finite or not all(map(_is_float, finite)):
        return cells
    numbers = {cell: float(text) for cell, text in spelled.items()}
    if len(set(numbers.values())) < len(numbers):  # such as the versions 1.1 and 1.10
        return cells
    return [numbers.get(cell, math.nan) for cell in cells]


def from_values(values: Sequence[Any]) -> Sequence[Any]:
    """Values that have types of their own. None, NaN and pandas' NA are missing labels."""
    kinds = set(map(type, values))
    if kinds in ({str}, {bool}, {float}) or (kinds == {int} and min(values) >= -(2**63) and max(values) < 2**63):
        return values
    values = [None if _is_missing(value) else value for value in values]
    present = [value for value in values if value is not None]
    if present and (set(map(type, present)) == {bool} or all(map(_fits_float, present))):
        return [math.nan if value is None else float(value) for value in values]
    return list(map(as_text, values))


def exact_array(numbers: Sequence[bool | int | float]) -> np.ndarray:
    """The numbers as one array. It holds their texts if no type of number holds them all exactly."""
    array = np.array(numbers)
    if array.dtype.kind in "bi" or all(isinstance(x, float) or abs(x) <= 2**53 for x in numbers):
        return array
    if all(isinstance(x, int) and 0 <= x < 2**64 for x in numbers):
        return np.array(numbers, np.uint64)
    return np.array([as_text(None if _is_missing(x) else x) for x in numbers], object)


def are_missing(labels: np.ndarray) -> np.ndarray:
    """For each label, whether it is missing."""
    return pd.isna(labels) | (labels == "")


def _fits_float(value: Any) -> bool:
    return type(value) is float or (type(value) in (int, Decimal) and _is_float(str(value)))


def _is_float(text: str) -> bool:
    """Whether it is a number that a float holds. Programs print up to 19 digits of a float's fraction."""
    if not _NUMBER.fullmatch(text):
        return False
    number = abs(float(text))
    return number < 2**53 or (math.isfinite(number) and "e" in text.lower())


def _is_missing(value: Any) -> bool:
    return pd.api.types.is_scalar(value) and pd.isna(value)


def as_text(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)
