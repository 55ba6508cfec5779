"""Reading a conversation's history, whichever way Cloud orders its pages. Any thread may call."""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from typing import Callable, Iterator, NamedTuple, Optional, TypeVar

from ..errors import ApiError, ProtocolError
from ..wire import _turns
from ..wire._json import decode, encode
from ..wire._types import HistoryPage, Message

MAX_REMEMBERED = 8 << 20  # bytes, for all conversations together
_LEAST_TURNS = 50  # that are remembered of one conversation
_STREAMING_WITHIN = 100  # rows. An open reply further back is taken for abandoned.

_T = TypeVar("_T")
Fetch = Callable[[Optional[str]], HistoryPage]  # a page, by its cursor


class _Cleared(ProtocolError):
    """The conversation was cleared between two pages."""


class _Known(NamedTuple):
    """The newest turns up to an offset, below which no row will change."""

    version: object = None
    turns: tuple[bytes, ...] = ()  # rows as JSON, oldest first
    up_to: int = -1
    whole: bool = True  # there is no earlier turn
    cursor: str | None = None  # of the page after them, if pages come oldest first

    @property
    def size(self) -> int:
        return 512 + len(self.cursor or "") + sum(len(turn) + 64 for turn in self.turns)


class Past(NamedTuple):
    turns: list[Message]
    answered: bool


def all_rows(fetch: Fetch) -> list[Message]:
    def read() -> list[Message]:
        rows = {row["id"]: row for _, page in _pages(fetch, None, None) for row in page["messages"]}
        return sorted(rows.values(), key=_offset)

    return _twice(read)


class History:
    """Remembers enough of each conversation to read only its end the next time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards the two below
        self._known: OrderedDict[str, _Known] = OrderedDict()  # the least recently used first
        self._size = 0

    def before(self, fetch: Fetch, conversation_id: str, row_id: str, limit: int) -> Past:
        """The last `limit` turns before a user's row, and whether anything answers that row."""
        known = self._known.get(conversation_id)
        found = None
        if known and (known.whole or len(known.turns) >= limit):
            try:
                found = _read_back(fetch, known, row_id, limit)
            except (_Cleared, ApiError) as error:  # the cursor may have expired
                if error.transient:
                    raise
        past, known = found or _twice(lambda: _read_back(fetch, _Known(), row_id, limit))
        with self._lock:
            before = self._known.pop(conversation_id, None)
            self._known[conversation_id] = known
            self._size += known.size - (before.size if before else 0)
            while self._size > MAX_REMEMBERED:
                self._size -= self._known.popitem(last=False)[1].size
        return past


def _read_back(fetch: Fetch, known: _Known, row_id: str, limit: int) -> tuple[Past, _Known]:
    keep = max(limit, _LEAST_TURNS)
    rows: dict[str, Message] = {}  # those that are turns, or may become turns
    starts: list[tuple[int, str | None]] = []  # each page's lowest offset, and its cursor
    own = answer = math.inf  # the offsets of the row, and of what answers it
    newest_first, whole, highest = False, known.whole, known.up_to
    for cursor, page in _pages(fetch, known.cursor, known.version):
        version, offsets = _version(page), [_offset(row) for row in page["messages"]]
        for row, offset in zip(page["messages"], offsets):
            if row["id"] == row_id:
                own = offset
            elif row.get("reply_to") == row_id and row.get("type") in _turns.ANSWERS:
                answer = min(answer, offset)
            elif offset > known.up_to and (_turns.role(row) or row.get("state") == "streaming"):
                rows[row["id"]] = row
        if offsets:
            at_the_top = page["has_more"] and str(offsets[-1]) == page.get("latest_offset")
            newest_first |= (at_the_top and not cursor) or bool(
                starts and offsets[0] < starts[-1][0]
            )
            starts.append((offsets[0], cursor))
            highest = max(highest, offsets[-1])
        if min(own, answer) <= known.up_to:  # an earlier row than last time, so start afresh
            raise _Cleared("the row lies before what is remembered")
        cut = min(own, answer)
        earlier = sorted((row for row in rows.values() if _offset(row) < cut), key=_offset)
        turns = [row for row in earlier if _turns.role(row)]
        if newest_first and cut < math.inf:
            if offsets and offsets[0] <= known.up_to + 1:
                break
            if len(turns) >= keep and page["has_more"]:
                known, whole = _Known(), False
                break
        elif not newest_first:
            for row in turns[:-keep] if len(starts) > 1 else ():  # a long walk holds only its end
                del rows[row["id"]]
                known, whole = known._replace(turns=()), False
            if max(own, answer) < math.inf and (len(starts) > 1 or cursor or not page["has_more"]):
                break

    cut = min(own, answer, highest + 1)
    ordered = [*map(decode, known.turns), *sorted(rows.values(), key=_offset)]
    asked = {row["id"] for row in ordered if _offset(row) < cut}
    # Cloud may open the reply to an earlier prompt only after this one was sent.
    past = [r for r in ordered if _offset(r) < cut or _replies_to(r, asked)]
    open_since = [_offset(row) for row in past if row.get("state") == "streaming"]
    up_to = int(min([cut, *(at for at in open_since if at >= cut - _STREAMING_WITHIN)])) - 1
    settled = [encode(row) for row in past if _turns.role(row) and _offset(row) <= up_to]
    resume = [at for lowest, at in starts if lowest <= up_to + 1 and not newest_first]
    turns = [row for row in past if _turns.role(row)]
    return Past(turns[-limit:] if limit else [], answer < math.inf), _Known(
        version,
        tuple(settled[-keep:]),
        up_to,
        whole and len(settled) <= keep,
        resume[-1] if resume else known.cursor,
    )


def _replies_to(row: Message, asked: set[str]) -> bool:
    return row.get("type") == "agent_reply" and str(row.get("reply_to")) in asked


def _pages(
    fetch: Fetch, cursor: str | None, version: object
) -> Iterator[tuple[str | None, HistoryPage]]:
    """Each page with the cursor that fetched it."""
    seen = {cursor}
    while True:
        page = fetch(cursor)
        if version not in (None, _version(page)):
            raise _Cleared("the conversation is being cleared while it is read")
        version = _version(page)
        yield cursor, page
        if not page["has_more"]:
            return
        cursor = str(page.get("next_cursor", ""))
        if not cursor or cursor in seen:
            raise ProtocolError("the history has more pages but no new cursor")
        seen.add(cursor)


def _twice(read: Callable[[], _T]) -> _T:
    try:
        return read()
    except _Cleared:
        return read()


def _version(page: HistoryPage) -> object:
    return page.get("history_generation"), page.get("history_boundary_offset")


def _offset(row: Message) -> int:
    return int(row.get("offset", 0))
