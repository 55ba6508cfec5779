"""Faults that tests ask for."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping

from ._core import Request


@dataclass
class Fault:
    """What happens to requests for `operation` (an id of the route table, or "*")."""

    operation: str
    status: int | None = None  # answer this instead, with `body` or an error of `code`
    code: str = "injected"
    message: str = "an injected fault"
    body: Any = None
    headers: Mapping[str, str] = field(default_factory=dict)
    drop: bool = False  # close the connection without an answer
    truncate: bool = False  # close it halfway through the answer
    after_commit: bool = False  # the request takes effect before `status` or `drop` does
    delay: float = 0  # seconds before anything happens
    drip: float = 0  # seconds between the bytes of the answer
    times: float = 1
    when: Callable[[Request], object] | None = None
    hits: int = 0
    seconds: float = math.inf  # from its first hit until it ends by itself
    gzip: bool = False  # compress the answer unasked
    early_hints: bool = False  # send a 103 before the answer
    _ends: float = field(default=math.inf, init=False, repr=False)

    def strikes(self, request: Request) -> bool:
        if self.hits >= self.times or self.operation not in ("*", request.operation):
            return False
        if request.at > self._ends or (self.when and not self.when(request)):
            return False
        self._ends = min(self._ends, request.at + self.seconds)
        self.hits += 1
        return True

    def clear(self) -> None:
        self.times = 0
