"""RFC 3339 timestamps, to and from Unix seconds."""

from __future__ import annotations

import re
from datetime import datetime, timezone

from ..errors import ProtocolError

_RFC3339 = re.compile(r"(\d{4}-\d\d-\d\d)[Tt ](\d\d:\d\d:\d\d)(\.\d+)?(?:[Zz]|([+-]\d\d:\d\d))")


def format_time(seconds: float) -> str:
    moment = datetime.fromtimestamp(seconds, timezone.utc)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def parse_time(text: object) -> float:
    # Before 3.11, fromisoformat takes neither "Z" nor nine fractional digits.
    found = _RFC3339.fullmatch(str(text))
    if found:
        day, clock, fraction, zone = found.groups()
        try:
            whole = datetime.fromisoformat(f"{day}T{clock}{zone or '+00:00'}")
            return whole.timestamp() + float(fraction or 0)
        except ValueError:
            pass
    raise ProtocolError(f"{str(text)[:40]!r} is not an RFC 3339 timestamp")


def unix_seconds(expiry: float) -> float:
    """A token's expiry, which comes in seconds or in milliseconds."""
    return expiry / 1000 if expiry >= 10**12 else expiry
