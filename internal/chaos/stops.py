"""Pressing the Stop button, above all while the harness cannot hear it."""

from __future__ import annotations

import contextlib
import random
import time
from typing import Callable, ContextManager

from beeos_localcloud import LocalCloud, Operation

from .checker import NEWS_IN_FLIGHT

GAPS = ["socket drop", "terminal close", "token outage"]
_GAP_SECONDS = 2
_PIECE_SECONDS = 0.1


class Stops:
    def __init__(
        self,
        cloud: LocalCloud,
        operations: list[Operation],
        bound: float,
        pick: random.Random,
        workers: int,
    ) -> None:
        self._cloud, self._operations, self._random = cloud, operations, pick
        self._has_one_thread = workers < 2
        self._long = f"{round(3 * bound / _PIECE_SECONDS)} {_PIECE_SECONDS} 0 plain -"
        self._planned: dict[Operation, int] = {}  # each with the operation count that it awaits
        self.pressed: dict[str, float] = {}  # when Cloud had stored each, by operation id

    def long_prompt(self, conversation_id: str | None = None) -> Operation:
        """One that runs for three times the bound unless it is stopped."""
        conversation_id = conversation_id or f"long{len(self._operations)}"
        self._operations.append(self._cloud.prompt(self._long, conversation_id=conversation_id))
        return self._operations[-1]

    def plan(self, prompt: Operation, within: int) -> None:
        """Stop it before `within` more operations are sent."""
        self._planned[prompt] = len(self._operations) + self._random.randrange(within)

    def press_due(self) -> None:
        self._press(*(each for each, due in self._planned.items() if due <= len(self._operations)))

    def free_the_thread(self) -> None:
        """A long prompt on the only thread would hold up the storm that brings its Stop."""
        if self._has_one_thread:
            self._press(*(each for each in self._planned if each.text))

    def press_planned(self, share: float = 1) -> None:
        self._press(*(each for each in self._planned if self._random.random() < share))

    def open_gap(self, kind: str) -> None:
        cloud = self._cloud
        if kind == "token outage":
            cloud.outage("runtimeRealtimeTokenCreate", _GAP_SECONDS)
        if cloud._realtime.connections:  # or else there is a gap already
            with contextlib.suppress(TimeoutError):
                cloud.drop_socket("realtime", 3500 if kind == "terminal close" else None)

    def stage(self, trouble: Callable[[], ContextManager[object]], patience: float) -> None:
        """Stop a running prompt and a waiting one as trouble begins, and another as it goes on.

        The storm rests meanwhile, since a lost lease would end the replies without any Stop.
        """
        running = self._running_prompt(patience)
        ahead = self.long_prompt() if self._has_one_thread else self._running_prompt(patience)
        waiting = self.long_prompt(ahead.params["conversationId"])
        self._cloud.wait_until(lambda: waiting._ledger.handed_out, patience)
        with contextlib.suppress(TimeoutError):  # a gap is best cut in a socket that is up
            self._cloud.wait_until(lambda: self._cloud._realtime.connections, _GAP_SECONDS)
        with trouble():
            self._press(running, waiting)
            time.sleep(NEWS_IN_FLIGHT)  # so that `waiting` has no excuse to begin
            self._press(ahead)
        self._cloud.wait_until(
            lambda: all(each.response for each in (running, ahead, waiting)), patience
        )

    def _running_prompt(self, patience: float) -> Operation:
        """Nothing is sent until it runs. If its read were lost, a later one would overtake it."""
        prompt = self.long_prompt()
        self._cloud.wait_until(lambda: prompt.text or prompt.response, patience)
        return prompt

    def _press(self, *prompts: Operation) -> None:
        for prompt in prompts:
            self._cloud.press_stop(prompt)
            self.pressed[prompt.id] = time.monotonic()
            self._planned.pop(prompt, None)
