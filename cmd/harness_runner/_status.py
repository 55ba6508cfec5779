"""`harness-runner status`. It only reads."""

from __future__ import annotations

import argparse
import contextlib
import json
from typing import Any

from beeos import BeeOSError, _command, journal


def main(args: argparse.Namespace) -> int:
    folder = _command.settings.folder_of(args.flags)
    pid, identity = _command.holder(folder), _command.load_identity(folder)
    status: dict[str, Any] = {"state_dir": str(folder), "live": pid is not None, "pid": pid or None}
    status.update(generation=identity and identity.journalGeneration, lease=None, stats=None)
    if status["live"]:
        with contextlib.suppress(BeeOSError):
            status.update(_command.ask(folder, {"do": "status"}, 5))
    shown = ("operation_id", "method", "state", "tries", "note")
    status["unsettled"] = [{k: getattr(e, k) for k in shown} for e in journal.unsettled(folder)]
    print(json.dumps(status) if args.json else _text(status))
    return 0


def _text(status: dict[str, Any]) -> str:
    holder = f"process {status['pid']}" if status["pid"] else "a harness"
    lease = "unknown; only a live harness with --relay can be asked"
    if status["lease"]:
        lease = "epoch {epoch}, until {expires_at}".format(**status["lease"])
    elif status["stats"]:
        lease = "none at the moment"
    lines = [f"folder: {status['state_dir']}", f"held by: {holder if status['live'] else 'nobody'}"]
    lines += [f"lease: {lease}", f"unsettled: {len(status['unsettled'])}"]
    for entry in status["unsettled"]:
        line = "  {state} {method} {operation_id!r} ".format(**entry) + (entry["note"] or "")[:200]
        lines.append(line.rstrip())
    return "\n".join(lines)
