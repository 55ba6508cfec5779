"""The settings and the public clients of one harness. They outlast its sessions."""

from __future__ import annotations

import threading
from functools import cached_property
from typing import TYPE_CHECKING, Any, Callable

from .. import chat, delivery, lease, realtime
from .._net.transport import Transport
from .._runtime.face import core_of
from ..keys import load_key
from ..wire._methods import PROMPT
from ..wire._types import ConnectionState
from ._invoker import Wrapper
from ._services import Handler
from ._settings import Settings
from ._sockets import Sockets

if TYPE_CHECKING:
    from ..terminal import Client as TerminalClient
    from ..terminal import Shell


class Setup:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.handlers: dict[str, Handler] = {}
        self.replaceable: set[str] = set()  # methods whose handler is only our default
        self.request_handler: Callable[[Any], Any] | None = None
        self.wrappers: list[Wrapper] = []  # the outermost first
        self.needs: dict[str, threading.Event] = {}  # the user's own, each set while it is there
        self.offered_models: list[str] | None = None  # None lets any model through
        self.transport = transport = Transport(
            key=load_key(settings.key_file) if settings.key is None else settings.key,
            gateway_url=settings.gateway_url,
            message_url=settings.message_url,
            session=settings.session,
            patch_interval=settings.patch_interval,
            allow_http=settings.allow_http,
        )
        self.lease = leases = lease.Client(
            transport,
            instance_id=settings.instance_id,
            state_dir=None if settings.has_default_folder else settings.state_dir,
            capabilities=settings.capabilities,
            handler_identity=settings.handler_identity,
            save_identity=settings.journal == "disk",
            connection_status=self._connection_status,
            fenced_retry=settings.fenced_retry,
            contract_revision=settings.contract_revision,
            manifest_digest=settings.manifest_digest,
        )
        self.delivery = delivery.Client(transport, leases)
        self.chat = chat.Client(transport, leases, delivery_key=settings.delivery_key)
        self.sockets = Sockets()
        self.realtime: realtime.Client = self.sockets.adopt(realtime.Client(transport, leases))
        self.shell: Shell | None = None
        if settings.terminal:
            from .. import terminal

            self.shell = terminal.Shell(self.terminal, settings.terminal)

    @cached_property
    def terminal(self) -> TerminalClient:
        from .. import terminal

        return self.sockets.adopt(terminal.Client(self.transport, self.lease))

    @property
    def hears_agents(self) -> bool:
        return self.request_handler is not None or bool(core_of(self.realtime).message_listeners)

    @property
    def wants_realtime(self) -> bool:
        """Unless the setting decides, the socket is for hearing Stop and other agents."""
        if self.settings.realtime is not None:
            return self.settings.realtime
        return PROMPT in self.handlers or self.hears_agents

    def _connection_status(self) -> ConnectionState | None:
        """The socket's state for the heartbeat, or None to say nothing.

        If the user did not ask for the socket, its failure must not make the instance look broken.
        """
        state = self.realtime.state
        return state if self.settings.realtime or state == "connected" else None
