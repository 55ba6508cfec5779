"""Telling Cloud which agents this instance has, so that users can address them.

Cloud deactivates every agent that a sync leaves out, so nothing is sent unless the settings name
some. One background thread tries until Cloud has taken them, and it alone sets `is_pending`, so
there is no lock.
"""

from __future__ import annotations

import logging

from .. import backoff
from .._net.caller import Caller
from .._net.scope import ONCE, Scope
from .._runtime.face import core_of
from .._runtime.threads import Pool, WatchedEvent
from ..errors import Cancelled
from ..wire._methods import PROMPT
from ._services import log
from ._setup import Setup


class Declaration:
    def __init__(self, setup: Setup) -> None:
        self._keeper, self.stop = core_of(setup.lease), WatchedEvent()
        scope = Scope(None, self.stop, ONCE, detect_proxies=True)
        # Not the gateway client, which a vendored copy may lack.
        self._caller = Caller(core_of(setup.transport), scope)
        self._body = setup.settings.agent_sync
        if self._body is None and setup.settings.agents:
            from ..wire._agents import sync_body

            self._body = sync_body(
                setup.settings.agents,
                setup.handlers,
                a2a=setup.hears_agents,
                terminal=setup.shell is not None,
            )
        self.is_pending = self._body is not None
        self._has_begun = False
        self._takes_prompts = PROMPT in setup.handlers

    def say_if_none(self) -> None:
        """Another process may have declared some, so this is no error."""
        if self._body is None and self._takes_prompts:
            logging.getLogger("beeos.agents").warning(
                "this start declares no agent, and people can write only to a declared one. "
                "Unless the instance has one already, give --agent-name NAME (agent_name=)"
            )

    def on_lease(self, background: Pool) -> None:
        """On the lease's thread."""
        if self.is_pending and not self._has_begun and self._keeper.valid():
            self._has_begun = True
            background.submit(self._keep_trying)

    def _keep_trying(self) -> None:
        """Even a refusal may pass, once the instance's owner has put something right."""
        last_cause = None
        for delay in backoff.RECONNECT.delays():
            try:
                if self._keeper.valid():  # Cloud takes a sync only while there is a lease
                    self._caller.call("agentSync", body=self._body)
                    self.is_pending = False
                    log.info("the agent is declared to Cloud")
                    return
            except Cancelled:
                pass
            except Exception as error:  # a signer may raise anything
                cause = type(error), getattr(error, "status", None)
                level = logging.DEBUG if cause == last_cause else logging.ERROR
                log.log(level, "the agent is not declared yet, so nobody can address it: %s", error)
                last_cause, delay = cause, max(delay, getattr(error, "retry_after", None) or 0)
            if self.stop.wait(delay):
                return
