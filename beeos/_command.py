"""What `harness-runner` and the local cloud need of the SDK beyond its public names."""

from __future__ import annotations

from typing import Callable

from ._face import core_of
from ._net.caller import Caller
from ._net.clock import steady
from ._net.scope import ONCE, Scope
from ._net.trace import TRACE
from ._net.transport import Transport
from ._paths import expand
from ._signals import handling_signals, stop_signals
from .chat._attachment import create_file
from .errors import BeeOSError
from .harness import Call, Harness
from .harness import _settings as settings
from .harness._relay import ask
from .journal._folder import holder
from .lease._identity import load as load_identity
from .wire._routes import ROUTES, is_loopback
from .wire._time import format_time
from .wire._types import Message

__all__ = [
    "TRACE", "ask", "create_file", "expand", "format_time", "handling_signals", "holder",
    "is_loopback", "load_identity", "settings", "stop_signals",
]  # fmt: skip

_TIMEOUT = 5.0


def settings_of(harness: Harness) -> settings.Settings:
    return core_of(harness).parts.settings


def handles(harness: Harness, function: object) -> bool:
    return any(function is each.function for each in core_of(harness).parts.handlers.values())


def is_running(harness: Harness) -> bool:
    return core_of(harness).latest.alive


def is_dialling(harness: Harness) -> bool:
    return core_of(harness).parts.wants_realtime


def fatal_error(harness: Harness) -> BeeOSError | None:
    return core_of(harness).latest.fatal


def grant_of(call: Call) -> str | None:
    return core_of(call).grant


def observe(
    harness: Harness,
    on_answer: Callable[[str, object, int, bytes | None], object],
    on_row: Callable[[Message], object],
) -> None:
    """Show an observer each HTTP exchange and each realtime row, secrets and all."""
    core_of(core_of(harness).parts.transport).observers.append(on_answer)
    core_of(harness.realtime).interceptors.append(lambda row: on_row(row) is True)


def reach(transport: Transport, service: str) -> float:
    """Ask a service for any answer, with no credential. Gives Cloud's clock minus ours."""
    http, began = core_of(transport), steady()
    origin, prefix = http.services[service]
    answer = http.send(origin, "GET", origin, prefix + "/", {}, None, timeout=_TIMEOUT, stop=None)
    http.clock.learn(answer.headers.get("Date"), steady() - began)
    return http.clock.offset


def read_without_lease(transport: Transport) -> None:
    """Takes nothing. Only the wrong service answers that it lacks the route."""
    route = ROUTES["runtimeDeliveriesRead"]._replace(auth="none")
    Caller(core_of(transport), Scope(retry=ONCE)).request(route, body={}, timeout=_TIMEOUT)
