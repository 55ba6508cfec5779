"""A conversation's order, when deliveries go back to Cloud and when cancels race."""

import math

import pytest

from beeos.harness import _dispatch
from beeos.harness._operation import Phase
from support import APPEND, PATIENCE, RENEW, RUN_FINISH, RUN_START, session, until

pytestmark = pytest.mark.cloud(redelivery_after=0.5, lease_ttl=4)
THROTTLED = {"status": 429, "headers": {"Retry-After": "3600"}}


@pytest.fixture
def heard():
    return []


@pytest.fixture
def serve(cloud, heard, gate):
    def answer(prompt):
        heard.append(prompt.text)
        if prompt.text == "slow":
            gate.wait(PATIENCE)

    return lambda: cloud.serve(answer, renew_interval=0.1)


def test_a_prompt_that_cannot_start_yet_keeps_its_place(cloud, serve, heard):
    cloud.inject(RUN_START, **THROTTLED)
    prompts = [cloud.prompt(text) for text in "abc"]
    serve()
    assert [each.wait().outcome for each in prompts] == ["succeeded"] * 3 and heard == list("abc")


def test_so_does_one_whose_grant_cannot_be_checked_yet(cloud, serve, heard):
    outage = cloud.inject("*", when=lambda request: "jwks" in request.target, **THROTTLED)
    keys, first = session(serve())._dispatcher._verifier.grant_keys._core, cloud.prompt("a")
    until(lambda: outage.hits and keys._failed_at > 0)
    keys._failed_at = -math.inf  # so that the next prompt's grant can be checked at once
    cloud.prompt("b").wait()
    assert first.response and heard == ["a", "b"]


def test_so_does_a_queued_one_that_cloud_takes_back(cloud, serve, heard, gate):
    prompts = [cloud.prompt(text) for text in ("slow", "b", "c")]
    harness = serve()
    until(lambda: len(session(harness)._roster.operations()) == 3)
    gone = list(prompts[1]._ledger.deliveries)
    answer, before = (
        {"status": "renewed", "renewed": [], "notPending": gone},
        session(harness)._roster.operations(),
    )
    cloud.inject(RENEW, status=200, body=answer)
    until(lambda: before[1].phase is Phase.RETURNED)
    gate.set()
    assert prompts[2].wait() and heard == ["slow", "b", "c"]


@pytest.mark.cloud(redelivery_after=3600)
def test_one_that_never_comes_back_is_not_awaited_for_ever(cloud, serve, heard, monkeypatch):
    monkeypatch.setattr(_dispatch, "RETURN_WITHIN", 0.1)
    cloud.inject(RUN_START, **THROTTLED)
    _, second = cloud.prompt("a"), cloud.prompt("b")
    serve()
    assert second.wait() and heard == ["b"]


def test_a_late_cancel_with_no_target_spares_the_next_prompt(cloud, serve):
    settling = cloud.inject(RUN_FINISH, status=503, times=10**6)
    prompts = [cloud.prompt(text) for text in "ab"]
    serve()
    until(lambda: settling.hits)
    assert cloud.call("session/cancel").wait().result == {"cancelled": False}
    settling.clear()
    assert [each.wait().outcome for each in prompts] == ["succeeded"] * 2


def test_cancelling_a_redelivered_prompt_in_line_registers_no_run(cloud, serve, heard, gate):
    _, second = cloud.prompt("slow"), cloud.prompt("b")
    for delivery in cloud._operations.pending.values():
        delivery.count = 1
    serve()
    until(lambda: heard)
    cloud.cancel(second)
    assert second.wait().outcome == "cancelled" and len(cloud.requests(RUN_START)) == 1
    gate.set()


def test_a_run_left_by_an_earlier_delivery_is_finished_even_from_the_line(
    cloud, serve, heard, gate
):
    late = cloud.prompt("late", deadline=-1)
    for delivery in cloud._operations.pending.values():
        delivery.count = 1  # so its run is registered only in order to be finished
    unfinished = cloud.inject(RUN_FINISH, times=10**6, **THROTTLED)
    cloud.prompt("slow")
    serve()
    until(lambda: heard and unfinished.hits)
    unfinished.clear()
    assert late.wait().outcome == "expired" and late._ledger.run["state"] == "failed"
    gate.set()


def test_a_run_cut_off_before_its_handler_is_finished_even_from_the_line(cloud, serve, heard, gate):
    cut, _ = cloud.prompt("cut"), cloud.prompt("slow")
    unanswered = cloud.inject(
        RUN_START, status=503, after_commit=True, times=10**6, when=lambda r: cut.id in str(r.body)
    )
    serve()
    until(lambda: cut._ledger.run)
    next(iter(cloud._operations.pending.values())).order = 9  # so it comes again behind the other
    cloud.expire_lease()
    until(lambda: heard)
    unanswered.clear()
    cloud.cancel(cut)
    assert cut.wait().outcome == "cancelled" and cut._ledger.run["state"] == "cancelled"
    gate.set()


def test_started_goes_beside_the_runs_start_and_the_handler_waits_for_both(cloud):
    seen = []

    def answer(prompt):
        seen.extend(
            each.status for each in cloud.requests() if each.operation in (APPEND, RUN_START)
        )

    cloud.serve(answer)
    for slow in (RUN_START, APPEND):
        cloud.inject(slow, delay=0.3)
        cloud.prompt("hi").wait()
        assert set(seen) == {200}
    cloud.outage(RUN_START)
    held = cloud.prompt("hi")
    cloud.wait_until(lambda: held.messages)
    assert [each["type"] for each in held.messages] == ["runtime_operation_started"]


@pytest.mark.parametrize("senders_are_late", [False, True])
def test_started_comes_before_the_response_even_if_the_run_is_refused(
    cloud, monkeypatch, senders_are_late
):
    harness = cloud.serve(lambda prompt: "never")
    if senders_are_late:
        monkeypatch.setattr(session(harness)._services.http.senders, "submit", lambda job: None)
    cloud.inject(APPEND, delay=0.3)
    cloud.inject(RUN_START, status=409)
    kinds = [each["type"] for each in cloud.prompt("hi").wait().messages]
    assert kinds == ["runtime_operation_started", "runtime_rpc_response"]
