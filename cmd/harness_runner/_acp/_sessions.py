"""One session for each conversation: opening, restoring and closing them."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator

from ._connection import AgentError, log
from ._pairs import Pairs
from ._protocol import Models, models_in, text_at
from ._supervisor import Agent

MAX_OPEN = 64


@dataclass
class Session:
    conversation_id: str
    folder: Path  # for its attachments, which the agent may read again in a later turn
    is_held: bool = False
    agent: Agent | None = None  # the process in which it is open
    id: str = ""
    models: Models | None = None
    knows_history: bool = False


class Sessions:
    def __init__(self, pairs: Pairs, folder: Path) -> None:
        self._pairs, self._folder = pairs, folder
        self._place = {"cwd": os.getcwd(), "mcpServers": []}
        self._changed = threading.Condition()  # guards the dict, and each session's `is_held`
        self._sessions: dict[str, Session] = {}  # the least recently used first

    @contextlib.contextmanager
    def holding(self, conversation_id: str) -> Iterator[Session]:
        """A cancelled turn may still be ending when its conversation's next one comes."""
        fresh = Session(conversation_id, self._folder / uuid.uuid4().hex)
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
        session = Session("", self._folder / "sample")
        self._create(session, agent)
        self._close(session)
        return session.models

    def open(self, session: Session, agent: Agent) -> None:
        if session.agent is not agent:
            self._make_room()
            if not self._restore(session, agent):
                self._create(session, agent)

    def remember(self, session: Session) -> None:
        """From now on the session holds the conversation, and is worth restoring."""
        session.knows_history = True
        self._pairs.put(session.conversation_id, session.id)

    def forget(self, session: Session) -> None:
        self._pairs.put(session.conversation_id, None)
        self._close(session)

    def _restore(self, session: Session, agent: Agent) -> bool:
        saved = self._pairs.get(session.conversation_id)
        can_resume = agent.can("sessionCapabilities", "resume")
        if not (saved and (can_resume or agent.can("loadSession"))):
            return False
        try:
            method = "session/resume" if can_resume else "session/load"
            result = agent.call(method, {"sessionId": saved, **self._place})
        except AgentError as error:
            log.warning("a new session takes over from the conversation's history: %s", error)
            self._pairs.put(session.conversation_id, None)
            return False
        _opened(session, agent, saved, result, knows_history=True)
        return True

    def _create(self, session: Session, agent: Agent) -> None:
        result = agent.call("session/new", self._place)
        if not text_at(result, "sessionId"):
            raise AgentError("session/new gave no sessionId")
        _opened(session, agent, result["sessionId"], result, knows_history=False)

    def _make_room(self) -> None:
        while True:
            with self._changed:
                oldest = next((each for each in self._sessions.values() if not each.is_held), None)
                if len(self._sessions) <= MAX_OPEN or not oldest:
                    return
                oldest.is_held = True
            self._close(oldest)
            self._release(oldest)

    def _close(self, session: Session) -> None:
        agent, session.agent = session.agent, None
        shutil.rmtree(session.folder, ignore_errors=True)
        if agent and agent.takes_turns:
            with contextlib.suppress(AgentError):
                if agent.can("sessionCapabilities", "close"):
                    agent.call("session/close", {"sessionId": session.id})
                    return
            agent.unclosed += 1

    def _release(self, session: Session) -> None:
        with self._changed:
            session.is_held = False
            if not session.agent:
                del self._sessions[session.conversation_id]
            self._changed.notify_all()


def _opened(session: Session, agent: Agent, name: str, result: Any, *, knows_history: bool) -> None:
    session.agent, session.id, session.knows_history = agent, name, knows_history
    session.models = models_in(result)
