"""One call through a public method for each of the 59 operations, and a stable form of each."""

import io
import json
import re
from types import SimpleNamespace

import pytest

from beeos import chat, claims, delivery, gateway
from beeos.errors import ProtocolError

ODD = "a/b%c: dé"  # an id that must be escaped in a path and unescaped in a signature
_VOLATILE = re.compile(
    r"nonce|signedAt|claimedAt|signature$|Hash$|KeyId$|Credential$|boundaryToken$|x-agent-|-key$|-grant$|authorization"
)
_IDS = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|inst_[0-9a-f]{24}")
_PLUMBING = ("host", "content-length", "user-agent", "accept", "accept-encoding", "connection")


def stable(request):
    """A request with a placeholder for each value that differs from run to run."""

    def masked(value):
        if isinstance(value, dict):
            return {k: "*" if _VOLATILE.search(k) else masked(v) for k, v in value.items()}
        if isinstance(value, list):
            return [masked(item) for item in value]
        return _IDS.sub("{id}", value) if isinstance(value, str) else value

    headers = {k: v for k, v in sorted(request.headers.items()) if k not in _PLUMBING}
    body = json.loads(request.body) if request.body else None
    line = f"{request.method} {request.target}"
    return masked({"service": request.service, "request": line, "headers": headers, "body": body})


def call_everything(cloud, transport, leases):
    clients = SimpleNamespace(
        delivery=delivery.Client(transport, leases),
        chat=chat.Client(transport, leases, delivery_key=cloud.delivery_key),
        gateway=gateway.Client(transport, leases),
        claims=claims.Client(transport, leases),
    )
    prompt = cloud.prompt("hi", conversation_id=ODD, files={"in.txt": b"in"})
    (item,) = clients.delivery.read(count=1, block=0)
    for part in (_claims, _chat, _boundary, _operation_files, _gateway, _deliveries):
        part(cloud, clients, prompt, item)
    leases._core.heartbeat_soon()
    cloud.wait_until(lambda: any(each.status for each in cloud.requests("runtimeHeartbeat")))


def _claims(cloud, clients, prompt, item):
    claim = clients.claims.next()
    assert clients.claims.renew(claim)["status"] == "renewed"
    clients.claims.release(claim, "worker_shutdown")
    assert clients.claims.renew(claim)["status"] == "expired"
    asking = (prompt.id, prompt.record["requestMessageId"], "1")
    assert clients.claims.exact(*asking)["fencingToken"] == "2"
    assert clients.claims.exact(*asking)["status"] == "already_claimed"
    assert (clients.claims.renew(claim)["status"], clients.claims.next()["status"]) == (
        "fenced",
        "empty",
    )


def _chat(cloud, clients, prompt, item):
    client, reply_id = clients.chat, prompt.params["replyMessageId"]
    assert client.realtime_token()["channels"] == [f"personal:instance:{cloud.instance_id}"]
    assert client.sync(prompt.id, "session", session_key="key", title="Title")["title"] == "Title"
    run = clients.run = client.start_run(
        {
            "operationId": prompt.id,
            "requestMessageId": prompt.record["requestMessageId"],
            "conversationId": ODD,
            "historyGeneration": "0",
            "runtimeRunId": "run",
        }
    )
    client.patch(ODD, reply_id, {"body_append": "é", "body_from": 0})
    assert client.get(ODD, reply_id)["body"] == "é"
    client.finish_run(run, "completed")
    client.send(ODD, {"text": "one"}, reply_to="m")
    client.send_v2(ODD, {"text": "two"}, sender="agent")
    assert client.history(ODD, cursor="2", limit=1)["messages"][0]["body"] == "one"
    assert client.history_v2(ODD)["messages"][-1]["body"] == "two"
    assert client.project_model(ODD, {"model": "small"})["metadata_version"] == 2
    assert client.deliver_cron(ODD, {"text": "ran"})["message"]["body"] == "ran"


def _boundary(cloud, clients, prompt, item):
    body = {
        name: prompt.record[name] for name in ("operationId", "requestMessageId", "requestHash")
    }
    for steps in (["abort"], ["resetting", "reset_done", "commit", "reconcile"]):
        token = clients.chat.history_boundary(ODD, "prepare", body)["boundaryToken"]
        for step in steps:
            clients.chat.history_boundary(ODD, step, {**body, "boundaryToken": token})
    assert clients.chat.history(ODD)["history_generation"] == "1"


def _operation_files(cloud, clients, prompt, item):
    bindings = {"run": clients.run, "params_hash": prompt.record["paramsHash"]}
    files = clients.gateway.operation(prompt.id, grant=item["executionGrant"], **bindings)
    cloud.add_resource("skill", ODD, b"\x00zip")
    assert files.redeem("skill", ODD, {"digest": "d"}).read() == b"\x00zip"
    assert files.download_attachment(prompt.params["parts"][1]["blobRef"], io.BytesIO()) == 2
    file_id = files.presign_output({"fileName": "out.txt", "mimeType": "text/plain"})["fileId"]
    cloud._files.path(file_id).write_bytes(b"out")
    assert files.confirm_output({"fileId": file_id})["size"] == 3
    with pytest.raises(ProtocolError, match="not https"):  # as this cloud's storage is not
        files.resolve_output(file_id)


def _gateway(cloud, clients, prompt, item):
    client = clients.gateway
    client.agents.sync({"agents": [{"id": ODD, "name": "a b"}]})
    client.agents.update(
        ODD, {"description": "new"}, version=client.agents.get(ODD)["resource_version"]
    )
    client.agents.report_template_origin(ODD, "template")
    assert {"description": "new", "templateId": "template"}.items() <= client.agents.get(
        ODD
    ).items()
    assert [agent["id"] for agent in client.a2a.discover("a b")["agents"]] == [ODD]
    task = client.a2a.rpc(ODD, "message/send", {"text": "hi"})["rpc"]["result"]["id"]
    client.a2a.complete_task(task, result="done")
    assert client.a2a.get_task(task)["state"] == "completed"

    cloud._files.store(b"odd", "odd.txt", "text/plain", ODD)
    assert client.files.resolve(ODD)["fileName"] == "odd.txt"
    file_id = client.files.presign("a.txt", "text/plain")["fileId"]
    cloud._files.path(file_id).write_bytes(b"a")
    client.files.confirm(file_id)
    assert client.files.list()[-1]["fileId"] == file_id

    assert cloud.messages(client.channels.create(["a", "b"], {"k": "v"})) == []
    client.events.publish("note", "héllo")
    assert cloud.events == [{"type": "note", "data": "héllo"}]
    assert client.bridge.config("eu")["region"] == "eu"
    assert client.tokens.canvas()["token"] != client.tokens.messaging()["token"]
    assert client.connectors.call({"jsonrpc": "2.0", "id": 1, "method": "tools/list"})["result"][
        "tools"
    ]

    automations = client.automations
    made = automations.create({"name": "nightly"})["data"]
    assert automations.create_webhook({"name": "hook"})["data"]["trigger"] == "webhook"
    assert automations.list({"limit": 1})["data"] == [automations.get(made["id"])["data"]] == [made]
    run = automations.create_run(made["id"], {"input": 1}, idempotency_key="once")["data"]
    assert automations.create_run(made["id"], {"input": 1}, idempotency_key="once")["data"] == run
    assert automations.list_runs(made["id"])["data"] == [
        automations.get_run(made["id"], run["id"])["data"]
    ]


def _deliveries(cloud, clients, prompt, item):
    client, ids = clients.delivery, [item["deliveryId"]]
    assert client.renew(ids) == {"renewed": ids, "notPending": []}
    response = {"outcome": "succeeded", "result": None}
    receipt = client.append(
        prompt.id, "runtime_rpc_response", response, grant=item["executionGrant"]
    )
    assert receipt["outcome"] == "created" and client.history(prompt.id)["snapshot"]["terminal"]
    client.ack(ids)
    assert prompt.acknowledged
