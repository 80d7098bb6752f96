"""The edit that puts a dictionary's reconstruction in the place of what the model computed."""

from dataclasses import dataclass
from typing import Any

from ...variables.selection import Indices, Selection, TokenChoice
from ..context import HookContext
from ..derived import DerivedValue
from .edit import Edit, maker


@dataclass(frozen=True, eq=False, repr=False)
class Splice(Edit):
    kind = "splice"

    def acts_on(self, value: DerivedValue, ctx: HookContext) -> bool:
        value.splice(ctx.chosen(self.selection.positions))
        return True

    def _options(self) -> dict[str, Any]:
        return {}

    def is_replayable(self) -> bool:
        return True


@maker
def splice(variable: str, layers: Indices = None, positions: TokenChoice = None) -> Edit:
    """Make a hook that puts a dictionary's reconstruction in the place of the variable, and so drops its error.

    Edits of its features take effect whether they come before or after this one.

    Parameters
    ----------
    variable : Features
        The dictionary. A transcoder replaces the variable that it writes.
    layers : int, optional
        As in the other edits. It can only be the dictionary's own.
    positions : int, list of int, span, role, "prompt" or "response", optional
        By default, all tokens. Negative positions count from the prompt's end.

    Returns
    -------
    Edit
        A hook for any call's `hooks=`.

    Examples
    --------
    >>> from types import SimpleNamespace
    >>> positive = SimpleNamespace(encode=lambda x: x.relu(), decode=lambda features: features)
    >>> model, sae = wb.load("openai-community/gpt2"), wb.Features(positive, "post_mlp", layer=6)
    >>> float(wb.capture(model, "The cat sat", "post_mlp", 6, hooks=wb.splice(sae)).post_mlp.min())
    0.0
    """
    selection = Selection.of(variable, layers, positions)
    if not selection.variable.is_derived:
        raise TypeError(f"splice takes a dictionary, as from wb.Features or wb.load_features, and not {variable!r}.")
    return Splice(selection)
