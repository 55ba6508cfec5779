"""Our slimmer adapter must give what a user's own gives."""

import socket
import threading

import pytest
import requests
from requests.adapters import HTTPAdapter

from beeos._net.adapter import Endpoint
from beeos._net.exchange import Exchange
from beeos.errors import NetworkError

OK = b"HTTP/1.1 200 OK\r\n"
ANSWERS = [
    OK + b"Content-Length: 2\r\nX-Request-Id: a: b\r\n\r\n{}",
    OK + b"content-length: 0\r\n\r\n",
    OK + b"Content-Length:2\r\nX-Name: \xe9\r\n\r\n{}",
    OK + b"Content-Length: 2\r\nVary: a\r\nvary: b\r\n\r\n{}",
    OK + b"Content-Length: 2\r\nConnection: close\r\n\r\n{}",
    OK + b"Content-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n",
    OK + b"Content-Length: 9\r\n\r\n{}",
    OK + b"\r\n{}",
    b"HTTP/1.1 103 Hints\r\n\r\n" + OK + b"Content-Length: 2\r\n\r\n{}",
    b"HTTP/1.1 204 No Content\r\n\r\n",
    b"HTTP/1.0 429 Slow\r\nRetry-After: 1\r\n\r\nlater",
    b"nonsense\r\n",
    b"",
]


class UsualWay(HTTPAdapter):
    """A user's own adapter goes through all of requests."""


def exchange(listener, adapter, target, answer):
    heard = []

    def serve():
        with listener.accept()[0] as client:
            heard.append(client.recv(65_536))
            client.sendall(answer)

    server = threading.Thread(target=serve)
    server.start()
    session = requests.Session()
    session.mount("http://", adapter)
    endpoint = Endpoint(f"http://127.0.0.1:{listener.getsockname()[1]}", session)
    try:
        got = endpoint.send("test", "PATCH", target, {"Accept": "*/*"}, b"{}", Exchange(5))
        outcome = got.status, dict(got.headers), b"".join(got.chunks())
    except NetworkError as error:
        outcome = error.transient
    server.join()
    endpoint.close()
    return sorted(heard[0].split(b"\r\n")), outcome


@pytest.mark.parametrize("answer", ANSWERS)
@pytest.mark.parametrize("target", ["/a/b%3Ac", "/a b/\xe9%3a?c=d"])
def test_both_ways_send_and_read_the_same(target, answer):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(5)
        ours = exchange(listener, HTTPAdapter(), target, answer)
        assert ours == exchange(listener, UsualWay(), target, answer)
