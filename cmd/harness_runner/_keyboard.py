"""The lines that are typed into the console chat, with editing and recall where Python has them."""

from __future__ import annotations

import contextlib
import importlib
import select
import signal
import sys
import threading
from typing import Any, Iterator

from ._escapes import has_undecoded_bytes
from ._lifetime import interruptibly
from ._screen import note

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
