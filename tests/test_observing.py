"""`around`, the reason for a cancel, the times of an operation, and where a handler is."""

import asyncio
import contextlib
import contextvars
import json
import logging
import threading
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from beeos import Harness, OperationError
from beeos.errors import ConfigError
from beeos.harness import _event_loop
from support import PATIENCE, posix_only, runner, until
from test_operating import get


def test_wrappers_surround_every_kind_of_handler_in_order(cloud, harness):
    steps, span = [], contextvars.ContextVar("span")

    def wrapper(name):
        @contextlib.contextmanager
        def wrap(call):
            thread = threading.current_thread()
            span.set(f"{name} {call.method}")
            steps.append(f"<{name}")
            yield
            assert threading.current_thread() is thread and call.operation_id
            steps.append(f"{name}>")

        return wrap

    async def run(call):
        return steps.append(span.get()) or "done"

    def answer(prompt):
        yield "text"
        steps.append(span.get())

    for name in "ab":
        harness.around(wrapper(name))
    harness.on_prompt(answer)
    harness.on("cron/run")(run)
    harness.on_request(run)
    cloud.serve(harness).realtime.wait(PATIENCE)
    cloud.prompt("hi").wait()
    cloud.call("cron/run").wait()
    asked = cloud.ask("hi")
    cloud.wait_until(lambda: cloud.answers(asked))
    methods = "session/prompt", "cron/run", "agent_request"
    assert steps == [step for each in methods for step in ("<a", "<b", f"b {each}", "b>", "a>")]


def test_a_wrapper_can_refuse_and_sees_a_failure(cloud, harness):
    seen = []

    @harness.around
    @contextlib.contextmanager
    def guard(call):
        if call.conversation_id == "stranger":
            raise OperationError("UNAUTHORIZED_TARGET")
        try:
            yield
        except KeyError as error:
            seen.append(error.args)
            raise

    harness.on_prompt(lambda prompt: {}[prompt.conversation_id])
    cloud.serve(harness)
    codes = [cloud.prompt("hi", conversation_id=each).wait().code for each in ("stranger", "known")]
    assert (codes, seen) == (["UNAUTHORIZED_TARGET", "RUNTIME_EXECUTION_FAILED"], [("known",)])


@pytest.mark.cloud(clock_offset=600)
@pytest.mark.parametrize("reason", ["user", "deadline", "lease", "shutdown", "idempotent"])
def test_a_handler_learns_why_it_is_cancelled_and_by_when(cloud, reason):
    seen = []

    def answer(prompt):
        seen.append((prompt.cancel_reason, prompt.deadline - time.time()))
        prompt.cancelled.wait(PATIENCE)
        seen.append(prompt.cancel_reason)

    harness = Harness(**cloud.settings, drain_timeout=0)
    harness.on_prompt(answer, idempotent=reason == "idempotent")
    cloud.serve(harness)
    seconds = 3 if reason == "deadline" else 100
    prompt = cloud.prompt("hi", deadline=seconds)
    until(lambda: seen)
    causes = {"user": lambda: cloud.cancel(prompt), "deadline": list, "lease": cloud.fence_lease}
    causes.get(reason, harness.stop)()
    until(lambda: len(seen) == 2)
    assert seen[0][0] is None and seconds - PATIENCE < seen[0][1] < seconds + 3
    assert seen[1] == reason.replace("idempotent", "shutdown")


def test_each_operation_gets_one_line_and_is_in_the_histograms(cloud, caplog):
    caplog.set_level(logging.INFO, "beeos")
    harness = cloud.serve(lambda prompt: "private words", health_port=0)
    prompt, _ = cloud.prompt("private words").wait(), cloud.call("made/up").wait()
    (line,) = [each.message for each in caplog.records if prompt.id in each.message]
    assert f"conversation={cloud.conversation_id!r} outcome=succeeded wait=" in line
    assert "first_text=" in line and "duration=" in line and "private" not in caplog.text
    families = text_string_to_metric_families(get(harness, "/metrics").text)
    counts = {
        (each.name, sample.labels["method"]): sample.value
        for each in families
        for sample in each.samples
        if sample.labels.get("le") == "+Inf"
    }
    assert counts == {
        ("beeos_operation_wait_seconds", "session/prompt"): 1,
        ("beeos_operation_first_text_seconds", "session/prompt"): 1,
        ("beeos_operation_duration_seconds", "session/prompt"): 1,
        ("beeos_operation_duration_seconds", "other"): 1,
    }


@pytest.mark.parametrize("is_async", [False, True])
@posix_only("relay")
def test_a_stuck_handler_shows_where_it_is(cloud, gate, caplog, is_async):
    def blocks_here(prompt):
        yield "working"
        gate.wait()

    async def waits_here():
        while not gate.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.5)

    async def awaits(prompt):
        yield "working"
        await waits_here()

    def status(*flags):
        return runner("status", "--state-dir", cloud.state_dir, *flags).stdout

    place = "waits_here" if is_async else "blocks_here"
    harness = cloud.serve(awaits if is_async else blocks_here, relay=True, cancel_grace=0)
    first, second = cloud.prompt("a"), cloud.prompt("b")
    until(lambda: first.text and harness.stats()["operations_held"] == 2)
    held = json.loads(status("--json"))["operations"]
    assert [(each["operation_id"], each["phase"], each["stack"]) for each in held] == [
        (first.id, "running", None),
        (second.id, "waiting", None),
    ]
    cloud.press_stop(second)
    cloud.press_stop(first)
    until(lambda: "still runs" in caplog.text)
    shown = status("--stacks")
    gate.set()
    assert place in caplog.text and place in shown and "  stuck " in shown


def test_a_stack_goes_on_into_an_async_generator():
    class Forever:
        def __await__(self):
            yield

    async def model():
        yield await Forever()

    async def handler():
        async for _ in model():
            pass

    pending = handler()
    pending.send(None)
    assert "in model" in "".join(
        f"in {each.f_code.co_name}" for each in _event_loop._frames(pending)
    )
    pending.close()


def test_a_wrapper_that_cannot_work_is_refused_at_once(cloud):
    def bare(call):
        yield

    @contextlib.asynccontextmanager
    async def awaiting(call):
        yield

    for wrapper in (bare, awaiting):
        with pytest.raises(ConfigError, match="@contextmanager"):
            Harness(**cloud.settings).around(wrapper)
