"""One process on one pseudo-terminal.

One `pty` thread reads its output and writes the input that it could not take at once, so a long
paste cannot deadlock. That thread also calls `on_output` and `on_exit`, with no lock held. Any
thread may write, resize or close.
`_changed` guards the input that waits, `_closing`, and the descriptors against use once closed.
"""

from __future__ import annotations

import codecs
import contextlib
import fcntl
import math
import os
import selectors
import signal
import struct
import subprocess
import termios
import threading
from typing import Callable

from .._runtime.host import steady
from .._runtime.threads import join, spawn
from ..errors import BeeOSError, LimitError
from ..process import child_environment, end_session

_IUTF8 = 0x4000  # on Linux and macOS; older Pythons do not name it
_MAX_INPUT = 1 << 20
_MAX_BUFFERED = 1 << 17  # more output than the kernel holds for a terminal
_CHECK_EVERY = 1.0  # for a process that has ended while one of its jobs keeps the terminal open


def _take_terminal() -> None:
    """In the child: make the terminal its controlling one, so that Ctrl-C and jobs work."""
    # Not Popen's `start_new_session`, which gevent applies only after this function.
    os.setsid()
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    # nohup and a script's `&` ignore some of these, which every program here would inherit.
    for name in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGTSTP", "SIGTTIN", "SIGTTOU"):
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _erase_whole_characters(tty: int) -> None:
    modes = termios.tcgetattr(tty)
    modes[0] |= _IUTF8
    termios.tcsetattr(tty, termios.TCSANOW, modes)


def _environment() -> dict[str, str]:
    """The terminal speaks UTF-8, which a shell that edits its own line learns from the locale."""
    env = {"TERM": "xterm-256color", **child_environment()}
    if "utf" not in (env.get("LC_ALL") or env.get("LC_CTYPE") or env.get("LANG", "")).lower():
        env["LC_CTYPE"] = "C.UTF-8"
        if overall := env.pop("LC_ALL", None):  # which would override that
            env["LANG"] = overall
    return env


class Pty:
    """`on_output(text)` may raise LimitError to be called again. `on_exit(code)` comes last."""

    def __init__(
        self,
        command: list[str],
        size: tuple[int, int],
        on_output: Callable[[str], None],
        on_exit: Callable[[int | None], None],
    ) -> None:
        self._on_output, self._on_exit = on_output, on_exit
        self._changed = threading.Condition()
        self._input = bytearray()
        self._closing = False
        with contextlib.ExitStack() as opened:
            self._wakeups, self._waker = os.pipe()
            opened.callback(os.close, self._wakeups)
            opened.callback(os.close, self._waker)
            self._master, slave = os.openpty()
            opened.callback(os.close, self._master)
            with open(slave, "r+b", buffering=0) as tty:
                self.resize(size)
                _erase_whole_characters(slave)
                self._child = subprocess.Popen(
                    command,
                    stdin=tty,
                    stdout=tty,
                    stderr=tty,
                    env=_environment(),
                    preexec_fn=_take_terminal,
                )
            os.set_blocking(self._master, False)
            os.set_blocking(self._waker, False)
            self._opened = opened.pop_all()
        self._thread = spawn("pty", self._serve)

    @property
    def over(self) -> bool:
        return self._closing or self._child.poll() is not None

    def write(self, data: bytes, *, wait: bool) -> bool:
        """False if the process has too much input that it has not read, and we may not `wait`."""
        with self._changed:
            while len(self._input) > _MAX_INPUT and not self._closing:
                if not wait:
                    return False
                self._changed.wait()
            self._input += data
            with contextlib.suppress(OSError):  # the `pty` thread meets the same error
                self._pass_input()  # a Ctrl-C must not wait while that thread waits for the network
            self._wake()
            return True

    def resize(self, size: tuple[int, int]) -> None:
        columns, rows = size
        with self._changed:
            if not self._closing:
                fcntl.ioctl(
                    self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0)
                )

    def close(self) -> None:
        with self._changed:
            self._wake()
            self._closing = True
            self._changed.notify_all()
        join(self._thread, 2)
        if self._thread.is_alive():  # it waits for room in the socket's queue
            end_session(self._child, signal.SIGHUP, grace=0.5)

    def _pass_input(self) -> None:
        with self._changed, contextlib.suppress(BlockingIOError):
            if self._input and not self._closing:
                written = os.write(self._master, self._input[:65_536])
                del self._input[:written]
                self._changed.notify_all()

    def _wake(self) -> None:
        if not self._closing:
            with contextlib.suppress(BlockingIOError):
                os.write(self._waker, b"!")

    def _serve(self) -> None:
        with contextlib.suppress(OSError, BeeOSError):  # EIO and EBADF are final, like EOF
            self._pump()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(0 if self._closing else 0.2)  # its own exit code may be on its way
        with self._changed:
            self._closing = True
            self._opened.close()
            self._changed.notify_all()
        end_session(self._child, signal.SIGHUP, grace=0.5)
        self._on_exit(self._child.returncode)

    def _pump(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        leave_at, owed = math.inf, _MAX_BUFFERED  # these count down once the process has ended
        with selectors.DefaultSelector() as selector:
            selector.register(self._wakeups, selectors.EVENT_READ)
            selector.register(self._master, selectors.EVENT_READ)
            while not self._closing:
                self._pass_input()
                writing = selectors.EVENT_WRITE if self._input else 0
                selector.modify(self._master, selectors.EVENT_READ | writing)
                if leave_at == math.inf and self.over:
                    leave_at = steady() + _CHECK_EVERY
                ready = selector.select(max(0, min(_CHECK_EVERY, leave_at - steady())))
                if steady() >= leave_at and (not ready or owed <= 0):
                    return  # its own output has left, and a job's must not keep it open
                for key, events in ready:
                    if events & selectors.EVENT_READ:
                        with contextlib.suppress(BlockingIOError):
                            data = os.read(key.fd, 65_536)
                            if not data:
                                return
                            if key.fd == self._master:
                                self._forward(decoder.decode(data))
                                if leave_at < math.inf:
                                    owed -= len(data)

    def _forward(self, text: str) -> None:
        while text and not self._closing:
            try:
                return self._on_output(text)
            except LimitError:  # the process waits for the network, as on any terminal
                self._pass_input()
                with self._changed:
                    self._changed.wait(0.05)
        return None
