"""Real TLS with a private CA, directly and through a proxy."""

import base64
import hashlib
import io
import os
import selectors
import socket
import socketserver
import ssl
import subprocess
import sys
import threading

import pytest
import requests
import urllib3

import beeos
from beeos import Transport, gateway, load_key
from beeos._net.connection import dial
from beeos._runtime.threads import WatchedEvent
from beeos.errors import ConfigError, NetworkError, ProtocolError
from beeos_localcloud._testbed import Testbed
from support import CAT, IS_POSIX, PATIENCE, TEXT, posix_only, runner, with_library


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
def proxy(stack, certificates, request):
    """A CONNECT proxy to loopback ports. Gives a session that uses it, and the ports asked for."""
    ports = []
    scheme, host = getattr(request, "param", "http://127.0.0.1").split("://")

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            head = b""
            while not head.endswith(b"\r\n\r\n"):
                head += self.request.recv(1) or b"\r\n\r\n"
            if session.login and base64.b64encode(session.login) not in head:
                self.request.sendall(b"HTTP/1.1 407 Who are you\r\n\r\n")
                return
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

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if "[" in host else socket.AF_INET

    try:
        server = Server((host.strip("[]"), 0), Tunnel)
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    if scheme == "https":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificates / "cloud.pem", certificates / "cloud.key")
        server.socket = context.wrap_socket(server.socket, server_side=True)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    stack.callback(server.server_close)
    stack.callback(server.shutdown)
    session = requests.Session()
    session.proxies["https"] = f"{scheme}://{host}:{server.server_address[1]}"
    session.login = None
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


@pytest.mark.parametrize(
    "proxy", ["http://127.0.0.1", "http://[::1]", "https://127.0.0.1"], indirect=True
)
def test_a_sessions_proxy_carries_everything(cloud, trusted, proxy):
    session, ports = proxy
    if session.proxies["https"].startswith("https") and urllib3.__version__ == "1.26.5":
        pytest.skip("this urllib3 cannot check a proxy's certificate against an IP address")
    harness = cloud.serve(lambda prompt: "tunnelled", session=session, terminal=IS_POSIX and "sh")
    harness.realtime.wait(PATIENCE)
    if IS_POSIX:
        cloud.type("echo over wss\n")
        cloud.wait_until(lambda: cloud.screen.count(b"over wss") == 2)
        cloud.type("seq 1 100000\n")
        cloud.wait_until(lambda: b"99999\r\n100000" in cloud.screen)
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
    done = runner("run", "--exec", CAT, env={**os.environ, **cloud.environment})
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
        return dial(transport._core, cloud._sockets.url + "/agent", {}, WatchedEvent(), 100)

    with pytest.raises(NetworkError, match="certificate is refused"):
        connect()
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificates / "ca.pem"))
    with connect().socket as secured:
        assert secured.version().startswith("TLS")


@pytest.mark.parametrize("right", [True, False])
# The server of websockets 13 may raise on its own thread when a client leaves before the handshake.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_sessions_certificate_pin_holds_for_http_and_sockets(cloud, certificates, trusted, right):
    der = ssl.PEM_cert_to_DER_cert((certificates / "cloud.pem").read_text())
    session, pin = requests.Session(), hashlib.sha256(der if right else b"").hexdigest()
    session.get_adapter("https://").init_poolmanager(2, 2, assert_fingerprint=pin)
    key = load_key(cloud.key_file)
    with Transport(key=key, gateway_url=cloud.gateway_url, session=session) as transport:
        for reach in (
            gateway.Client(transport).files.list,
            lambda: dial(
                transport._core, cloud._sockets.url + "/agent", {}, WatchedEvent(), 9
            ).socket.close(),
        ):
            if right:
                assert not reach()
            else:
                with pytest.raises(NetworkError, match="certificate is refused: Fingerprints"):
                    reach()


@pytest.mark.parametrize(
    "written",
    [
        "first.last:p@ss#/:@{}",
        "//first.last:p@ss#/:@{}/a/path?x",
        " 'HTTP://first.last:p%40ss%23%2F:@{}/' \r",
    ],
)
def test_a_proxy_as_people_write_it_carries_http_and_sockets(cloud, trusted, proxy, written):
    session, _ = proxy
    session.login = b"first.last:p@ss#/:"
    session.proxies["https"] = written.format(session.proxies["https"].partition("//")[2])
    cloud.serve(print, session=session).realtime.wait(PATIENCE)


@pytest.mark.parametrize("written", ["ftp://u:hunter2@h", "u:hunter2@h:port", "u:hunter2🐝@h:1"])
def test_an_unusable_proxy_is_named_at_the_start(cloud, written):
    session = requests.Session()
    session.proxies["https"] = written
    with pytest.raises(ConfigError, match="the proxy") as refusal:
        cloud.serve(print, session=session)
    assert "hunter2" not in str(refusal.value) and not cloud.requests()


HOSTS = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "pyopenssl": "import urllib3.contrib.pyopenssl as tls; tls.inject_into_urllib3()",
}
BOT = """
import subprocess
def answer(prompt):
    prompt.reply.attach(prompt.attachments[0].read(), name="back")
    yield subprocess.check_output(["echo", "child"], text=True)
    prompt.cancelled.wait(60)
"""


@pytest.mark.parametrize("host", HOSTS)
@posix_only("terminal")
def test_everything_works_under_gevent_and_pyopenssl(cloud, trusted, spawn, tmp_path, host):
    (tmp_path / "bot.py").write_text(HOSTS[host] + BOT)
    process = spawn("run", "bot.py:answer", "--terminal", "sh", "--relay", "--health-port", "0")
    data = os.urandom(300_000)
    prompt = cloud.prompt("hi", files={"a": data})
    cloud.wait_until(lambda: prompt.text and cloud._realtime.connections)
    cloud.press_stop(prompt)
    assert (prompt.wait().text, prompt.outcome) == ("child\n", "cancelled")
    assert cloud.read_file(prompt.reply["parts"][0]["url"]) == data
    view = cloud.open_terminal()
    view.type("seq 300000\n")
    cloud.wait_until(lambda: "\n300000\r" in view.text[-99:])
    assert beeos.send(cloud.conversation_id, "relayed", state_dir=cloud.state_dir)["id"]
    process.terminate()
    assert process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("first", "command", "advice"),
    [
        (f"import requests; {HOSTS['gevent']}", "run", "before anything imports requests"),
        ("from gevent import monkey; monkey.patch_all(thread=False)", "run", "patch threads too"),
        (HOSTS["gevent"], "chat", "-m gevent.monkey"),
    ],
)
@with_library("gevent")
def test_gevent_in_an_order_that_cannot_work_is_refused(
    cloud, trusted, tmp_path, first, command, advice
):
    (tmp_path / "bot.py").write_text(f"{first}\ndef answer(prompt): return 'green'")
    done = runner(command, "bot.py:answer", cwd=tmp_path, env={**os.environ, **cloud.environment})
    assert done.returncode == 2 and advice in done.stderr and "Traceback" not in done.stderr
    if command == "chat":
        advised = [sys.executable, *done.stderr.split(sys.executable)[-1].split()]
        assert subprocess.check_output(advised, input=b"hi", cwd=tmp_path, timeout=60) == b"green\n"


def read_back(cloud, change=lambda answer: None):
    """Send an output from a prompt's handler, and give what reading it back gives or raises."""

    def answer(prompt):
        files, copy = prompt.files, io.BytesIO()
        place = files.presign_output({"fileName": "o.txt", "mimeType": "text/plain"})
        sending = {"allowed_origin": place["uploadUrl"], "headers": {"Content-Type": "text/plain"}}
        files.upload_output(place["uploadUrl"], b"output", **sending)
        files.confirm_output({"fileId": place["fileId"]})
        found = files.resolve_output(place["fileId"])
        assert cloud._files._storage_key not in repr(found) and "signature=" not in repr(found)
        change(found)
        cloud.inject("runtimeOutputFileResolve", status=200, body=found, times=99)
        try:
            files.download_output(f"beeos-file://{place['fileId']}", copy)
        except ProtocolError as error:
            return f"{error} {copy.getvalue()}"
        return copy.getvalue().decode()

    cloud.serve(answer)
    return cloud.prompt("hi").wait().text


@pytest.fixture
def trusting(certificates, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificates / "ca.pem"))


def test_a_run_reads_back_its_own_output(cloud, trusting):
    assert read_back(cloud) == "output"


def test_the_files_id_may_stand_at_the_top(cloud, trusting):
    assert read_back(cloud, lambda it: it.update(fileId=it["file"].pop("file_id"))) == "output"


@pytest.mark.parametrize(
    ("part", "name", "value", "said"),
    [
        (None, "requestMessageId", "other", "another run"),
        (None, "paramsHash", "other", "another run"),
        (None, "activeRunRegistrationId", None, "another run"),
        (None, "fileId", "other", "another file"),
        ("file", "file_id", "other", "another file"),
        ("file", "file_id", None, "another file"),
        ("transferPolicy", "allowedOrigin", "https://127.0.0.1:1", "allowed origin"),
        ("transferPolicy", "allowedOrigin", "no URL", "allowed origin"),
        ("download", "size_bytes", 7, "has 6 bytes"),
        ("download", "checksum_sha256", "0" * 64, "SHA-256"),
    ],
)
def test_an_output_that_fails_a_check_is_not_kept(cloud, trusting, part, name, value, said):
    text = read_back(cloud, lambda found: (found[part] if part else found).update({name: value}))
    assert said in text and text.endswith("b''")
    assert bool(cloud.requests("storageGet")) == (part == "download")


def test_only_a_prompts_run_has_outputs(cloud, trusting):
    harness = beeos.Harness(**cloud.settings)
    with pytest.raises(ConfigError, match="started run"):
        harness.gateway.operation("id").resolve_output("file")
