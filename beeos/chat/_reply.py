"""A message that is being written, and how Cloud's copy is kept up to date.

Writers, which may be any threads, change the draft. While there is something to send, one sender
thread runs a plain loop: it waits until a patch is due, and sends whatever has gathered. The thread
that ends the reply seals it, which stops that loop, and then sends the rest by itself.

The first text, a flush and the ending leave at once. For the patches in between, the middles, all
replies take turns in one line. One that is behind others there is parked: its loop ends, and begins
again when it is woken.

A stream has two locks. `_talking` is held by the one thread that talks to Cloud, so two patches are
never in flight together. `_lock` is taken inside it, guards all that changes, and is never held
during a request.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import threading
import uuid
from typing import TYPE_CHECKING, Any, Callable, Iterator, NamedTuple

from typing_extensions import get_args

from .._net.caller import (
    Caller,
    ForeignAnswer,
    LeaseSource,
    idempotency,
    is_temporary,
    is_worth_repeating,
)
from .._runtime import Face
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
from ._tool import Tool

if TYPE_CHECKING:
    from ..gateway._transfer import Source

log = logging.getLogger("beeos.chat")

PATCHES_A_SECOND = 300  # of all replies together, apart from first texts, flushes and endings

_CROWD = 200  # replies in line
_MAX_UNSENT = 1 << 20  # past this many bytes, `write` waits for the network
_PATIENCE = 30.0  # seconds for a patch outside a harness. Inside one, the lease is the limit.
_LONGEST_GAP = 5.0  # seconds that slow answers and 429s can stretch the interval to
_RECOVERY = 0.8  # the share of that stretch which is left after a patch has passed
_GET = ROUTES["runtimeConversationMessageGet"]
_PATCH = ROUTES["runtimeConversationMessagePatch"]


class Reply(Face["Stream"]):
    """A message that is being written. Any thread may write to it.

    Writing raises ReplyClosed once it has ended, LeaseLost once its lease has, and Cancelled once
    its operation is cancelled. As a context manager it completes on leaving, or fails if the
    block raised.
    """

    def __init__(
        self, caller: Caller, conversation_id: str, message_id: str, row: Message | None
    ) -> None:
        self.id = message_id
        self.conversation_id = conversation_id
        self._core = Stream(caller, (conversation_id, message_id), row)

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
        """Wait until Cloud has all that was written before this call, or raise as a write does."""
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
        self._http, self._birthplace = caller.http, Birthplace()
        self.writer: LeaseSource = caller.scope.work or caller.scope  # judges every write
        self._sealed = WatchedEvent()  # ends an upload for this reply
        self.run: Run | None = None  # the one that a clear's proof must name
        self._talking = threading.Lock()
        self._route: Route | None = None  # of its patches, with the ids escaped once for all
        self._retry_at = 0.0  # the end of Cloud's last Retry-After
        self._lock = threading.Lock()  # guards all below
        self._changed = threading.Condition(self._lock)
        self._draft = Draft(row)
        self.ending = _assumed.ending_of(row) if row else None  # decided, maybe not yet sent
        self.ended = self.ending is not None  # Cloud has an ending, ours or not, or will take none
        self._is_cancelled = False  # that ending is a cancel of its operation
        self._has_sender = self._is_in_line = self._is_parked = False
        self._parts_due = -math.inf  # if the sender sleeps until large parts are due
        self._flushed = self._draft.mark()  # what the latest flush waits for
        patience = math.inf if caller.scope.detect_proxies else _PATIENCE
        self._pace = Pace(self._http.patch_interval, patience)
        self._keys = _idempotency_keys()
        self._request: _Request | None = None  # taken from the draft, and not yet answered
        self._error: BeeOSError | None = None  # why the sender stopped; writers get it
        self.first_text_at: float | None = None  # when Cloud had stored that
        self.left_open: BeeOSError | None = None  # why Cloud takes no ending
        self.found_ended = False  # Cloud refused a patch, since it has an ending already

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
        return self._caller.within(stop=self._sealed)

    # Writing

    @contextlib.contextmanager
    def editing(self) -> Iterator[Draft]:
        """Lend the draft under the lock, and see that what changed is sent."""
        self._check_process()
        self.writer.current()
        with self._lock:
            self._wait_until_writable()
            yield self._draft
            self._send_soon()

    def write(self, text: str) -> None:
        """`editing` to add text, written out because it runs for every token."""
        self._check_process()
        self.writer.current()
        with self._lock:
            self._wait_until_writable()
            self._draft.append(text)
            self._send_soon()

    def _wait_until_writable(self) -> None:
        """Under the lock. Raises if the reply takes no more."""
        # An event loop must never wait. The limit on a whole reply bounds what gathers there.
        if self._draft.unsent > _MAX_UNSENT and not on_event_loop():
            self._wait_for_sender(lambda: self._draft.unsent <= _MAX_UNSENT)
        self._raise_if_closed()

    def _raise_if_closed(self) -> None:
        if self._error:
            raise self._error
        if self._is_cancelled:
            raise Cancelled("the operation is cancelled")
        if self.ending:
            raise ReplyClosed(f"the reply has ended as {self.ending.state}")

    def _wait_for_sender(self, is_done: Callable[[], bool]) -> None:
        """Under the lock. An ending ends the wait too, since the sender then stops."""
        while not self._changed.wait_for(
            lambda: is_done() or self.ending or not self._has_sender, 1
        ):
            self._http.senders.ask_for_thread()

    def add_last(self, text: str) -> None:
        """Add text that can travel with the ending."""
        self._check_process()
        with self._lock:
            if self.ending is None:
                self._draft.append(text)

    def flush(self) -> None:
        """Wait for what was written so far, or raise what keeps it from being sent."""
        warn_if_on_event_loop("reply.flush()")
        self._check_process()
        with self._lock:
            mark = self._flushed = self._draft.mark()
            self._wake_sender()
            self._wait_for_sender(lambda: self._draft.has_stored(mark))
            is_stored = self.ended or self._draft.has_stored(mark)
            if self._error or self._is_cancelled or not is_stored:
                self._raise_if_closed()

    def seal(self, ending: Ending, *, is_cancelled: bool = False) -> None:
        """Take no more writes. The first ending stands."""
        self._check_process()
        with self._lock:
            if self.ending is None:
                self.ending, self._is_cancelled = ending, is_cancelled
                self._draft.finish(ending)
                self._wake_sender()
        self._http.turns.leave(self._wake, 0)  # now, since its ending may take long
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

    def _send_soon(self) -> None:
        """Under the lock. Ask for a sender, or wake it if what is new cannot wait for its turn."""
        if self._has_sender:
            if self._draft.is_urgent or self._draft.due < self._parts_due:
                self._wake_sender()
        elif self._draft.changed and self._takes_patches:
            self._has_sender = True
            self._http.senders.submit(self._keep_sending)

    @property
    def _takes_patches(self) -> bool:
        return not (self.ending or self._error or self._draft.only_ending_passes)

    def _due(self) -> float:
        """Under the lock. When the next patch may leave, on the steady clock."""
        pace, draft = self._pace, self._draft
        if pace.failures:
            return pace.next_at
        if draft.is_urgent or not draft.has_stored(self._flushed):
            return -math.inf
        due = max(pace.next_at, draft.due)
        # Once in line it keeps its turn, even if its parts grow: all behind it wait for that.
        self._is_in_line |= pace.interval > 0 and draft.changed and due <= steady()
        return self._http.turns.ask(self._wake) if self._is_in_line else due

    def _keep_sending(self) -> None:
        """The sender's loop. It ends at a turn with nothing to send, and a write starts another."""
        with self._talking:
            try:
                stop = self._caller.stop
                while self._wait_until_due(stop):
                    # A close replaces the event, so retries keep the one of their first try.
                    if not self._pace.failures:
                        stop = self._caller.stop
                    self._send_patch()
            except Exception as error:
                failure = error if isinstance(error, BeeOSError) else BeeOSError(repr(error))
                with self._lock:
                    self._error = failure
                    self.ended = isinstance(error, ReplyClosed)
                    self._dismiss_sender()

    def _wait_until_due(self, stop: WatchedEvent) -> bool:
        """False if this thread is no longer needed."""
        with stop.watched_by(self._wake), self._lock:
            while self._takes_patches and (wait := self._due() - steady()) > 0:
                if stop.is_set() and self._pace.failures:
                    raise Cancelled("stopped while waiting to retry")
                self._parts_due = -math.inf if self._is_in_line else self._draft.due
                if wait == math.inf:  # behind others in line, where a crowd should hold no threads
                    self._is_parked = True
                    return False
                self._changed.wait(wait)
            self._parts_due, self._is_in_line = -math.inf, False
            has_patch = self._takes_patches and bool(self._request or self._draft.changed)
            if not has_patch:
                self._dismiss_sender()
        self._http.turns.leave(self._wake, 1 / PATCHES_A_SECOND)
        return has_patch

    def _send_patch(self) -> None:
        """One try: at the last patch again if that failed, and otherwise at a new one."""
        began = steady()
        try:
            if self._needs_inherited_parts():
                self._inherit_parts(self._read())
            with self._lock:
                if not self._draft.has_stored(self._flushed):
                    self._draft.parts.hurry()
                if not self._request and (patch := self._draft.take_patch(steady())):
                    self._request = _Request(patch, next(self._keys))
            if self._request:
                self._patch(self._request)
        except BeeOSError as error:
            with self._lock:
                will_retry = is_worth_repeating(error) and self._pace.failed(error, steady())
            if will_retry:
                self._caller.log_outage(self._pace.failures, self._pace.next_at - steady(), error)
            else:
                self._refused(error)
        else:
            with self._lock:
                self._pace.passed(began, steady())

    def _dismiss_sender(self) -> None:
        """Under the lock."""
        self._has_sender = False
        self._changed.notify_all()

    def _wake(self) -> None:
        with self._lock:
            self._wake_sender()

    def _wake_sender(self) -> None:
        """Under the lock."""
        self._changed.notify_all()
        if self._is_parked:
            self._is_parked = False
            self._http.senders.submit(self._keep_sending)

    # Ending

    def deliver(self, *, last_try: bool = False) -> None:
        """Bring Cloud to the sealed ending, or else to a failure with as much as it takes.

        It raises the first refusal. After a failure that may pass, it can be called again.
        """
        with self._talking:
            if self.ended:
                return
            with self._lock:
                self._take_back()
            self._honour_retry_after()
            refusal = self._send_rest(last_try)
            if refusal:
                self._end_with_less(last_try)
            self.ended = True
        if refusal:
            raise refusal

    def _honour_retry_after(self) -> None:
        scope, wait = self._caller.scope, self._retry_at - steady()
        budget_ms = (scope.retry or PERSISTENT).budget_ms or 0
        if 0 < wait <= budget_ms / 1000:
            self._caller.stop.wait(wait)

    def _send_rest(self, last_try: bool) -> BeeOSError | None:
        """Send what is unsent, and the ending. Gives the error if Cloud will never take them."""
        assert self.ending
        try:
            if self._needs_inherited_parts():
                self._inherit_parts(self._caller.persist(self._read))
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
            self._caller.persist(lambda: self._patch(request))
        except BeeOSError as error:
            self._refused(error)
            return False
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

    def _read(self) -> Message:
        return read_row(self._caller, *self.ids)

    def _patch(self, request: _Request) -> None:
        """One try. Where the answer leaves it open whether it took effect, the row decides."""
        patch, headers = request
        self._route = self._route or _PATCH._replace(path=_PATCH.fill(*self.ids))
        try:
            answer = self._caller.request(self._route, body=patch, headers=headers, retry=ONCE)
            is_a_row = answer.status == 204 or b'"id"' in answer.read()
            if self._caller.scope.detect_proxies and not is_a_row:
                raise ForeignAnswer(_PATCH.operation, answer.status)
        except BeeOSError as error:
            self._retry_at = steady() + (error.retry_after or 0)
            unconfirmed = isinstance(error, ForeignAnswer) and error.answered < 300
            lost_ending = "state" in patch and error.transient and not error.retry_after
            is_open = unconfirmed or lost_ending
            if not (is_open and _assumed.has_taken_effect(patch, self._read())):
                raise
        with self._lock:
            self._draft.confirm(patch)
            self._request = None
            if self.first_text_at is None and (patch.get("body") or patch.get("body_append")):
                self.first_text_at = steady()
                # Its start took two more requests. In a crowd, middles make room for those.
                self._http.turns.hold_back(2 / PATCHES_A_SECOND, if_longer_than=_CROWD)
            self._changed.notify_all()

    def _take_back(self, refusal: str | None = None) -> bool:
        """Under the lock. True if the next patch will differ so that it may pass."""
        request, self._request = self._request, None
        return request is not None and self._draft.take_back(request.patch, refusal)

    def _refused(self, error: BeeOSError) -> None:
        """Raises the refusal, unless the next patch can put it right."""
        refusal = None
        if self._request and isinstance(error, ApiError):
            refusal = _assumed.patch_refusal(error)
        with self._lock:
            has_remedy = self._take_back(refusal)
            if refusal == "closed":
                self.left_open = error
            self.found_ended |= refusal == "ended"
        if refusal in ("ended", "closed"):
            raise ReplyClosed(f"Cloud has ended the reply ({error})") from None
        if not has_remedy:
            raise error
        if refusal == "clearing":
            proof, epoch = getattr(error, "metadata", None), self._caller.lease().runtime_epoch
            if not _assumed.clear_proof_fits(proof, self.run, epoch):
                raise ProtocolError("a clear is in progress, but its proof is for another run")
            log.info("reply %s stops streaming: its conversation is being cleared", self.ids[1])

    def _check_process(self) -> None:
        if self._birthplace.forked:
            raise LeaseLost("a reply cannot be written from a forked process")


class Pace:
    """When one reply's next patch may leave, as learnt from its own patches alone.

    Times are on the steady clock. A patch that has failed for `patience` seconds is given up.
    """

    def __init__(self, interval: float, patience: float) -> None:
        self.interval = self._gap = interval
        self._patience = patience
        self._delays = PERSISTENT.delays()
        self._failing_since = math.inf
        self.failures = 0  # in a row
        self.next_at = -math.inf

    def passed(self, began: float, now: float) -> None:
        """A slow Cloud is given as long again before the next patch."""
        if self.failures:
            self._delays, self._failing_since, self.failures = PERSISTENT.delays(), math.inf, 0
        rested = now + min(now - began, _LONGEST_GAP) if self.interval else now
        self.next_at = max(began + self._gap, rested)
        self._gap = max(self.interval, self._gap * _RECOVERY)

    def failed(self, error: BeeOSError, now: float) -> bool:
        """Set the moment of the next try. False if there is to be none."""
        self.failures += 1
        self._failing_since = min(self._failing_since, now)
        if error.status == 429:
            self._gap = max(self.interval, min(2 * self._gap, _LONGEST_GAP))
        self.next_at = now + max(next(self._delays), self._gap, error.retry_after or 0)
        return self.next_at <= self._failing_since + self._patience


def read_row(caller: Caller, conversation_id: str, message_id: str) -> Message:
    """One try at a row whose parts can be sent back without a digit changing."""
    answer = caller.request(_GET, conversation_id, message_id, retry=ONCE)
    try:
        return _answers.message(decode_clipped(answer.read(), MAX_DEPTH, exact=True))
    except ProtocolError:
        if caller.scope.detect_proxies:
            raise ForeignAnswer(_GET.operation, answer.status) from None
        raise
