"""The class that users hold: its settings, its handlers and its clients.

What lasts from one start to the next is in `Setup`, and each start builds a new `Session`. Any
thread may start or stop a harness. The one lock, `Lifecycle.starting`, is held while a session
starts, so that two starts cannot overlap and a stop never finds a session half built.
"""

from __future__ import annotations

import inspect
import re
import threading
from functools import cached_property
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    ContextManager,
    Iterable,
    Mapping,
    TypeVar,
    overload,
)

from .._net.caller import handled_here
from .._runtime import Face, core_of
from .._runtime.host import handling_signals, stop_signals
from .._runtime.threads import blocking, on_own_thread
from ..errors import BeeOSError, ConfigError
from ..wire import _assumed
from ..wire._routes import check_method
from ..wire._types import Message, Method
from . import _settings
from ._call import Prompt, Request
from ._services import Handler
from ._session import OWN_NEEDS, Session
from ._setup import Setup

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ..canvas import Client as CanvasClient
    from ..gateway import Client as GatewayClient
    from ..terminal import Client as TerminalClient
    from ._settings import Keywords

# `on("session/prompt")` takes a prompt function too, so the argument is not narrowed to Call.
_OnCall = TypeVar("_OnCall", bound=Callable[[Any], object])
_OnPrompt = TypeVar("_OnPrompt", bound=Callable[[Prompt], object])
_OnRequest = TypeVar("_OnRequest", bound=Callable[[Request], object])
_Around = TypeVar("_Around", bound=Callable[[Any], ContextManager[object]])
_OnMessage = TypeVar("_OnMessage", bound=Callable[[Message], object])


class Lifecycle:
    """A harness's setup and its latest session."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.latest = setup, Session(setup)
        self.starting = threading.RLock()

    def start(self, session: Session) -> None:
        with self.starting:
            if self.latest.alive:
                raise ConfigError("the harness is already started")
            if self.latest.was_forked_from:
                raise ConfigError("this harness ran at a fork; start it only after the fork")
            self.latest = session
            session.start()


class Harness(Face[Lifecycle]):
    """Makes your functions a BeeOS agent. The keyword arguments are its settings."""

    def __init__(self, **settings: Unpack[Keywords]) -> None:
        setup = Setup(_settings.resolve(settings))
        self._core = Lifecycle(setup)
        self.lease, self.delivery = setup.lease, setup.delivery
        self.chat, self.realtime = setup.chat, setup.realtime

    @classmethod
    def from_env(cls, **settings: Unpack[Keywords]) -> Harness:
        """Read the settings from the environment. Keyword arguments override it."""
        return cls(**_settings.from_environment(settings))

    @cached_property
    def gateway(self) -> GatewayClient:
        """The Agent Gateway's client: files, agents, tokens and more."""
        from .. import gateway

        setup = self._core.setup
        return gateway.Client(setup.transport, setup.lease)

    @cached_property
    def terminal(self) -> TerminalClient:
        """The terminal bridge's client, which stops with the harness."""
        return self._core.setup.terminal

    @cached_property
    def canvas(self) -> CanvasClient:
        """The canvas client, which stops with the harness."""
        return self._core.setup.canvas

    @property
    def state_dir(self) -> Path | None:
        """The state folder, where a handler may keep files too. None with `journal="memory"`."""
        settings = self._core.setup.settings
        return settings.state_dir if settings.journal == "disk" else None

    @property
    def error(self) -> BeeOSError | None:
        """What has ended the harness since its last start, or None."""
        return self._core.latest.fatal

    def on(self, method: Method, *, idempotent: bool = False) -> Callable[[_OnCall], _OnCall]:
        """Handle a runtime method. An `idempotent` handler runs again if it was cut short."""
        check_method(method)

        def register(function: _OnCall) -> _OnCall:
            self._check_handler(function)
            self._core.setup.add_handler(method, Handler(function, idempotent))
            return function

        return register

    @overload
    def on_prompt(self, function: _OnPrompt, *, idempotent: bool = False) -> _OnPrompt: ...

    @overload
    def on_prompt(
        self, function: None = None, *, idempotent: bool = False
    ) -> Callable[[_OnPrompt], _OnPrompt]: ...

    def on_prompt(self, function: Any = None, *, idempotent: bool = False) -> Any:
        """Handle chat prompts: `@harness.on_prompt` or `@harness.on_prompt(idempotent=True)`."""
        register = self.on("session/prompt", idempotent=idempotent)
        return register if function is None else register(function)

    def on_request(self, function: _OnRequest) -> _OnRequest:
        """Answer other agents: `function(request)` returns or yields its answer."""
        self._check_handler(function)
        if self._core.setup.request_handler is not None:
            raise ConfigError("requests already have a handler")
        if self._core.setup.settings.realtime is False:
            raise ConfigError("requests come only on the realtime socket, which is turned off")
        self._core.setup.request_handler = Handler(function, idempotent=False)
        return function

    def around(self, factory: _Around) -> _Around:
        """Surround every handler with the context manager that `factory(call)` gives.

        It is entered on the handler's thread, and covers a generator to its end. The first one
        that is added is the outermost.
        """
        self._check_handler(blocking(factory, "what `around` takes"))
        is_async = inspect.isasyncgenfunction(inspect.unwrap(factory))
        if is_async or inspect.isgeneratorfunction(factory):
            raise ConfigError("`around` needs a plain function, or one under @contextmanager")
        self._core.setup.wrappers.append(factory)
        return factory

    def offer_models(self, models: Iterable[str | Mapping[str, Any]]) -> None:
        """Let users pick one of these, which then comes as `prompt.model`.

        Each is an id, or a dict with an `id` and perhaps a `name` and a `provider`. A prompt or a
        `session/set_model` that names any other is refused before its handler.
        """
        offer, setup = _assumed.model_list(models), self._core.setup
        self.on("models/list", idempotent=True)(lambda call: offer)
        setup.offered_models = [model["id"] for model in offer["models"]]
        if "session/set_model" not in setup.handlers:
            accept = self.on("session/set_model", idempotent=True)
            accept(lambda call: _assumed.model_chosen(call.params))
            setup.replaceable.add("session/set_model")

    def accept_clear(self) -> None:
        """Let users clear a conversation. `prompt.history` then starts afresh."""
        self.on("session/clear", idempotent=True)(lambda call: None)

    def on_message(self, listener: _OnMessage) -> _OnMessage:
        """Call `listener(message)` for each new message but a Stop. See `chat.request`."""
        return self.realtime.on_message(listener)

    def needs(self, name: str) -> threading.Event:
        """Name something that your agent needs. `stats()` calls it missing unless this is set."""
        if not re.fullmatch("[a-z][a-z0-9_]*", name) or name in OWN_NEEDS:
            raise ConfigError(f"a name is like my_database, and not one of {', '.join(OWN_NEEDS)}")
        return self._core.setup.needs.setdefault(name, threading.Event())

    def stats(self) -> dict[str, Any]:
        """The numbers that /metrics serves."""
        return self._core.latest.stats()

    def run(self) -> None:
        """Serve until `stop()`, SIGTERM, SIGHUP or Ctrl-C. Raises any error that ended it."""
        if _settings.overrides() is not None:
            return  # our module is being imported by a program that will run us itself
        session = Session(self._core.setup)
        with handling_signals(session.on_signal, *stop_signals()):
            self._core.start(session)
            session.serve()
        if session.fatal:
            raise session.fatal

    def run_next(self, timeout: float | None = 0) -> bool:
        """With `workers=0`, run the handler that has waited longest, here. Says whether one ran.

        It waits `timeout` seconds for one to come, or with None until the harness stops. It raises
        the error that has ended the harness, and lets a handler's Ctrl-C or sys.exit() through.
        """
        return self._core.latest.run_next(timeout)

    def start(self) -> None:
        """Open the state folder, then go live in the background. `lease.wait()` waits for that."""
        self._core.start(Session(self._core.setup))

    def stop(self) -> None:
        """End intake, drain and acknowledge. From a handler or a callback it does not wait."""
        with self._core.starting:
            session = self._core.latest
        if session.alive:
            session.ask_to_stop()
            if not (on_own_thread() or handled_here(core_of(self._core.setup.transport))):
                session.join()

    def __enter__(self) -> Harness:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        """Raises the error that ended the harness, unless the block has an error of its own."""
        self.stop()
        if self.error and not any(isinstance(each, Exception) for each in exc_info):
            raise self.error

    def _check_handler(self, function: Callable[[Any], object]) -> None:
        if self._core.latest.alive:
            raise ConfigError(
                "add handlers before the harness starts: Cloud already has their list"
            )
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            raise ConfigError("a handler is a function that takes one argument") from None
        except ValueError:
            pass  # a built-in that does not show its signature
