"""What lasts from one start of a harness to the next: its settings, handlers and public clients."""

from __future__ import annotations

import logging
import threading
from typing import TYPE_CHECKING, Any, Callable, Mapping, TypeVar, cast

from .. import backoff, chat, delivery, lease, realtime
from .._net.caller import Caller, Scope
from .._net.http import Transport
from .._runtime import core_of
from .._runtime.threads import call_in_fresh_context
from ..backoff import ONCE
from ..errors import BeeOSError, Cancelled, ConfigError, LeaseLost
from ..keys import load_key
from ..wire._agents import sync_body
from ..wire._routes import CANCEL, PROMPT
from ..wire._types import ConnectionState, JsonObject
from ._invoker import Wrapper
from ._services import Handler, Services, log
from ._settings import Settings

if TYPE_CHECKING:
    from ..canvas import Client as CanvasClient
    from ..terminal import Client as TerminalClient
    from ..terminal import Shell

_T = TypeVar("_T")


class Setup:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.handlers: dict[str, Handler] = {}
        self.replaceable: set[str] = set()  # methods whose handler is only our default
        self.request_handler: Handler | None = None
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
            handler_identity=settings.handler_identity,
            save_identity=settings.journal == "disk",
            connection_status=self._connection_status,
            fenced_retry=settings.fenced_retry,
            contract_revision=settings.contract_revision,
            manifest_digest=settings.manifest_digest,
        )
        self.delivery = delivery.Client(transport, leases)
        self.chat = chat.Client(transport, leases, delivery_key=settings.delivery_key)
        self.realtime = realtime.Client(transport, leases)
        self.sockets: dict[str, Any] = {"realtime": self.realtime}  # those that have been made
        self.shell: Shell | None = None
        if settings.terminal:
            from .. import terminal

            self.shell = terminal.Shell(self.terminal, settings.terminal)
        self._advertise()

    def add_handler(self, method: str, handler: Handler) -> None:
        if method in self.handlers and method not in self.replaceable:
            raise ConfigError(f"{method} already has a handler")
        self.replaceable.discard(method)
        self.handlers[method] = handler
        self._advertise()

    def _advertise(self) -> None:
        methods, capabilities = list(self.handlers), list(self.settings.capabilities)
        if PROMPT in methods:
            methods.append(CANCEL)
        if self.shell:
            capabilities.append("terminal")
        core_of(self.lease).registrar.advertise(methods, capabilities)

    @property
    def terminal(self) -> TerminalClient:
        from .. import terminal  # a vendored copy may lack it

        return self._socket("terminal", terminal.Client)

    @property
    def canvas(self) -> CanvasClient:
        from .. import canvas

        return self._socket("canvas", canvas.Client)

    def _socket(self, name: str, kind: Callable[[Transport, lease.Client], _T]) -> _T:
        """Each is made on first use, by any thread, or at the latest by the first start."""
        if name not in self.sockets:
            self.sockets.setdefault(name, kind(self.transport, self.lease))
        return cast(_T, self.sockets[name])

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


class Declaration:
    """Tells Cloud which agents this instance has, so that users can address them.

    Cloud deactivates every agent that a sync leaves out, so nothing is sent unless the settings
    name some. A sync counts for one lease, so each new lease gets its own. One errand at a time
    tries until Cloud has taken it, and the lease's thread only starts one, so there is no lock.
    """

    def __init__(self, setup: Setup, services: Services) -> None:
        self._keeper, self._services = core_of(setup.lease), services
        # Not the gateway client, which a vendored copy may lack.
        self._caller = Caller(
            services.http, Scope(None, services.closed, ONCE, detect_proxies=True)
        )
        self._body = setup.settings.agent_sync
        if self._body is None and setup.settings.agents:
            self._body = sync_body(
                setup.settings.agents,
                setup.handlers,
                a2a=setup.hears_agents,
                terminal=setup.shell is not None,
            )
        self._begun_under: lease.Lease | None = None
        self._declared_under: lease.Lease | None = None
        self._delays = backoff.RECONNECT.delays()
        self._last_cause: object = None
        self._takes_prompts = PROMPT in setup.handlers

    @property
    def is_pending(self) -> bool:
        held = self._keeper.valid()
        return self._body is not None and (held is None or held != self._declared_under)

    def say_if_none(self) -> None:
        """The program may declare its own, so this is no error."""
        if self._body is None and self._takes_prompts:
            logging.getLogger("beeos.agents").warning(
                "this start declares no agent, and people can write only to a declared one. "
                "Unless your own code declares one, give --agent-name NAME (agent_name=)"
            )

    def on_lease(self) -> None:
        """On the lease's thread. Cloud takes a sync only while there is a lease."""
        held = self._keeper.valid()
        if self._body is not None and held and held != self._begun_under:
            self._begun_under, self._delays = held, backoff.RECONNECT.delays()
            self._services.errands.submit(self, self._declare)

    def _declare(self) -> None:
        """Even a refusal may pass, once the instance's owner has put something right."""
        if not self.is_pending:
            return
        try:
            held = self._keeper.current()
            self._caller.call("agentSync", body=self._body_under(held))
        except Exception as error:  # a signer or the user's function may raise anything
            cause = type(error), getattr(error, "status", None)
            is_news = cause != self._last_cause and not isinstance(error, (Cancelled, LeaseLost))
            said = "the agent is not declared yet, so nobody can address it: %s"
            trace = not isinstance(error, BeeOSError)
            log.log(logging.ERROR if is_news else logging.DEBUG, said, error, exc_info=trace)
            delay = max(next(self._delays), getattr(error, "retry_after", None) or 0)
            self._last_cause = cause
            self._services.plan_errand(delay, self, self, self._declare)
        else:
            self._declared_under, self._last_cause = held, None
            log.info("the agent is declared to Cloud")

    def _body_under(self, held: lease.Lease) -> JsonObject:
        body = call_in_fresh_context(self._body, held) if callable(self._body) else self._body
        if not isinstance(body, Mapping):
            raise ConfigError(f"agent_sync must give a dict, not {type(body).__name__}")
        return dict(body)
