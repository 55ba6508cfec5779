"""A child in a session of its own, whose three pipes are served by one selector."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import subprocess
import threading
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

from beeos import process

from ._errors import Errors

_CHECK_EVERY = 0.1  # neither an Event nor an exit can be selected on
_PIPE_SIZE = 1 << 20  # the most that a pipe holds


class Child:
    """One thread reads `output` and then calls `end`. Any thread may send."""

    def __init__(
        self, command: list[str], variables: Mapping[str, str], log: Callable[[str], object]
    ) -> None:
        self._process: Any = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**process.child_environment(), **variables},
            start_new_session=True,
        )
        self._pipes: list[Any] = [self._process.stdin, self._process.stdout, self._process.stderr]
        for pipe in self._pipes:
            os.set_blocking(pipe.fileno(), False)
        self._own_input = f"pipe:[{os.fstat(self._pipes[0].fileno()).st_ino}]"
        self._readable = self._pipes[1:]  # those that it has not closed
        self.errors = Errors(log)
        self._lock = threading.Lock()  # guards stdin and the two below
        self.unsent = bytearray()
        self._last_sent = False

    def send(self, data: bytes, *, last: bool = False) -> None:
        """Queue input without waiting. After the `last`, the child sees the end of its input."""
        with self._lock:
            self.unsent += data
            self._last_sent |= last
            stdin = self._process.stdin
            try:
                while self.unsent and not stdin.closed:
                    del self.unsent[: os.write(stdin.fileno(), self.unsent[:65_536])]
            except BlockingIOError:
                return
            except BrokenPipeError:
                self._last_sent = True
            self.unsent.clear()
            if self._last_sent:
                stdin.close()

    def output(self, stop: threading.Event) -> Iterator[bytes]:
        """What it writes to stdout, until it exits or `stop` is set. b"" means stdout is closed."""
        stdin, readable = self._process.stdin, self._readable
        while not stop.is_set():
            # After the exit, one read takes all that it wrote. Its jobs may write on for ever.
            exited = self._process.poll() is not None
            with self._lock:
                input_fd = stdin.fileno() if self.unsent and not stdin.closed else None
            if not (readable or input_fd or exited):
                self.wait(_CHECK_EVERY)
                continue
            for pipe in _ready(readable, input_fd, 0 if exited else _CHECK_EVERY):
                if pipe == input_fd:
                    self.send(b"")
                elif (data := self._read(pipe, _PIPE_SIZE if exited else 65_536)) is not None:
                    yield data
            if exited:
                return

    def later_output(self, timeout: float) -> bytes | None:
        """After `output`, what its jobs write. b"" means that stdout is closed, None not yet."""
        if self._process.stdout not in self._readable:
            return b""
        pieces = [self._read(pipe, 65_536) for pipe in _ready(self._readable, None, timeout)]
        return next((piece for piece in pieces if piece is not None), None)

    def has_filter(self) -> bool:
        """Whether one of its jobs reads a pipe that none writes any more, and so will soon end.

        Only Linux shows that.
        """
        inputs, outputs = set(), {self._own_input}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.getsid(int(folder.name)) == self._process.pid:
                    inputs.add(os.readlink(folder / "fd/0"))
                    outputs.add(os.readlink(folder / "fd/1"))
        return any(name.startswith("pipe:") for name in inputs - outputs)

    def _read(self, pipe: Any, size: int) -> bytes | None:
        """Gives stdout's bytes, and logs stderr's."""
        data = os.read(pipe.fileno(), size)
        if not data:
            self._readable.remove(pipe)
        if pipe is self._process.stdout:
            return data
        self.errors.feed(data)
        return None

    def wait(self, timeout: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)

    def end(self) -> int:
        """End it with all its jobs, and give its exit status."""
        process.end_session(self._process, signal.SIGTERM, grace=1)
        self.errors.feed((self._process.stderr.read(_PIPE_SIZE) or b"") + b"\n")
        with self._lock:
            for pipe in self._pipes:
                pipe.close()
        return int(self._process.returncode or 0)


def _ready(readable: list[Any], writable: int | None, timeout: float) -> list[Any]:
    with selectors.DefaultSelector() as selector:
        for pipe in readable:
            selector.register(pipe, selectors.EVENT_READ)
        with contextlib.suppress(OSError):  # another thread may have sent the last, and closed it
            if writable:
                selector.register(writable, selectors.EVENT_WRITE)
        return [key.fileobj for key, _ in selector.select(timeout)]
