"""The parameters of a user's function."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Any


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """By name. Its annotations may name what is imported only for a type checker, so they are not evaluated."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
