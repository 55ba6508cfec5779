"""Real turns: many replies at once, each from a model that takes its time."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from typing import Callable, Iterator

from beeos_localcloud import Operation
from beeos_localcloud._testbed import Testbed

from .bot import TOKEN, TOKENS_A_SECOND
from .stage import Client, Figures, running

TOKENS = 400
CALL = 0.02  # seconds that Cloud takes over each call
WATCH = 30.0  # seconds after which a client that cannot keep up is judged on what it has done


def turns(count: int, cloud: Testbed, name: str) -> Figures:
    with _serving(cloud, name, count) as client:
        began, before, clouds_before = time.monotonic(), client.cpu(), time.process_time()
        prompts = _ask(cloud, count, TOKENS)
        has_kept_up = _wait(client, lambda: all(each.acknowledged for each in prompts), WATCH)
        spent, now = client.cpu() - before, time.monotonic()
        clouds_share = (time.process_time() - clouds_before) / (now - began)
    lags = [lag for each in prompts for lag in _lags(each)]
    figures = {"tokens stored, %": len(lags) / (count * TOKENS) * 100}
    figures["left blank"] = _blank(prompts)
    if has_kept_up:
        assert all(each.text.count(TOKEN) == TOKENS - 1 for each in prompts)
        figures["patches a turn"] = statistics.mean(len(each._reply.patches) for each in prompts)
        figures["CPU a turn, ms"] = spent / count * 1e3
        figures["p99 lag of a token, ms"] = statistics.quantiles(lags, n=100)[98] * 1e3
    figures["the local cloud's CPU, % of a core"] = clouds_share * 100
    return {f"{count:,} replies: {label}": figure for label, figure in figures.items()}


def newcomer(cloud: Testbed, name: str) -> Figures:
    """New prompts come one by one while 200 replies stream. Each wait has two calls in it."""
    waits = []
    with _serving(cloud, name, 208) as client:
        others = _ask(cloud, 200, 100 * TOKENS)
        assert _wait(client, lambda: not _blank(others), WATCH)
        time.sleep(1)
        for number in range(20):
            asked = time.monotonic()
            prompt = cloud.prompt("model 5", conversation_id=f"new{number}")
            time.sleep(0.3)
            waits.append(prompt.wait()._reply.patches[0]["at"] - asked)
    return {
        "A new prompt's first text amid 200 replies, median, ms": statistics.median(waits) * 1e3,
        "A new prompt's first text amid 200 replies, worst of 20, ms": max(waits) * 1e3,
    }


def crowd(cloud: Testbed, name: str) -> Figures:
    """The model is ten times slower, so that all the replies are open at once."""
    figures = {}
    for count in (100, 1000):
        with _serving(cloud, name, count) as client:
            before, asked = client.forget_peak(), time.monotonic()
            prompts = _ask(cloud, count, TOKENS, rate=5)
            _wait(client, lambda: not _blank(prompts), WATCH)  # noqa: B023
            filled = time.monotonic() - asked
            time.sleep(4)
            rise = client.resident_mb("VmHWM") - before
        figures[f"{count:,} slow replies: left blank"] = float(_blank(prompts))
        figures[f"{count:,} slow replies: until the last has text, s"] = filled
        figures[f"{count:,} slow replies: memory for each, kB"] = rise / count * 1e3
    return figures


@contextlib.contextmanager
def _serving(cloud: Testbed, name: str, workers: int) -> Iterator[Client]:
    with running(cloud, name, BEEOS_WORKERS=str(workers)) as client:
        client.prompts(16)
        cloud.inject("*", delay=CALL, times=math.inf)
        yield client


def _ask(cloud: Testbed, count: int, tokens: int, rate: int = TOKENS_A_SECOND) -> list[Operation]:
    with cloud._world.changed:
        return [
            cloud.prompt(f"model {tokens} {rate}", conversation_id=f"c{n}") for n in range(count)
        ]


def _wait(client: Client, condition: Callable[[], bool], seconds: float) -> bool:
    """Polled, since a waiter on the cloud would slow every request."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        assert client.process.poll() is None, "the client has died"
        time.sleep(0.05)
    return condition()


def _blank(prompts: list[Operation]) -> int:
    return sum(not each._reply.body for each in prompts)


def _lags(prompt: Operation) -> list[float]:
    """For each token that was stored, the seconds from its being due until then."""
    lags: list[float] = []
    text = ""
    for patch in prompt._reply.patches:
        text = patch.get("body", text) + patch.get("body_append", "")
        if text:
            began, stored = float(text.partition(" ")[0]), 1 + text.count(TOKEN)
            lags += [patch["at"] - began - n / TOKENS_A_SECOND for n in range(len(lags), stored)]
    return lags
