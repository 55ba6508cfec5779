"""One session for each conversation: opening, restoring and closing them.

A worker holds its conversation's session for a turn. One thread watches for idle sessions.
One that is idle or has to make room is held by a thread of its own until the agent has closed it,
so that only its own conversation waits for that.
"""

from __future__ import annotations

import contextlib
import threading
import time
from dataclasses import dataclass
from typing import Any, Callable, Iterator

from beeos import Prompt
from beeos.errors import ApiError

from ._connection import AgentError, Request, log
from ._files import Place, Places
from ._mirror import Turn
from ._pairs import Pair, Pairs
from ._protocol import Json, Models, models_in, modes_in, text_at
from ._supervisor import CALL_TIMEOUT, Agent
from ._talk import Talk

MAX_OPEN = 64
MAX_ASKING = 256  # sessions that stay open besides those, since each waits for an answer
IDLE_TIMEOUT = 900.0


@dataclass
class Session:
    conversation_id: str
    place: Place
    is_held: bool = False
    agent: Agent | None = None  # the process in which it is open
    id: str = ""
    models: Models | None = None
    knows_history: bool = False
    is_in_doubt: bool = False  # it was restored or had a blank turn, and has shown nothing since
    generation: str | None = None  # of its conversation's history, if Cloud has told it
    may_be_cleared: bool = False  # Cloud refused the last check
    active_at: float = 0.0
    talk: Talk | None = None  # from its first turn until it is closed

    @property
    def is_asking(self) -> bool:
        talk = self.talk
        return bool(talk and talk.is_asking)

    @property
    def turn(self) -> Turn | None:
        talk = self.talk
        return talk.turn if talk else None

    @property
    def is_blank(self) -> bool:
        """Whether nothing has come of its latest turn, if it has had one since it was opened."""
        return not self.turn or self.turn.is_blank

    def note_update(self, update: Any) -> None:
        self.active_at = time.monotonic()
        self.note_models(update)

    def note_models(self, said: Any) -> None:
        """Any answer or update may tell that the agent has changed the model."""
        self.models = models_in(said) or self.models

    def end_talk(self) -> None:
        talk, self.talk = self.talk, None
        if talk:
            talk.close()


class Sessions:
    """`servers` gives the MCP servers that a session is opened with."""

    def __init__(
        self, pairs: Pairs, places: Places, mode: str | None, servers: Callable[[Place], list[Json]]
    ) -> None:
        self._pairs, self._places, self._mode, self._servers = pairs, places, mode, servers
        self._newest: Any = None  # answer to session/new, as a restored session may list no modes
        self._changed = threading.Condition()  # guards the two below, and each `is_held`
        self._sessions: dict[str, Session] = {}  # the least recently used first
        self._closing: set[str] = set()  # conversations whose sessions are being evicted
        self._ended = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="beeos-acp-idle", daemon=True)
        self._watcher.start()

    @contextlib.contextmanager
    def holding(self, conversation_id: str) -> Iterator[Session]:
        """A cancelled turn may still be ending when its conversation's next one comes."""
        fresh = Session(conversation_id, self._places.of(conversation_id))
        with self._changed:
            self._changed.wait_for(lambda: not self._sessions.get(conversation_id, fresh).is_held)
            session = self._sessions[conversation_id] = self._sessions.pop(conversation_id, fresh)
            session.is_held = True
        try:
            yield session
        finally:
            self._release(session)

    def sample(self, agent: Agent) -> Models | None:
        """Open and close a session, which shows the models, and whether it wants a login."""
        session = Session("", self._places.of(""))
        self._create(session, agent)
        self.close(session)
        return session.models

    def open(self, session: Session, agent: Agent) -> None:
        if session.agent is not agent:
            session.end_talk()
            self._make_room()
            if not self._restore(session, agent):
                self._create(session, agent)

    def turns_near(self, name: str) -> list[tuple[Session, Turn]]:
        """The latest turn of each session in the folder of the place that has this name."""
        return [(each, turn) for each in self._near(name) if (turn := each.turn)]

    def may_ask(self) -> bool:
        with self._changed:
            return self._count_asking() < MAX_ASKING

    def notice_clear(self, session: Session, prompt: Prompt) -> bool:
        """Forget the session and say so, if there was a clear, which Cloud need not deliver."""
        session.may_be_cleared = True
        saved = self._pairs.get(session.conversation_id)
        known = saved.generation if saved else session.generation
        session.generation = known
        try:
            page = prompt.chat.history(session.conversation_id, limit=1)
            current = page.get("history_generation")
            if known is None:  # as in version 1 of the file
                is_cleared = bool(saved and current not in (None, "0") and not prompt.history(1))
            else:
                is_cleared = current not in (None, known)
        except ApiError as error:
            log.warning("Cloud does not tell whether the conversation was cleared: %s", error)
            return False
        if is_cleared:
            self.forget(session)
        session.generation, session.may_be_cleared = current or known, False
        return is_cleared

    def remember(self, session: Session) -> None:
        """From now on the session holds the conversation, and is worth restoring."""
        session.knows_history = True
        self._pairs.put(session.conversation_id, Pair(session.id, session.generation))

    def has_failed(self, session: Session) -> bool:
        """Whether its conversation's last turn did, even before a restart."""
        saved = self._pairs.get(session.conversation_id)
        return bool(saved and saved.has_failed)

    def recover(self, session: Session, error: AgentError) -> None:
        """After an error, the next turn opens the session again. After two in a row, a new one."""
        saved = self._pairs.get(session.conversation_id)
        if saved and (not saved.has_failed or error.code == "login"):  # a new one would want it too
            self._pairs.put(session.conversation_id, saved._replace(has_failed=True))
            self.close(session)
        else:
            self.forget(session)

    def end_tools(self, session: Session) -> None:
        """After a Stop. Some agents let a command run on until its session is closed."""
        agent, turn = session.agent, session.turn
        can_reopen = agent and agent.restore_method and agent.can("sessionCapabilities", "close")
        if can_reopen and turn and turn.is_over and turn.runs_a_tool:
            self.close(session)

    def renew(self, session: Session, agent: Agent) -> None:
        """Open a new session in its place, which `remember` makes final."""
        self.close(session)
        self._create(session, agent)

    def forget(self, session: Session) -> None:
        self._pairs.put(session.conversation_id, None)
        self.close(session)

    def close(self, session: Session) -> None:
        self._finish_closing(session, self._ask_to_close(session))

    def end_talks(self) -> None:
        """Call this before the agent is ended, so that its open questions are refused."""
        with self._changed:
            sessions = list(self._sessions.values())
        for session in sessions:
            session.end_talk()

    def join(self) -> None:
        """Call this once the agent has ended, which ends every wait for it."""
        self._ended.set()
        self._watcher.join(5)
        with self._changed:
            self._changed.wait_for(lambda: not self._closing, 5)

    def _restore(self, session: Session, agent: Agent) -> bool:
        saved = self._pairs.get(session.conversation_id)
        if not (saved and agent.restore_method):
            return False
        try:
            params = {"sessionId": saved.session_id, **self._where(session, agent)}
            result = agent.call(agent.restore_method, params)
            self._set_mode(agent, saved.session_id)
        except AgentError as error:
            log.warning("a new session takes over from the conversation's history: %s", error)
            self._pairs.put(session.conversation_id, None)
            return False
        _opened(session, agent, saved.session_id, result, is_restored=True)
        return True

    def _create(self, session: Session, agent: Agent) -> None:
        result = agent.call("session/new", self._where(session, agent))
        if not text_at(result, "sessionId"):
            raise AgentError("session/new gave no sessionId")
        self._newest = result
        self._set_mode(agent, result["sessionId"])
        _opened(session, agent, result["sessionId"], result, is_restored=False)

    def _where(self, session: Session, agent: Agent) -> Json:
        place = session.place
        place.cwd.mkdir(parents=True, exist_ok=True)
        # Another server would take the place of theirs, and break off their calls.
        has_one = agent.shares_servers and any(s.agent is agent for s in self._near(place.name))
        return {"cwd": str(place.cwd), "mcpServers": [] if has_one else self._servers(place)}

    def _near(self, name: str) -> list[Session]:
        with self._changed:
            sessions = list(self._sessions.values())
        return [each for each in sessions if self._places.is_shared or each.place.name == name]

    def _set_mode(self, agent: Agent, session_id: str) -> None:
        """The one that `--acp-mode` names, or else one that asks."""
        modes, chosen = modes_in(self._newest), self._mode
        if chosen is None:
            fitting = [each for each in modes if "ask" in (each.id.lower(), each.name.lower())]
        else:
            fitting = [each for each in modes if each.id == chosen]
        if fitting:
            agent.call(*fitting[0].request_for(session_id))
        elif chosen is not None:
            names = ", ".join(dict.fromkeys(each.id for each in modes)) or "none"
            raise AgentError(f"--acp-mode {chosen!r} is not one of its modes, which are: {names}")

    def _watch(self) -> None:
        while not self._ended.wait(IDLE_TIMEOUT / 100):
            long_ago = time.monotonic() - IDLE_TIMEOUT
            with self._changed:
                idle = self._claim([each for each in self._unused() if each.active_at < long_ago])
            for session in idle:
                self._start_evicting(session)

    def _make_room(self) -> None:
        with self._changed:
            count = len(self._sessions) - len(self._closing) - self._count_asking()
            excess = max(0, count - MAX_OPEN)
            oldest = self._claim(self._unused()[:excess])
        for session in oldest:
            self._start_evicting(session)

    def _count_asking(self) -> int:
        return sum(each.is_asking for each in self._sessions.values())

    def _unused(self) -> list[Session]:
        return [each for each in self._sessions.values() if not (each.is_held or each.is_asking)]

    def _claim(self, sessions: list[Session]) -> list[Session]:
        for session in sessions:
            session.is_held = True
            self._closing.add(session.conversation_id)
        return sessions

    def _start_evicting(self, session: Session) -> None:
        args = session, self._ask_to_close(session)
        closer = threading.Thread(
            target=self._evict, args=args, name="beeos-acp-closer", daemon=True
        )
        try:
            closer.start()
        except RuntimeError:  # the system has no thread to spare, so nobody awaits the answer
            self._evict(session, None)

    def _evict(self, session: Session, request: Request | None) -> None:
        try:
            self._finish_closing(session, request)
        finally:
            with self._changed:
                self._closing.remove(session.conversation_id)
                self._release(session)

    def _ask_to_close(self, session: Session) -> Request | None:
        session.end_talk()
        agent = session.agent
        if agent and agent.takes_turns:
            if agent.can("sessionCapabilities", "close"):
                return agent.connection.ask("session/close", {"sessionId": session.id})
            agent.unclosed += 1
        return None

    def _finish_closing(self, session: Session, request: Request | None) -> None:
        agent, session.agent = session.agent, None
        if agent and request:
            try:
                request.result(CALL_TIMEOUT)
            except AgentError:
                agent.unclosed += 1

    def _release(self, session: Session) -> None:
        with self._changed:
            session.is_held, session.active_at = False, time.monotonic()
            if not session.agent:
                del self._sessions[session.conversation_id]
            self._changed.notify_all()


def _opened(session: Session, agent: Agent, name: str, result: Any, *, is_restored: bool) -> None:
    session.agent, session.id, session.models = agent, name, models_in(result)
    session.knows_history = session.is_in_doubt = is_restored
