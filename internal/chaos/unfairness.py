"""Hardships that strike some conversations only, while witnesses in others must stay quick."""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any

from beeos_localcloud import LocalCloud, Operation
from beeos_localcloud._faults import Fault

from .checker import LATE

# The calls that are struck, in turn. With all, no handler starts; with patches, its reply sticks.
_CALLS = ["runtimeConversationMessagePatch", "*"]
_FAIL, _CRAWL = {"status": 503}, {"delay": 4}
# For each: whether it strikes a crowd or one conversation, and what it does to their calls.
KINDS: dict[str, tuple[bool, dict[str, Any]]] = {
    "failing conversation": (False, _FAIL),
    "crawling conversation": (False, _CRAWL),
    "failing crowd": (True, _FAIL),
    "crawling crowd": (True, _CRAWL),
}
_CANCELLED = 16
_TIME_TO_SET_IN = 1.0
_SHORT, _ENDLESS = "2 0 0 plain", "6000 0.1 0 plain"


class Unfairness:
    """A hardship lasts until its witnesses are answered, so a generous bound costs no time."""

    def __init__(
        self, cloud: LocalCloud, operations: list[Operation], bound: float, workers: int
    ) -> None:
        self._cloud, self._operations, self._bound = cloud, operations, bound
        self._crowd = len(_CALLS) * (workers + 4)
        self.waits: dict[str, float] = {}  # the seconds that each kind's slower witness took
        self.violations: list[tuple[str, str]] = []

    def strike(self, kind: str, patience: float) -> None:
        """Call this with no backlog, or the witnesses would wait for ordinary work too."""
        cloud, name = self._cloud, kind.replace(" ", "-")
        is_crowd, what = KINDS[kind]
        count = self._crowd if is_crowd else 1
        running = self._prompt(f"{_ENDLESS} -", f"stopped-{name}")
        cloud.wait_until(lambda: running.text or running.response, patience)
        sick = [f"sick-{name}-{number}" for number in range(count)]
        faults = [
            self._inject(calls, sick[first :: len(_CALLS)], what)
            for first, calls in enumerate(_CALLS)
        ]
        # Each round is a prompt that is answered or cancelled, and one that has expired.
        for number in range(self._crowd + _CANCELLED):
            conversation_id = sick[number % count]
            prompt = self._prompt(f"{_SHORT} -", conversation_id)
            self._prompt(f"{_SHORT} {LATE}", conversation_id, deadline=-5)
            if number >= self._crowd:
                self._operations.append(cloud.cancel(prompt))
        cloud.wait_until(lambda: any(fault.hits for fault in faults), patience)
        time.sleep(_TIME_TO_SET_IN)
        self._operations.append(cloud.cancel(running))
        fresh = self._prompt(f"{_SHORT} -", f"well-{name}")
        self._watch(kind, {"a Stop": running, "a new prompt": fresh})
        for fault in faults:
            fault.clear()

    def _inject(self, calls: str, conversations: list[str], what: dict[str, Any]) -> Fault:
        struck = set(conversations)
        return self._cloud.inject(
            calls, times=math.inf, when=lambda r: struck & set(r.target.split("/")), **what
        )

    def _watch(self, kind: str, witnesses: dict[str, Operation]) -> None:
        began = time.monotonic()
        with contextlib.suppress(TimeoutError):
            self._cloud.wait_until(lambda: all(w.response for w in witnesses.values()), self._bound)
        self.waits[kind] = round(time.monotonic() - began, 1)
        for name, witness in witnesses.items():
            if not witness.response:
                problem = f"{name} waited over {self._bound:g} s behind a {kind}"
                self.violations.append(("fairness", problem))

    def _prompt(self, text: str, conversation_id: str, **options: Any) -> Operation:
        prompt = self._cloud.prompt(text, conversation_id=conversation_id, **options)
        self._operations.append(prompt)
        return prompt
