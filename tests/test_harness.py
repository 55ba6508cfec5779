"""Handlers, from a delivery to its acknowledgement."""

import sys
import threading

import pytest

from beeos import Harness, OperationError
from beeos.errors import ConfigError
from beeos.wire._routes import METHODS
from support import (
    APPEND,
    PATCH,
    PATIENCE,
    READ,
    RENEW,
    RUN_FINISH,
    RUN_START,
    TEXT,
    session,
    until,
)


def test_a_prompt_streams_and_is_reported_in_order(cloud, gate):
    def answer(prompt):
        yield prompt.text
        gate.wait()
        yield None
        yield {"type": "source", "url": "https://example.com"}
        yield " more"

    cloud.serve(answer)
    prompt = cloud.prompt(TEXT)
    cloud.wait_until(lambda: prompt.text == TEXT)
    assert prompt.reply["state"] == "streaming"
    gate.set()
    assert (prompt.wait().text, prompt.result) == (TEXT + " more", {"stopReason": "end_turn"})
    assert prompt.reply["parts"][0]["type"] == "source" and len(cloud.messages()) == 2
    steps = [r.operation for r in cloud.requests() if r.method != "GET" and r.operation != READ]
    steps = [
        step for step in steps if step not in ("runtimeRealtimeTokenCreate", "runtimeHeartbeat")
    ]
    steps = [step for step, before in zip(steps[1:], steps) if step != before]
    assert set(steps[:2]) == {RUN_START, APPEND}
    assert steps[2:] == [PATCH, RUN_FINISH, APPEND, "runtimeDeliveriesAck"]


def test_what_a_prompt_carries(cloud):
    seen = []
    cloud.serve(seen.append)
    blob = {"type": "image", "blobRef": "beeos-file://1"}
    sent = cloud.prompt("one", attachments=[blob, {"type": "text", "text": "two"}]).wait()
    prompt = seen[0]
    assert (prompt.text, prompt.attachments) == ("one\ntwo", [blob])
    assert (prompt.operation_id, prompt.conversation_id) == (sent.id, cloud.conversation_id)
    assert sent.reply["state"] == "completed"


def test_what_a_generator_returns_is_its_last_piece(cloud):
    def answer(prompt):
        if prompt.text == "both":
            yield "a"
        return "b"

    cloud.serve(answer)
    assert [cloud.prompt(text).wait().text for text in ("both", "early")] == ["ab", "b"]


def test_a_forgotten_return_is_logged(cloud, caplog):
    cloud.serve(lambda prompt: prompt.reply.write(prompt.text.strip()))
    assert cloud.prompt("x").wait().text == "x" and "is empty" not in caplog.text
    assert cloud.prompt(" ").wait().outcome == "succeeded" and "is empty" in caplog.text


def test_the_constructor_points_to_from_env(beeos_cloud):
    with pytest.raises(ConfigError, match=r"Harness\.from_env\(\) to read AGENT_GATEWAY_URL"):
        Harness()


def test_a_lone_string_is_one_capability(cloud):
    cloud.serve(print, capabilities="canvas")
    assert "canvas" in cloud.requests("runtimeRegister")[0].json["capabilities"]


def test_an_operation_that_nobody_takes_says_so(cloud):
    with pytest.raises(TimeoutError, match="Is an agent being served"):
        cloud.prompt("x").wait(0)


def test_parts_that_cloud_put_in_the_reply_survive(cloud):
    prompt = cloud.prompt("hi")
    prompt._reply.fields["parts"] = [{"type": "custom", "kind": "k", "data": 2**80}]
    cloud.serve(lambda prompt: [{"type": "text", "text": "ours"}])
    assert [part.get("data") for part in prompt.wait().reply["parts"]] == [2**80, None]


@pytest.mark.parametrize(
    ("end", "state", "outcome"),
    [
        (lambda reply: reply.refuse("no"), "refused", "succeeded"),
        (lambda reply: reply.complete("max_tokens"), "completed", "succeeded"),
        (lambda reply: reply.fail(), "failed", "failed"),
        (lambda reply: reply.cancel(), "cancelled", "cancelled"),
    ],
)
def test_a_handler_can_end_its_own_reply(cloud, end, state, outcome):
    def answer(prompt):
        end(prompt.reply)
        yield "ignored"

    cloud.serve(answer)
    prompt = cloud.prompt("hi").wait()
    assert (prompt.reply["state"], prompt.outcome) == (state, outcome)
    assert "ignored" not in prompt.text


def test_all_29_methods_go_through(cloud, harness):
    for method in METHODS:
        harness.on(method)(lambda call: call.method)
    cloud.serve(harness, grants="require")
    assert len(METHODS) == 29 and cloud.prompt("hi").wait().text == "session/prompt"
    calls = [cloud.call(method) for method in METHODS[1:]]
    assert tuple(call.wait().result for call in calls) == METHODS[1:]


def test_exactly_the_handled_methods_are_advertised(cloud):
    harness = Harness(**cloud.settings, capabilities=["subagents"])
    harness.on("models/list")(print)
    harness.on_prompt(print)
    cloud.serve(harness)
    offer = cloud.requests("runtimeRegister")[0].json
    assert offer["runtimeMethods"] == ["session/prompt", "session/cancel", "models/list"]
    assert offer["capabilities"] == ["transport", "models", "conversation.control", "subagents"]


def test_mistakes_in_registering_fail_at_once(cloud, harness):
    with pytest.raises(ConfigError, match="did you mean 'models/list'"):
        harness.on("model/list")
    for wrong in (lambda: None, "text"):
        with pytest.raises(ConfigError, match="a handler is"):
            harness.on_prompt(wrong)
    harness.on_prompt(print)
    with pytest.raises(ConfigError, match="already has"):
        harness.on("session/prompt")(print)
    cloud.serve(harness)
    with pytest.raises(ConfigError, match="before the harness starts"):
        harness.on("models/list")(print)


def test_what_cannot_run_is_refused_with_its_code(cloud, harness):
    ran = []
    harness.on_prompt(ran.append)
    harness.on("session/set_model")(ran.append)
    harness.on("models/list")(ran.append)
    late, broken = cloud.prompt("hi", deadline=-5), cloud.prompt("hi")
    del broken.params["runtimeRunId"]
    cloud.serve(harness)
    central = cloud.call("session/prompt", {"centralChat": {}})
    for operation, code in [
        (cloud.call("cron/list"), "METHOD_NOT_SUPPORTED"),
        (cloud.call("not/known"), "METHOD_NOT_SUPPORTED"),
        (central, "METHOD_NOT_SUPPORTED"),
        (cloud.call("models/list", [1]), "INVALID_INVOCATION"),
        (cloud.call("session/set_model", {"modelOverrideId": 7}), "INVALID_INVOCATION"),
        (cloud.call("session/prompt"), "INVALID_INVOCATION"),
        (broken, "INVALID_INVOCATION"),
        (late, "COMMAND_EXPIRED"),
    ]:
        assert operation.wait().code == code
    assert (late.reply["stop_reason"], broken.reply["state"]) == ("timeout", "failed")
    assert "centralChat" in central.response["error"]["message"] and not ran


def test_a_handler_can_report_progress_and_choose_its_code(cloud, harness):
    @harness.on("skills/install")
    def install(call):
        call.progress("fetch", 1, 2)
        raise OperationError("PROJECTION_BLOCKED", "not now")

    cloud.serve(harness)
    call = cloud.call("skills/install").wait()
    assert call.messages[1]["payload"] == {"phase": "fetch", "current": 1, "total": 2}
    assert (call.code, call.response["error"]["message"]) == ("PROJECTION_BLOCKED", "not now")


@pytest.mark.parametrize("fail", [lambda: {}["hunter2"], lambda: sys.exit("hunter2")])
def test_an_exception_is_logged_but_never_shown(cloud, fail, caplog):
    def answer(prompt):
        yield "so far"
        fail()

    cloud.serve(answer, workers=1)
    for _ in range(2):
        prompt = cloud.prompt("hi").wait()
        assert (prompt.text, prompt.reply["state"]) == ("so far", "failed")
        assert prompt.code == "RUNTIME_EXECUTION_FAILED"
    assert "hunter2" in caplog.text and not any(b"hunter2" in r.body for r in cloud.requests())


def deep(levels):
    value = []
    for _ in range(levels):
        value = [value]
    return value


@pytest.mark.parametrize(
    "make",
    [object, lambda: float("nan"), lambda: b"x", lambda: deep(5000), lambda: "x" * (2 << 20)],
)
def test_a_result_that_cannot_be_sent_fails_its_operation(cloud, harness, make):
    harness.on("models/list")(lambda call: make())
    cloud.serve(harness)
    assert cloud.call("models/list").wait().code == "RUNTIME_EXECUTION_FAILED"


@pytest.mark.parametrize("result", [7, b"bytes", {"a": 1}, [7], "x" * (17 << 20)], ids=type)
def test_a_reply_that_cannot_be_sent_fails(cloud, result):
    cloud.serve(lambda prompt: result)
    assert cloud.prompt("hi").wait().reply["state"] == "failed"


def test_lone_surrogates_are_replaced(cloud, harness):
    harness.on_prompt(lambda prompt: ["a\ud800", "b"])
    harness.on("models/list")(lambda call: {"\udc00": "\udfff"})
    cloud.serve(harness)
    assert cloud.prompt("hi").wait().text == "a\ufffdb"
    assert cloud.call("models/list").wait().result == {"\ufffd": "\ufffd"}


@pytest.mark.cloud(lease_ttl=1.5, redelivery_after=1.5)
def test_a_long_handler_keeps_its_lease_and_its_delivery(cloud, gate):
    cloud.serve(lambda prompt: gate.wait() and "done", renew_interval=0.2)
    prompt = cloud.prompt("hi")
    cloud.wait_until(lambda: len(cloud.requests("runtimeHeartbeat")) > 3 * 4)  # four to a lifetime
    gate.set()
    assert (prompt.wait().text, cloud.epoch, len(prompt._ledger.grants)) == ("done", 1, 1)
    assert cloud.requests(RENEW)


def test_cancel_works_with_every_worker_busy_and_on_a_queued_prompt(cloud, gate):
    ran = []

    def answer(prompt):
        ran.append(prompt)
        yield "partial"
        gate.wait()
        yield "too late"

    cloud.serve(answer, workers=2)
    first, second, queued = (cloud.prompt(name, conversation_id=name) for name in "abc")
    cloud.wait_until(lambda: first.text and second.text)
    assert cloud.cancel(queued).wait().result == {"cancelled": True}
    cloud.call("session/cancel", {"conversationId": "a"})
    for prompt in (queued, first):
        assert (prompt.wait().outcome, prompt.reply["stop_reason"]) == ("cancelled", "user_stop")
    assert {p.text: p.cancelled.is_set() for p in ran} == {"a": True, "b": False}
    gate.set()
    assert (second.wait().text, first.text, len(ran)) == ("partialtoo late", "partial", 2)
    assert cloud.cancel(second).wait().result == {"cancelled": False}


def test_a_cancel_may_name_the_reply_and_may_come_first(cloud):
    prompt = cloud.prompt("hi")
    cloud.call("session/cancel", {"target_message_id": prompt.params["replyMessageId"]})
    cloud._operations._queue[0] = (9, cloud._operations._queue[0][1])
    cloud._operations._queue.sort()
    cloud.serve(lambda prompt: "ran")
    assert (prompt.wait().outcome, prompt.text) == ("cancelled", "")


def test_a_conversation_keeps_its_order_without_holding_workers(cloud, gate):
    order = []

    def answer(prompt):
        order.append(f"+{prompt.text}")
        if prompt.conversation_id == "slow":
            gate.wait()
        order.append(f"-{prompt.text}")

    cloud.serve(answer, workers=2)
    slow = [cloud.prompt(str(number), conversation_id="slow") for number in range(10)]
    cloud.prompt("x", conversation_id="other").wait()
    gate.set()
    slow[-1].wait()
    expected = [f"{sign}{number}" for number in range(10) for sign in "+-"]
    assert [step for step in order if "x" not in step] == expected


@pytest.mark.parametrize("status", [400, 404, 422])
def test_refused_bookkeeping_is_logged_once_and_costs_no_reply(cloud, status, caplog):
    cloud.inject(RUN_START, status=status, message="no such field", times=9)
    cloud.inject(APPEND, status=status, times=9, when=lambda r: "started" in r.json["type"])
    cloud.serve(lambda prompt: "fine")
    assert [cloud.prompt("hi").wait().text for _ in "12"] == ["fine", "fine"]
    assert caplog.text.count("no such field") == 1 and caplog.text.count("going on") == 2


@pytest.mark.parametrize("status", [403, 409])
def test_a_forbidden_run_does_not_run(cloud, status):
    cloud.inject(RUN_START, status=status)
    cloud.serve(lambda prompt: "ran")
    prompt = cloud.prompt("hi").wait()
    assert (prompt.outcome, prompt.reply["state"], prompt.text) == ("failed", "failed", "")


def test_stop_ends_the_poll_drains_and_leaves_no_thread(cloud, gate):
    began = threading.Event()

    def answer(prompt):
        began.set()
        return gate.wait() and "drained"

    harness = cloud.serve(answer)
    running, queued = cloud.prompt("one"), cloud.prompt("two")
    until(lambda: began.is_set() and len(session(harness)._roster.operations()) == 2)
    stopper = threading.Thread(target=harness.stop)
    stopper.start()
    until(lambda: len(session(harness)._roster.operations()) == 1)
    gate.set()
    stopper.join(PATIENCE)
    assert running.text == "drained" and running.acknowledged and not queued.messages
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("beeos")]


def test_the_drain_has_a_limit(cloud):
    def answer(prompt):
        yield "so far"
        prompt.cancelled.wait()

    harness = cloud.serve(answer, drain_timeout=0.05)
    prompt = cloud.prompt("hi")
    cloud.wait_until(lambda: prompt.text)
    harness.stop()
    assert (prompt.outcome, prompt.reply["state"]) == ("outcome_unknown", "failed")
    assert prompt.acknowledged and prompt.text == "so far"


def test_run_works_off_the_main_thread_stops_from_a_handler_and_starts_again(cloud, harness):
    harness.on_prompt(lambda prompt: harness.stop() or "bye")
    for _ in range(2):
        thread = threading.Thread(target=harness.run)
        thread.start()
        assert cloud.prompt("hi").wait().text == "bye"
        thread.join(PATIENCE)
        assert not thread.is_alive()


def test_slow_renewals_do_not_starve_acks(cloud, gate):
    slow = cloud.inject("runtimeDeliveriesRenew", delay=0.1, times=10**6)
    cloud.serve(lambda prompt: str(prompt.text == "now" or gate.wait()), renew_interval=0.02)
    cloud.prompt("later", conversation_id="other")
    until(lambda: slow.hits)
    assert cloud.prompt("now").wait().acknowledged
    gate.set()


def test_a_users_thread_waits_for_the_drain_whatever_its_name(cloud, harness):
    def use():
        with harness:
            until(lambda: harness.stats()["handlers_running"])
        seen.append(prompt.acknowledged)

    harness.on_prompt(lambda prompt: str(until(lambda: not harness.stats()["ready"])))
    prompt, seen = cloud.prompt("hi"), []
    thread = threading.Thread(target=use, name="beeos-agent")
    thread.start()
    thread.join(PATIENCE)
    assert seen == [True]


@pytest.mark.parametrize("is_its_own", [True, False])
def test_what_a_handler_raises_after_a_cancel_is_logged_if_it_is_its_own(cloud, caplog, is_its_own):
    def answer(prompt):
        if prompt.text == "go":
            prompt.reply.write("working")
            prompt.cancelled.wait(PATIENCE)
            {}["rollback"] if is_its_own else prompt.reply.write("late")

    cloud.serve(answer)
    prompt = cloud.prompt("go")
    cloud.wait_until(lambda: prompt.text)
    cloud.cancel(prompt)
    cloud.prompt("next").wait()
    logged = [record.exc_info[0] for record in caplog.records if record.exc_info]
    assert (prompt.wait().outcome, logged) == ("cancelled", [KeyError] if is_its_own else [])
