"""What one piece of work runs under: its lease, the event that stops it, and its retries."""

from __future__ import annotations

import contextlib
import contextvars
import math
from typing import Iterator, NamedTuple, Protocol

from .._threads import Stop
from ..backoff import BackoffPolicy
from ..errors import ConfigError, LeaseLost
from ..wire._lease import Lease

ONCE = BackoffPolicy(1, 0, 0, 1)
# For writes that work depends on: quick at first, and long enough to ride out a hiccup.
PERSISTENT = BackoffPolicy(math.inf, 50, 5_000, 2, budget_ms=30_000)


class LeaseSource(Protocol):
    def current(self) -> Lease:
        """The newest snapshot. Raises if this source may not write any more."""


class Scope(NamedTuple):
    """A client takes one in place of a lease source. What is None is the transport's own.

    In a `wary` scope only Cloud's word is final: any other answer is a network fault.
    """

    leases: LeaseSource | None = None
    stop: Stop | None = None
    retry: BackoffPolicy | None = None
    wary: bool = False

    def current(self) -> Lease:
        if self.leases is None:
            raise ConfigError("this call needs a lease: pass a lease client to the constructor")
        return self.leases.current()


class Pinned:
    """A source that follows one lease through its renewals, and no further."""

    def __init__(self, source: LeaseSource, lease: Lease) -> None:
        self._source, self.lease = source, lease

    def current(self) -> Lease:
        lease = self._source.current()
        if lease != self.lease:
            raise LeaseLost("the lease that this work began under is lost")
        return lease


# Inside a handler: whose handler it is, its delivery, and its operation.
_handling: contextvars.ContextVar[tuple[object, LeaseSource, LeaseSource] | None] = (
    contextvars.ContextVar("handling", default=None)
)


@contextlib.contextmanager
def fenced(owner: object, delivery: LeaseSource, operation: LeaseSource) -> Iterator[None]:
    """While a handler runs, bind all of its harness's clients on this thread to its work."""
    token = _handling.set((owner, delivery, operation))
    try:
        yield
    finally:
        _handling.reset(token)


def in_handler(owner: object) -> bool:
    handling = _handling.get()
    return handling is not None and handling[0] is owner


def check_fence(owner: object, *, leased: bool) -> None:
    """Raises if this thread's handler lost its delivery or, for a `leased` call, is cancelled."""
    handling = _handling.get()
    if handling and handling[0] is owner:
        (handling[2] if leased else handling[1]).current()
