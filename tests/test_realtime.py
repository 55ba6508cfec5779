import asyncio
import queue
import sys

import pytest

from beeos import chat, realtime
from beeos._net import socket_loop
from support import PATIENCE, QUICK, TEXT, until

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
