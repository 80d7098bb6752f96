"""Why a request gets no result, in the form that OpenAI's clients read."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    500: {"X-Should-Retry": "false"},  # the same hook would fail in the same way
}
_LONGEST_MESSAGE = 1000  # it may quote what was sent


class Refusal(Exception):
    """`param` is the field of the request that is at fault, and `code` a name for programs to go by."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message if len(message) <= _LONGEST_MESSAGE else f"{message[:_LONGEST_MESSAGE]}...")
        self.param, self.status, self.code = param, status, code

    @classmethod
    def of_failure(cls, error: BaseException) -> Refusal:
        """For an error that the request is not known to have caused."""
        return error if isinstance(error, cls) else cls(f"{type(error).__name__}: {error}", status=500)

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS.get(self.status, {})

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """For code that only interprets one field of a request, so that any error inside is about that field."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"`{param}` was refused: {error}", param) from error
