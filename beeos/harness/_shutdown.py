"""The order in which a harness stops. One thread at a time uses this, so there is no lock.

Each part stops before the parts that it needs. A part adds its ending to a stage as it starts, so
a start that fails halfway undoes just what it did, in this same order.
"""

from __future__ import annotations

import contextlib
import enum


class Stage(enum.Enum):
    """From first to last."""

    PAUSE_INTAKE = "read no new deliveries, but go on renewing those that are held"
    DRAIN = "let the running handlers finish, and report them"
    CLOSE_INTAKE = "send the last acknowledgements, and stop renewing"
    REQUESTS = "end the requests that nothing needs now, such as a fetch of keys"
    SOCKETS = "end the shell and close the sockets, which carried cancels during the drain"
    WORKERS = "end the threads that ran handlers"
    EVENT_LOOP = "cancel the tasks that async handlers left, and end their loop"
    BACKGROUND = "end the threads that sent replies, declared agents and ran cancel callbacks"
    LEASE = "stop the heartbeats, which all of the above depend on"
    SERVERS = "close the relay and the health port"
    FOLDER = "close the journal and free the state folder, at which a standby takes over"
    CONNECTIONS = "close the HTTP connections that are left"


class Shutdown:
    def __init__(self) -> None:
        self._stages = {stage: contextlib.ExitStack() for stage in Stage}

    def at(self, stage: Stage) -> contextlib.ExitStack:
        """Where to add an ending. Within one stage, the last one added runs first."""
        return self._stages[stage]

    def run(self) -> None:
        """Run every stage, even after one has raised."""
        with contextlib.ExitStack() as stack:
            for stage in reversed(Stage):
                stack.push(self._stages[stage])
