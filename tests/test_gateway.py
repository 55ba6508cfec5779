import hashlib
import io
import os
import subprocess
import sys

import pytest

from beeos import gateway
from beeos.errors import ApiError, ConfigError, NetworkError
from support import ROOT

DATA = os.urandom(700_000)


@pytest.fixture
def client(transport):
    return gateway.Client(transport)


def test_a_file_goes_up_and_comes_down_with_progress(client, tmp_path):
    (tmp_path / "é.png").write_bytes(DATA)
    up, down = [], []
    sent = client.files.upload(tmp_path / "é.png", progress=lambda *seen: up.append(seen))
    assert (sent["fileName"], sent["mimeType"]) == ("é.png", "image/png")
    client.files.download(sent["uri"], tmp_path / "copy", progress=lambda *seen: down.append(seen))
    assert (tmp_path / "copy").read_bytes() == DATA
    assert len(up) > 1 and up[-1] == down[-1] == (len(DATA), len(DATA))


@pytest.mark.parametrize("data", [b"", b"from a pipe"])
def test_file_objects_need_not_seek(client, data):
    reading, writing = os.pipe()
    os.write(writing, data)
    os.close(writing)
    with open(reading, "rb") as pipe:
        sent = client.files.upload(pipe, file_name="piped")
    copy = io.BytesIO()
    assert client.files.download(sent["fileId"], copy) == len(data) and copy.getvalue() == data


def test_a_broken_transfer_is_tried_again(cloud, client):
    cloud.inject("storagePut", drop=True)
    cloud.inject("storageGet", truncate=True)
    copy = io.BytesIO()
    client.files.download(client.files.upload(io.BytesIO(DATA), file_name="f")["fileId"], copy)
    assert copy.getvalue() == DATA


def test_a_failed_download_leaves_no_partial_file(cloud, client, tmp_path):
    file_id, folder, copy = cloud.add_file(DATA, "f"), tmp_path / "out", io.BytesIO()
    folder.mkdir()
    (folder / "old").write_bytes(b"old")
    cloud.inject("storageGet", truncate=True, times=99)
    for destination in (folder / "new", folder / "old", copy):
        with pytest.raises(NetworkError):
            client.files.download(file_id, destination)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {"old": b"old"}
    assert copy.getvalue() == b""


def test_an_error_of_the_callers_own_is_not_blamed_on_the_network(client):
    with pytest.raises(ValueError, match="invalid literal"):
        client.files.upload(io.BytesIO(DATA), file_name="f", progress=lambda *_: int("x"))
    for wrong in (b"bytes", io.StringIO("text"), io.BytesIO()):
        with pytest.raises(ConfigError):
            client.files.upload(wrong)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_500_mb_move_within_20_mb_of_memory(cloud, tmp_path):
    with open(tmp_path / "big", "wb") as file:
        file.seek(500_000_000 - 3)
        file.write(b"end")
    code = """
import hashlib, re, sys, types, beeos
peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
transport = beeos.Transport(key=beeos.load_key(sys.argv[1]), gateway_url=sys.argv[2])
files, digest, before = beeos.gateway.Client(transport).files, hashlib.md5(), peak()
files.download(files.upload(sys.argv[3])["fileId"], types.SimpleNamespace(write=digest.update))
print(peak() - before, digest.hexdigest())
"""
    command = [sys.executable, "-c", code, cloud.key_file, cloud.gateway_url, tmp_path / "big"]
    kilobytes, digest = subprocess.check_output(command, cwd=ROOT, text=True, timeout=170).split()
    print("extra kB:", kilobytes)
    expected = hashlib.md5()
    with open(tmp_path / "big", "rb") as file:
        for chunk in iter(lambda: file.read(1 << 20), b""):
            expected.update(chunk)
    assert int(kilobytes) < 20_000 and digest == expected.hexdigest()


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("http://store.example/o", "http://store.example"),
        ("https://store.example.evil.example/o", "https://store.example"),
        ("https://store.example:8443/o", "https://store.example"),
        ("https://store.example@evil.example/o", "https://store.example"),
    ],
)
def test_an_output_goes_only_over_https_to_the_allowed_origin(client, monkeypatch, url, allowed):
    monkeypatch.setattr(client._core.http, "send", pytest.fail)
    with pytest.raises(ConfigError):
        client.operation("op").upload_output(url, io.BytesIO(), allowed_origin=allowed)


def test_a_handler_reaches_its_files_with_the_grant(cloud, harness):
    @harness.on("skills/install")
    def install(call):
        copy = io.BytesIO()
        (found,) = call.files.resolve_input(call.params)["files"]
        call.files.download_input(found["downloadUrl"], copy)
        return [copy.getvalue().decode(), call.files.redeem("mcp", "ref", {}).json()]

    cloud.add_resource("mcp", "ref", {"url": "u"})
    cloud.serve(harness)
    call = cloud.call("skills/install", {"fileIds": [cloud.add_file(b"input", "f")]})
    assert call.wait().result == ["input", {"url": "u"}]


def test_a_lone_string_is_one_participant(cloud, client):
    client.channels.create("someone")
    assert cloud.requests("channelCreate")[0].json["participants"] == ["someone"]


def test_a2a_errors_are_returned(cloud, client):
    unknown_method = client.a2a.rpc(cloud.agent_id, "nope", {})
    unknown_agent = client.a2a.rpc("nobody", "message/send", {})
    assert (unknown_method["ok"], unknown_method["rpc"]["error"]["code"]) == (False, -32601)
    assert (unknown_agent["ok"], unknown_agent["status"]) == (False, 404)
    assert client.a2a.rpc(cloud.agent_id, "message/send", {})["ok"]


def test_an_agent_is_updated_by_its_resource_version_alone(cloud, client):
    agent = client.agents.get(cloud.agent_id)
    with pytest.raises(ConfigError, match="resource_version"):
        client.agents.update(cloud.agent_id, {}, version=agent["version"])
    changed = client.agents.update(
        cloud.agent_id, {"version": "7"}, version=agent["resource_version"]
    )
    for wrong in (agent["resource_version"], changed["version"]):
        with pytest.raises(ApiError, match="412"):
            client.agents.update(cloud.agent_id, {}, version=wrong)


def test_an_mcp_stream_is_handed_over_unread(client):
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    with client.connectors.stream(call, headers={"Accept": "text/event-stream"}) as stream:
        assert stream.headers["content-type"] == "text/event-stream"
        assert next(iter(stream)) == b"event: message\n"
    assert not client._core.http.closing.watchers


def test_a_raw_lease_call(cloud, transport, leases):
    path = f"/api/v2/conversations/{cloud.conversation_id}/messages"
    assert gateway.Client(transport, leases).lease_request("GET", path).json()["messages"] == []
    with pytest.raises(ConfigError, match="needs a lease"):
        gateway.Client(transport).lease_request("GET", path)


def test_each_step_of_a_transfer_has_its_own_tries(cloud, transport):
    file_id, got = cloud.add_file(b"abc", "a.txt"), io.BytesIO()
    faults = [
        cloud.inject(step, status=503, times=2) for step in ("agentFileResolve", "storageGet")
    ]
    gateway.Client(transport).files.download(file_id, got)
    assert (got.getvalue(), [fault.hits for fault in faults]) == (b"abc", [2, 2])


def test_a_401_does_not_make_a_handler_send_its_file_again(cloud):
    cloud.serve(lambda prompt: str(prompt.reply.attach(b"abc", name="a.txt")))
    cloud.inject("agentFileConfirm", status=401, times=5)
    assert cloud.prompt("hi").wait().outcome == "succeeded"
    assert len(cloud.requests("storagePut")) == 1
