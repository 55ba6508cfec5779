"""The consumer: deliveries handed to a function on worker threads, at least once.

The intake's `reader` thread gives each delivery to the scheduler, a `worker` runs the handler, and
`on_error` runs on a callback thread. A stop that one of these asks for runs on a `stop` thread,
because none of them can wait for itself. There is no lock here but the intake's and scheduler's.
"""

from __future__ import annotations

import logging
import threading
from functools import partial
from typing import Callable

from .. import lease
from .._net.caller import Scope
from .._net.http import Transport
from .._runtime.scheduler import Scheduler, Slot
from .._runtime.threads import (
    CallbackQueue,
    blocking,
    call_user_code,
    check_result,
    join,
    on_own_thread,
    spawn,
)
from ..errors import BeeOSError, ConfigError
from ..wire._json import check_depth
from ..wire._types import Delivery
from ._client import Client
from ._intake import Intake, Ticket

log = logging.getLogger("beeos.delivery")


class Context:
    """`cancelled` is set once the delivery is no longer ours. `client` then refuses to write."""

    def __init__(self, ticket: Ticket, transport: Transport) -> None:
        self.lease: lease.Lease = ticket.lease
        self.cancelled: threading.Event = ticket.lost
        self.client = Client(transport, Scope(ticket, ticket.lost))


class Consumer:
    """Calls `handler(delivery, context)`: acknowledged if it returns, redelivered if it raises.

    It holds at most `workers + read_count` deliveries, and keeps no journal. Times are seconds.
    `on_error(error)` hears of a handler's exceptions and of failed reads, renewals and acks.
    """

    def __init__(
        self,
        transport: Transport,
        leases: lease.Client,
        handler: Callable[[Delivery, Context], object],
        *,
        workers: int = 8,
        read_count: int = 32,
        block: float = 5.0,
        idle_delay: float = 0.5,
        renew_interval: float = 20.0,
        on_error: Callable[[Exception], object] | None = None,
    ) -> None:
        if workers < 1:
            raise ConfigError("workers must be 1 or more")
        self._transport, self._handler = transport, blocking(handler, "a handler")
        self._workers, self._callbacks = Scheduler(workers), CallbackQueue("delivery")
        self._error_listeners = [] if on_error is None else [blocking(on_error)]
        self._intake = Intake(
            transport,
            leases,
            self._receive,
            capacity=lambda: workers + read_count,
            read_count=read_count,
            block=block,
            idle_delay=idle_delay,
            renew_interval=renew_interval,
            on_error=self._report,
        )
        self._started = self._stopping = False
        self._stopper: threading.Thread | None = None

    def start(self) -> None:
        """Read in the background whenever there is a lease. A consumer starts only once."""
        if self._started:
            raise ConfigError("a consumer is started only once")
        self._started = True
        self._intake.start(self._fail)

    def stop(self, timeout: float = 30.0) -> None:
        """Stop reading, and give running handlers `timeout` seconds. The rest come back later.

        From a handler or a callback it does not wait.
        """
        was_stopping, self._stopping = self._stopping, True
        if not on_own_thread():
            join(self._stopper, timeout)
            self._shut_down(timeout)
        elif not was_stopping:
            self._stopper = spawn("stop", partial(self._shut_down, timeout))

    def __enter__(self) -> Consumer:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _report(self, error: Exception) -> None:
        self._callbacks.post_or_drop(self._error_listeners, error)

    def _fail(self, error: BeeOSError) -> None:
        log.error("the consumer stops: %s", error)
        self._report(error)
        self.stop()

    def _shut_down(self, timeout: float) -> None:
        self._intake.pause()
        self._workers.close(timeout)
        self._intake.close()
        self._workers.close(1)
        self._callbacks.join(1)

    def _receive(self, ticket: Ticket) -> None:
        # The lane keeps a redelivery from running beside a run that lost its ticket.
        slot = self._workers.enter(ticket.id, ticket.id)
        ticket.lost.watchers.add(partial(self._workers.leave, slot))
        self._workers.run(slot, partial(self._handle, ticket, slot))

    def _handle(self, ticket: Ticket, slot: Slot) -> None:
        try:
            if not (self._stopping or ticket.lost.is_set()):
                check_depth(ticket.delivery["message"])
                context = Context(ticket, self._transport)
                check_result(call_user_code(self._handler, ticket.delivery, context))
                ticket.ack()
        except Exception as error:
            trace = not isinstance(error, BeeOSError)
            log.error("delivery %s is left for later: %s", ticket.id, error, exc_info=trace)
            self._report(error)
        finally:
            ticket.release()
            self._workers.leave(slot)
