"""Any program as the agent: the prompt on its stdin, the reply from its stdout."""

from __future__ import annotations

import codecs
import io
import json
import logging
import os
import sys
import threading
import time
from pathlib import Path
from typing import Iterator

from beeos import OperationError, Prompt
from beeos.errors import ConfigError

from ._child import Child
from ._escapes import MARK, has_undecoded_bytes
from ._host import temporary_folder

log = logging.getLogger("beeos.exec")

_TURNS = 50
_MAX_FILES = 100
_QUIET, _LONGEST_JOB, _LONGEST_FILTER = 2.0, 8.0, 60.0  # seconds, after the program's exit


class Program:
    def __init__(self, command: list[str], *, files: bool) -> None:
        self._command, self._files = command, files
        if files:
            temporary_folder("--exec-files").cleanup()  # fail at the start, not at each prompt

    def __call__(self, prompt: Prompt) -> None:
        try:
            folder = temporary_folder("--exec")
        except ConfigError:
            if self._files or prompt.attachments:
                raise
            self._run(prompt, {"ATTACHMENTS_DIR": Path(os.devnull)})  # nothing is found in it
            return
        with folder as name:
            history, inputs, outputs = (Path(name, each) for each in ("history.json", "in", "out"))
            inputs.mkdir()
            for attachment in prompt.attachments:
                attachment.save(inputs)
            places = {"ATTACHMENTS_DIR": inputs}
            if self._files:
                turns = [{"role": turn.role, "text": turn.text} for turn in prompt.history(_TURNS)]
                history.write_bytes(json.dumps(turns, ensure_ascii=False).encode(errors="replace"))
                outputs.mkdir()
                places.update(HISTORY_FILE=history, OUTPUT_DIR=outputs)
            self._run(prompt, places)
            if self._files:
                _attach_all(prompt, outputs)

    def _run(self, prompt: Prompt, places: dict[str, Path]) -> None:
        variables = {
            "PYTHONUNBUFFERED": os.environ.get("PYTHONUNBUFFERED", "1"),  # or it would not stream
            "BEEOS_OPERATION_ID": prompt.operation_id,
            "BEEOS_CONVERSATION_ID": prompt.conversation_id,
            "BEEOS_REPLY_ID": prompt.reply.id,
            **{f"BEEOS_{name}": str(path) for name, path in places.items()},
        }
        # Without a final line feed, a shell's `read` would drop the last line.
        given = prompt.text if prompt.text.endswith("\n") else prompt.text + "\n"
        child = Child(self._command, variables, lambda line: _warn(prompt, f"stderr: {line}"))
        is_garbled = False
        try:
            child.send(given.encode(errors="replace"), last=True)
            for text in _text_of(child, prompt.cancelled):
                is_garbled |= has_undecoded_bytes(text)
                prompt.reply.write(text)
        finally:
            status = child.end()
        if (status or is_garbled) and not prompt.cancelled.is_set():
            cause = f"exited with status {status}" if status else "wrote text that is not UTF-8"
            log.error("the program %s", cause, extra={"operation_id": prompt.operation_id})
            raise OperationError("RUNTIME_EXECUTION_FAILED", f"the program {cause}")


def _text_of(child: Child, cancelled: threading.Event) -> Iterator[str]:
    """Its stdout, up to the end or a bound.

    A filter, as in `exec > >(sed ...)`, writes the last of it after the program has exited. But a
    job in the background may keep stdout open for ever.
    """
    # On Windows, programs end their lines with CRLF.
    decoder = io.IncrementalNewlineDecoder(
        codecs.getincrementaldecoder("utf-8")("surrogateescape"), translate=sys.platform == "win32"
    )
    yield from map(decoder.decode, child.output(cancelled))
    exited_at = heard_at = time.monotonic()
    longest = _LONGEST_JOB
    while not cancelled.is_set() and (data := child.later_output(0.1)) != b"":
        if data:
            yield decoder.decode(data)
            heard_at = time.monotonic()
        elif child.has_filter():
            heard_at, longest = time.monotonic(), _LONGEST_FILTER
        if time.monotonic() - heard_at > _QUIET:
            break
        if time.monotonic() - exited_at > longest:
            yield MARK
            return
    yield decoder.decode(b"", final=True)


def _attach_all(prompt: Prompt, folder: Path) -> None:
    """A link could lead to any file of ours, so links are left out."""
    found = sorted(path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    paths = [path for path in found if path.is_file() and not path.is_symlink()][:_MAX_FILES]
    for path in paths:
        prompt.reply.attach(path)
    if len(paths) < len(found):
        prompt.reply.write(
            f"\n[Of {len(found)} files, {len(paths)} are attached. "
            f"Links are left out, and so are files past {_MAX_FILES}.]"
        )


def _warn(prompt: Prompt, text: str) -> None:
    extra = {"operation_id": prompt.operation_id}
    log.warning("operation %r: %s", prompt.operation_id, text, extra=extra)
