"""Busy conversations, stuck handlers and large replies."""

import math

import pytest

from beeos._runtime import scheduler
from beeos.chat import _draft
from support import PATCH, PATIENCE, RENEW, until


def slow(prompt):
    return str(prompt.text != "slow" or prompt.cancelled.wait())


def test_500_prompts_that_wait_for_one_conversation_hold_up_nothing_else(cloud):
    harness = cloud.serve(slow, drain_timeout=0)
    busy = [cloud.prompt("slow") for _ in range(501)]
    assert cloud.prompt("hi", conversation_id="other").wait().outcome == "succeeded"
    cloud.cancel(busy[0])
    assert busy[0].wait().outcome == "cancelled"
    until(lambda: busy[1].messages and harness.stats()["operations_held"] == 500)


def test_past_their_own_bound_they_fill_the_prefetch_and_the_rest_stay_in_cloud(cloud, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_WAITING", 10)
    monkeypatch.setattr(scheduler, "SLOW_AFTER", PATIENCE)  # a slow start makes room for one more
    for _ in range(50):
        cloud.prompt("slow")
    cloud.serve(slow, workers=2, prefetch=3, renew_interval=0.02, drain_timeout=0)
    cloud.wait_until(
        lambda: [len(r.json["deliveryIds"]) for r in cloud.requests(RENEW)].count(15) > 3
    )
    assert len(cloud._operations.claimed) == 15


def test_with_any_number_of_stuck_handlers_a_conversation_is_served_or_health_fails(cloud, gate):
    def answer(prompt):
        entered.add(prompt.operation_id)
        return str(prompt.text == "hi" or gate.wait())

    entered = set()  # it counts as running a little earlier, when a cancel still keeps it out
    harness = cloud.serve(answer, workers=2, cancel_grace=0)
    for stuck in (1, 2, 3, 4):
        prompt = cloud.prompt("hang")
        until(lambda: harness.stats()["handlers_running"] and prompt.id in entered)  # noqa: B023
        cloud.cancel(prompt)
        until(lambda: harness.stats()["handlers_stuck"] == stuck)  # noqa: B023
        assert harness.stats()["healthy"] == (stuck < 4)
        assert stuck == 4 or cloud.prompt("hi").wait().outcome == "succeeded"
    gate.set()
    assert cloud.prompt("hi").wait().outcome == "succeeded" and harness.stats()["healthy"]


def test_a_growing_body_sends_only_its_new_end(cloud):
    def answer(prompt):
        for count in range(1, 101):
            prompt.reply.set_body("é" * 1000 * count)
            prompt.reply.flush()

    cloud.serve(answer)
    assert cloud.prompt("hi").wait().text == "é" * 100_000
    assert sum(len(request.body) for request in cloud.requests(PATCH)) < 210_000


def test_parts_are_paced_by_their_size_and_text_passes_them():
    draft, sent = _draft.Draft({"id": "m"}), 0
    for millisecond in range(3000):
        draft.put_part({"type": "thinking", "text": "x" * 70}, None)
        draft.append("x")
        patch = draft.take_patch(millisecond / 1000)
        sent += len(str(patch))
        assert draft.unsent == 0 or "parts" in patch
    assert sent < 1_000_000


@pytest.mark.parametrize("limit", [1 << 20, 700_000])
def test_text_and_parts_that_fit_apart_are_not_joined(cloud, limit):
    cloud.inject(PATCH, status=413, times=math.inf, when=lambda request: len(request.body) > limit)
    text, part = "\x01" * 120_000, {"type": "text", "text": "x" * 600_000}
    cloud.serve(lambda prompt: (prompt.reply.add_part(part), text)[1])
    prompt = cloud.prompt("hi").wait()
    assert (prompt.outcome, prompt.text, prompt.reply["parts"]) == ("succeeded", text, [part])


@pytest.mark.parametrize("streamed", [False, True])
def test_a_413_is_answered_by_sending_less(cloud, streamed):
    cloud.proxy_page(PATCH, 413, times=math.inf, when=lambda request: len(request.body) > 4096)
    text, part = "🐝" * 20_000, {"type": "text", "text": "x" * 3000}
    cloud.serve(lambda p: [text, part] if streamed else (p.reply.add_part(part), text)[1])
    prompt = cloud.prompt("hi").wait()
    assert (prompt.outcome, prompt.text, prompt.reply["parts"]) == ("succeeded", text, [part])
