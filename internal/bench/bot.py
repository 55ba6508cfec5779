"""The blocking bot that every client runs, and the requests that go with one prompt."""

from __future__ import annotations

import time
import uuid
from typing import Any, Iterator
from urllib.parse import quote

ROOT = "/api/v1/runtime"
RESPONSE = {"outcome": "succeeded", "result": {"stopReason": "end_turn"}}
TOKEN, TOKENS_A_SECOND = "piece é ", 50


def pieces(text: str) -> Iterator[str]:
    if text == "stamp":
        yield repr(time.monotonic())
        time.sleep(0.01)  # as a model would, so that the piece is sent before the ending
    elif text.startswith("model "):
        yield from _model(*map(int, text.split()[1:]))
    else:
        for _ in range(int(text)):
            yield TOKEN


def _model(count: int, rate: int = TOKENS_A_SECOND) -> Iterator[str]:
    """Tokens that fall due on a fixed schedule, however late the last one was taken.

    The first is the moment at which the schedule began, so each one's lag can be told later.
    """
    began = time.monotonic()
    yield f"{began!r} "
    for number in range(1, count):
        early = began + number / rate - time.monotonic()
        if early > 0:
            time.sleep(early)
        yield TOKEN


def lifecycle(
    record: Any, grant: str, authority: dict[str, str]
) -> Iterator[tuple[str, str, Any, dict[str, str]] | None]:
    """Method, path, body and headers of each call. None marks where the pieces go.

    The caller puts runs/start's registration id into `record["run"]`.
    """
    params = record["request"]["params"]
    runs = f"{ROOT}/conversations/{quote(params['conversationId'], safe='')}/runs"
    append = f"{ROOT}/operations/{record['operationId']}/messages"
    granted = {"X-BeeOS-Execution-Grant": grant}
    run = {name: record[name] for name in ("operationId", "requestMessageId")}
    run.update(conversationId=params["conversationId"], runtimeRunId=params["runtimeRunId"])
    run.update(historyGeneration="0", lease=authority)
    started = {"claimedAt": record["executionDeadlineAt"], "executionMode": "start"}
    yield "POST", f"{runs}/start", run, {}
    yield "POST", append, appended("runtime_operation_started", started), granted
    yield None
    yield patch(record, {"state": "completed", "stop_reason": "end_turn"})
    ended = {"activeRunRegistrationId": record["run"], "terminalState": "completed"}
    yield "POST", f"{runs}/finish", {**run, **ended, "source": "runtime"}, {}
    yield "POST", append, appended("runtime_rpc_response", RESPONSE), granted


def patch(record: Any, body: dict[str, Any]) -> tuple[str, str, Any, dict[str, str]]:
    params = record["request"]["params"]
    conversation, reply = (quote(params[n], safe="") for n in ("conversationId", "replyMessageId"))
    path = f"{ROOT}/conversations/{conversation}/messages/{reply}"
    return "PATCH", path, body, {"Idempotency-Key": str(uuid.uuid4())}


def piece(record: Any, text: str) -> tuple[str, str, Any, dict[str, str]]:
    offset = record.get("offset", 0)
    record["offset"] = offset + len(text.encode())
    return patch(record, {"body_append": text, "body_from": offset})


def appended(kind: str, payload: Any) -> dict[str, Any]:
    return {"schemaVersion": 1, "type": kind, "payload": payload}


def prompt_text(record: Any) -> str:
    return str(record["request"]["params"]["parts"][0]["text"])
