"""Real TLS with a private CA, directly and through a proxy."""

import hashlib
import io
import os
import selectors
import socket
import socketserver
import ssl
import subprocess
import threading

import pytest
import requests

from beeos import Transport, gateway, load_key
from beeos._net.connection import dial
from beeos._threads import Stop
from beeos.errors import NetworkError
from beeos_localcloud._testbed import Testbed
from support import TEXT, runner


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    (folder / "empty.cnf").write_text("[req]\ndistinguished_name = dn\n[dn]\n")
    common = (
        "openssl req -config empty.cnf -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    )
    for rest in (
        "-subj /CN=ca -keyout ca.key -out ca.pem -addext basicConstraints=critical,CA:TRUE "
        "-addext keyUsage=keyCertSign -addext subjectKeyIdentifier=hash",
        "-subj /CN=cloud -keyout cloud.key -out cloud.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext authorityKeyIdentifier=keyid",
    ):
        subprocess.run(f"{common} {rest}".split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def cloud(certificates, stack, tmp_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates / "cloud.pem", certificates / "cloud.key")
    return stack.enter_context(Testbed(tmp_path / "cloud", tls=context))


@pytest.fixture
def trusted(certificates, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificates / "ca.pem"))


@pytest.fixture
def proxy(stack):
    """A CONNECT proxy to loopback ports. Gives a session that uses it, and the ports asked for."""
    ports = []

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            head = b""
            while not head.endswith(b"\r\n\r\n"):
                head += self.request.recv(1) or b"\r\n\r\n"
            ports.append(int(head.split()[1].split(b":")[1]))
            with socket.create_connection(
                ("127.0.0.1", ports[-1])
            ) as far, selectors.DefaultSelector() as selector:
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                selector.register(self.request, selectors.EVENT_READ, far)
                selector.register(far, selectors.EVENT_READ, self.request)
                while True:
                    for key, _ in selector.select():
                        data = key.fileobj.recv(65536)
                        if not data:
                            return
                        key.data.sendall(data)

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    stack.callback(server.server_close)
    stack.callback(server.shutdown)
    session = requests.Session()
    session.proxies["https"] = f"http://127.0.0.1:{server.server_address[1]}"
    return session, ports


def test_a_prompt_and_an_output_file_go_over_tls(cloud, trusted):
    def answer(prompt):
        place = prompt.files.presign_output({"fileName": "out.txt", "mimeType": "text/plain"})
        origin, headers = cloud._world.urls["storage"], {"Content-Type": "text/plain"}
        source = io.BytesIO(b"output")
        prompt.files.upload_output(
            place["uploadUrl"], source, allowed_origin=origin, headers=headers
        )
        yield f"{TEXT} {prompt.files.confirm_output({'fileId': place['fileId']})['size']}"

    cloud.serve(answer, grants="require")
    assert cloud.gateway_url.startswith("https") and cloud.prompt("hi").wait().text == f"{TEXT} 6"


def test_a_sessions_proxy_carries_everything(cloud, trusted, proxy):
    session, ports = proxy
    cloud.serve(lambda prompt: "tunnelled", session=session, terminal="cat")
    cloud.type("over wss\n")
    cloud.wait_until(lambda: cloud.screen.count(b"over wss") == 2)
    urls = (cloud.gateway_url, cloud.message_url, cloud._sockets.url)
    assert cloud.prompt("hi").wait().text == "tunnelled"
    assert set(ports) == {int(url.rpartition(":")[2]) for url in urls}


def test_an_unknown_ca_fails_at_once_with_its_cause(cloud):
    retries = []
    transport = Transport(
        key=load_key(cloud.key_file), gateway_url=cloud.gateway_url, on_retry=retries.append
    )
    with pytest.raises(NetworkError, match="unable to get local issuer") as caught:
        gateway.Client(transport).files.list()
    assert not (caught.value.transient or retries)
    done = runner("run", "--exec", "cat", env={**os.environ, **cloud.environment})
    assert (
        done.returncode == 1
        and "certificate is refused" in done.stderr
        and "Traceback" not in done.stderr
    )


def test_a_certificate_for_another_host_is_refused(cloud, trusted):
    url = cloud.gateway_url.replace("127.0.0.1", "localhost")
    with pytest.raises(NetworkError, match=r"certificate is refused.*localhost"):
        gateway.Client(Transport(key=load_key(cloud.key_file), gateway_url=url)).files.list()


def test_a_socket_checks_certificates_as_http_does(cloud, certificates, monkeypatch):
    def connect():
        transport = Transport(key=load_key(cloud.key_file), gateway_url=cloud.gateway_url)
        return dial(transport._core, cloud._sockets.url + "/agent", {}, Stop(), 100)

    with pytest.raises(NetworkError, match="certificate is refused"):
        connect()
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificates / "ca.pem"))
    with connect().socket as secured:
        assert secured.version().startswith("TLS")


@pytest.mark.parametrize("right", [True, False])
def test_a_sessions_certificate_pin_holds_for_http_and_sockets(cloud, certificates, trusted, right):
    der = ssl.PEM_cert_to_DER_cert((certificates / "cloud.pem").read_text())
    session, pin = requests.Session(), hashlib.sha256(der if right else b"").hexdigest()
    session.get_adapter("https://").init_poolmanager(2, 2, assert_fingerprint=pin)
    key = load_key(cloud.key_file)
    with Transport(key=key, gateway_url=cloud.gateway_url, session=session) as transport:
        for reach in (
            gateway.Client(transport).files.list,
            lambda: dial(
                transport._core, cloud._sockets.url + "/agent", {}, Stop(), 9
            ).socket.close(),
        ):
            if right:
                assert not reach()
            else:
                with pytest.raises(NetworkError, match="certificate is refused: Fingerprints"):
                    reach()
