"""Child processes: their command line, their environment, and their end."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import time
from typing import Any

from ._paths import expand
from .errors import ConfigError

_OURS = ("BEEOS_", "BRIDGE_KEY_FILE", "AGENT_GATEWAY_URL")


def split_command(text: str) -> list[str]:
    """Split as a shell would, once. No shell ever runs it."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ConfigError(f"cannot be split into words: {error}") from None
    if not words:
        raise ConfigError("is an empty command")
    words[0] = expand(words[0])
    if not shutil.which(words[0]):
        raise ConfigError(f"names {words[0]!r}, which is not a program on PATH or not executable")
    return words


def child_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.upper().startswith(_OURS)}


def end_session(child: subprocess.Popen[Any], first: int, grace: float) -> None:
    """End and reap a child that was started in a session of its own, with all its jobs."""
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
