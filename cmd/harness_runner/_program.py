"""Any program as the agent: the prompt on its stdin, the reply from its stdout."""

from __future__ import annotations

import codecs
import io
import json
import logging
import sys
from pathlib import Path

from beeos import OperationError, Prompt

from ._child import Child
from ._temporary import temporary_folder

log = logging.getLogger("beeos.exec")

_TURNS = 50
_MAX_FILES = 100


class Program:
    def __init__(self, command: list[str], *, files: bool) -> None:
        self._command, self._files = command, files
        if files:
            temporary_folder("--exec-files").cleanup()  # fail at the start, not at each prompt

    def __call__(self, prompt: Prompt) -> None:
        if not self._files:
            self._run(prompt, {})
            return
        with temporary_folder("--exec-files") as name:
            history, inputs, outputs = (Path(name, each) for each in ("history.json", "in", "out"))
            turns = [{"role": turn.role, "text": turn.text} for turn in prompt.history(_TURNS)]
            history.write_bytes(json.dumps(turns, ensure_ascii=False).encode(errors="replace"))
            inputs.mkdir()
            outputs.mkdir()
            for attachment in prompt.attachments:
                attachment.save(inputs)
            places = {"HISTORY_FILE": history, "ATTACHMENTS_DIR": inputs, "OUTPUT_DIR": outputs}
            self._run(prompt, {f"BEEOS_{name}": str(path) for name, path in places.items()})
            _attach_all(prompt, outputs)

    def _run(self, prompt: Prompt, variables: dict[str, str]) -> None:
        ids = {
            "BEEOS_OPERATION_ID": prompt.operation_id,
            "BEEOS_CONVERSATION_ID": prompt.conversation_id,
            "BEEOS_REPLY_ID": prompt.reply.id,
        }
        # Without a final line feed, a shell's `read` would drop the last line.
        text = prompt.text if prompt.text.endswith("\n") else prompt.text + "\n"
        # On Windows, programs end their lines with CRLF.
        decoder = io.IncrementalNewlineDecoder(
            codecs.getincrementaldecoder("utf-8")("replace"), translate=sys.platform == "win32"
        )
        child = Child(
            self._command, {**ids, **variables}, lambda line: _warn(prompt, f"stderr: {line}")
        )
        try:
            child.send(text.encode(errors="replace"), last=True)
            for data in child.output(prompt.cancelled):
                prompt.reply.write(decoder.decode(data))
        finally:
            status = child.end()
        prompt.reply.write(decoder.decode(b"", final=True))
        if status and not prompt.cancelled.is_set():
            problem = f"the program exited with status {status}"
            log.error("%s", problem, extra={"operation_id": prompt.operation_id})
            raise OperationError("RUNTIME_EXECUTION_FAILED", problem)


def _attach_all(prompt: Prompt, folder: Path) -> None:
    """A link could lead to any file of ours, so links are left out."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    if len(paths) > _MAX_FILES:
        _warn(prompt, f"of the program's {len(paths)} files, the first {_MAX_FILES} are attached")
    for path in paths[:_MAX_FILES]:
        prompt.reply.attach(path)


def _warn(prompt: Prompt, text: str) -> None:
    extra = {"operation_id": prompt.operation_id}
    log.warning("operation %r: %s", prompt.operation_id, text, extra=extra)
