"""The terminal and the canvas, one typed frame at a time."""

import json

import pytest

from beeos import canvas, terminal
from beeos._net import queues
from beeos.errors import ConfigError, LimitError, ProtocolError
from support import PATIENCE, TEXT, until

HEAD = {"protocolVersion": 1, "clientId": "local", "terminalId": "t"}


@pytest.fixture
def console(transport, leases):
    with terminal.Client(transport, leases) as client:
        yield client


@pytest.fixture
def board(transport, leases):
    with canvas.Client(transport, leases) as client:
        client.join("notes")
        yield client


def test_terminal_frames_and_raw_input_come_one_at_a_time(cloud, console):
    view = cloud._terminal.view("t")
    view.send("open", rows=30, cwd="/")
    view.send("input", data=TEXT, clientSequence=2)
    view.send("resize", columns=0)
    cloud.type(TEXT)
    cloud.type(b"\xff")
    opened = {"type": "terminal.open", "clientSequence": "1", "columns": 80, "rows": 30, "cwd": "/"}
    typed = {"type": "terminal.input", "clientSequence": "2", "data": TEXT, "encoding": "utf8"}
    for frame in (opened, typed):
        assert console.receive_frame(PATIENCE) == {**HEAD, **frame}
    with pytest.raises(ProtocolError, match="columns"):
        console.receive_frame(PATIENCE)
    assert [console.receive_frame(PATIENCE) for _ in "12"] == [TEXT.encode(), b"\xff"]
    assert console.receive_frame(0) is None
    cloud.type(json.dumps({**HEAD, **opened, "terminalId": None}))
    assert len(console.receive_frame(PATIENCE)["terminalId"]) == 36
    console.stop()
    assert console.receive_frame() is None


def test_terminal_frames_leave_whole_or_are_refused(cloud, console):
    view, output = cloud._terminal.view("t"), {**HEAD, "type": "terminal.output", "sequence": "2"}
    frames = [{**HEAD, "type": "terminal.opened", "sequence": "1", "resumed": False}]
    frames.append({**output, "data": TEXT, "encoding": "utf8"})
    for wrong, said in ("text", "type"), ({"type": "terminal.open"}, "type"), (output, "data, enc"):
        with pytest.raises(ConfigError, match=said):
            console.send_frame(wrong)
    with pytest.raises(LimitError):
        console.send_frame({**frames[1], "data": "x" * (1 << 20)})
    for frame in frames:
        console.send_frame(frame)
    assert cloud.wait_until(lambda: view.text) == TEXT and view.frames == frames


def test_canvas_frames_wait_for_receive_unless_a_listener_takes_them(cloud, board):
    for payload in (b"a", b""):
        cloud.draw("notes", payload)
    frames = [board.receive(PATIENCE) for _ in "12"]
    assert frames == [{"canvasId": "notes", "payload": payload} for payload in (b"a", b"")]
    assert board.receive(0) is None
    board.on_frame(print)
    with pytest.raises(ConfigError, match="on_frame"):
        board.receive(0)


def test_a_canvas_that_is_never_asked_holds_nothing_back(cloud, board, monkeypatch):
    monkeypatch.setattr(queues, "UNREAD_FOR", 3600)
    for _ in range(5):
        cloud.draw("notes", bytes(1 << 20))
    until(lambda: len(board._core._inbox) == 5)
    heard = []
    board.on_frame(lambda canvas_id, payload: heard.append(payload))
    cloud.draw("notes", b"next")
    assert until(lambda: heard) == [b"next"]


@pytest.mark.parametrize("name", ["console", "board"])
def test_an_overflow_is_reported_in_its_place_and_the_socket_goes_on(
    cloud, request, monkeypatch, name
):
    def send(number):
        data = bytes([number]) * (1 << 20)
        cloud.type(data) if name == "console" else cloud.draw("notes", data)

    def receive():
        if name == "console":
            return client.receive_frame(PATIENCE)[0]
        return client.receive(PATIENCE)["payload"][0]

    monkeypatch.setattr(queues, "UNREAD_FOR", 0.1)
    client = request.getfixturevalue(name)
    for number in range(5):
        send(number)
    until(lambda: len(client._core._inbox) == 5)
    assert [receive() for _ in range(4)] == [0, 1, 2, 3]
    send(5)
    with pytest.raises(LimitError, match="dropped"):
        receive()
    assert receive() == 5 and client.state == "connected"
