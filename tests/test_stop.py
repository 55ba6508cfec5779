"""Stop is a stored fact: wherever the socket may have missed it, the rows decide."""

import dataclasses

import pytest

from beeos.delivery import _intake
from beeos.delivery._intake import Intake
from beeos.harness import _stop
from support import PATIENCE, READ, RUN_START, session, until

LIST, TOKEN = "runtimeConversationMessagesList", "runtimeRealtimeTokenCreate"


@pytest.fixture
def ran():
    return []


@pytest.fixture
def answer(ran):
    def handler(prompt):
        ran.append(prompt.text)
        if prompt.text == "long":
            prompt.reply.write("working")
            prompt.cancelled.wait(PATIENCE)
        return "done"

    return handler


def cut_socket(cloud, harness):
    """Gives the fault that keeps it down."""
    outage = cloud.outage(TOKEN)
    cloud.drop_socket("realtime", 3014)  # which also forgets where a replay would begin
    until(lambda: harness.realtime.state != "connected")
    return outage


@pytest.mark.parametrize("newest_first", [False, True])
def test_a_stop_from_before_the_start_keeps_its_prompt_from_running(
    cloud, answer, ran, newest_first
):
    cloud._chat.newest_first = newest_first
    prompts = [cloud.prompt(str(number)) for number in range(30)]
    for _ in range(250):  # so that the Stops are pages away from their prompts
        cloud.add_turn("assistant", "aside")
    for prompt in prompts[::2]:
        cloud.press_stop(prompt)
    cloud.serve(answer)
    assert [each.wait().outcome for each in prompts] == ["cancelled", "succeeded"] * 15
    assert ran == [str(number) for number in range(1, 30, 2)]
    assert prompts[0].reply["stop_reason"] == "user_stop"


@pytest.mark.cloud(redelivery_after=1)
def test_a_stop_that_the_last_process_heard_holds_for_the_next(cloud, answer, ran):
    first = cloud.serve(answer, drain_timeout=0, renew_interval=0.1)
    head, queued = cloud.prompt("long"), cloud.prompt("queued")
    until(lambda: head.text and first.stats()["operations_held"] == 2)
    first.stop()
    cloud.press_stop(queued)
    cloud.serve(answer, renew_interval=0.1)
    assert (queued.wait().outcome, ran) == ("cancelled", ["long"])


@pytest.mark.parametrize("socket_returns", [True, False])
def test_a_stop_in_a_gap_ends_the_running_reply(cloud, answer, monkeypatch, socket_returns):
    monkeypatch.setattr(_stop, "LOOK_EVERY", 3600 if socket_returns else 0.05)
    harness = cloud.serve(answer)
    prompt = cloud.prompt("long")
    cloud.wait_until(lambda: prompt.text)
    outage = cut_socket(cloud, harness)
    cloud.inject(LIST, status=503, times=0 if socket_returns else 3)
    cloud.press_stop(prompt)
    if socket_returns:
        outage.clear()
    assert (prompt.wait().outcome, prompt.text) == ("cancelled", "working")


def test_with_no_socket_a_prompt_waits_until_the_rows_can_be_read(cloud, answer, ran):
    cloud.serve(answer, realtime=False)
    outage = cloud.outage(LIST)
    stopped, other = cloud.prompt("stopped"), cloud.prompt("other")
    until(lambda: outage.hits > 1 and cloud.requests(RUN_START))
    cloud.press_stop(stopped)
    outage.clear()
    assert (stopped.wait().outcome, other.wait().outcome) == ("cancelled", "succeeded")
    assert ran == ["other"]


@pytest.mark.parametrize("body", [None, b"404 page not found"])
def test_a_cloud_that_has_no_history_still_gets_its_replies(cloud, answer, body):
    cloud.inject(LIST, status=404, body=body, times=1000)
    harness = cloud.serve(answer, realtime=False)
    assert cloud.prompt("hi").wait().text == "done" and harness.stats()["missing"]["history"]


def test_one_refusal_does_not_let_a_stopped_prompt_run(cloud, answer, ran):
    cloud.press_stop(prompt := cloud.prompt("hi"))
    cloud.inject(LIST, status=404, times=2)
    cloud.serve(answer)
    assert (prompt.wait().outcome, ran) == ("cancelled", [])


@pytest.mark.parametrize("rows_are_published", [True, False])
def test_nothing_is_read_while_the_socket_is_up(cloud, answer, monkeypatch, rows_are_published):
    if not rows_are_published:
        monkeypatch.setattr(_intake, "RETURN_WITHIN", 0)  # as once the start is long past
        cloud._chat.on_created = lambda row: None
    cloud.serve(answer).realtime.wait(PATIENCE)
    for _ in range(2):  # the second comes by a read that began after the socket was up
        cloud.prompt("warm").wait()
    before = len(cloud.requests(LIST))
    for prompt in [cloud.prompt("hi", conversation_id=str(number % 3)) for number in range(60)]:
        prompt.wait()
    assert len(cloud.requests(LIST)) == before


def test_a_stop_that_was_heard_and_forgotten_is_read_again(cloud, answer, ran, monkeypatch):
    monkeypatch.setattr(_stop, "_REMEMBERED_STOPS", 1)
    harness = cloud.serve(answer, workers=1, prefetch=1)
    harness.realtime.wait(PATIENCE)
    head = cloud.prompt("long")
    cloud.wait_until(lambda: head.text)
    prompts = [cloud.prompt("late", conversation_id=str(number)) for number in range(5)]
    for prompt in (*prompts, head):
        cloud.press_stop(prompt)
    assert {each.wait().outcome for each in prompts} == {"cancelled"} and ran == ["long"]


def outcome_of_a_duplicate(cloud, harness, prompt):
    """It comes once the socket is up and the queue has been empty, ahead of the redelivery."""
    until(lambda: prompt._ledger.handed_out)  # or the batch that is lost would hold "warm" too
    until(lambda: not harness.stats()["missing"]["realtime"])
    for _ in range(2):  # the second comes by a read that began after the socket was up
        cloud.prompt("warm", conversation_id="other").wait()
    cloud.duplicate(prompt)
    cloud.wait_until(lambda: prompt.response)
    return prompt.outcome


@pytest.fixture
def long_past_the_start(monkeypatch):
    """The first wait for strays is over, so only what the test does can begin another."""
    expect_strays = Intake._expect_strays
    monkeypatch.setattr(
        Intake, "_expect_strays", lambda _: setattr(Intake, "_expect_strays", expect_strays)
    )


def test_a_stop_holds_for_the_duplicate_of_a_delivery_that_the_last_process_held(
    cloud, answer, ran
):
    first = cloud.serve(answer, drain_timeout=0)
    head, prompt = cloud.prompt("long"), cloud.prompt("stopped")
    until(lambda: head.text and first.stats()["operations_held"] == 2)
    first.stop()
    cloud.press_stop(prompt)
    harness = cloud.serve(answer)
    assert outcome_of_a_duplicate(cloud, harness, prompt) == "cancelled" and "stopped" not in ran


@pytest.mark.usefixtures("long_past_the_start")
def test_a_stop_holds_for_the_duplicate_of_a_delivery_that_was_lost(cloud, answer, ran):
    cloud.press_stop(prompt := cloud.prompt("stopped"))
    cloud.inject(READ, drop=True, after_commit=True)
    harness = cloud.serve(answer)
    assert outcome_of_a_duplicate(cloud, harness, prompt) == "cancelled" and "stopped" not in ran


@pytest.mark.usefixtures("long_past_the_start")
def test_a_stop_holds_for_the_duplicate_of_a_delivery_that_outlasted_its_lease(
    cloud, answer, ran, monkeypatch
):
    admit = Intake._admit

    def admit_too_late_once(intake, deliveries, held):
        monkeypatch.setattr(Intake, "_admit", admit)
        admit(intake, deliveries, dataclasses.replace(held, runtime_epoch="0"))

    monkeypatch.setattr(Intake, "_admit", admit_too_late_once)
    cloud.press_stop(prompt := cloud.prompt("stopped"))
    harness = cloud.serve(answer)
    assert outcome_of_a_duplicate(cloud, harness, prompt) == "cancelled" and "stopped" not in ran


@pytest.mark.usefixtures("long_past_the_start")
def test_a_stop_holds_for_the_duplicate_of_a_delivery_that_went_back(cloud, answer, ran):
    harness = cloud.serve(answer)
    head, prompt = cloud.prompt("long"), cloud.prompt("stopped")
    until(lambda: ran and harness.stats()["operations_held"] == 2)
    outage = cut_socket(cloud, harness)
    session(harness)._roster.operations()[1].release()
    cloud.cancel(head).wait()
    cloud.press_stop(prompt)
    outage.clear()
    assert outcome_of_a_duplicate(cloud, harness, prompt) == "cancelled" and "stopped" not in ran


def test_a_tool_that_stop_cuts_short_is_stored_as_interrupted(cloud):
    def answer(prompt):
        with prompt.reply.tool("look") as tool:
            tool.result("seen")
        with prompt.reply.tool("deploy"):
            prompt.reply.flush()
            prompt.cancelled.wait(PATIENCE)

    cloud.serve(answer)
    prompt = cloud.prompt("hi")
    cloud.wait_until(lambda: len(prompt.reply.get("parts", ())) == 3)
    cloud.press_stop(prompt)
    _, seen, use, result = prompt.wait().reply["parts"]
    assert (seen["content"], use["state"], result["tool_use_id"]) == ("seen", "done", use["id"])
    assert result["is_error"] and "interrupted" in result["content"]


def test_a_prompt_that_waited_for_a_worker_after_its_start_looks_again(
    cloud, answer, ran, monkeypatch
):
    monkeypatch.setattr(_stop, "LOOK_EVERY", 3600)
    slow = cloud.inject(RUN_START, status=503, times=1000, when=lambda r: "/slow/" in r.target)
    harness = cloud.serve(answer, workers=1, realtime=False)
    stopped, other = cloud.prompt("stopped", conversation_id="slow"), cloud.prompt("long")
    until(lambda: ran)
    slow.clear()
    until(lambda: session(harness)._services.workers._returning)
    cloud.inject(LIST, status=503, times=2)
    cloud.press_stop(stopped)
    cloud.cancel(other)
    assert (stopped.wait().outcome, ran) == ("cancelled", ["long"])
