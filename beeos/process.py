"""Child processes: their command line, their environment, and their end."""

from __future__ import annotations

import codecs
import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from typing import Any

from ._runtime.host import expand
from .errors import ConfigError

if sys.platform == "win32":
    from ._runtime import windows

__all__ = ["split_command", "child_environment", "end_session"]

_OUR_VARIABLES = ("BEEOS_", "BRIDGE_KEY_FILE", "AGENT_GATEWAY_URL")  # as prefixes
# In a #! line: perl and ruby with an option, and `env -S`, overlook a carriage return.
_IGNORES_CR = re.compile(r"(perl|ruby)\S* | -S")
# In a #! line: the interpreter and, if that is `env` with one plain word, what it will run.
_INTERPRETERS = re.compile(r"\s*(\S*)(?:(?<=/env)\s+([^\s=-][^\s=]*)\s*$)?")


def split_command(text: str) -> list[str]:
    """Split a command as a shell would, for `subprocess`. Raises ConfigError if it cannot start."""
    whole = os.path.expanduser(text.strip())
    try:
        is_one_path = os.path.dirname(whole) and os.path.isfile(whole)  # perhaps with spaces
        words = [whole] if is_one_path else _split(text)
    except ValueError as error:
        raise ConfigError(f"cannot be split into words: {error}") from None
    if not words or not words[0]:
        raise ConfigError("is an empty command")
    program, arguments = expand(words[0]), [_expand_home(word) for word in words[1:]]
    if sys.platform == "win32":
        return [windows.checked_program(program, arguments), *arguments]
    if cause := _why_it_cannot_start(program):
        raise ConfigError(f"names {program!r}, which {cause}")
    return [program, *arguments]


def child_environment() -> dict[str, str]:
    """This process's environment without the SDK's settings, some of which are secret."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith(_OUR_VARIABLES)
    }


def end_session(child: subprocess.Popen[Any], first: int, grace: float) -> None:
    """End and reap a child that was started with `start_new_session`, with all its jobs.

    They get the signal `first`, and SIGKILL once the child has ended or `grace` seconds are over.
    Windows has no sessions, so there this kills the child alone.
    """
    if sys.platform != "win32":
        _signal_session(child.pid, first)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(grace)
        deadline = time.monotonic() + 1
        while _signal_session(child.pid, signal.SIGKILL) and time.monotonic() < deadline:
            child.poll()  # a job may have forked since the last look
    child.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(2)


def _split(text: str) -> list[str]:
    if sys.platform == "win32":
        return windows.split(text.strip())
    return shlex.split(text)


def _expand_home(word: str) -> str:
    """An argument such as ~/bot.py means that file, if there is one."""
    path = os.path.expanduser(word)
    return path if word.startswith(("~/", f"~{os.sep}")) and os.path.exists(path) else word


def _why_it_cannot_start(program: str) -> str | None:
    path = shutil.which(program)
    if not path and not os.path.isfile(program):
        return "is not a program on PATH or not executable"
    if not path:
        is_executable = os.access(program, os.X_OK)
        return f"is not on PATH; write ./{program}" if is_executable else "is not executable"
    try:
        with open(path, "rb") as file:
            head = file.read(256)
    except OSError:
        return None  # a binary may be executable and not readable
    return _fault_in_script(head)


def _fault_in_script(head: bytes) -> str | None:
    """What is wrong with a file that begins so. The system's own errors for these mislead."""
    if head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "starts with a byte order mark; save it as UTF-8 without one"
    if not head.startswith(b"#!"):
        is_binary = b"\0" in head
        return None if is_binary else "has no #! in its first line, such as #!/bin/sh"
    line = os.fsdecode(head[2:].partition(b"\n")[0])
    if line.endswith("\r") and not _IGNORES_CR.search(line):
        return "has Windows line endings (CRLF); save it with LF"
    interpreters = _INTERPRETERS.match(line)
    for name in interpreters.groups() if interpreters else ():
        if name and not shutil.which(name):
            return f"needs {name}, and that is not installed"
    return None


def _signal_session(leader: int, number: int) -> bool:
    """Signal the leader's group and its jobs. True if a job was still alive.

    A shell gives each job a group of its own, and only /proc shows which processes those are.
    """
    if sys.platform == "win32":
        return False
    with contextlib.suppress(OSError):
        os.killpg(leader, number)
    alive = False
    for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
        with contextlib.suppress(OSError):
            if (
                name.isdigit()
                and os.getsid(int(name)) == leader
                and os.getpgid(int(name)) != leader
            ):
                os.kill(int(name), number)
                os.readlink(f"/proc/{name}/exe")  # fails for a zombie, and one that hides itself
                alive = True
    return alive
