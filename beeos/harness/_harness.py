"""The public face: settings, handlers and clients. Each start is a new `Session`."""

from __future__ import annotations

import inspect
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterable, Mapping, TypeVar, overload

from .._callbacks import blocking
from .._face import Face
from .._signals import handling_signals, stop_signals
from .._threads import on_own_thread
from ..errors import ConfigError
from ..wire import _assumed
from ..wire._methods import check_method
from ..wire._types import Message, Method
from . import _settings
from ._call import Call, Prompt
from ._parts import Parts
from ._services import Handler
from ._session import Session

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._keywords import Keywords

# `on("session/prompt")` takes a prompt function too, so the argument is not narrowed to Call.
_OnCall = TypeVar("_OnCall", bound=Callable[[Any], object])
_OnPrompt = TypeVar("_OnPrompt", bound=Callable[[Prompt], object])
_OnMessage = TypeVar("_OnMessage", bound=Callable[[Message], object])


class Sessions:
    """A harness's parts and its latest session."""

    def __init__(self, parts: Parts) -> None:
        self.parts, self.latest = parts, Session(parts)
        self.starting = threading.RLock()  # a stop waits for a start to finish

    def start(self, session: Session) -> None:
        with self.starting:
            if self.latest.alive:
                raise ConfigError("the harness is already started")
            if self.latest.was_forked_from:
                raise ConfigError("this harness ran at a fork; start it only after the fork")
            self.latest = session
            session.start()


class Harness(Face[Sessions]):
    """Makes blocking functions a BeeOS agent. The keyword arguments are its settings."""

    def __init__(self, **settings: Unpack[Keywords]) -> None:
        parts = Parts(_settings.resolve(settings))
        self._core = Sessions(parts)
        self.lease, self.delivery = parts.lease, parts.delivery
        self.chat, self.gateway = parts.chat, parts.gateway
        self.realtime, self.terminal, self.canvas = parts.realtime, parts.terminal, parts.canvas

    @classmethod
    def from_env(cls, **settings: Unpack[Keywords]) -> Harness:
        """Read the settings from the environment. Keyword arguments override it."""
        merged: Any = {**_settings.from_environment(), **settings}
        return cls(**merged)

    @property
    def state_dir(self) -> Path | None:
        """The state folder, where a handler may keep files too. None with `journal="memory"`."""
        settings = self._core.parts.settings
        return settings.state_dir if settings.journal == "disk" else None

    def on(self, method: Method, *, idempotent: bool = False) -> Callable[[_OnCall], _OnCall]:
        """Handle a runtime method. An `idempotent` handler runs again if it was cut short."""
        check_method(method)

        def register(function: _OnCall) -> _OnCall:
            if self._core.latest.alive:
                raise ConfigError(
                    "add handlers before the harness starts: it has advertised its own"
                )
            _check_handler(function)
            if method in self._core.parts.handlers and method not in self._core.parts.stand_ins:
                raise ConfigError(f"{method} already has a handler")
            self._core.parts.stand_ins.discard(method)
            self._core.parts.handlers[method] = Handler(function, idempotent)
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
        return register(function) if function else register

    def offer_models(self, models: Iterable[str | Mapping[str, Any]]) -> None:
        """Let users pick one of these, which then comes as `prompt.model`.

        Each is an id, or a dict with an `id` and perhaps a `name` and a `provider`.
        """
        offer, parts = _assumed.model_list(models), self._core.parts
        self.on("models/list", idempotent=True)(lambda call: offer)
        if "session/set_model" not in parts.handlers:
            accept = self.on("session/set_model", idempotent=True)
            accept(lambda call: _assumed.model_chosen(call.params, offer))
            parts.stand_ins.add("session/set_model")

    def accept_clear(self) -> None:
        """Let users clear a conversation. `prompt.history` then starts afresh."""
        self.on("session/clear", idempotent=True)(lambda call: None)

    def on_message(self, listener: _OnMessage) -> _OnMessage:
        """Call `listener(message)` for each new message but a Stop. See `chat.request`."""
        return self.realtime.on_message(listener)

    def stats(self) -> dict[str, Any]:
        """The numbers that /metrics serves."""
        return self._core.latest.stats()

    def run(self) -> None:
        """Serve until `stop()`, SIGTERM, SIGHUP or Ctrl-C. Raises any error that ended it."""
        if _settings.imposed() is not None:
            return  # our module is being imported by a command that will run us itself
        session = Session(self._core.parts)
        with handling_signals(session.on_signal, *stop_signals()):
            self._core.start(session)
            session.join()
        if session.fatal:
            raise session.fatal

    def start(self) -> None:
        """Open the state folder, then go live in the background. `lease.wait()` waits for that."""
        self._core.start(Session(self._core.parts))

    def stop(self) -> None:
        """End intake, drain and acknowledge. From a handler or a callback it does not wait."""
        with self._core.starting:
            session = self._core.latest
        if session.alive:
            session.ask_to_stop()
            if not on_own_thread():
                session.join()

    def __enter__(self) -> Harness:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _check_handler(function: Callable[[Call], object]) -> None:
    blocking(function, "a handler")
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise ConfigError("a handler is a function that takes one argument") from None
    except ValueError:
        pass  # a built-in that does not show its signature
