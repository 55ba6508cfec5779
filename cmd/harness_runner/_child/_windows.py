"""A child in a job of its own. Windows cannot select on pipes, so each has a thread.

Those three threads end with the job, which holds the other end of every pipe. `_changed` guards
what waits to be written or to be taken, and is never held during a read or a write.
"""

from __future__ import annotations

import contextlib
import ctypes
import subprocess
import sys
import threading
import time
from collections import deque
from typing import Any, Callable, Iterator, Mapping

from beeos import process

from ._errors import Errors

assert sys.platform == "win32"

_CHECK_EVERY = 0.1  # for an exit or a stop
_CHUNK, _MAX_UNTAKEN = 65_536, 16  # bytes of one read or write, and reads that may wait
_TIME_TO_CLOSE = 2.0  # for the pipes, should a process outside the job have got hold of one


class Child:
    """One thread reads `output` and then calls `end`. Any thread may send."""

    def __init__(
        self, command: list[str], variables: Mapping[str, str], log: Callable[[str], object]
    ) -> None:
        self.errors = Errors(log)
        self._changed = threading.Condition()
        self.unsent = bytearray()
        self._untaken: deque[bytes] = deque()
        self._last_sent = self._is_ending = False
        self._threads: list[threading.Thread] = []
        with contextlib.ExitStack() as undo:
            self._job = Job()
            undo.callback(self._job.close)
            self._process: Any = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                # Python's own default for a pipe is the local code page.
                env={"PYTHONIOENCODING": "utf-8", **process.child_environment(), **variables},
                # With a hidden console of its own, it does not hear our Ctrl-C.
                creationflags=CREATE_SUSPENDED | subprocess.CREATE_NO_WINDOW,
            )
            undo.callback(self._process.kill)
            self._job.adopt(self._process.pid)
            undo.callback(self.send, b"", last=True)
            for serve in (self._write_input, self._read_errors, self._read_output):
                self._threads.append(threading.Thread(target=serve, name="beeos-pipe", daemon=True))
                self._threads[-1].start()
            undo.pop_all()

    def send(self, data: bytes, *, last: bool = False) -> None:
        """Queue input without waiting. After the `last`, the child sees the end of its input."""
        with self._changed:
            if not self._last_sent:
                self.unsent += data
                self._last_sent = last
                self._changed.notify_all()

    def output(self, stop: threading.Event) -> Iterator[bytes]:
        """What it writes to stdout, until it exits or `stop` is set. b"" means stdout is closed."""
        is_closed = False
        while not stop.is_set() and self._process.poll() is None:
            if is_closed:
                self.wait(_CHECK_EVERY)
            elif (data := self._take(_CHECK_EVERY)) is not None:
                is_closed = not data
                yield data
        self._job.end_processes()  # or what it left behind could write on for ever
        while not (stop.is_set() or is_closed):
            data = self._take(_TIME_TO_CLOSE) or b""
            is_closed = not data
            yield data

    def later_output(self, timeout: float) -> bytes | None:
        """There is none, since its jobs were ended with it."""
        return b""

    def has_filter(self) -> bool:
        return False

    def wait(self, timeout: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)

    def end(self) -> int:
        """End it with all that it started, and give its exit status."""
        self._job.end_processes()
        self._job.close()
        with self._changed:
            self._last_sent = self._is_ending = True
            self._changed.notify_all()
        deadline = time.monotonic() + _TIME_TO_CLOSE
        self.wait(_TIME_TO_CLOSE)
        for thread in self._threads:
            thread.join(deadline - time.monotonic())
        return int(self._process.returncode or 0)

    def _take(self, timeout: float) -> bytes | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._untaken, timeout):
                return None
            self._changed.notify_all()
            return self._untaken.popleft()

    def _write_input(self) -> None:
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            while chunk := self._next_input():
                count = pipe.write(chunk)
                with self._changed:
                    del self.unsent[:count]
        with self._changed:
            self._last_sent = True
            self.unsent.clear()

    def _next_input(self) -> bytearray:
        with self._changed:
            self._changed.wait_for(lambda: self.unsent or self._last_sent)
            return self.unsent[:_CHUNK]

    def _read_output(self) -> None:
        with contextlib.suppress(OSError), self._process.stdout as pipe:
            while data := pipe.read(_CHUNK):
                self._pass_on(data)
        self._pass_on(b"")

    def _pass_on(self, data: bytes) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._untaken) < _MAX_UNTAKEN or self._is_ending)
            if not self._is_ending:
                self._untaken.append(data)
                self._changed.notify_all()

    def _read_errors(self) -> None:
        with contextlib.suppress(OSError), self._process.stderr as pipe:
            while data := pipe.read(_CHUNK):
                self.errors.feed(data)
        self.errors.feed(b"\n")


# A job object: a process and all its descendants, which can be ended together.


CREATE_SUSPENDED = 0x4

_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 9, 0x2000
_PROCESS_RIGHTS = 0x1 | 0x100 | 0x800  # to terminate it, to set its quota, and to resume it

_kernel32, _ntdll = ctypes.WinDLL("kernel32", use_last_error=True), ctypes.WinDLL("ntdll")
_kernel32.CreateJobObjectW.restype = _kernel32.OpenProcess.restype = ctypes.c_void_p


class _BasicLimits(ctypes.Structure):
    _fields_ = (
        ("time_limits", ctypes.c_int64 * 2),
        ("flags", ctypes.c_uint32),
        ("working_set_limits", ctypes.c_size_t * 2),
        ("process_limit", ctypes.c_uint32),
        ("affinity", ctypes.c_size_t),
        ("scheduling", ctypes.c_uint32 * 2),
    )


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (
        ("basic", _BasicLimits),
        ("io_counters", ctypes.c_uint64 * 6),
        ("memory_limits", ctypes.c_size_t * 4),
    )


class Job:
    """Windows ends its processes when it is closed, and so also when this process is killed."""

    def __init__(self) -> None:
        self._handle = ctypes.c_void_p(_checked(_kernel32.CreateJobObjectW(None, None)))
        limits = _Limits(_BasicLimits(flags=_KILL_ON_JOB_CLOSE))
        _checked(
            _kernel32.SetInformationJobObject(
                self._handle, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)
            )
        )

    def adopt(self, pid: int) -> None:
        """Take in a process that was created suspended, and only then let it start others."""
        process = ctypes.c_void_p(_checked(_kernel32.OpenProcess(_PROCESS_RIGHTS, False, pid)))
        try:
            _checked(_kernel32.AssignProcessToJobObject(self._handle, process))
            _ntdll.NtResumeProcess(process)  # Popen has closed the handle that ResumeThread needs
        finally:
            _kernel32.CloseHandle(process)

    def end_processes(self) -> None:
        _kernel32.TerminateJobObject(self._handle, 1)

    def close(self) -> None:
        _kernel32.CloseHandle(self._handle)


def _checked(result: Any) -> Any:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result
