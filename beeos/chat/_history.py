"""Reading a conversation's history page by page. Any thread may call, and there is no lock here.

A conversation is a list of rows, each with a rising offset. Some rows are turns: what the user
said, and the agent's finished replies, unless they are empty. The question is always "which turns
came before this row, and does anything answer it?" The place where "before" ends is
called the cut.

Cloud gives the rows in pages, and does not say in which order the pages come. So a walk through
them works that out from its first two, and later walks know it. It decides when a walk may stop:

- Newest first, it goes back past the cut until it has enough turns, or meets what is remembered.
- Oldest first, it goes forward until it has seen the row and its answer. It begins at the
  remembered cursor, or else at the very start.

A row changes only while it is a reply that is still streaming. All that lies below both the cut
and the first such reply is therefore settled, and `_history_cache` keeps it for the next walk.
Clearing a conversation changes the version on its pages, and a walk that sees this starts again.
"""

from __future__ import annotations

import enum
import math
import threading
from collections import OrderedDict
from functools import partial
from typing import Callable, Iterable, Iterator, NamedTuple, Optional, TypeVar

from ..errors import ApiError, ProtocolError
from ..wire import _turns
from ..wire._json import decode, encode
from ..wire._types import HistoryPage, Message

# What is remembered of each conversation, so that only its end is read the next time.
#
# Any thread may call. The one lock guards the entries and their total size, and is never held
# across a request. An entry is replaced whole, so two readers of one conversation need not take
# turns: whichever entry is stored last is true, and at worst a little behind.


MAX_REMEMBERED = 8 << 20  # bytes, for all conversations together
MAX_EACH = 1 << 20  # bytes of one conversation's turns, so that it cannot push all others out
_ENTRY_OVERHEAD, _TURN_OVERHEAD = 512, 64  # roughly what Python adds, in bytes


class Settled(NamedTuple):
    """The part of a conversation that will not change. The default stands for "nothing yet"."""

    version: object = None  # changes when the conversation is cleared
    up_to: int = -1  # no row at or below this offset will change
    turns: tuple[bytes, ...] = ()  # the newest turns up to there, as JSON, oldest first
    whole: bool = True  # there is no turn before these
    cursor: str | None = None  # of the page to go on from, if pages come oldest first
    ahead: int = 0  # turns that follow these, which were too large and are read each time

    def has_last(self, count: int) -> bool:
        """Whether the last `count` turns can be told without reading these offsets again."""
        return self.whole or len(self.turns) + self.ahead >= count

    @property
    def size(self) -> int:
        turns = sum(len(turn) + _TURN_OVERHEAD for turn in self.turns)
        return _ENTRY_OVERHEAD + len(self.cursor or "") + turns


def those_that_fit(newest_first: Iterable[bytes]) -> tuple[bytes, ...]:
    """The newest turns that one conversation may keep, oldest first."""
    kept, size = [], 0
    for turn in newest_first:
        size += len(turn) + _TURN_OVERHEAD
        if size > MAX_EACH:
            break
        kept.append(turn)
    return tuple(reversed(kept))


class Cache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, Settled] = OrderedDict()  # the longest unused first
        self._size = 0

    def get(self, conversation_id: str) -> Settled | None:
        with self._lock:
            return self._entries.get(conversation_id)

    def put(self, conversation_id: str, settled: Settled) -> None:
        size = settled.size
        with self._lock:
            self._forget(conversation_id)
            self._entries[conversation_id] = settled
            self._size += size
            while self._size > MAX_REMEMBERED:
                longest_unused = next(iter(self._entries))
                self._forget(longest_unused)

    def _forget(self, conversation_id: str) -> None:
        if conversation_id in self._entries:
            self._size -= self._entries.pop(conversation_id).size


_LEAST_TURNS = 50  # that are remembered of one conversation
_STREAMING_WITHIN = 100  # rows. An open reply further back is taken for abandoned.
_NOT_SEEN = math.inf  # as an offset, it lies after every row

_T = TypeVar("_T")
Fetch = Callable[[Optional[str]], HistoryPage]  # a page, by its cursor


class Past(NamedTuple):
    turns: list[Message]
    answered: bool


class _StartAgain(ProtocolError):
    """What was read or remembered so far is of no use."""


class _Order(enum.Enum):
    UNKNOWN = enum.auto()
    NEWEST_FIRST = enum.auto()
    OLDEST_FIRST = enum.auto()


class _PageStart(NamedTuple):
    offset: int  # the lowest on the page
    cursor: str | None  # that fetched the page


def all_rows(fetch: Fetch) -> list[Message]:
    """Every row since the last clear, oldest first."""

    def read() -> list[Message]:
        rows = {row["id"]: row for _, page in _pages(fetch) for row in page["messages"]}
        return sorted(rows.values(), key=_offset)

    return _again_if_cleared(read)


class History:
    """Remembers enough of each conversation to read only its end the next time."""

    def __init__(self) -> None:
        self._cache = Cache()
        self._order = _Order.UNKNOWN  # as the last walk of two pages or more found it
        self._shows_rows = True  # whether the last walk saw its row, and not just the answer

    def before(self, fetch: Fetch, conversation_id: str, row_id: str, limit: int) -> Past:
        """The last `limit` turns before a user's row, and whether anything answers that row."""
        new_walk = self._walks(row_id, keep=max(limit, _LEAST_TURNS))
        settled = self._cache.get(conversation_id)
        walk = None
        if settled and settled.has_last(limit):
            walk = self._go_on(fetch, new_walk(settled))
        if walk is None or not walk.has_last(limit):
            walk = self._from_scratch(fetch, partial(new_walk, Settled()))
        self._cache.put(conversation_id, walk.now_settled(limit))
        return Past(walk.last_turns(limit), walk.answered)

    def read_to_the_end(self, fetch: Fetch, conversation_id: str, row_id: str) -> None:
        """Fetch the pages with a user's row and all later rows, and few others."""
        new_walk = self._walks(row_id, keep=_LEAST_TURNS, to_end=True)
        settled = self._cache.get(conversation_id)
        walk = self._go_on(fetch, new_walk(settled)) if settled else None
        if walk is None or not walk.found_row:
            walk = self._from_scratch(fetch, partial(new_walk, Settled()))
        self._cache.put(conversation_id, walk.now_settled(0))

    def _walks(self, row_id: str, *, keep: int, to_end: bool = False) -> Callable[[Settled], _Walk]:
        known = partial(_Walk, order=self._order, expects_row=self._shows_rows)
        return partial(known, row_id=row_id, keep=keep, to_end=to_end)

    def _go_on(self, fetch: Fetch, walk: _Walk) -> _Walk | None:
        """Walk on from what is remembered. None if that is of no use."""
        try:
            return self._read(fetch, walk)
        except (_StartAgain, ApiError) as error:  # the cursor may have expired
            if error.transient:
                raise
            return None

    def _from_scratch(self, fetch: Fetch, new_walk: Callable[[], _Walk]) -> _Walk:
        return _again_if_cleared(lambda: self._read(fetch, new_walk()))

    def _read(self, fetch: Fetch, walk: _Walk) -> _Walk:
        for cursor, page in _pages(fetch, walk.settled.cursor, walk.settled.version):
            walk.add(cursor, page)
            if walk.is_done():
                break
        if walk.has_passed_the_row():
            raise _StartAgain("the row lies among what is remembered")
        if walk.order is not _Order.UNKNOWN:
            self._order = walk.order
        self._shows_rows = walk.saw_row
        return walk


class _Walk:
    """What one pass through the pages has found, on top of what was settled. It does no I/O."""

    def __init__(
        self,
        settled: Settled,
        *,
        order: _Order,
        expects_row: bool,
        row_id: str,
        keep: int,
        to_end: bool,
    ) -> None:
        self._expects_row = expects_row
        self.settled, self._row_id, self._keep = settled, row_id, keep
        self._version, self._to_end = settled.version, to_end
        self.order = _Order.OLDEST_FIRST if settled.cursor else order
        self._starts: list[_PageStart] = []  # of the pages that had rows, as they came
        self._has_more = True
        self._rows: dict[str, Message] = {}  # the new ones that are turns, or may become turns
        self._row_at = self._answer_at = _NOT_SEEN
        self._highest = settled.up_to
        self._dropped_turns = False

    # Taking pages in.

    def add(self, cursor: str | None, page: HistoryPage) -> None:
        self._version, self._has_more = _version(page), page["has_more"]
        if not page["messages"]:
            return
        self._learn_order(page)
        self._starts.append(_PageStart(_offset(page["messages"][0]), cursor))
        for row in page["messages"]:
            self._add_row(row)
        if self._cut <= self.settled.up_to:
            raise _StartAgain("the row lies before what is remembered")
        if self.order is _Order.OLDEST_FIRST:
            for row in self._new_turns()[: -self._keep]:  # a long walk holds only its end
                del self._rows[row["id"]]
                self._dropped_turns = True

    def _learn_order(self, page: HistoryPage) -> None:
        """Only two pages show it: `latest_offset` may be no more than the page's own last."""
        if self._starts:
            went_back = _offset(page["messages"][0]) < self._starts[0].offset
            self.order = _Order.NEWEST_FIRST if went_back else _Order.OLDEST_FIRST

    def _add_row(self, row: Message) -> None:
        offset = _offset(row)
        self._highest = max(self._highest, offset)
        if row["id"] == self._row_id:
            self._row_at = offset
        elif row.get("reply_to") == self._row_id and row.get("type") in _turns.ANSWERS:
            self._answer_at = min(self._answer_at, offset)
        elif offset > self.settled.up_to and (_turns.is_turn(row) or _is_streaming(row)):
            self._rows[row["id"]] = row

    # Knowing when to stop.

    def is_done(self) -> bool:
        if self.order is _Order.OLDEST_FIRST:
            return self.saw_row and self.answered and not self._to_end
        if self.order is _Order.NEWEST_FIRST and self.found_row:
            return self._met_settled() or len(self._new_turns()) >= self._keep
        return False

    def _met_settled(self) -> bool:
        """Whether no unread row is left between what was settled and what was read."""
        if self.order is not _Order.NEWEST_FIRST or not self._has_more:
            return True
        return self._starts[-1].offset <= self.settled.up_to + 1

    def _new_turns(self) -> list[Message]:
        cut = self._cut
        turns = [row for row in self._rows.values() if _offset(row) < cut and _turns.is_turn(row)]
        return sorted(turns, key=_offset)

    @property
    def _cut(self) -> int:
        """The offset of the row or its answer. While neither is seen, every row counts."""
        return int(min(self._row_at, self._answer_at, self._highest + 1))

    # The results.

    @property
    def found_row(self) -> bool:
        """Whether the row was seen, or its answer, where Cloud does not show the row itself."""
        return self.saw_row or (self.answered and not self._expects_row)

    @property
    def saw_row(self) -> bool:
        return self._row_at != _NOT_SEEN

    @property
    def answered(self) -> bool:
        return self._answer_at != _NOT_SEEN

    def has_passed_the_row(self) -> bool:
        """Whether the row may lie in what is settled, as it does after a walk for a later row."""
        if self.saw_row:
            return False
        if self._expects_row and not self.settled.whole:
            return True
        return any(decode(turn)["id"] == self._row_id for turn in self.settled.turns)

    def has_last(self, limit: int) -> bool:
        """False if the row lies among the turns that were counted on to follow the settled ones."""
        return not self.settled.ahead or self._is_whole() or len(self.last_turns(limit)) == limit

    def last_turns(self, limit: int) -> list[Message]:
        turns = [row for row in self._past() if _turns.is_turn(row)]
        return turns[-limit:] if limit else []

    def now_settled(self, limit: int) -> Settled:
        """If the last `limit` turns are too large to remember, it ends where they begin."""
        past, cut = self._past(), self._cut
        streaming = [_offset(row) for row in past if _is_streaming(row)]
        may_change = [offset for offset in streaming if offset >= cut - _STREAMING_WITHIN]
        up_to = min([cut, *may_change]) - 1
        turns = [row for row in past if _turns.is_turn(row) and _offset(row) <= up_to]
        kept, ahead = self._to_remember(turns), 0
        if len(kept) < len(wanted := turns[-limit:] if limit else []):
            up_to = max(_offset(wanted[0]) - 1, self.settled.up_to)
            ahead = sum(_offset(row) > up_to for row in turns)
            turns = turns[: len(turns) - ahead]
            kept = self._to_remember(turns)
        return Settled(
            version=self._version,
            up_to=up_to,
            turns=kept,
            whole=self._is_whole() and len(kept) == len(turns),
            cursor=self._cursor_for(up_to + 1),
            ahead=ahead,
        )

    def _to_remember(self, turns: list[Message]) -> tuple[bytes, ...]:
        return those_that_fit(encode(row) for row in reversed(turns[-self._keep :]))

    def _is_whole(self) -> bool:
        return self.settled.whole and not self._has_gap()

    def _past(self) -> list[Message]:
        """The rows before the cut and the replies to them, oldest first."""
        remembered = [] if self._has_gap() else [decode(turn) for turn in self.settled.turns]
        rows, cut = remembered + sorted(self._rows.values(), key=_offset), self._cut
        earlier = {row["id"] for row in rows if _offset(row) < cut}
        # Cloud may open the reply to an earlier prompt only after this one was sent.
        return [row for row in rows if row["id"] in earlier or _replies_to(row, earlier)]

    def _has_gap(self) -> bool:
        """Whether turns may be missing between the remembered ones and the new ones."""
        return self._dropped_turns or not self._met_settled()

    def _cursor_for(self, offset: int) -> str | None:
        """Where a later walk must begin in order to see this offset."""
        if self.order is _Order.NEWEST_FIRST:
            return None
        cursors = [start.cursor for start in self._starts if start.offset <= offset]
        return cursors[-1] if cursors else self.settled.cursor


def _pages(
    fetch: Fetch, cursor: str | None = None, version: object = None
) -> Iterator[tuple[str | None, HistoryPage]]:
    """Each page with the cursor that fetched it. Every request for history is made here."""
    seen = {cursor}
    while True:
        page = fetch(cursor)
        if version not in (None, _version(page)):
            raise _StartAgain("the conversation is being cleared while it is read")
        version = _version(page)
        yield cursor, page
        if not page["has_more"]:
            return
        cursor = str(page.get("next_cursor", ""))
        if not cursor or cursor in seen:
            raise ProtocolError("the history has more pages but no new cursor")
        seen.add(cursor)


def _again_if_cleared(read: Callable[[], _T]) -> _T:
    try:
        return read()
    except _StartAgain:
        return read()


def _replies_to(row: Message, ids: set[str]) -> bool:
    return row.get("type") == "agent_reply" and str(row.get("reply_to")) in ids


def _is_streaming(row: Message) -> bool:
    return row.get("state") == "streaming"


def _version(page: HistoryPage) -> object:
    return page.get("history_generation"), page.get("history_boundary_offset")


def _offset(row: Message) -> int:
    return int(row.get("offset", 0))
