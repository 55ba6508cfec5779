"""One process on one pseudo-terminal. A thread drains its output, so a paste cannot deadlock."""

from __future__ import annotations

import codecs
import contextlib
import fcntl
import os
import selectors
import signal
import struct
import subprocess
import termios
import threading
from functools import partial
from typing import Callable

from .._process import child_environment, end_session
from .._threads import join, spawn
from ..errors import BeeOSError, LimitError

_ROWS, _COLUMNS = 24, 80  # the bridge's resize frames are unpublished


class Pty:
    def __init__(self, command: list[str], send: Callable[[str], None]) -> None:
        self._send = send
        self._closing = threading.Event()
        self._writing = threading.Lock()  # keeps the descriptors open under a write
        with contextlib.ExitStack() as opened:
            self._closed_pipe, self._closer = os.pipe()  # readable once `close` is called
            opened.callback(os.close, self._closed_pipe)
            opened.callback(os.close, self._closer)
            self._master, slave = os.openpty()
            opened.callback(os.close, self._master)
            with open(slave, "r+b", buffering=0) as tty:
                fcntl.ioctl(tty, termios.TIOCSWINSZ, struct.pack("4H", _ROWS, _COLUMNS, 0, 0))
                self._child = subprocess.Popen(
                    command,
                    stdin=tty,
                    stdout=tty,
                    stderr=tty,
                    env={"TERM": "xterm-256color", **child_environment()},
                    start_new_session=True,
                    # Its controlling terminal, for Ctrl-C and jobs. One C call, so safe in a fork.
                    preexec_fn=partial(fcntl.ioctl, 0, termios.TIOCSCTTY, 0),
                )
            os.set_blocking(self._master, False)
            self._opened = opened.pop_all()
        self._reader = spawn("pty-output", self._drain)

    @property
    def over(self) -> bool:
        return not self._reader.is_alive() or self._child.poll() is not None

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        with self._writing, contextlib.suppress(OSError):  # the process has gone
            while rest and self._ready(selectors.EVENT_WRITE) and self._reader.is_alive():
                with contextlib.suppress(BlockingIOError):
                    rest = rest[os.write(self._master, rest) :]

    def close(self) -> None:
        self._closing.set()
        os.write(self._closer, b"!")
        join(self._reader, 1)
        with self._writing:
            self._opened.close()
        if self._reader.is_alive():  # it waits for room in the socket's queue
            end_session(self._child, signal.SIGHUP, grace=0.5)

    def _drain(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with contextlib.suppress(OSError, BeeOSError):  # EIO and EBADF are final, like EOF
            while self._ready(selectors.EVENT_READ):
                with contextlib.suppress(BlockingIOError):
                    data = os.read(self._master, 65_536)
                    if not data:
                        break
                    self._forward(decoder.decode(data))
        end_session(self._child, signal.SIGHUP, grace=0.5)

    def _forward(self, text: str) -> None:
        while text:
            try:
                self._send(text)
                return
            except LimitError:  # the process waits for the network, as on any terminal
                if self._closing.wait(0.5):
                    return

    def _ready(self, event: int) -> bool:
        if not self._closing.is_set():
            with selectors.DefaultSelector() as selector:
                selector.register(self._master, event)
                selector.register(self._closed_pipe, selectors.EVENT_READ)
                selector.select()
        return not self._closing.is_set()
