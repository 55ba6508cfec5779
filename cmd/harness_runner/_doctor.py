"""`harness-runner doctor`. It never registers, so it cannot fence a live harness."""

from __future__ import annotations

import argparse
import difflib
import importlib.metadata
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Callable, Iterator, Tuple
from urllib.parse import urlsplit

from beeos import BeeOSError, Transport, _command, gateway, grants, journal, load_key
from beeos._command import settings as _settings
from beeos.errors import ApiError, ConfigError, GrantError

from ._acp import confined
from ._admin import in_base64, other_forms
from ._agent import secret_paths
from ._host import interruptibly
from ._logs import SETTINGS

_Findings = Iterator[Tuple[str, str]]
_CLASH = (
    "the vendor's `beeos` from PyPI is installed too, and this SDK has its import name, so that "
    "client cannot be imported here (the README says how to have both)"
)
_ADVICE = {
    "certificate": "For a private CA set REQUESTS_CA_BUNDLE; also check this machine's date",
    "timeout": "Check the URL, the firewall and HTTPS_PROXY",
}


def main(args: argparse.Namespace) -> int:
    return interruptibly(lambda: _check_all(args))


def _check_all(args: argparse.Namespace) -> int:
    failed = []

    def check(name: str, findings: Callable[[], _Findings]) -> bool:
        try:
            for level, text in findings():
                print(f"{level:4}  {name}: {text}")
            return True
        except BeeOSError as error:
            failed.append(error)
            for line in str(error).splitlines():
                print(f"FAIL  {name}: {line}")
            return False

    check("package", _check_package)
    if check("settings", lambda: _check_settings(_settings.from_environment(args.flags))):
        settings = _settings.resolve(_settings.from_environment(args.flags))
        has_key = check("key", lambda: _check_key(settings.key_file))
        check("state", lambda: _check_state(settings))
        if not args.no_sandbox:
            check("sandbox", lambda: _check_sandbox(settings, is_needed=args.acp is not None))
        if has_key:
            urls = {"gateway": settings.gateway_url, "message": settings.message_url}
            with Transport(
                key=load_key(settings.key_file),
                gateway_url=settings.gateway_url,
                message_url=settings.message_url,
                allow_http=settings.allow_http,
            ) as transport:
                reached = check("gateway", lambda: _reach(transport, "gateway", urls["gateway"]))
                check("message service", lambda: _check_message_service(transport, urls["message"]))
                if reached:
                    check("clock", lambda: _check_clock(transport))
                    check("signature", lambda: _check_signature(transport))
                    if settings.grants != "off":
                        check("grant keys", lambda: _check_grant_keys(transport))
    if failed:
        print(f"harness-runner: {len(failed)} of the checks failed", file=sys.stderr)
    return 2 if any(isinstance(error, ConfigError) for error in failed) else int(bool(failed))


def _check_package() -> _Findings:
    """Had it replaced ours, the command would not have started."""
    if any(importlib.metadata.distributions(name="beeos")):
        yield "warn", _CLASH


def _check_settings(given: dict[str, object]) -> _Findings:
    settings = _settings.resolve(given)
    yield "ok", f"instance {settings.instance_id}"
    if not settings.agent_name:
        yield "ok", "no agent is declared here; if nobody can address yours, set --agent-name"
    if sys.platform == "win32":
        yield "ok", _command.POSIX_ONLY
    for url in (settings.gateway_url, settings.message_url):
        try:
            _command.check_encrypted(url)
        except ConfigError:
            if not settings.allow_http:
                raise
            yield "warn", f"{url} is plain http, so credentials travel in the clear"
    names = (*_settings.FIELDS, *(row[0] for row in SETTINGS))
    known = [variable for name in names for variable in _settings.variables(name)]
    for name in sorted(set(os.environ) - set(known)):
        for meant in difflib.get_close_matches(name.upper(), known, 1, cutoff=0.9):
            yield "warn", f"{name} is not read; did you mean {meant}?"


def _check_key(path: Path) -> _Findings:
    key = load_key(path)
    for form in (f"public key {in_base64(key)}", *other_forms(key)):
        yield "ok", form
    if os.name == "posix" and path.stat().st_mode & 0o007:
        yield "warn", f"other users can read it; run chmod 600 {path}"


def _check_state(settings: _settings.Settings) -> _Findings:
    folder = settings.state_dir
    identity = _command.load_identity(folder)
    known = f"generation {identity.journalGeneration}" if identity else "no identity yet"
    if settings.journal == "memory":
        yield "warn", "the journal is in memory, so a restart may run a handler again"
        return
    if settings.has_default_folder:
        _command.check_default_folder(folder)
    nearest = next(place for place in (folder, *folder.parents) if os.path.exists(place))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise BeeOSError(f"{folder} cannot be written; choose another with --state-dir")
    yield "ok", f"{folder}, {known}"
    if _command.holder(folder) is not None:
        yield "ok", "a harness is running on it"
    states = Counter(entry.state for entry in journal.unsettled(folder))
    if states["refused"] or states["abandoned"]:
        counts = f"{states['refused']} refused and {states['abandoned']} abandoned operations"
        yield "warn", f"the journal keeps {counts}; beeos.journal.unsettled() lists them"


def _check_sandbox(settings: _settings.Settings, *, is_needed: bool) -> _Findings:
    try:
        confined([], secret_paths(settings), Path.cwd())
        yield "ok", "the key and the state folder can be hidden from an --acp agent"
    except ConfigError as error:
        if is_needed:
            raise
        yield "warn", f"only for `run --acp`, which would refuse: {error}"


def _reach(transport: Transport, service: str, url: str) -> _Findings:
    origin = "://".join(urlsplit(url)[:2])
    try:
        _command.reach(transport, service)
    except ConfigError:
        raise
    except BeeOSError as error:
        advice = _ADVICE.get(str(error.code), "Check the URL, DNS and HTTPS_PROXY")
        raise BeeOSError(f"{error}. {advice}") from None
    yield "ok", f"{origin} answers" + (", with a good certificate" if "https" in origin[:5] else "")


def _check_message_service(transport: Transport, url: str) -> _Findings:
    yield from _reach(transport, "message", url)
    try:
        _command.read_without_lease(transport)
    except ApiError as error:
        if error.status in (404, 405):
            raise BeeOSError(f"{error}. Is this the Message Service's URL?") from None


def _check_clock(transport: Transport) -> _Findings:
    offset = _command.reach(transport, "gateway")
    if abs(offset) > 30:
        yield "warn", f"{abs(offset):.0f} s from Cloud's. The harness corrects for it; set up NTP"
    else:
        yield "ok", "agrees with Cloud's"


def _check_signature(transport: Transport) -> _Findings:
    try:
        gateway.Client(transport).files.list()
        yield "ok", "the gateway accepts this key"
    except ApiError as error:
        if error.status == 401 or 300 <= (error.status or 0) < 400:
            raise BeeOSError(
                f"{error}. Check the URL, and that this key is bound in Cloud"
            ) from None
        yield "warn", f"could not be checked ({error}). Is this the Agent Gateway's URL?"


def _check_grant_keys(transport: Transport) -> _Findings:
    try:
        yield "ok", f"Cloud publishes {len(grants.Verifier(transport).grant_keys.fingerprints())}"
    except GrantError as error:
        advice = "Work that comes with a grant would fail; --grants off skips that check"
        raise BeeOSError(f"{error}. {advice}") from None
