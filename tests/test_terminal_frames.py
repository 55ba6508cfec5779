"""Terminals that speak frames, over a real socket."""

import base64
import json
import re

import pytest

from beeos import terminal
from beeos.terminal import _shell
from support import QUICK, golden, is_gone, posix_only, until

pytestmark = posix_only("terminal")


@pytest.fixture
def serve(transport, leases, stack):
    client = terminal.Client(transport, leases, reconnect=QUICK)
    return lambda *command: stack.enter_context(terminal.Shell(client, command))


def shows(cloud, view, pattern):
    return cloud.wait_until(lambda: re.search(pattern, view.text))


def answer(cloud, view, kind):
    return cloud.wait_until(lambda: [f for f in view.frames if f["type"] == f"terminal.{kind}"])[-1]


def test_the_frames_of_one_terminal(cloud, serve):
    serve("sh", "-c", "stty -echo; printf é; read x; exit 3")
    view = cloud._terminal.view("t")
    view.send("open", columns=100, command="ignored")
    shows(cloud, view, "é")
    view.send("ping")
    view.send("resize", columns=0, rows=1)
    view.resume()
    view.send("input", data=base64.b64encode(b"\n").decode(), encoding="base64")
    answer(cloud, view, "exit")
    golden("terminal_frames.json", view.frames[:4])
    assert view.frames[-1]["exitCode"] == 3 and view.frames[4]["resumed"] is True


def test_each_terminal_has_its_own_process_and_size(cloud, serve):
    serve("sh")
    one, two = cloud.open_terminal(columns=100, rows=30), cloud.open_terminal()
    two.send("resize", columns=132, rows=43)
    for view in (one, two):
        view.type("echo pid=$$ $(stty size).\n")
    pids = shows(cloud, one, r"pid=(\d+) 30 100\.")[1], shows(cloud, two, r"pid=(\d+) 43 132\.")[1]
    one.send("close")
    answer(cloud, one, "exit")
    assert until(lambda: is_gone(pids[0])) and not is_gone(pids[1])


@pytest.mark.parametrize("go_on", [lambda view: view.resume(), lambda view: view.send("ping")])
def test_drops_lose_and_repeat_no_output(cloud, serve, go_on):
    serve("sh", "-c", "for i in $(seq 400); do echo $i; sleep 0.002; done; sleep 600")
    view = cloud.open_terminal()
    for mark in (20, 120, 220):
        shows(cloud, view, f"\n{mark}\r")
        cloud.drop_socket("terminal")
        go_on(view)
    shows(cloud, view, "400\r\n")
    assert view.text.split() == [str(number) for number in range(1, 401)]


def test_the_replay_is_bounded_and_says_so(cloud, serve, monkeypatch):
    monkeypatch.setattr(_shell, "MAX_REPLAY", 100_000)
    serve("sh", "-c", "seq 100000; sleep 600")
    view = cloud.open_terminal()
    shows(cloud, view, "\n100000\r\n")
    count, view.text = len(view.frames), ""
    view.send("resume", lastServerSequence="0")
    shows(cloud, view, "\n100000\r\n")
    assert view.frames[count + 1]["truncated"] and len(view.text) <= 100_000


def test_their_number_is_limited(cloud, serve):
    serve("cat")
    views = [cloud.open_terminal() for _ in range(_shell.MAX_TERMINALS + 1)]
    assert [view.frames[0].get("code") for view in views] == [None] * 8 + ["too_many"]
    views[0].send("close")
    assert cloud.open_terminal().frames[0]["type"] == "terminal.opened"


def test_a_malformed_frame_gets_an_error_and_never_reaches_the_process(cloud, serve):
    serve("cat")
    view = cloud.open_terminal()
    wrong = [{"protocolVersion": 2}, {"clientSequence": "-1"}, {"encoding": "hex"}, {"data": 7}]
    wrong += [{"encoding": "base64", "data": "evil!"}, {"data": "evil" * 5000}]
    for fields in wrong:
        view.send("input", **{"data": "evil\n", "encoding": "utf8", **fields})
    view.send("evil")
    cloud.type('{"type": "terminal.input", "data": "evil\n')
    cloud.type(json.dumps({"type": "terminal.input", "data": "evil" * 300_000}))
    cloud.type('{"type": "other"}\n')
    view.type("fine\n")
    shows(cloud, view, "fine")
    cloud.wait_until(lambda: b"other" in cloud.screen)
    errors = [frame.get("code") for frame in view.frames + cloud._terminal.view("").frames]
    assert errors.count("invalid_frame") == 9 and "evil" not in view.text + cloud.screen.decode()


@pytest.mark.parametrize("pause", ["sleep 0.1", ":"])
def test_a_job_that_prints_does_not_outlive_its_shell(cloud, serve, pause):
    serve("sh", "-c", f"trap '' HUP; (while echo .; do {pause}; done) & echo job=$!.; exit 3")
    view = cloud.open_terminal()
    job = shows(cloud, view, r"job=(\d+)\.")[1]
    assert answer(cloud, view, "exit")["exitCode"] == 3 and is_gone(job)
