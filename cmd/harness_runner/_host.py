"""The runner on its host: being PID 1, hearing Ctrl-C, temporary folders, and really exiting."""

from __future__ import annotations

import atexit

# Python 3.8 joins executors in an exit function. Registered first, it runs after the user's.
import concurrent.futures.thread
import contextlib
import os
import signal
import sys
import tempfile
import threading
from typing import Callable, TypeVar

from beeos import _command
from beeos.errors import ConfigError

_T = TypeVar("_T")

_SENT_BY_THE_KERNEL = 0x80  # si_code of a terminal's Ctrl-C, which the runner gets for itself
_GRACE = 2.0

IS_FROZEN = getattr(sys, "frozen", False)  # as by PyInstaller, so there is no Python beside it
PIPE_COMMAND = "acp-tools"  # by which such a program starts itself as an agent's MCP server


def step_aside_as_pid_one() -> None:
    """Go on in a child, and leave this process to reap orphans and pass signals on.

    Reaping in the runner itself would take exit statuses from the user's own children.
    """
    if os.getpid() != 1 or sys.platform != "linux":
        return
    watched = {signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
    watched |= {signal.SIGUSR1, signal.SIGUSR2}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    runner = os.fork()
    if not runner:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return
    while True:
        heard = signal.sigwaitinfo(watched)
        if heard.si_signo != signal.SIGCHLD and heard.si_code != _SENT_BY_THE_KERNEL:
            os.kill(runner, heard.si_signo)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            if pid == runner:
                os._exit(
                    os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status)
                )


def interruptibly(function: Callable[[], _T]) -> _T:
    """Call a function that blocks on a pipe or a socket, which on Windows no signal interrupts."""
    if sys.platform != "win32":
        return function()
    return in_background(function, _command.wait_for_end)


def in_background(function: Callable[[], _T], wait: Callable[[threading.Thread], object]) -> _T:
    """Call a function on a thread of its own, while `wait(thread)` runs on this one."""
    outcome: concurrent.futures.Future[_T] = concurrent.futures.Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=call, name="blocking-call", daemon=True)
    thread.start()
    wait(thread)
    return outcome.result()


def exit_soon(code: int) -> None:
    """Python waits at its exit for threads and executors, for ever if one is stuck. Bound that."""
    reached_atexit = threading.Event()
    atexit.register(reached_atexit.set)

    def run_exit_functions() -> None:
        if not reached_atexit.is_set():
            atexit._run_exitfuncs()
            leave()

    def leave() -> None:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            print("harness-runner: not waiting for stuck threads", file=sys.stderr, flush=True)
        os._exit(code)

    for delay, step in ((_GRACE, run_exit_functions), (4 * _GRACE, leave)):
        timer = threading.Timer(delay, step)
        timer.daemon = True
        with contextlib.suppress(RuntimeError):  # a lack of threads may be why we are leaving
            timer.start()


def temporary_folder(command: str) -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix=f"beeos-{command.strip('-')}-")
    except OSError as error:
        raise ConfigError(
            f"{command} needs a temporary folder; set TMPDIR to one that can be written ({error})"
        ) from None
