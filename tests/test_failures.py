"""A failure is never a success, and a Stop holds while a wrapper waits."""

import contextlib
import threading
import time

import pytest

from beeos import Harness, OperationError
from beeos.errors import ApiError
from beeos.harness import _stop
from support import APPEND, PATIENCE, is_response, until


def swallowing(call):
    return contextlib.suppress(Exception)


def half_an_answer(prompt):
    yield "The total is "
    raise RuntimeError("the database is down")


async def failing(call):
    raise OperationError("INVALID_INVOCATION", "no")


def test_a_wrapper_that_swallows_an_exception_makes_no_success(cloud, harness):
    seen = []

    @harness.around
    @contextlib.contextmanager
    def outer(call):
        try:
            yield
        except Exception as error:
            seen.append(type(error))

    harness.around(swallowing)
    harness.on_prompt(half_an_answer)
    harness.on("models/list")(failing)
    harness.on_request(half_an_answer)
    cloud.serve(harness).realtime.wait(PATIENCE)
    prompt = cloud.prompt("hi").wait()
    assert (prompt.outcome, prompt.reply["state"]) == ("failed", "failed")
    assert cloud.call("models/list").wait().code == "INVALID_INVOCATION"
    request = cloud.ask("hi")
    assert cloud.wait_until(lambda: cloud.answers(request))[0]["type"] == "agent_reply_error"
    assert seen == [RuntimeError, OperationError, RuntimeError]


def test_nor_does_one_that_swallows_an_inner_wrappers_refusal(cloud, harness):
    def refusing(call):
        raise OperationError("UNAUTHORIZED_TARGET")

    harness.around(swallowing)
    harness.around(refusing)
    harness.on_prompt(lambda prompt: "ran")
    cloud.serve(harness)
    assert cloud.prompt("hi").wait().code == "UNAUTHORIZED_TARGET"


@pytest.mark.parametrize("kind", ["prompt", "prompt with no socket", "request"])
def test_a_stop_while_a_wrapper_waits_keeps_the_handler_from_running(
    cloud, gate, monkeypatch, kind
):
    monkeypatch.setattr(_stop, "LOOK_EVERY", 3600)
    harness = Harness(**cloud.settings, realtime=kind != "prompt with no socket")
    entered, left, ran, calls = threading.Event(), threading.Event(), [], []

    @harness.around
    @contextlib.contextmanager
    def waiting(call):
        calls.append(call)
        entered.set()
        gate.wait(PATIENCE)
        time.sleep(0.02)  # long enough to count as a wait
        try:
            yield
        finally:
            left.set()

    (harness.on_request if kind == "request" else harness.on_prompt)(ran.append)
    cloud.serve(harness)
    asked = cloud.ask("send") if kind == "request" else cloud.prompt("send")
    assert entered.wait(PATIENCE)
    if kind == "request":
        cloud.publish({"id": "stop", "type": "chat_cancel", "reply_to": asked["id"]})
    else:
        cloud.press_stop(asked)
    if kind != "prompt with no socket":
        until(calls[0].cancelled.is_set)
    gate.set()
    assert left.wait(PATIENCE) and not ran and calls[0].cancel_reason == "user"


def counted(harness):
    until(lambda: any(harness.stats()["operations_total"].values()))
    return [name for name, count in harness.stats()["operations_total"].items() if count]


@pytest.mark.parametrize(("status", "outcome"), [(400, "abandoned"), (413, "failed")])
def test_a_response_that_cloud_refuses_is_counted_as_what_it_became(cloud, status, outcome):
    cloud.inject(APPEND, status=status, code="refused", when=is_response)
    harness = cloud.serve(lambda prompt: "done")
    cloud.prompt("hi")
    assert counted(harness) == [outcome]


@pytest.mark.parametrize("handler", [lambda r: r.fail("no") and None, lambda r: "x" * (2 << 20)])
def test_a_request_that_gets_a_failure_is_counted_as_failed(cloud, harness, handler):
    harness.on_request(handler)
    cloud.serve(harness).realtime.wait(PATIENCE)
    cloud.ask("hi")
    assert counted(harness) == ["failed"]


@pytest.mark.parametrize("kind", ["harness", "lease client"])
@pytest.mark.parametrize(
    ("leaving", "raised"), [(None, ApiError), (SystemExit, ApiError), (KeyError, KeyError)]
)
def test_leaving_the_block_raises_what_ended_it(cloud, new_leases, tmp_path, kind, leaving, raised):
    cloud.serve(print).stop()
    empty = {"state_dir": tmp_path / "empty"}
    subject = Harness(**{**cloud.settings, **empty}) if kind == "harness" else new_leases(**empty)
    assert subject.error is None
    with pytest.raises(raised), subject:
        until(lambda: subject.error)
        if leaving:
            raise leaving
    assert subject.error.code == "owner_reset_required"
