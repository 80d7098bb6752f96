"""What a model's hooks could tell, were it run in another way than plainly. Every shortcut asks here."""

from functools import cached_property

from torch import nn

from ..anatomy.internals import has_torch_hooks
from ..anatomy.models import has_users_module
from .wiring import Wiring


class Demands:
    """Edits and `tokenwise` functions can tell nothing. The user's other code might do anything."""

    def __init__(self, model: nn.Module, wiring: Wiring) -> None:
        self._model, self._hooks = model, wiring.hooks()
        self._functions = [(point, hook) for point, hook in self._hooks if not hook.tokenwise]
        # These get whole rows, and are called whether or not a result depends on them.
        self.function_points = {point for point, _ in self._functions}

    @cached_property
    def has_torch_hooks(self) -> bool:
        return has_torch_hooks(self._model)

    @cached_property
    def has_code_inside(self) -> bool:
        """Nothing can come between such code and the model, so it gets plain batches."""
        return self.has_torch_hooks or has_users_module(self._model)

    @property
    def sees_every_pass(self) -> bool:
        """Whether any code would notice a pass that is left out, made in addition, or made beside another."""
        return self.has_code_inside or bool(self.function_points)

    @cached_property
    def allows_row_by_row(self) -> bool:
        """In a packed batch, a function gets all rows before the next function, or the next point, gets any.

        So unless there is just one, none must hand anything on, which would be given to the wrong row.
        """
        hooks = {hook for _, hook in self._functions} if len(self._functions) > 1 else ()
        return not any(hook.reach().may_keep_state for hook in hooks)

    @cached_property
    def allows_shared_tokens(self) -> bool:
        return not any(hook.differs_by_sample() for hook in {id(hook): hook for _, hook in self._hooks}.values())

    @property
    def allows_replay(self) -> bool:
        """Whether a step of generation can be repeated on the device, without the Python code that made it."""
        return not self.has_code_inside and all(
            hook.is_replayable() and hook.variable.is_replayable for _, hook in self._hooks
        )

    @property
    def may_lift_the_mask(self) -> bool:
        """Whether a hook could let a token see later ones, or padding."""
        return any(hook.may_lift_the_mask() for _, hook in self._hooks)
