"""`harness-runner chat`: a local cloud, a harness and a prompt in one process."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import io
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import uuid
from pathlib import Path
from typing import Any, Iterator

from beeos import Harness, Prompt, _command
from beeos.errors import ConfigError
from beeos_localcloud import Operation
from beeos_localcloud._testbed import Testbed

from ._agent import load_agent
from ._screen import Screen, note
from ._target import sdk_of

_HELP = """\
/attach PATH         send this file with your next message
/save [FOLDER]       keep the files of the last reply
/model [ID]          list the models, or switch to one, or back with /model default
/clear               clear the conversation
/call METHOD [JSON]  call a runtime method, such as /call models/list
/new                 start a new conversation
/fence               fence the lease, and wait for the next
/quit                leave, as the end of input does
//text               send a prompt that starts with a slash"""


def main(args: argparse.Namespace) -> int:
    for stream, encoding in ((sys.stdin, "utf-8-sig"), (sys.stdout, "utf-8")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="replace")
    with contextlib.ExitStack() as stack:
        leaving = set(_command.stop_signals()) - {signal.SIGINT}
        stack.enter_context(_command.handling_signals(lambda *_: sys.exit(0), *leaving))
        programs = stack.enter_context(contextlib.ExitStack())  # they outlast the harness
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="beeos-chat-"))
        cloud = stack.enter_context(Testbed(Path(folder)))
        os.environ.update(cloud.environment)  # for a vendored SDK, or clients made at import
        has_sockets = importlib.util.find_spec("websockets")
        if not has_sockets:
            os.environ.setdefault("BEEOS_REALTIME", "off")
        was_patched = _is_patched()
        harness = load_agent(args, {**args.flags, **cloud.settings}, programs, _built_in)
        if _is_patched() and not was_patched:
            shutil.rmtree(folder)
            stack.pop_all()  # its threads can no longer be stopped in order
            raise ConfigError(
                "gevent patched this process after the local cloud had started. Run "
                f"{sys.executable} -m gevent.monkey --module harness_runner chat {args.target}"
            )
        settings = sdk_of(harness).settings_of(harness)
        sockets = settings.realtime or settings.terminal
        if sockets and not has_sockets:
            install = f"{sys.executable} -m pip install '.[local]'"
            raise ConfigError(
                f"the local cloud's sockets need websockets; in a clone, run {install}"
            )
        cloud.serve(harness)
        chat = _Chat(cloud, harness)
        for line in _lines():
            if line.strip() == "/quit":
                break
            if re.match(r"/[a-z]+(\s|$)", line):
                chat.obey(*line.strip().split(None, 1))
            elif line.strip():
                chat.say(line[line.startswith("//") :])
    return 0


def _is_patched() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


def _built_in(prompt: Prompt) -> Iterator[str]:
    yield "You said: "
    yield from re.findall(r"\S+\s*", prompt.text)


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        note("This is a local cloud, not the hosted one. /help lists commands; Ctrl-D leaves.")
    while True:
        if interactive:
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        yield line.rstrip("\r\n")


class _Chat:
    def __init__(self, cloud: Testbed, harness: Harness) -> None:
        self._cloud, self._harness, self._sdk = cloud, harness, sdk_of(harness)
        self._model: str | None = None
        self._attached: dict[str, bytes] = {}
        self._received: list[Any] = []  # the file parts of the last reply

    def say(self, text: str) -> None:
        def stop(*_: object) -> None:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C leaves
            self._cloud.cancel(prompt)

        prompt = self._cloud.prompt(text, files=self._attached, model=self._model)
        self._attached, screen = {}, Screen()
        with _command.handling_signals(stop, signal.SIGINT):
            self._follow(prompt, screen)
        screen.end()
        self._received = [part for part in screen.parts if part["type"] == "file"]
        state, reason = prompt.reply["state"], prompt.reply.get("stop_reason")
        if (state, reason) != ("completed", "end_turn"):
            note(f"[{state}: {prompt.code or reason}]")

    def obey(self, name: str, rest: str = "") -> None:
        cloud = self._cloud
        try:
            if name == "/call" and rest:
                method, params = (*rest.split(None, 1), "{}")[:2]
                print(json.dumps(self._call(method, json.loads(params)).response), flush=True)
            elif name == "/attach" and rest:
                path = _path(rest)
                self._attached[path.name] = path.read_bytes()
                note(f"[{path.name} goes with your next message]")
            elif name == "/save":
                self._save(_path(rest or "."))
            elif name == "/model":
                self._choose(rest)
            elif name == "/clear" and self._call("session/clear", {}).outcome == "succeeded":
                note("[cleared]")
            elif name in ("/new", "/clear"):
                cloud.conversation_id = str(uuid.uuid4())
                why = "; the agent does not accept a clear" * (name == "/clear")
                note(f"[a new conversation{why}]")
            elif name == "/fence":
                before = cloud.epoch
                cloud.fence_lease()
                cloud.wait_until(lambda: cloud.epoch > before, 60)
                note(f"[fenced; the new lease has epoch {cloud.epoch}]")
            else:
                note(_HELP)
        except json.JSONDecodeError as error:
            note(f"the params are not JSON: {error}")
        except BrokenPipeError:
            raise
        except (OSError, ConfigError) as error:
            note(f"[{name}: {error}]")

    def _choose(self, model: str) -> None:
        if not model:
            offer = self._call("models/list", {}).result
            ids = [str(each.get("id")) for each in offer.get("models", ())] if offer else []
            note(f"[model: {self._model or 'default'}; on offer: {', '.join(ids) or 'no list'}]")
            return
        chosen = None if model == "default" else model
        answer = self._call("session/set_model", {"modelOverrideId": chosen})
        if answer.code in (None, "METHOD_NOT_SUPPORTED"):
            self._model = chosen
            note(f"[model: {model}]")
        else:
            note(f"[{answer.response['error']['message']}]")

    def _save(self, folder: Path) -> None:
        for part in self._received:
            data = self._cloud.read_file(part["url"])
            path, file = _command.create_file(folder, part.get("name") or "file")
            with file:
                file.write(data)
            note(f"[saved {path}]")

    def _call(self, method: str, params: Any) -> Operation:
        return self._follow(self._cloud.call(method, params), Screen())

    def _follow(self, operation: Operation, screen: Screen) -> Operation:
        def news() -> object:
            shown = (operation.text, operation.reply.get("parts", [])) == (
                screen.text,
                screen.parts,
            )
            return operation.response or not shown

        while True:
            with contextlib.suppress(TimeoutError):  # to notice a harness that has stopped
                self._cloud.wait_until(news, 1)
            over, row = bool(operation.response), operation.reply
            screen.show(row["body"], row.get("parts", []))
            if over:
                return operation
            if not self._sdk.is_running(self._harness):
                raise self._sdk.fatal_error(self._harness) or KeyboardInterrupt


def _path(typed: str) -> Path:
    return Path(_command.expand(typed.strip("'\"")))  # as a file that is dragged in is quoted
