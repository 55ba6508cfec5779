"""Serving /healthz, /readyz and /metrics to probes and to Prometheus.

Requests are answered on the server's own threads. Each reads one snapshot of `stats()` and shares
nothing, so there is no lock here.
"""

from __future__ import annotations

import itertools
import socket
from http.server import BaseHTTPRequestHandler
from typing import Any, Callable

from .._net.exchange import Exchange, TimedReader
from .._net.server import Server
from ..errors import ConfigError
from ._services import BOUNDS, Timings

_REQUEST_TIMEOUT = 1.0  # short, so that slow clients cannot hold up a probe for long
_THREADS = 64  # started on demand, so that a few silent clients keep no probe waiting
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
    "missing": ("gauge", "1 for each thing that the harness needs and is still trying for"),
    "clock_offset_seconds": ("gauge", "Cloud's clock minus this machine's"),
}
_HISTOGRAMS = {
    "wait": "From an operation's arrival until its handler began",
    "first_text": "From a prompt's arrival until Cloud had stored its first text",
    "duration": "From an operation's arrival until Cloud had its outcome",
}
_LABELS = {"operations_total": "outcome", "sockets_connected": "socket", "missing": "part"}


def metrics(stats: dict[str, Any]) -> str:
    """The numbers in Prometheus's text format."""
    lines = []
    for name, value in stats.items():
        kind, help = _METRICS[name]
        lines += [f"# HELP beeos_{name} {help}", f"# TYPE beeos_{name} {kind}"]
        if isinstance(value, dict):
            for label, count in value.items():
                lines.append(f'beeos_{name}{{{_LABELS[name]}="{label}"}} {_number(count)}')
        else:
            lines.append(f"beeos_{name} {_number(value)}")
    return "\n".join(lines) + "\n"


def histograms(timings: Timings) -> str:
    lines, found = [], timings.histograms()
    for kind, help in _HISTOGRAMS.items():
        name = f"beeos_operation_{kind}_seconds"
        lines += [f"# HELP {name} {help}", f"# TYPE {name} histogram"]
        for method in sorted(method for each, method in found if each == kind):
            histogram, label = found[kind, method], f'method="{method}"'
            for bound, count in zip((*BOUNDS, "+Inf"), itertools.accumulate(histogram.counts)):
                lines.append(f'{name}_bucket{{{label},le="{bound}"}} {count}')
            lines.append(f"{name}_sum{{{label}}} {histogram.total}")
            lines.append(f"{name}_count{{{label}}} {sum(histogram.counts)}")
    return "\n".join(lines) + "\n"


def _number(value: float) -> float:
    return int(value) if isinstance(value, bool) else value


class HealthServer(Server):
    def __init__(
        self, host: str, port: int, stats: Callable[[], dict[str, Any]], timings: Timings
    ) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family)
        except OSError as error:
            raise ConfigError(f"the health port {host}:{port} cannot be used: {error}") from None
        self.address = listener.getsockname()[:2]
        super().__init__(
            "health", listener, lambda client: _Probes(client, stats, timings), _THREADS
        )


class _Probes(BaseHTTPRequestHandler):
    """Answers one request, which the base class does from within its constructor."""

    timeout = _REQUEST_TIMEOUT

    def __init__(
        self, client: socket.socket, stats: Callable[[], dict[str, Any]], timings: Timings
    ) -> None:
        self._stats, self._timings = stats, timings
        super().__init__(client, ("", 0), server=None)  # type: ignore[arg-type]

    def setup(self) -> None:
        """Make the timeout count for the whole request, not for each read."""
        super().setup()
        self.rfile.close()
        self.rfile = TimedReader(self.connection, Exchange(_REQUEST_TIMEOUT)).makefile("rb")

    def log_message(self, *_: Any) -> None:
        pass

    def do_GET(self) -> None:
        path, stats = self.path.partition("?")[0].rstrip("/"), self._stats()
        name = {"/healthz": "healthy", "/readyz": "ready"}.get(path)
        if path == "/metrics":
            status, text = 200, metrics(stats) + histograms(self._timings)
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
