"""An operation's phases, and what each event does in each. No I/O and no lock.

A pair that is absent changes nothing, so in any race the first to decide wins. The thread whose
event leads to REPORTING sees to the report.
"""

from __future__ import annotations

import enum


class Phase(enum.Enum):
    WAITING = "for its grant's check, its conversation or a worker"
    STARTING = "a worker tells Cloud that it begins"
    ABORTING = "interrupted while starting; that worker will report it"
    READY = "Cloud lets it run; after a slow start, it waits for a worker again"
    RUNNING = "the journal records its start, and the handler runs"
    REPORTING = "its outcome is decided, and Cloud is being told"
    ACKNOWLEDGED = "over"
    RETURNED = "left to its next delivery"


class Event(enum.Enum):
    TAKE = "a worker takes it"
    STARTED = "Cloud lets it run"
    BEGIN = "a worker goes on to its handler"
    FINISH = "the worker has an outcome"
    POSTPONE = "it could not be started"
    INTERRUPT = "a cancel, the deadline, a refusal or the end of a drain"
    DRAIN = "the harness begins to stop"
    REPORTED = "Cloud has the outcome, or will never take it"
    RELEASE = "its lease or delivery is lost, or the report failed"


NEXT = {
    (Phase.WAITING, Event.TAKE): Phase.STARTING,
    (Phase.WAITING, Event.POSTPONE): Phase.RETURNED,
    (Phase.WAITING, Event.INTERRUPT): Phase.REPORTING,
    (Phase.WAITING, Event.DRAIN): Phase.RETURNED,
    (Phase.WAITING, Event.RELEASE): Phase.RETURNED,
    (Phase.STARTING, Event.STARTED): Phase.READY,
    (Phase.STARTING, Event.FINISH): Phase.REPORTING,
    (Phase.STARTING, Event.POSTPONE): Phase.RETURNED,
    (Phase.STARTING, Event.INTERRUPT): Phase.ABORTING,
    (Phase.STARTING, Event.DRAIN): Phase.RETURNED,
    (Phase.STARTING, Event.RELEASE): Phase.RETURNED,
    (Phase.ABORTING, Event.STARTED): Phase.REPORTING,
    (Phase.ABORTING, Event.FINISH): Phase.REPORTING,
    (Phase.ABORTING, Event.POSTPONE): Phase.REPORTING,
    (Phase.ABORTING, Event.RELEASE): Phase.RETURNED,
    (Phase.READY, Event.BEGIN): Phase.RUNNING,
    (Phase.READY, Event.POSTPONE): Phase.RETURNED,
    (Phase.READY, Event.INTERRUPT): Phase.REPORTING,
    (Phase.READY, Event.DRAIN): Phase.RETURNED,
    (Phase.READY, Event.RELEASE): Phase.RETURNED,
    (Phase.RUNNING, Event.FINISH): Phase.REPORTING,
    (Phase.RUNNING, Event.INTERRUPT): Phase.REPORTING,
    (Phase.RUNNING, Event.RELEASE): Phase.RETURNED,
    (Phase.REPORTING, Event.REPORTED): Phase.ACKNOWLEDGED,
    (Phase.REPORTING, Event.RELEASE): Phase.RETURNED,
}

UNDECIDED = (Phase.WAITING, Phase.STARTING, Phase.READY, Phase.RUNNING)
