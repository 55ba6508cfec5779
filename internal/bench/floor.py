"""The peer's requests on bare http.client: one thread, no checks, no journal, no retries."""

from __future__ import annotations

import http.client
import json
import os
from typing import Any

from beeos import Harness

from . import bot

leases = Harness.from_env().lease  # registering is not what is measured
leases.start()
leases.wait()
connection = http.client.HTTPConnection(os.environ["BEEOS_MESSAGE_URL"].partition("//")[2])


def call(method: str, path: str, body: Any, headers: dict[str, str]) -> Any:
    bearer = f"Bearer {leases.current().credential}"
    headers = {"Authorization": bearer, "Content-Type": "application/json", **headers}
    connection.request(method, path, json.dumps(body).encode(), headers)
    return json.loads(connection.getresponse().read())


def handle(record: Any, grant: str) -> None:
    if record["method"] != "session/prompt":
        path = f"{bot.ROOT}/operations/{record['operationId']}/messages"
        body = bot.appended("runtime_rpc_response", bot.RESPONSE)
        call("POST", path, body, {"X-BeeOS-Execution-Grant": grant})
        return
    lease = leases.current()
    authority = {
        "leaseId": lease.lease_id,
        "handlerIdentity": lease.handler_identity,
        "runtimeEpoch": lease.runtime_epoch,
        "runtimeLeaseCredential": lease.credential,
    }
    for step in bot.lifecycle(record, grant, authority):
        if step:
            record.setdefault("run", call(*step).get("activeRunRegistrationId"))
        else:
            for text in bot.pieces(bot.prompt_text(record)):
                call(*bot.piece(record, text))


while True:
    read = {"schemaVersion": 1, "maxCount": 32, "blockMs": 5000}
    items = call("POST", f"{bot.ROOT}/deliveries/read", read, {})["deliveries"]
    for item in items:
        handle(item["message"]["payload"], item["executionGrant"])
    if items:
        ids = {"schemaVersion": 1, "deliveryIds": [item["deliveryId"] for item in items]}
        call("POST", f"{bot.ROOT}/deliveries/ack", ids, {})
