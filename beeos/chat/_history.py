"""Reading a conversation's history page by page.

A conversation is a list of rows, each with a rising offset. Some rows are turns: what the user
said, and the agent's finished replies, unless they are empty. The question is always "which turns
came before this row, and does anything answer it?" The place where "before" ends is called the cut.
It is the row itself, or its answer where Cloud hides the row.

Cloud does not say in which order its pages come, so the first walk through two of them finds out.

- Newest first, a walk goes back past the cut until it has enough turns.
- Oldest first, it goes forward until it has seen the answer. So that it need not begin at the very
  start, a conversation has a bookmark: the cursors of the last pages before its latest cut.

No row is remembered, and a bookmark is only a hint. If the walk from there does not give the whole
answer, or the conversation was cleared, another begins at the start.

Any thread may call. The lock guards the bookmarks, and is never held during a request.
"""

from __future__ import annotations

import math
import threading
from typing import Callable, Iterator, NamedTuple, Optional, TypeVar

from ..errors import ApiError, ProtocolError
from ..wire import _turns
from ..wire._types import HistoryPage, Message

_MAX_BOOKMARKS, _MAX_PAGES = 2_048, 16  # conversations, and the pages that each bookmark has

_T = TypeVar("_T")
Fetch = Callable[[Optional[str]], HistoryPage]  # a page, by its cursor


class _StartAgain(ProtocolError):
    """What was read or remembered so far is of no use."""


class _Page(NamedTuple):
    cursor: str | None  # that fetched it
    turns: int  # how many it has before the cut


class _Bookmark(NamedTuple):
    version: object  # of the conversation
    pages: list[_Page]
    hides_rows: bool  # the last answer that was found there had no row before it


def all_rows(fetch: Fetch) -> list[Message]:
    """Every row since the last clear, oldest first."""

    def read() -> list[Message]:
        rows = {row["id"]: row for _, page in _pages(fetch) for row in page["messages"]}
        return sorted(rows.values(), key=_offset)

    return _again_if_cleared(read)


class Walk:
    """What one pass through the pages has found out about a row. It does no I/O."""

    def __init__(
        self, row_id: str, limit: int, is_newest_first: bool | None, hides_rows: bool
    ) -> None:
        self._row_id, self._limit, self.is_newest_first = row_id, limit, is_newest_first
        self.hides_rows = hides_rows
        self.row: Message | None = None
        self.answered = False
        self.version: tuple[object, ...] = ()
        self.pages: list[_Page] = []  # those that reach up to the cut
        self._cut = math.inf  # while neither the row nor its answer is seen, every row counts
        self._first_offset: int | None = None
        self._turns: list[Message] = []
        self._count = 0  # of those before the cut

    @property
    def is_whole(self) -> bool:
        """Whether older rows could change nothing."""
        has_found_cut = self.row is not None or (self.answered and self.hides_rows)
        return has_found_cut and self._count >= self._limit

    @property
    def may_be_cleared(self) -> bool:
        """Whether a clear would explain why the row is not there."""
        return self.row is None and any(each not in (None, "0") for each in self.version)

    def add(self, cursor: str | None, page: HistoryPage) -> None:
        rows, self.version = page["messages"], _version(page)
        if not rows:
            return
        # Only two pages show their order: `latest_offset` may be no more than a page's own last.
        if self._first_offset is None:
            self._first_offset = _offset(rows[0])
        else:
            self.is_newest_first = _offset(rows[0]) < self._first_offset
        for row in rows:
            if row["id"] == self._row_id:
                self.row = row
            elif row.get("reply_to") == self._row_id and row.get("type") in _turns.ANSWERS:
                self.answered = True
            else:
                continue
            self._cut = min(self._cut, _offset(row))
            if self.is_newest_first:
                self._count = 0  # the pages so far lie after the cut
        turns = [row for row in rows if _turns.is_turn(row)]
        self._turns += turns if self._limit else []
        if _offset(rows[0]) <= self._cut:
            self.pages.append(_Page(cursor, sum(_offset(row) < self._cut for row in turns)))
            self._count += self.pages[-1].turns
        if self._cut == math.inf and self.is_newest_first is False:
            del self._turns[: -self._limit]  # a long walk holds only its end

    def last_turns(self) -> list[Message]:
        """Oldest first."""
        turns = {row["id"]: row for row in sorted(self._turns, key=_offset)}.values()
        earlier = {row["id"] for row in turns if _offset(row) < self._cut}
        # Cloud may open the reply to an earlier prompt only after this one was sent.
        past = [row for row in turns if row["id"] in earlier or _replies_to(row, earlier)]
        return past[-self._limit :]


class History:
    """Remembers enough of each conversation to read only its end the next time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bookmarks: dict[str, _Bookmark] = {}  # the longest unused comes first
        self._is_newest_first: bool | None = None  # as the last walk of two pages or more found it

    def read(
        self, fetch: Fetch, conversation_id: str, row_id: str, limit: int, *, to_end: bool = False
    ) -> Walk:
        """Find a user's row, its answer and `limit` turns. `to_end` fetches all later rows too."""

        def walk_from(cursor: str | None = None, version: object = None) -> Walk:
            walk = Walk(row_id, limit, self._is_newest_first, known.hides_rows)
            for at, page in _pages(fetch, cursor, version):
                walk.add(at, page)
                if walk.is_newest_first and walk.is_whole:
                    break
                if walk.is_newest_first is False and walk.answered and not to_end:
                    break
            return walk

        with self._lock:
            known = self._bookmarks.get(conversation_id, _Bookmark(None, [], False))
        for skipped in _pages_to_skip(known.pages, limit):
            try:
                walk = walk_from(known.pages[skipped].cursor, known.version)
            except (_StartAgain, ApiError) as error:  # the cursor may have expired
                if error.transient:
                    raise
                break
            if walk.is_whole:
                self._learn(conversation_id, walk, known.pages[:skipped])
                return walk
        walk = _again_if_cleared(walk_from)
        self._learn(conversation_id, walk, [])
        return walk

    def _learn(self, conversation_id: str, walk: Walk, skipped: list[_Page]) -> None:
        if walk.is_newest_first is not None:
            self._is_newest_first = walk.is_newest_first
        hides_rows = walk.row is None and (walk.answered or walk.hides_rows)
        passed = [] if walk.is_newest_first else skipped + walk.pages
        pages = [page for page in passed if page.cursor][-_MAX_PAGES:]
        with self._lock:
            self._bookmarks.pop(conversation_id, None)
            if pages or hides_rows:
                self._bookmarks[conversation_id] = _Bookmark(walk.version, pages, hides_rows)
            if len(self._bookmarks) > _MAX_BOOKMARKS:
                del self._bookmarks[next(iter(self._bookmarks))]


def _pages_to_skip(pages: list[_Page], limit: int) -> list[int]:
    """So many that the rest still hold `limit` turns. Then one less, for a row that is older."""
    for index in reversed(range(len(pages))):
        limit -= pages[index].turns
        if limit <= 0:
            return [index, index - 1] if index else [index]
    return []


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


def _version(page: HistoryPage) -> tuple[object, ...]:
    return page.get("history_generation"), page.get("history_boundary_offset")


def _offset(row: Message) -> int:
    return int(row.get("offset", 0))
