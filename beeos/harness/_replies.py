"""Opening, taking over and ending the replies of one operation, under its ticket."""

from __future__ import annotations

from functools import partial

from .. import chat
from .._net.scope import Scope
from .._runtime.face import core_of
from ..chat._row import read_row
from ..chat._stream import Stream
from ..errors import BeeOSError
from ..wire._types import JsonObject, Message
from ._link import Link


def open_reply(link: Link, ids: tuple[str, str], row: Message | None = None) -> chat.Reply:
    """With no `row`, the reply is taken to have no text yet."""
    scope = Scope(link.ticket, link.ticket.lost, link.retry, detect_proxies=True)
    return chat.Reply(chat.Client(link.services.transport, scope), *ids, row)


def read_reply(link: Link, ids: tuple[str, str], *, last_try: bool = False) -> chat.Reply:
    """The reply with what Cloud holds of it."""
    row = None
    with link.optional("reading the reply", even_temporary=last_try):
        row = link.persist(partial(read_row, core_of(link.chat), *ids))
    return open_reply(link, ids, row)


def take_over(link: Link, ids: tuple[str, str], snapshot: JsonObject, *, last_try: bool) -> Stream:
    """A sealed stream, from the snapshot of one that can no longer send."""
    stream = core_of(read_reply(link, ids, last_try=last_try))
    stream.restore(snapshot)
    return stream


def end_reply(link: Link, stream: Stream, *, last_try: bool) -> str | None:
    """Send a sealed stream's ending. Says why, if the reply is left open for good."""
    try:
        stream.deliver(last_try=last_try)
    except BeeOSError as error:
        if not stream.ended:
            raise
        link.log.warning("Cloud refused the reply's content: %s", error)
    cause = stream.left_open
    return f"reply {stream.ids[1]} is left open ({cause})" if cause else None
