"""The public keys that Cloud signs grants with, fetched when needed and cached.

Any thread may ask. `_lock` guards the cached set and the records of the last failure and the last
unknown key id. It is held through a fetch, so that one thread fetches while the others wait.
`cached` takes no lock, because the set is replaced whole.
"""

from __future__ import annotations

import math
import threading
from typing import NamedTuple, cast

from .. import backoff
from .._net.http import Http
from .._net.response import api_error
from .._net.scope import persistent_for
from .._net.transport import Transport
from .._runtime.clock import steady
from .._runtime.face import Face, core_of
from ..errors import BeeOSError, Cancelled, GrantError
from ..wire._assumed_grants import MAX_LIFETIME, Kind
from ..wire._json import as_object, need
from ..wire._jwt import RsaKey, usable_keys
from ..wire._routes import split_url
from ..wire._types import KeyFingerprints, KeySetProvenance

_MAX_AGE = 300.0
_REFRESH_GAP = 10.0  # between fetches for an unknown kid
_FAILURE_GAP = 2.0  # a batch of deliveries waits for one failed fetch, not for one each
_ACCEPT = {"Accept": "application/json"}
_TIMEOUT = 5.0
_RETRY = persistent_for(2)  # short, because deliveries wait for the keys


class _Fetched(NamedTuple):
    keys: dict[str, RsaKey]
    provenance: KeySetProvenance
    at: float


class KeySet(Face["KeyCache"]):
    """A `Verifier` makes these. Their calls wait for a fetch if the cached keys are too old."""

    def __init__(self, transport: Transport, url: str, kind: Kind) -> None:
        self._core = KeyCache(core_of(transport), url, kind)

    def provenance(self) -> KeySetProvenance:
        """Where the keys came from, and what they are declared to be for."""
        return self._core.current().provenance

    def fingerprints(self) -> dict[str, KeyFingerprints]:
        """Of each usable key, by kid."""
        return {kid: key.fingerprints() for kid, key in self._core.current().keys.items()}


class KeyCache:
    def __init__(self, http: Http, url: str, kind: Kind) -> None:
        self._http, self._url, self.kind = http, url, kind
        self._origin, self._target = split_url(url)
        self._lock = threading.Lock()
        self._fetched: _Fetched | None = None
        self._failure, self._failed_at = "", -math.inf
        self._missing_kid, self._missed_at = "", -math.inf

    def cached(self, kid: str) -> RsaKey | None:
        """The key, if it can be had without waiting."""
        fetched = self._fetched
        return fetched.keys.get(kid) if fetched and steady() - fetched.at <= _MAX_AGE else None

    def current(self) -> _Fetched:
        with self._lock:
            if self._fetched is None or steady() - self._fetched.at > _MAX_AGE:
                return self._refresh()
            return self._fetched

    def key(self, kid: str) -> RsaKey:
        """The key with this id. An unknown id causes a new fetch, at most every ten seconds."""
        asked = steady()
        fetched = self.current()
        if kid not in fetched.keys:
            with self._lock:
                fetched = self._fetched or fetched
                if fetched.at < asked and steady() - self._missed_at >= _REFRESH_GAP:
                    fetched = self._refresh()
                    self._missing_kid, self._missed_at = kid, steady()
                elif fetched.at < asked and kid != self._missing_kid and kid not in fetched.keys:
                    # It may be a key newer than our copy, so this is no verdict on the token.
                    raise GrantError("its key is unknown until the next refresh", transient=True)
        if kid not in fetched.keys:
            raise GrantError("its kid names no usable key of the key set")
        return fetched.keys[kid]

    def _refresh(self) -> _Fetched:
        if steady() - self._failed_at >= _FAILURE_GAP:
            try:
                self._fetched = backoff.retry(self._fetch, _RETRY, stop=self._http.closing)
                return self._fetched
            except BeeOSError as error:
                self._failure = str(error)
                self._failed_at = -math.inf if isinstance(error, Cancelled) else steady()
        raise GrantError(f"the key set {self._url} cannot be used: {self._failure}", transient=True)

    def _fetch(self) -> _Fetched:
        response = self._http.send(
            "GET", "GET", self._origin, self._target, _ACCEPT, None, timeout=_TIMEOUT, stop=None
        )
        if response.status != 200:
            raise api_error("GET", response, [], self._http.clock.now())
        document, etag = as_object(response.json()), response.headers.get("ETag", "")
        declared = {**self.kind._asdict(), "maxClaimTtlSeconds": MAX_LIFETIME}
        for name, value in declared.items():
            if document.get(name) != value:
                raise GrantError(f"its {name} is not {value}")
        provenance = cast(KeySetProvenance, {"sourceUrl": self._url, "etag": etag, **declared})
        return _Fetched(usable_keys(need(document, "keys", list)), provenance, steady())
