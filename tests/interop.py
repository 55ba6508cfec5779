"""The vendor's SDK, unchanged, as a client of the local cloud. `make interop` runs this file."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from beeos_cloud_harness_sdk import (
    claims,
    gateway,
    identity,
    lease_http,
    realtime,
    registration,
    runtime_delivery_port,
    runtime_plane,
)

from beeos import load_key
from route_cases import ODD, stable
from support import PATIENCE, TESTDATA

pytestmark = pytest.mark.cloud(lease_ttl=4)


async def register(cloud):
    keys = identity.load_agent_key_pair(cloud.key_file)
    client = gateway.AgentGatewayClient(cloud.gateway_url, keys)
    path = cloud.state_dir / registration.IDENTITY_FILE_NAME
    coordinator = registration.RuntimeRegistrationCoordinator(
        client.runtime,
        keys,
        registration.load_or_create_identity(
            path, handler_identity="00000000-0000-4000-8000-000000000001"
        ),
        cloud.instance_id,
        ("session/prompt",),
        ("transport", "conversation.control"),
        identity_store_path=path,
    )
    assert await coordinator.start()
    return client, coordinator


def port_for(cloud, coordinator, **options):
    return runtime_delivery_port.create_runtime_delivery_port(
        service_origin=cloud.message_url,
        authority=SimpleNamespace(current_lease=lambda: coordinator.lease),
        **options,
    )


async def eventually(cloud, condition):
    return await asyncio.to_thread(cloud.wait_until, condition)


async def use_the_gateway(cloud, client, prompt):
    await client.agents.sync({"agents": [{"id": ODD, "name": "a b"}]})
    await client.agents.report_template_origin(ODD, "template")
    assert (await client.a2a.discover("a b"))["agents"][0]["id"] == ODD
    answer = await client.a2a.rpc(ODD, "message/send", {"text": "hi"}, prompt.id)
    await client.a2a.complete_task(answer["rpc"]["result"]["id"], "done", "")
    cloud._files.store(b"odd", "odd.txt", "text/plain", ODD)
    await client.files.resolve(ODD)
    sent = await client.files.upload("a.txt", "text/plain", b"content")
    url = (await client.files.resolve(sent["fileId"]))["downloadUrl"]
    assert await client.files.download(url) == b"content"
    assert len((await client.files.list())["files"]) >= 2
    await client.channels.create(["a", "b"], {"k": "v"})
    await client.events.publish("note", "héllo")
    assert (await client.bridge.config("eu"))["url"] and (await client.canvas.token())["relayUrl"]
    await client.connectors.call_json({"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
    made = (await client.automations.create({"name": "nightly"}))["data"]["id"]
    await client.automations.create_webhook({"name": "hook"})
    await client.automations.list({"limit": 1})
    await client.automations.get(made)
    run = (await client.automations.run(made, {"input": 1}, "once"))["data"]["id"]
    await client.automations.runs(made)
    await client.automations.run_detail(made, run)
    cloud.add_resource("skill", ODD, b"zip")
    assert (
        await client.runtime.redeem_resource(prompt.id, "skill", ODD, {"digest": "d"})
    ).content == b"zip"


async def use_the_lease(cloud, coordinator, prompt, port, grant):
    def credential(grant=None):
        return lease_http.RuntimeLeaseCredential(coordinator.lease.runtime_lease_credential, grant)

    messages = lease_http.RuntimeLeaseHttp(cloud.message_url)
    await realtime.mint_runtime_realtime_token(messages, credential())
    # Given the key, their port sends it on every call. Ours goes only where it is needed.
    keyed = port_for(cloud, coordinator, scoped_delivery_key=cloud.delivery_key)
    await keyed.project_session_model(ODD, {"model": "small"})
    await keyed.deliver_cron(ODD, {"text": "ran"})
    body = {
        name: prompt.record[name] for name in ("operationId", "requestMessageId", "requestHash")
    }
    for steps in (["abort"], ["resetting", "reset_done", "commit", "reconcile"]):
        token = (await port.history_boundary(ODD, "prepare", body))["boundaryToken"]
        for step in steps:
            await port.history_boundary(ODD, step, {**body, "boundaryToken": token})

    files = runtime_plane.RuntimeOperationFiles(lease_http.RuntimeLeaseHttp(cloud.gateway_url))
    file_id = prompt.params["parts"][1]["blobRef"].removeprefix("beeos-file://")
    await files.resolve_input(credential(grant), prompt.id, {"fileIds": [file_id]})
    place = await files.presign_output(
        credential(grant), prompt.id, {"fileName": "out.txt", "mimeType": "text/plain"}
    )
    cloud._files.path(place["fileId"]).write_bytes(b"out")
    await files.confirm_output(credential(grant), prompt.id, {"fileId": place["fileId"]})

    def holder():
        return {
            "handlerIdentity": coordinator.lease.handler_identity,
            "runtimeEpoch": "1",
            "journalStoreId": coordinator.identity.journal_store_id,
            "journalGeneration": "1",
            "runtimeLeaseCredential": coordinator.lease.runtime_lease_credential,
        }

    client, asking = (
        claims.RuntimeClaimClient(messages),
        {"claimRequestId": prompt.id, "instanceId": cloud.instance_id},
    )
    claim = await client.claim_next(credential(), {**asking, **holder()})
    fence = {
        name: claim[name] for name in ("claimId", "fencingToken", "operationId", "requestMessageId")
    }
    await client.renew_claim(credential(), {**fence, **holder()})
    await client.release_claim(credential(), {**fence, **holder(), "reason": "worker_shutdown"})
    exact = {
        "operationId": prompt.id,
        "requestMessageId": claim["requestMessageId"],
        "dispatchEpoch": "1",
    }
    await client.claim_exact(credential(), {**asking, **exact, **holder()})


async def use_everything(cloud):
    client, coordinator = await register(cloud)
    port = port_for(cloud, coordinator)
    prompt = cloud.prompt("hi", conversation_id=ODD, files={"in.txt": b"in"})
    (item,) = await port.read(max_count=1, block_ms=0)
    await port.renew([item.delivery_id])
    await use_the_gateway(cloud, client, prompt)
    await use_the_lease(cloud, coordinator, prompt, port, item.execution_grant)

    async def answer(item, consumer):
        name, response = (
            item.message["payload"]["operationId"],
            {"outcome": "succeeded", "result": None},
        )
        await consumer.append(name, "runtime_rpc_response", response, item.execution_grant)
        await consumer.history(name)
        await consumer.acknowledge([item.delivery_id])

    await answer(item, port)
    consumer, call = port.consume(on_delivery=answer), cloud.call("models/list")
    consumer.start()
    await eventually(cloud, lambda: call.acknowledged and cloud.requests("runtimeHeartbeat")[1:])
    assert call.outcome == prompt.outcome == "succeeded"
    await consumer.stop()
    coordinator.stop()


def test_the_vendors_requests_are_accepted_and_agree_with_ours(cloud):
    asyncio.run(use_everything(cloud))
    theirs = {r.operation: r for r in reversed(cloud.requests()) if r.service != "storage"}
    for operation, request in theirs.items():
        ours = json.loads((TESTDATA / "golden" / "routes" / f"{operation}.json").read_text("utf-8"))
        assert (operation, request.status < 300, stable(request)) == (operation, True, ours)
    # It has no chat calls and no output resolve, and sends a bearer token on four signed routes.
    assert len(theirs) == 59 - 9 - 1 - 4


def test_either_sdk_continues_the_others_identity_and_reads_its_key(cloud, tmp_path):
    async def vendor_turn():
        _, coordinator = await register(cloud)
        coordinator.stop()
        cloud.expire_lease()

    asyncio.run(vendor_turn())
    harness = cloud.serve(print)
    assert harness.lease.wait(PATIENCE).journal_generation == "2"
    harness.stop()
    cloud.expire_lease()
    path = cloud.state_dir / registration.IDENTITY_FILE_NAME
    theirs = registration.load_or_create_identity(
        path, handler_identity=json.loads(path.read_text())["handlerIdentity"]
    )
    assert (theirs.journal_generation, theirs.journal_store_id) == (
        "2",
        cloud._leases.latest.registration["journalStoreId"],
    )
    keys = identity.generate_agent_key_pair(tmp_path / "vendor.json")
    assert load_key(tmp_path / "vendor.json").public_key == keys.public_key
