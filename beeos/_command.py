"""What `harness-runner` and the local cloud need of the SDK beyond its public names.

Nothing in the SDK imports this. The command drives a vendored copy through that copy's own
`_command`, and refuses one of another version.
"""

from __future__ import annotations

from typing import Callable

from ._net.caller import Caller, Scope
from ._net.http import Transport
from ._net.trace import TRACE
from ._runtime import core_of
from ._runtime.host import (
    POSIX_ONLY,
    expand,
    handling_signals,
    require_posix,
    steady,
    stop_signals,
    wait_for_end,
)
from .backoff import ONCE
from .chat._turn import create_file
from .harness import Call, Harness
from .harness import _settings as settings
from .harness._relay import ask
from .journal import dismiss, holder
from .lease._identity import check_default_folder
from .lease._identity import load as load_identity
from .wire._agents import send_params
from .wire._agents import task as read_task
from .wire._json import format_time
from .wire._routes import ROUTES, check_encrypted
from .wire._turns import text as text_of
from .wire._types import Message

__all__ = [
    "POSIX_ONLY", "TRACE", "ask", "check_default_folder", "check_encrypted", "create_file",
    "dismiss", "expand", "format_time", "handling_signals", "holder", "load_identity", "read_task",
    "require_posix", "send_params", "settings", "stop_signals", "text_of", "wait_for_end",
]  # fmt: skip

_TIMEOUT = 5.0


def settings_of(harness: Harness) -> settings.Settings:
    return core_of(harness).setup.settings


def handles(harness: Harness, function: object) -> bool:
    return any(function is each.function for each in core_of(harness).setup.handlers.values())


def is_running(harness: Harness) -> bool:
    return core_of(harness).latest.alive


def is_dialling(harness: Harness) -> bool:
    """Whether the harness holds the realtime socket when it runs."""
    return core_of(harness).setup.wants_realtime


def grant_of(call: Call) -> str | None:
    return core_of(call).grant


def observe(
    harness: Harness,
    on_answer: Callable[[str, object, int, bytes | None], object],
    on_row: Callable[[Message], object],
) -> None:
    """Show an observer each HTTP exchange and each realtime row, secrets and all."""
    core_of(core_of(harness).setup.transport).observers.append(on_answer)
    # An interceptor that returns True keeps the row from the listeners.
    core_of(harness.realtime).interceptors.append(lambda row: on_row(row) is True)


def reach(transport: Transport, service: str) -> float:
    """Ask a service for any answer, with no credential. Gives Cloud's clock minus ours."""
    http, began = core_of(transport), steady()
    origin, prefix = http.services[service]
    answer = http.send(origin, "GET", origin, prefix + "/", {}, None, timeout=_TIMEOUT, stop=None)
    http.clock.learn(answer.headers.get("Date"), steady() - began)
    return http.clock.offset


def read_without_lease(transport: Transport) -> None:
    """Ask for deliveries with no credential, to check that a URL is the Message Service's.

    That service refuses the call and hands out nothing. Any other says that it lacks the route.
    """
    route = ROUTES["runtimeDeliveriesRead"]._replace(auth="none")
    Caller(core_of(transport), Scope(retry=ONCE)).request(route, body={}, timeout=_TIMEOUT)
