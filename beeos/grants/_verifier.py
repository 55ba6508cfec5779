"""Signatures and bindings, put together. Any thread may verify."""

from __future__ import annotations

import logging
from typing import Any

from .._net.transport import Transport
from .._runtime.face import core_of
from ..errors import ConfigError, GrantError
from ..wire import _assumed_grants as rules
from ..wire import _jwt
from ..wire._assumed import record_of
from ..wire._lease import Lease
from ..wire._signing import sha256
from ..wire._types import Fence, Target, VerifiedToken
from ._keyset import KeySet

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
        token = _jwt.parse(compact)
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
