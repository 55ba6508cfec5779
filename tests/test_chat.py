import random
import threading

import pytest
import responses

from beeos import Transport, chat
from beeos.chat import _draft, _reply
from beeos.errors import ApiError, ConfigError, LeaseLost, LimitError, ProtocolError, ReplyClosed
from support import KEY, PATCH, PATIENCE, TEXT, FixedLease, is_ending, until


@pytest.fixture
def client(transport, leases, stack):
    client = chat.Client(transport, leases)
    stack.callback(client.close)
    return client


@pytest.fixture
def reply(cloud, client):
    return client.stream(cloud.conversation_id)


def stored(cloud, *names):
    row = cloud.messages()[-1]
    return tuple(row.get(name) for name in names or ("body", "state"))


def test_sending_is_idempotent_and_history_pages(cloud, client):
    cloud.inject("runtimeConversationMessageCreate", drop=True, after_commit=True)
    assert client.send(cloud.conversation_id, "0")["idempotent"]
    for number in range(1, 7):
        client.send(cloud.conversation_id, str(number), id=f"id-{number}")
    page = client.history(cloud.conversation_id, limit=3)
    assert (len(page["messages"]), page["has_more"], page["latest_offset"]) == (3, True, "7")
    assert [row["content"] for row in client.messages(cloud.conversation_id, page_size=3)] == list(
        "0123456"
    )


def test_a_cursor_that_does_not_move_is_an_error(cloud, client):
    page = {"messages": [], "has_more": True, "next_cursor": "same"}
    cloud.inject("runtimeConversationMessagesList", status=200, body=page, times=9)
    with pytest.raises(ProtocolError):
        list(client.messages(cloud.conversation_id))


def test_offsets_count_utf8_bytes_and_writes_coalesce(cloud, reply, gate):
    reply.write(TEXT)
    reply.flush()
    held = cloud.inject(PATCH, when=lambda request: True, delay=0.2)
    reply.write("!")
    until(lambda: held.hits)
    for _ in range(500):
        reply.write("é")
    reply.flush()
    patches = [request.json for request in cloud.requests(PATCH)]
    assert patches[1] == {"body_append": "!", "body_from": len(TEXT.encode())}
    assert len(patches) < 10 and stored(cloud) == (TEXT + "!" + "é" * 500, "streaming")


@pytest.mark.parametrize(
    ("end", "state", "reason"),
    [
        ("complete", "completed", "end_turn"),
        ("fail", "failed", "error"),
        ("refuse", "refused", "refused"),
        ("cancel", "cancelled", "user_stop"),
    ],
)
def test_the_four_endings(cloud, reply, end, state, reason):
    reply.write("draft")
    reply.set_body(TEXT)
    getattr(reply, end)()
    reply.complete()
    assert stored(cloud, "body", "state", "stop_reason") == (TEXT, state, reason)
    with pytest.raises(ReplyClosed):
        reply.write("late")


def test_a_with_block_ends_the_reply(cloud, client):
    with client.stream(cloud.conversation_id) as reply:
        reply.write("fine")
    assert stored(cloud) == ("fine", "completed")
    with pytest.raises(KeyError), client.stream(cloud.conversation_id):
        raise KeyError
    assert stored(cloud) == ("", "failed")


def test_parts_are_checked_copied_and_replaced(cloud, reply):
    part = {"type": "tool_use", "id": "1", "name": "ls", "state": "streaming"}
    index = reply.add_part(part)
    part["name"] = "changed later"
    reply.flush()
    assert stored(cloud, "parts")[0][0]["name"] == "ls"
    reply.set_part(index, {**part, "state": "done"})
    for bad in ({"type": "nope"}, {"type": "file"}, {"type": "custom", "kind": "k", "data": {1}}):
        with pytest.raises(ConfigError):
            reply.add_part(bad)
    reply.complete()
    assert stored(cloud, "parts") == ([{**part, "state": "done"}],)


@responses.activate
def test_an_open_reply_keeps_its_text_and_its_parts_digit_for_digit(stack):
    url = "https://m.example/api/v1/runtime/conversations/c/messages/m"
    old = '{"n":12345678901234567890123,"f":0.10000000000000000000001}'
    responses.get(url, body=f'{{"id":"m","state":"streaming","body":"é","parts":[{old}]}}')
    responses.patch(url, json={})
    transport = Transport(key=KEY, gateway_url="https://g.example", message_url="https://m.example")
    client = chat.Client(transport, FixedLease())
    stack.callback(client.close)
    reply = client.reply("c", "m")
    reply.write("x")
    reply.flush()
    reply.add_part({"type": "text", "text": "t"})
    reply.flush()
    sent = [call.request.body.decode() for call in responses.calls[1:]]
    assert sent == [
        '{"body_append":"x","body_from":2}',
        f'{{"parts":[{old},{{"type":"text","text":"t"}}]}}',
    ]


def test_an_offset_mismatch_sends_the_whole_body(cloud, client, reply):
    reply.write("one ")
    reply.flush()
    client.patch(cloud.conversation_id, reply.id, {"body": "someone else's"})
    reply.write("two")
    reply.flush()
    assert cloud.requests(PATCH)[-1].json == {"body": "one two"}


@pytest.mark.parametrize("fault", [{"drop": True}, {"status": 503}, {"status": 200, "body": b"<"}])
@pytest.mark.parametrize("which", [is_ending, lambda request: not is_ending(request)])
def test_a_lost_answer_leaves_the_text_exact(cloud, reply, which, fault):
    lost = cloud.inject(PATCH, when=which, after_commit=True, **fault)
    reply.write(TEXT)
    reply.flush()
    reply.write(TEXT)
    reply.complete()
    assert lost.hits and stored(cloud) == (TEXT * 2, "completed")
    assert len([request for request in cloud.requests(PATCH) if is_ending(request)]) == 1


@pytest.mark.parametrize(
    ("status", "code"), [(410, "message_terminal"), (409, "conflict"), (410, "conversation_closed")]
)
def test_a_reply_that_cloud_has_ended_takes_no_more(cloud, reply, status, code):
    cloud.inject(PATCH, status=status, code=code)
    reply.write("x")
    with pytest.raises(ReplyClosed, match=code):
        reply.flush()
    reply.complete()
    assert len(cloud.requests(PATCH)) == 1


def test_content_that_cloud_refuses_still_ends_the_reply(cloud, reply):
    reply.write("kept")
    reply.flush()
    cloud.inject(PATCH, status=413, times=99, when=lambda request: "parts" in request.json)
    reply.add_part({"type": "text", "text": "x"})
    with pytest.raises(ApiError, match="413"):
        reply.complete()
    assert stored(cloud) == ("kept", "failed")


def test_a_large_reply_is_sent_in_patches_that_fit(cloud, reply):
    text = "🐝\x01é" * 500_000
    reply.write(text)
    reply.complete()
    assert stored(cloud) == (text, "completed")


def test_write_waits_above_the_buffer_cap_and_refuses_past_the_limit(cloud, reply):
    with pytest.raises(LimitError, match="16 MiB"):
        reply.write("x" * (_draft.MAX_REPLY + 1))
    outage = cloud.inject(PATCH, status=503, times=1000)
    reply.write("x" * 2 * _reply._MAX_UNSENT)
    writer = threading.Thread(target=reply.write, args=["y"])
    writer.start()
    until(lambda: outage.hits > 1)
    assert writer.is_alive()
    outage.clear()
    writer.join(PATIENCE)
    reply.complete()
    assert stored(cloud)[0].endswith("xy")


def test_a_reply_stops_with_its_lease(cloud, leases, reply):
    cloud.fence_lease()
    leases._core.heartbeat_soon()
    until(lambda: leases.wait(PATIENCE).runtime_epoch == "2")
    with pytest.raises(LeaseLost):
        reply.write("under the next lease")
    assert not cloud.requests(PATCH)


def test_any_edits_and_failures_converge(monkeypatch):
    monkeypatch.setattr(_draft, "MAX_PATCH", 5)
    rng = random.Random(3)
    for _ in range(300):
        draft, wanted, remote = _draft.Draft(None), "", b""
        for step in range(200):
            piece, roll = "".join(rng.sample(TEXT, 3)), rng.random() if step < 30 else 1
            if roll < 0.3:
                draft.append(piece)
                wanted += piece
            elif roll < 0.4:
                draft.replace(piece)
                wanted = piece
            elif draft.changed:
                patch = draft.take_patch()
                assert patch.get("body_from", len(remote)) == len(remote)
                if roll > 0.5:
                    text = patch.get("body_append", patch.get("body")).encode()
                    remote = text if "body" in patch else remote + text
                if roll < 0.6:  # lost, before or after it took effect
                    draft.take_back(patch)
        assert remote.decode() == wanted
