"""What one piece of work runs under: its lease, the event that stops it, and its retries."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import math
from typing import Callable, Iterator, NamedTuple, Protocol

from .._runtime.threads import WatchedEvent
from ..backoff import BackoffPolicy
from ..errors import ConfigError, LeaseLost
from ..wire._lease import Lease

ONCE = BackoffPolicy(1, 0, 0, 1)
# For writes that work depends on: quick at first, and long enough to ride out a hiccup.
PERSISTENT = BackoffPolicy(math.inf, 50, 5_000, 2, budget_ms=30_000)


def persistent_for(seconds: float) -> BackoffPolicy:
    """PERSISTENT's schedule, for work that has a time limit of its own."""
    return dataclasses.replace(PERSISTENT, budget_ms=int(seconds * 1000))


class LeaseSource(Protocol):
    def current(self) -> Lease:
        """The newest snapshot. Raises if this source may not write any more."""


class Scope(NamedTuple):
    """A client takes one in place of a lease source. What is None is the transport's own.

    With `detect_proxies`, an answer that is not recognisably Cloud's counts as a network fault.
    """

    leases: LeaseSource | None = None
    stop: WatchedEvent | None = None
    retry: BackoffPolicy | None = None
    detect_proxies: bool = False

    def current(self) -> Lease:
        if self.leases is None:
            raise ConfigError("this call needs a lease: pass a lease client to the constructor")
        return self.leases.current()

    def lease_for(self, owner: object) -> Lease:
        """`current`, which also raises if this thread runs a handler of `owner` that must stop."""
        if handling := _handling_for(owner):
            lease = handling.operation.current()
            if handling.delivery is self.leases:  # which the operation has just asked
                return lease
        return self.current()


class Pinned:
    """A source that follows one lease through its renewals, and no further."""

    def __init__(self, source: LeaseSource, lease: Lease) -> None:
        self._source, self.lease = source, lease

    def current(self) -> Lease:
        lease = self._source.current()
        if lease is not self.lease and lease != self.lease:
            raise LeaseLost("the lease that this work began under is lost")
        return lease


class _Handling(NamedTuple):
    """The handler that runs on this thread. `owner` stands for its harness."""

    owner: object
    delivery: LeaseSource
    operation: LeaseSource
    step_aside: Callable[[], object]  # gives its worker's place to other work


_handling: contextvars.ContextVar[_Handling | None] = contextvars.ContextVar(
    "handling", default=None
)


@contextlib.contextmanager
def bound_to_handler(
    owner: object, delivery: LeaseSource, operation: LeaseSource, step_aside: Callable[[], object]
) -> Iterator[None]:
    """While a handler runs, bind all of its harness's clients on this thread to its work."""
    token = _handling.set(_Handling(owner, delivery, operation, step_aside))
    try:
        yield
    finally:
        _handling.reset(token)


def _handling_for(owner: object) -> _Handling | None:
    """None too if this thread's handler is another harness's."""
    handling = _handling.get()
    return handling if handling and handling.owner is owner else None


def in_handler(owner: object) -> bool:
    return _handling_for(owner) is not None


def check_handler_may_write(owner: object) -> None:
    """Raises if this thread's handler lost its delivery."""
    if handling := _handling_for(owner):
        handling.delivery.current()


def before_waiting_for_an_agent(owner: object) -> None:
    """The other agent may need this handler's worker. Raises if the handler is cancelled."""
    if handling := _handling_for(owner):
        handling.operation.current()
        handling.step_aside()
