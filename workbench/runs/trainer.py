"""`watch` as a callback of transformers' Trainer. Steps are the Trainer's own, which count from 1."""

import inspect
import sys
import threading
import traceback
from contextlib import ExitStack
from typing import Any

from transformers import TrainerCallback

from ..anatomy.parallel import is_split
from .watch import Watcher


class RunCallback(TrainerCallback):
    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._watching = watcher, ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watching.close()
        if not state.is_world_process_zero and not is_split(kwargs["model"]):
            raise RuntimeError("A run has one writer. Give this callback to the main process alone.")
        # The Trainer tells its callbacks nothing of an exception or an interrupt, and no hook may outlive one.
        thread, callers = threading.get_ident(), traceback.walk_stack(inspect.currentframe())
        train = next((frame for frame, _ in callers if frame.f_code.co_name == "train"), None)

        def is_training() -> bool:
            top = sys._current_frames().get(thread)
            if train is None or (top is not None and any(frame is train for frame, _ in traceback.walk_stack(top))):
                return True
            self._watching.close()
            return False

        watching = self._watcher.watching(kwargs["model"], kwargs["optimizer"], state.global_step + 1, is_training)
        self._watching.enter_context(watching)
        self._watcher.run.writer.closing.callback(self._watching.close)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watcher.begin_step(state.global_step + 1)  # it also counts the steps that a gradient scaler skips

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs = {name: value for name, value in kwargs["logs"].items() if name != "step" and value is not None}
        run, step = self._watcher.run, state.global_step
        if run.is_closed:  # an evaluation may come after the run's end
            return
        run._log(step, logs)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watching.close()
