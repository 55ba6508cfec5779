"""From Cloud's answer, or the failure in its place, to the lease's next step. No I/O."""

from __future__ import annotations

import dataclasses
import enum
import math
from typing import Any, Counter, NamedTuple

from .. import backoff
from ..errors import ApiError, ConfigError, ProtocolError
from ..wire._answers import Lease, classify_conflict, credential_of
from ..wire._assumed import is_clouds_refusal
from ..wire._json import counter, need, parse_time
from ._identity import Identity


class Action(enum.Enum):
    HOLD = "hold the step's lease"
    RETRY = "send the same again; a lease that we hold is still ours"
    PENDING = "register again when Cloud says"
    REGISTER = "the lease is lost: register again"
    ROLL = "register under a new id and generation"
    FENCED = "register again on the fenced policy"
    RESET = "stop: only the instance's owner can fix this"
    FAIL = "stop: a setting is wrong"


class Step(NamedTuple):
    action: Action
    cause: Exception | str = ""
    lease: Lease | None = None
    wait: float | None = None  # the seconds that Cloud asked for
    generation: int | None = None  # to roll to, if Cloud named one


# A roll is a new registration id and generation. The first few are tried without a delay, because
# an expired registration and a wrong generation can both come in one start.
_FREE_ROLLS = 3


class Search:
    """The tries at getting one lease. Times are on the steady clock."""

    def __init__(self, fenced_retry: backoff.BackoffPolicy | None, now: float) -> None:
        self.since, self.next_at, self.is_starved = now, -math.inf, False
        self.cause: Exception | str = ""  # why the last one failed
        self._seen = Counter[Action]()
        self._delays = backoff.STARTUP.delays()
        self._fenced_delays = (fenced_retry or backoff.FENCED).delays()

    def plan(self, step: Step, now: float) -> int:
        """Set the moment of the next try. Gives how often this step's action has come."""
        action, self.cause = step.action, step.cause
        self._seen[action] += 1
        is_free_roll = action is Action.ROLL and self._seen[action] <= _FREE_ROLLS
        if action is Action.REGISTER or is_free_roll:
            self.next_at = -math.inf
        elif action is Action.FENCED:
            self.next_at = now + next(self._fenced_delays)
        elif action is Action.PENDING and step.wait is not None:
            self.next_at = now + max(step.wait, 0.05)
        else:
            self.next_at = now + max(next(self._delays), step.wait or 0)
        return self._seen[action]


_FENCED = Step(
    Action.FENCED,
    "fenced by another registration. If no other process serves this instance, restart this one",
)

_HANDOFF = "waiting for a predecessor's lease to end. If it still runs, it must be stopped first"


def after_register(
    answer: Any, identity: Identity, instance_id: str, *, now: float, first: bool
) -> Step:
    """`first` says that no lease has been held yet."""
    if isinstance(answer, ApiError) and answer.status == 409:
        kind, generation = classify_conflict(f"{answer} {answer.body}")
        if kind == "handoff":
            return Step(Action.RETRY, f"{_HANDOFF} ({answer})")
        return Step(Action.ROLL if kind == "roll" else Action.RESET, answer, generation=generation)
    if isinstance(answer, Exception):
        # A bad certificate at the start is a wrong setting. Later it is Cloud's to fix.
        wrong = isinstance(answer, ConfigError) or getattr(answer, "code", None) == "certificate"
        return Step(Action.FAIL, answer) if wrong and first else _retry(answer)
    try:
        status = need(answer, "status", str)
        if status == "pending_activation":
            wait = answer.get("retryAfterMs")
            seconds = min(wait / 1000, 3600) if isinstance(wait, (int, float)) else None
            return Step(Action.PENDING, "waiting for activation", wait=seconds)
        if status == "fenced":
            return _FENCED
        if status != "active":
            raise ProtocolError(f"runtimeRegister: unknown status {status[:40]!r}")
        lease = _granted(answer, identity, instance_id)
        if parse_time(lease.expires_at) <= now:
            return Step(Action.ROLL, "the saved registration has expired")
        return Step(Action.HOLD, lease=lease)
    except ProtocolError as error:
        return _retry(error)


def after_heartbeat(answer: Any, lease: Lease) -> Step:
    refused = isinstance(answer, ApiError) and is_clouds_refusal(answer)
    if refused and 400 <= answer.status < 500 and not answer.transient:
        return Step(Action.REGISTER, answer)
    if isinstance(answer, Exception):
        return _retry(answer)
    try:
        status = need(answer, "status", str)
        if status == "fenced":
            return _FENCED
        if status == "expired":
            return Step(Action.ROLL, "Cloud says that the lease has expired")
        if status != "renewed":
            raise ProtocolError(f"runtimeHeartbeat: unknown status {status[:40]!r}")
        expiry = need(answer, "leaseExpiresAt", str)
        parse_time(expiry)
        renewed = dataclasses.replace(lease, expires_at=expiry, credential=credential_of(answer))
        return Step(Action.HOLD, lease=renewed)
    except ProtocolError as error:
        return _retry(error)


def _retry(error: Exception) -> Step:
    return Step(Action.RETRY, error, wait=getattr(error, "retry_after", None))


def _granted(answer: Any, identity: Identity, instance_id: str) -> Lease:
    interval = answer.get("heartbeatIntervalMs")
    lease = Lease(
        instance_id=need(answer, "instanceId", str),
        handler_identity=identity.handlerIdentity,
        runtime_epoch=counter(answer, "runtimeEpoch"),
        lease_id=need(answer, "leaseId", str),
        journal_store_id=need(answer, "journalStoreId", str),
        journal_generation=counter(answer, "journalGeneration"),
        registration_id=identity.registrationId,
        expires_at=need(answer, "leaseExpiresAt", str),
        heartbeat_interval_ms=interval if isinstance(interval, int) and interval > 0 else 15_000,
        credential=credential_of(answer),
    )
    ours = (instance_id, identity.journalStoreId, identity.journalGeneration)
    if (lease.instance_id, lease.journal_store_id, lease.journal_generation) != ours:
        raise ProtocolError("Cloud granted a lease for another instance, store or generation")
    return lease
