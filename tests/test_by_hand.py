"""The lease, deliveries and chat on the caller's thread alone, and the example that does so."""

import math
import runpy
import sys
import threading

import pytest

from beeos import Harness, backoff, chat, delivery, wire
from beeos.errors import ApiError, Cancelled, InvalidDelivery, LeaseLost, NetworkError
from beeos.lease import _identity
from route_cases import stable
from support import (
    ACK,
    APPEND,
    PATCH,
    PATIENCE,
    QUICK,
    READ,
    ROOT,
    RUN_FINISH,
    RUN_START,
    TEXT,
    golden,
    is_response,
    until,
)

REGISTER, HEARTBEAT = "runtimeRegister", "runtimeHeartbeat"
HISTORY = "runtimeOperationHistoryGet"


@pytest.fixture(autouse=True)
def threads_started(monkeypatch):
    """The names of the SDK's threads, however short their lives."""
    names, start = [], threading.Thread.start

    def noting(thread):
        names.extend([thread.name] if thread.name.startswith("beeos") else [])
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", noting)
    monkeypatch.setattr(backoff, "STARTUP", QUICK)
    return names


@pytest.fixture
def leases(new_leases):
    client = new_leases(methods=["session/prompt"])
    client.register(PATIENCE)
    return client


@pytest.fixture
def deliveries(transport, leases):
    return delivery.Client(transport, leases)


def take(deliveries):
    (item,) = deliveries.read(count=1)
    return delivery.parse(item)


@pytest.mark.parametrize(("verb", "generation"), [("fence_lease", "1"), ("expire_lease", "2")])
def test_a_lease_is_renewed_lost_and_taken_anew(
    cloud, new_leases, threads_started, verb, generation
):
    leases, told = new_leases(), []
    leases.on_change(lambda held: told.append((held, threading.current_thread())))
    with pytest.raises(LeaseLost):
        leases.heartbeat()
    first = leases.register()
    renewed = leases.heartbeat()
    assert renewed == first and renewed.credential != first.credential
    assert leases.current() is renewed and renewed.heartbeat_interval_ms == 15_000
    getattr(cloud, verb)()
    for call in (leases.heartbeat, leases.heartbeat, leases.current):
        with pytest.raises(LeaseLost):
            call()
    second = leases.register()
    assert (second.runtime_epoch, second.journal_generation) == ("2", generation)
    leases.stop()
    assert told == [(held, threading.current_thread()) for held in (first, None, second, None)]
    assert len(cloud.requests(HEARTBEAT)) == 2 and not threads_started


def test_any_call_finds_out_that_the_lease_is_lost(cloud, transport, leases, deliveries):
    messages = chat.Client(transport, leases)
    for call in (deliveries.read, lambda: messages.stream(cloud.conversation_id)):
        cloud.fence_lease()
        with pytest.raises(LeaseLost, match="fenced"):
            call()
        leases.register()
    cloud.inject(READ, status=403)
    with pytest.raises(ApiError):
        deliveries.read()
    assert leases.current().runtime_epoch == "3"


def test_short_tries_to_register_keep_one_schedule(cloud, new_leases):
    leases = new_leases(fenced_retry=backoff.FENCED)
    leases.register(0)
    cloud.fence_lease()
    with pytest.raises(LeaseLost):
        leases.heartbeat()
    for timeout in (0, 0.01, 0):
        with pytest.raises(LeaseLost, match="no lease yet: fenced"):
            leases.register(timeout)
    assert len(cloud.requests(REGISTER)) == 1


def test_a_timeout_bounds_a_silent_cloud_and_a_stop_ends_any_wait(cloud, new_leases):
    leases = new_leases()
    cloud.inject(REGISTER, delay=600, times=math.inf)
    with pytest.raises(LeaseLost, match="no lease yet"):
        leases.register(0.1)
    stopper = threading.Thread(
        target=lambda: until(lambda: cloud.requests(REGISTER)[1:]) and leases.stop()
    )
    stopper.start()
    with pytest.raises(Cancelled):
        leases.register()
    stopper.join()


def test_a_refusal_that_will_not_pass_is_raised(cloud, leases, new_leases, tmp_path):
    with pytest.raises(ApiError, match="have the owner reset"):
        new_leases(state_dir=tmp_path / "another").register()


def test_a_resumed_lease_asks_for_its_heartbeat_in_time(cloud, leases, new_leases):
    leases.stop()
    cloud._leases.live.expires = cloud._world.now() + 8
    resumed = new_leases(methods=["session/prompt"])
    assert resumed.register().heartbeat_interval_ms <= 4_000
    assert resumed.heartbeat().heartbeat_interval_ms == 15_000


def test_a_heartbeat_outlasts_a_hiccup_and_saves_a_lost_identity(cloud, leases, threads_started):
    (cloud.state_dir / _identity.FILE_NAME).unlink()
    cloud.inject(HEARTBEAT, status=503)
    before, kept = leases.current(), leases.heartbeat()
    assert kept.expires_at == before.expires_at and kept.heartbeat_interval_ms <= 500
    assert leases.heartbeat().journal_store_id == _identity.load(cloud.state_dir).journalStoreId
    assert not threads_started


@pytest.mark.cloud(lease_ttl=2)
def test_a_thread_takes_the_lease_over_and_the_calls_still_work(cloud, leases):
    first = leases.current()
    leases.start()
    cloud.wait_until(lambda: cloud.requests(HEARTBEAT)[1:])
    assert leases.register() == leases.heartbeat() == first and len(cloud.requests(REGISTER)) == 1


def test_a_harnesss_lease_client_offers_its_methods(cloud, harness):
    harness.on_prompt(print)
    harness.lease.register()
    harness.lease.stop()
    offered = cloud.requests(REGISTER)[0].json["runtimeMethods"]
    assert offered == ["session/prompt", "session/cancel"]


def test_an_invocation_names_all_that_a_prompt_has_and_hides_its_grant(cloud, deliveries):
    sent = cloud.prompt(TEXT, files={"a.txt": b"a"}, model="small", deadline=100)
    call = take(deliveries)
    assert call.keys() == wire.Invocation.__annotations__.keys()
    assert (call["operationId"], call["conversationId"]) == (sent.id, cloud.conversation_id)
    assert call["deadline"] == pytest.approx(cloud._world.now() + 100, abs=PATIENCE)
    prompt = call["prompt"]
    assert (prompt["text"], prompt["modelOverrideId"]) == (TEXT, "small")
    assert cloud.read_file(prompt["attachments"][0]["blobRef"]) == b"a"
    assert call["executionGrant"][-20:] not in f"{call!r} {call} {[call]}"
    cloud.call("models/list")
    assert not {"prompt", "conversationId"} & take(deliveries).keys()


def test_the_four_appends(cloud, deliveries):
    good, bad = cloud.call("cron/run"), cloud.call("cron/run")
    first, second = take(deliveries), take(deliveries)
    assert deliveries.begin(first)["outcome"] == "created"
    deliveries.progress(first, "half", 1, 2)
    deliveries.succeed(first, [TEXT])
    deliveries.fail(second, "OUT_OF_PAPER", "tray 2")
    assert good.messages[1]["payload"] == {"phase": "half", "current": 1, "total": 2}
    assert (good.result, bad.response["error"]["message"]) == ([TEXT], "OUT_OF_PAPER: tray 2")
    assert deliveries.begin(first)["outcome"] == "reconciled"


@pytest.mark.parametrize("after_commit", [False, True])
def test_a_response_whose_answer_is_lost_arrives_once(cloud, deliveries, after_commit):
    sent = cloud.call("cron/run")
    cloud.inject(APPEND, drop=True, after_commit=after_commit)
    cloud.inject(HISTORY, status=503, times=3)
    deliveries.succeed(take(deliveries), 1)
    assert sent._ledger.responses == [{"outcome": "succeeded", "result": 1}]


def test_a_response_that_never_arrives_is_no_success(cloud, deliveries):
    cloud.call("cron/run")
    cloud.outage(APPEND)
    with pytest.raises(NetworkError, match="not confirmed"):
        deliveries.succeed(take(deliveries))


@pytest.mark.parametrize("newest_first", [False, True])
def test_a_stop_is_found_on_any_page_and_only_for_its_prompt(
    cloud, transport, leases, deliveries, newest_first
):
    cloud._chat.newest_first = newest_first
    stopped, _ = cloud.prompt("one"), cloud.prompt("two")
    cloud.call("cron/run")
    calls, messages = [take(deliveries) for _ in range(3)], chat.Client(transport, leases)
    for number in range(250):
        cloud.add_turn("user", "more")
        if number == 120:
            assert not any(map(messages.was_stopped, calls))
            cloud.press_stop(stopped)
    assert [messages.was_stopped(call) for call in calls] == [True, False, False]


@pytest.mark.parametrize(
    ("message", "said", "code"),
    [
        (None, "no operationId", "INVALID_INVOCATION"),
        ({"operationId": "o"}, "no method", "INVALID_INVOCATION"),
        ({"operationId": "o", "method": "cron/run", "params": 1}, "object", "INVALID_INVOCATION"),
        (
            {"operationId": "o", "method": "session/prompt", "params": {"centralChat": {}}},
            "centralChat",
            "METHOD_NOT_SUPPORTED",
        ),
    ],
)
def test_a_malformed_delivery_says_what_to_answer(cloud, deliveries, message, said, code):
    cloud.deliver(message)
    with pytest.raises(InvalidDelivery, match=said) as raised:
        take(deliveries)
    error = raised.value
    assert (error.code, error.reply) == (code, None)
    assert (error.call and error.call["operationId"]) == (message and "o")


# The example


@pytest.fixture
def example(cloud, monkeypatch, stack):
    """Run its loop on this thread, through these scenes. Each starts once Cloud has no work."""
    for name, value in cloud.environment.items():
        monkeypatch.setenv(name, value)
    program = runpy.run_path(str(ROOT / "examples" / "by_hand.py"))
    stack.enter_context(program["transport"])
    read = program["deliveries"].read

    def run(*scenes):
        left = list(scenes)

        def next_scene(**options):
            if not cloud._operations.pending:
                left.pop(0)() if left else sys.exit()
            return read(**options, block=0.05)

        program["deliveries"].read = next_scene
        with pytest.raises(SystemExit):
            program["main"]()

    return run


def three_kinds(cloud, sent):
    def stopped():
        with cloud._world.changed:
            sent.append(cloud.prompt("never"))
            cloud.press_stop(sent[-1])

    return [
        lambda: sent.append(cloud.prompt(TEXT)),
        stopped,
        lambda: sent.append(cloud.call("cron/run")),
    ]


def test_the_example_answers_stops_fails_and_outlives_its_lease(cloud, example, threads_started):
    def malformed():
        sent.append(cloud.prompt("bad"))
        sent[-1].params["parts"] = 7

    def lose_lease():
        sent.append(cloud.prompt("later"))
        cloud.inject(PATCH, when=lambda request: cloud.epoch == 1 and cloud.expire_lease())

    def lose_response():
        sent.append(cloud.prompt("again"))
        cloud.inject(APPEND, status=400, when=lambda r: is_response(r) and not cloud.expire_lease())

    sent = []
    scenes = [malformed, lose_lease, lose_response, lambda: cloud.duplicate(sent[0])]
    example(*three_kinds(cloud, sent), *scenes, lambda: cloud.deliver("noise"))
    assert [(each.code, each.text, each.reply.get("state")) for each in sent] == [
        (None, TEXT.upper(), "completed"),
        ("OPERATION_CANCELLED", "", "cancelled"),
        ("METHOD_NOT_SUPPORTED", "", None),
        ("INVALID_INVOCATION", "", "failed"),
        (None, "LATER", "completed"),
        (None, "AGAIN", "completed"),
    ]
    assert all(each.acknowledged and len(each._ledger.responses) == 1 for each in sent)
    assert cloud.epoch == 3 and not threads_started


@pytest.mark.parametrize(
    ("operation", "status", "outcome"),
    [
        (PATCH, 413, "failed"),
        (RUN_START, 409, "failed"),
        ("runtimeConversationMessagesList", 404, "failed"),
        (RUN_FINISH, 409, "succeeded"),
    ],
)
def test_the_example_ends_a_prompt_whose_step_is_refused(
    cloud, example, operation, status, outcome
):
    def has_text(request):
        return operation != PATCH or "body" in request.json

    sent = []
    cloud.inject(operation, status=status, times=math.inf, when=has_text)
    example(lambda: sent.append(cloud.prompt("hi")))
    assert sent[0].outcome == outcome and sent[0].reply["state"] != "streaming"


def hold_against_golden_files(cloud, answered, stopped, failed):
    """The harness refuses a stopped or unknown call before it starts, so only the ends compare."""

    def requests(names, about):
        marks = about.id, about.params.get("taskRequestMessageId", about.id)
        found = [each for name in names for each in cloud.requests(name)]
        return [each for each in found if any(m in f"{each.target}{each.body}" for m in marks)]

    turn = requests([APPEND, RUN_START, PATCH, RUN_FINISH], answered)
    golden("turns/answered.json", [stable(each) for each in (*turn, cloud.requests(ACK)[0])])
    for name, operation in ("stopped", stopped), ("failed", failed):
        ends = [*requests([PATCH], operation), requests([APPEND], operation)[-1]]
        golden(f"turns/{name}.json", [stable(each) for each in ends])


def test_the_examples_requests_match_the_golden_files(cloud, example):
    sent = []
    example(*three_kinds(cloud, sent))
    hold_against_golden_files(cloud, *sent)
    golden("routes/runtimeRegister.json", stable(cloud.requests(REGISTER)[0]))
    golden("routes/runtimeHeartbeat.json", stable(cloud.requests(HEARTBEAT)[0]))


def test_the_harnesss_requests_match_the_same_files(cloud):
    harness, sent = Harness(**cloud.settings, realtime=False), []
    harness.on_prompt(lambda prompt: prompt.text.upper())
    cloud.serve(harness)
    for scene in three_kinds(cloud, sent):
        scene()
        cloud.wait_until(lambda: sent[-1].acknowledged)
    hold_against_golden_files(cloud, *sent)


def test_a_run_call_whose_answer_is_lost_is_repeated_with_no_key(cloud, transport, leases):
    messages, prompt = chat.Client(transport, leases), cloud.prompt("hi")
    (item,) = delivery.Client(transport, leases).read(count=1)
    for operation in (RUN_START, RUN_FINISH):
        cloud.inject(operation, drop=True, after_commit=True)
    messages.finish_run(messages.start_run(delivery.parse(item)["prompt"]["run"]), "completed")
    sent = cloud.requests(RUN_START) + cloud.requests(RUN_FINISH)
    assert [each.status for each in sent] == [200] * 4 and prompt._ledger.run["state"]
