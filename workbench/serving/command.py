"""Serve a model, with and without edits, to any client of OpenAI's API.

Clients need a token. It is taken from --token-file, or else from the environment variable WORKBENCH_TOKEN, or else made
at random and put in a temporary file that only you can read.
"""

import argparse
import json
import logging
import os
import shlex
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from .limits import Limits

_VARIABLE = "WORKBENCH_TOKEN"
_LIMITS = {
    "rows": "the most texts in one batch",
    "max_queue": "the most texts that may be running or waiting",
    "max_tokens": "the most tokens in a prompt and its reply together",
    "max_body_bytes": "the largest body of a request",
    "max_capture_bytes": "the most that a request's activations and log-probabilities may take",
}


def main(arguments: list[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("workbench.serving").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        try:
            print(_start(options, stack), flush=True)
        except (ImportError, MemoryError, OSError, TypeError, ValueError) as error:
            sys.exit(f"Cannot serve {options.model}: {error}")
        threading.Event().wait()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="workbench-serve", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("model", help="a name on the hub, or a folder")
    add("--hooks", type=Path, metavar="FILE", help='JSON with a list of edits for each name: {"steered": [EDIT, ...]}')
    add("--name", help="the name of the model without edits; by default, the one that it is loaded by")
    add("--memory", help="a budget for the weights, such as 4GB or auto, to offload the rest")
    add("--dtype", help="such as bfloat16")
    add("--device", help="such as cuda")
    add("--host", default="127.0.0.1", help="by default %(default)s, so that only this machine can connect")
    add("--port", type=int, default=8000, help="by default %(default)s; 0 takes any that is free")
    add("--token-file", type=Path, metavar="FILE", help="holds the token; it is made if it does not exist")
    add("--origin", action="append", default=[], help="a web page that may call the server from a browser")
    for field in fields(Limits):
        usual = "" if field.default is None else "; by default %(default)s"
        flag = f"--{field.name.replace('_', '-')}"
        add(flag, type=int, default=field.default, metavar="N", help=_LIMITS[field.name] + usual)
    return parser


def _start(options: argparse.Namespace, stack: ExitStack) -> str:
    """Returns what to tell the user. Loading takes long, so all that needs no model is checked before it."""
    from ..loading import load  # here, so that --help need not wait for torch
    from .server import checked_token, require_extra, serve

    require_extra()
    limits = Limits(**{name: getattr(options, name) for name in _LIMITS})
    hooks = None if options.hooks is None else _read_hooks(options.hooks)
    token, in_shell = _token(options.token_file, stack)
    checked_token(token)
    where = {"host": options.host, "port": options.port, "origins": options.origin}
    with _one_torch_thread():
        model = load(options.model, memory=options.memory, dtype=options.dtype, device=options.device, draft=False)
        server = stack.enter_context(serve(model, hooks, name=options.name, token=token, **where, **vars(limits)))
    return (
        f"Serving {', '.join(map(repr, server.models))}. Ctrl-C stops it. For clients:\n\n"
        f"    export OPENAI_BASE_URL={shlex.quote(server.url)}\n"
        f'    export OPENAI_API_KEY="{in_shell}"\n'
    )


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """This thread would otherwise keep a team of OpenMP threads, which slows the server's own by a quarter."""
    import torch

    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def _read_hooks(file: Path) -> dict[str, Any]:
    from ..hooks.edits import Edit

    try:
        given = json.loads(file.read_bytes())
        if not (isinstance(given, dict) and all(isinstance(edits, list) for edits in given.values())):
            raise ValueError('It needs a list of edits for each name: {"steered": [EDIT, ...]}.')
        return {
            name: [Edit.from_json(edit if isinstance(edit, str) else json.dumps(edit)) for edit in edits]
            for name, edits in given.items()
        }
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file} was refused. {error}") from error


def _token(file: Path | None, stack: ExitStack) -> tuple[str, str]:
    """The token, and how a shell gets it. It is never an argument or printed, as other users and logs see those."""
    from .server import new_token

    if file is None and _VARIABLE in os.environ:
        return os.environ[_VARIABLE], f"${_VARIABLE}"
    if file is None:
        file = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="workbench-serve-"))) / "token"
    if not file.exists():
        file.touch(0o600, exist_ok=False)
        file.write_text(new_token())
    return file.read_text().strip(), f"$(cat {shlex.quote(str(file.absolute()))})"
