"""`harness-runner chat`: a local cloud, a harness and a prompt in one process."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import io
import json
import os
import re
import signal
import sys
import tempfile
import uuid
from pathlib import Path
from typing import Iterator

from beeos import Harness, Prompt, _command
from beeos.errors import ConfigError
from beeos_localcloud import Operation
from beeos_localcloud._testbed import Testbed

from ._agent import load_agent

_HELP = """\
/call METHOD [JSON]  call a runtime method, such as /call models/list
/new                 start a new conversation
/fence               fence the lease, and wait for the next
/quit                leave, as the end of input does
//text               send a prompt that starts with a slash"""


def main(args: argparse.Namespace) -> int:
    for stream, encoding in ((sys.stdin, "utf-8-sig"), (sys.stdout, "utf-8")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="replace")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="beeos-chat-"))
        cloud = stack.enter_context(Testbed(Path(folder)))
        os.environ.update(cloud.environment)  # for a vendored SDK, or clients made at import
        has_sockets = importlib.util.find_spec("websockets")
        usual = (
            {} if has_sockets else {"realtime": _command.settings.from_variables("realtime") or 0}
        )
        harness = load_agent(args, {**usual, **args.flags, **cloud.settings}, _built_in)
        settings = _command.settings_of(harness)
        sockets = settings.realtime or settings.terminal
        if sockets and not has_sockets:
            install = f"{sys.executable} -m pip install '.[local]'"
            raise ConfigError(
                f"the local cloud's sockets need websockets; in a clone, run {install}"
            )
        cloud.serve(harness)
        for line in _lines():
            if line.strip() == "/quit":
                break
            if re.match(r"/[a-z]+(\s|$)", line):
                _obey(cloud, harness, *line.strip().split(None, 2))
            elif line.strip():
                _show(cloud, harness, cloud.prompt(line[line.startswith("//") :]))
    return 0


def _built_in(prompt: Prompt) -> Iterator[str]:
    yield "You said: "
    yield from re.findall(r"\S+\s*", prompt.text)


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        _note("This is a local cloud, not the hosted one. /help lists commands; Ctrl-D leaves.")
    while True:
        if interactive:
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        yield line.rstrip("\r\n")


def _obey(cloud: Testbed, harness: Harness, name: str, *words: str) -> None:
    if name == "/call" and words:
        try:
            params = json.loads(words[1]) if words[1:] else {}
        except ValueError as error:
            _note(f"the params are not JSON: {error}")
            return
        print(
            json.dumps(_follow(cloud, harness, cloud.call(words[0], params)).response), flush=True
        )
    elif name == "/new":
        cloud.conversation_id = str(uuid.uuid4())
        _note("[a new conversation]")
    elif name == "/fence":
        before = cloud.epoch
        cloud.fence_lease()
        cloud.wait_until(lambda: cloud.epoch > before, 60)
        _note(f"[fenced; the new lease has epoch {cloud.epoch}]")
    else:
        _note(_HELP)


def _show(cloud: Testbed, harness: Harness, prompt: Operation) -> None:
    def cancel(*_: object) -> None:
        signal.signal(signal.SIGINT, before)  # a second Ctrl-C leaves
        cloud.cancel(prompt)

    before = signal.signal(signal.SIGINT, cancel)
    try:
        _follow(cloud, harness, prompt)
    finally:
        signal.signal(signal.SIGINT, before)
    if not prompt.text.endswith("\n"):
        print(flush=True)
    for part in prompt.reply.get("parts", ()):
        _note(f"[{json.dumps(part, ensure_ascii=False)}]")
    if prompt.reply["state"] != "completed":
        _note(f"[{prompt.reply['state']}{f': {prompt.code}' if prompt.code else ''}]")


def _follow(cloud: Testbed, harness: Harness, operation: Operation) -> Operation:
    """Print the reply as it grows. A rewritten one starts again on a new line."""
    shown = ""
    while True:
        with contextlib.suppress(TimeoutError):  # to notice a harness that has stopped
            cloud.wait_until(lambda: operation.response or operation.text != shown, 1)  # noqa: B023
        over, text = bool(operation.response), operation.text
        print(text[len(shown) :] if text.startswith(shown) else f"\n{text}", end="", flush=True)
        shown = text
        if over:
            return operation
        if not _command.is_running(harness):
            raise _command.fatal_error(harness) or KeyboardInterrupt


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
