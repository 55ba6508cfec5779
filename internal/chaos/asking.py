"""Requests from other agents, most of them in a few channels that the harness comes to know."""

from __future__ import annotations

import random
import time
from dataclasses import dataclass
from typing import Any, Iterator, Mapping, Sequence

from beeos_localcloud import LocalCloud

from .checker import NEWS_IN_FLIGHT

_CHANNELS = 12
_CUT_SHORT = ("the run was cut short", "the agent has stopped")


@dataclass
class _Asked:
    row: dict[str, Any]
    is_findable: bool  # its channel had a request that was answered
    at: float
    stopped_at: float | None = None


class Requests:
    def __init__(self, cloud: LocalCloud, pick: random.Random) -> None:
        self._cloud, self._random = cloud, pick
        self._known: set[str] = set()
        self._last_in: dict[str, dict[str, Any]] = {}
        self.asked: list[_Asked] = []

    def send(self, pause: float) -> None:
        cloud, pick = self._cloud, self._random
        channel = f"channel{pick.randrange(_CHANNELS)}" if pick.random() < 0.8 else None
        if channel in self._last_in and cloud.answers(self._last_in[channel]):
            self._known.add(channel)
        row = cloud.ask(f"{pause} {len(self.asked)}", conversation_id=channel)
        self.asked.append(_Asked(row, channel in self._known, time.monotonic()))
        if channel:
            self._last_in[channel] = row
        if pick.random() < 0.05:
            earlier = pick.choice(self.asked[-5:])
            cloud.press_stop(earlier.row)
            earlier.stopped_at = earlier.stopped_at or time.monotonic()

    def are_answered(self) -> bool:
        return all(self._cloud.answers(each.row) for each in self.asked[-500:] if each.is_findable)

    def violations(
        self, starts: Mapping[str, list[float]], losses: Sequence[float]
    ) -> Iterator[tuple[str, str]]:
        """`losses` are the moments at which the lease or the process was taken away."""
        for each in self.asked:
            id, answers = each.row["id"], self._cloud.answers(each.row)
            began = starts.get(id, [])
            # Only a request that nothing can have told the harness of may go unanswered.
            if len(answers) > 1 or (not answers and (each.is_findable or began)):
                yield "one response", f"request {id} has the answers {answers}"
            if len(began) > 1:
                yield "one start", f"request {id} started {len(began)} times"
            if each.stopped_at and max(began, default=0) > each.stopped_at + NEWS_IN_FLIGHT:
                yield "stopped before start", f"request {id} began after its Stop"
            if answers and not _is_right(each, answers[0]["content"], began, losses):
                yield "exact text", f"request {id} was answered with {answers[0]['content']}"


def answer_to(text: str) -> dict[str, Any]:
    return {"text": f"{text} é🐝 done", "parts": [{"type": "source", "url": text}]}


def _is_right(
    asked: _Asked, content: dict[str, Any], began: list[float], losses: Sequence[float]
) -> bool:
    error = content.get("error")
    if error is None:
        return bool(began) and content == answer_to(asked.row["content"]["message"])
    if error == "the request was cancelled":
        return asked.stopped_at is not None
    # A process hears of a lost lease only at its next call or heartbeat.
    was_lost = any(-5 < at - (began[0] if began else asked.at) < 5 for at in losses)
    return error.startswith(_CUT_SHORT) and was_lost
