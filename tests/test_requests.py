"""Other agents' requests, as work of the harness."""

import contextlib
import math
import shutil
import sqlite3
import sys
import threading
import time

import pytest

from beeos import Harness, OperationError, journal
from beeos._runtime import scheduler
from beeos.errors import ConfigError
from beeos.harness import _dispatch, _requests
from support import PATIENCE, TESTDATA, session, until


@pytest.fixture
def serve(cloud):
    def start(function, **settings):
        harness = Harness(**cloud.settings, **settings)
        harness.on_request(function)
        harness.on_prompt(lambda prompt: "a reply")
        cloud.serve(harness).realtime.wait(PATIENCE)
        return harness

    return start


def answer_to(cloud, asked):
    (row,) = cloud.wait_until(lambda: cloud.answers(asked))
    return row["type"], row["content"]


def test_requests_run_side_by_side_and_are_counted(cloud, serve):
    together = threading.Barrier(5, timeout=PATIENCE)

    def echo(request):
        together.wait()
        together.wait()
        yield request.text
        return "!"

    harness = serve(echo)
    asked = [cloud.ask(str(number)) for number in range(4)]
    together.wait()
    assert [harness.stats()[name] for name in ("handlers_running", "operations_held")] == [4, 4]
    together.wait()
    assert [answer_to(cloud, each)[1]["text"] for each in asked] == ["0!", "1!", "2!", "3!"]
    until(lambda: harness.stats()["operations_total"]["succeeded"] == 4)


@pytest.mark.parametrize(
    ("function", "kind", "content"),
    [
        (lambda request: {}["secret"], "agent_reply_error", {"error": "the handler failed"}),
        (
            lambda request: "x" * (2 << 20),
            "agent_reply_error",
            {"error": "the answer is larger than Cloud accepts"},
        ),
        (lambda request: 5, "agent_reply_error", {"error": "the handler failed"}),
        (lambda request: str(request.answer("own")), "agent_reply", {"text": "own"}),
    ],
)
def test_a_request_gets_exactly_one_answer(cloud, serve, function, kind, content):
    harness = serve(function)
    asked = cloud.ask("hi")
    until(lambda: sum(harness.stats()["operations_total"].values()))
    assert answer_to(cloud, asked) == (kind, content)


def test_an_operation_error_is_told_to_the_sender(cloud, serve):
    def refuse(request):
        raise OperationError("INVALID_INVOCATION", "not today")

    serve(refuse)
    assert answer_to(cloud, cloud.ask("hi")) == ("agent_reply_error", {"error": "not today"})


def test_a_prompts_row_is_no_request(cloud, serve):
    seen = []
    harness = serve(seen.append)
    assert [cloud.prompt("hi").wait().text for _ in range(3)] == ["a reply"] * 3
    until(lambda: not harness.stats()["operations_held"])
    assert not seen and harness.stats()["operations_total"]["succeeded"] == 3


@pytest.mark.parametrize("finishes", [True, False])
def test_a_stop_drains_a_request_or_else_fails_it(cloud, serve, finishes):
    def slow(request):
        until(lambda: not harness.stats()["ready"])
        if not finishes:
            request.cancelled.wait(PATIENCE)
        return "late"

    harness = serve(slow, drain_timeout=PATIENCE if finishes else 0.05)
    asked = cloud.ask("hi")
    until(lambda: harness.stats()["handlers_running"])
    harness.stop()
    expected = {"text": "late"} if finishes else {"error": "the agent has stopped"}
    assert [row["content"] for row in cloud.answers(asked)] == [expected]


def test_a_stop_drains_a_listener_that_is_answering(cloud, harness):
    began = threading.Event()

    @harness.on_message
    def listen(message):
        request = harness.chat.request(message)
        began.set()
        until(lambda: not harness.stats()["ready"])
        cloud.inject("conversationMessageSend", delay=0.3)
        request.answer("done")

    cloud.serve(harness).realtime.wait(PATIENCE)
    asked = cloud.ask("hi")
    assert began.wait(PATIENCE)
    harness.stop()
    assert cloud.answers(asked)


def test_requests_need_the_socket(cloud):
    with pytest.raises(ConfigError, match="realtime"):
        Harness(**cloud.settings, realtime=False).on_request(print)


SEND, LIST, TOKEN = (
    "conversationMessageSend",
    "conversationMessagesList",
    "runtimeRealtimeTokenCreate",
)


def test_its_answer_has_the_parts_and_all_the_text(cloud, serve):
    source = {"type": "source", "url": "https://example.com"}
    serve(lambda request: ["It is ", {"type": "text", "text": "not "}, source, "so."])
    content = {"text": "It is not so.", "parts": [source]}
    assert answer_to(cloud, cloud.ask("hi")) == ("agent_reply", content)


def test_an_endless_answer_meets_the_size_limit(cloud, serve):
    serve(lambda request: iter(lambda: "x" * 1_000_000, None))
    assert answer_to(cloud, cloud.ask("hi")) == (
        "agent_reply_error",
        {"error": "the handler failed"},
    )


@pytest.mark.parametrize(
    ("reason", "said"), [("deadline", "the deadline passed"), ("user", "the request was cancelled")]
)
def test_a_deadline_or_a_stop_cancels_it(cloud, serve, reason, said):
    seen, ended = [], threading.Event()

    def wait(request):
        seen.append(request)
        request.on_cancel(ended.set)
        ended.wait(PATIENCE)

    timeout = 3 if reason == "deadline" else 3600
    serve(wait, request_timeout=timeout)
    asked = cloud.ask("hi")
    (request,) = until(lambda: seen)
    assert request.deadline == pytest.approx(time.time() + timeout, abs=3)
    if reason == "user":
        cloud.press_stop(asked)
    assert answer_to(cloud, asked) == ("agent_reply_error", {"error": said})
    assert ended.wait(PATIENCE) and request.cancel_reason == reason


def test_its_gateway_takes_the_answers_that_a_prompts_takes(cloud, serve):
    cloud.inject("automationList", status=200, body=b"[1]")
    serve(lambda request: str(request.gateway.automations.list()))
    assert answer_to(cloud, cloud.ask("hi"))[1] == {"text": "[1]"}


@pytest.mark.parametrize("step", [LIST, SEND])
def test_a_proxy_costs_it_nothing(cloud, serve, step):
    ran = []
    serve(lambda request: ran.append(1) or "yes")
    cloud.proxy_page(step, 403, times=3)
    assert (answer_to(cloud, cloud.ask("hi"))[1], ran) == ({"text": "yes"}, [1])


def test_an_answer_that_cloud_refuses_is_kept_as_abandoned(cloud, serve):
    harness = serve(lambda request: "yes")
    cloud.inject(SEND, status=410, code="conversation_closed", times=math.inf)
    cloud.ask("hi")
    until(lambda: harness.stats()["operations_total"]["abandoned"])
    assert [entry.state for entry in journal.unsettled(cloud.state_dir)] == ["refused"]


@pytest.mark.cloud(realtime_history=False)
def test_a_follow_up_in_a_gap_is_found_and_its_stop_too(cloud, serve):
    ran = []
    serve(lambda request: ran.append(request.text) or request.text)
    answer_to(cloud, cloud.ask("one", conversation_id="known"))
    outage = cloud.inject(TOKEN, status=503, times=math.inf)
    cloud.drop_socket("realtime")
    missed, stopped = (cloud.ask(text, conversation_id="known") for text in ("two", "three"))
    cloud.press_stop(stopped)
    outage.clear()
    assert answer_to(cloud, missed)[1] == {"text": "two"}
    assert answer_to(cloud, stopped)[0] == "agent_reply_error" and ran == ["one", "two"]


def test_a_lost_lease_cuts_it_short_and_one_that_waited_runs(cloud, serve):
    ran = []

    def wait(request):
        ran.append(request.text)
        return request.text if ran[1:] else str(request.cancelled.wait(PATIENCE))

    harness = serve(wait, workers=1)
    running = cloud.ask("running")
    until(lambda: ran)
    waiting = cloud.ask("waiting")
    until(lambda: harness.stats()["operations_held"] == 2)
    cloud.fence_lease()
    harness.lease._core.heartbeat_soon()
    assert "cut short" in answer_to(cloud, running)[1]["error"]
    assert answer_to(cloud, waiting)[1] == {"text": "waiting"} and ran == ["running", "waiting"]


CRASHING = """
import time
from beeos import Harness
harness = Harness.from_env(workers=1)
harness.on_request(lambda request: request.text if request.text == "done" else time.sleep(99))
harness.run()
"""


@pytest.mark.cloud(realtime_history=False)
def test_after_a_crash_each_gets_its_one_answer(cloud, serve, spawn):
    def states():
        return [entry.state for entry in journal.unsettled(cloud.state_dir)]

    process = spawn("-c", CRASHING, program=[sys.executable])
    cloud.wait_until(lambda: cloud._realtime.connections)
    outage = cloud.inject(SEND, status=503, times=math.inf)
    done = cloud.ask("done", conversation_id="known")
    until(lambda: outage.hits)
    running = cloud.ask("running")
    until(lambda: states() == ["finished", "began"])
    waiting = cloud.ask("waiting")
    log = cloud.state_dir / "journal.sqlite3"
    with contextlib.closing(sqlite3.connect(log)) as db:
        until(lambda: db.execute("SELECT count(*) FROM operations").fetchall() == [(3,)])
    process.kill()
    process.wait()
    cloud.expire_lease()
    outage.clear()
    later, ran = cloud.ask("later", conversation_id="known"), []
    serve(lambda request: ran.append(request.text) or request.text)
    assert "cut short" in answer_to(cloud, running)[1]["error"]
    texts = [answer_to(cloud, each)[1]["text"] for each in (done, waiting, later)]
    assert texts == ["done", "waiting", "later"] and sorted(ran) == ["later", "waiting"]
    until(lambda: not states())


@pytest.mark.parametrize("gone", ["cleared", "deleted"])
def test_a_prompt_whose_conversation_is_gone_is_no_request(cloud, serve, gone):
    ran = []
    harness = serve(ran.append)
    cloud.add_turn("user", "pay the invoice")
    (row,) = cloud.messages()
    cloud.clear() if gone == "cleared" else cloud._chat.conversations.clear()
    cloud.publish(row)
    until(lambda: cloud.requests(LIST) and not session(harness)._requests.are_on_their_way)
    assert harness.chat.request(row) is None and not ran and not cloud.requests(SEND)


def test_one_whose_deadline_passes_with_no_lease_still_gets_its_failure(cloud, serve):
    harness = serve(lambda request: str(request.cancelled.wait(PATIENCE)), request_timeout=1.5)
    asked = cloud.ask("hi")
    until(lambda: harness.stats()["handlers_running"])
    cloud.fence_lease(3)
    harness.lease._core.heartbeat_soon()
    assert answer_to(cloud, asked)[0] == "agent_reply_error"


@pytest.mark.parametrize(("how", "outcome"), [("answer", "succeeded"), ("fail", "failed")])
def test_an_early_answer_is_the_outcome_and_must_be_text(cloud, serve, how, outcome):
    def early(request):
        with pytest.raises(TypeError):
            getattr(request, how)(123)
        getattr(request, how)("said")
        raise OperationError("COMMAND_EXPIRED")

    harness = serve(early)
    assert list(answer_to(cloud, cloud.ask("hi"))[1].values()) == ["said"]
    until(lambda: harness.stats()["operations_total"][outcome])


def test_one_that_is_on_its_way_at_a_stop_gets_its_failure(cloud, serve, monkeypatch):
    monkeypatch.setattr(_requests, "_PROMPT_COMES_WITHIN", 3600)
    harness = serve(str, drain_timeout=0)
    cloud.add_turn("user", "hi")
    (row,) = cloud.messages()
    cloud.publish(row)
    until(lambda: session(harness)._requests.are_on_their_way)
    harness.stop()
    assert [each["content"] for each in cloud.answers(row)] == [{"error": "the agent has stopped"}]


@pytest.mark.cloud(realtime_history=False)
def test_slow_looks_hold_up_no_report_and_no_new_request(cloud, serve, monkeypatch):
    monkeypatch.setattr(_requests, "LOOKS_A_SECOND", 1000)
    harness = serve(lambda request: request.text)
    for number in range(_requests.MAX_CHANNELS):
        cloud.ask("hi", conversation_id=f"c{number}")
    until(lambda: harness.stats()["operations_total"]["succeeded"] == _requests.MAX_CHANNELS)
    slow = cloud.inject(LIST, delay=3600, times=_requests.MAX_CHANNELS)
    cloud.drop_socket("realtime")
    until(lambda: slow.hits == _requests.MAX_CHANNELS)
    assert cloud.prompt("late", deadline=-5).wait().outcome == "expired"
    assert answer_to(cloud, cloud.ask("new", conversation_id="c0"))[1] == {"text": "new"}


def test_it_needs_no_grant(cloud, serve):
    serve(lambda request: "yes", grants="require")
    assert answer_to(cloud, cloud.ask("hi"))[1] == {"text": "yes"}


def test_the_requests_in_a_stored_journal_are_taken_up(cloud, serve):
    rows = {}
    for state in ("settled", "received", "began", "finished"):
        with cloud._world.changed:
            given = {"type": "agent_request", "content": {"message": state}}
            channel = cloud._chat.open(f"channel-{state}")
            rows[state] = cloud._chat.add(channel, state, "other", given, announce=False).row
    cloud.state_dir.mkdir()
    shutil.copy(TESTDATA / "journal" / "v1-requests.sqlite3", cloud.state_dir / journal.FILE_NAME)
    serve(lambda request: request.text.upper())
    assert answer_to(cloud, rows["received"])[1] == {"text": "RECEIVED"}
    assert "cut short" in answer_to(cloud, rows["began"])[1]["error"]
    assert answer_to(cloud, rows["finished"])[1] == {"text": "héllo 🐝"}
    assert not cloud.answers(rows["settled"])


def test_only_so_many_of_one_channel_run_at_once(cloud, serve, gate, monkeypatch):
    def echo(request):
        ran.append(request.text)
        if request.conversation_id == "busy":
            gate.wait(PATIENCE)
        return request.text

    monkeypatch.setattr(_dispatch, "MAX_IN_CHANNEL", 2)
    ran = []
    harness = serve(echo)
    asked = [cloud.ask(text, conversation_id="busy") for text in "abcde"]
    until(lambda: harness.stats()["operations_held"] == 5 and len(ran) == 2)
    cloud.press_stop(asked[2])
    assert answer_to(cloud, asked[2])[0] == "agent_reply_error"
    assert answer_to(cloud, cloud.ask("x"))[1] == {"text": "x"} and sorted(ran) == list("abx")
    gate.set()
    assert [answer_to(cloud, asked[at])[1]["text"] for at in (0, 1, 3, 4)] == list("abde")
    until(lambda: not session(harness)._services.workers._lanes)
    assert session(harness)._services.workers.waiting == 0


@pytest.mark.parametrize("timeout", [0.01, 3600])  # so that reporters fail, and then workers
def test_one_failing_channel_holds_up_no_report_and_no_prompt(cloud, serve, monkeypatch, timeout):
    monkeypatch.setattr(scheduler, "SLOW_AFTER", 0.05)
    harness = serve(lambda request: "yes", request_timeout=timeout, drain_timeout=0)
    cloud.inject(SEND, delay=3600, times=math.inf)
    for _ in range(300):
        cloud.ask("hi", conversation_id="sick")
    until(lambda: harness.stats()["operations_held"] == 300)
    assert cloud.prompt("hi").wait().text == "a reply"
    assert cloud.prompt("late", deadline=-5).wait().outcome == "expired"
    assert session(harness)._services.reporters._running <= 2
    cloud.fence_lease(60)  # so that the stop has no last reports to wait for


@pytest.mark.cloud(realtime_history=False)
@pytest.mark.parametrize("refusals", [2, 3])
def test_a_look_that_is_refused_is_tried_again(cloud, serve, monkeypatch, caplog, refusals):
    monkeypatch.setattr(_requests, "_TRY_EVERY", 0.01)
    serve(lambda request: request.text)
    answer_to(cloud, cloud.ask("one", conversation_id="known"))
    outage = cloud.inject(TOKEN, status=503, times=math.inf)
    cloud.drop_socket("realtime")
    missed = cloud.ask("two", conversation_id="known")
    cloud.inject(LIST, status=403, times=refusals)
    outage.clear()
    if refusals == 3:
        until(lambda: "cannot be read for missed requests" in caplog.text)
        answer_to(cloud, cloud.ask("heard", conversation_id="known"))
        cloud.drop_socket("realtime")
    assert answer_to(cloud, missed)[1] == {"text": "two"}


@pytest.mark.cloud(realtime_history=False)
def test_a_channels_marker_follows_the_requests_that_are_heard(cloud, serve):
    def marker_after(text):
        asked = cloud.ask(text, conversation_id="known")
        answer_to(cloud, asked)
        return requests._channels["known"].request_id == asked["id"]

    requests = session(serve(lambda request: request.text))._requests
    until(requests._heard_since)
    assert marker_after("one") and marker_after("two")
    before = requests._heard_since()
    cloud.drop_socket("realtime")
    until(lambda: requests._channels["known"].known_until >= (requests._looked_since or 0) > before)
    assert marker_after("three")
