"""When a reply's patches leave, and on which threads."""

import math
import random
import threading

import pytest

from beeos import Transport, chat, load_key
from beeos._runtime import threads
from beeos._runtime.host import steady
from beeos.chat import _draft, _reply
from beeos.chat._reply import Pace
from beeos.errors import ApiError, Cancelled, ConfigError
from support import KEY, PATCH, PATIENCE, until


@pytest.fixture
def new_client(cloud, leases, stack):
    def make(interval):
        urls = {"gateway_url": cloud.gateway_url, "message_url": cloud.message_url}
        transport = Transport(key=load_key(cloud.key_file), patch_interval=interval, **urls)
        client = chat.Client(transport, leases)
        stack.callback(client.close)
        stack.enter_context(transport)
        return client

    return make


def body(cloud):
    return cloud.messages()[-1]["body"]


def test_only_the_first_text_a_flush_and_the_ending_skip_the_interval(cloud, new_client):
    reply = new_client(60).stream(cloud.conversation_id)
    reply.think("hm")
    cloud.wait_until(lambda: cloud.messages()[-1].get("parts"))
    reply.write("first")
    cloud.wait_until(lambda: body(cloud) == "first")
    for _ in range(2):
        for piece in " middle":
            reply.write(piece)
        reply.flush()
    reply.write(" last")
    reply.complete()
    texts = [each.json.get("body_append", each.json.get("body")) for each in cloud.requests(PATCH)]
    assert texts == [None, "first", " middle", " middle", "first middle middle last"]


def test_gathered_text_leaves_by_itself_after_the_interval(cloud, new_client):
    reply, began = new_client(0.2).stream(cloud.conversation_id), steady()
    for text in ("a", "ab", "abc"):
        reply.write(text[-1])
        cloud.wait_until(lambda: body(cloud) == text)  # noqa: B023
    assert steady() - began >= 0.4


def test_an_interval_of_zero_waits_for_no_turn(cloud, new_client, monkeypatch):
    monkeypatch.setattr(_reply, "PATCHES_A_SECOND", 0.001)
    reply = new_client(0).stream(cloud.conversation_id)
    for count in range(1, 5):
        reply.write("x")
        cloud.wait_until(lambda: body(cloud) == "x" * count)  # noqa: B023


def test_first_texts_and_endings_go_ahead_of_middles(cloud, new_client, monkeypatch):
    monkeypatch.setattr(_reply, "PATCHES_A_SECOND", 0.001)  # one middle has a turn, and no other
    client = new_client(0.001)
    replies = [client.stream(cloud.conversation_id) for _ in range(4)]
    for reply in replies:
        reply.write("first")
        reply.flush()
        reply.write(" middle")
    cloud.wait_until(lambda: "first middle" in [row["body"] for row in cloud.messages()])
    assert sorted(row["body"] for row in cloud.messages())[:3] == ["first"] * 3
    for reply in replies:
        reply.complete()
    assert {row["body"] for row in cloud.messages()} == {"first middle"}


def test_replies_that_wait_to_retry_hold_up_no_other_and_end_with_the_transport(cloud, new_client):
    client = new_client(0.1)
    throttled = cloud.inject(PATCH, status=429, headers={"Retry-After": "25"}, times=20)
    replies = [client.stream(cloud.conversation_id) for _ in range(21)]
    for reply in replies[:20]:
        reply.write("x")
    cloud.wait_until(lambda: throttled.hits == 20)
    replies[20].write("x")
    cloud.wait_until(lambda: body(cloud) == "x")
    threading.Timer(0, client._transport.close).start()
    with pytest.raises(Cancelled):
        replies[0].flush()
    until(lambda: not any(reply._core._has_sender for reply in replies))


def test_a_close_just_after_a_failed_patch_ends_its_retries(cloud, new_client):
    client = new_client(0.1)
    reply = client.stream(cloud.conversation_id)
    cloud.inject(PATCH, status=429, headers={"Retry-After": "25"})
    client._transport._core.observers.append(lambda *answer: client._transport.close())
    reply.write("x")
    with pytest.raises(Cancelled):
        reply.flush()


def test_the_gap_grows_with_slow_answers_and_429s_and_shrinks_again():
    pace = Pace(0.1, math.inf)
    pace.passed(0, 0.02)
    assert pace.next_at == 0.1
    pace.passed(1, 1.5)
    assert pace.next_at == 2
    for _ in range(3):
        assert pace.failed(ApiError("", status=429), 2)
    pace.passed(3, 3)
    assert pace.next_at == pytest.approx(3.8)
    for _ in range(20):
        pace.passed(4, 4)
    assert pace.next_at == pytest.approx(4.1)


def test_a_patch_is_given_up_after_its_patience():
    pace = Pace(0.1, PATIENCE)
    assert pace.failed(ApiError("", status=503, retry_after=3), 100) and pace.next_at == 103
    assert not pace.failed(ApiError("", status=503), 100 + PATIENCE)


@pytest.mark.parametrize("interval", [-1, math.nan, 61])
def test_a_senseless_interval_is_refused(interval):
    with pytest.raises(ConfigError, match="patch_interval"):
        Transport(key=KEY, gateway_url="https://g.example", patch_interval=interval)


def test_a_flush_waits_only_for_what_came_before_it(cloud, new_client, gate):
    def keep_writing():
        while not gate.wait(0.001):
            reply.write(".")
            reply.set_part(index, {"type": "text", "text": reply.text})

    reply = new_client(60).stream(cloud.conversation_id)
    index = reply.add_part({"type": "text", "text": ""})
    cloud.inject(PATCH, delay=0.05, times=math.inf)
    writer = threading.Thread(target=keep_writing)
    writer.start()
    for word in ("one", "two"):
        reply.write(word)
        reply.flush()
        assert word in body(cloud)
    gate.set()
    writer.join()
    assert len(cloud.requests(PATCH)) <= 4
    reply.complete()


@pytest.mark.parametrize("seed", range(20))
def test_a_mark_is_reached_and_not_before_cloud_has_it(monkeypatch, seed):
    monkeypatch.setattr(_draft, "MAX_PATCH", 40)
    rng, draft, marks = random.Random(seed), _draft.Draft({"id": "m"}), []
    text, number, index = b"", -1, draft.put_part({"type": "custom", "kind": "k", "data": 0}, None)
    for step in range(300):  # text and parts that do not fit one patch, and that keep changing
        draft.append("x" * rng.randrange(6))
        draft.put_part({"type": "custom", "kind": "k", "data": step}, index)
        marks.append((draft.mark(), len(draft.body), step))
        patch = draft.take_patch()
        if rng.random() < 0.1:
            draft.take_back(patch)
            continue
        draft.confirm(patch)
        text = patch.get("body", text.decode() + patch.get("body_append", "")).encode()
        number = patch["parts"][0]["data"] if "parts" in patch else number
        for mark, length, at in [each for each in marks if draft.has_stored(each[0])]:
            assert len(text) >= length and number >= at
            marks.remove((mark, length, at))
    assert marks[0][2] > 5


def test_large_parts_and_text_take_turns():
    draft = _draft.Draft({"id": "m"})
    index = draft.put_part({"type": "text", "text": ""}, None)
    kinds = []
    for step in range(6):
        draft.append("more")
        draft.put_part({"type": "text", "text": str(step) * 200_000}, index)
        kinds.append(sorted(draft.take_patch())[0])
    assert kinds == ["body_append", "parts"] * 3


def test_parts_that_grow_while_they_wait_in_line_hold_up_no_other(cloud, new_client, monkeypatch):
    monkeypatch.setattr(_draft, "_LONGEST_PAUSE", 3600)
    client = new_client(0.001)
    turns = client._core.http.turns
    thinker, writer = (client.stream(cloud.conversation_id) for _ in range(2))
    thinker.think("a")
    writer.write("first")
    for reply in (thinker, writer):
        reply.flush()
    turns.ask(print)
    thinker.think("b")
    until(lambda: len(turns._line) == 2)
    thinker.think("c" * 500_000)
    writer.write(" middle")
    until(lambda: len(turns._line) == 3)
    turns.leave(print, 0)
    cloud.wait_until(lambda: body(cloud) == "first middle")
    thinker.complete()


def test_a_reply_that_is_parked_can_still_flush_and_end(cloud, new_client):
    client = new_client(0.001)
    turns, reply = client._core.http.turns, client.stream(cloud.conversation_id)
    turns.ask(print)  # which never takes its turn
    reply.write("a")
    reply.flush()
    for piece, hurry in (("b", reply.flush), ("c", reply.complete)):
        reply.write(piece)
        until(lambda: reply._core._is_parked)
        hurry()
        assert body(cloud).endswith(piece)
    assert list(turns._line) == [print]


def test_a_parked_reply_asks_for_no_thread_at_each_write(cloud, new_client, monkeypatch):
    monkeypatch.setattr(_draft, "_LONGEST_PAUSE", 3600)
    client, jobs = new_client(0.001), []
    http, reply = client._core.http, client.stream(cloud.conversation_id)
    http.turns.ask(print)  # which never takes its turn
    reply.write("a")
    reply.think("t" * 400_000)
    reply.flush()
    reply.think("more")
    until(lambda: reply._core._parts_due > steady() + 10)
    reply.write("b")
    until(lambda: reply._core._is_parked)
    with monkeypatch.context() as patch:
        patch.setattr(http.senders, "submit", jobs.append)
        reply.write("c")
    assert not jobs
    reply.complete()


def test_a_flush_asks_again_for_a_thread_that_was_refused(cloud, new_client, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    reply = new_client(0.1).stream(cloud.conversation_id)
    with monkeypatch.context() as patch:
        patch.setattr(threads, "spawn", refuse)
        reply.write("a")
    reply.flush()
    assert body(cloud) == "a"
    reply.complete()


@pytest.mark.parametrize("how", ["write", "flush"])
def test_a_stop_ends_a_wait_for_a_patch_that_hangs(cloud, how):
    def answer(prompt):
        prompt.reply.write("x" * 2 * _reply._MAX_UNSENT)
        with pytest.raises(Cancelled):
            prompt.reply.write("y") if how == "write" else prompt.reply.flush()
        raised.set()

    raised, slow = threading.Event(), cloud.inject(PATCH, delay=3600)
    cloud.serve(answer, drain_timeout=0)
    prompt = cloud.prompt("hi")
    until(lambda: slow.hits)
    cloud.press_stop(prompt)
    assert raised.wait(PATIENCE)
    cloud.fence_lease(60)  # so that the stop has no last reports to wait for
