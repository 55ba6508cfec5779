"""Keeping one agent process alive for new turns."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any, Iterator, Mapping

from beeos import backoff

from . import _protocol
from ._connection import AgentError, Connection, log
from ._protocol import Json, at, list_at, text_at

START_TIMEOUT = 30.0
CALL_TIMEOUT = 60.0
_HEALTHY_AFTER = 60.0


class Agent:
    """One process. Once retired it gets no new turns, and ends with its last."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.capabilities: Any = None
        self.shares_servers = False  # whether all sessions of a folder use the same MCP servers
        self.users = self.questions = 0
        self.is_unruly = False  # it ignored us, so no open question keeps it alive
        self.unclosed = 0  # sessions that it still holds, though we are done with them
        self.is_retired = False

    @property
    def takes_turns(self) -> bool:
        return not (self.is_retired or self.connection.cause_of_end)

    @property
    def restore_method(self) -> str | None:
        """How it opens an earlier session, if it can. A resume replays no history."""
        if self.can("sessionCapabilities", "resume"):
            return "session/resume"
        return "session/load" if self.can("loadSession") else None

    def can(self, *path: str) -> bool:
        return at(self.capabilities, *path) not in (None, False)

    def call(self, method: str, params: Json) -> Any:
        return self.connection.ask(method, params).result(CALL_TIMEOUT)


class Supervisor:
    """Its thread starts the agent again when it has died or was retired, until that works."""

    def __init__(self, command: list[str], variables: Mapping[str, str], auth: str | None) -> None:
        self._command, self._variables, self._auth = command, variables, auth
        self.auth_methods: list[str] = []  # as the agent last listed them
        self._changed = threading.Condition()  # guards all below, and each agent's counts
        self._agents: list[Agent] = []  # all that may be alive
        self._current: Agent | None = None
        self._closed = False
        self._have_left = threading.Event()
        self._thread: threading.Thread | None = None

    def watch(self, is_up: threading.Event) -> None:
        """After the first `launch`. `is_up` is set while there is an agent that takes turns."""
        is_up.set()
        thread = threading.Thread(target=self._run, args=[is_up], name="beeos-acp", daemon=True)
        thread.start()
        self._thread = thread

    def close(self) -> None:
        with self._changed:
            self._closed, agents = True, self._agents
            self._changed.notify_all()
        try:
            for agent in agents:
                agent.connection.close()
        finally:
            self._have_left.set()
        if self._thread:
            self._thread.join(5)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    @contextlib.contextmanager
    def using(self, cancelled: threading.Event) -> Iterator[Agent]:
        """Waits while the agent is started again. Call `wake` after setting `cancelled`."""
        with contextlib.ExitStack() as kept:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._ready() or cancelled.is_set(), 2 * START_TIMEOUT
                )
                agent = self._ready()
                if not agent:
                    raise AgentError("the agent is down", code="gone")
                kept.enter_context(self.keeping(agent))
            yield agent

    @contextlib.contextmanager
    def keeping(self, agent: Agent, *, for_question: bool = False) -> Iterator[None]:
        """For a turn or an open question. Leaving may end a retired agent, and waits for that."""
        with self._changed:
            agent.users += not for_question
            agent.questions += for_question
        try:
            yield
        except AgentError as error:
            if error.code == "silent":
                self.retire(agent, str(error), is_unruly=True)
            raise
        finally:
            with self._changed:
                agent.users -= not for_question
                agent.questions -= for_question
                is_needed = agent.users or (agent.questions and not agent.is_unruly)
                is_last = agent.is_retired and not is_needed
            if is_last:
                agent.connection.close()

    def retire(self, agent: Agent, cause: str, *, is_unruly: bool = False) -> None:
        """For one who is `keeping` the agent. Other conversations' turns may finish."""
        log.warning("the agent is replaced: %s", cause)
        with self._changed:
            agent.is_retired = True
            agent.is_unruly |= is_unruly
            self._changed.notify_all()

    def _ready(self) -> Agent | None:
        return self._current if self._current and self._current.takes_turns else None

    def launch(self) -> Agent:
        with self._changed:
            if self._closed:
                raise AgentError("the runner is stopping")
            agent = Agent(Connection(self._command, self._variables, self.wake))
            self._agents = [agent, *(a for a in self._agents if not a.connection.cause_of_end)]
        try:
            hello = agent.connection.ask("initialize", _protocol.HELLO).result(START_TIMEOUT)
            version = at(hello, "protocolVersion")
            if version != _protocol.VERSION:
                raise AgentError(f"it speaks protocol version {version!r:.40}, and we speak 1")
            self._authenticate(agent, hello)
        except BaseException:
            agent.connection.close()
            raise
        agent.capabilities = at(hello, "agentCapabilities")
        agent.shares_servers = at(hello, "agentInfo", "name") == "OpenCode"  # no capability tells
        with self._changed:
            self._current = agent
            self._changed.notify_all()
        return agent

    def _authenticate(self, agent: Agent, hello: Any) -> None:
        self.auth_methods = [text_at(each, "id") for each in list_at(hello, "authMethods")]
        if self._auth is None:
            return
        if self._auth not in self.auth_methods:
            names = ", ".join(self.auth_methods) or "none"
            raise AgentError(
                f"--acp-auth {self._auth!r} is not one of its methods, which are: {names}"
            )
        agent.call("authenticate", {"methodId": self._auth})

    def _run(self, is_up: threading.Event) -> None:
        delays = backoff.RECONNECT.delays()
        while True:
            began = time.monotonic()
            with self._changed:
                self._changed.wait_for(lambda: self._closed or not self._ready())
                ended, self._current = self._current, None
                is_up.clear()
                if time.monotonic() - began > _HEALTHY_AFTER:
                    delays = backoff.RECONNECT.delays()
                if ended and not (ended.is_retired or self._closed):
                    log.error("starting it again, since %s", ended.connection.cause_of_end)
                delay = 0 if ended and ended.is_retired else next(delays)
                if self._changed.wait_for(lambda: self._closed, delay):
                    break
            try:
                self.launch()
                is_up.set()
            except Exception as error:  # such as a thread that the system refuses
                trace = not isinstance(error, AgentError)
                log.error("the agent does not start: %s", error, exc_info=trace)
        self._have_left.wait()  # a sandbox is killed when the thread that started it ends
