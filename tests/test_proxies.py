"""Only Cloud's word is final, and the network never stops a handler."""

import gzip
import math
import threading

import pytest

from beeos import chat, gateway, journal
from beeos.errors import ApiError, NetworkError
from support import (
    ACK,
    APPEND,
    PATCH,
    PATIENCE,
    READ,
    RUN_FINISH,
    RUN_START,
    TEXT,
    is_ending,
    is_response,
    until,
)  # fmt: skip

GET, HISTORY = "runtimeConversationMessageGet", "runtimeOperationHistoryGet"
PAGE = b"<html>not Cloud</html>"
ANSWERS = {
    "page 200": {"status": 200, "body": PAGE},
    "page 403": {"status": 403, "body": PAGE},
    "page 404": {"status": 404, "body": PAGE},
    "page 410": {"status": 410, "body": PAGE},
    "page 522": {"status": 522, "body": PAGE},
    "login": {"status": 302, "body": b"", "headers": {"Location": "/login"}},
    "empty": {"status": 200, "body": b""},
    "cut": {"status": 200, "body": b'{"id": "m", "sta'},
    "text 404": {"status": 404, "body": b"404 page not found"},
    "json 403": {"status": 403, "body": {"message": "Forbidden"}},
    "gzip": {"gzip": True},
    "103": {"early_hints": True},
}


def streaming(prompt):
    yield TEXT
    yield {"type": "source", "url": "u"}
    prompt.reply.flush()
    yield "!"


def is_whole(prompt):
    done = (prompt.wait().outcome, prompt.reply["state"], prompt.text, len(prompt.reply["parts"]))
    return done == ("succeeded", "completed", TEXT + "!", 1) and len(prompt._ledger.responses) == 1


@pytest.mark.parametrize("answer", ANSWERS)
def test_a_proxys_answer_on_any_call_costs_nothing(cloud, answer):
    calls = [(RUN_START, None), (GET, None), (PATCH, is_ending), (RUN_FINISH, None), (ACK, None)]
    calls += [(PATCH, None), (APPEND, is_response), (READ, None), (HISTORY, None)]
    faults = [cloud.inject(call, when=when, times=2, **ANSWERS[answer]) for call, when in calls]
    cloud.serve(streaming)
    prompt = cloud.prompt("hi")
    assert is_whole(prompt) and prompt._ledger.run["state"] == "completed"
    assert all(fault.hits for fault in faults[:-1]) and not journal.unsettled(cloud.state_dir)


@pytest.mark.parametrize("body", [b"", {"status": "ok"}])
def test_an_answer_to_patches_that_we_do_not_know_is_settled_by_the_row(cloud, body):
    cloud.inject(PATCH, status=200, body=body, when=is_ending)
    cloud.inject(PATCH, status=200, body=body, after_commit=True, times=math.inf)
    cloud.serve(streaming)
    assert is_whole(cloud.prompt("hi"))


@pytest.mark.parametrize("answer", ["page 404", "text 404", "page 200"])
@pytest.mark.parametrize("call", [RUN_START, RUN_FINISH])
def test_a_bookkeeping_route_that_cloud_lacks_costs_no_reply(cloud, call, answer):
    lacking = cloud.inject(call, times=math.inf, **ANSWERS[answer])
    cloud.inject(APPEND, times=math.inf, when=lambda r: not is_response(r), **ANSWERS[answer])
    cloud.serve(streaming)
    assert is_whole(cloud.prompt("one"))
    before = lacking.hits
    tries = 3 if "page" in answer else 1  # a page is never remembered
    assert is_whole(cloud.prompt("two")) and lacking.hits == before + tries


@pytest.mark.parametrize("status", [200, 302, 403, 404])
def test_a_page_is_not_taken_for_an_agents_name_or_for_the_time(cloud, status):
    harness = cloud.serve(lambda prompt: str(prompt.agent.name), agent_name="Clerk")
    headers = {"Content-Type": "text/html", "Date": "Sat, 01 Jan 2000 00:00:00 GMT"}
    offsets = []

    def note_offset(request):
        offsets.append(harness.stats()["clock_offset_seconds"])
        return True

    cloud.inject("agentGet", status=status, body=b"<p>", headers=headers, times=2, when=note_offset)
    assert cloud.prompt("hi").wait().text == "Clerk" and max(map(abs, offsets)) < 60


@pytest.mark.parametrize("answer", ["page 404", "text 404"])
def test_a_name_that_could_not_be_had_is_asked_for_again(cloud, answer):
    cloud.serve(lambda prompt: str(prompt.agent.name), agent_name="Clerk")
    lacking = cloud.inject("agentGet", times=math.inf, **ANSWERS[answer])
    assert cloud.prompt("hi").wait().text == "None"
    lacking.clear()
    assert cloud.prompt("hi").wait().text == "Clerk"


def test_a_route_that_cloud_has_answered_is_not_soon_taken_for_missing(cloud):
    cloud.serve(streaming)
    for pages in (0, 4, 1):
        cloud.proxy_page(RUN_FINISH, 404, times=pages)
        prompt = cloud.prompt("hi")
        assert is_whole(prompt) and prompt._ledger.run.get("state") == "completed"


@pytest.mark.parametrize("refusal", [{"body": b"<html>"}, {"code": "not_found"}])
def test_a_route_that_works_again_is_no_longer_taken_for_missing(cloud, refusal):
    lacking = cloud.inject(RUN_FINISH, status=404, times=math.inf, **refusal)
    cloud.serve(streaming)
    assert is_whole(cloud.prompt("one"))
    lacking.clear()
    assert is_whole(cloud.prompt("two"))
    cloud.proxy_page(RUN_FINISH, 404)
    prompt = cloud.prompt("three")
    assert is_whole(prompt) and prompt._ledger.run.get("state") == "completed"


def test_a_proxy_that_answers_everything_is_not_taken_for_a_missing_route(cloud):
    cloud.serve(streaming)
    down = cloud.proxy_page(RUN_FINISH, 404, times=5)
    cloud.proxy_page(GET, 404, times=5, when=lambda request: down.hits)
    prompt = cloud.prompt("hi")
    assert is_whole(prompt) and prompt._ledger.run["state"] == "completed"


def test_a_proxys_answer_does_not_fail_a_clear(cloud, harness):
    harness.on("session/clear")(lambda call: "done")
    for step, status in (("Prepare", 403), ("Resetting", 302), ("ResetDone", 404), ("Commit", 200)):
        cloud.proxy_page(f"runtimeHistoryBoundary{step}", status)
    cloud.serve(harness)
    assert cloud.call("session/clear").wait().result == "done"
    assert harness.chat.history(cloud.conversation_id)["history_generation"] == "1"


@pytest.mark.cloud(lease_ttl=6)
def test_a_proxys_refusal_of_a_heartbeat_does_not_cost_the_lease(cloud, leases, caplog):
    first = leases.current()
    cloud.proxy_page("runtimeHeartbeat", 403, times=2)
    until(lambda: leases.current().credential != first.credential)
    assert "is lost" not in caplog.text and len(cloud.requests("runtimeRegister")) == 1


def test_a_refusal_in_plain_text_is_still_clouds(cloud):
    cloud.inject(APPEND, status=422, body=b"unknown field", when=is_response)
    cloud.inject(PATCH, status=409, body=b"append_offset_mismatch\n")
    cloud.serve(streaming)
    prompt = cloud.prompt("hi")
    cloud.wait_until(lambda: prompt.acknowledged)
    assert prompt.text == TEXT + "!" and journal.unsettled(cloud.state_dir)[0].state == "refused"


def test_the_clients_alone_raise_what_they_always_did(cloud, transport, leases):
    cloud.proxy_page("*", 404, times=2, when=lambda request: request.method == "GET")
    for call in (
        gateway.Client(transport).files.list,
        lambda: chat.Client(transport, leases).get("c", "m"),
    ):
        with pytest.raises(ApiError, match="404"):
            call()


def test_a_compressed_answer_that_is_cut_is_a_network_fault(cloud, transport):
    cut = {"body": gzip.compress(b"{}")[:-4], "headers": {"Content-Encoding": "gzip"}}
    cloud.inject("agentFilesList", status=200, times=3, **cut)
    with pytest.raises(NetworkError, match="compressed"):
        gateway.Client(transport).files.list()


@pytest.mark.parametrize(
    "fault", [{"status": 503}, {"delay": 3600}, {"status": 429, "headers": {"Retry-After": "3600"}}]
)
def test_a_handler_writes_and_reports_on_while_cloud_is_away(cloud, fault):
    def answer(prompt):
        faults = [cloud.inject(call, times=math.inf, **fault) for call in (PATCH, APPEND, GET)]
        aside = harness.chat.stream(prompt.conversation_id)
        for number in range(200):
            yield "x"
            yield {"type": "source", "url": str(number)}
            aside.write("x")
            prompt.progress("working", number)
            until(lambda: faults[0].hits or faults[2].hits)
        done.set()
        prompt.cancelled.wait(PATIENCE)

    done, harness = threading.Event(), cloud.serve(answer, drain_timeout=0)
    cloud.prompt("hi")
    assert done.wait(PATIENCE)


def test_an_outage_that_outlasts_every_budget_loses_no_text(cloud, monkeypatch):
    def answer(prompt):
        outage = cloud.outage(PATCH)
        yield "before "
        until(lambda: outage.hits > 3)
        yield "after"
        outage.clear()

    monkeypatch.setattr("beeos.harness._report._MOST_PATIENCE", 0)
    cloud.serve(answer)
    assert cloud.prompt("hi").wait().text == "before after"


def test_the_ending_waits_out_a_retry_after(cloud):
    throttled = cloud.inject(PATCH, status=429, headers={"Retry-After": "1"})
    cloud.serve(lambda prompt: prompt.reply.write("a") or (until(lambda: throttled.hits) and "b"))
    assert cloud.prompt("hi").wait().text == "ab"
    first, second = cloud.requests(PATCH)
    assert second.at - first.at >= 1


def test_a_cancel_does_not_wait_for_a_start_that_keeps_failing(cloud):
    outage = cloud.outage(RUN_START)
    cloud.serve(lambda prompt: "ran")
    prompt = cloud.prompt("hi")
    until(lambda: outage.hits)
    cloud.cancel(prompt)
    cloud.wait_until(lambda: prompt.reply["state"] == "cancelled")
    outage.clear()
    assert (prompt.wait().outcome, prompt.text) == ("cancelled", "")
