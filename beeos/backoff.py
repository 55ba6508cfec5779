"""Backoff schedules, and the one retry loop."""

from __future__ import annotations

import itertools
import math
import random
import threading
import time
from dataclasses import dataclass, replace
from typing import Callable, Iterator, TypeVar

from ._runtime.threads import blocking, check_result
from .errors import Cancelled, ConfigError, is_transient

__all__ = ["BackoffPolicy", "TRANSIENT", "STARTUP", "FENCED", "RECONNECT", "retry"]

_T = TypeVar("_T")
_LONGEST_RETRY_AFTER = 60.0
_jitter = random.SystemRandom()  # unaffected by the host program's seed


@dataclass(frozen=True)
class BackoffPolicy:
    """`max_attempts` counts the first attempt and may be `math.inf`."""

    max_attempts: float
    initial_delay_ms: int
    max_delay_ms: int
    factor: float
    budget_ms: int | None = None

    def __post_init__(self) -> None:
        if not (self.max_attempts >= 1 and self.factor >= 1):
            raise ConfigError("a backoff policy needs max_attempts and factor of 1 or more")
        if not 0 <= self.initial_delay_ms <= self.max_delay_ms:
            raise ConfigError("a backoff policy needs 0 <= initial_delay_ms <= max_delay_ms")

    def delay_ms(self, attempt: int) -> int:
        """The delay after the failed attempt of this number (from 1), before jitter."""
        try:
            grown = self.initial_delay_ms * float(self.factor) ** (attempt - 1)
            return min(self.max_delay_ms, math.floor(grown + 0.5))
        except OverflowError:
            return self.max_delay_ms if self.initial_delay_ms else 0

    def delays(self) -> Iterator[float]:
        """Endless delays in seconds, each drawn from the upper half of `delay_ms`."""
        for attempt in itertools.count(1):
            yield self.delay_ms(attempt) / 1000 * _jitter.uniform(0.5, 1)


TRANSIENT = BackoffPolicy(3, 200, 500, 2.5)
STARTUP = BackoffPolicy(math.inf, 1_000, 15_000, 2, budget_ms=120_000)
FENCED = BackoffPolicy(math.inf, 30_000, 300_000, 2)
RECONNECT = BackoffPolicy(math.inf, 500, 30_000, 2)

# The SDK's own, which are not public.
ONCE = BackoffPolicy(1, 0, 0, 1)
# For writes that work depends on: quick at first, and long enough to ride out a hiccup.
PERSISTENT = BackoffPolicy(math.inf, 50, 5_000, 2, budget_ms=30_000)


def persistent_for(seconds: float) -> BackoffPolicy:
    """PERSISTENT's schedule, for work that has a time limit of its own."""
    return replace(PERSISTENT, budget_ms=int(seconds * 1000))


def retry(
    operation: Callable[[], _T],
    policy: BackoffPolicy = TRANSIENT,
    *,
    retryable: Callable[[Exception], bool] = is_transient,
    on_retry: Callable[[int, float, Exception], object] | None = None,
    stop: threading.Event | None = None,
    now: Callable[[], float] = time.monotonic,
) -> _T:
    """Call `operation` until it returns or the policy is spent, then raise its last error.

    `on_retry(attempt, seconds, error)` runs before each wait, and setting `stop` ends a wait
    with `Cancelled`. Retry-After is honoured, unless it asks for more than is left of the budget.
    The error is then raised at once, with its `retry_after`. A policy with no budget waits up to a
    minute, or up to its longest delay if that is more.
    """
    started = now()
    delays = policy.delays()
    attempt = 0
    while True:
        attempt += 1
        try:
            return check_result(operation())
        except Exception as error:
            for callback in (retryable, on_retry):
                blocking(callback)
            if attempt >= policy.max_attempts or not retryable(error):
                raise
            delay = max(next(delays), getattr(error, "retry_after", None) or 0)
            if policy.budget_ms is None:
                longest_wait = max(_LONGEST_RETRY_AFTER, policy.max_delay_ms / 1000)
            else:
                longest_wait = started + policy.budget_ms / 1000 - now()
            if delay > longest_wait:
                raise
            if on_retry is not None:
                on_retry(attempt, delay, error)
            if (threading.Event() if stop is None else stop).wait(delay):
                raise Cancelled("stopped while waiting to retry") from error
