"""Every error of the SDK, split by what the caller should do. None holds a secret."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .wire._types import Invocation

__all__ = [
    "BeeOSError",
    "ApiError",
    "Cancelled",
    "ConfigError",
    "GrantError",
    "InvalidDelivery",
    "LeaseLost",
    "LimitError",
    "NetworkError",
    "OperationError",
    "ProtocolError",
    "ReplyClosed",
    "StateError",
]


class BeeOSError(Exception):
    """The root. `transient` says that the same call may succeed later."""

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        code: str | None = None,
        request_id: str | None = None,
        transient: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.request_id = request_id
        self.transient = transient
        self.retry_after = retry_after


class ConfigError(BeeOSError, ValueError):
    """A setting or an argument is wrong. The message says what to fix."""


class StateError(BeeOSError):
    """The state folder is in use, damaged, too new or not writable."""


class NetworkError(BeeOSError):
    """No whole answer came, so the request may or may not have taken effect."""


class ApiError(BeeOSError):
    """Cloud answered with a status outside 2xx."""

    body: str = ""
    metadata: Any = None


class ProtocolError(BeeOSError):
    """Cloud's answer does not have the shape that the contract gives it."""


class InvalidDelivery(ProtocolError):
    """A delivery cannot be run. Fail what it names, and acknowledge it, or it comes again."""

    code: str  # to fail the call with
    call: Invocation | None = None  # as far as it could be read; None if it names no operation
    reply: tuple[str, str] | None = None  # the conversation and the id of a reply that is open


class LimitError(BeeOSError):
    """Something is past a stated limit of size, depth or queue length."""


class LeaseLost(BeeOSError):
    """There is no lease, or no longer the one that this work began under."""


class Cancelled(BeeOSError):
    """The work was cancelled, or its owner is stopping."""


class ReplyClosed(BeeOSError):
    """The reply has ended and takes no more changes."""


class GrantError(BeeOSError):
    """A grant or assertion is refused; if `transient`, its keys could not be had."""


class OperationError(BeeOSError):
    """Raise this in a handler to fail the operation with a code and a message for Cloud."""

    def __init__(self, code: str, message: str = "") -> None:
        super().__init__(message or code, code=code)


def is_transient(error: Exception) -> bool:
    return isinstance(error, BeeOSError) and error.transient
