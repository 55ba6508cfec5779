"""The console chat's terminal: the lines that are typed, and a reply as it grows."""

from __future__ import annotations

import contextlib
import importlib
import select
import signal
import sys
import threading
from typing import Any, Iterator

from ._escapes import (
    LATEST_LINES,
    LATEST_OUTPUT,
    MARK,
    as_text,
    clipped,
    has_undecoded_bytes,
    printable,
)
from ._host import interruptibly

if sys.platform == "win32":
    import msvcrt
else:
    import termios

INPUT: dict[str, Any] = {"encoding": "utf-8-sig", "errors": "surrogateescape"}
_PROMPT = "> "
_EOF = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
_MAX_LINE = 4_095  # bytes that a terminal keeps of a line, unless a line editor is reading


class Keyboard:
    def __init__(self) -> None:
        self._is_terminal = sys.stdin.isatty()
        self._input = sys.stdin
        if sys.platform == "win32" and not self._is_terminal:
            # Python aborts if it exits while another thread is reading sys.stdin itself.
            self._input = open(0, closefd=False, **INPUT)  # noqa: SIM115
        self._editor: Any = None
        if self._is_terminal and sys.stdout.isatty():
            with contextlib.suppress(ImportError):
                self._editor = importlib.import_module("readline")
        if self._editor and "libedit" not in self._editor.__doc__:
            self._editor.parse_and_bind("set enable-bracketed-paste on")  # a paste is one prompt
        if self._editor and sys.platform != "win32":
            signal.signal(signal.SIGURG, lambda *_: None)

    def wake(self) -> None:
        """Call it now and then: readline sleeps through a signal that came just before its wait."""
        if self._editor and sys.platform != "win32":
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

    def lines(self) -> Iterator[str]:
        if self._is_terminal:
            note(f"This is a local cloud, not the hosted one. /help lists commands; {_EOF} leaves.")
        with contextlib.suppress(EOFError):
            while True:
                may_be_cut = self._has_early_line() if self._editor else self._is_terminal
                line = input(_PROMPT) if self._editor else self._plain_line()
                if may_be_cut and len(line.encode(errors="replace")) == _MAX_LINE:
                    note("[not sent: the terminal has cut this long line short]")
                elif has_undecoded_bytes(line):
                    note("[not sent: this line is not UTF-8]")
                else:
                    yield line

    def forget_early_keys(self) -> None:
        """What was typed during a reply must not count as an answer to a question in it."""
        if not self._is_terminal:
            return
        if self._has_early_line():
            note("[not sent: what you typed before the reply had ended]")
        if sys.platform == "win32":
            while msvcrt.kbhit():
                msvcrt.getwch()
        else:
            termios.tcflush(sys.stdin, termios.TCIFLUSH)

    @contextlib.contextmanager
    def interrupted(self) -> Iterator[None]:
        """Make room for output while a line is being typed, and then show that line again."""
        if self._is_terminal:
            note("")
        yield
        if self._is_terminal:
            typed = self._editor.get_line_buffer() if self._editor else ""
            print(_PROMPT + typed, end="", file=sys.stderr, flush=True)

    def _has_early_line(self) -> bool:
        """Whether a line was entered while nothing was reading."""
        if sys.platform == "win32":
            return msvcrt.kbhit()
        return bool(select.select([sys.stdin], [], [], 0)[0])

    def _plain_line(self) -> str:
        if self._is_terminal:
            print(_PROMPT, end="", file=sys.stderr, flush=True)
            line = self._input.readline()
        else:
            line = interruptibly(self._input.readline)
        if not line:
            raise EOFError
        return line.rstrip("\r\n")


# The screen. A reply's text goes to stdout, and all else to stderr.


_SHOWN = 200  # characters of a tool's arguments, or of a result of one line
_FIRST_LINES, _LAST_LINES, _WIDTH = 160, 40, 400  # of a longer result


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


class Screen:
    def __init__(self) -> None:
        self.text = ""
        self.parts: list[Any] = []
        self._thinking = False  # a line of thinking is open on stderr
        self._shown: set[tuple[object, ...]] = set()  # agents repeat earlier forms of a part

    def show(self, text: str, parts: list[Any]) -> None:
        for index, part in enumerate(parts):
            before = self.parts[index] if index < len(self.parts) else {}
            if part["type"] == "thinking":
                self._think(part["text"][len(before.get("text", "")) :])
            elif part != before:
                self._show_part(index, part, before)
        if text != self.text:
            self._end_thinking()
            # A rewritten reply starts again on a new line.
            new = text[len(self.text) :] if text.startswith(self.text) else f"\n{text}"
            print(printable(new) if sys.stdout.isatty() else new, end="", flush=True)
        self.text, self.parts = text, parts

    def aside(self, line: str) -> None:
        self._break_line()
        note(line)

    def end(self) -> None:
        self._end_thinking()
        if not self.text.endswith("\n"):
            print(flush=True)

    def _show_part(self, index: int, part: Any, before: Any) -> None:
        more = _lines_of_result(part)
        line = _line(part, has_more=bool(more))
        if (index, line, *more) not in self._shown:
            self._shown.add((index, line, *more))
            self.aside(f"[updated {line}]" if before else f"[{line}]")
            self._quote(more)
        self._quote(_new_lines(_latest_output(before), _latest_output(part)))

    def _quote(self, lines: list[str]) -> None:
        if len(lines) > _FIRST_LINES + _LAST_LINES:
            lines = [*lines[:_FIRST_LINES], MARK, *lines[-_LAST_LINES:]]
        if lines:
            self.aside("\n".join(f"  | {clipped(line, _WIDTH)}" for line in lines))

    def _think(self, more: str) -> None:
        if more and not self._thinking:
            self._break_line()
            self._thinking, more = True, f"[thinking: {more}"
        print(printable(more), end="", file=sys.stderr, flush=True)

    def _end_thinking(self) -> None:
        if self._thinking:
            self._thinking = False
            note("]")

    def _break_line(self) -> None:
        if (
            not self._thinking
            and self.text
            and not self.text.endswith("\n")
            and sys.stdout.isatty()
        ):
            note("")
        self._end_thinking()


def _line(part: Any, *, has_more: bool) -> str:
    if part["type"] == "tool_use":
        arguments = part.get("arguments", "")
        if isinstance(arguments, dict):
            arguments = {name: each for name, each in arguments.items() if name != LATEST_OUTPUT}
        return f"tool: {part['name']} {_short(arguments)}".rstrip()
    if part["type"] == "tool_result":
        label = "tool failed" if part.get("is_error") else "result"
        return label if has_more else f"{label}: {_short(part['content'])}"
    if part["type"] == "file":
        return f"file: {part.get('name', part['url'])}, {part['mime_type']}; /save keeps it"
    return as_text(part)


def _lines_of_result(part: Any) -> list[str]:
    """A result's lines, if it has several. They may stand in a field, such as `stdout`."""
    content = part.get("content")
    if isinstance(content, dict):
        named = ((name, as_text(each).strip("\n")) for name, each in content.items())
        texts = [f"{name}:\n{text}" if "\n" in text else f"{name}: {text}" for name, text in named]
    else:
        texts = [as_text(content).strip("\n")]
    return "\n".join(texts).split("\n") if any("\n" in text for text in texts) else []


def _latest_output(part: Any) -> list[str]:
    arguments = part.get("arguments")
    text = arguments.get(LATEST_OUTPUT) if isinstance(arguments, dict) else None
    return str(text).split("\n") if text else []


def _new_lines(before: list[str], now: list[str]) -> list[str]:
    """Both are the last lines of one output, so they may overlap. The very last may have grown."""
    for known in (before, before[:-1]):
        for start in range(len(known)):
            if known[start:] == now[: len(known) - start]:
                return now[len(known) - start :]
    return [MARK, *now] if len(now) == LATEST_LINES else now


def _short(value: Any) -> str:
    text = " ".join(as_text(value).split())
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}…"
