"""How much a server takes on."""

from dataclasses import dataclass

from .errors import Refusal

_AT_ONCE = 8  # bodies or captures of the largest size


@dataclass(frozen=True)
class Limits:
    """The arguments of `serve` that have these names."""

    rows: int | None = None
    max_queue: int = 256
    max_tokens: int | None = None
    max_body_bytes: int = 16_000_000
    max_capture_bytes: int = 32_000_000

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_automatic = value is None and name in ("rows", "max_tokens")
            if not is_automatic and (type(value) is not int or value < 1):
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")

    @property
    def held_bytes(self) -> int:
        """The most that all open requests may capture together."""
        return _AT_ONCE * self.max_capture_bytes

    @property
    def unread_bytes(self) -> int:
        """The most that all bodies may take while they wait to be parsed. Each place in the queue has some room."""
        return _AT_ONCE * self.max_body_bytes + self.max_queue * min(self.max_body_bytes, 100_000)

    def require_small_body(self, size: int) -> None:
        if size > self.max_body_bytes:
            message = f"The body has more than this server's limit of {self.max_body_bytes:,} bytes."
            raise Refusal(message, status=413, code="request_too_large")
