"""What Windows does in its own way. Other systems never import this."""

from __future__ import annotations

import ctypes
import os
import socket
import sys

from ..errors import ConfigError

assert sys.platform == "win32"

# What Windows can start. PATHEXT lists more, such as .py and .js, which only a shell can open.
_BATCH_SUFFIXES = (".bat", ".cmd")  # these it hands to cmd, together with their arguments
_PROGRAM_SUFFIXES = (".com", ".exe", *_BATCH_SUFFIXES)
_SIGNS_OF_CMD = frozenset("&|<>^")


def split(text: str) -> list[str]:
    """Double quotes hold words together, and a backslash is literal unless a quote follows it."""
    parse, count = ctypes.WinDLL("shell32").CommandLineToArgvW, ctypes.c_int()
    parse.restype = ctypes.POINTER(ctypes.c_wchar_p)
    words = parse(f"_ {text}", ctypes.byref(count))  # a first word has odd rules of its own
    try:
        return list(words[1 : count.value])
    finally:
        ctypes.WinDLL("kernel32").LocalFree(words)


def checked_program(name: str, arguments: list[str]) -> str:
    """The program's whole path. Raises ConfigError if it cannot start with these arguments."""
    path = _find_program(name)
    if not path:
        raise ConfigError(f'names "{name}", {_why_it_is_not_found(name)}')
    misread = [word for word in arguments if _SIGNS_OF_CMD.intersection(word)]
    if misread and path.lower().endswith(_BATCH_SUFFIXES):
        raise ConfigError(
            f'gives "{misread[0]}" to a batch file, where cmd would act on & | < > or ^; '
            "put that argument into a batch file of your own"
        )
    return path


def _why_it_is_not_found(name: str) -> str:
    if _find_program(os.path.abspath(name)):
        return f"which is not on PATH; write .\\{name}"
    if os.path.isfile(name):
        return "a script; put its interpreter before it"
    if name.startswith("'"):
        return "which is not on PATH; on Windows, only double quotes hold words together"
    return "which is not a program on PATH"


def _find_program(name: str) -> str | None:
    """A bare name is looked for on PATH alone, since an agent may write to the current folder."""
    suffixes = ("",) if name.lower().endswith(_PROGRAM_SUFFIXES) else _PROGRAM_SUFFIXES
    folders = [""] if os.path.dirname(name) else filter(None, os.get_exec_path())
    paths = (os.path.join(each.strip('"'), name + end) for each in folders for end in suffixes)
    return next((os.path.abspath(path) for path in paths if os.path.isfile(path)), None)


def wake_waiters(sock: socket.socket) -> None:
    """End other threads' waits to read or to connect, which on Windows a shutdown does not."""
    if sock.fileno() != -1:  # which as a handle would mean this process
        ctypes.WinDLL("kernel32").CancelIoEx(ctypes.c_void_p(sock.fileno()), None)
