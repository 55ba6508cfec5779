"""The agent under test. It notes each start in a file, and signs what it writes with its epoch."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import ctypes
import math
import os
import threading
import time
import zlib
from functools import partial
from typing import Any, AsyncIterator, Callable, Iterator
from unittest import mock

from beeos import BeeOSError, Call, Harness, Prompt, backoff

_starts = os.open(os.environ["CHAOS_STARTS"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
harness = Harness.from_env(fenced_retry=backoff.BackoffPolicy(math.inf, 20, 200, 2))
# An older release, run with --checkout, has no async handlers. They came with `on_request`.
_TAKES_ASYNC = hasattr(harness, "on_request")


def _trim_heaps() -> None:
    while True:
        time.sleep(10)
        ctypes.CDLL(None).malloc_trim(0)


if "CHAOS_TRIM" in os.environ:
    threading.Thread(target=_trim_heaps, daemon=True).start()


def _check_thread() -> None:
    """The traceback in the log is a violation."""
    if "CHAOS_ON_MAIN_THREAD" in os.environ:
        assert threading.current_thread() is threading.main_thread()


def _begin(call: Call) -> str:
    _check_thread()
    os.write(_starts, f"{call.operation_id} {time.monotonic()}\n".encode())
    return harness.lease.current().runtime_epoch


def _recall(prompt: Prompt) -> Any:
    return [[turn.role, turn.text[:60]] for turn in prompt.history(6)]


def _return_file(prompt: Prompt) -> Any:
    prompt.reply.attach(prompt.attachments[0].read()[::-1], name="back")


_EXTRAS = {"history": _recall, "file": _return_file}


def _is_async(call: Call) -> bool:
    """For a third of the operations, and the same ones after a restart."""
    return _TAKES_ASYNC and zlib.crc32(call.operation_id.encode()) % 3 == 0


@harness.on_prompt
def answer(prompt: Prompt) -> Iterator[str] | AsyncIterator[str]:
    epoch = _begin(prompt)
    count, pause, size, extra, _ = prompt.text.split()
    if _WITHOUT == "fairness":
        with _one_at_a_time:
            prompt.reply.set_body("<")
            prompt.reply.flush()
            prompt.reply.set_body("")
    pieces = [f"<{epoch}:{number}é🐝>" + "." * int(size) for number in range(int(count))]
    write = _write_async if _is_async(prompt) else _write
    return write(prompt, epoch, pieces, float(pause), extra)


def _write(
    prompt: Prompt, epoch: str, pieces: list[str], pause: float, extra: str
) -> Iterator[str]:
    if extra != "plain":
        with prompt.reply.tool(extra) as tool:
            prompt.reply.think(prompt.text)
            tool.result(_EXTRAS[extra](prompt))
    for piece in pieces:
        _check_thread()
        yield piece
        time.sleep(pause)  # like old code, it never looks at `cancelled`
    if pause:
        _send_aside(prompt, epoch)


async def _write_async(
    prompt: Prompt, epoch: str, pieces: list[str], pause: float, extra: str
) -> AsyncIterator[str]:
    if extra != "plain":
        with prompt.reply.tool(extra) as tool:
            prompt.reply.think(prompt.text)
            tool.result(await _to_thread(_EXTRAS[extra], prompt))
    for piece in pieces:
        _check_thread()
        yield piece
        await asyncio.sleep(pause)
    if pause:
        await _to_thread(_send_aside, prompt, epoch)


def _send_aside(prompt: Prompt, epoch: str) -> None:
    with contextlib.suppress(BeeOSError):
        harness.chat.send(prompt.conversation_id, f"<{epoch}:aside>", type="aside")


async def _to_thread(function: Callable[..., Any], *args: Any) -> Any:
    """`asyncio.to_thread`, which Python 3.8 lacks."""
    work = partial(contextvars.copy_context().run, function, *args)
    return await asyncio.get_running_loop().run_in_executor(None, work)


def serve(request: Any) -> Iterator[Any]:
    _begin(request)
    yield request.text
    time.sleep(float(request.text.split()[0]))
    yield {"type": "text", "text": " é🐝"}
    yield {"type": "source", "url": request.text}
    yield " done"


if _TAKES_ASYNC:
    harness.on_request(serve)


@harness.on("cron/run")
@harness.on("models/list", idempotent=True)
def echo(call: Call) -> Any:
    _begin(call)
    if _is_async(call):
        return asyncio.sleep(call.params["pause"], result=call.params)
    time.sleep(call.params["pause"])
    return call.params


# These break the SDK on purpose, to show that the checker notices.
_WITHOUT = os.environ.get("CHAOS_WITHOUT")
_one_at_a_time = threading.Lock()  # without fairness, it is held through a call to Cloud
if _WITHOUT == "journal":
    from beeos.journal import Journal

    mock.patch.multiple(Journal, find=lambda *_: None, begin=lambda *_, **__: True).start()
elif _WITHOUT == "stops":
    from beeos.harness._stop import Stops

    mock.patch.object(Stops, "_read_rows", lambda *_: None).start()
elif _WITHOUT == "fence":
    from beeos._net.caller import Pinned
    from beeos.delivery._intake import Intake

    _lose = Intake._lose
    mock.patch.object(Pinned, "current", lambda self: self._source.current()).start()
    mock.patch.object(Intake, "_lose", lambda self, _: _lose(self, lambda ticket: False)).start()
