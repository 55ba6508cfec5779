"""What users' functions may do on our threads, and what users hand over or drop."""

import gc
import os
import queue
import signal
import sys
import threading
import weakref

import pytest

from beeos import Transport, canvas, delivery, gateway, load_key, terminal
from beeos._runtime import core_of
from support import PATIENCE, QUICK, posix_only, until

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

EXITS = {"exit": lambda: sys.exit(3), "raise": lambda: 1 / 0, "return": lambda: None}


@pytest.fixture(params=EXITS)
def forking(request):
    """A function whose child leaves in one of three ways, and the children's exit statuses."""
    statuses = queue.Queue()

    def fork(*_):
        pid = os.fork()
        if pid == 0:
            return EXITS[request.param]()
        watchdog = threading.Timer(PATIENCE / 2, os.kill, (pid, signal.SIGKILL))
        watchdog.start()
        statuses.put(os.waitpid(pid, 0)[1])
        watchdog.cancel()
        return "parent"

    return fork, statuses


@pytest.mark.parametrize("generator", [False, True])
@posix_only("fork")
def test_a_handlers_child_ends_and_reports_nothing(cloud, forking, generator):
    fork, statuses = forking

    def generate(prompt):
        if text := fork():
            yield text

    cloud.serve(generate if generator else fork)
    assert cloud.prompt("hi").wait(PATIENCE).text == "parent"
    assert statuses.get(timeout=PATIENCE) == 0


@posix_only("fork")
def test_a_consumers_child_ends(cloud, transport, leases, forking):
    fork, statuses = forking
    with delivery.Consumer(transport, leases, fork):
        cloud.prompt("hi")
        assert statuses.get(timeout=PATIENCE) == 0


@posix_only("fork")
def test_a_listeners_child_ends(new_leases, forking):
    fork, statuses = forking
    client = new_leases()
    client.on_change(fork)
    with client:
        assert statuses.get(timeout=PATIENCE) == 0


@pytest.mark.parametrize("view", [lambda buffer: buffer, memoryview])
def test_a_queued_payload_is_a_copy(cloud, transport, leases, view):
    buffer = bytearray(b"before")
    drawing = canvas.Client(transport, leases, reconnect=QUICK)
    screen = terminal.Client(transport, leases, reconnect=QUICK)
    drawing.join("c")
    drawing.send("c", view(buffer))
    screen.send(view(buffer))
    buffer[:] = b"after!"
    with drawing, screen:
        cloud.wait_until(lambda: cloud.drawn and cloud.screen)
    assert (cloud.drawn, cloud.screen) == ([("c", b"before")], b"before")


def test_a_dropped_stream_is_freed(transport):
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    stream = gateway.Client(transport).connectors.stream(call)
    watchers = core_of(transport).closing.watchers
    assert watchers
    del stream
    gc.collect()
    assert not watchers


def test_a_dropped_transport_is_freed_with_its_connections(cloud):
    transport = Transport(key=load_key(cloud.key_file), gateway_url=cloud.gateway_url)
    gateway.Client(transport).bridge.config()
    http = weakref.ref(core_of(transport))
    assert cloud._servers[0]._connections
    del transport
    gc.collect()
    assert http() is None
    until(lambda: not cloud._servers[0]._connections)
