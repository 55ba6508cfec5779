"""The talk with one open session: its turns, their questions, and what it says between them.

A turn usually ends in the reply that it began in. With `Tools.ASK`, a permission request ends the
reply with a question instead. The turn then stays open with no thread, and the conversation's next
prompt either answers the question and takes the turn on, or ends it.

One thread at a time attends to a talk, under `_attending`: a prompt's worker, the timer of a
question that lapses, or a thread that posts what the agent says between turns. `_lock` guards the
latest turn, the open question and that last thread, and nothing waits while it is held.
"""

from __future__ import annotations

import contextlib
import enum
import threading
import time
from collections import deque
from typing import Any, Callable, ContextManager, Iterator, NamedTuple

from beeos import BeeOSError, Prompt
from beeos.chat import Reply

from . import _question
from ._connection import AgentError, Connection, Inbox, log
from ._mirror import SHOWN, Mirror, Turn, name_of
from ._protocol import PERMISSION, Json, at, permission
from ._question import Answer
from ._tools import ToolCall

CANCEL_TIMEOUT = 5.0
ANSWER_TIMEOUT = 3600.0
_AT_ONCE, _LONGEST_AFTERWORD = 0.1, 1.0  # seconds after a turn's answer that still belong to it
_END_OF_MESSAGE = 1.0  # seconds of silence that end a message between turns

_BY_USER = "You refused this tool."
_BY_OPERATOR = "The runner refused this tool, as its operator allows no tools."
_BETWEEN_TURNS = "The runner refused this tool, as the chat cannot be asked outside a turn."
_NOT_ONCE = "The runner refused this tool, as the agent offers no way to allow it only once."
_TOO_LATE = "The runner refused this tool, as the agent's turn ended before your answer."
_CHANGED = "The runner refused this tool, as the agent changed it after the question."
_UNCHECKED = "The runner refused this tool, as it could not check whether the chat was cleared."
_TOO_MANY = "The runner refused this tool, as too many chats have a question open."
_NO_ANSWER = "The tool was refused, as this message is no answer or was sent before the question."
_ONLY_ONCE = "It is allowed only this once, as the agent tells too little to know the call again."


class Tools(enum.Enum):
    REFUSE = enum.auto()
    ASK = enum.auto()
    ALLOW = enum.auto()


class Hooks(NamedTuple):
    open_message: Callable[[], Reply]  # a new one in the conversation
    on_update: Callable[[Any], object]  # sees each of the session's updates
    on_unstoppable: Callable[[], object]  # the agent went on after a cancel
    may_ask: Callable[[], bool]  # whether there is room for one more open question
    keeping_agent: Callable[[], ContextManager[object]]  # alive, even if it is retired


class _Question(NamedTuple):
    turn: Turn
    request: Json
    call: ToolCall  # as it was shown
    shown_at: float | None
    timer: threading.Timer
    kept_agent: contextlib.ExitStack


class _Decision(NamedTuple):
    call: Any
    refusal: str | None
    remark: str | None  # opens the reply


class Talk:
    def __init__(self, connection: Connection, session_id: str, tools: Tools, hooks: Hooks) -> None:
        self._connection, self._tools, self._hooks = connection, tools, hooks
        self._session_id = session_id
        self._attending = threading.Lock()
        self._lock = threading.Lock()
        self._question: _Question | None = None
        self._poster: threading.Thread | None = None
        self._is_wanted = self._is_closed = False  # by a prompt, and for good
        self._consents: deque[bytes] | None = None
        self._turn: Turn | None = None
        self._inbox = Inbox(self._notice_line)
        connection.listen(session_id, self._inbox)

    @property
    def turn(self) -> Turn | None:
        """The latest, which may be over."""
        with self._lock:
            return self._turn

    @property
    def is_asking(self) -> bool:
        return self._question is not None

    def close(self) -> None:
        """Refuse what is being asked, and stop listening. It waits only to end a retired agent."""
        self._is_closed = True
        self._connection.stop_listening(self._session_id, self._inbox)
        if question := self._take_question():
            question.turn.is_over = True
            with question.kept_agent:
                self._respond(question.request, "reject_once")
                self._connection.notify("session/cancel", {"sessionId": self._session_id})
        self._inbox.wake()
        self._decline_the_rest()

    # A prompt's worker

    @contextlib.contextmanager
    def attended(self, consents: deque[bytes] | None) -> Iterator[None]:
        """Surrounds the calls below. `consents` is None if a clear cannot be ruled out."""
        self._is_wanted = True
        self._inbox.wake()
        try:
            with self._attending:
                self._consents = consents
                if not self._question:
                    self._post_message()  # or it would open this prompt's reply
                yield
        finally:
            self._is_wanted = False
            self._notice_line()

    def take_answer(self, prompt: Prompt) -> Callable[[], Any] | None:
        """If the prompt answers a question, gives the call that takes its turn on."""
        question = self._take_question()
        if question is None:
            return None
        question.kept_agent.close()  # the worker keeps it now
        answer = Answer.NONE
        refusal: str | None = _BY_USER
        try:
            answer = _question.read_answer(prompt, question.shown_at)
            if answer in (Answer.YES, Answer.ALWAYS) and not prompt.cancelled.is_set():
                refusal = self._objection_to(question.turn, question.request, question.call)
        finally:
            if answer is not Answer.NONE:
                question.turn.reply = prompt.reply
            if not refusal:
                question.turn.allowed.add(name_of(_call_in(question.request)))
            self._respond(question.request, "reject_once" if refusal else "allow_once")
            if answer is Answer.NONE:
                self._end(question.turn)
        if answer is Answer.NONE:
            prompt.reply.write(f"{_NO_ANSWER}\n\n")
            return None
        remark = None if refusal == _BY_USER else refusal
        if answer is Answer.ALWAYS and not refusal:
            remark = self._keep_consent(question)
        decision = _Decision(_call_in(question.request), refusal, remark)
        return lambda: self._follow(question.turn, prompt, decision)

    def take_turn(self, prompt: Prompt, blocks: list[Json]) -> Any:
        """Gives the turn's result, or None if the reply ended first, as with a question."""
        params = {"sessionId": self._session_id, "prompt": blocks}
        with self._lock:  # the agent may call one of our tools at once
            request = self._connection.ask("session/prompt", params, on_answer=self._inbox.wake)
            turn = self._turn = Turn(request, prompt.reply, self._hooks.open_message)
        return self._follow(turn, prompt, None)

    def _follow(self, turn: Turn, prompt: Prompt, decision: _Decision | None) -> Any:
        mirror = Mirror(prompt.reply, turn.calls)
        prompt.on_cancel(self._inbox.wake)
        try:
            if decision:
                _show(decision, mirror, prompt.reply)
            for message in self._messages_of(turn, mirror, prompt.cancelled):
                turn.is_blank &= not _is_for_the_chat(message)
                is_for_user = _is_permission(message) and self._tools is Tools.ASK
                if not (is_for_user and self._is_open(turn)):
                    self._handle(message, mirror)
                    self._end_trials(turn)
                elif self._ask(turn, message, prompt, mirror):
                    return None
            if self._inbox.has_overflowed:
                raise AgentError(
                    "the agent wrote too far ahead of what Cloud has taken", code="flood"
                )
            if prompt.cancelled.is_set():
                return None
            turn.is_over = True
            self._end_trials(turn)
            mirror.leave_unfinished("The turn ended before this tool did.", is_error=True)
            return turn.request.result(0)
        finally:
            if not (turn.is_over or self._question):
                self._end(turn)

    def _messages_of(
        self, turn: Turn, mirror: Mirror, cancelled: threading.Event
    ) -> Iterator[Json]:
        def is_done() -> bool:
            return cancelled.is_set() or not self._is_open(turn)

        while not cancelled.is_set():
            message = self._inbox.take(mirror.catch_up(), is_done)
            if message is not None:
                yield message
            elif is_done() and not self._inbox.has_lines:
                break
        # Some agents send their last words just after the turn's answer.
        deadline = time.monotonic() + _LONGEST_AFTERWORD
        while time.monotonic() < deadline and not cancelled.is_set():
            message = self._inbox.take(_AT_ONCE, cancelled.is_set)
            if message is None:
                return
            yield message

    def _is_open(self, turn: Turn) -> bool:
        return not (turn.request.wait(0) or self._inbox.has_overflowed or self._is_closed)

    def _end(self, turn: Turn) -> None:
        """Cancel a turn if it still runs, and drop what else it says."""
        turn.is_over = True
        if not turn.request.wait(0):
            self._connection.notify("session/cancel", {"sessionId": self._session_id})
        deadline = time.monotonic() + CANCEL_TIMEOUT
        while not turn.request.wait(0) and (left := deadline - time.monotonic()) > 0:
            self._pass_over(self._inbox.take(left, lambda: turn.request.wait(0)))
        self._decline_the_rest()
        self._inbox.has_overflowed = False
        if not turn.request.wait(0):
            self._hooks.on_unstoppable()

    # Questions

    def _ask(self, turn: Turn, request: Json, prompt: Prompt, mirror: Mirror) -> bool:
        """End the reply with a question. False if the request is decided without one."""
        try:
            call = mirror.propose(_call_in(request))
            # Some agents send a call's details just after the request, and those belong in it.
            prompt.cancelled.wait(_AT_ONCE)
            detailed = self._as_it_is_now(call, request)
            call = detailed if detailed.only_adds_to(call) else call
            has_consent = _fingerprint(call, request) in (self._consents or ())
            if has_consent and not self._objection_to(turn, request, call):
                mirror.allow(_call_in(request))
                turn.allowed.add(name_of(_call_in(request)))
                self._respond(request, "allow_once")
                return False
            if not self._hooks.may_ask():
                mirror.refuse(_call_in(request), _TOO_MANY)
                self._respond(request, "reject_once")
                return False
            turn.leave_reply()
            mirror.leave_unfinished("Waiting for your answer.", is_error=False)
            shown_at = _question.ask(prompt, call.proposal)
        except BaseException:
            self._respond(request, None)
            raise
        if prompt.cancelled.is_set():
            self._respond(request, None)
            return True
        timer = threading.Timer(ANSWER_TIMEOUT, lambda: self._lapse(request))
        timer.name, timer.daemon = "beeos-acp-question", True
        timer.start()
        kept_agent = contextlib.ExitStack()
        kept_agent.enter_context(self._hooks.keeping_agent())
        with self._lock:
            self._question = _Question(turn, request, call, shown_at, timer, kept_agent)
        return True

    def _objection_to(self, turn: Turn, request: Json, shown: ToolCall) -> str | None:
        """Why a yes cannot allow what was asked, if it cannot."""
        call = self._as_it_is_now(shown, request)
        if self._consents is None:
            return _UNCHECKED
        if not self._is_open(turn):
            return _TOO_LATE
        if call.proposal != shown.proposal:
            return _CHANGED
        return None if _can_allow_once(request) else _NOT_ONCE

    def _keep_consent(self, question: _Question) -> str | None:
        """Gives what the user must know, if it cannot be kept."""
        call, fingerprint = question.call, _fingerprint(question.call, question.request)
        if self._consents is None or fingerprint is None:
            return _ONLY_ONCE
        if call.arguments or call.diffs:
            self._consents.append(fingerprint)
        else:
            question.turn.on_trial[name_of(_call_in(question.request))] = call.title, fingerprint
        return None

    def _end_trials(self, turn: Turn) -> None:
        """A title alone stands for a call only if that call has ended with no more to tell."""
        for name, (title, fingerprint) in list(turn.on_trial.items()):
            if (call := turn.calls.get(name)) and (call.is_over or turn.is_over):
                del turn.on_trial[name]
                if self._consents is not None and call.title == title and not call.arguments:
                    self._consents.append(fingerprint)

    def _as_it_is_now(self, call: ToolCall, request: Json) -> ToolCall:
        name = at(_call_in(request), "toolCallId")
        for message in self._inbox.peek():
            update = at(message, "params", "update")
            if update and at(update, "toolCallId") == name:
                call = call.revised(update)
        return call

    def _take_question(self) -> _Question | None:
        with self._lock:
            question, self._question = self._question, None
        if question:
            question.timer.cancel()
        return question

    def _lapse(self, request: Json) -> None:
        with self._attending:
            is_still_open = self._question and self._question.request is request
            question = self._take_question() if is_still_open else None
            if question:
                with question.kept_agent:
                    self._respond(request, "reject_once")
                    self._end(question.turn)
                with contextlib.suppress(BeeOSError), self._hooks.open_message() as reply:
                    reply.write("No answer came in time, so the tool was refused.")

    # Between turns

    def _notice_line(self) -> None:
        with self._lock:
            is_attended = self._poster or self._question or self._is_wanted or self._is_closed
            if self._inbox.has_lines and not is_attended:
                poster = threading.Thread(target=self._post, name="beeos-acp-poster", daemon=True)
                with contextlib.suppress(RuntimeError):  # the next prompt then posts it
                    poster.start()
                    self._poster = poster

    def _post(self) -> None:
        try:
            with self._attending:
                if not self._question:
                    self._post_message()
        finally:
            with self._lock:
                self._poster = None
        self._notice_line()

    def _post_message(self) -> None:
        """Show what the agent says outside a turn, as a message of its own."""
        mirror, patience = None, 0.0
        try:
            with contextlib.ExitStack() as opened:
                while message := self._inbox.take(patience, self._must_give_way):
                    if mirror is None and _is_for_the_chat(message):
                        calls = self._turn.calls if self._turn else {}
                        mirror = Mirror(opened.enter_context(self._hooks.open_message()), calls)
                        patience = _END_OF_MESSAGE
                    if mirror:
                        self._handle(message, mirror)
                        mirror.catch_up()
                    else:
                        self._drop(message)
        except BeeOSError as error:
            log.warning("what the agent said between turns is not shown: %s", error)
            self._drop(message)
            self._decline_the_rest()
        self._inbox.has_overflowed = False

    def _must_give_way(self) -> bool:
        return self._is_wanted or self._is_closed

    # One message

    def _handle(self, message: Json, mirror: Mirror) -> None:
        if _is_permission(message):
            self._decide(message, mirror)
            return
        self._drop(message)
        if message.get("method") == "session/update" and "id" not in message:
            mirror.show(at(message, "params", "update"))

    def _decide(self, request: Json, mirror: Mirror) -> None:
        call, kind = _call_in(request), None
        try:
            mirror.propose(call)  # which raises if the reply is cancelled
            if self._tools is Tools.ASK:
                verdict, cause = _BETWEEN_TURNS, "the chat cannot be asked outside a turn"
            elif self._tools is Tools.REFUSE or self._inbox.has_overflowed:
                verdict, cause = _BY_OPERATOR, "see --ask-tools and --allow-tools"
            elif not _can_allow_once(request):
                verdict, cause = _NOT_ONCE, "it offers no way to allow it only once"
            else:
                mirror.allow(call)
                kind = "allow_once"
                return
            kind = "reject_once"
            log.warning("the agent is refused a tool; %s", cause)
            mirror.refuse(call, verdict)
        finally:  # the agent waits for an answer, even if the reply has ended
            self._respond(request, kind)

    def _respond(self, request: Json, kind: str | None) -> None:
        self._connection.respond(request, permission(request.get("params"), kind))

    def _drop(self, message: Json | None) -> None:
        """Show nothing of it. A request is still answered, and a change of settings noticed."""
        if message:
            self._connection.decline(message)
            self._hooks.on_update(at(message, "params", "update"))

    def _decline_the_rest(self) -> None:
        while (message := self._inbox.take(0)) is not None:
            self._pass_over(message)

    def _pass_over(self, message: Json | None) -> None:
        """As `_drop`, but the latest turn still learns what becomes of its tools."""
        self._drop(message)
        if self._turn:
            self._turn.note(at(message, "params", "update"))


def _show(decision: _Decision, mirror: Mirror, reply: Reply) -> None:
    if decision.refusal is None:
        mirror.allow(decision.call)
    else:
        mirror.refuse(decision.call, decision.refusal)
    if decision.remark:
        reply.write(f"{decision.remark}\n\n")
    mirror.go_on()


def _fingerprint(call: ToolCall, request: Json) -> bytes | None:
    """The same whether the call's details came before the request or just after it."""
    return call.revised(_call_in(request)).fingerprint


def _call_in(request: Json) -> Any:
    return at(request, "params", "toolCall")


def _can_allow_once(request: Json) -> bool:
    return "optionId" in permission(request.get("params"), "allow_once")["outcome"]


def _is_permission(message: Json) -> bool:
    return message.get("method") == PERMISSION and "id" in message


def _is_for_the_chat(message: Json) -> bool:
    return at(message, "params", "update", "sessionUpdate") in SHOWN or _is_permission(message)
