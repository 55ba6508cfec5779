"""Run the storm, then the checker. The seed fixes the choices, but not the timing."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from beeos._command import holder
from beeos_localcloud import Operation
from beeos_localcloud._testbed import Testbed

from .checker import file_for, violations
from .usage import Usage

_HERE = Path(__file__).resolve().parent
_IN_FLIGHT = 150
_STALL = 120  # seconds without progress before the run is judged as it stands
_PATCH = "runtimeConversationMessagePatch"
_PAGE = b"<html>This is not Cloud</html>"
_REQUEST_FAULTS: dict[str, dict[str, Any]] = {
    "drop before commit": {"drop": True},
    "drop after commit": {"drop": True, "after_commit": True},
    "truncated answer": {"truncate": True},
    "429": {"status": 429, "headers": {"Retry-After": "0"}},
    "500 after commit": {"status": 500, "after_commit": True},
    "503": {"status": 503},
    "delay": {"delay": 0.2},
    "gzip": {"gzip": True},
    "103 first": {"early_hints": True},
    "empty 200": {"status": 200, "body": b""},
    **{f"proxy page {n}": {"status": n, "body": _PAGE} for n in (200, 302, 403, 404, 522)},
}
_LARGEST_REQUEST = 100_000  # less than the SDK's own patches, so that it meets a 413


class Storm:
    def __init__(self, cloud: Testbed, folder: Path, args: argparse.Namespace) -> None:
        self._cloud, self._folder, self._args = cloud, folder, args
        self._random, dice = random.Random(args.seed), random.Random(args.seed)
        self.operations: list[Operation] = []
        self.upheavals: Counter[str] = Counter()
        self.usage = Usage()
        self._to_come: list[str] = []
        self._standby: subprocess.Popen[bytes] | None = None
        self.faults = {
            name: cloud.inject("*", times=math.inf, when=lambda _: dice.random() < 0.003, **fault)
            for name, fault in _REQUEST_FAULTS.items()
        }
        self.faults["413"] = cloud.inject(
            _PATCH, status=413, times=math.inf, when=lambda r: len(r.body) > _LARGEST_REQUEST
        )

    def run(self, count: int) -> None:
        self._runner = self._start()
        try:
            with contextlib.suppress(TimeoutError):
                for number in range(1, count + 1):
                    self._wait_for_backlog(_IN_FLIGHT)
                    self._send()
                    if number % self._args.every == 0 and number > _IN_FLIGHT:
                        self._upheaval(may_kill=number < count * (1 - self._args.endure))
                    if number % (count // 6) == count // 12:
                        self._hardship(number // (count // 6))
                for left in range(_IN_FLIGHT, -1, -1):
                    self._wait_for_backlog(left)
        finally:
            for process in filter(None, (self._standby, self._runner)):
                _kill(process)

    def _wait_for_backlog(self, most: int) -> None:
        self._cloud.wait_until(lambda: len(self._cloud._operations.pending) <= most, _STALL)

    def _send(self) -> None:
        cloud, pick = self._cloud, self._random
        pause = pick.choices([0, 0.002, 0.02, 0.15], [70, 20, 8, 2])[0]
        if pick.random() < 0.6:
            size = pick.choices([0, 50_000], [99, 1])[0]
            extra = pick.choices(["plain", "history", "file"], [85, 10, 5])[0]
            text = f"{pick.randint(1, 6)} {pause} {size} {extra} {len(self.operations)}"
            files = {"there": file_for(text)} if extra == "file" else {}
            operation = cloud.prompt(text, conversation_id=f"c{pick.randrange(200)}", files=files)
        else:
            method = pick.choice(["cron/run", "models/list"])
            operation = cloud.call(method, {"pause": pause, "n": len(self.operations)})
        self.operations.append(operation)
        if pick.random() < 0.03:
            cloud.duplicate(pick.choice(self.operations[-2 * _IN_FLIGHT :]))
            self.upheavals["duplicate delivery"] += 1
        elif pick.random() < 0.03 and operation.record["method"] == "session/prompt":
            self.operations.append(cloud.cancel(operation))
            self.upheavals["cancel"] += 1

    def _upheaval(self, *, may_kill: bool) -> None:
        allowed = ["fence", "expiry", *["kill -9"] * may_kill]
        self._to_come = [kind for kind in self._to_come if kind in allowed]
        if not self._to_come:  # dealt like cards, so that a short run meets each kind too
            self._to_come = allowed
            self._random.shuffle(self._to_come)
        kind = self._to_come.pop()
        if not may_kill:
            self.usage.sample(self._runner.pid)
        if kind == "kill -9":
            _kill(self._runner)
            if self._standby:
                kind, self._runner, self._standby = "takeover", self._standby, None
            else:
                self._runner, folder = self._start(), self._cloud.state_dir
                self._cloud.wait_until(lambda: holder(folder) == self._runner.pid, _STALL)
                self._standby = self._start("--standby")
        else:
            self._cloud.fence_lease() if kind == "fence" else self._cloud.expire_lease()
        self.upheavals[kind] += 1

    def _hardship(self, number: int) -> None:
        """What lasts long, and must cost no handler its text."""
        cloud, seconds = self._cloud, self._args.outage
        kind = ("outage", "long Retry-After", "busy conversation")[number % 3]
        self.upheavals[kind] += 1
        if kind == "busy conversation":
            self.operations += [
                cloud.prompt("2 0.01 0 plain -", conversation_id="busy") for _ in range(100)
            ]
            return
        self._wait_for_backlog(_IN_FLIGHT)
        if kind == "outage":
            cloud.outage(_PATCH, seconds)
        else:
            wait = {"Retry-After": str(seconds)}
            cloud.inject(
                _PATCH, status=429, headers=wait, when=lambda r: f"/w{number}/" in r.target
            )
        witness = cloud.prompt(f"6 {seconds / 5} 0 plain -", conversation_id=f"w{number}")
        self.operations.append(witness)
        cloud.wait_until(lambda: witness.response, 3 * seconds + _STALL)

    def _start(self, *flags: str) -> subprocess.Popen[bytes]:
        own = {"CHAOS_STARTS": str(self._folder / "starts"), "CHAOS_WITHOUT": self._args.without}
        command = [sys.executable, str(_HERE.parents[1] / "cmd" / "harness_runner"), "run"]
        command += [f"{_HERE / 'agent.py'}:harness", "--renew-interval", "0.3", "--workers", "16"]
        command += flags
        with open(self._folder / "log", "ab") as log:
            env = {**os.environ, **self._cloud.environment, **own}
            return subprocess.Popen(command, env=env, stderr=log)


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(prog="chaos", description=__doc__)
    parser.add_argument("--operations", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--every", type=int, default=100, help="operations between upheavals")
    parser.add_argument("--without", choices=["journal", "fence"], default="", help="sabotage")
    parser.add_argument("--outage", type=float, default=35, help="seconds that an outage lasts")
    parser.add_argument(
        "--endure", type=float, default=0, help="the last share of the run, with no kill (Linux)"
    )
    args = parser.parse_args()
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Testbed(folder, lease_ttl=4, redelivery_after=1.5) as cloud:
            storm = Storm(cloud, folder, args)
            storm.run(args.operations)
            starts = Counter((folder / "starts").read_text().split())
            found = [*violations(cloud, storm.operations, starts), *storm.usage.violations()]
        log = (folder / "log").read_text()
    found += [("no crash", log[log.index("Traceback") :][:6000])] if "Traceback" in log else []
    found += [("no stall", "the run ended early")] * (len(storm.operations) < args.operations)
    print(f"seed {args.seed}: {len(storm.operations)} operations, {time.monotonic() - began:.0f} s")
    print("outcomes:", dict(Counter(operation.outcome for operation in storm.operations)))
    print("faults:", {**{k: fault.hits for k, fault in storm.faults.items()}, **storm.upheavals})
    if storm.usage.samples:
        print("usage:", storm.usage.change())
    for guarantee, problem in found[:10]:
        print(f"VIOLATION of {guarantee}: {problem}")
    print(f"violations: {len(found)}", dict(Counter(guarantee for guarantee, _ in found)))
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
