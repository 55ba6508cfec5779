"""Asking the chat's user whether a tool may run, reading the answer, and keeping an `always`."""

from __future__ import annotations

import enum
import re
import threading
import unicodedata
from collections import deque

from beeos import BeeOSError, Prompt, parse_time

from ._connection import log

MAX_CONVERSATIONS, MAX_CALLS = 2_000, 200  # whose `always` is kept, and calls for each
_MAX_SHOWN = 60_000  # characters
_FENCE = re.compile(r"( {0,3})(`{3,}(?=[^`]*$)|~{3,})")
_HTML_SPANS = (("<!--", "-->"), ("<![cdata[", "]]>"), ("<?", "?>"))
_HIDING_ELEMENTS = ("script", "style", "textarea", "template", "pre", "details", "div", "span")


class Answer(enum.Enum):
    YES = enum.auto()
    ALWAYS = enum.auto()
    NO = enum.auto()
    NONE = enum.auto()  # the message is about something else, or was sent before the question


_ANSWERS = {"y": Answer.YES, "a": Answer.ALWAYS, "n": Answer.NO}


class Consents:
    """The fingerprints of the calls that were answered with `always`. Past a limit, the oldest go.

    They outlast their session, so each conversation's are tied to one generation of its history.
    `_lock` guards the map, and a conversation's own are used by the worker that holds its session.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[str, tuple[str | None, deque[bytes]]] = {}

    def of(self, conversation_id: str, generation: str | None) -> deque[bytes]:
        with self._lock:
            kept = self._kept.pop(conversation_id, None)
            if not kept or kept[0] != generation:
                kept = generation, deque(maxlen=MAX_CALLS)
            self._kept[conversation_id] = kept
            if len(self._kept) > MAX_CONVERSATIONS:
                del self._kept[next(iter(self._kept))]
            return kept[1]

    def forget(self, conversation_id: str) -> None:
        with self._lock:
            self._kept.pop(conversation_id, None)


def ask(prompt: Prompt, proposal: str) -> float | None:
    """End the reply with the question. Gives when it was shown, on Cloud's clock, if Cloud says."""
    prompt.reply.write(_question(prompt.reply.text, proposal))
    prompt.reply.complete()
    return _time_of(prompt, prompt.reply.id, "updated_at")


def read_answer(prompt: Prompt, shown_at: float | None) -> Answer:
    word = re.fullmatch(r"\s*(yes|y|always|no|n)[\s.,;:!…。！]*", prompt.text, re.I)
    if not word or prompt.attachments:
        return Answer.NONE
    sent_at = _time_of(prompt, prompt.params["taskRequestMessageId"], "created_at")
    if shown_at is None or sent_at is None:
        log.warning("Cloud does not tell whether the answer came after the question")
        return Answer.NONE
    if sent_at <= shown_at:
        return Answer.NONE
    return _ANSWERS[word[1][0].lower()]


def _question(said: str, proposal: str) -> str:
    """The agent's words stand in a code block that they cannot close, with nothing hidden."""
    shown = "".join(map(_visible, proposal[:_MAX_SHOWN]))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", shown))])
    quoted = "\n".join(f"| {line}" for line in shown.split("\n"))
    cut = len(proposal) - _MAX_SHOWN
    warning = f"It is too long: at least {cut} more characters are not shown.\n\n" * (cut > 0)
    lead = f"{_closing(said)}\n\n" if said else ""
    return (
        f"{lead}The agent asks to do this:\n\n{fence}\n{quoted}\n{fence}\n\n"
        f"{warning}Allow it once, or always in this conversation? Answer yes, always or no."
    )


def _closing(text: str) -> str:
    """What ends the code block and the HTML that the agent's own text has left open."""
    prose, indent, opened = [], "", ""
    for line in re.split(r"\r\n?|\n", text):
        fence = _FENCE.match(line)
        if opened:
            if fence and fence[2].startswith(opened) and not line[fence.end() :].strip():
                opened = ""
        elif fence:
            indent, opened = fence.groups()
        else:
            prose.append(line)
    ends = [indent + opened] if opened else []
    return "".join(f"\n{end}" for end in ends + _html_ends("\n".join(prose).lower()))


def _html_ends(prose: str) -> list[str]:
    """In an open comment or element, the question would be hidden."""
    ends = [end for start, end in _HTML_SPANS if prose.rfind(start) > prose.rfind(end)]
    for name in _HIDING_ELEMENTS:
        unclosed = len(re.findall(rf"<{name}\b", prose)) - prose.count(f"</{name}>")
        if unclosed > 0:
            ends.append(f"</{name}>" * unclosed)
    return ends


def _visible(character: str) -> str:
    is_hidden = unicodedata.category(character) in ("Cc", "Cf", "Zl", "Zp")
    return ascii(character)[1:-1] if is_hidden and character not in "\n\t" else character


def _time_of(prompt: Prompt, message_id: str, field: str) -> float | None:
    try:
        return parse_time(dict(prompt.chat.get(prompt.conversation_id, message_id)).get(field))
    except BeeOSError as error:
        log.warning("the time of message %r cannot be read: %s", message_id, error)
        return None
