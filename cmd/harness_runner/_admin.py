"""The operator's small commands: `status`, `dismiss`, `send` and `keygen`."""

from __future__ import annotations

import argparse
import base64
import contextlib
import hashlib
import json
import sys
import textwrap
from typing import Any

import beeos
from beeos import BeeOSError, Key, _command, journal
from beeos.errors import ConfigError

from ._escapes import clipped, printable


def show_status(args: argparse.Namespace) -> int:
    folder = _command.settings.folder_of(args.flags)
    pid, identity = _command.holder(folder), _command.load_identity(folder)
    status: dict[str, Any] = {"state_dir": str(folder), "live": pid is not None, "pid": pid or None}
    status.update(generation=identity and identity.journalGeneration, lease=None, stats=None)
    status["operations"] = None
    if status["live"]:
        with contextlib.suppress(BeeOSError):
            status.update(_command.ask(folder, {"do": "status", "stacks": args.stacks}, 5))
    if args.stacks and status["operations"] is None:
        print("--stacks needs a live harness that runs with --relay", file=sys.stderr)
        if sys.platform == "win32":
            print(_command.POSIX_ONLY, file=sys.stderr)
    shown = ("operation_id", "method", "state", "tries", "note")
    status["unsettled"] = [{k: getattr(e, k) for k in shown} for e in journal.unsettled(folder)]
    print(json.dumps(status) if args.json else printable(_text(status)))
    return 0


def dismiss(args: argparse.Namespace) -> int:
    folder = _command.settings.folder_of(args.flags)
    states = {entry.operation_id: entry.state for entry in journal.unsettled(folder)}
    typed = args.operation
    # `status` shows an id in quotes, which may have been copied with it.
    name = typed if typed in states else typed.strip().strip("'\"")
    if name not in states:
        raise BeeOSError(f"no operation {name!r} is unsettled in {folder}; see `status`")
    _command.dismiss(folder, name)
    print(printable(f"dismissed {name!r} ({states[name]})"))
    return 0


def send(args: argparse.Namespace) -> int:
    _command.require_posix()  # before it asks for a setting or waits for stdin
    try:
        data = sys.stdin.buffer.read() if args.text == "-" else args.text.encode()
        text = data.decode("utf-8-sig")
    except UnicodeError:
        raise ConfigError("nothing was sent, as the text is not UTF-8; convert it first") from None
    folder = _command.settings.folder_of(args.flags)
    print(beeos.send(args.conversation.strip(), text, id=args.id, state_dir=folder)["id"])
    return 0


def keygen(args: argparse.Namespace) -> int:
    named = args.path or args.key_file or _command.settings.from_variables("key_file")
    path = named or _command.settings.DEFAULT_KEY_FILE
    key = beeos.keygen(path)
    print(f"wrote {path}. To bind an instance, Cloud may ask for its public key:", file=sys.stderr)
    print(in_base64(key), flush=True)  # alone on stdout, for scripts
    print(*other_forms(key), sep="\n", file=sys.stderr)
    return 0


def _text(status: dict[str, Any]) -> str:
    holder = f"process {status['pid']}" if status["pid"] else "a harness"
    lease = "unknown; only a live harness with --relay can be asked"
    if status["lease"]:
        lease = "epoch {epoch}, until {expires_at}".format(**status["lease"])
    elif status["stats"]:
        lease = "none at the moment"
    lines = [f"folder: {status['state_dir']}", f"held by: {holder if status['live'] else 'nobody'}"]
    lines.append(f"lease: {lease}")
    if "missing" in (status["stats"] or {}):  # a harness of an earlier release does not say
        missing = [name for name, is_missing in status["stats"]["missing"].items() if is_missing]
        lines.append(f"missing: {', '.join(missing) or 'nothing'}")
    if status["operations"] is not None:
        lines.append(f"in hand: {len(status['operations'])}")
        for each in status["operations"]:
            line = (
                "  {phase} {age_seconds:.1f} s {method!r} {operation_id!r} in {conversation_id!r}"
            )
            lines.append(line.format(**each))
            lines += textwrap.indent(each["stack"] or "", "  ").splitlines()
    lines.append(f"unsettled: {len(status['unsettled'])}")
    for entry in status["unsettled"]:
        line = "  {state} {method} {operation_id!r} ".format(**entry)
        lines.append((line + clipped(entry["note"] or "", 200)).rstrip())
    return "\n".join(lines)


# A public key, in the forms that binding an instance may ask for.


_DER_PREFIX = bytes.fromhex("302a300506032b6570032100")  # RFC 8410's SubjectPublicKeyInfo


def in_base64(key: Key) -> str:
    return base64.b64encode(key.public_key).decode()


def other_forms(key: Key) -> list[str]:
    fingerprint = hashlib.sha256(key.public_key).hexdigest()
    return [
        f"in DER form {base64.b64encode(_DER_PREFIX + key.public_key).decode()}",
        f"fingerprint {fingerprint} (its first 16 characters: {fingerprint[:16]})",
    ]
