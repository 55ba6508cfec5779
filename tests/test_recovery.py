"""No work lost and none repeated, one fault at a time. The chaos suite mixes them."""

import logging
import queue
import threading

import pytest

from beeos import BeeOSError, backoff, journal
from beeos._runtime import threads
from beeos.harness import _report
from support import (
    ACK,
    APPEND,
    PATCH,
    PATIENCE,
    QUICK,
    RENEW,
    RUN_FINISH,
    RUN_START,
    TEXT,
    is_ending,
    is_response,
    runner,
    until,
)

pytestmark = pytest.mark.cloud(redelivery_after=0.5, lease_ttl=4)
AGENT = """
import threading
from beeos import Harness

harness = Harness.from_env(renew_interval=0.1)

def note(call):
    with open("starts", "a") as file:
        file.write("x")
    return len(open("starts").read())

@harness.on_prompt(idempotent=IDEMPOTENT)
def answer(prompt):
    count = note(prompt)
    yield f"run {count}"
    if prompt.text == "hang" and count == 1:
        threading.Event().wait()
    prompt.reply.flush()
    prompt.reply.add_part({"type": "text", "text": "part"})
    yield " done"

@harness.on("session/clear")
def clear(call):
    note(call)
    threading.Event().wait()
"""


@pytest.fixture
def crash(cloud, spawn, tmp_path):
    """Run the agent in a process, kill -9 it once `moment` holds, and start it again."""

    def run(operation, moment, idempotent=False):
        (tmp_path / "agent.py").write_text(AGENT.replace("IDEMPOTENT", str(idempotent)))
        first = spawn("run", "agent.py:harness")
        until(moment)
        first.kill()
        first.wait()
        for fault in cloud._router.faults:
            fault.clear()
        spawn("run", "agent.py:harness")
        operation.wait()
        assert len(operation._ledger.responses) == 1
        return len((tmp_path / "starts").read_text())

    return run


def test_an_interrupted_run_ends_as_unknown_and_keeps_its_text(cloud, crash):
    prompt = cloud.prompt("hang")
    assert crash(prompt, lambda: prompt.text) == 1
    assert (prompt.outcome, prompt.reply["state"], prompt.text) == (
        "outcome_unknown",
        "failed",
        "run 1",
    )
    assert prompt._ledger.run["source"] == "recovery"


def test_an_idempotent_run_starts_again_with_a_clean_text(cloud, crash):
    prompt = cloud.prompt("hang")
    assert crash(prompt, lambda: prompt.text, idempotent=True) == 2
    assert (prompt.outcome, prompt.text) == ("succeeded", "run 2 done")


@pytest.mark.parametrize(
    ("call", "when"),
    [(RUN_START, None), (PATCH, is_ending), (RUN_FINISH, None), (APPEND, is_response), (ACK, None)],
)
def test_a_crash_around_the_handler_costs_nothing(cloud, crash, call, when):
    prompt, stall = cloud.prompt("hi"), cloud.inject(call, when=when, status=503, times=1000)
    assert crash(prompt, lambda: stall.hits) == 1
    assert (prompt.outcome, prompt.text, len(prompt.reply["parts"])) == (
        "succeeded",
        "run 1 done",
        1,
    )


def test_a_crashed_clear_is_reconciled(cloud, crash, tmp_path):
    clear, starts = cloud.call("session/clear"), tmp_path / "starts"
    assert crash(clear, lambda: starts.exists() and starts.read_text()) == 1
    assert clear.outcome == "outcome_unknown" and cloud.requests("runtimeHistoryBoundaryReconcile")
    assert cloud.prompt("hi").wait().outcome == "succeeded"


def lose_delivery(cloud):
    claimed = list(cloud._operations.claimed)
    cloud.inject(
        RENEW, status=200, body={"status": "renewed", "renewed": [], "notPending": claimed}
    )


@pytest.mark.parametrize("lose", ["fence_lease", "expire_lease", lose_delivery])
def test_a_run_that_loses_its_lease_or_delivery_can_write_no_more(cloud, gate, lose):
    runs = queue.Queue()

    def answer(prompt):
        prompt.reply.write("before")
        prompt.cancelled.wait(PATIENCE)
        gate.wait()
        for write in (
            lambda: prompt.reply.write("after"),
            lambda: prompt.progress("after"),
            lambda: prompt.chat.send(prompt.conversation_id, "after"),
            lambda: harness.chat.send(prompt.conversation_id, "after"),
            lambda: prompt.gateway.events.publish("after", 1),
            lambda: harness.gateway.events.publish("after", 1),
            lambda: harness.canvas.send("c", b"after"),
            lambda: harness.terminal.send("after"),
        ):
            with pytest.raises(BeeOSError):
                write()
        runs.put(prompt.cancelled.is_set())

    harness = cloud.serve(answer, renew_interval=0.1)
    prompt = cloud.prompt("hi")
    cloud.wait_until(lambda: prompt.text)
    lose(cloud) if callable(lose) else getattr(cloud, lose)()
    assert (prompt.wait().outcome, prompt.reply["state"]) == ("outcome_unknown", "failed")
    gate.set()
    assert runs.get(timeout=PATIENCE) and runs.empty() and prompt.text == "before"
    assert not any(b"after" in request.body for request in cloud.requests())


def test_a_handler_that_ignores_its_cancel_neither_holds_its_operation_nor_the_pool(
    cloud, gate, caplog
):
    def answer(prompt):
        return prompt.text if prompt.text != "hang" else gate.wait() and "too late"

    harness = cloud.serve(answer, workers=1, cancel_grace=0.05, renew_interval=0.1)
    stuck, behind = cloud.prompt("hang", deadline=1), cloud.prompt("next")
    assert (stuck.wait().code, stuck.reply["stop_reason"]) == ("COMMAND_EXPIRED", "timeout")
    assert behind.wait().text == "next" and harness.stats()["handlers_stuck"] == 1
    until(lambda: "a new worker takes its place" in caplog.text)
    gate.set()
    until(lambda: harness.stats()["handlers_stuck"] == 0)
    assert stuck.text == ""


@pytest.mark.parametrize("fault", [{"drop": True}, {"status": 500}, {"status": 504}])
@pytest.mark.parametrize("after_commit", [False, True])
@pytest.mark.parametrize("call", [RUN_START, PATCH, RUN_FINISH, APPEND, ACK])
def test_a_lost_answer_leaves_the_text_exact_and_one_response(cloud, call, after_commit, fault):
    def answer(prompt):
        runs.append(prompt)
        yield TEXT
        prompt.reply.flush()
        yield TEXT

    runs, seen = [], set()
    first_of_its_kind = lambda request: not (request.body in seen or seen.add(request.body))  # noqa: E731
    lost = cloud.inject(call, after_commit=after_commit, times=9, when=first_of_its_kind, **fault)
    cloud.serve(answer, renew_interval=0.1)
    prompt = cloud.prompt("hi").wait()
    assert (prompt.text, prompt.outcome, len(runs)) == (TEXT * 2, "succeeded", 1)
    assert (
        lost.hits
        and len(prompt._ledger.responses) == 1
        and prompt._ledger.run["state"] == "completed"
    )


def test_duplicates_share_one_run(cloud, gate):
    runs = []
    cloud.serve(lambda prompt: runs.append(gate.wait()), renew_interval=0.1)
    prompt = cloud.prompt("hi")
    cloud.duplicate(prompt)
    cloud.wait_until(lambda: len(cloud._operations.claimed) == 2)
    gate.set()
    cloud.duplicate(prompt.wait())
    assert len(prompt.wait()._ledger.responses) == len(runs) == 1


@pytest.mark.parametrize("flagged", [False, True])
def test_work_that_cloud_shows_as_done_is_not_run_with_an_empty_journal(cloud, flagged):
    runs, prompt = [], cloud.prompt("hi")
    first = cloud.serve(runs.append, journal="memory")
    prompt.wait()
    first.stop()
    cloud.expire_lease()
    cloud.duplicate(prompt)
    next(iter(cloud._operations.pending.values())).count = flagged
    cloud.serve(runs.append, journal="memory")
    assert len(prompt.wait()._ledger.responses) == len(runs) == 1


@pytest.mark.parametrize(
    ("state", "outcome"), [("streaming", "outcome_unknown"), ("completed", "succeeded")]
)
def test_a_redelivered_reply_that_another_harness_wrote_is_not_answered_again(
    cloud, state, outcome
):
    prompt = cloud.prompt("hi")
    prompt._reply.body += b"theirs"
    prompt._reply.fields["state"] = state
    next(iter(cloud._operations.pending.values())).count = 1
    cloud.serve(lambda prompt: "ours")
    assert (prompt.wait().text, prompt.outcome) == ("theirs", outcome)


def test_a_response_refused_for_good_is_kept_and_never_run_again(cloud, harness, caplog):
    runs = []
    harness.on("cron/add")(lambda call: runs.append(call) or "result")
    cloud.inject(APPEND, status=422, message="unknown field", when=is_response)
    cloud.serve(harness)
    call = cloud.call("cron/add")
    cloud.wait_until(lambda: call.acknowledged)
    (kept,) = journal.unsettled(cloud.state_dir)
    assert (kept.state, kept.verdict["response"]["result"]) == ("refused", "result")
    assert "unknown field" in kept.note and "unknown field" in caplog.text
    cloud.duplicate(call)
    assert call.wait().result == "result" and len(runs) == 1


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(_report, "persistent_for", lambda _: backoff.BackoffPolicy(2, 1, 1, 1))
    monkeypatch.setattr(_report, "MAX_TRIES", 3)


def test_what_can_never_be_settled_is_given_up_and_kept(cloud, impatient, caplog):
    runs = []
    cloud.inject(APPEND, status=500, when=is_response, times=1000)
    cloud.serve(runs.append, renew_interval=0.1)
    prompt = cloud.prompt("hi")
    cloud.wait_until(lambda: prompt.acknowledged)
    (kept,) = journal.unsettled(cloud.state_dir)
    assert (kept.state, len(runs), prompt.reply["state"]) == ("abandoned", 1, "completed")
    assert "given up after 3 tries" in caplog.text


def test_being_throttled_uses_up_no_tries(cloud, impatient):
    cloud.inject(APPEND, status=429, headers={"Retry-After": "3600"}, when=is_response, times=4)
    cloud.serve(print, renew_interval=0.1)
    assert cloud.prompt("hi").wait().outcome == "succeeded"


def test_a_prompt_that_can_never_start_still_ends(cloud, impatient):
    cloud.inject(RUN_START, status=500, times=1000)
    cloud.serve(lambda prompt: "ran", renew_interval=0.1)
    prompt = cloud.prompt("hi").wait()
    assert (prompt.outcome, prompt.reply["state"], prompt.text) == ("failed", "failed", "")


def test_a_malformed_delivery_costs_only_itself(cloud, caplog):
    deep = []
    for _ in range(250):
        deep = [deep]
    bad = [
        None,
        "text",
        {"payload": {"method": "x"}},
        {"operationId": "\ud800"},
        {"operationId": ".."},
    ]
    for message in bad:
        cloud.deliver(message)
    too_deep = cloud.call("session/cancel", {"x": deep})
    good = cloud.prompt("hi")
    cloud.serve(lambda prompt: "fine")
    assert (good.wait().text, too_deep.wait().code) == ("fine", "INVALID_INVOCATION")
    cloud.wait_until(lambda: not cloud._operations.pending)
    assert [entry.state for entry in journal.unsettled(cloud.state_dir)] == ["abandoned"] * len(bad)
    assert not [
        record for record in caplog.records if record.exc_info and record.levelno > logging.INFO
    ]


def test_a_reply_that_cloud_ends_stops_its_handler(cloud):
    closed = threading.Event()

    def answer(prompt):
        try:
            while True:
                yield "x"
                prompt.reply.flush()
        finally:
            closed.set()

    cloud.serve(answer, renew_interval=0.1)
    prompt = cloud.prompt("hi")
    cloud.wait_until(lambda: prompt.text)
    prompt._reply.fields.update(state="failed", stop_reason="agent_lost")
    assert prompt.wait().outcome == "cancelled" and closed.is_set()


@pytest.mark.parametrize(
    "fault",
    [
        {"operation": PATCH, "status": 409, "code": "unheard_of", "when": is_ending},
        {"operation": "runtimeConversationMessageGet", "status": 403, "times": 99},
        {"operation": PATCH, "status": 413, "times": 99, "when": lambda r: "parts" in r.json},
    ],
)
def test_a_reply_whose_content_is_refused_fails_with_its_text(cloud, fault):
    cloud.inject(**fault)
    cloud.serve(lambda prompt: [TEXT, {"type": "thinking", "text": "hm"}])
    prompt = cloud.prompt("hi").wait()
    assert (prompt.outcome, prompt.reply["state"], prompt.text) == ("failed", "failed", TEXT)


def test_a_cancel_also_ends_the_streams_that_the_handler_opened(cloud):
    def answer(prompt):
        prompt.chat.stream(prompt.conversation_id, id="aside").write("x")
        prompt.reply.write("x")
        prompt.cancelled.wait(PATIENCE)

    cloud.serve(answer, renew_interval=0.1)
    prompt = cloud.prompt("hi")
    cloud.wait_until(lambda: prompt.text)
    cloud.cancel(prompt)
    prompt.wait()
    assert [row["state"] for row in cloud.messages()[1:]] == ["cancelled", "cancelled"]


def test_a_system_that_refuses_threads_only_slows_the_work(cloud, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    def answer(prompt):
        yield prompt.text
        prompt.reply.flush()
        prompt.cancelled.wait(PATIENCE * (prompt.text == "late"))

    cloud.serve(answer, renew_interval=0.1)
    monkeypatch.setattr(threads, "spawn", refuse)
    late = cloud.prompt("late", deadline=1)
    others = [cloud.prompt(name, conversation_id=name) for name in "ab"]
    assert [each.wait().text for each in others] == ["a", "b"] and late.wait().outcome == "expired"


def test_giving_up_still_ends_the_reply_without_what_cannot_pass(cloud, impatient):
    cloud.proxy_page(PATCH, 403, times=1000, when=lambda request: b"blocked" in request.body)
    cloud.serve(lambda prompt: "blocked", renew_interval=0.1)
    prompt = cloud.prompt("hi").wait()
    assert (prompt.outcome, prompt.reply["state"], prompt.text) == ("failed", "failed", "")


@pytest.mark.parametrize(
    "fault", [{"status": 403}, {"status": 410, "code": "conversation_closed"}, {"status": 500}]
)
def test_a_reply_that_cannot_be_ended_is_logged_and_kept(cloud, impatient, caplog, fault):
    cloud.inject(PATCH, times=1000, **fault)
    cloud.serve(lambda prompt: "text", renew_interval=0.1)
    prompt = cloud.prompt("hi").wait()
    (kept,) = journal.unsettled(cloud.state_dir)
    assert kept.operation_id == prompt.id and "is left open" in kept.note
    assert any(
        r.levelno == logging.ERROR and "is left open" in r.getMessage() for r in caplog.records
    )


def test_a_prompt_that_names_no_operation_still_has_its_reply_ended(cloud):
    prompt = cloud.prompt("hi")
    prompt._ledger.make_grant = lambda: None
    del prompt.record["operationId"]
    cloud.serve(print)
    cloud.wait_until(lambda: prompt.acknowledged)
    assert prompt.reply["state"] == "failed"


def test_parts_that_went_out_after_the_verdict_was_saved_are_not_added_twice(cloud):
    def answer(prompt):
        prompt.reply.add_part({"type": "source", "url": "https://example.com"})
        return "x" * 200_000  # too much to travel with the parts

    cloud.serve(answer, fenced_retry=QUICK)
    cloud.inject("runtimeConversationMessageGet", delay=0.3)
    held = cloud.inject(PATCH, status=503, times=999, when=lambda r: "parts" not in r.json)
    prompt = cloud.prompt("hi")
    cloud.wait_until(lambda: prompt.reply.get("parts") and held.hits)
    cloud.fence_lease()
    held.clear()
    assert (len(prompt.wait().reply["parts"]), len(prompt.text)) == (1, 200_000)


@pytest.mark.cloud(redelivery_after=1)
@pytest.mark.parametrize("fault", [{"status": 503}, {"delay": 30}])
def test_a_stop_sends_back_a_prompt_that_cloud_has_not_let_start(cloud, fault):
    runs = []
    stuck = cloud.inject(RUN_START, times=1000, **fault)
    first = cloud.serve(runs.append, drain_timeout=3600)
    prompt = cloud.prompt("hi")
    cloud.wait_until(lambda: stuck.hits)
    first.stop()
    assert not runs and not prompt.outcome and not journal.unsettled(cloud.state_dir)
    stuck.clear()
    cloud.serve(runs.append, renew_interval=0.1)
    assert prompt.wait().outcome == "succeeded" and len(runs) == 1


def test_a_refused_operation_is_dismissed_beside_a_live_harness_and_never_runs_again(cloud):
    runs, where = [], ("--state-dir", cloud.state_dir)
    cloud.serve(lambda prompt: runs.append(prompt) or "a private text")
    cloud.inject(APPEND, status=422, when=is_response)
    prompt = cloud.prompt("hi")
    cloud.wait_until(lambda: prompt.acknowledged)
    assert "unsettled: 1" in runner("status", *where).stdout
    done = runner("dismiss", f" '{prompt.id}'", *where)
    assert (done.returncode, done.stdout) == (0, f"dismissed {prompt.id!r} (refused)\n")
    assert "unsettled: 0" in runner("status", *where).stdout
    assert not any(b"a private" in path.read_bytes() for path in cloud.state_dir.glob("journal*"))
    again = runner("dismiss", prompt.id, *where)
    assert again.returncode == 1 and "is unsettled" in again.stderr
    cloud.duplicate(prompt)
    cloud.wait_until(lambda: prompt.acknowledged)
    assert cloud.prompt("next").wait().outcome == "succeeded" and len(runs) == 2


@pytest.mark.cloud(redelivery_after=1)
def test_dismissing_what_cloud_still_delivers_loses_no_response(cloud):
    runs, prompt, store = [], cloud.prompt("hi"), journal.Journal(cloud.state_dir)
    store.open()
    store.begin(prompt.id, "session/prompt", None, again=False)
    store.close()
    assert runner("dismiss", prompt.id, "--state-dir", cloud.state_dir).returncode == 0
    assert not journal.unsettled(cloud.state_dir)
    cloud.serve(runs.append)
    assert (prompt.wait().outcome, prompt.reply["state"], runs) == ("outcome_unknown", "failed", [])


def assert_ended_as_lost(cloud, prompt, outcome):
    assert (prompt.outcome, prompt._ledger.run["state"]) == (outcome, "failed")
    assert prompt.reply["stop_reason"] == "agent_lost" and len(cloud.messages()) == 2


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_crashed_prompt_whose_reply_cloud_gave_up_does_not_run_again(cloud, crash, idempotent):
    prompt = cloud.prompt("hang")
    assert crash(prompt, lambda: prompt.text and not cloud.lose_agent(prompt), idempotent) == 1
    assert_ended_as_lost(cloud, prompt, "outcome_unknown")


def test_a_journalled_answer_that_comes_too_late_is_no_success_and_is_kept(cloud, crash):
    held = cloud.inject(PATCH, status=503, times=10_000, when=is_ending)
    prompt = cloud.prompt("hi")
    assert crash(prompt, lambda: held.hits and not cloud.lose_agent(prompt)) == 1
    assert_ended_as_lost(cloud, prompt, "failed")
    (entry,) = journal.unsettled(cloud.state_dir)
    assert "agent_lost" in entry.note and entry.verdict["reply"]["body"] == "run 1 done"


@pytest.mark.cloud()
@pytest.mark.parametrize("finds_out", ["at its end", "after a lost answer"])
def test_a_live_handler_whose_reply_cloud_gave_up_fails(cloud, gate, finds_out):
    def answer(prompt):
        yield "so far"
        gate.wait(PATIENCE)

    cloud.serve(answer)
    prompt = cloud.prompt("hi")
    cloud.wait_until(lambda: prompt.text)
    cloud.lose_agent(prompt)
    if finds_out == "after a lost answer":
        cloud.inject(PATCH, drop=True)
    gate.set()
    assert_ended_as_lost(cloud, prompt.wait(), "failed")
