"""The local cloud is only a witness if it refuses what the contract refuses."""

import functools
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from beeos import delivery, gateway, load_key, realtime
from beeos.errors import ApiError
from beeos.wire._signing import signed_headers
from beeos_localcloud import _grants
from beeos_localcloud._testbed import Testbed
from support import KEY, PATIENCE

FILES = "/api/v1/agent/files"


def test_signatures_nonces_times_and_keys_are_checked(cloud):
    def get(key=None, path=FILES, age=0, nonce=None):
        key, nonce = key or load_key(cloud.key_file), nonce or str(uuid.uuid4())
        headers = signed_headers(key, "GET", path, b"", now=time.time() - age, nonce=nonce)
        answer = requests.get(cloud.gateway_url + FILES, headers=headers, timeout=PATIENCE)
        return answer.json().get("error", {}).get("code")

    assert [get(nonce="n"), get(nonce="n")] == [None, "nonce_reused"]
    assert [get(path="/x"), get(age=900), get(KEY)] == [
        "invalid_signature",
        "stale_timestamp",
        "unknown_key",
    ]


def test_a_changed_or_replayed_proof_is_refused(cloud, transport, leases):
    body = cloud.requests("runtimeRegister")[0].json
    for change, code in (({"capabilities": []}, "invalid_proof"), ({}, "nonce_reused")):
        with pytest.raises(ApiError, match=code):
            gateway.Client(transport).signed_request(
                "POST", "/api/v1/runtime/registrations", body={**body, **change}
            )


def test_services_fields_grants_and_leases_are_checked(cloud, transport, leases):
    raw, call = gateway.Client(transport, leases), cloud.call("models/list")
    with pytest.raises(ApiError, match="no such route"):
        raw.lease_request("POST", "/api/v1/runtime/deliveries/ack", service="gateway")
    with pytest.raises(ApiError, match="schemaVersion"):
        raw.lease_request("POST", "/api/v1/runtime/deliveries/ack", body={"deliveryIds": []})
    client = delivery.Client(transport, leases)
    client.read(block=0)
    with pytest.raises(ApiError, match="invalid_execution_grant"):
        client.append(call.id, "runtime_operation_progress", {"phase": "p"})
    cloud.fence_lease(60)
    with pytest.raises(ApiError, match="invalid_lease"):
        raw.lease_request("GET", f"/api/v1/runtime/operations/{call.id}/history", retry=False)


def test_first_callers_that_race_get_one_grant_key(monkeypatch):
    fresh = functools.lru_cache(_grants._generate_once.__wrapped__)
    monkeypatch.setattr(_grants, "_generate_once", fresh)
    with ThreadPoolExecutor(8) as pool:
        keys = list(pool.map(lambda _: _grants._private_key(), range(8)))
    assert fresh.cache_info().misses == 1 and all(key is keys[0] for key in keys)


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("per_page", [False, True])
def test_history_is_whole_in_any_paging_and_after_a_silent_clear(tmp_path, newest_first, per_page):
    with Testbed(tmp_path, newest_first=newest_first, latest_offset_per_page=per_page) as cloud:
        told = []
        harness = cloud.serve(lambda prompt: told.append([t.text for t in prompt.history(500)]))
        for era in ("old", "new"):
            turns = [f"{era} {number}" for number in range(250)]
            for text in turns:
                cloud.add_turn("user", text)
            cloud.prompt("first").wait()
            cloud.prompt("second").wait()
            assert told[-2] == turns and told[-1][:251] == [*turns, "first"]

            page = harness.chat.history(cloud.conversation_id, limit=10)
            rows = page["messages"] if per_page else cloud.messages()
            assert int(page["latest_offset"]) == max(int(row["offset"]) for row in rows)
            cloud.clear()
        cloud.prompt("anyone?").wait()
        assert told[-1] == []


@pytest.mark.parametrize("history", [False, True])
def test_only_a_channel_with_history_replays(tmp_path, history):
    with Testbed(tmp_path, realtime_history=history, realtime_token_ttl=77) as cloud:
        cloud.publish({"id": "missed"})
        channel, epoch = cloud._realtime._channel, cloud._realtime._epoch
        answer = cloud._realtime._accept({"subs": {channel: {"recover": True, "epoch": epoch}}})
        assert answer["ttl"] == 77
        assert len(answer["subs"][channel].get("publications", [])) == history


def test_a_socket_is_refused_as_often_as_asked(cloud):
    client = pytest.importorskip("websockets.sync.client")
    from websockets.exceptions import ConnectionClosed

    def close_code():
        with client.connect(cloud._sockets.url + cloud._realtime.path) as connection:
            with pytest.raises(ConnectionClosed) as closed:
                connection.send("{}")
                connection.recv(PATIENCE)
            return closed.value.rcvd.code

    cloud.refuse_socket("realtime", 3507, times=2)
    assert [close_code() for _ in range(3)] == [3507, 3507, 3501]  # the last is for the bad frame


def test_serve_waits_for_a_slow_socket_so_that_a_request_is_heard(cloud, harness, monkeypatch):
    def dial_slowly(self, dial=realtime._Loop._target):
        time.sleep(2.5)
        return dial(self)

    monkeypatch.setattr(realtime._Loop, "_target", dial_slowly)
    harness.on_request(lambda request: request.text)
    cloud.serve(harness)
    asked = cloud.ask("hi")
    assert cloud.wait_until(lambda: cloud.answers(asked))[0]["content"]["text"] == "hi"
