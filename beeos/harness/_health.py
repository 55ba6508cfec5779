"""/healthz, /readyz and /metrics, on one thread that sleeps until a request comes."""

from __future__ import annotations

import contextlib
import socket
import time
from typing import Any, Callable

from .._threads import join, spawn
from ..errors import ConfigError

_PATIENCE = 1.0  # for a whole request, so that one slow client cannot hold up a probe for long
_METRICS = {
    "healthy": ("gauge", "1 unless a fatal error came or stuck handlers hold every worker"),
    "ready": ("gauge", "1 while the harness holds a lease and takes work"),
    "lease_epoch": ("gauge", "The epoch of the lease, or 0"),
    "leases_total": ("counter", "Leases acquired"),
    "operations_held": ("gauge", "Operations that are running or waiting for a worker"),
    "handlers_running": ("gauge", "Handlers running"),
    "handlers_stuck": ("gauge", "Handlers still running after their cancel's grace"),
    "operations_total": ("counter", "Operations ended, by outcome"),
    "sockets_connected": ("gauge", "1 for each socket that is connected"),
    "clock_offset_seconds": ("gauge", "Cloud's clock minus this machine's"),
}
_LABELS = {"operations_total": "outcome", "sockets_connected": "socket"}


def metrics(stats: dict[str, Any]) -> str:
    lines = []
    for name, value in stats.items():
        kind, help = _METRICS[name]
        lines += [f"# HELP beeos_{name} {help}", f"# TYPE beeos_{name} {kind}"]
        if isinstance(value, dict):
            lines += [f'beeos_{name}{{{_LABELS[name]}="{k}"}} {+v}' for k, v in value.items()]
        else:
            lines.append(f"beeos_{name} {+value}")
    return "\n".join(lines) + "\n"


class HealthServer:
    def __init__(self, host: str, port: int, stats: Callable[[], dict[str, Any]]) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._listener = socket.create_server((host, port), family=family)
        except OSError as error:
            raise ConfigError(f"the health port {host}:{port} cannot be used: {error}") from None
        self.address = self._listener.getsockname()[:2]
        self._stats, self._closed = stats, False
        self._thread = spawn("health", self._serve)

    def close(self) -> None:
        self._closed = True
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.address[0], self.address[0])
        with contextlib.suppress(OSError):
            socket.create_connection((host, self.address[1]), 1).close()  # wakes accept()
        join(self._thread, 2)
        self._listener.close()

    def _serve(self) -> None:
        while not self._closed:
            with contextlib.suppress(OSError, ValueError), self._listener.accept()[0] as client:
                head, deadline = b"", time.monotonic() + _PATIENCE
                while b"\r\n\r\n" not in head and len(head) < 8_192:
                    client.settimeout(deadline - time.monotonic())
                    head += client.recv(8_192) or b"\r\n\r\n"
                method, path = head.split()[:2]
                status, body = self._answer(path.decode().partition("?")[0].rstrip("/"))
                client.sendall(
                    f"HTTP/1.0 {status}\r\nContent-Type: text/plain; version=0.0.4\r\n"
                    f"Content-Length: {len(body)}\r\n\r\n{body * (method != b'HEAD')}".encode()
                )

    def _answer(self, path: str) -> tuple[str, str]:
        if path == "/metrics":
            return "200 OK", metrics(self._stats())
        name = {"/healthz": "healthy", "/readyz": "ready"}.get(path)
        if name is None:
            return "404 Not Found", "try /healthz, /readyz or /metrics\n"
        return ("200 OK", "ok\n") if self._stats()[name] else ("503 Unavailable", f"not {name}\n")
