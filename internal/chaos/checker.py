"""The five guarantees, judged from Cloud's records and the handlers' own notes alone."""

from __future__ import annotations

import re
import time
from collections import defaultdict
from typing import Any, Iterator, Mapping, Sequence

from beeos_localcloud import LocalCloud, Operation
from beeos_localcloud._chat import _ENDINGS

LATE = "late"  # the last word of a prompt that is sent past its deadline
NEWS_IN_FLIGHT = 2.0  # seconds; a handler may still begin this soon after its Stop
_SIGNATURE = re.compile(r"<(\d+):")


def violations(
    cloud: LocalCloud,
    operations: Sequence[Operation],
    starts: Mapping[str, list[float]],
    stops: Mapping[str, float],
) -> Iterator[tuple[str, str]]:
    """Each as its guarantee and a description."""
    cancels = (each for each in operations if each.record["method"] == "session/cancel")
    cancelled = {each.params["targetMessageId"] for each in cancels}
    earlier: dict[str, list[Operation]] = defaultdict(list)  # prompts, by conversation
    for operation in operations:
        if operation.record["method"] == "session/prompt":
            before = earlier[operation.params["conversationId"]]
            for guarantee, problem in _of_parts(cloud, operation, before):
                yield guarantee, f"{operation.id}: {problem}"
            before.append(operation)
            if starts.get(operation.params["taskRequestMessageId"]):
                yield "one start", f"{operation.id} also ran as a request"
        # Only a cancel, a deadline or a second delivery after a loss excuses an unfinished handler.
        excused = {
            "cancelled": operation.params.get("taskRequestMessageId") in cancelled
            or operation.id in stops,
            "expired": "parts" in operation.params and _said(operation).endswith(LATE),
            "outcome_unknown": len(operation._ledger.grants) > 1,
        }
        if not excused.get(str(operation.outcome), operation.outcome in ("succeeded", None)):
            yield "whole text", f"{operation.id} kept its lease, but ended as {operation.response}"
        for guarantee, problem in _of_operation(operation, len(starts.get(operation.id, []))):
            yield guarantee, f"{operation.record['method']} {operation.id}: {problem}"
    for conversation_id in cloud._chat.conversations:
        for row in cloud.messages(conversation_id):
            if row["type"] == "aside" and _epochs(row["content"]) != {row["runtime_epoch"]}:
                yield "fence", f"{row['content']} was sent under epoch {row['runtime_epoch']}"


def stop_violations(
    prompt: Operation, stopped: float, starts: Sequence[float], wait: float, bound: float
) -> Iterator[tuple[str, str]]:
    late = max(starts, default=stopped) - stopped
    if late > NEWS_IN_FLIGHT:
        deliveries = [round(at - stopped, 1) for at in prompt._ledger.handed_out]
        problem = f"began {late:.1f} s after its Stop, and was delivered at {deliveries}"
        yield "stopped before start", f"{prompt.id} {problem}"
    if wait > bound:
        yield "stopped in time", f"{prompt.id} stayed open for {wait:.1f} s after its Stop"


def wait_for_stop(
    prompt: Operation, stopped: float, outages: Sequence[tuple[float, float]]
) -> float:
    """The seconds that a stopped reply stayed open while a process could have ended it.

    Cloud hands a delivery only to a live process with the lease, so its last one starts the clock.
    """
    endings = (each["at"] for each in prompt._reply.patches if each.get("state") in _ENDINGS)
    ended: float = next(endings, time.monotonic())
    deliveries = [at for at in prompt._ledger.handed_out if at < ended]
    returns = [end for start, end in outages if start < ended]
    return max(0, ended - max([stopped, *deliveries, *returns]))


def _of_operation(operation: Operation, starts: int) -> Iterator[tuple[str, str]]:
    # Cloud stores the first response; this sees the ones that it turned away too.
    responses, method = operation._ledger.responses, operation.record["method"]
    if not responses or any(response != responses[0] for response in responses):
        yield "one response", f"its final responses are {responses}"
    if not operation.acknowledged:
        yield "one response", "it was never acknowledged"
    if starts > 1 and method != "models/list":
        yield "one start", f"its handler started {starts} times"
    if operation.outcome == "succeeded" and method in ("cron/run", "models/list"):
        if operation.result != operation.params or not starts:
            yield "one response", f"it has the wrong result, {operation.result}"
    elif method == "session/prompt":
        yield from _of_reply(operation)


def _of_reply(prompt: Operation) -> Iterator[tuple[str, str]]:
    reply, run = prompt.reply, prompt._ledger.run
    if reply["state"] == "streaming" or (run and "state" not in run):
        yield "no open reply", f"its reply is {reply['state']} and its run is {run}"
    epoch = min(_epochs(prompt.text), default="")
    count, _, size, _, _ = _said(prompt).split()
    whole = "".join(f"<{epoch}:{number}é🐝>" + "." * int(size) for number in range(int(count)))
    succeeded = prompt.outcome == "succeeded"
    if not whole.startswith(prompt.text) or (succeeded and prompt.text != whole):
        yield "exact text", f"it ended as {prompt.outcome} with {prompt.text[:200]!r}"
    if succeeded != (reply["state"] == "completed"):
        yield "exact text", f"it ended as {prompt.outcome} with a {reply['state']} reply"
    # Only recovery carries text across a lease: in the ending, or before it if it is too large.
    recovered_large = int(size) and run and run.get("source") == "recovery"
    for patch in () if recovered_large else prompt._reply.patches:
        text = "" if "state" in patch else str(patch.get("body_append", patch.get("body", "")))
        if _epochs(text) - {patch["epoch"]}:
            yield "fence", f"{text[:200]!r} was written under epoch {patch['epoch']}"


def _of_parts(
    cloud: LocalCloud, prompt: Operation, earlier: list[Operation]
) -> Iterator[tuple[str, str]]:
    parts, extra = prompt.reply.get("parts", []), _said(prompt).split()[3]
    if any(part.get("state") == "streaming" for part in parts):
        yield "no open reply", f"a part is left streaming: {parts}"
    if prompt.outcome != "succeeded":
        return
    files = ["file"] * (extra == "file")
    kinds = ["tool_use", "thinking", *files, "tool_result"] * (extra != "plain")
    if [part["type"] for part in parts] != kinds or (parts and parts[1]["text"] != _said(prompt)):
        yield "exact parts", f"its parts are {parts}"
    elif files and (data := cloud.read_file(parts[2]["url"])) != file_for(_said(prompt))[::-1]:
        yield "exact files", f"it sent back {data[:60]!r}"
    elif extra == "history":
        # A reply that was still being recovered is no turn yet, but every prompt is one.
        told, turns = parts[2]["content"], []
        for each in earlier[-6:]:
            turns += [["user", _said(each)], ["assistant", each.text[:60]]]
        asked = [turn for turn in told if turn[0] == "user"]
        rest = iter(turns)
        is_right = all(turn in rest for turn in told) and len(told) >= len(earlier[-6:])
        if not is_right or asked != turns[::2][len(turns) // 2 - len(asked) :]:
            yield "exact history", f"it was told {told}, of {turns}"


def file_for(text: str) -> bytes:
    """What is attached to the prompt with this text."""
    return text.encode() * 2_000


def _said(prompt: Operation) -> str:
    return str(prompt.params["parts"][0]["text"])


def _epochs(text: Any) -> set[str]:
    return set(_SIGNATURE.findall(text))
