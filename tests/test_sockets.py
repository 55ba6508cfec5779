"""The loop that the three sockets share."""

import gc
import os
import queue
import socket
import threading
from collections import Counter

import pytest
import requests

from beeos import backoff, canvas, realtime, terminal
from beeos._net import socket_loop
from beeos._net.connection import Connection, dial
from beeos._runtime.threads import WatchedEvent
from beeos.errors import ApiError, BeeOSError, Cancelled, LimitError, NetworkError
from support import PATIENCE, QUICK, posix_only, until

KINDS = {"realtime": realtime.Client, "terminal": terminal.Client, "canvas": canvas.Client}


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def client(kind, transport, leases, stack):
    client = KINDS[kind](transport, leases, reconnect=QUICK)
    stack.callback(client.stop)
    return client


def states(client):
    seen = queue.Queue()
    client.on_state(seen.put)
    client.start()
    return lambda count: [seen.get(timeout=PATIENCE) for _ in range(count)]


def resources():
    gc.collect()
    names = [thread.name for thread in threading.enumerate() if thread.name.startswith("beeos")]
    return len(os.listdir("/dev/fd")), Counter(names)


@posix_only("/dev/fd")
def test_200_drops_leave_nothing_behind(cloud, transport, client, kind):
    # Once the server has answered, it has all its descriptors, and they are counted.
    requests.get(cloud._sockets.url.replace("ws", "http"), timeout=PATIENCE)
    transport.close()
    until(lambda: not cloud._servers[0]._connections)
    until(lambda: "beeos-upkeep-1" in resources()[1])  # the lease starts it a moment late
    descriptors_before, threads_before = resources()
    next_states = states(client)
    assert next_states(2) == ["connecting", "connected"]
    for number in range(200):
        cloud.drop_socket(kind, 3001 if number % 4 == 0 else None)
        assert next_states(2) == ["reconnecting", "connected"]
    client.stop()
    assert next_states(1) == ["disconnected"]
    until(lambda: getattr(cloud, f"_{kind}").accepted == 201)  # a canvas waits for no greeting

    def is_nothing_left():
        transport.close()  # each renewal of the lease leaves a connection for reuse
        descriptors, threads = resources()
        return descriptors <= descriptors_before and not threads - threads_before

    until(is_nothing_left)


@pytest.mark.cloud(lease_ttl=2)
def test_a_socket_follows_its_lease(cloud, client):
    next_states = states(client)
    client.wait(PATIENCE)
    cloud.fence_lease()
    assert next_states(5)[2:] == ["disconnected", "connecting", "connected"]
    assert client._core._lease.runtime_epoch == "2"


def test_a_final_close_code_is_reported_and_dialled_again(cloud, client, kind):
    next_states = states(client)
    client.wait(PATIENCE)
    cloud.drop_socket(kind, 3503)
    assert next_states(3)[-1] == "failed"
    with pytest.raises(BeeOSError, match="3503"):
        client.wait()
    assert getattr(cloud, f"_{kind}").accepted == 1
    assert next_states(1) == ["connected"] and client.error is None


@pytest.mark.cloud(lease_ttl=2)
def test_a_finite_policy_gives_up_until_the_next_lease(cloud, transport, leases, stack, kind):
    client = KINDS[kind](transport, leases, reconnect=backoff.BackoffPolicy(1, 1, 1, 1))
    stack.callback(client.stop)
    next_states = states(client)
    client.wait(PATIENCE)
    cloud.drop_socket(kind)
    assert next_states(3)[-1] == "failed"
    cloud.expire_lease()
    assert next_states(3) == ["disconnected", "connecting", "connected"]


def test_failed_dials_are_tried_again(cloud, client):
    for operation in ("runtimeRealtimeTokenCreate", "bridgeConfigGet", "canvasTokenCreate"):
        cloud.inject(operation, status=503, times=2)
        cloud.inject(operation, status=200, body={"unexpected": True})
    assert states(client)(2) == ["connecting", "connected"]


def test_a_blocked_or_failing_callback_does_not_stop_the_socket(cloud, client, kind, gate):
    client.on_state(lambda state: gate.wait() / 0)
    client.start()
    cloud.drop_socket(kind)
    assert cloud.wait_until(lambda: getattr(cloud, f"_{kind}").accepted == 2)


def test_stop_works_from_a_callback(client):
    client.on_state(lambda state: state == "connected" and client.stop())
    assert states(client)(3) == ["connecting", "connected", "disconnected"]


def test_a_silent_server_is_noticed(cloud, client, monkeypatch):
    next_states = states(client)
    client.wait(PATIENCE)
    monkeypatch.setattr(socket_loop, "PING_INTERVAL", 0.05)
    monkeypatch.setattr(socket_loop, "PATIENCE", 0.05)
    client._core._wake()  # its first ping is still 30 s away, so nothing will be heard
    assert next_states(3)[-1] == "reconnecting"


def test_pings_keep_an_idle_socket_alive(cloud, transport, leases, monkeypatch):
    pings, ping = [], Connection.ping
    monkeypatch.setattr(socket_loop, "PING_INTERVAL", 0.05)
    monkeypatch.setattr(socket_loop, "PATIENCE", 1)
    monkeypatch.setattr(Connection, "ping", lambda link: pings.append(ping(link)))
    with terminal.Client(transport, leases):
        until(lambda: len(pings) > 30)
    assert cloud._terminal.accepted == 1


def test_an_oversized_message_costs_the_connection_only(cloud, client, kind):
    next_states = states(client)
    client.wait(PATIENCE)
    (connection,) = cloud.wait_until(lambda: getattr(cloud, f"_{kind}").connections)
    head_of_frame = b"\x82\x7f" + (socket_loop.MAX_MESSAGE + 1).to_bytes(8, "big")
    connection.socket.sendall(head_of_frame + bytes(1_000))  # it need not wait for the rest
    assert next_states(4)[2:] == ["reconnecting", "connected"]


def test_a_slow_consumer_holds_back_the_socket_and_loses_nothing(cloud, transport, leases):
    with terminal.Client(transport, leases) as client:
        typist = threading.Thread(target=lambda: [cloud.type(bytes(1 << 20)) for _ in range(32)])
        typist.start()
        until(lambda: client._core._inbox.is_full)
        sizes = []
        while sum(sizes) < 32 << 20:
            sizes.append(len(client.receive(PATIENCE)) or 1 << 30)
        typist.join()
    assert sum(sizes) == 32 << 20 and max(sizes) <= 6 << 20


@pytest.fixture
def raw_server(stack):
    """A server that gives one fixed answer, then stays silent."""
    server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    asked, is_over = queue.Queue(), threading.Event()
    server.settimeout(PATIENCE)

    def serve(answer):
        with server.accept()[0] as connection:
            asked.put(connection.recv(9999))
            connection.sendall(answer)
            is_over.wait()

    def start(answer):
        thread = threading.Thread(target=serve, args=[answer])
        thread.start()
        stack.callback(thread.join)  # or an error in it would be blamed on the next test
        stack.callback(is_over.set)
        return f"ws://127.0.0.1:{server.getsockname()[1]}", asked

    return start


def test_a_redirect_is_not_followed_and_no_origin_is_sent(cloud, transport, raw_server):
    url, asked = raw_server(
        f"HTTP/1.1 302 Found\r\nLocation: {cloud._sockets.url}/agent\r\n\r\n".encode()
    )
    with pytest.raises(ApiError, match="302"):
        dial(transport._core, url, {}, WatchedEvent(), 100)
    assert b"origin" not in asked.get().lower() and not cloud._sockets._open


def test_a_stalled_handshake_has_a_deadline(transport, raw_server):
    transport._core.timeout = 0.2
    with pytest.raises(NetworkError, match="in time"):
        dial(transport._core, raw_server(b"HTTP/1.1 101")[0], {}, WatchedEvent(), 100)


def test_stop_wakes_a_stalled_handshake(transport, leases, raw_server):
    url, asked = raw_server(b"")
    with terminal.Client(transport, leases, url=url) as client:
        asked.get(timeout=PATIENCE)
    assert client._core._thread is None


def test_the_queue_is_bounded_while_disconnected(cloud, transport, leases):
    cloud.inject("canvasTokenCreate", status=503, times=10**6)
    client = canvas.Client(transport, leases)
    with pytest.raises(LimitError, match="at most 16 MiB"):
        client.send("c", bytes(socket_loop.MAX_MESSAGE))
    for _ in range(10_000):
        client.send("c", b"x")
    with pytest.raises(LimitError, match="queue is full"):
        client.send("c", b"x")
    client.stop()
    with pytest.raises(Cancelled):
        client.send("c", b"x")
