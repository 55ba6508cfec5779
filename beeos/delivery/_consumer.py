"""The consumer: deliveries handed to a function on worker threads, at least once."""

from __future__ import annotations

import logging
import threading
from functools import partial
from typing import Callable

from .. import lease
from .._net.transport import Transport
from .._threads import Callbacks, Pool
from ..errors import BeeOSError, ConfigError
from ..wire._json import check_depth
from ..wire._types import Delivery
from ._client import Client
from ._intake import Intake, Ticket

log = logging.getLogger("beeos.delivery")


class Context:
    """`cancelled` is set once the delivery is no longer ours. `client` then refuses to write."""

    def __init__(self, ticket: Ticket, client: Client) -> None:
        self.lease: lease.Lease = ticket.lease
        self.cancelled: threading.Event = ticket.lost
        self.client = client._under(ticket, ticket.lost)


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
        self._client, self._handler = Client(transport, leases), handler
        self._workers, self._callbacks = Pool("worker", workers), Callbacks("delivery")
        self._report = partial(self._callbacks.post, [on_error] if on_error else [])
        self._intake = Intake(
            self._client,
            leases,
            self._receive,
            capacity=workers + read_count,
            read_count=read_count,
            block=block,
            idle_delay=idle_delay,
            renew_interval=renew_interval,
            on_error=self._report,
        )
        self._started = self._stopping = False

    def start(self) -> None:
        if self._started:
            raise ConfigError("a consumer is started only once")
        self._started = True
        self._intake.start()

    def stop(self, timeout: float = 30.0) -> None:
        """Stop reading, and give running handlers `timeout` seconds. The rest come back later."""
        self._stopping = True
        self._intake.pause()
        self._workers.join(timeout)
        self._intake.close()
        self._workers.join(1)
        self._callbacks.join(1)

    def __enter__(self) -> Consumer:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _receive(self, ticket: Ticket) -> None:
        # The lane keeps a redelivery from running beside a run that lost its ticket.
        job = self._workers.submit(partial(self._handle, ticket), lane=ticket.id)
        ticket.on_lost = partial(self._workers.discard, job)

    def _handle(self, ticket: Ticket) -> None:
        try:
            if not (self._stopping or ticket.lost.is_set()):
                check_depth(ticket.delivery["message"])
                self._handler(ticket.delivery, Context(ticket, self._client))
                ticket.ack()
        except Exception as error:
            trace = not isinstance(error, BeeOSError)
            log.error("delivery %s is left for later: %s", ticket.id, error, exc_info=trace)
            self._report(error)
        finally:
            ticket.release()
