import asyncio
import json
import queue
import sys
import time

import pytest

from beeos import chat, realtime
from beeos._net import socket_loop
from beeos_localcloud._sockets import send_to_all
from support import PATIENCE, QUICK, TEXT, until, with_library

TOKEN = "runtimeRealtimeTokenCreate"


@pytest.fixture
def heard():
    return queue.Queue()


@pytest.fixture
def connect(transport, leases, stack, heard):
    def start():
        client = realtime.Client(transport, leases, reconnect=QUICK)
        client.on_message(heard.put)
        client.on_gap(lambda: heard.put({"id": "gap"}))
        stack.enter_context(client).wait(PATIENCE)
        return client

    return start


def ids(heard, count):
    return [heard.get(timeout=PATIENCE)["id"] for _ in range(count)]


def publish_while_down(cloud, names):
    outage = cloud.inject(TOKEN, status=503, times=10**6)
    cloud.drop_socket("realtime")
    until(lambda: outage.hits)
    for name in names:
        cloud.publish({"id": name})
    outage.clear()


def test_repeats_are_dropped(cloud, connect, heard):
    connect()
    for name in "abac":
        cloud.publish({"message_id": name})
    assert ids(heard, 3) == list("abc")


def test_missed_messages_are_recovered_by_offset(cloud, connect, heard):
    client = connect()
    for names in ("abc", "de"):
        publish_while_down(cloud, names)
        assert ids(heard, len(names)) == list(names)
    assert [position["offset"] for position in client._core._protocol.positions.values()] == [5]


def test_a_gap_that_cannot_be_recovered_is_signalled(cloud, connect, heard):
    connect()
    publish_while_down(cloud, map(str, range(301)))
    assert ids(heard, 1) == ["gap"]
    cloud.drop_socket("realtime", 3014)
    assert ids(heard, 1) == ["gap"]
    cloud.publish({"id": "after"})
    assert ids(heard, 1) == ["after"]


def test_pings_are_answered_once_each(cloud, connect):
    cloud._realtime.ping = 0.05
    connect()
    assert cloud.wait_until(lambda: cloud._realtime.pongs > 3) and cloud._realtime.accepted == 1


def test_missing_pings_end_the_connection(cloud, connect, monkeypatch):
    monkeypatch.setattr(socket_loop, "PATIENCE", 0.2)
    accept = cloud._realtime._accept
    cloud._realtime._accept = lambda command: {**accept(command), "ping": 0.01}
    connect()
    assert cloud.wait_until(lambda: cloud._realtime.accepted > 1)


def test_the_token_is_replaced_before_it_expires(cloud, connect, heard):
    cloud._realtime.token_ttl = 2
    connect()
    cloud.wait_until(lambda: cloud._realtime.accepted == 2)
    cloud.publish({"id": "still here"})
    assert ids(heard, 1) == ["still here"] and len(cloud.requests(TOKEN)) == 2


@pytest.mark.cloud(realtime_history=False, realtime_token_ttl=1)
def test_renewals_lose_and_repeat_nothing(cloud, connect, heard, monkeypatch):
    monkeypatch.setattr(realtime, "_OVERLAP", 2)  # the local cloud may write late on a busy machine
    loop, changes, sent = connect()._core, [], []
    until(lambda: loop.heard_since)
    loop.hearing_watchers.append(lambda: changes.append(loop.heard_since))
    while cloud._realtime.accepted < 4 and len(sent) < 10_000:
        sent.append(str(len(sent)))
        cloud.publish({"id": sent[-1]})
        time.sleep(0.003)
    assert ids(heard, len(sent)) == sent and cloud._realtime.accepted == 4
    assert loop.heard_since and set(changes) <= {loop.heard_since}


@pytest.mark.cloud(realtime_history=False, realtime_token_ttl=1)
def test_the_old_connection_serves_while_a_renewal_fails(cloud, connect, heard):
    connect()
    outage = cloud.inject(TOKEN, status=503, times=10**6)
    until(lambda: outage.hits > 1)
    cloud.publish({"id": "a"})
    assert ids(heard, 1) == ["a"]
    outage.clear()
    cloud.wait_until(lambda: cloud._realtime.accepted > 2)
    assert heard.empty()


@pytest.mark.cloud(realtime_history=False, realtime_token_ttl=1)
def test_a_handover_that_is_cut_short_is_a_gap(cloud, connect, heard):
    loop = connect()._core
    since, (old,) = until(lambda: loop.heard_since), cloud._realtime.connections
    cloud.wait_until(lambda: cloud._realtime.accepted == 2)
    old.close(3008, "slow")
    assert ids(heard, 1) == ["gap"] and until(lambda: loop.heard_since) > since


def test_an_oversized_replay_is_a_gap(cloud, connect, heard, monkeypatch):
    monkeypatch.setattr(socket_loop, "MAX_MESSAGE", 2_000)
    connect()
    publish_while_down(cloud, [name * 900 for name in "abc"])
    assert ids(heard, 1) == ["gap"]
    cloud.publish({"id": "after"})
    assert ids(heard, 1) == ["after"]


@pytest.mark.parametrize("frame", ['{"push":', "[]", '{"push":{"pub":{"data":{}}}}'])
def test_an_unreadable_frame_is_a_gap(cloud, connect, heard, frame):
    loop = connect()._core
    since = until(lambda: loop.heard_since)
    send_to_all(cloud._realtime.connections, frame)
    assert ids(heard, 1) == ["gap"] and until(lambda: loop.heard_since) > since


@pytest.mark.cloud(realtime_history=False)
def test_an_unsubscribe_is_cured_by_dialling(cloud, connect, heard):
    connect()
    push = {"channel": cloud._realtime._channel, "unsubscribe": {"code": 2000}}
    send_to_all(cloud._realtime.connections, json.dumps({"push": push}))
    assert ids(heard, 1) == ["gap"] and cloud._realtime.accepted == 2


def test_a_connect_without_our_channel_does_not_count(cloud, connect):
    accept, answers = cloud._realtime._accept, [{"subs": {}}, {"subs": {"other": {}}}]
    cloud._realtime._accept = lambda asked: {**accept(asked), **(answers.pop() if answers else {})}
    connect()
    assert cloud._realtime.accepted == 3


@pytest.mark.cloud(lease_ttl=2)
@pytest.mark.parametrize("where", ["reply_to", "content"])
def test_in_the_harness(cloud, heard, gate, where):
    harness = cloud.serve(
        lambda prompt: prompt.reply.write("x") or prompt.cancelled.wait(), realtime=True
    )
    harness.on_message(lambda message: heard.put(message) or gate.wait())
    harness.realtime.wait(PATIENCE)
    prompt = cloud.prompt(TEXT)
    assert heard.get(timeout=PATIENCE)["content"]["text"] == TEXT
    target = prompt.params["taskRequestMessageId"]
    named = {"reply_to": target, "content": {"target_message_id": target}}[where]
    cloud.publish({"id": "stop", "type": "chat_cancel", where: named})
    assert prompt.wait().outcome == "cancelled"
    gate.set()
    cloud.publish({"id": "next"})
    assert ids(heard, 1) == ["next"]
    beats = lambda: [r.json["msConnectionStatus"] for r in cloud.requests("runtimeHeartbeat")]  # noqa: E731
    cloud.wait_until(lambda: "connected" in beats())


@pytest.mark.skipif(sys.version_info < (3, 10), reason="centrifuge-python needs Python 3.10")
@with_library("centrifuge")
def test_the_official_client_hears_what_ours_does(cloud, connect, heard, leases):
    import centrifuge

    rows = [{"id": str(number), "content": f"{TEXT}\n\u2028"} for number in range(50)]
    token = chat.Client(connect()._core._transport, leases).realtime_token()

    async def listen():
        got = asyncio.Queue()

        class Events(centrifuge.ClientEventHandler):
            async def on_publication(self, context):
                got.put_nowait(context.pub.data["data"]["message"])

        client = centrifuge.Client(token["centrifugo_url"], events=Events(), token=token["token"])
        await client.connect()
        await client.ready()
        for row in rows:
            cloud.publish(row)
        theirs = [await asyncio.wait_for(got.get(), PATIENCE) for _ in rows]
        await client.disconnect()
        return theirs

    assert asyncio.run(listen()) == [heard.get(timeout=PATIENCE) for _ in rows] == rows
