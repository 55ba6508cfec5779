"""`workers=0`: handlers run only in `run_next`, on the thread that calls it."""

import asyncio
import contextlib
import contextvars
import math
import os
import signal
import subprocess
import sys
import threading

import pytest

from beeos import Harness, journal
from beeos._runtime import lending, scheduler
from beeos.errors import ConfigError, LeaseLost
from support import PATCH, PATIENCE, ROOT, RUN_START, posix_only, runner, session, until

LIST = "runtimeConversationMessagesList"
here = threading.current_thread


def in_hand(harness, count):
    """Wait until it holds so many, each ready but for its thread or its turn in its lane."""

    def are_ready():
        held = session(harness)._roster.operations()
        return len(held) == count and all(each.slot.work for each in held)

    until(are_ready)


def run_until(harness, condition):
    until(lambda: [harness.run_next(), condition()][1])


def test_every_kind_of_handler_runs_here_in_the_order_of_arrival(cloud):
    harness, ran, threads = Harness(**cloud.settings, workers=0), [], set()

    def note(name):
        ran.append(name)
        threads.add(here())

    @harness.around
    @contextlib.contextmanager
    def wrapper(call):
        yield
        threads.add(here())

    @harness.on_prompt
    def answer(prompt):
        yield "a"
        note(prompt.text)

    @harness.on("cron/run")
    async def run(call):
        await asyncio.sleep(0)
        note("async call")

    @harness.on_request
    async def serve(request):
        yield "b"
        note(request.text)

    harness.on("session/clear")(lambda call: note("clear"))
    cloud.serve(harness)
    sent = [cloud.prompt("one"), cloud.prompt("two"), cloud.call("session/clear")]
    in_hand(harness, 3)
    cloud.ask("request")
    in_hand(harness, 4)
    sent += [cloud.prompt("other", conversation_id="other"), cloud.call("cron/run")]
    in_hand(harness, 6)
    assert not ran and not cloud.requests(RUN_START)
    for count in range(1, 7):
        assert harness.run_next(PATIENCE) is True and len(ran) == count
        until(lambda left=6 - count: harness.stats()["operations_held"] == left)
    assert harness.run_next() is False and harness.run_next(0.01) is False
    assert ran == ["one", "two", "clear", "request", "other", "async call"] and threads == {here()}
    assert [each.outcome for each in sent] == ["succeeded"] * 5


def test_with_no_timeout_it_runs_what_is_waiting(cloud, monkeypatch):
    monkeypatch.setattr(scheduler, "SLOW_AFTER", PATIENCE)
    harness = cloud.serve(lambda prompt: prompt.text, workers=0)
    sent = [cloud.prompt(text) for text in "abc"]
    in_hand(harness, 3)
    assert [harness.run_next() for _ in range(4)] == [True, True, True, False]
    assert [each.text for each in sent] == list("abc")


def test_a_handler_sees_the_programs_context_and_leaves_it_as_it_was(cloud):
    def answer(prompt):
        seen = name.get()
        name.set("a user's")
        return seen

    name = contextvars.ContextVar("name")
    name.set("the program's")
    harness, prompt = cloud.serve(answer, workers=0), cloud.prompt("hi")
    assert harness.run_next(PATIENCE) and prompt.wait().text == name.get() == "the program's"


@pytest.mark.cloud(lease_ttl=2)
def test_heartbeats_stops_and_deadlines_go_on_while_the_program_is_busy(cloud):
    ran = []
    harness = cloud.serve(ran.append, workers=0)
    pressed, cancelled, late = cloud.prompt("a"), cloud.prompt("b"), cloud.prompt("c", deadline=2)
    cloud.press_stop(pressed)
    cloud.cancel(cancelled)
    outcomes = [each.wait().outcome for each in (pressed, cancelled, late)]
    assert outcomes == ["cancelled", "cancelled", "expired"]
    cloud.wait_until(lambda: len(cloud.requests("runtimeHeartbeat")) > 4)
    assert not harness.run_next() and not ran and cloud.epoch == 1


@pytest.mark.parametrize("is_async", [False, True])
def test_text_streams_and_a_stop_arrives_while_the_handler_has_the_thread(cloud, is_async):
    def press_stop(prompt):
        prompt.reply.write("so far")
        cloud.wait_until(lambda: sent.text)
        cloud.press_stop(sent)

    def blocking(prompt):
        press_stop(prompt)
        ended.append(prompt.cancelled.wait(PATIENCE))

    async def awaiting(prompt):
        press_stop(prompt)
        try:
            await asyncio.sleep(PATIENCE)
        except asyncio.CancelledError:
            ended.append(True)
            raise

    ended, harness = [], cloud.serve(awaiting if is_async else blocking, workers=0)
    sent = cloud.prompt("hi")
    assert harness.run_next(PATIENCE) and ended == [True]
    assert (sent.wait().outcome, sent.text) == ("cancelled", "so far")


@pytest.mark.parametrize("operation", [RUN_START, PATCH])
def test_a_failing_conversation_holds_up_neither_the_program_nor_another(cloud, operation):
    harness = cloud.serve(lambda prompt: prompt.text, workers=0)
    fault = cloud.inject(operation, status=503, times=math.inf, when=lambda r: "/sick/" in r.target)
    sick, well = cloud.prompt("a", conversation_id="sick"), cloud.prompt("b")
    run_until(harness, lambda: well.response)
    assert fault.hits and not sick.response
    fault.clear()
    run_until(harness, lambda: sick.response)
    assert (sick.text, well.text) == ("a", "b")


def test_work_that_is_always_slow_to_start_gets_its_turn_in_a_slow_loop(cloud, monkeypatch):
    monkeypatch.setattr(scheduler, "SLOW_AFTER", 0.02)
    monkeypatch.setattr("beeos.harness._operation._A_LATER_LOOK_HOLDS_FOR", 0)
    harness = cloud.serve(lambda prompt: "late", workers=0, realtime=False)
    cloud.inject(LIST, delay=0.1, times=math.inf)
    prompt = cloud.prompt("hi")
    until(harness.run_next)
    assert prompt.wait().text == "late"


@pytest.mark.cloud(redelivery_after=1)
@pytest.mark.parametrize("is_starting", [False, True])
def test_what_nobody_has_taken_holds_up_no_stop_and_runs_in_the_next_process(cloud, is_starting):
    def make():
        harness = Harness(**cloud.settings, workers=0, drain_timeout=3600, renew_interval=0.2)
        harness.on_prompt(lambda prompt: ran.append(prompt.text))
        harness.on_request(lambda request: ran.append(request.text) or "answer")
        return cloud.serve(harness)

    ran, first = [], make()
    prompts = [cloud.prompt("a"), cloud.prompt("b")]
    in_hand(first, 2)
    request = cloud.ask("c")
    in_hand(first, 3)
    if is_starting:
        cloud.inject(RUN_START, delay=600)
        assert not first.run_next()
    first.stop()
    assert not first.run_next(3600) and not ran and not cloud.answers(request)
    second = make()
    assert all(second.run_next(PATIENCE) for _ in range(3)) and sorted(ran) == list("abc")
    assert [each.wait().outcome for each in prompts] == ["succeeded"] * 2
    assert cloud.wait_until(lambda: cloud.answers(request))[0]["content"] == {"text": "answer"}


def test_with_no_disk_an_untaken_request_is_told_of_the_stop(cloud):
    harness = Harness(**cloud.settings, workers=0, drain_timeout=3600, journal="memory")
    harness.on_request(print)
    cloud.serve(harness)
    request = cloud.ask("hi")
    in_hand(harness, 1)
    harness.stop()
    assert cloud.answers(request)[0]["content"] == {"error": "the agent has stopped"}


@pytest.mark.parametrize("leaving", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("is_async", [False, True])
def test_ctrl_c_and_exit_reach_the_program_and_end_the_reply(cloud, leaving, is_async):
    def blocking(prompt):
        prompt.reply.write("so far")
        raise leaving if prompt.text == "leave" else ValueError

    async def awaiting(prompt):
        blocking(prompt)

    harness = cloud.serve(awaiting if is_async else blocking, workers=0)
    cut, failed = cloud.prompt("leave"), cloud.prompt("fail")
    with pytest.raises(leaving):
        harness.run_next(PATIENCE)
    assert (cut.wait().outcome, cut.text) == ("outcome_unknown", "so far")
    assert harness.run_next(PATIENCE) and failed.wait().outcome == "failed"


@pytest.mark.cloud(redelivery_after=1)
@pytest.mark.parametrize("after", ["notify_all", "copy_context", "run", "append"])
def test_ctrl_c_in_the_handover_leaves_no_operation_open(cloud, after):
    def interrupt(frame, event, function):
        """A signal lands as a call returns."""
        caller, name = frame.f_back, frame.f_code.co_name
        if event == "c_return":
            caller, name = frame, function.__name__
        is_handover = caller and caller.f_code is lending.LendingScheduler._run.__code__
        if is_handover and event.endswith("return") and name == after:
            raise KeyboardInterrupt

    ran, prompt = [], cloud.prompt("hi")
    harness = cloud.serve(ran.append, workers=0, renew_interval=0.2)
    sys.setprofile(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            harness.run_next(PATIENCE)
    finally:
        sys.setprofile(None)
    run_until(harness, lambda: prompt.acknowledged)
    assert len(ran) == 1 and prompt.outcome == (
        "outcome_unknown" if after == "run" else "succeeded"
    )


@pytest.mark.cloud(lease_ttl=2)
def test_a_fatal_error_ends_the_wait_and_is_raised_from_then_on(cloud):
    harness = cloud.serve(print, workers=0, fenced_retry=None)
    cloud.fence_lease()
    for timeout in (None, 0):
        with pytest.raises(LeaseLost, match="fenced"):
            harness.run_next(timeout)


@pytest.mark.cloud(lease_ttl=2)
def test_a_handler_that_has_lost_the_lease_writes_no_more(cloud):
    def answer(prompt):
        cloud.fence_lease()
        prompt.cancelled.wait(PATIENCE)
        return "too late"

    harness, prompt = cloud.serve(answer, workers=0), cloud.prompt("hi")
    assert harness.run_next(PATIENCE)
    assert (prompt.wait().outcome, prompt.text) == ("outcome_unknown", "")


def test_misuse_is_named(cloud, harness):
    def answer(prompt):
        with pytest.raises(ConfigError, match="running already"):
            own.run_next()
        own.stop()
        return "stopped from within"

    with pytest.raises(ConfigError, match="workers=0"):
        harness.run_next()
    own = Harness(**cloud.settings, workers=0)
    own.on_prompt(answer)
    with pytest.raises(ConfigError, match="start the harness"):
        own.run_next()
    with own:
        prompt = cloud.prompt("hi")
        assert own.run_next(PATIENCE)
    assert prompt.text == "stopped from within" and not journal.unsettled(cloud.state_dir)


def test_a_stuck_handler_is_shown_where_it_is_and_fails_the_probe(cloud, caplog):
    def answer(prompt):
        cloud.press_stop(sent)
        until(lambda: "still runs" in caplog.text)
        seen.extend([harness.stats()["healthy"], session(harness).work_in_hand(True)[-1]["stack"]])

    seen, harness = [], cloud.serve(answer, workers=0, cancel_grace=0)
    sent = cloud.prompt("hi")
    assert harness.run_next(PATIENCE) and until(lambda: harness.stats()["healthy"])
    assert seen[0] is False and "in answer" in seen[1] and "in answer" in caplog.text


@posix_only("SIGTERM")
def test_a_signal_handler_may_stop_the_harness_in_the_middle_of_a_wait(cloud):
    harness = cloud.serve(print, workers=0)
    before = signal.signal(signal.SIGUSR1, lambda *_: harness.stop())
    lock = session(harness)._lending._lending
    sender = threading.Thread(
        target=lambda: until(lock.locked) and os.kill(os.getpid(), signal.SIGUSR1)
    )
    try:
        sender.start()
        assert harness.run_next(None) is False
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, before)


# In real processes

BOT = """
import os, signal, sqlite3, time
db = sqlite3.connect(":memory:")

def answer(prompt):
    if prompt.text == "fork":
        if pid := os.fork():
            os.waitpid(pid, 0)
    signal.signal(signal.SIGABRT, signal.SIG_DFL)
    yield db.execute("select upper(?)", (prompt.text,)).fetchone()[0]
    while prompt.text == "hang":
        time.sleep(0.1)  # in steps, as Python sleeps through a signal that comes just before one
"""


@posix_only("SIGTERM")
@pytest.mark.parametrize(("drain", "signals"), [("0.1", 1), ("3600", 2)])
def test_the_runner_uses_its_main_thread_and_a_stop_takes_it_back(
    cloud, spawn, tmp_path, drain, signals
):
    (tmp_path / "bot.py").write_text(BOT)
    flags = "--workers", "0", "--drain-timeout", drain
    process = spawn("run", "bot.py:answer", *flags, stderr=subprocess.PIPE, text=True)
    assert cloud.prompt("fork").wait().text == "FORK"
    hung = cloud.prompt("hang")
    cloud.wait_until(lambda: hung.text)
    process.terminate()
    if signals == 2:
        next(line for line in process.stderr if "stopping" in line)
        process.terminate()
    assert process.wait(PATIENCE) == 0 and hung.outcome == "outcome_unknown"


def test_an_operation_that_two_threads_cut_short_is_still_reported(cloud):
    def answer(prompt):
        prompt.reply.write("begun")
        prompt.cancelled.wait(PATIENCE)

    def meanwhile(*_):
        monkeypatch.undo()
        operation.cut_short()

    harness = cloud.serve(answer)
    sent = cloud.prompt("hi")
    cloud.wait_until(lambda: sent.text)
    (operation,) = session(harness)._roster.operations()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(operation._log, "warning", meanwhile)
        operation.cut_short()
    assert sent.wait().outcome == "outcome_unknown"


LONG_WAIT = """
import os, signal, threading, time
from beeos._runtime.host import press_ctrl_c

def keep_pressing():
    while True:
        time.sleep(0.1)
        press_ctrl_c()

signal.signal(signal.SIGINT, lambda *_: os._exit(7))
threading.Thread(target=keep_pressing, daemon=True).start()
time.sleep(600)
"""


@posix_only("a signal that ends a wait")
def test_the_interrupt_after_a_drain_ends_a_long_wait(spawn):
    assert spawn("-c", LONG_WAIT, program=[sys.executable]).wait(PATIENCE) == 7


def test_the_chat_command_uses_its_main_thread(tmp_path):
    (tmp_path / "bot.py").write_text(BOT)
    done = runner("chat", "bot.py:answer", "--workers", "0", input="a\nb\n", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "A\nB\n"), done.stderr


@posix_only("SIGTERM")
def test_the_example(cloud, spawn):
    process = spawn(ROOT / "examples" / "own_loop.py", program=[sys.executable])
    cloud.wait_until(lambda: cloud.agents)
    texts = [cloud.prompt("hi", sender=name).wait().text for name in ("a", "b", "a")]
    assert texts == [f"That is your note number {count} this hour." for count in (1, 1, 2)]
    process.terminate()
    assert process.wait(PATIENCE) == 0
