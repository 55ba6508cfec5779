"""Measures of what a real agent uses, each at its usual size and at ten times that."""

from __future__ import annotations

import shlex
import statistics
import sys
import time
from typing import Callable

from beeos_localcloud import Operation
from beeos_localcloud._testbed import Testbed

from .stage import Client, Figures, running


def _measured(client: Client, label: str, queue: Callable[[], Operation]) -> Figures:
    """The time until the response, the client's CPU, and how far its memory rose."""
    memory, cpu, began = client.forget_peak(), client.cpu(), time.monotonic()
    _finish(queue())
    return {
        f"{label}, ms": (time.monotonic() - began) * 1e3,
        f"{label}, CPU ms": (client.cpu() - cpu) * 1e3,
        f"{label}, MB": client.resident_mb("VmHWM") - memory,
    }


def _finish(operation: Operation) -> None:
    while not operation.response:  # polled, since a waiter would slow every request
        time.sleep(0.001)
    assert operation.outcome == "succeeded"


def _history(cloud: Testbed, client: Client, scale: int) -> Figures:
    rows, figures = 1_000 * scale, {}
    for number in range(rows):
        cloud.add_turn(("user", "assistant")[number % 2], "word " * 40, conversation_id="long")
    for state in ("cold", "warm"):
        label = f"history(20) in {rows:,} rows, {state}"
        figures.update(
            _measured(client, label, lambda: cloud.prompt("history", conversation_id="long"))
        )
    return figures


def _thinking(cloud: Testbed, client: Client, scale: int) -> Figures:
    label = f"{10 * scale} kB of thinking"
    return _measured(client, label, lambda: cloud.prompt(f"think {2_000 * scale}"))


def _attachment(cloud: Testbed, client: Client, scale: int) -> Figures:
    file = {"type": "file", "blobRef": cloud.add_file(bytes(50_000_000 * scale), "large")}
    label = f"A {50 * scale} MB attachment in and out"
    figures = _measured(client, label, lambda: cloud.prompt("file", attachments=[file]))
    cloud._files.close()
    cloud._files._folder = None
    return figures


def _waiting(cloud: Testbed, client: Client, scale: int) -> Figures:
    def queue() -> Operation:
        with cloud._world.changed:
            prompts = [cloud.prompt("1") for _ in range(50 * scale)]
        return prompts[-1]

    return _measured(client, f"{50 * scale} prompts waiting in one conversation", queue)


def features(cloud: Testbed, name: str) -> Figures:
    figures = {}
    for measure in (_history, _thinking, _attachment, _waiting):
        for scale in (1, 10):
            with running(cloud, name, "features") as client:
                client.prompts(16)
                figures.update(measure(cloud, client, scale))
    return figures


def acp(cloud: Testbed, name: str) -> Figures:
    """An agent that answers at once, against a Python handler that yields the same pieces."""

    def turn(pieces: int, job: str) -> tuple[float, float]:
        agent = shlex.join([sys.executable, "-m", "bench.acp_agent"])
        with running(cloud, name, job, BENCH_AGENT=agent) as client:
            turns = [_measured(client, "", lambda: cloud.prompt(str(pieces))) for _ in range(40)]
            return statistics.median(each[", ms"] for each in turns[10:]), client.resident_mb()

    figures = {}
    for pieces in (100, 1_000):
        (ms, mb), (plain_ms, plain_mb) = turn(pieces, "acp"), turn(pieces, "harness")
        label = f"What --acp adds to a turn of {pieces:,} pieces"
        figures.update({f"{label}, ms": ms - plain_ms, f"{label}, MB": mb - plain_mb})
    return figures
