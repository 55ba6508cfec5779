"""Keeping secrets out of reprs, error texts, the wire trace and the journal."""

from __future__ import annotations

import re
from typing import Any, Dict, Iterable

_HIDDEN = "[hidden]"
_SECRET_NAME = re.compile(
    r"credential|(?<!fencing)token$|grant$|assertion$|signature$|secret|password|authorization"
    r"|cookie|(private|delivery|api)[-_]?key|^env$|^required_headers$",
    re.IGNORECASE,
)
# A JWT, or the query of a URL, which is where a presigned one keeps its signature.
_SECRET_TEXT = re.compile(r"(?<![\w-])eyJ[\w-]+\.[\w-]+\.[\w-]*|(://[^\s\"?]{1,2048}\?)[^\s\"]+")


class Secretive(Dict[str, Any]):
    """A dict whose repr leaves out its secrets."""

    def __repr__(self) -> str:
        return repr(redact(self))


def redact(value: Any, depth: int = 32) -> Any:
    if isinstance(value, str):
        return scrub(value)
    if not isinstance(value, (dict, list)):
        return value
    if not depth:
        return "..."
    if isinstance(value, list):
        return [redact(item, depth - 1) for item in value]
    return {
        name: _HIDDEN if _SECRET_NAME.search(str(name)) else redact(item, depth - 1)
        for name, item in value.items()
    }


def scrub(text: str, secrets: Iterable[str] = ()) -> str:
    for secret in filter(None, secrets):
        text = text.replace(secret, _HIDDEN)
    return _SECRET_TEXT.sub(lambda found: (found[1] or "") + _HIDDEN, text)


def secrets_in(headers: dict[str, str]) -> list[str]:
    """The secret values among a request's headers, in case the answer repeats them."""
    values = (value for name, value in headers.items() if _SECRET_NAME.search(name))
    return [value.split()[-1] for value in values if value.strip()]
