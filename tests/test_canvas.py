import queue

import pytest

from beeos import canvas
from beeos._net import socket_loop
from beeos.errors import ConfigError
from beeos_localcloud._sockets import send_to_all
from support import PATIENCE, QUICK, until

TOKEN = "canvasTokenCreate"


@pytest.fixture
def client(transport, leases, stack):
    client = canvas.Client(transport, leases, reconnect=QUICK)
    stack.callback(client.stop)
    return client


def test_the_harness_dials_on_first_use(cloud):
    heard, client = queue.Queue(), cloud.serve(print).canvas
    client.on_frame(lambda *frame: heard.put(frame))
    client.on_text(heard.put)
    assert not cloud.requests(TOKEN)
    client.join("é")
    client.send("é", b"\x00out")
    cloud.draw("é", b"\xffin")
    for frame in (b"\x09short", '{"type":"hello"}'):
        send_to_all(cloud._canvas.connections, frame)
    assert [heard.get(timeout=PATIENCE) for _ in "12"] == [("é", b"\xffin"), '{"type":"hello"}']
    cloud.wait_until(lambda: cloud.drawn == [("é", b"\x00out")])
    client.leave("é")
    cloud.wait_until(lambda: not cloud._canvas.members("é"))


def test_text_is_not_a_payload(client):
    with pytest.raises(ConfigError, match="is bytes"):
        client.send("notes", "text")


def test_joins_go_out_before_queued_payloads(cloud, client):
    client.join("old")
    client.join("left")
    cloud.wait_until(lambda: cloud._canvas.members("left"))
    outage = cloud.inject(TOKEN, status=503, times=10**6)
    cloud.drop_socket("canvas")
    until(lambda: outage.hits)
    client.send("left", b"1")
    client.leave("left")
    client.send("new", b"2")
    client.join("new")
    client.send("old", b"3")
    outage.clear()
    cloud.wait_until(lambda: cloud.drawn == [("left", b"1"), ("new", b"2"), ("old", b"3")])
    cloud.wait_until(lambda: not cloud._canvas.members("left"))


def test_renewing_the_token_loses_no_payload(cloud, client):
    cloud._canvas.token_ttl = 1
    client.join("c")
    sent = []
    while cloud._canvas.accepted < 2:
        sent.append(("c", b"%d" % len(sent)))
        client.send(*sent[-1])
        cloud.wait_until(lambda: len(cloud._canvas.drawn) >= min(len(sent) - 5, 50_000))
        until(lambda: len(sent) < 50_000 or cloud._canvas.accepted == 2)
    cloud.wait_until(lambda: len(cloud._canvas.drawn) == len(sent))
    assert cloud.drawn == sent and len(cloud.requests(TOKEN)) >= 2


def test_what_was_queued_under_one_lease_does_not_leave_under_the_next(cloud, client, leases):
    outage = cloud.inject(TOKEN, status=503, times=10**6)
    client.join("c")
    client.send("c", b"old")
    until(lambda: outage.hits)
    cloud.fence_lease()
    leases._core.heartbeat_soon()
    until(lambda: client._core._lease and client._core._lease.runtime_epoch == "2")
    outage.clear()
    client.send("c", b"new")
    assert cloud.wait_until(lambda: cloud.drawn) == [("c", b"new")]


def test_what_is_queued_before_the_socket_is_up_leaves_at_a_stop(
    cloud, transport, leases, monkeypatch
):
    monkeypatch.setattr(socket_loop, "_LAST_DIAL", PATIENCE)
    cloud.inject("canvasTokenCreate", delay=0.1)
    with canvas.Client(transport, leases) as board:
        board.join("notes")
        board.send("notes", b"update")
    assert cloud.wait_until(lambda: cloud.drawn) == [("notes", b"update")] and not board.error


@pytest.mark.parametrize("ending", ["a stop", "a lost lease"])
def test_a_queue_that_cannot_leave_is_reported(cloud, transport, leases, caplog, ending):
    outage = cloud.outage("canvasTokenCreate")
    with canvas.Client(transport, leases) as board:
        board.send("notes", b"update")
        until(lambda: outage.hits)
        if ending == "a lost lease":
            leases.stop()
    assert "without sending 1 queued" in str(board.error) and str(board.error) in caplog.text
