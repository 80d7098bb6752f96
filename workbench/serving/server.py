"""`serve`, and the handle on the server that it starts. FastAPI is imported only when it is called."""

from __future__ import annotations  # `inspect.signature` would evaluate the names that are not imported

import atexit
import re
import secrets
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self

from ..anatomy import require_eager
from ..anatomy.parallel import is_split
from ..hooks.scope import Hooks
from ..results.origin import origin_of_model
from .limits import Limits

if TYPE_CHECKING:
    from .listener import Listener


class Server:
    """What `serve` returns: a server that runs until `stop` is called, its `with` block ends, or Python exits.

    Attributes
    ----------
    url : str
        What clients take as their base URL. It ends in /v1.
    token : str
        What clients take as their API key. The server's repr leaves it out.
    models : list of str
        The names that a request may give as its `model`. The first has no hooks.

    Examples
    --------
    >>> server = wb.serve(wb.load("openai-community/gpt2"))
    >>> server
    <Server at http://127.0.0.1:.../v1, running: 'openai-community/gpt2'>
    >>> server.stop()
    """

    def __init__(self, url: str, token: str, models: list[str], _listener: Listener) -> None:
        self.url, self.token, self.models = url, token, models
        self._listener: Listener | None = _listener
        atexit.register(self.stop)

    def stop(self) -> None:
        """End the open requests with an error, free the port and let go of the model. A second call does nothing.

        Examples
        --------
        >>> wb.serve(wb.load("openai-community/gpt2")).stop()
        """
        if self._listener is not None:
            self._listener.stop()
            self._listener = None
            atexit.unregister(self.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        state = "stopped" if self._listener is None else "running"
        return f"<Server at {self.url}, {state}: {', '.join(map(repr, self.models))}>"


def serve(
    model: Any,
    hooks: Mapping[str, Hooks] | None = None,
    *,
    name: str | None = None,
    host: str = "127.0.0.1",
    port: int = 0,
    token: str | None = None,
    origins: str | Sequence[str] = (),
    rows: int | None = Limits.rows,
    max_queue: int = Limits.max_queue,
    max_tokens: int | None = Limits.max_tokens,
    max_body_bytes: int = Limits.max_body_bytes,
    max_capture_bytes: int = Limits.max_capture_bytes,
) -> Server:
    """Serve a model, with and without hooks, to any client of OpenAI's API.

    The server runs in the background. Its hooks reach no other call of the model, and attached hooks do not reach it.
    It needs the extra `serve`. See docs/serving.md.

    Parameters
    ----------
    model : torch.nn.Module
        A causal language model with a tokenizer, as `load` returns it. It may be offloaded.
    hooks : dict, optional
        A Hook, list of Hook or PrecomputeContext for each name. Clients choose one by giving its name as the model.
    name : str, optional
        The name of the model without hooks. By default, the one that it was loaded by.
    host : str
        The address to listen on. By default, only this machine can connect. Nothing is encrypted.
    port : int
        By default, any that is free.
    token : str, optional
        The API key that clients must send. By default, it is made at random.
    origins : str or list of str
        The web pages that may call the server from a browser, such as "http://localhost:3000". By default, none.
    rows : int, optional
        The most texts in one batch. By default, it is chosen as `generate` chooses it.
    max_queue : int
        The most texts that may be running or waiting.
    max_tokens : int, optional
        The most tokens in a prompt and its reply together. By default, the model's context, or 8,192 if it has none.
    max_body_bytes : int
        The largest body of a request.
    max_capture_bytes : int
        The most that one request's activations and log-probabilities may take, at 4 bytes a value.

    Returns
    -------
    Server
        It is running, and has the `url` and the `token` for clients. It is also a context manager.

    Examples
    --------
    >>> from openai import OpenAI
    >>> model = wb.load("openai-community/gpt2")
    >>> with wb.serve(model, hooks={"ablated": wb.ablate("mlp_residual", layers=11)}) as server:
    ...     client = OpenAI(base_url=server.url, api_key=server.token)
    ...     reply = client.completions.create(model="ablated", prompt="One, two, three,", max_tokens=1, temperature=0)
    >>> reply.choices[0].text
    ' four'
    """
    require_extra()
    from .listener import Listener

    limits = Limits(rows, max_queue, max_tokens, max_body_bytes, max_capture_bytes)
    token = new_token() if token is None else checked_token(token)
    _require_servable(model)
    models = _named(origin_of_model(model)["model"] if name is None else name, {} if hooks is None else hooks)
    listener = Listener(model, models, (host, port), token, [origins] if isinstance(origins, str) else origins, limits)
    return Server(f"http://{f'[{host}]' if ':' in host else host}:{listener.port}/v1", token, list(models), listener)


def require_extra() -> None:
    if missing := [name for name in ("fastapi", "uvicorn") if find_spec(name) is None]:
        raise ImportError(f"Serving needs the extra `serve`. Install it, or run: pip install {' '.join(missing)}")


def new_token() -> str:
    return f"wb-{secrets.token_urlsafe(32)}"


def checked_token(token: str) -> str:
    if not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token)):
        raise ValueError("A token is a text of ASCII letters, digits and punctuation, and cannot be empty.")
    return token


def _require_servable(model: Any) -> None:
    require_eager(model)
    if not hasattr(model, "generate"):
        raise TypeError(f"A {type(model).__name__} cannot generate text. Load a causal language model.")
    if getattr(model, "tokenizer", None) is None:
        raise ValueError("Serving needs the model's tokenizer. Add one: wb.load(model, tokenizer=...).")
    if is_split(model):
        raise ValueError("A model that is split over ranks cannot be served: only one rank would get the requests.")


def _named(name: str, hooks: Mapping[str, Hooks]) -> dict[str, Hooks]:
    if not isinstance(hooks, Mapping):
        raise TypeError("`hooks` gives each set of hooks a name, as in hooks={'steered': [edit]}.")
    for each in (name, *hooks):
        if not (isinstance(each, str) and each):
            raise TypeError(f"A model's name is a text that is not empty, not {each!r}.")
    if name in hooks:
        raise ValueError(f"{name!r} is the name of the model without hooks. Give that another with name=.")
    return {name: None, **hooks}
