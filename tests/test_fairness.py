"""Conversations whose calls fail or crawl hold up no other."""

import math

import pytest

from beeos._runtime import scheduler
from support import APPEND, PATCH, PATIENCE, RUN_FINISH, RUN_START, session, until


@pytest.fixture(autouse=True)
def quickly_slow(monkeypatch):
    monkeypatch.setattr(scheduler, "SLOW_AFTER", 0.05)


def sicken(cloud, operation, **fault):
    return cloud.inject(operation, times=math.inf, when=lambda r: "/sick" in r.target, **fault)


@pytest.mark.parametrize("fault", [{"status": 503}, {"delay": 60}])
@pytest.mark.parametrize("operation", [RUN_START, PATCH, RUN_FINISH])
def test_more_sick_conversations_than_workers_and_prefetch(cloud, operation, fault):
    sicken(cloud, operation, **fault)
    cloud.serve(lambda prompt: "hi", workers=2, prefetch=1, drain_timeout=0)
    for number in range(6):
        cloud.prompt("hi", conversation_id=f"sick{number}")
    assert cloud.prompt("hi").wait().text == "hi"
    cloud.fence_lease(60)  # so that the stop has no last reports to wait for


def test_one_conversations_failing_reports_delay_no_stop_and_no_prompt(cloud):
    def answer(prompt):
        yield "working"
        if prompt.text == "long":
            prompt.cancelled.wait(PATIENCE)

    sick = sicken(cloud, PATCH, status=503)
    harness = cloud.serve(answer)
    long = cloud.prompt("long", conversation_id="well")
    late = [cloud.prompt("late", conversation_id="sick", deadline=-5) for _ in range(60)]
    until(lambda: long.text and harness.stats()["operations_held"] == 61)
    cloud.press_stop(long)
    assert (long.wait().outcome, cloud.prompt("hi").wait().outcome) == ("cancelled", "succeeded")
    sick.clear()
    assert {each.wait().outcome for each in late} == {"expired"}


@pytest.mark.parametrize("stopped", [False, True])
def test_a_slow_start_waits_for_a_worker_again(cloud, gate, stopped):
    ran = []
    sick = sicken(cloud, RUN_START, status=503)
    harness = cloud.serve(lambda p: ran.append(p.text) or str(gate.wait(PATIENCE)), workers=1)
    slow = cloud.prompt("slow", conversation_id="sick")
    cloud.prompt("other")
    until(lambda: ran)
    sick.clear()
    until(lambda: session(harness)._services.workers._returning)
    if stopped:
        cloud.press_stop(slow)
        assert slow.wait().outcome == "cancelled"
    assert ran == ["other"]
    gate.set()
    slow.wait()
    assert ran == (["other"] if stopped else ["other", "slow"])
    assert len(cloud.requests(APPEND)) <= 4


def test_a_second_look_for_a_stop_steps_aside_too(cloud, gate):
    ran, rows = [], "runtimeConversationMessagesList"
    slow = sicken(cloud, RUN_START, status=503)
    harness = cloud.serve(
        lambda p: ran.append(p.text) or str(gate.wait(PATIENCE)), workers=1, realtime=False
    )
    sick = cloud.prompt("sick", conversation_id="sick")
    cloud.prompt("first")
    until(lambda: ran)
    slow.clear()
    until(lambda: session(harness)._services.workers._returning)
    failing = sicken(cloud, rows, status=503)
    gate.set()
    cloud.prompt("second").wait()
    assert ran == ["first", "second"]
    failing.clear()
    assert sick.wait().outcome == "succeeded"
