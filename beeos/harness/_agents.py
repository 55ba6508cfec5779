"""Declaring the user's agents to Cloud. A sync deactivates all others, so none goes unasked."""

from __future__ import annotations

from functools import partial
from typing import Any, Mapping

from .. import backoff, gateway
from .._face import core_of
from .._net.scope import Scope
from .._threads import Pool, Stop
from ..errors import BeeOSError, Cancelled
from ..wire._agents import sync_body
from ..wire._lease import Lease
from ..wire._methods import PROMPT
from ._parts import Parts
from ._services import log


class Declaration:
    """Syncs under the first lease of a session, and under the next if Cloud was out of reach."""

    def __init__(self, parts: Parts, background: Pool) -> None:
        self._transport, self._keeper = parts.transport, core_of(parts.lease)
        self._background, self.stop = background, Stop()
        self._tried_under: Lease | None = None
        self._body = parts.settings.agent_sync
        if self._body is None and parts.settings.agents:
            self._body = sync_body(
                parts.settings.agents,
                prompts=PROMPT in parts.handlers,
                a2a=bool(core_of(parts.realtime).message_listeners),
                terminal=parts.shell is not None,
                models="models/list" in parts.handlers,
            )

    def on_lease(self) -> None:
        lease = self._keeper.valid()
        if (
            self._body is not None
            and lease
            and lease != self._tried_under
            and not self.stop.is_set()
        ):
            self._tried_under = lease
            self._background.submit(partial(self._sync, self._body))

    def _sync(self, body: Mapping[str, Any]) -> None:
        scope = Scope(None, self.stop, backoff.STARTUP, wary=True)
        try:
            gateway.Client(self._transport, scope).agents.sync(body)
            log.info("the agent is declared to Cloud")
        except Cancelled:
            return
        except BeeOSError as error:
            log.error("the agent is not declared, so nobody may be able to address it: %s", error)
            if error.transient:
                return
        self._body = None
