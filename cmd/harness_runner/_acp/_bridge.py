"""The harness's handlers: a prompt is a turn of its conversation's session."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path
from typing import Any, Iterator

from beeos import Call, Harness, OperationError, Prompt

from ._connection import AgentError, log
from ._content import history_blocks, is_command, prompt_blocks
from ._mirror import Mirror
from ._pairs import Pairs
from ._protocol import Json, at
from ._sessions import MAX_OPEN, Session, Sessions
from ._supervisor import Agent, Supervisor

CANCEL_TIMEOUT = 5.0


@contextlib.contextmanager
def serve(
    harness: Harness, command: list[str], *, allow_tools: bool, allow_commands: bool
) -> Iterator[None]:
    """Start the agent and give the harness its handlers. On leaving, the agent is ended."""
    pairs, supervisor = Pairs(harness.state_dir), Supervisor(command, allow_tools)
    with tempfile.TemporaryDirectory(prefix="beeos-acp-") as folder, contextlib.closing(supervisor):
        sessions = Sessions(pairs, Path(folder))
        try:
            models = sessions.sample(supervisor.start())
        except AgentError as error:
            raise AgentError(f"the agent does not start: {error}") from None
        bridge = _Bridge(supervisor, sessions, models and models.current, allow_commands)
        harness.on_prompt(bridge.answer)
        harness.on("session/clear", idempotent=True)(bridge.clear)
        offer = models.names.items() if models else ()
        if offer:
            harness.offer_models({"id": model, "name": name} for model, name in offer)
        yield


class _Bridge:
    def __init__(
        self, supervisor: Supervisor, sessions: Sessions, model: str | None, allow_commands: bool
    ) -> None:
        self._supervisor, self._sessions = supervisor, sessions
        self._default_model, self._allow_commands = model, allow_commands

    def clear(self, call: Call) -> None:
        with self._sessions.holding(str(call.conversation_id)) as session:
            self._sessions.forget(session)

    def answer(self, prompt: Prompt) -> None:
        prompt.on_cancel(self._supervisor.wake)
        try:
            with self._sessions.holding(prompt.conversation_id) as session:
                reason = self._converse(prompt, session)
        except AgentError as error:
            if not prompt.cancelled.is_set():
                log.error("%s", error, extra={"operation_id": prompt.operation_id})
            # Its own words may hold secrets, so they stay in the log.
            raise OperationError("RUNTIME_EXECUTION_FAILED", "the agent failed") from None
        if reason in ("max_tokens", "max_turn_requests"):
            prompt.reply.complete("max_tokens")
        elif reason == "refusal":
            prompt.reply.refuse()
        elif reason == "cancelled":
            prompt.reply.cancel()

    def _converse(self, prompt: Prompt, session: Session) -> Any:
        with self._supervisor.using(prompt.cancelled) as agent:
            self._sessions.open(session, agent)
            if agent.unclosed > MAX_OPEN:
                self._supervisor.retire(agent, "it holds too many sessions that it cannot close")
            self._choose_model(agent, session, prompt.model)
            as_command = self._allow_commands and is_command(prompt.text)
            # A command must come first, so the history waits for the next turn.
            blocks = [] if session.knows_history or as_command else history_blocks(prompt)
            blocks += prompt_blocks(prompt, agent, session.folder, as_command=as_command)
            if prompt.cancelled.is_set():
                return None
            result = self._take_turn(agent, session, prompt, blocks)
            if session.knows_history or not as_command:
                self._sessions.remember(session)
            return at(result, "stopReason")

    def _choose_model(self, agent: Agent, session: Session, chosen: str | None) -> None:
        models, wanted = session.models, chosen or self._default_model
        if chosen and models and chosen not in models.names:
            raise OperationError("INVALID_INVOCATION", "that model is not on offer")
        if models and wanted in models.names and wanted != models.current:
            choice = {"sessionId": session.id, "configId": models.option_id, "value": wanted}
            agent.call("session/set_config_option", choice)
            session.models = models._replace(current=wanted)

    def _take_turn(self, agent: Agent, session: Session, prompt: Prompt, blocks: list[Json]) -> Any:
        named, mirror = {"sessionId": session.id}, Mirror(prompt.reply)
        turn = agent.connection.ask("session/prompt", {**named, "prompt": blocks}, prompt.cancelled)
        prompt.on_cancel(turn.drop)
        try:
            while updates := turn.take():
                for update in updates:
                    mirror.show(update)
        finally:
            turn.drop()
            if not turn.wait(0):
                agent.connection.notify("session/cancel", named)
            if not turn.wait(CANCEL_TIMEOUT):
                self._supervisor.retire(agent, "it went on after a cancel")
                if agent.users > 1:  # so it lives on, and may still write to this session
                    self._sessions.forget(session)
        return turn.result(0)
