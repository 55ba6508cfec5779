"""Any program as the agent: the prompt on its stdin, the reply from its stdout."""

from __future__ import annotations

import codecs
import contextlib
import logging
import os
import selectors
import signal
import subprocess
from typing import Any, Iterator

from beeos import OperationError, Prompt
from beeos._command import child_environment, end_session, utf8
from beeos.errors import ConfigError

log = logging.getLogger("beeos.exec")

_CHECK_EVERY = 0.1  # an Event cannot be selected on, so a silent child is looked at this often
_MAX_LOG_LINE = 8_192


class Program:
    def __init__(self, command: list[str]) -> None:
        if os.name != "posix":
            raise ConfigError("needs a POSIX system")
        self._command = command

    def __call__(self, prompt: Prompt) -> Iterator[str]:
        ids = {
            "BEEOS_OPERATION_ID": prompt.operation_id,
            "BEEOS_CONVERSATION_ID": prompt.conversation_id,
            "BEEOS_REPLY_ID": prompt.reply.id,
        }
        pipe = subprocess.PIPE
        with subprocess.Popen(
            self._command,
            bufsize=0,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env={**child_environment(), **ids},
            start_new_session=True,
        ) as child:
            try:
                yield from _pump(child, prompt)
            finally:
                end_session(child, signal.SIGTERM, grace=1)
        if child.returncode and not prompt.cancelled.is_set():
            problem = f"the program exited with status {child.returncode}"
            log.error("%s", problem, extra={"operation_id": prompt.operation_id})
            raise OperationError("RUNTIME_EXECUTION_FAILED", problem)


def _pump(child: Any, prompt: Prompt) -> Iterator[str]:
    """Feed and drain the three pipes together, so that none can block another."""
    unsent, errors = memoryview(utf8(prompt.text)), b""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    os.set_blocking(child.stdin.fileno(), False)
    with selectors.DefaultSelector() as selector:
        selector.register(child.stdin, selectors.EVENT_WRITE)
        selector.register(child.stdout, selectors.EVENT_READ)
        selector.register(child.stderr, selectors.EVENT_READ)
        exited = False
        while selector.get_map() and not prompt.cancelled.is_set():
            if not exited and child.poll() is not None:
                exited = True
                end_session(child, signal.SIGTERM, grace=0)  # its jobs hold the pipes open
            ready = selector.select(_CHECK_EVERY)
            if exited and not ready:
                break
            for key, _ in ready:
                if key.fileobj is child.stdin:
                    try:
                        unsent = unsent[os.write(key.fd, unsent[:65_536]) :]
                    except BrokenPipeError:
                        unsent = unsent[:0]
                    data = bytes(unsent[:1])
                else:
                    data = os.read(key.fd, 65_536)
                if key.fileobj is child.stdout:
                    yield decoder.decode(data)
                elif key.fileobj is child.stderr:
                    errors = _log_lines(errors + data, prompt)
                if not data:
                    selector.unregister(key.fileobj)
                    key.fileobj.close()  # type: ignore[union-attr]
    _log_lines(errors + b"\n", prompt)
    yield decoder.decode(b"", final=True)
    while child.poll() is None and not prompt.cancelled.is_set():
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_CHECK_EVERY)


def _log_lines(data: bytes, prompt: Prompt) -> bytes:
    """Log the whole lines, and return the rest."""
    *lines, rest = (data + b"\n" * (len(data) > _MAX_LOG_LINE)).split(b"\n")
    for line in filter(bytes.strip, lines):
        text = line.decode(errors="replace").rstrip()
        extra = {"operation_id": prompt.operation_id}
        log.warning("operation %r: stderr: %s", prompt.operation_id, text, extra=extra)
    return rest
