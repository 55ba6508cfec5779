"""The settings and the public clients of one harness. They outlast its sessions."""

from __future__ import annotations

from .. import canvas, chat, delivery, gateway, lease, realtime, terminal
from .._face import core_of
from .._net.transport import Transport
from ..keys import load_key
from ..wire._methods import PROMPT
from ..wire._types import ConnectionState
from ._services import Handler
from ._settings import Settings


class Parts:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.handlers: dict[str, Handler] = {}
        self.stand_ins: set[str] = set()  # methods whose handler gives way to the user's own
        self.transport = transport = Transport(
            key=settings.key or load_key(settings.key_file),
            gateway_url=settings.gateway_url,
            message_url=settings.message_url,
            session=settings.session,
        )
        self.lease = leases = lease.Client(
            transport,
            instance_id=settings.instance_id,
            state_dir=settings.state_dir,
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
        self.gateway = gateway.Client(transport, leases)
        self.realtime: realtime.Client = realtime.Client(transport, leases)
        self.terminal = terminal.Client(transport, leases)
        self.canvas = canvas.Client(transport, leases)
        self.sockets = core_of(self.realtime), core_of(self.terminal), core_of(self.canvas)
        self.shell = terminal.Shell(self.terminal, settings.terminal) if settings.terminal else None

    @property
    def wants_realtime(self) -> bool:
        needed = PROMPT in self.handlers or bool(core_of(self.realtime).message_listeners)
        return needed if self.settings.realtime is None else self.settings.realtime

    def _connection_status(self) -> ConnectionState | None:
        """A socket that is only held by default must not make the instance look broken."""
        state = self.realtime.state
        return state if self.settings.realtime or state == "connected" else None
