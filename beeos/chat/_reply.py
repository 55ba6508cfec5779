"""The public face of a streaming message."""

from __future__ import annotations

import contextlib
import enum
import itertools
import logging
import math
import threading
import uuid
from typing import TYPE_CHECKING, Any, Iterator, NamedTuple

from typing_extensions import get_args

from .._net.caller import (
    Caller,
    ForeignAnswer,
    HttpClient,
    idempotency,
    is_temporary,
    is_worth_repeating,
)
from .._runtime import Face, core_of
from .._runtime.host import Birthplace, steady
from .._runtime.threads import WatchedEvent, on_event_loop, warn_if_on_event_loop
from ..backoff import ONCE, PERSISTENT
from ..errors import (
    ApiError,
    BeeOSError,
    Cancelled,
    ConfigError,
    LeaseLost,
    ProtocolError,
    ReplyClosed,
)
from ..wire import _answers, _assumed
from ..wire._assumed import Ending
from ..wire._json import MAX_DEPTH, decode_clipped
from ..wire._routes import ROUTES, Route
from ..wire._types import FilePart, JsonObject, Message, MessagePatch, Part, Run, StopReason
from ._draft import Draft

if TYPE_CHECKING:
    from ..gateway._files import Source
    from ._tool import Tool

# A reply's phases, and what each event does in each. No I/O and no lock.
#
# A reply is open, then sealed, then ended. While it is open, sender threads bring Cloud's copy up
# to date, one patch at a time. Sealing decides its ending and refuses further writes. The thread
# that then delivers it sends the rest. Only the thread whose event led to SENDING or ENDING may
# talk to Cloud, so two patches are never in flight together.
#
# A pair that is absent changes nothing.


class Phase(enum.Enum):
    IDLE = "open, and Cloud has all that was written"
    WAITING = "open, and what is new waits for its turn with a sender"
    SENDING = "open, and a sender has a patch in flight"
    RETRYING = "open, and a patch that failed waits for its next try"
    MUTED = "open, but its conversation is being cleared, so Cloud takes only the ending"
    BROKEN = "the sender gave up, and writes raise its error; the ending may still pass"
    SEALING = "its ending is decided, and a sender still has a patch in flight"
    SEALED = "its ending is decided, and nobody is sending it"
    ENDING = "one thread is sending the rest and the ending"
    ENDED = "Cloud has an ending, ours or not, or will take none"


class Event(enum.Enum):
    WRITE = "there is something to send"
    TAKE = "a sender takes it"
    SENT = "the sender is done with one patch"
    RETRY = "the patch failed, in a way that may pass"
    MUTE = "Cloud says that a clear is in progress"
    BREAK = "the sender gives up"
    SEAL = "its ending is decided"
    DELIVER = "a thread sets out to send the ending"
    POSTPONE = "that thread failed, in a way that may pass"
    END = "Cloud takes nothing more"


NEXT = {
    (Phase.IDLE, Event.WRITE): Phase.WAITING,
    (Phase.IDLE, Event.SEAL): Phase.SEALED,
    (Phase.WAITING, Event.TAKE): Phase.SENDING,
    (Phase.WAITING, Event.SEAL): Phase.SEALED,
    (Phase.SENDING, Event.SENT): Phase.IDLE,
    (Phase.SENDING, Event.RETRY): Phase.RETRYING,
    (Phase.SENDING, Event.MUTE): Phase.MUTED,
    (Phase.SENDING, Event.BREAK): Phase.BROKEN,
    (Phase.SENDING, Event.SEAL): Phase.SEALING,
    (Phase.SENDING, Event.END): Phase.ENDED,
    (Phase.RETRYING, Event.TAKE): Phase.SENDING,
    (Phase.RETRYING, Event.BREAK): Phase.BROKEN,
    (Phase.RETRYING, Event.SEAL): Phase.SEALED,
    (Phase.MUTED, Event.SEAL): Phase.SEALED,
    (Phase.BROKEN, Event.SEAL): Phase.SEALED,
    (Phase.SEALING, Event.SENT): Phase.SEALED,
    (Phase.SEALING, Event.RETRY): Phase.SEALED,
    (Phase.SEALING, Event.MUTE): Phase.SEALED,
    (Phase.SEALING, Event.BREAK): Phase.SEALED,
    (Phase.SEALING, Event.END): Phase.ENDED,
    (Phase.SEALED, Event.DELIVER): Phase.ENDING,
    (Phase.ENDING, Event.POSTPONE): Phase.SEALED,
    (Phase.ENDING, Event.END): Phase.ENDED,
}

# More is on its way to Cloud: `flush` waits in these, and so does a `write` to a full buffer.
STREAMING = (Phase.WAITING, Phase.SENDING, Phase.RETRYING)
# Another thread is talking to Cloud, so the ending must wait for it.
IN_FLIGHT = (Phase.SEALING, Phase.ENDING)


class Reply(Face["Stream"]):
    """A message that is being written. Any thread may write to it.

    Writing raises ReplyClosed once it has ended, and LeaseLost once its lease has. As a context
    manager it completes on leaving, or fails if the block raised.
    """

    def __init__(
        self, client: HttpClient, conversation_id: str, message_id: str, row: Message | None
    ) -> None:
        self.id = message_id
        self.conversation_id = conversation_id
        self._core = Stream(core_of(client), (conversation_id, message_id), row)

    @property
    def text(self) -> str:
        """All the text so far, sent or not."""
        return self._core.text

    def write(self, text: str) -> None:
        """Add text. This waits for the network only while over 1 MiB is unsent."""
        self._core.write(text)

    def set_body(self, text: str) -> None:
        """Replace all the text."""
        with self._core.editing() as draft:
            draft.replace(text)

    def add_part(self, part: Part) -> int:
        """Add a typed part, and return its index for `set_part`."""
        with self._core.editing() as draft:
            return draft.put_part(part, None)

    def set_part(self, index: int, part: Part) -> None:
        """Replace the part that `add_part` gave this index."""
        with self._core.editing() as draft:
            draft.put_part(part, index)

    def think(self, text: str) -> None:
        """Add to the thinking part, which is done once other output starts or the reply ends."""
        with self._core.editing() as draft:
            draft.think(text or "")

    def tool(self, name: str, arguments: Any = None) -> Tool:
        """Show a tool in use: `with reply.tool(name, arguments) as tool: tool.result(x)`."""
        from ._tool import Tool

        return Tool(self._core.editing, name, arguments)

    def attach(
        self, source: Source, *, name: str | None = None, mime_type: str | None = None
    ) -> int:
        """Upload a path, bytes or an open file, which waits for Cloud, and add it as a part."""
        from ..gateway._files import Files

        size = 0

        def count(done: int, total: int | None) -> None:
            nonlocal size
            size = done

        with self._core.editing():  # refuse now what could not be added afterwards
            files = Files(self._core.caller_while_open())
        sent = files.upload(source, file_name=name, mime_type=mime_type, progress=count)
        part: FilePart = {"type": "file", "url": sent["uri"], "mime_type": sent["mimeType"]}
        return self.add_part({**part, "name": sent["fileName"], "size": size})

    def flush(self) -> None:
        """Wait until Cloud has all that was written."""
        self._core.flush()

    def complete(self, stop_reason: StopReason = "end_turn") -> None:
        """End the reply, and wait until Cloud has all of it. The first ending stands."""
        self._end("completed", stop_reason)

    def fail(self, stop_reason: StopReason = "error") -> None:
        """End as failed, keeping the text, and wait until Cloud has that."""
        self._end("failed", stop_reason)

    def cancel(self) -> None:
        """End as stopped by the user, keeping the text, and wait until Cloud has that."""
        self._end(*_assumed.CANCELLED)

    def refuse(self, text: str = "") -> None:
        """End as refused, after adding `text`."""
        self._end("refused", "refused", text)

    def __enter__(self) -> Reply:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.complete()
        else:
            with contextlib.suppress(BeeOSError):  # the block's own error says more
                self.fail()

    def _end(self, state: str, stop_reason: str, text: str = "") -> None:
        if stop_reason not in get_args(StopReason):
            raise ConfigError(f"stop_reason must be one of: {', '.join(get_args(StopReason))}")
        self._core.add_last(text)
        self._core.seal(_assumed.Ending(state, stop_reason))
        self._core.deliver()


# The sending side of a reply. It carries out the phases of `_reply_state`.
#
# Three kinds of thread come here. Writers, which may be any threads, change the draft. Sender
# threads run jobs, and each job makes one try at one patch, with whatever has gathered since the
# last. Between jobs no thread waits: `_pace` says when the next is due, and `Senders` keeps the
# timer. The ending is sent by the thread that calls `deliver`.
#
# One lock guards the phase, the draft and all else that changes. It is never held during a request.
# The senders take their own locks inside this one.


log = logging.getLogger("beeos.chat")

_MAX_UNSENT = 1 << 20  # past this many bytes, `write` waits for the network
_PATIENCE = 30.0  # seconds for a patch outside a harness. Inside one, the lease is the limit.
_AT_ONCE, _NEVER = -math.inf, math.inf


class _Request(NamedTuple):
    patch: MessagePatch
    headers: dict[str, str]  # with the Idempotency-Key, which is the same at every try


def _idempotency_keys() -> Iterator[dict[str, str]]:
    """UUIDs that differ in their last digits. Each new random one would cost a thread switch."""
    stem = str(uuid.uuid4())[:-8]
    return (idempotency(f"{stem}{number:08x}") for number in itertools.count())


class Stream:
    """`row` is the message as Cloud holds it, or None for one that is known to have no text."""

    def __init__(self, caller: Caller, ids: tuple[str, str], row: Message | None) -> None:
        self._caller, self.ids = caller, ids  # of the conversation and the message
        self._row = Row(caller, ids)
        self._birthplace = Birthplace()
        self._sealed = WatchedEvent()  # ends an upload for this reply
        self._senders = caller.http.senders
        self._lock = threading.Lock()  # guards all below
        self._changed = threading.Condition(self._lock)
        self._draft = Draft(row)
        self.ending = _assumed.ending_of(row) if row else None  # decided, maybe not yet sent
        self._phase = Phase.ENDED if self.ending else Phase.IDLE
        self._pace = Pace(
            self._senders.interval, math.inf if caller.scope.detect_proxies else _PATIENCE
        )
        self._keys = _idempotency_keys()
        self._job_at = _NEVER  # the moment for which a sender has been asked
        self._request: _Request | None = None  # taken from the draft, and not yet answered
        self._error: BeeOSError | None = None  # why the sender stopped; writers get it
        self.first_text_at: float | None = None  # when Cloud had stored that
        self.left_open: BeeOSError | None = None  # why Cloud takes no ending

    @property
    def ended(self) -> bool:
        return self._phase is Phase.ENDED

    @property
    def text(self) -> str:
        with self._lock:
            return self._draft.body.decode()

    @property
    def shows_nothing(self) -> bool:
        with self._lock:
            return self._draft.shows_nothing

    def caller_while_open(self) -> Caller:
        """For calls that serve this reply, and end when it does."""
        return Caller(self._caller.http, self._caller.scope._replace(stop=self._sealed))

    def belongs_to(self, run: Run) -> None:
        """Name the run that a clear's proof is checked against."""
        self._row.run = run

    # Writing

    @contextlib.contextmanager
    def editing(self) -> Iterator[Draft]:
        """Lend the draft under the lock, and see that what changed is sent."""
        self._check_process()
        self._caller.lease()
        with self._lock:
            self._wait_until_writable()
            yield self._draft
            self._send_soon()

    def write(self, text: str) -> None:
        """`editing` to add text, written out because it runs for every token."""
        self._check_process()
        self._caller.lease()
        with self._lock:
            self._wait_until_writable()
            self._draft.append(text)
            self._send_soon()

    def _wait_until_writable(self) -> None:
        """Under the lock. Raises if the reply takes no more."""
        while self._draft.unsent > _MAX_UNSENT and self._phase in STREAMING:
            if on_event_loop():
                break  # it must never wait. The limit on a whole reply bounds what gathers.
            self._changed.wait()
        if self._error:
            raise self._error
        if self.ending:
            raise ReplyClosed(f"the reply has ended as {self.ending.state}")

    def add_last(self, text: str) -> None:
        """Add text that can travel with the ending."""
        self._check_process()
        with self._lock:
            if self.ending is None:
                self._draft.append(text)

    def flush(self) -> None:
        """Wait until no sender has work left, and raise the error that stopped one."""
        warn_if_on_event_loop("reply.flush()")
        self._check_process()
        with self._lock:
            while self._phase in STREAMING or self._phase is Phase.SEALING:
                self._draft.parts.hurry()
                self._send_soon(at_once=True)
                self._changed.wait()
            if self._error:
                raise self._error

    def seal(self, ending: Ending) -> None:
        """Take no more writes. The first ending stands."""
        self._check_process()
        with self._lock:
            if self.ending is None:
                self.ending = ending
                self._draft.finish(ending)
                self._move(Event.SEAL)
                self._senders.withdraw(self._send_one)
        self._sealed.set()

    def snapshot(self) -> JsonObject:
        """What `restore` needs to send this ending from another process."""
        with self._lock:
            return {"ending": self.ending, **self._draft.snapshot()}

    def restore(self, saved: JsonObject) -> None:
        with self._lock:
            self._draft.restore(saved)
        self.seal(Ending(*saved["ending"]))

    # Sending, while the reply is open

    def _send_soon(self, *, at_once: bool = False) -> None:
        """Under the lock. Ask for a sender, or for an earlier one than was asked for."""
        at_once = at_once or self._draft.is_urgent
        if self._job_at <= self._pace.next_at and not at_once:
            return  # as for most tokens: a sender is coming as soon as the pace allows
        if self._phase is Phase.IDLE and self._draft.changed:
            self._move(Event.WRITE)
        if self._phase is not Phase.WAITING:
            return
        if at_once:
            self._ask_for_sender(_AT_ONCE)
        else:
            self._ask_for_sender(max(self._pace.next_at, self._draft.due))

    def _ask_for_sender(self, moment: float) -> None:
        if moment >= self._job_at:
            return
        self._job_at = moment
        if moment == _AT_ONCE:
            self._senders.withdraw(self._send_one)
            self._senders.at_once.submit(self._send_one)
        else:
            self._senders.in_turn(self._send_one, moment)

    def _send_one(self) -> None:
        """A sender's job."""
        began = steady()
        with self._lock:
            if began < self._job_at or not self._move(Event.TAKE):
                return  # another job came first
            self._job_at = _NEVER
        failure: BeeOSError | None = None
        try:
            event = self._try_patch(began)
        except ReplyClosed as error:
            event, failure = Event.END, error
        except Exception as error:
            event = Event.BREAK
            failure = error if isinstance(error, BeeOSError) else BeeOSError(repr(error))
        with self._lock:
            self._error = failure
            self._move(event)
            self._send_soon()
            if self._phase is Phase.RETRYING:
                self._ask_for_sender(self._pace.next_at)
        if self._caller.stop.is_set():
            self._stop_retrying()

    def _try_patch(self, began: float) -> Event:
        """Try the last patch again if it failed, and otherwise a new one."""
        try:
            if self._needs_inherited_parts():
                self._inherit_parts(self._row.read())
            with self._lock:
                if not self._request and (patch := self._draft.take_patch(steady())):
                    self._request = _Request(patch, next(self._keys))
            if not self._request:
                return Event.SENT
            self._row.patch(*self._request)
        except BeeOSError as error:
            with self._lock:
                will_retry = is_worth_repeating(error) and self._pace.failed(error, steady())
            if not will_retry:
                return Event.MUTE if self._refused(error) == "clearing" else Event.SENT
            self._caller.log_outage(self._pace.failures, self._pace.next_at - steady(), error)
            return Event.RETRY
        with self._lock:
            self._confirm()
            self._pace.passed(began, steady())
        return Event.SENT

    def _stop_retrying(self) -> None:
        """The lease is lost or the transport closed, so a wait for the next try is in vain."""
        with self._lock:
            if self._phase is Phase.RETRYING:
                self._error = Cancelled("stopped while waiting to retry")
                self._move(Event.BREAK)
                self._senders.withdraw(self._send_one)

    # Ending

    def deliver(self, *, last_try: bool = False) -> None:
        """Bring Cloud to the sealed ending, or else to a failure with as much as it takes.

        It raises the first refusal. After a failure that may pass, it can be called again.
        """
        with self._lock:
            self._changed.wait_for(lambda: self._phase not in IN_FLIGHT)
            if not self._move(Event.DELIVER):
                return
            self._take_back()
        event = Event.POSTPONE
        try:
            self._honour_retry_after()
            refusal = self._send_rest(last_try)
            if refusal:
                self._end_with_less(last_try)
            event = Event.END
        finally:
            with self._lock:
                self._move(event)
        if refusal:
            raise refusal

    def _honour_retry_after(self) -> None:
        scope, wait = self._caller.scope, self._row.retry_at - steady()
        budget_ms = (scope.retry or PERSISTENT).budget_ms or 0
        if 0 < wait <= budget_ms / 1000:
            self._caller.stop.wait(wait)

    def _send_rest(self, last_try: bool) -> BeeOSError | None:
        """Send what is unsent, and the ending. Gives the error if Cloud will never take them."""
        assert self.ending
        try:
            if self._needs_inherited_parts():
                self._inherit_parts(self._caller.persist(self._row.read))
            while not self._send_toward(self.ending):
                pass
            return None
        except ReplyClosed:
            return None
        except (LeaseLost, Cancelled):
            raise
        except BeeOSError as error:
            if is_temporary(error) and (error.status == 429 or not last_try):
                raise
            return error

    def _send_toward(self, ending: Ending) -> bool:
        """Send the next patch, however many tries it takes. True once the ending has passed."""
        with self._lock:
            request = self._request = _Request(self._draft.take_ending(ending), next(self._keys))
        try:
            self._caller.persist(lambda: self._row.patch(*request))
        except BeeOSError as error:
            self._refused(error)
            return False
        with self._lock:
            self._confirm()
        return "state" in request.patch

    def _end_with_less(self, last_try: bool) -> None:
        """Cloud refused the content. Fail the reply without our parts, or else with nothing."""
        for give_up in (self._draft.parts.revert, self._draft.drop_all):
            with self._lock:
                self.ending = _assumed.FAILED
                give_up()
            refusal = self._send_rest(last_try)
            if not refusal:
                return
        with self._lock:
            self.left_open = refusal

    # What sending and ending share

    def _needs_inherited_parts(self) -> bool:
        """Parts are replaced whole, so those that are there must be read before ours go out."""
        with self._lock:
            return self._draft.parts.needs_inherited

    def _inherit_parts(self, row: Message) -> None:
        with self._lock:
            self._draft.parts.inherit(row.get("parts", []))
            if self.ending:
                self._draft.finish(self.ending)

    def _confirm(self) -> None:
        """Under the lock."""
        assert self._request
        self._draft.confirm(self._request.patch)
        has_text = self._request.patch.get("body") or self._request.patch.get("body_append")
        if has_text and self.first_text_at is None:
            self.first_text_at = steady()
        self._request = None

    def _take_back(self, refusal: str | None = None) -> bool:
        """Under the lock. True if the next patch will differ so that it may pass."""
        request, self._request = self._request, None
        return request is not None and self._draft.take_back(request.patch, refusal)

    def _refused(self, error: BeeOSError) -> str | None:
        """Gives the kind of refusal, if the next patch can put it right. Raises any other."""
        refusal = None
        if self._request and isinstance(error, ApiError):
            refusal = _assumed.patch_refusal(error)
        with self._lock:
            has_remedy = self._take_back(refusal)
            if refusal == "closed":
                self.left_open = error
        if refusal in ("ended", "closed"):
            raise ReplyClosed(f"Cloud has ended the reply ({error})") from None
        if not has_remedy:
            raise error
        if refusal == "clearing":
            self._row.check_clear_proof(error)
            log.info("reply %s stops streaming: its conversation is being cleared", self.ids[1])
        return refusal

    def _move(self, event: Event) -> bool:
        """Under the lock. False if the event changes nothing."""
        phase = NEXT.get((self._phase, event))
        if phase is None:
            return False
        if phase is Phase.RETRYING:
            self._caller.stop.watchers.add(self._stop_retrying)
        elif self._phase is Phase.RETRYING:
            self._caller.stop.watchers.discard(self._stop_retrying)
        self._phase = phase
        self._changed.notify_all()
        return True

    def _check_process(self) -> None:
        if self._birthplace.forked:
            raise LeaseLost("a reply cannot be written from a forked process")


# When one reply's next patch may leave. No I/O and no lock; times are on the steady clock.
#
# Each reply learns only from its own patches, so a conversation in trouble slows down no other.


_LONGEST_GAP = 5.0  # seconds that slow answers and 429s can stretch the interval to
_RECOVERY = 0.8  # the share of that stretch which is left after a patch has passed


class Pace:
    """A patch that has failed for `patience` seconds is given up."""

    def __init__(self, interval: float, patience: float) -> None:
        self._interval = self._gap = interval
        self._patience = patience
        self._delays = PERSISTENT.delays()
        self._failing_since = math.inf
        self.failures = 0  # in a row
        self.next_at = -math.inf

    def passed(self, began: float, now: float) -> None:
        """A slow Cloud is given as long again before the next patch."""
        if self.failures:
            self._delays, self._failing_since, self.failures = PERSISTENT.delays(), math.inf, 0
        rested = now + min(now - began, _LONGEST_GAP) if self._interval else now
        self.next_at = max(began + self._gap, rested)
        self._gap = max(self._interval, self._gap * _RECOVERY)

    def failed(self, error: BeeOSError, now: float) -> bool:
        """Set the moment of the next try. False if there is to be none."""
        self.failures += 1
        self._failing_since = min(self._failing_since, now)
        if error.status == 429:
            self._gap = max(self._interval, min(2 * self._gap, _LONGEST_GAP))
        self.next_at = now + max(next(self._delays), self._gap, error.retry_after or 0)
        return self.next_at <= self._failing_since + self._patience


# Cloud's copy of one reply: reading it, and one try at patching it.
#
# It has no lock. A reply's phase lets one thread at a time come here.


_GET = ROUTES["runtimeConversationMessageGet"]
_PATCH = ROUTES["runtimeConversationMessagePatch"]


def read_row(caller: Caller, conversation_id: str, message_id: str) -> Message:
    """One try at a row whose parts can be sent back without a digit changing."""
    answer = caller.request(_GET, conversation_id, message_id, retry=ONCE)
    try:
        return _answers.message(decode_clipped(answer.read(), MAX_DEPTH, exact=True))
    except ProtocolError:
        if caller.scope.detect_proxies:
            raise ForeignAnswer(_GET.operation, answer.status) from None
        raise


class Row:
    def __init__(self, caller: Caller, ids: tuple[str, str]) -> None:
        self._caller, self._ids = caller, ids
        self._route: Route | None = None  # of its patches, with the ids escaped once for all
        self.run: Run | None = None  # the one that a clear's proof must name
        self.retry_at = 0.0  # the end of Cloud's last Retry-After, on the steady clock

    def read(self) -> Message:
        return read_row(self._caller, *self._ids)

    def patch(self, patch: MessagePatch, headers: dict[str, str]) -> None:
        """Where the answer leaves it open whether the patch took effect, the row decides."""
        try:
            self._request(patch, headers)
        except BeeOSError as error:
            self.retry_at = steady() + (error.retry_after or 0)
            unconfirmed = isinstance(error, ForeignAnswer) and error.answered < 300
            lost_ending = "state" in patch and error.transient and not error.retry_after
            if not (unconfirmed or lost_ending):
                raise
            if not _assumed.has_taken_effect(patch, self.read()):
                raise

    def check_clear_proof(self, refusal: BeeOSError) -> None:
        proof, epoch = getattr(refusal, "metadata", None), self._caller.lease().runtime_epoch
        if not _assumed.clear_proof_fits(proof, self.run, epoch):
            raise ProtocolError("a history clear is in progress, but its proof is for another run")

    def _request(self, patch: MessagePatch, headers: dict[str, str]) -> None:
        self._route = self._route or _PATCH._replace(path=_PATCH.fill(*self._ids))
        answer = self._caller.request(self._route, body=patch, headers=headers, retry=ONCE)
        is_a_row = answer.status == 204 or b'"id"' in answer.read()
        if self._caller.scope.detect_proxies and not is_a_row:
            raise ForeignAnswer(_PATCH.operation, answer.status)
