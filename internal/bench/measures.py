"""Each measure runs one client once, and gives its figures by name."""

from __future__ import annotations

import math
import statistics
import time
import uuid
from functools import partial
from pathlib import Path
from typing import Callable

from websocket import ABNF

from beeos.journal import Journal
from beeos_localcloud import Operation
from beeos_localcloud._testbed import Testbed

from .features import acp, features
from .stage import Figures, running
from .turns import crowd, newcomer, turns

CLIENTS = ("ours", "tuned", "default", "floor")


def _count(name: str, usual: int) -> int:
    return usual if name != "default" else 40  # its calls are too slow for more


def prompt(cloud: Testbed, name: str) -> Figures:
    with running(cloud, name) as client:
        client.prompts(16)
        return {"CPU per one-piece prompt, ms": client.prompts(_count(name, 600)) * 1e3}


def consumer(cloud: Testbed, name: str) -> Figures:
    with running(cloud, name, "consumer") as client:
        costs = [
            client.serve(n, lambda _: cloud.call("models/list")) for n in (16, _count(name, 2000))
        ]
        return {"CPU per delivery, consumer alone, ms": costs[1] * 1e3}


def stream(cloud: Testbed, name: str) -> Figures:
    with running(cloud, name) as client:
        client.prompts(4)
        cloud.inject("*", delay=0.02, times=math.inf)
        began, operation = time.monotonic(), cloud.prompt("300")
        cloud.wait_until(lambda: operation.response, 120)
        assert operation.text.count("piece") == 300
        return {"300-piece reply at 20 ms a call, ms": (time.monotonic() - began) * 1e3}


def trips(cloud: Testbed, name: str) -> Figures:
    """Waits in round trips, from the moment that Cloud has the prompt and a read is waiting."""
    trip = 0.1

    def send(*texts: str) -> tuple[float, list[Operation]]:
        time.sleep(5 * trip)  # for the last acknowledgement, and the next read, to arrive
        with cloud._world.changed:
            return time.monotonic(), [cloud.prompt(text) for text in texts]

    def ended_at(prompt: Operation) -> float:
        cloud.wait_until(lambda: prompt.acknowledged, 120)
        assert prompt.outcome == "succeeded"
        return float(prompt._reply.patches[-1]["at"])

    with running(cloud, name) as client:
        client.prompts(16)
        cloud.inject("*", delay=trip, times=math.inf)
        began, (short,) = send("stamp")
        ended_at(short)
        first = short._reply.patches[0]["at"] - began
        began, (long,) = send("300")
        whole = ended_at(long) - began
        ends = [ended_at(each) for each in send(*["1"] * 11)[1]]
    return {
        "Round trips until the first text is stored": first / trip,
        "Round trips until a 300-piece reply has ended": whole / trip,
        "Round trips for each prompt queued in one conversation": (ends[-1] - ends[0]) / 10 / trip,
    }


def latency(cloud: Testbed, name: str) -> Figures:
    starts, firsts = [], []
    with running(cloud, name) as client:
        client.prompts(16)
        for _ in range(200):
            with cloud._world.changed:
                operation, queued = cloud.prompt("stamp"), time.monotonic()
            while not operation.acknowledged:
                time.sleep(0.02)
            time.sleep(0.005)
            starts.append(float(operation.text) - queued)
            firsts.append(operation._reply.patches[0]["at"] - float(operation.text))
    return {
        "First piece, written to stored, ms": statistics.median(firsts) * 1e3,
        "Queued to handler running, p99, ms": sorted(starts)[197] * 1e3,
    }


def idle(cloud: Testbed, name: str) -> Figures:
    with running(cloud, name) as client:
        started = client.first_read()
        client.prompts(100)
        before = client.cpu()
        time.sleep(16)  # a heartbeat and three polls
        return {
            "Idle CPU, % of a core": (client.cpu() - before) / 16 * 100,
            "Resident memory, MB": client.resident_mb(),
            "Start to first read, ms": started * 1e3,
        }


def _fill_journal(entries: int, folder: Path) -> None:
    journal = Journal(folder)
    journal.open()
    journal._db.execute("BEGIN")
    for _ in range(entries):
        journal._insert(str(uuid.uuid4()), "session/prompt", "settled", None, None)
    journal._db.execute("COMMIT")
    journal.close()


def scale(cloud: Testbed, name: str) -> Figures:
    def per_prompt(entries: int, workers: int) -> float:
        fill = partial(_fill_journal, entries)
        with running(cloud, name, prepare=fill, BEEOS_WORKERS=str(workers)) as client:
            client.prompts(160)
            return client.prompts(600)

    with running(cloud, name) as client:
        client.prompts(16)
        small, large = (client.prompts(1, pieces) / pieces for pieces in (10_000, 100_000))
    usual = per_prompt(10_000, 8)
    return {
        "CPU per piece, 100,000 pieces against 10,000": large / small,
        "CPU per prompt, 100,000 journal entries against 10,000": per_prompt(100_000, 8) / usual,
        "CPU per prompt, 80 workers against 8": per_prompt(10_000, 80) / usual,
    }


def growth(cloud: Testbed, name: str) -> Figures:
    sizes = []
    with running(cloud, name) as client:
        for _ in range(100):
            client.prompts(1000)
            sizes.append(client.resident_mb())
    return {"Memory growth, prompt 10,000 to 100,000, MB": sizes[-1] - sizes[9]}


def _socket(kind: str, cloud: Testbed, name: str) -> Figures:
    count, figures = 20_000, {}
    payload = (b"" if kind == "terminal" else b"\x01c") + b"x" * 1024
    # Framed beforehand, so that the server is not what limits the receiver.
    flood = ABNF(1, 0, 0, 0, ABNF.OPCODE_BINARY, 0, payload).format() * count
    cloud._terminal.screen.clear()
    cloud._canvas.drawn.clear()
    with running(cloud, name, kind) as client:
        client.hear()
        endpoint = cloud._terminal if kind == "terminal" else cloud._canvas
        connection = cloud.wait_until(lambda: endpoint.connections[-1:])[0]
        for verb in ("send", "receive"):
            began, before = time.monotonic(), client.cpu()
            client.tell(f"{verb} {count}")
            if verb == "receive":
                connection.socket.sendall(flood)
            client.hear()
            while len(cloud._terminal.screen) // 1024 + len(cloud._canvas.drawn) < count:
                time.sleep(0.002)
            figures[f"{kind.title()} {verb}, MB/s"] = (
                count * 1024 / (time.monotonic() - began) / 1e6
            )
            figures[f"{kind.title()} {verb}, CPU per KiB, µs"] = (
                (client.cpu() - before) / count * 1e6
            )
    return figures


MEASURES: dict[str, tuple[Callable[[Testbed, str], Figures], tuple[str, ...]]] = {
    "turn8": (partial(turns, 8), ("ours", "tuned")),
    "turn30": (partial(turns, 30), ("ours", "tuned")),
    "turn200": (partial(turns, 200), ("ours", "tuned")),
    "turn1000": (partial(turns, 1000), ("ours",)),
    "newcomer": (newcomer, ("ours",)),
    "crowd": (crowd, ("ours",)),
    "prompt": (prompt, CLIENTS),
    "consumer": (consumer, CLIENTS),
    "stream": (stream, CLIENTS),
    "trips": (trips, ("ours", "tuned")),
    "latency": (latency, ("ours", "tuned", "floor")),
    "idle": (idle, ("ours", "tuned")),
    "scale": (scale, ("ours",)),
    "features": (features, ("ours",)),
    "acp": (acp, ("ours",)),
    "terminal": (partial(_socket, "terminal"), ("ours", "floor")),
    "canvas": (partial(_socket, "canvas"), ("ours", "floor")),
    "growth": (growth, ("ours",)),
}
