"""A reply's phases, and what each event does in each. No I/O and no lock.

A reply is open, then sealed, then ended. While it is open, sender threads bring Cloud's copy up
to date, one patch at a time. Sealing decides its ending and refuses further writes. The thread
that then delivers it sends the rest. Only the thread whose event led to SENDING or ENDING may
talk to Cloud, so two patches are never in flight together.

A pair that is absent changes nothing.
"""

from __future__ import annotations

import enum


class Phase(enum.Enum):
    IDLE = "open, and Cloud has all that was written"
    WAITING = "open, and what is new waits for its turn with a sender"
    SENDING = "open, and a sender has a patch in flight"
    RETRYING = "open, and a patch that failed waits for its next try"
    MUTED = "open, but its conversation is being cleared, so Cloud takes only the ending"
    BROKEN = "the sender gave up, and writes raise its error; the ending may still pass"
    SEALING = "its ending is decided, and a sender still has a patch in flight"
    SEALED = "its ending is decided, and nobody is sending it"
    ENDING = "one thread is sending the rest and the ending"
    ENDED = "Cloud has an ending, ours or not, or will take none"


class Event(enum.Enum):
    WRITE = "there is something to send"
    TAKE = "a sender takes it"
    SENT = "the sender is done with one patch"
    RETRY = "the patch failed, in a way that may pass"
    MUTE = "Cloud says that a clear is in progress"
    BREAK = "the sender gives up"
    SEAL = "its ending is decided"
    DELIVER = "a thread sets out to send the ending"
    POSTPONE = "that thread failed, in a way that may pass"
    END = "Cloud takes nothing more"


NEXT = {
    (Phase.IDLE, Event.WRITE): Phase.WAITING,
    (Phase.IDLE, Event.SEAL): Phase.SEALED,
    (Phase.WAITING, Event.TAKE): Phase.SENDING,
    (Phase.WAITING, Event.SEAL): Phase.SEALED,
    (Phase.SENDING, Event.SENT): Phase.IDLE,
    (Phase.SENDING, Event.RETRY): Phase.RETRYING,
    (Phase.SENDING, Event.MUTE): Phase.MUTED,
    (Phase.SENDING, Event.BREAK): Phase.BROKEN,
    (Phase.SENDING, Event.SEAL): Phase.SEALING,
    (Phase.SENDING, Event.END): Phase.ENDED,
    (Phase.RETRYING, Event.TAKE): Phase.SENDING,
    (Phase.RETRYING, Event.BREAK): Phase.BROKEN,
    (Phase.RETRYING, Event.SEAL): Phase.SEALED,
    (Phase.MUTED, Event.SEAL): Phase.SEALED,
    (Phase.BROKEN, Event.SEAL): Phase.SEALED,
    (Phase.SEALING, Event.SENT): Phase.SEALED,
    (Phase.SEALING, Event.RETRY): Phase.SEALED,
    (Phase.SEALING, Event.MUTE): Phase.SEALED,
    (Phase.SEALING, Event.BREAK): Phase.SEALED,
    (Phase.SEALING, Event.END): Phase.ENDED,
    (Phase.SEALED, Event.DELIVER): Phase.ENDING,
    (Phase.ENDING, Event.POSTPONE): Phase.SEALED,
    (Phase.ENDING, Event.END): Phase.ENDED,
}

# More is on its way to Cloud: `flush` waits in these, and so does a `write` to a full buffer.
STREAMING = (Phase.WAITING, Phase.SENDING, Phase.RETRYING)
# Another thread is talking to Cloud, so the ending must wait for it.
IN_FLIGHT = (Phase.SEALING, Phase.ENDING)
