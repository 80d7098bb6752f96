"""How a run ended: by the error that left its `with` block, or for one that nobody closed, by how the script did."""

import dis
import sys
import threading
import traceback
from types import FrameType

from .credentials import Secrecy
from .hiding import Hider, without

Ending = tuple[str, str | None]  # the status, and the error's text


def ending_by(error: BaseException | None, secrets: list[str]) -> Ending:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished", None
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", None
    text = "".join(traceback.format_exception_only(error)).strip()
    return "failed", Hider(Secrecy.MAYBE).text(without(text, secrets))


def script_frame() -> FrameType | None:
    """The main thread's outermost frame. None at a prompt or in a notebook, whose end says nothing about a run."""
    top = sys._current_frames().get(threading.main_thread().ident or 0)
    return None if top is None or hasattr(sys, "ps1") else [frame for frame, _ in traceback.walk_stack(top)][-1]


def ending_of_script(script: FrameType | None, secrets: list[str]) -> Ending:
    """Python does not tell its exit handlers the code of `sys.exit`, so only a script that ran to its end finishes.

    The one sign of that is that its last instruction was a return. Without it, the run is never called finished.
    """
    if script is None or threading.main_thread().is_alive():
        return "interrupted", None
    if dis.opname[script.f_code.co_code[script.f_lasti]].startswith("RETURN"):
        return "finished", None
    error = getattr(sys, "last_value", None)
    return ("interrupted", None) if error is None else ending_by(error, secrets)
