"""The harness's handlers: a prompt is a turn of its conversation's session."""

from __future__ import annotations

import contextlib
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from beeos import BeeOSError, Call, Harness, OperationError, Prompt
from beeos.errors import StateError

from .._host import temporary_folder
from . import _guards
from ._connection import AgentError, log
from ._content import history_blocks, is_command, prompt_blocks
from ._files import FOLDER_NAME, Attachments, Loan, Places
from ._mcp import Server, Toolbox
from ._pairs import Pairs
from ._protocol import Models, at
from ._question import Consents
from ._sessions import MAX_OPEN, Session, Sessions
from ._supervisor import Agent, Supervisor
from ._talk import Hooks, Talk, Tools

# The agent's own words may hold secrets, so the chat gets these, and the log gets the cause.
_FAILURES = {
    "login": "The agent needs a login. Its operator must log it in.",
    "gone": "The agent crashed. It is being started again, so please try once more.",
    "silent": "The agent stopped answering. It is being started again, so please try once more.",
    "blank": "The agent gave no answer. It gets a new session, so please try once more.",
    "flood": "The agent wrote more than the chat could take, so its turn was ended.",
}
_OTHER_FAILURE = "The model failed. Please try again; the operator's log has the cause."
# The codes of a session's own failures. Others replace the whole agent, or leave it sound.
_OF_A_SESSION = (None, "login")


class Options(NamedTuple):
    tools: Tools = Tools.REFUSE
    allow_commands: bool = False
    connectors: bool = False
    is_confined: bool = False
    mode: str | None = None
    auth: str | None = None
    workspaces: str | None = None


@contextlib.contextmanager
def serve(
    command: list[str],
    options: Options,
    make_harness: Callable[[dict[str, bool]], Harness],
    state_dir: Path | None,
    secrets: Sequence[Path],
) -> Iterator[Harness]:
    """Start the agent, and give a harness that has its handlers. On leaving, the agent is ended.

    `make_harness` gets the flags to declare the agent with, which only the started agent tells.
    The sandbox hides `secrets` and the kept attachments, and `send_file` always refuses them.
    """
    pairs, variables = Pairs(state_dir), _guards.variables(allows_all=options.tools is Tools.ALLOW)
    with temporary_folder("--acp") as folder, contextlib.ExitStack() as end:
        places, private = Places(options.workspaces), state_dir or Path(folder, "kept")
        if options.is_confined:
            _make(private)  # only what exists can be hidden
            command = _guards.confined(command, [*secrets, private], places.root)
        supervisor, server = Supervisor(command, variables, options.auth), Server()
        attachments = Attachments(private / FOLDER_NAME, Path(folder), places)
        sessions = Sessions(pairs, places, options.mode, server.offer)
        for step in (sessions.join, server.close, supervisor.close, sessions.end_talks):
            end.callback(step)
        with _starting(supervisor):
            agent = supervisor.launch()
            harness = make_harness(
                {k: True for k in ("image", "audio") if agent.can("promptCapabilities", k)}
            )
            supervisor.watch(harness.needs("acp_agent"))
            sends_files = options.tools is not Tools.REFUSE
            if sends_files or options.connectors:
                hidden = [*secrets, private, Path("/proc")]
                gateway = harness.gateway if options.connectors else None
                server.start(Toolbox(sessions, hidden, sends_files, gateway))
            models = sessions.sample(agent)
        bridge = _Bridge(harness, supervisor, sessions, attachments, models, options)
        harness.on_prompt(bridge.answer)
        harness.on("session/clear", idempotent=True)(bridge.clear)
        offer = models.names.items() if models else ()
        if offer:
            harness.offer_models({"id": model, "name": name} for model, name in offer)
        yield harness


@contextlib.contextmanager
def _starting(supervisor: Supervisor) -> Iterator[None]:
    try:
        yield
    except AgentError as error:
        advice = ""
        if error.code == "login" and supervisor.auth_methods:
            advice = f". Or give --acp-auth one of: {', '.join(supervisor.auth_methods)}"
        raise AgentError(f"the agent does not start: {error}{advice}") from None


def _make(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StateError(f"the state folder {folder} cannot be written: {error}") from None


class _Bridge:
    def __init__(
        self,
        harness: Harness,
        supervisor: Supervisor,
        sessions: Sessions,
        attachments: Attachments,
        models: Models | None,
        options: Options,
    ) -> None:
        self._harness, self._supervisor, self._sessions = harness, supervisor, sessions
        self._attachments, self._consents = attachments, Consents()
        self._offer = models  # as a new session has them
        self._tools, self._allow_commands = options.tools, options.allow_commands

    def clear(self, call: Call) -> None:
        with self._sessions.holding(str(call.conversation_id)) as session:
            self._consents.forget(session.conversation_id)
            self._sessions.forget(session)
            self._attachments.forget(session.place)

    def answer(self, prompt: Prompt) -> None:
        prompt.on_cancel(self._supervisor.wake)
        try:
            with self._sessions.holding(prompt.conversation_id) as session:
                if self._sessions.notice_clear(session, prompt):
                    self._attachments.forget(session.place)
                try:
                    with self._attachments.lending(
                        session.place, session.generation, prompt.attachments
                    ) as files:
                        result = self._converse(prompt, session, files)
                    session.note_models(result)
                except AgentError as error:
                    if error.code in _OF_A_SESSION and session.agent:
                        self._sessions.recover(session, error)
                    raise
                finally:
                    if prompt.cancelled.is_set():
                        self._sessions.end_tools(session)
        except AgentError as error:
            if prompt.cancelled.is_set():
                return
            log.error("%s", error, extra={"operation_id": prompt.operation_id})
            sentence = _FAILURES.get(str(error.code), _OTHER_FAILURE)
            with contextlib.suppress(BeeOSError):  # the reply may be full
                prompt.reply.write(f"\n\n{sentence}" if prompt.reply.text else sentence)
            raise OperationError("RUNTIME_EXECUTION_FAILED", sentence) from None
        reason = at(result, "stopReason")
        if reason in ("max_tokens", "max_turn_requests"):
            prompt.reply.complete("max_tokens")
        elif reason == "refusal":
            prompt.reply.refuse()

    def _converse(self, prompt: Prompt, session: Session, files: Loan) -> Any:
        consents = None
        if not session.may_be_cleared:
            consents = self._consents.of(session.conversation_id, session.generation)
        agent, talk = session.agent, session.talk
        if agent and talk and talk.is_asking:
            # The question stays with its process, though another may have taken over since.
            with self._supervisor.keeping(agent), talk.attended(consents):
                if go_on := talk.take_answer(prompt):
                    with self._remembering(session):
                        return go_on()
        with self._supervisor.using(prompt.cancelled) as agent:
            self._sessions.open(session, agent)
            if agent.unclosed > MAX_OPEN:
                self._supervisor.retire(agent, "it holds too many sessions that it cannot close")
            take_turn = partial(self._take_turn, agent, session, prompt, files, consents)
            # A command may well show nothing, and may have done its work all the same.
            return (
                take_turn() if self._is_command(prompt) else self._warily(take_turn, agent, session)
            )

    def _warily(self, take_turn: Callable[[], Any], agent: Agent, session: Session) -> Any:
        """Some agents go on with a session that they have lost, and fail or just end its turns."""
        try:
            result = take_turn()
        except AgentError as error:
            is_dead = (
                session.is_in_doubt and session.is_blank and self._sessions.has_failed(session)
            )
            if not (is_dead and error.code in _OF_A_SESSION):
                raise
            log.warning("a new session takes over from the conversation's history: %s", error)
            self._sessions.renew(session, agent)
            return take_turn()  # nothing came of the first try, so no work is repeated
        if result is not None and session.is_blank:
            if session.is_in_doubt:
                self._sessions.forget(session)
                raise AgentError("the agent says nothing, so its session is replaced", code="blank")
            session.is_in_doubt = True
        return result

    def _is_command(self, prompt: Prompt) -> bool:
        return self._allow_commands and is_command(prompt.text)

    @contextlib.contextmanager
    def _remembering(self, session: Session) -> Iterator[None]:
        """Surrounds a turn. Unless the agent fails it, the session is worth restoring."""
        try:
            yield
        except BeeOSError as error:
            if not isinstance(error, AgentError):  # the reply ended, and the session is sound
                self._remember(session)
            raise
        self._remember(session)

    def _remember(self, session: Session) -> None:
        session.is_in_doubt &= session.is_blank
        if session.agent and session.knows_history:
            self._sessions.remember(session)

    def _take_turn(
        self,
        agent: Agent,
        session: Session,
        prompt: Prompt,
        files: Loan,
        consents: deque[bytes] | None,
    ) -> Any:
        """Gives the turn's result, or None if the reply ended first."""
        talk = session.talk = session.talk or self._new_talk(agent, session)
        with talk.attended(consents), self._remembering(session):
            if session.talk is not talk:  # its last turn would not end
                raise AgentError("the agent went on after a cancel", code="silent")
            self._choose_model(agent, session, prompt.model)
            as_command = self._is_command(prompt)
            # A command must come first, so the history waits for the next turn.
            blocks = [] if session.knows_history or as_command else history_blocks(prompt, files)
            blocks += prompt_blocks(prompt, agent, files, as_typed=self._allow_commands)
            if prompt.cancelled.is_set():
                return None
            # Even a turn that is stopped has told it. One that fails may not have, but its session
            # is then replaced, since only a turn that ends without an error has one remembered.
            session.knows_history |= not as_command
            return talk.take_turn(prompt, blocks)

    def _new_talk(self, agent: Agent, session: Session) -> Talk:
        def on_unstoppable() -> None:
            self._supervisor.retire(agent, "it went on after a cancel", is_unruly=True)
            session.end_talk()
            if agent.users > 1:  # so it lives on, and may still write to this session
                self._sessions.forget(session)

        hooks = Hooks(
            open_message=partial(self._harness.chat.stream, session.conversation_id),
            on_update=session.note_update,
            on_unstoppable=on_unstoppable,
            may_ask=self._sessions.may_ask,
            keeping_agent=partial(self._supervisor.keeping, agent, for_question=True),
        )
        return Talk(agent.connection, session.id, self._tools, hooks)

    def _choose_model(self, agent: Agent, session: Session, chosen: str | None) -> None:
        # A restored session need not tell its models, and may have any of them.
        models = session.models or (self._offer and self._offer._replace(current=""))
        if not models:
            return
        if chosen and chosen not in models.names:
            raise OperationError("INVALID_INVOCATION", "that model is not on offer")
        wanted = chosen or (self._offer.current if self._offer else "")
        is_known = wanted in models.names or (wanted and models.option_id is None)
        # An agent may change its model without a word, so a choice is made again for each turn.
        if chosen or (is_known and wanted != models.current):
            result = agent.call(*models.request_for(session.id, wanted))
            session.models = models._replace(current=wanted)
            session.note_models(result)
