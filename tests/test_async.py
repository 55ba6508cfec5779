"""Async handlers, on the harness's one loop."""

import asyncio
import contextvars
import sys
import threading

import pytest

from beeos import OperationError
from beeos._runtime import threads
from support import PATCH, PATIENCE, until


def test_every_kind_of_async_handler_runs_on_one_loop_that_the_stop_ends(cloud, harness):
    loops, left = [], []

    @harness.on_prompt
    async def answer(prompt):
        loops.append(asyncio.get_running_loop())
        yield "a"
        await asyncio.sleep(0)
        yield {"type": "source", "url": "https://example.com"}
        yield None
        yield "b"

    @harness.on("cron/run")
    async def run(call):
        loops.append(asyncio.get_running_loop())
        left.append(asyncio.ensure_future(asyncio.Event().wait()))
        return call.params

    @harness.on("session/cancel")
    async def cancel(call):
        loops.append(asyncio.get_running_loop())

    @harness.on_request
    async def serve(request):
        loops.append(asyncio.get_running_loop())
        return request.text.upper()

    cloud.serve(harness).realtime.wait(PATIENCE)
    prompt, asked = cloud.prompt("hi").wait(), cloud.ask("hi")
    assert (prompt.text, prompt.reply["parts"][0]["type"]) == ("ab", "source")
    assert cloud.call("cron/run", {"n": 1}).wait().result == {"n": 1}
    assert cloud.cancel(prompt).wait().result == {"cancelled": False}
    assert cloud.wait_until(lambda: cloud.answers(asked))[0]["body"] == "HI"
    harness.stop()
    assert len(loops) == 4 and len(set(loops)) == 1 and loops[0].is_closed() and left[0].cancelled()


async def pieces():
    yield "text"


async def text():
    return "text"


async def gives(value):
    return value


@pytest.mark.parametrize(
    "make", [pieces, text, lambda: gives(pieces()), lambda: gives(["te", "xt"])]
)
def test_what_a_plain_function_gives_may_be_async(cloud, make):
    cloud.serve(lambda prompt: make())
    assert cloud.prompt("hi").wait().text == "text"


def test_a_cancel_lets_the_task_unwind_before_the_next_prompt(cloud, caplog):
    steps = []

    async def answer(prompt):
        steps.append(prompt.text)
        try:
            yield "working"
            if prompt.text == "long":
                await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.05)
            steps.append("unwound")

    cloud.serve(answer)
    long, after = cloud.prompt("long"), cloud.prompt("next")
    cloud.wait_until(lambda: long.text)
    cloud.press_stop(long)
    assert (long.wait().outcome, after.wait().outcome) == ("cancelled", "succeeded")
    assert steps == ["long", "unwound", "next", "unwound"] and "Traceback" not in caplog.text


@pytest.mark.parametrize(
    "error",
    [KeyError(), SystemExit(), asyncio.CancelledError(), OperationError("INVALID_INVOCATION")],
)
def test_an_exception_fails_only_its_prompt(cloud, error):
    async def answer(prompt):
        if prompt.text == "bad":
            raise error
        return "fine"

    cloud.serve(answer)
    assert [cloud.prompt(text).wait().outcome for text in ("bad", "good")] == [
        "failed",
        "succeeded",
    ]


def test_a_task_that_exits_does_not_end_the_loop(cloud):
    async def answer(prompt):
        asyncio.get_running_loop().call_soon(sys.exit)
        await asyncio.sleep(0.01)
        return "fine"

    cloud.serve(answer)
    assert cloud.prompt("hi").wait().text == "fine"


def test_writing_never_blocks_the_loop(cloud):
    written = threading.Event()

    async def answer(prompt):
        for _ in range(4):
            yield "x" * (1 << 20)
        written.set()

    outage = cloud.outage(PATCH)
    cloud.serve(answer)
    prompt = cloud.prompt("hi")
    assert written.wait(PATIENCE)
    outage.clear()
    assert len(prompt.wait().text) == 4 << 20


@pytest.mark.parametrize("on_the_loop", [True, False])
def test_a_call_that_waits_warns_once_if_it_is_made_on_the_loop(cloud, caplog, on_the_loop):
    async def answer(prompt):
        for _ in range(2):
            if on_the_loop:
                prompt.history()
            else:
                await asyncio.get_running_loop().run_in_executor(None, prompt.history)
        return "done"

    cloud.serve(answer)
    assert cloud.prompt("hi").wait().text == "done"
    assert sum("asyncio.to_thread" in each.message for each in caplog.records) == on_the_loop


@pytest.mark.cloud(lease_ttl=2)
def test_a_task_is_cancelled_with_its_lease(cloud):
    ended = []

    async def answer(prompt):
        yield "working"
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(prompt.cancelled.is_set())

    cloud.serve(answer)
    prompt = cloud.prompt("hi")
    cloud.wait_until(lambda: prompt.text)
    cloud.fence_lease()
    assert until(lambda: ended) == [True]


def test_a_write_is_judged_by_its_own_prompt_whatever_task_makes_it(cloud):
    contexts = []

    def answer(prompt):
        contexts.append(contextvars.copy_context())  # as a task that the first handler starts has
        contexts[0].run(prompt.reply.write, prompt.text)
        contexts[0].run(prompt.reply.flush)
        contexts[0].run(prompt.history)
        if prompt.text == "first":
            prompt.cancelled.wait(PATIENCE)

    cloud.serve(answer)
    first = cloud.prompt("first")
    cloud.wait_until(lambda: first.text)
    cloud.press_stop(first)
    first.wait()
    second = cloud.prompt("second").wait()
    assert (second.outcome, second.text) == ("succeeded", "second")


@pytest.mark.parametrize("is_async", [False, True])
def test_with_no_new_threads_a_prompt_streams_ends_and_can_be_stopped(cloud, monkeypatch, is_async):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    def stall(prompt):
        ended = threading.Event()
        prompt.on_cancel(lambda: called.append(1) or ended.set())
        prompt.reply.write("working")
        prompt.progress("half")
        return "" if prompt.text == "quick" else str(ended.wait(PATIENCE))

    async def stall_async(prompt):
        return await asyncio.get_running_loop().run_in_executor(None, stall, prompt)

    called = []
    harness = cloud.serve(stall_async if is_async else stall)
    harness.realtime.wait(PATIENCE)
    harness.chat.close()
    monkeypatch.setattr(threads, "spawn", refuse)
    prompt = cloud.prompt("slow")
    cloud.wait_until(lambda: prompt.text and len(prompt.messages) == 2)
    cloud.press_stop(prompt)
    assert prompt.wait().outcome == "cancelled" and until(lambda: called)
    assert cloud.prompt("quick").wait().text == "working"
