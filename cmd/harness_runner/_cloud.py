"""`harness-runner cloud`: the local cloud alone."""

from __future__ import annotations

import argparse
import json
import shlex
import signal
import sys
import time

from beeos import _command
from beeos.errors import ConfigError
from beeos_localcloud import LocalCloud


def main(args: argparse.Namespace) -> int:
    if not 1 <= args.lease_ttl <= 86_400:
        raise ConfigError("--lease-ttl must be a number of seconds from 1 to 86400")
    signals: list[int] = []
    for number in _command.stop_signals():
        signal.signal(number, lambda received, _: signals.append(received))
    cloud = LocalCloud(port=args.port, lease_ttl=args.lease_ttl)
    try:
        cloud.start()
    except (OSError, OverflowError) as error:
        raise ConfigError(f"--port {args.port} cannot be used: {error}") from None
    try:
        exports = (f"export {k}={shlex.quote(v)}" for k, v in cloud.environment.items())
        print(json.dumps(cloud.environment) if args.json else "\n".join(exports), flush=True)
        print(
            "# A local stand-in for Cloud. Make a key, run a harness, and prompt it:\n"
            f"""# curl -d '{{"text": "hello"}}' {cloud.gateway_url}/local/call""",
            file=sys.stderr,
        )
        while not signals:
            time.sleep(0.1)
    finally:
        cloud.stop()
    return 0
