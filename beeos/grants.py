"""Verifying execution grants and boundary assertions. Any thread may verify."""

from __future__ import annotations

import logging
import math
import threading
from typing import Any, NamedTuple, cast

from . import backoff
from ._net.http import Http, Transport, api_error
from ._runtime import Face, core_of
from ._runtime.host import steady
from .backoff import persistent_for
from .errors import BeeOSError, Cancelled, ConfigError, GrantError
from .wire import _grants as rules
from .wire._answers import Lease
from .wire._assumed import record_of
from .wire._grants import MAX_LIFETIME, Kind, RsaKey, usable_keys
from .wire._json import as_object, need
from .wire._routes import split_url
from .wire._signing import sha256
from .wire._types import Fence, KeyFingerprints, KeySetProvenance, Target, VerifiedToken

__all__ = ["KeySet", "Verifier"]

log = logging.getLogger("beeos.grants")

_GRANT_KEYS_PATH = "/.well-known/runtime-execution-grant-jwks.json"


class Verifier:
    """Raises GrantError, which is `transient` when only the keys are missing.

    A bad signature, issuer or audience and a claim that differs are always refused. Expiry and
    absent claims are refused when `strict`; otherwise each kind is logged once.
    """

    def __init__(
        self, transport: Transport, *, strict: bool = True, boundary_keys_url: str | None = None
    ) -> None:
        self._clock, self._strict = core_of(transport).clock, strict
        self._warned: set[str] = set()
        url = "".join(core_of(transport).services["gateway"]) + _GRANT_KEYS_PATH
        self.grant_keys = KeySet(transport, url, rules.GRANT)
        self.boundary_keys = (
            KeySet(transport, boundary_keys_url, rules.BOUNDARY) if boundary_keys_url else None
        )

    def verify_grant(
        self, grant: str, message: Any, lease: Lease, *, target: Target | None = None
    ) -> VerifiedToken:
        """Check a grant against a delivery's `message`, our lease and an expected target."""
        verified, lapses = self._verify(grant, self.grant_keys)
        claims, record = verified["claims"], record_of(message)
        lapses += rules.check_grant(claims, record, lease.handler_identity, lease.instance_id)
        if target:
            lapses += rules.check_target(claims, target)
        self._judge(lapses)
        return verified

    def verify_boundary(self, assertion: str, grant: VerifiedToken, fence: Fence) -> VerifiedToken:
        """Check a boundary assertion against its verified grant and the claim's fence."""
        if self.boundary_keys is None:
            raise ConfigError("verifying a boundary assertion needs boundary_keys_url")
        verified, lapses = self._verify(assertion, self.boundary_keys)
        claims = verified["claims"]
        self._judge(
            lapses + rules.check_boundary(claims, grant["claims"], grant["compactHash"], fence)
        )
        return verified

    def _verify(self, compact: str, keys: KeySet) -> tuple[VerifiedToken, list[str]]:
        token = rules.parse_token(compact)
        kid, cache = token.header["kid"], core_of(keys)
        key = cache.cached(kid) or cache.key(kid)
        self._check_sets_apart()
        if not key.verifies(token.signed, token.signature):
            raise GrantError("its signature does not hold")
        lapses = rules.check_envelope(token.claims, cache.kind, self._clock.now())
        digest = sha256(compact.encode())
        return {"header": token.header, "claims": token.claims, "compactHash": digest}, lapses

    def _check_sets_apart(self) -> None:
        if self.boundary_keys:
            ours, theirs = core_of(self.grant_keys).current(), core_of(self.boundary_keys).current()
            if {key.n for key in ours.keys.values()} & {key.n for key in theirs.keys.values()}:
                raise GrantError("the grant and boundary key sets share key material")
            if ours.provenance["etag"] == theirs.provenance["etag"] != "":
                raise GrantError("the grant and boundary key sets have the same ETag")

    def _judge(self, lapses: list[str]) -> None:
        """A lapse is an expiry or an absent claim, which only a strict verifier refuses."""
        if lapses and self._strict:
            raise GrantError("; ".join(dict.fromkeys(lapses)))
        for lapse in lapses:
            if lapse not in self._warned:
                self._warned.add(lapse)
                log.warning("accepting a grant although %s (logged once)", lapse)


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
    """The public keys that Cloud signs grants with, fetched when needed and cached.

    Any thread may ask. `_lock` guards the cached set and the records of the last failure and the
    last unknown key id. It is held through a fetch, so that one thread fetches while the others
    wait. `cached` takes no lock, because the set is replaced whole.
    """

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
