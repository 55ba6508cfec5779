"""`harness-runner chat`: a local cloud, a harness and a prompt in one process."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import os
import re
import shutil
import signal
import sys
import threading
import uuid
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator

from beeos import Harness, Prompt, _command
from beeos.errors import BeeOSError, ConfigError
from beeos_localcloud import Operation
from beeos_localcloud._optional import has_sockets
from beeos_localcloud._testbed import Testbed

from ._agent import load_agent
from ._console import INPUT, Keyboard, Screen, note
from ._host import in_background, temporary_folder
from ._target import Sources, sdk_of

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
    if args.reload and not args.target:
        raise ConfigError("--reload goes with a TARGET, such as bot.py:answer")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(**INPUT)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    with contextlib.ExitStack() as stack:
        leaving = set(_command.stop_signals()) - {signal.SIGINT}
        stack.enter_context(_command.handling_signals(lambda *_: sys.exit(0), *leaving))
        programs = stack.enter_context(contextlib.ExitStack())  # they outlast the harness
        folder = stack.enter_context(temporary_folder("chat"))
        cloud = stack.enter_context(Testbed(Path(folder)))
        os.environ.update(cloud.environment)  # for a vendored SDK, or clients made at import
        if not has_sockets():
            os.environ.setdefault("BEEOS_REALTIME", "off")
        was_patched, sources = _is_patched(), Sources() if args.reload else None
        load = partial(load_agent, args, {**args.flags, **cloud.settings}, programs, _built_in)
        harness = load()
        if sources:
            sources.watch()
        if _is_patched() and not was_patched:
            shutil.rmtree(folder)
            stack.pop_all()  # its threads can no longer be stopped in order
            raise ConfigError(
                "gevent patched this process after the local cloud had started. Run "
                f"{sys.executable} -m gevent.monkey --module harness_runner chat {args.target}"
            )
        settings = sdk_of(harness).settings_of(harness)
        sockets = settings.realtime or settings.terminal
        if sockets and not has_sockets():
            install = f"{sys.executable} -m pip install '.[local]'"
            raise ConfigError(
                f"the local cloud's sockets need websockets; in a clone, run {install}"
            )
        cloud.serve(harness)
        chat = _Chat(cloud, harness, _checked_agent(cloud, args.agent))
        _converse(chat, sources, load, may_ask=args.ask_tools)
    return 0


def _converse(
    chat: _Chat, sources: Sources | None, load: Callable[[], Harness], *, may_ask: bool
) -> None:
    keyboard, screen_in_use, is_over = Keyboard(), threading.Lock(), threading.Event()

    def show_posts_between_turns() -> None:
        while not is_over.wait(0.2):
            with screen_in_use:
                keyboard.wake()
                if chat.new_posts():
                    with keyboard.interrupted():
                        chat.show_posts()

    watcher = threading.Thread(target=show_posts_between_turns, name="chat-posts", daemon=True)
    watcher.start()
    try:
        for line in keyboard.lines():
            if line.strip() == "/quit":
                break
            with screen_in_use:
                if sources and sources.have_changed():
                    _reload(chat, sources, load)
                chat.take(line)
                if may_ask:
                    keyboard.forget_early_keys()
                if sources:
                    sources.watch()  # a handler may have imported more
    finally:
        is_over.set()
        watcher.join()
    chat.end()


def _reload(chat: _Chat, sources: Sources, load: Callable[[], Harness]) -> None:
    try:
        with sources.forgotten():
            chat.replace(load())
    except BeeOSError as error:
        note(f"[not reloaded, so the earlier code answers: {error}]")
    else:
        note("[reloaded]")


def _checked_agent(cloud: Testbed, typed: str | None) -> str | None:
    name = (typed or "").strip()
    if not name:
        return None
    try:
        cloud.find_agent(name)
    except ValueError as error:
        raise ConfigError(f"--agent: {error}") from None
    return name


def _is_patched() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


def _built_in(prompt: Prompt) -> Iterator[str]:
    yield "You said: "
    yield from re.findall(r"\S+\s*", prompt.text)


class _Chat:
    def __init__(self, cloud: Testbed, harness: Harness, agent: str | None) -> None:
        self._cloud, self._harness, self._sdk = cloud, harness, sdk_of(harness)
        self._agent = agent
        self._model: str | None = None
        self._attached: dict[str, bytes] = {}
        self._received: list[Any] = []  # the file parts of the last reply and the posts since
        self._seen: set[str] = set()  # ids of the rows that need not be shown as posts

    def take(self, line: str) -> None:
        if re.match(r"/[a-z]+(\s|$)", line):
            self._obey(*line.strip().split(None, 1))
        elif line.strip():
            self._say(line[line.startswith("//") :])
        self.show_posts()

    def replace(self, harness: Harness) -> None:
        """The conversation is in the cloud, so it outlasts the harness."""
        self._harness.stop()
        self._cloud.expire_lease()  # or a harness with other methods would have to wait for that
        try:
            self._harness, self._sdk = self._cloud.serve(harness), sdk_of(harness)
        except BeeOSError:
            harness.stop()
            self._cloud.serve(self._harness)
            raise

    def new_posts(self) -> list[Any]:
        """The finished messages that the agent has sent besides its replies."""
        try:
            rows = self._cloud.messages()
        except KeyError:  # the conversation begins with its first prompt
            return []
        return [
            row for row in rows if row["id"] not in self._seen and row.get("state") != "streaming"
        ]

    def show_posts(self) -> None:
        for row in self.new_posts():
            self._seen.add(row["id"])
            note("[a further message]")
            screen = Screen()
            screen.show(_command.text_of(row), row.get("parts", []))
            self._finish(screen)

    def end(self) -> None:
        self.show_posts()
        if self._attached:
            note(f"[not sent, since no message followed: {', '.join(self._attached)}]")

    def _finish(self, screen: Screen) -> None:
        screen.end()
        self._received += [part for part in screen.parts if part["type"] == "file"]

    def _say(self, text: str) -> None:
        def stop(*_: object) -> None:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C leaves
            self._cloud.cancel(prompt)

        prompt = self._cloud.prompt(
            text, files=self._attached, model=self._model, agent=self._agent
        )
        self._seen |= {prompt.params["taskRequestMessageId"], prompt.params["replyMessageId"]}
        self._attached, self._received, screen = {}, [], Screen()
        with _command.handling_signals(stop, signal.SIGINT):
            self._follow(prompt, screen)
        self._finish(screen)
        state, reason = prompt.reply["state"], prompt.reply.get("stop_reason")
        if (state, reason) != ("completed", "end_turn"):
            note(f"[{state}: {prompt.code or reason}]")
        if prompt.outcome == "failed":
            note(prompt.response["error"]["message"])

    def _obey(self, name: str, rest: str = "") -> None:
        cloud = self._cloud
        try:
            if name == "/call" and rest:
                method, params = (*rest.split(None, 1), "{}")[:2]
                print(json.dumps(self._call(method, json.loads(params)).response), flush=True)
            elif name == "/attach" and rest:
                self._attach(_path(rest))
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

    def _attach(self, path: Path) -> None:
        name, copies = path.name, 1
        while name in self._attached:
            copies += 1
            name = f"{path.stem} ({copies}){path.suffix}"
        self._attached[name] = path.read_bytes()
        note(f"[{name} goes with your next message]")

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
        return self._follow(self._cloud.call(method, params, agent=self._agent), Screen())

    def _follow(self, operation: Operation, screen: Screen) -> Operation:
        """With no workers, the handler needs this thread, so another shows what it writes."""

        def run_handlers(showing: threading.Thread) -> None:
            while showing.is_alive():
                self._harness.run_next(0.02)

        show = partial(self._show, operation, screen)
        has_workers = self._sdk.settings_of(self._harness).workers
        return show() if has_workers else in_background(show, run_handlers)

    def _show(self, operation: Operation, screen: Screen) -> Operation:
        def is_news() -> bool:
            shown = (screen.text, screen.parts, len(reports))
            now = (operation.text, operation.reply.get("parts", []), len(_progress(operation)))
            return bool(operation.response) or now != shown

        reports: list[str] = []
        while True:
            # The limit is to notice posts, and a harness that has stopped.
            with contextlib.suppress(TimeoutError):
                self._cloud.wait_until(is_news, 0.2)
            over, row = bool(operation.response), operation.reply
            for report in _progress(operation)[len(reports) :]:
                reports.append(report)
                screen.aside(f"[progress: {report}]")
            if not screen.text:  # otherwise they wait, so that the reply stays in one piece
                self.show_posts()
            screen.show(row["body"], row.get("parts", []))
            if over:
                return operation
            if not self._sdk.is_running(self._harness):
                raise self._harness.error or KeyboardInterrupt


def _progress(operation: Operation) -> list[str]:
    reports = []
    for message in operation.messages:
        if message["type"] == "runtime_operation_progress":
            step = message["payload"]
            counts = "/".join(str(step[name]) for name in ("current", "total") if name in step)
            reports.append(f"{step['phase']} {counts}".rstrip())
    return reports


def _path(typed: str) -> Path:
    return Path(_command.expand(typed.strip("'\"")))  # as a file that is dragged in is quoted
