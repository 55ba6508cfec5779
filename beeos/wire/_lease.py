"""The lease, and the answers that grant, renew or refuse one."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import ProtocolError
from ._json import need

CONTRACT_REVISION = "2026-07-14.3"
MANIFEST_DIGEST = "d5db2c5e7c78cee73e5672a3c18a8e56179b28888f6fbb660d98ec021ca9de9b"


@dataclass(frozen=True)
class Lease:
    """A snapshot of the lease. Two are equal when they are the same lease, renewed or not."""

    instance_id: str
    handler_identity: str
    runtime_epoch: str
    lease_id: str
    journal_store_id: str
    journal_generation: str
    registration_id: str = field(compare=False)
    expires_at: str = field(compare=False)
    heartbeat_interval_ms: int = field(compare=False)
    credential: str = field(compare=False, repr=False)


class Conflict(NamedTuple):
    kind: str  # "owner_reset", "roll" or "handoff"
    generation: int | None = None  # to roll to, where Cloud names one


def credential_of(answer: Any) -> str:
    credential = need(answer, "runtimeLeaseCredential", str)
    if not re.fullmatch(r"[!-~]+", credential):
        raise ProtocolError("the lease credential holds characters that a header cannot carry")
    return credential


def classify_conflict(text: str) -> Conflict:
    """Tell a registration's 409s apart. They differ only in their wording."""
    text = text.lower()
    if "journal store change requires owner reset authorization" in text:
        return Conflict("owner_reset")
    if re.search(r"registration[_ ]id intent conflict", text):
        return Conflict("roll")
    if "journal generation must advance exactly once" in text:
        for name, step in (("expected", 0), ("current", 1)):
            found = re.search(name + r"=(\d{1,20})", text)
            if found:
                return Conflict("roll", int(found[1]) + step)
        return Conflict("roll")
    return Conflict("handoff")
