"""/healthz, /readyz and /metrics."""

from __future__ import annotations

import socket
from http.server import BaseHTTPRequestHandler
from typing import Any, Callable

from .._net.exchange import Exchange, TimedReader
from .._net.server import Server
from ..errors import ConfigError

_PATIENCE = 1.0  # for a whole request, so that slow clients cannot hold up a probe for long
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


class HealthServer(Server):
    def __init__(self, host: str, port: int, stats: Callable[[], dict[str, Any]]) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family)
        except OSError as error:
            raise ConfigError(f"the health port {host}:{port} cannot be used: {error}") from None
        self.address = listener.getsockname()[:2]
        super().__init__("health", listener, lambda client: _Probes(client, ("", 0), stats), 4)  # type: ignore[arg-type]


class _Probes(BaseHTTPRequestHandler):
    timeout = _PATIENCE
    server: Any  # in a server's place, the function that gives the numbers

    def setup(self) -> None:
        super().setup()
        self.rfile.close()
        self.rfile = TimedReader(self.connection, Exchange(_PATIENCE)).makefile("rb")

    def log_message(self, *_: Any) -> None:
        pass

    def do_GET(self) -> None:
        path, stats = self.path.partition("?")[0].rstrip("/"), self.server()
        name = {"/healthz": "healthy", "/readyz": "ready"}.get(path)
        if path == "/metrics":
            status, text = 200, metrics(stats)
        elif name is None:
            status, text = 404, "try /healthz, /readyz or /metrics\n"
        else:
            status, text = (200, "ok\n") if stats[name] else (503, f"not {name}\n")
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode() if self.command != "HEAD" else b"")

    do_HEAD = do_OPTIONS = do_POST = do_GET  # load balancers probe with any of them
