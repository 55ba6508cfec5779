"""Operation and chat shapes that the published reference does not state.

They come from the vendor's tests or older APIs, or are our own reading. docs/assumptions.md
lists each. A correction from the hosted Cloud goes here, or in the module that it names.
"""

from __future__ import annotations

import math
from typing import Any, Iterable, NamedTuple, cast

from typing_extensions import get_args

from ..errors import (
    ApiError,
    BeeOSError,
    ConfigError,
    InvalidDelivery,
    OperationError,
    ProtocolError,
)
from . import _turns
from ._json import (
    as_object,
    check_depth,
    clip_text,
    copied,
    first,
    format_time,
    listed,
    parse_time,
    present,
    utf8,
)
from ._redact import Secretive
from ._routes import CANCEL, CLEAR, PROMPT, REQUEST, is_id
from ._types import (
    Delivery,
    Invocation,
    InvocationPrompt,
    JsonObject,
    Message,
    MessagePatch,
    Part,
    Run,
    required_keys,
)

STARTED = "runtime_operation_started"
PROGRESS = "runtime_operation_progress"
RESPONSE = "runtime_rpc_response"

_MAX_PHASE, _MAX_ERROR = 4 << 10, 64 << 10  # bytes of a progress report's phase, and of a message

NO_SUCH_ROUTE = (400, 404, 405, 501)  # what stands in front of Cloud says of a route it lacks
LEASE_REFUSED = (401, 403, 409)  # to any call, if its lease is over
RUN_FORBIDDEN = (403, 409)  # to runs/start: the prompt must not run
RESPONSE_REFUSED = (400, 404, 409, 410, 422)  # to the final response: for good

ERROR_CODES = (
    "AGENT_DEFAULT_MODEL_NOT_CONFIGURED", "COMMAND_EXPIRED", "CONTRACT_VERSION_MISMATCH",
    "CONVERSATION_CLEARING", "HISTORY_GENERATION_MISMATCH", "IDEMPOTENCY_CONFLICT",
    "INSTANCE_EPOCH_MISMATCH", "INSTANCE_OFFLINE", "INVALID_EXECUTION_GRANT", "INVALID_INVOCATION",
    "METHOD_NOT_SUPPORTED", "OPERATION_CANCELLED", "OPERATION_NOT_CANCELLABLE",
    "OPERATION_NOT_FOUND", "OUTCOME_UNKNOWN", "PROJECTION_BLOCKED", "PROJECTION_PENDING",
    "RUNTIME_EXECUTION_FAILED", "UNAUTHORIZED_PUBLISHER", "UNAUTHORIZED_TARGET", "USE_AGENTS_API",
)  # fmt: skip

_CONVERSATION_NAMES = ("runtimeConversationUid", "runtimeSessionKey")
# The TypedDict of each kind of part, by the literal value of its "type".
_PART_FIELDS = {kind.__annotations__["type"].__args__[0]: kind for kind in get_args(Part)}


class Ending(NamedTuple):
    state: str
    stop_reason: str


COMPLETED = Ending("completed", "end_turn")
FAILED = Ending("failed", "error")
CANCELLED = Ending("cancelled", "user_stop")
TIMED_OUT = Ending("failed", "timeout")
LOST = Ending("failed", "agent_lost")  # only Cloud ends a reply so, when it gives up on us


def record_of(message: Any) -> JsonObject:
    return as_object(as_object(message).get("payload")) or as_object(message)


def request_of(record: JsonObject) -> tuple[Any, Any]:
    """The method and the params."""
    request = as_object(record.get("request"))
    method = request.get("method") or record.get("method")
    return method, (request if "params" in request else record).get("params")


def parse(item: Delivery) -> Invocation:
    """Read what a delivery asks for. Raises InvalidDelivery, which says what to answer."""
    record = record_of(item["message"])
    method, given = request_of(record)
    params, context = as_object(given), _context(record)
    about = params, context, as_object(context.get("agent")), as_object(context.get("conversation"))
    call = _invocation(
        operationId=_id(record.get("operationId")) or "",
        method=_id(method) or "",
        params=params,
        conversationId=next(iter(_conversation_names(params.get("conversationId"), record)), None),
        platformAgentId=next(filter(None, (_id(of.get("platformAgentId")) for of in about)), None),
        executionGrant=item.get("executionGrant"),
        record=record,
    )
    has_reply = "conversationId" in call and _id(params.get("replyMessageId"))
    if method == PROMPT and has_reply:
        call["prompt"] = _prompt(call)
    try:
        if not call["operationId"]:
            raise ProtocolError("the delivery names no operationId")
        check_depth(item["message"])
        if record.get("executionDeadlineAt"):
            call["deadline"] = parse_time(record["executionDeadlineAt"])
        _check_params(call, given)
    except BeeOSError as cause:
        error = InvalidDelivery(str(cause), code=cause.code or "INVALID_INVOCATION")
        error.call = call if call["operationId"] else None
        error.reply = (call["conversationId"], params["replyMessageId"]) if has_reply else None
        raise error from None
    return call


def _invocation(**fields: Any) -> Invocation:
    return cast(Invocation, Secretive(present(**fields)))


def _prompt(call: Invocation) -> InvocationPrompt:
    """The params are not checked yet, since even a prompt that is malformed has a reply to end."""
    params, record = call["params"], call["record"]
    parts = _turns.objects(params.get("parts"))
    texts = (part.get("text") for part in parts if part.get("type") == "text")
    prompt = present(
        text="\n".join(text for text in texts if isinstance(text, str)),
        attachments=[part for part in parts if "blobRef" in part],
        modelOverrideId=prompt_model(params),
        taskRequestMessageId=_id(params.get("taskRequestMessageId")) or "",
        replyMessageId=params["replyMessageId"],
        run={
            "operationId": call["operationId"],
            "requestMessageId": str(record.get("requestMessageId") or ""),
            "conversationId": call["conversationId"],
            "historyGeneration": str(_context(record).get("historyGeneration") or 0),
            "runtimeRunId": _id(first(params, "runtimeRunId", "taskId")) or "",
        },
    )
    return cast(InvocationPrompt, prompt)


def request(row: Message, now: float, timeout: float) -> Invocation:
    """Another agent's request, with its row as the record, and a deadline that the row lacks.

    Raises ProtocolError if it cannot be answered.
    """
    id, conversation_id = _id(row["id"]), _id(_turns.conversation_of(row))
    if not (id and conversation_id):
        raise ProtocolError("it has no usable id or conversation")
    try:
        sent_at = min(parse_time(row.get("created_at")), now)
    except ProtocolError:
        sent_at = now
    record = {**row, "conversation_id": conversation_id, "created_at": format_time(sent_at)}
    where = {"conversationId": conversation_id, "deadline": sent_at + timeout}
    return _invocation(operationId=id, method=REQUEST, params={}, record=record, **where)


def row_of(request: Invocation) -> Message:
    return cast(Message, request["record"])


def note_of(request: Invocation) -> JsonObject:
    """Enough of a request's row to find it again. What it says may hold a file's signed URL."""
    row = row_of(request)
    kind = "chat_message" if _turns.may_be_a_prompt(row) else "agent_request"
    return {
        "type": kind,
        **{name: row.get(name) for name in ("id", "conversation_id", "created_at")},
    }


def reply_ids(call: Invocation) -> tuple[str, str]:
    """Of a prompt: its conversation and its reply."""
    return call["conversationId"], call["prompt"]["replyMessageId"]


def row_id(call: Invocation) -> str:
    """Of a prompt or a request: the message that asks."""
    return call["prompt"]["taskRequestMessageId"] if "prompt" in call else call["operationId"]


def cancel_names(call: Invocation) -> set[tuple[str | None, str | None]]:
    """The conversations and ids by which a cancel may name it. A prompt needs only one."""
    reply_id = call["prompt"]["replyMessageId"] if "prompt" in call else None
    ids = {row_id(call), reply_id, _id(call["record"].get("requestMessageId"))} - {None}
    places = _conversation_names(call.get("conversationId"), call["record"])
    names = {(place, id) for place in (None, *places) for id in ids}
    return names | {(place, None) for place in places if reply_id}


def _id(value: Any) -> str | None:
    return value if is_id(value) else None


def _check_params(call: Invocation, params: Any) -> None:
    method = call["method"]
    if not method:
        raise ProtocolError("the delivery names no method")
    if params is not None and not isinstance(params, dict):
        raise ProtocolError("params must be an object")
    params = call["params"]
    if method == PROMPT and "centralChat" in params and not params.get("replyMessageId"):
        raise OperationError(
            "METHOD_NOT_SUPPORTED",
            "a centralChat prompt is answered through routes outside the harness contract",
        )
    required: list[tuple[str, ...]] = []
    needs_conversation = method == CLEAR or (method == CANCEL and not cancel_target(params))
    if needs_conversation and "conversationId" not in call:
        raise ProtocolError("neither params.conversationId nor the context names a conversation")
    if method == PROMPT:
        required += [("conversationId",), ("replyMessageId",), ("taskRequestMessageId",)]
        required += [("runtimeRunId", "taskId")]
        if not isinstance(params.get("parts") or [], list):
            raise ProtocolError("params.parts must be a list")
    for names in required:
        if not _id(first(params, *names)):
            raise ProtocolError(f"params.{names[0]} is missing or is not an id")
    texts = {CANCEL: cancel_target(params), "session/set_model": params.get("modelOverrideId")}
    if not isinstance(texts.get(method), (str, type(None))):
        raise ProtocolError(f"the id that {method} names must be text or null")


def _conversation_names(own: Any, record: JsonObject) -> list[str]:
    """A conversation's id, and then the names that the command's context has for it."""
    named = as_object(_context(record).get("conversation"))
    return [name for name in map(_id, (own, *map(named.get, _CONVERSATION_NAMES))) if name]


def _context(record: JsonObject) -> JsonObject:
    return as_object(as_object(record.get("command")).get("context"))


def prompt_model(params: JsonObject) -> str | None:
    model = params.get("modelOverrideId")
    return model if model and isinstance(model, str) else None


def model_list(models: Iterable[Any]) -> JsonObject:
    given = [
        {"id": model} if isinstance(model, str) else copied(dict(model)) for model in listed(models)
    ]
    if not all(model.get("id") and isinstance(model["id"], str) for model in given):
        raise ConfigError('a model is an id, or a dict with one, such as {"id": "small"}')
    return {"models": [{**_model_defaults(model["id"]), **model} for model in given]}


def _model_defaults(model_id: str) -> JsonObject:
    """An id such as "acme/small" names its provider."""
    return {"id": model_id, "name": model_id, "provider": model_id.rpartition("/")[0]}


def model_chosen(params: JsonObject) -> JsonObject:
    return {"modelOverrideId": prompt_model(params)}


def model_asked_for(call: Invocation) -> str | None:
    """None for the default model, and for a method that chooses none."""
    return prompt_model(call["params"]) if call["method"] in (PROMPT, "session/set_model") else None


def cancel_target(params: JsonObject) -> Any:
    return first(params, "targetMessageId", "target_message_id")


def chat_cancel_target(row: Message) -> str | None:
    """The message that a Stop names. None for any other row."""
    if row.get("type") != "chat_cancel":
        return None
    target = row.get("reply_to") or as_object(row.get("content")).get("target_message_id")
    return target if isinstance(target, str) else None


def refusal_code(error: ApiError) -> str:
    """The operation's code for a refused runs/start."""
    return {
        "history_generation_mismatch": "HISTORY_GENERATION_MISMATCH",
        "history_clear_in_progress": "CONVERSATION_CLEARING",
        "conversation_clearing": "CONVERSATION_CLEARING",
    }.get(str(error.code).lower(), "RUNTIME_EXECUTION_FAILED")


def run_state(ending: Ending) -> str:
    return "completed" if ending.state == "refused" else ending.state


def boundary_body(call: Invocation, token: str | None) -> JsonObject:
    return present(
        operationId=call["operationId"],
        requestMessageId=call["record"].get("requestMessageId"),
        requestHash=call["record"].get("requestHash"),
        boundaryToken=token,
    )


def started(now: float) -> JsonObject:
    return {"claimedAt": format_time(now), "executionMode": "start"}


def progress(phase: str, current: float | None, total: float | None) -> JsonObject:
    """A count that Cloud would refuse is left out, so that the rest still arrives."""
    report: JsonObject = {"phase": clip_text(str(phase), _MAX_PHASE) or "working"}
    for name, count in (("current", current), ("total", total)):
        if count is not None and type(count) in (int, float) and 0 <= count < math.inf:
            report[name] = count
    return report


def result_of(method: str, result: Any, took_effect: bool) -> Any:
    """A cancel and a clear answer in a fixed shape, unless their handler gives JSON of its own."""
    name = {CANCEL: "cancelled", CLEAR: "cleared"}.get(method)
    if name and (result is None or isinstance(result, bool)):
        return {name: took_effect if result is None else result}
    return result


def success(result: Any) -> JsonObject:
    return {"outcome": "succeeded", "result": result}


def failure(operation_id: str, code: str, message: str) -> JsonObject:
    if code.upper() not in ERROR_CODES:
        # Cloud takes only its own codes, so a user's code moves into the message.
        if message != code:
            message = f"{code}: {message}"
        code = "RUNTIME_EXECUTION_FAILED"
    code = code.upper()
    outcome = {
        "OPERATION_CANCELLED": "cancelled",
        "COMMAND_EXPIRED": "expired",
        "OUTCOME_UNKNOWN": "outcome_unknown",
    }.get(code, "failed")
    error = {"code": code, "message": clip_text(message, _MAX_ERROR), "operationId": operation_id}
    return {"outcome": outcome, "error": {**error, "effectState": outcome, "retryMode": "none"}}


def unknown(operation_id: str) -> JsonObject:
    message = "the run was cut short, and may or may not have had its effects"
    return failure(operation_id, "OUTCOME_UNKNOWN", message)


def prompt_response(operation_id: str, ending: Ending) -> JsonObject:
    """The final response that goes with a reply's ending."""
    if ending.state == "cancelled":
        return failure(operation_id, "OPERATION_CANCELLED", "the prompt was cancelled")
    if ending.state == "failed":
        return failure(operation_id, "RUNTIME_EXECUTION_FAILED", "the reply failed")
    return success({"stopReason": ending.stop_reason})


def ending_for(response: JsonObject) -> Ending:
    """The reply's ending that goes with a response, unless the reply has its own."""
    endings = {"succeeded": COMPLETED, "cancelled": CANCELLED, "expired": TIMED_OUT}
    return endings.get(response["outcome"], FAILED)


def ending_of(row: Message) -> Ending | None:
    ending = Ending(row.get("state") or "completed", row.get("stop_reason") or "end_turn")
    if ending.state == "streaming":
        return None
    return LOST if ending.stop_reason == LOST.stop_reason else ending


def patch_refusal(error: ApiError) -> str | None:
    """What a refused patch means, or None for a refusal that has no remedy."""
    said = (error.code or error.body).lower()
    if error.status == 409:
        if "append_offset_mismatch" in said:
            return "mismatch"
        if "history_clear_in_progress" in said:
            return "clearing"
        return "ended" if said.strip() == "conflict" else None
    if error.status == 410:
        return "closed" if "conversation_closed" in said else "ended"
    return "too large" if error.status == 413 else None


def has_taken_effect(patch: MessagePatch, row: Message) -> bool:
    """Whether the stored row shows a patch whose answer was lost."""
    if "state" in patch:
        return ending_of(row) not in (None, LOST)
    held = utf8(str(row.get("body", "")))[patch.get("body_from", 0) :]
    text = patch.get("body", patch.get("body_append"))
    same_parts = "parts" not in patch or patch["parts"] == row.get("parts")
    return same_parts and (text is None or utf8(text) == held)


def clear_proof_fits(proof: Any, run: Run | None, epoch: str) -> bool:
    expected = {"runtimeEpoch": epoch}
    if run and "activeRunRegistrationId" in run:
        expected["activeRunRegistrationId"] = run["activeRunRegistrationId"]
        expected["historyGeneration"] = run["historyGeneration"]
    return all(str(as_object(proof).get(name)) == value for name, value in expected.items())


def check_part(part: Any) -> None:
    kind = as_object(part).get("type")
    if not isinstance(kind, str) or kind not in _PART_FIELDS:
        raise ConfigError(f"a part is a dict whose type is one of: {', '.join(_PART_FIELDS)}")
    missing = required_keys(_PART_FIELDS[kind]) - part.keys()
    if missing:
        raise ConfigError(f"a {kind} part needs {', '.join(sorted(missing))}")


# Telling Cloud's own answers from those of a proxy or a login page in front of it.
#
# The published reference does not state these signs; docs/assumptions.md lists them.


def is_page(body: str) -> bool:
    return body.lstrip("\ufeff \t\r\n").startswith("<")


def is_clouds_answer(status: int, body: bytes) -> bool:
    """Cloud accepts a call with a JSON object, or with 204."""
    text = body.strip(b"\xef\xbb\xbf \t\r\n")
    return status == 204 or (text.startswith(b"{") and text.endswith(b"}"))


def is_clouds_refusal(error: ApiError) -> bool:
    """Cloud's has a code, or is plain text with a status that no proxy makes up.

    A 413 is believed whoever sends it, since sending less helps either way.
    """
    plain = error.status in (409, 410, 422) and not is_page(error.body)
    return error.code is not None or plain or error.status == 413
