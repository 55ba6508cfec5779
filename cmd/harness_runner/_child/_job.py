"""A Windows job object: a process and all its descendants, which can be ended together."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

assert sys.platform == "win32"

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
