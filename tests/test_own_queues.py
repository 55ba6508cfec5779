"""A stuck listener, disk, terminal, canvas or conversation holds up nobody else."""

import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import beeos
from beeos import canvas, realtime, terminal
from beeos._net import queues
from beeos._net.connection import Connection
from beeos.errors import LimitError
from beeos.harness import _health, _relay, _services
from beeos.lease import _identity
from support import PATIENCE, QUICK, posix_only, session, until

MEGABYTE = "x" * (1 << 20)


def stall(monkeypatch, owner, name, gate):
    """Make the next call wait for the gate. Gives an event that is set once it does."""
    real, entered = getattr(owner, name), threading.Event()

    def slow(*args, **keywords):
        if not entered.is_set():
            entered.set()
            gate.wait()
        return real(*args, **keywords)

    monkeypatch.setattr(owner, name, slow)
    return entered


def goes_on(cloud, operation):
    count = len(cloud.requests(operation))
    return cloud.wait_until(lambda: len(cloud.requests(operation)) >= count + 2)


def run_until_cancelled(cloud, **settings):
    cancelled = queue.Queue()

    def handler(prompt):
        prompt.reply.write("x")
        prompt.cancelled.wait()
        cancelled.put(prompt.text)

    harness = cloud.serve(handler, realtime=True, **settings)
    harness.realtime.wait(PATIENCE)
    return harness, cancelled


def test_a_stop_passes_a_listener_whose_queue_is_full(cloud, gate, caplog):
    harness, _ = run_until_cancelled(cloud)
    heard = queue.Queue()
    harness.on_message(lambda message: gate.wait() and heard.put(message["id"]))
    harness.realtime.on_gap(lambda: heard.put("gap"))
    caplog.set_level("DEBUG", "beeos.realtime")
    for number in range(8):
        cloud.publish({"id": str(number), "content": {"text": MEGABYTE}})
    until(lambda: "dropping messages, such as '7'" in caplog.text)
    prompt = cloud.prompt("go")
    cloud.press_stop(prompt)
    assert prompt.wait().outcome == "cancelled"
    gate.set()
    kept = list(iter(lambda: heard.get(timeout=PATIENCE), "gap"))
    assert kept == list("0123456")[: len(kept)] and kept
    cloud.publish({"id": "next"})
    assert "next" in iter(lambda: heard.get(timeout=PATIENCE), "gap")
    assert [r.levelname for r in caplog.records if "too slow" in r.message].count("ERROR") == 1


def test_pings_and_new_tokens_pass_a_stuck_listener(cloud, transport, leases, gate):
    cloud._realtime.ping, cloud._realtime.token_ttl = 0.05, 2
    client = realtime.Client(transport, leases, reconnect=QUICK)
    client.on_message(lambda message: gate.wait())
    with client:
        client.wait(PATIENCE)
        for number in range(6):
            cloud.publish({"id": str(number), "content": {"text": MEGABYTE}})
        until(lambda: client._core._callbacks.full)
        server = cloud._realtime
        pongs, accepted = server.pongs, server.accepted
        cloud.wait_until(lambda: server.pongs > pongs + 3 and server.accepted > accepted)
        gate.set()


@pytest.mark.cloud(lease_ttl=2)
def test_heartbeats_pass_a_slow_identity_file(cloud, leases, gate, monkeypatch):
    assert stall(monkeypatch, _identity, "load", gate).wait(PATIENCE)
    assert goes_on(cloud, "runtimeHeartbeat")
    gate.set()


@pytest.mark.cloud(lease_ttl=2)
def test_a_slow_journal_holds_up_no_heartbeat_renewal_stop_or_deadline(cloud):
    harness, cancelled = run_until_cancelled(cloud, renew_interval=0.1)
    stopped = cloud.prompt("stopped", conversation_id="one")
    cloud.prompt("late", conversation_id="two", deadline=2)
    until(lambda: all("x" in str(cloud.messages(name)[-1]["body"]) for name in ("one", "two")))
    with session(harness)._services.journal:
        cloud.press_stop(stopped)
        assert {cancelled.get(timeout=PATIENCE) for _ in "12"} == {"stopped", "late"}
        assert goes_on(cloud, "runtimeHeartbeat") and goes_on(cloud, "runtimeDeliveriesRenew")
    assert stopped.wait().outcome == "cancelled" and harness.stats()["leases_total"] == 1


@pytest.fixture
def shell(transport, leases, stack):
    client = terminal.Client(transport, leases, reconnect=QUICK)
    stack.enter_context(terminal.Shell(client, "sh"))
    return client._core


def answers(cloud, view):
    view.type("echo $((6*7))\n")
    return cloud.wait_until(lambda: "42" in view.text)


@posix_only("terminal")
def test_a_flood_queues_little_and_hears_its_ctrl_c(cloud, shell, tmp_path, monkeypatch):
    loud, other = cloud.open_terminal(), cloud.open_terminal()
    with monkeypatch.context() as link:
        link.setattr(Connection, "flush", lambda connection: threading.Event().wait(0.005))
        loud.type(f"trap 'touch {tmp_path}/heard' INT; yes\n")
        until(lambda: not shell._outbox.is_short(loud.id) and shell._outbox._size > 65_000)
        loud.type("\x03")
        until((tmp_path / "heard").exists)
        assert shell._outbox._size < 1 << 19
    assert answers(cloud, other)


@posix_only("terminal")
@pytest.mark.parametrize("kind", ["open", "close", "resume"])
def test_a_slow_frame_delays_no_other_terminal(cloud, shell, gate, monkeypatch, kind):
    from beeos.terminal import _pty

    owner, name = {
        "open": (_pty.Pty, "__init__"),
        "close": (_pty.Pty, "close"),
        "resume": (terminal._shell.Terminal, "_resume"),
    }[kind]
    other, slow = cloud.open_terminal(), cloud.open_terminal()
    entered = stall(monkeypatch, owner, name, gate)
    (cloud._terminal.view("new") if kind == "open" else slow).send(kind, lastServerSequence="0")
    assert entered.wait(PATIENCE) and answers(cloud, other)
    gate.set()


@posix_only("terminal")
def test_unread_input_delays_no_other_terminal(cloud, shell, caplog):
    other, deaf = cloud.open_terminal(), cloud.open_terminal()
    for keyboard in (cloud, deaf):
        keyboard.type("stty raw -echo; echo deaf$((1+1)); sleep 600\n")
    cloud.wait_until(lambda: b"deaf2" in cloud.screen and "deaf2" in deaf.text)
    for _ in range(12):
        cloud.type(MEGABYTE)
    for _ in range(80):
        deaf.type("x" * 16_000)
    assert answers(cloud, other) and "dropping raw input" in caplog.text
    cloud.wait_until(lambda: deaf.frames[-1].get("code") == "input_dropped")


def test_a_canvas_passes_one_that_has_filled_the_queue(cloud, transport, leases, monkeypatch):
    monkeypatch.setattr(queues, "_MAX_QUEUED", 500)
    outage = cloud.inject("canvasTokenCreate", status=503, times=10**6)
    with canvas.Client(transport, leases, reconnect=QUICK) as client:
        client.join("loud")
        with pytest.raises(LimitError):
            for _ in range(500):
                client.send("loud", b"x")
        client.join("quiet")
        client.send("quiet", b"y")
        outage.clear()
        cloud.wait_until(lambda: len(cloud.drawn) == 500)
    assert cloud.drawn.index(("quiet", b"y")) <= 1


@posix_only("relay")
def test_one_conversations_failing_sends_block_no_other_and_no_status(cloud, monkeypatch):
    monkeypatch.setattr(_relay, "_READ_WITHIN", PATIENCE)
    monkeypatch.setattr(_relay, "_SEND_WITHIN", 3 * PATIENCE)  # so that none gives up meanwhile
    cloud.serve(lambda prompt: "hi", relay=True)
    cloud.prompt("hello", conversation_id="broken").wait()
    fault = cloud.inject("*", status=503, times=10**6, when=lambda each: b"doomed" in each.body)
    folder = cloud.state_dir
    with ThreadPoolExecutor(80) as pool:
        sends = [pool.submit(beeos.send, "broken", "doomed", state_dir=folder) for _ in range(80)]
        until(lambda: fault.hits >= 16)
        assert beeos.send(cloud.conversation_id, "fine", state_dir=folder)["id"]
        assert _relay.ask(folder, {"do": "status"})["lease"]
        assert not any(each.done() for each in sends)
        fault.clear()
    assert len({each.result()["id"] for each in sends}) == 80


def test_silent_clients_keep_no_probe_waiting(stack, monkeypatch):
    monkeypatch.setattr(_health, "_REQUEST_TIMEOUT", 10 * PATIENCE)
    server = _health.HealthServer("127.0.0.1", 0, lambda: {"healthy": True}, _services.Timings())
    stack.callback(server.close)
    for _ in range(20):
        client = stack.enter_context(socket.create_connection(server.address, PATIENCE))
    client.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
    assert b" 200 " in client.recv(100)
