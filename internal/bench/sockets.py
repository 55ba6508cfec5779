"""A socket client that sends or receives a number of messages when told: ours, or a bare one."""

from __future__ import annotations

import os
import sys
import threading
import time
import uuid
from typing import Callable

import websocket

from beeos import Harness, load_key
from beeos.wire import _frames
from beeos.wire._signing import signed_headers

PAYLOAD = b"x" * 1024
_Moves = tuple[Callable[[], object], Callable[[int], object]]  # send one, receive so many


def ours(harness: Harness, kind: str) -> _Moves:
    if kind == "terminal":
        harness.terminal.start()
        harness.terminal.wait()

        def receive(count: int) -> None:
            left = count * len(PAYLOAD)
            while left:
                left -= len(harness.terminal.receive())

        return lambda: harness.terminal.send(PAYLOAD), receive
    heard, enough = [0], threading.Condition()

    @harness.canvas.on_frame
    def count_frame(canvas_id: str, payload: bytes) -> None:
        heard[0] += 1
        if heard[0] % 1000 == 0:
            with enough:
                enough.notify()

    def wait_for(count: int) -> None:
        with enough:
            enough.wait_for(lambda: heard[0] >= count)

    harness.canvas.join("c")
    harness.canvas.wait()
    return lambda: harness.canvas.send("c", PAYLOAD), wait_for


def bare(harness: Harness, kind: str) -> _Moves:
    key, now, nonce = load_key(os.environ["BEEOS_KEY_FILE"]), time.time(), str(uuid.uuid4())
    if kind == "terminal":
        url = _frames.terminal_url(harness.gateway.bridge.config()["url"])
        socket = websocket.create_connection(url, suppress_origin=True)
        socket.send(_frames.terminal_auth(key, harness.lease.current(), now=now, nonce=nonce))
        socket.recv()
    else:
        token = harness.gateway.tokens.canvas()
        url = _frames.canvas_url(token["relayUrl"], None, token["token"])
        headers = signed_headers(key, "GET", _frames.CANVAS_PATH, b"", now=now, nonce=nonce)
        socket = websocket.create_connection(url, header=headers, suppress_origin=True)
        socket.send(_frames.canvas_control("join", "c"))
    frame = PAYLOAD if kind == "terminal" else _frames.canvas_frame("c", PAYLOAD)
    return lambda: socket.send_binary(frame), lambda count: all(socket.recv() for _ in range(count))


def main() -> None:
    harness = Harness.from_env()
    harness.lease.start()
    harness.lease.wait()
    send, receive = {"ours": ours, "floor": bare}[sys.argv[2]](harness, sys.argv[1])
    print("ready", flush=True)
    for line in sys.stdin:
        verb, count = line.split()
        if verb == "send":
            for _ in range(int(count)):
                send()
        else:
            receive(int(count))
        print("done", flush=True)


main()
