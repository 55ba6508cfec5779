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
import time
from typing import Any

from ._paths import expand
from .errors import ConfigError

__all__ = ["split_command", "child_environment", "end_session"]

_OURS = ("BEEOS_", "BRIDGE_KEY_FILE", "AGENT_GATEWAY_URL")


def split_command(text: str) -> list[str]:
    """Split a command as a shell would, for `subprocess`. Raises ConfigError if it cannot start."""
    whole = os.path.expanduser(text.strip())
    try:
        is_one_path = os.path.dirname(whole) and os.path.isfile(whole)  # perhaps with spaces
        program, *arguments = [whole] if is_one_path else shlex.split(text) or [""]
    except ValueError as error:
        raise ConfigError(f"cannot be split into words: {error}") from None
    if not program:
        raise ConfigError("is an empty command")
    program = expand(program)
    if cause := _why_it_cannot_start(program):
        raise ConfigError(f"names {program!r}, which {cause}")
    return [program, *(_at_home(word) for word in arguments)]


def child_environment() -> dict[str, str]:
    """This process's environment without the SDK's settings, some of which are secret."""
    return {name: value for name, value in os.environ.items() if not name.upper().startswith(_OURS)}


def end_session(child: subprocess.Popen[Any], first: int, grace: float) -> None:
    """End and reap a child that was started with `start_new_session`, with all its jobs.

    They get the signal `first`, and SIGKILL once the child has ended or `grace` seconds are over.
    """
    if os.name == "posix":
        _signal_session(child.pid, first)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(grace)
        deadline = time.monotonic() + 1
        while _signal_session(child.pid, signal.SIGKILL) and time.monotonic() < deadline:
            child.poll()  # a job may have forked since the last look
    child.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(2)


def _at_home(word: str) -> str:
    """An argument such as ~/bot.py means that file, if there is one."""
    path = os.path.expanduser(word)
    return path if word.startswith("~/") and os.path.exists(path) else word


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
    if os.name != "posix":
        return None
    if head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "starts with a byte order mark; save it as UTF-8 without one"
    if not head.startswith(b"#!"):
        return None if b"\0" in head else "has no #! in its first line, such as #!/bin/sh"
    line = os.fsdecode(head[2:].partition(b"\n")[0])
    if line.endswith("\r") and not re.search(r"(perl|ruby)\S* | -S", line):  # these overlook it
        return "has Windows line endings (CRLF); save it with LF"
    runs = re.match(r"\s*(\S*)(?:(?<=/env)\s+([^\s=-][^\s=]*)\s*$)?", line)
    missing = [name for name in runs.groups() if name and not shutil.which(name)] if runs else []
    return f"needs {missing[0]}, and that is not installed" if missing else None


def _signal_session(leader: int, number: int) -> bool:
    """True if any member was alive. A shell gives each job a group of its own; Linux lists them."""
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
                os.readlink(f"/proc/{name}/exe")  # fails for a zombie
                os.kill(int(name), number)
                alive = True
    return alive
