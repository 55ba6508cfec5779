"""A transfer gives the bytes of one object, or fails."""

import gzip
import io
import socketserver
import threading
import zlib
from types import SimpleNamespace

import pytest

from beeos import gateway
from beeos._net.caller import Caller, Scope
from beeos._runtime import core_of
from beeos.errors import ConfigError, NetworkError, ProtocolError
from beeos.gateway._transfer import download
from beeos.wire._turns import Link

PAGE = b"<html>Sign in</html>"


def answer(body, length=None, status=200, kind="image/png"):
    stated = "" if length is None else f"Content-Length: {length}\r\n"
    head = f"HTTP/1.1 {status} OK\r\nConnection: close\r\nContent-Type: {kind}\r\n{stated}\r\n"
    return head.encode() + body


@pytest.fixture
def fetch(stack, transport):
    """Downloads from a storage that gives these answers in turn, and then the last again."""
    script = []

    class Storage(socketserver.StreamRequestHandler):
        def handle(self):
            while self.rfile.readline().strip():
                pass
            self.wfile.write(script.pop(0) if script[1:] else script[0])

    server = stack.enter_context(socketserver.TCPServer(("127.0.0.1", 0), Storage))
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    stack.callback(server.shutdown)

    def fetch(*answers, size=None, name="a.png", pipe=False):
        script[:], file = answers, io.BytesIO()
        url = f"http://127.0.0.1:{server.server_address[1]}/{name}"
        destination = SimpleNamespace(write=file.write) if pipe else file
        link = Link(url, mime_type="image/png", size=size) if size else Link(url)
        download(Caller(core_of(transport), Scope(None)), lambda: link, destination, None, 5)
        return file.getvalue()

    return fetch


@pytest.mark.parametrize("second", [b"ABCDEF", b"ab"])
def test_a_pipe_is_not_continued_by_another_object(fetch, second):
    with pytest.raises(ProtocolError, match="cannot be rewound"):
        fetch(answer(b"abc", 6), answer(second, len(second)), pipe=True)


@pytest.mark.parametrize("size", [None, 6])
def test_a_cut_body_with_no_length_is_not_the_file(fetch, size):
    assert fetch(answer(b"abc"), answer(b"abcdef"), size=size) == b"abcdef"
    with pytest.raises(ProtocolError, match="cannot be rewound"):
        fetch(answer(b"abc"), answer(b"abcdef"), size=size, pipe=True)


def test_a_body_with_no_length_that_is_always_short_fails(fetch):
    with pytest.raises(NetworkError, match="cut short"):
        fetch(answer(b"abc"), size=6)


def test_a_page_is_the_file_only_if_the_file_may_be_one(fetch):
    page = answer(PAGE, len(PAGE), kind="text/html")
    assert fetch(page, name="a.html") == PAGE
    for wrong in (page, answer(b"abc", 3, status=206)):
        with pytest.raises(ProtocolError, match="other than the storage"):
            fetch(wrong)


def packed(body, encoding="gzip"):
    return answer(body, len(body), kind=f"text/csv\r\nContent-Encoding: {encoding}")


@pytest.mark.parametrize("size", ["none", "of the file", "of what is sent"])
@pytest.mark.parametrize(
    ("encoding", "pack"),
    [
        ("gzip", gzip.compress),
        ("X-Gzip", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
        ("deflate", zlib.compress),
        ("utf-8", bytes),
    ],
)
def test_a_packed_answer_gives_the_file(fetch, encoding, pack, size):
    data = b"<rows>" + b"bee,1\n" * 50_000
    sizes = {"of the file": len(data), "of what is sent": len(pack(data))}
    assert fetch(packed(pack(data), encoding), size=sizes.get(size)) == data


@pytest.mark.parametrize(
    "sent", [packed(gzip.compress(b"abc", mtime=0)[:-3]), packed(b"\x0b\x01", "br")]
)
def test_what_cannot_be_unpacked_is_never_the_file(fetch, sent):
    with pytest.raises(NetworkError, match="compressed"):
        fetch(sent)


def test_an_unbuffered_file_that_takes_a_part_gets_the_rest(cloud, transport):
    class Narrow(io.RawIOBase):
        taken = b""

        def write(self, data):
            self.taken += data[:2]
            return len(data[:2])

    file = Narrow()
    gateway.Client(transport).files.download(cloud.add_file(b"abcde", "f"), file)
    assert file.taken == b"abcde"


def test_an_upload_that_a_page_answers_is_not_confirmed(cloud, transport):
    cloud.proxy_page("storagePut", 200)
    with pytest.raises(ProtocolError, match="other than the storage"):
        gateway.Client(transport).files.upload(b"data", file_name="f")
    assert not cloud.requests("agentFileConfirm")


def test_a_file_that_changes_before_a_retry_is_not_uploaded(cloud, transport):
    def rewrite(done, total):
        file.seek(0)
        file.write(b"a longer version")

    file = io.BytesIO(b"first")
    cloud.inject("storagePut", status=503)
    with pytest.raises(ConfigError, match="changed"):
        gateway.Client(transport).files.upload(file, file_name="f", progress=rewrite)
    assert not cloud.requests("agentFileConfirm")
