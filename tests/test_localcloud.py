"""The local cloud is only a witness if it refuses what the contract refuses."""

import functools
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from beeos import delivery, gateway, load_key
from beeos.errors import ApiError
from beeos.wire._signing import signed_headers
from beeos_localcloud import _grants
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
