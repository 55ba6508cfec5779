"""The MCP server as the agent sees it: a process that hands each request to the runner.

It runs in the sandbox, once for each session, so it imports only the standard library.
"""

from __future__ import annotations

import json
import socket
import sys
import threading
from pathlib import Path
from typing import Any

_TIMEOUT = 3700.0  # the runner's own limits come first


def main(ticket_file: str, place: str) -> None:
    ticket, writing = json.loads(Path(ticket_file).read_bytes()), threading.Lock()

    def relay(line: bytes, name: Any) -> None:
        try:
            with socket.create_connection(("127.0.0.1", ticket["port"]), _TIMEOUT) as runner:
                runner.sendall(f"{ticket['secret']}{place}\n".encode() + line + b"\n")
                with runner.makefile("rb") as answers:
                    answer = answers.readline()
        except OSError:
            answer = b""
        if not answer.endswith(b"\n"):
            error = {"code": -32603, "message": "The runner is busy, or the request is too large."}
            answer = json.dumps({"jsonrpc": "2.0", "id": name, "error": error}).encode() + b"\n"
        with writing:
            sys.stdout.buffer.write(answer)
            sys.stdout.buffer.flush()

    for line in sys.stdin.buffer:
        try:
            message = json.loads(line)
        except ValueError:
            continue
        if isinstance(message, dict) and message.keys() >= {"id", "method"}:
            threading.Thread(target=relay, args=(line.strip(), message["id"])).start()
