"""The one HTTP path, against servers that behave badly."""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import responses
import urllib3

from beeos import Transport, backoff, gateway, load_key
from beeos._net import adapter, http
from beeos._net.adapter import Endpoint
from beeos.errors import ApiError, Cancelled, ConfigError, LeaseLost, LimitError, NetworkError
from beeos.wire._signing import signed_headers
from support import KEY, PATIENCE, TEXT, FixedLease, posix_only, until

LIST, PUBLISH = "agentFilesList", "agentEventPublish"
FILES = "/api/v1/agent/files"


@pytest.fixture
def client(transport):
    return gateway.Client(transport)


@pytest.fixture
def mocked():
    transport = Transport(key=KEY, gateway_url="https://g.example/eu/", retry=None)
    with responses.RequestsMock() as mock, transport:
        yield mock, gateway.Client(transport, FixedLease())


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ({"json": {"error": {"code": "busy", "message": TEXT}}}, "busy"),
        ({"json": {"code": "busy", "message": TEXT}}, "busy"),
        ({"body": TEXT.encode(), "content_type": "text/plain"}, None),
    ],
)
def test_errors_in_their_three_shapes(mocked, answer, code):
    mock, client = mocked
    headers = {"X-Request-Id": "r1", "Retry-After": "7"}
    mock.get(f"https://g.example/eu{FILES}", status=429, headers=headers, **answer)
    with pytest.raises(ApiError, match=TEXT) as caught:
        client.files.list()
    error = caught.value
    assert (error.status, error.code, error.request_id) == (429, code, "r1")
    assert (error.transient, error.retry_after) == (True, 7)


def test_the_prefix_is_kept_and_signed_and_bodies_are_utf8(mocked):
    mock, client = mocked
    mock.post(
        "https://g.example/eu/a%2Fb~%25", body=f'"{TEXT}"'.encode(), content_type="text/plain"
    )
    assert client.signed_request("post", "/a%2fb%7E%", body=TEXT).json() == TEXT
    sent = mock.calls[0].request
    assert sent.body == f'"{TEXT}"'.encode()
    stamp, nonce = int(sent.headers["X-Agent-Timestamp"]), sent.headers["X-Agent-Nonce"]
    expected = signed_headers(KEY, "POST", "/eu/a%2Fb~%25", sent.body, now=stamp, nonce=nonce)
    assert expected.items() <= dict(sent.headers).items()


@pytest.mark.parametrize("path", ["//elsewhere/../x", "http://elsewhere/x", "/a?b", "/%2e%2e/x"])
def test_a_raw_path_cannot_leave_the_service(mocked, path):
    with pytest.raises(ConfigError):
        mocked[1].lease_request("GET", path, service="gateway")


def test_a_line_break_in_a_header_is_refused_unquoted(mocked):
    with pytest.raises(ConfigError) as refusal:
        mocked[1].lease_request("GET", "/x", service="gateway", grant="secret\nvalue")
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_redirect_is_an_error_and_is_not_followed(cloud, client, status):
    cloud.inject(LIST, status=status, headers={"Location": cloud.message_url + FILES})
    with pytest.raises(ApiError, match="never followed"):
        client.files.list()
    assert len(cloud.requests()) == 1


def test_cookies_and_netrc_are_ignored(cloud, client, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login user password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    cloud.inject(LIST, status=200, body={}, headers={"Set-Cookie": "a=b"})
    assert client.files.list() == client.files.list() == []
    assert not {"cookie", "authorization"} & cloud.requests()[1].headers.keys()


def test_only_safe_calls_are_repeated_and_each_is_signed_anew(cloud, client):
    cloud.inject(LIST, drop=True, after_commit=True)
    assert client.files.list() == []
    cloud.inject(PUBLISH, drop=True, after_commit=True)
    with pytest.raises(NetworkError):
        client.events.publish("once", 1)
    assert len(cloud.events) == 1


def test_a_raw_call_chooses_its_own_retries(cloud, client):
    seen, quick = [], backoff.BackoffPolicy(5, 1, 1, 1)
    cloud.inject(PUBLISH, status=503, times=4)
    client.signed_request(
        "POST",
        "/api/v1/agent/events",
        body={"type": "t", "data": 1},
        idempotent=True,
        retry=quick,
        on_retry=lambda operation, attempt, seconds, error: seen.append((attempt, error.status)),
    )
    assert seen == [(1, 503), (2, 503), (3, 503), (4, 503)]
    cloud.inject(LIST, status=503)
    with pytest.raises(ApiError):
        client.signed_request("GET", FILES, retry=False)


@pytest.mark.parametrize(
    "fault", [{"delay": 3600}, {"drip": 0.1, "status": 200, "body": b" " * 9999}]
)
def test_a_silent_or_dripping_server_meets_the_deadline(cloud, client, fault):
    cloud.inject(LIST, **fault)
    with pytest.raises(NetworkError) as caught:
        client.signed_request("GET", FILES, timeout=0.3, retry=False)
    assert (caught.value.code, caught.value.transient) == ("timeout", True)


def test_a_dripping_body_meets_the_deadline(cloud, client):
    cloud.inject(LIST, drip=0.001, status=200, body=b" " * 500_000)
    with pytest.raises(NetworkError, match="in time"):
        client.signed_request("GET", FILES, timeout=1, retry=False)


def test_a_truncated_body_is_a_network_failure(cloud, client):
    cloud.inject(LIST, truncate=True)
    with pytest.raises(NetworkError, match="cut short"):
        client.signed_request("GET", FILES, retry=False)


def test_an_answer_past_the_limit_is_refused(cloud, client, monkeypatch):
    cloud.inject(LIST, status=200, body=b"", headers={"Content-Length": str(65 << 20)})
    with pytest.raises(LimitError, match="64 MiB"):
        client.files.list()
    monkeypatch.setattr(http, "MAX_ANSWER", 20)
    with pytest.raises(LimitError):  # chunked, so its size is not announced
        client.connectors.stream(
            {"jsonrpc": "2.0", "id": 1, "method": "x"}, headers={"Accept": "text/event-stream"}
        ).read()


def test_close_wakes_every_call_and_none_waits_for_a_connection(cloud, transport, client):
    stall = cloud.inject(LIST, delay=3600, times=30)
    with ThreadPoolExecutor(30) as pool:
        calls = [pool.submit(client.files.list) for _ in range(30)]
        cloud.wait_until(lambda: stall.hits == 30)
        assert client.files.list() == []
        transport.close()
        assert all(isinstance(call.exception(PATIENCE), Cancelled) for call in calls)
    assert client.files.list() == []


def test_close_wakes_a_stalled_tls_handshake():
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        url = f"https://127.0.0.1:{server.getsockname()[1]}"
        transport = Transport(key=KEY, gateway_url=url, timeout=3600)
        call = pool.submit(gateway.Client(transport).files.list)
        with server.accept()[0] as connection:
            connection.recv(1)
            transport.close()
            assert isinstance(call.exception(PATIENCE), Cancelled)


def test_connections_are_reused(cloud, client):
    for _ in range(5):
        client.files.list()
    assert len(cloud._servers[0]._connections) == 1


class OwnAdapter(requests.adapters.HTTPAdapter):
    pass


@pytest.mark.parametrize("kind", [requests.adapters.HTTPAdapter, OwnAdapter])
def test_steady_work_lets_the_connections_of_a_burst_close(cloud, stack, monkeypatch, kind):
    session = requests.Session()
    session.mount("http://", kind())
    transport = Transport(
        key=load_key(cloud.key_file), gateway_url=cloud.gateway_url, session=session
    )
    files = gateway.Client(stack.enter_context(transport)).files
    now, served_by = [1000.0], []  # the server has one thread for each connection
    monkeypatch.setattr(adapter, "steady", lambda: now[0])
    cloud.inject(LIST, when=lambda request: served_by.append(threading.current_thread()))
    all_connected, chunks = threading.Barrier(8, timeout=PATIENCE), adapter.Answer.chunks

    def read_together(answer):
        all_connected.wait()
        return chunks(answer)

    with monkeypatch.context() as burst, ThreadPoolExecutor(8) as pool:
        burst.setattr(adapter.Answer, "chunks", read_together)
        assert list(pool.map(lambda _: files.list(), range(8))) == [[]] * 8
    now[0] += 45
    files.list()
    assert len(cloud._servers[0]._connections) == 8
    now[0] += 45
    files.list()
    assert served_by[-1] is served_by[-2]
    until(lambda: len(cloud._servers[0]._connections) == 1)


@pytest.mark.parametrize("fault", [{"drop": True}, {"delay": 60}])
def test_one_dead_connection_condemns_the_idle_ones(cloud, transport, fault):
    client = gateway.Client(transport)
    cloud.inject(LIST, delay=0.2, times=4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: client.files.list(), range(4)))
    earlier = set(cloud._servers[0]._connections.values())
    cloud.inject(LIST, **fault)
    with pytest.raises(NetworkError):
        client.signed_request("GET", FILES, timeout=0.2, retry=False)
    until(lambda: len(earlier & set(cloud._servers[0]._connections.values())) <= 1 < len(earlier))


def test_a_fork_of_urllib3_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(adapter, "HTTPConnection", type("HTTPConnection", (), {}))
    with pytest.raises(ConfigError, match="urllib3-future"):
        Endpoint("https://cloud.example", None)


def test_closing_idle_connections_leaves_a_pool_all_its_places(cloud, stack, monkeypatch):
    pool = urllib3.connection_from_url(cloud.gateway_url, maxsize=4, block=True)
    session, own = requests.Session(), OwnAdapter()
    own.get_connection = own.get_connection_with_tls_context = lambda *_, **__: pool
    session.mount("http://", own)
    monkeypatch.setattr(adapter, "_IDLE_LIFETIME", 0)
    monkeypatch.setattr(adapter, "_SWEEP_INTERVAL", 0)
    transport = Transport(
        key=load_key(cloud.key_file), gateway_url=cloud.gateway_url, session=session
    )
    files = gateway.Client(stack.enter_context(transport)).files
    assert files.list() == files.list() == []
    assert pool.num_connections == 2 and pool.pool.qsize() == 4


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@posix_only("fork")
def test_a_fork_gets_new_connections_and_no_lease(cloud, leases, client):
    served_by = []  # the server has one thread for each connection
    cloud.inject(LIST, when=lambda request: served_by.append(threading.current_thread()))
    client.files.list()
    child = os.fork()
    if not child:
        code = 1
        try:
            client.files.list()
            leases.current()
        except LeaseLost as error:
            code = "fork" not in str(error)
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    assert client.files.list() == [] and served_by[0] is served_by[2] is not served_by[1]


def test_a_sessions_own_adapter_is_used_with_our_deadline(cloud):
    class Tagging(requests.adapters.HTTPAdapter):
        def add_headers(self, request, **_):
            request.headers["X-Tag"] = self.tag

    session, adapter = requests.Session(), Tagging(max_retries=5)
    adapter.tag = "ours"
    session.mount("http://", adapter)
    cloud.inject(LIST, drip=0.1)
    with Transport(
        key=load_key(cloud.key_file), gateway_url=cloud.gateway_url, session=session
    ) as transport:
        with pytest.raises(NetworkError, match="in time"):
            gateway.Client(transport).signed_request("GET", FILES, timeout=1, retry=False)
        assert [each.headers["x-tag"] for each in cloud.wait_until(cloud.requests)] == ["ours"]


def test_proxy_and_ca_settings_are_resolved_explicitly(monkeypatch, tmp_path):
    monkeypatch.setenv("HTTPS_PROXY", "http://from-env.example")
    monkeypatch.setenv("NO_PROXY", "direct.example")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", __file__)
    session = requests.Session()
    endpoint = Endpoint("https://cloud.example", session)
    assert (endpoint.proxies, endpoint.verify) == ({"all": "http://from-env.example"}, __file__)
    assert (
        Endpoint("https://direct.example", session).proxies
        == Endpoint("https://127.0.0.1", session).proxies
        == {}
    )
    session.proxies["https"] = "http://mine.example"
    assert Endpoint("https://cloud.example", session).proxies == {"all": "http://mine.example"}
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "gone"))
    with pytest.raises(ConfigError, match="REQUESTS_CA_BUNDLE"):
        Endpoint("https://cloud.example", session)


def test_a_sessions_source_address_is_used(cloud):
    session = requests.Session()
    session.get_adapter("http://").init_poolmanager(1, 1, source_address=("127.0.0.2", 0))
    key = load_key(cloud.key_file)
    with Transport(key=key, gateway_url=cloud.gateway_url, session=session) as transport:
        gateway.Client(transport).files.list()
        (connection,) = cloud._servers[0]._connections.values()
        assert connection.getpeername()[0] == "127.0.0.2"


def test_an_adapter_that_rewrites_the_host_reaches_each_one(cloud):
    class Balancing(requests.adapters.HTTPAdapter):
        def send(self, request, **options):
            request.url = hosts.pop(0) + request.path_url
            return super().send(request, **options)

    hosts, session = [cloud.gateway_url, cloud.message_url], requests.Session()
    session.mount("http://", Balancing())
    key = load_key(cloud.key_file)
    with Transport(key=key, gateway_url=cloud.gateway_url, session=session) as transport:
        gateway.Client(transport).files.list()
        with pytest.raises(ApiError, match="no such route"):
            gateway.Client(transport).files.list()
    assert [request.service for request in cloud.requests()] == ["gateway", "message"]


def test_under_gevent_a_call_can_be_stopped_before_it_has_a_socket():
    program = (
        "from gevent import monkey; monkey.patch_all()\n"
        "from beeos._net.exchange import Exchange, WatchedEvent\n"
        "stop = WatchedEvent(); exchange = Exchange(1, stop); stop.set(); print(exchange.stopped)"
    )
    pytest.importorskip("gevent")
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=PATIENCE)
    assert (ran.stdout.strip(), ran.stderr) == (b"True", b"")
