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
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, Callable, Iterator

from beeos._command import holder
from beeos_localcloud import Operation
from beeos_localcloud._testbed import Testbed

from .asking import Requests
from .checker import file_for, stop_violations, violations, wait_for_stop
from .stops import GAPS, Stops
from .unfairness import KINDS, Unfairness
from .usage import REST, Usage

# A leak shows in the resident size only if glibc keeps little of what was freed.
_LITTLE_KEPT = {"MALLOC_ARENA_MAX": "2", "MALLOC_MMAP_THRESHOLD_": "131072", "CHAOS_TRIM": "1"}
_HERE = Path(__file__).resolve().parent
_IN_FLIGHT = 150
_STALL = 120  # seconds without progress before the run is judged as it stands
_TIME_TO_STAND_BY = 1.0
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
_LASTING = ["outage", "long Retry-After", "busy conversation"]
_RESTARTS = ["drain", "kill -9", "takeover"]
_STAGED_STOPS = {f"Stop in a {kind}": kind for kind in [*_RESTARTS, *GAPS]}
_HARDSHIPS = [*_STAGED_STOPS, *_LASTING, *KINDS, *_LASTING]  # spread evenly over a run
_LARGEST_REQUEST = 100_000  # less than the SDK's own patches, so that it meets a 413


class Storm:
    def __init__(self, cloud: Testbed, folder: Path, args: argparse.Namespace) -> None:
        self._cloud, self._folder, self._args = cloud, folder, args
        self._random, dice = random.Random(args.seed), random.Random(args.seed)
        self.operations: list[Operation] = []
        self.upheavals: Counter[str] = Counter()
        self.usage = Usage()
        self.has_finished = False
        self.unfairness = Unfairness(cloud, self.operations, args.bound, args.workers)
        self.stops = Stops(cloud, self.operations, args.bound, self._random, args.workers)
        self.requests = Requests(cloud, self._random)
        self.losses: list[float] = []  # when the lease or the process was taken away
        self.outages: list[tuple[float, float]] = []  # from when to when no reply could be ended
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
        kinds = self._args.hardship or _HARDSHIPS
        due = {math.ceil((n + 0.5) * count / len(kinds)): kind for n, kind in enumerate(kinds)}
        last_kill = int(count * (1 - self._args.endure))
        self._runner = self._start()
        try:
            with contextlib.suppress(TimeoutError):
                if self._args.endure:
                    _poll(lambda: bool(self._cloud.requests("runtimeDeliveriesRead")))
                    self.usage.count_at_rest(self._runner.pid)
                for number in range(1, count + 1):
                    self._wait_for_backlog(_IN_FLIGHT)
                    self._send()
                    self.stops.press_due()
                    may_kill = number <= last_kill
                    if number == last_kill + 1:
                        self._warm_up([kind for kind in kinds if kind in KINDS])
                    if number % self._args.every == 0 and number > _IN_FLIGHT:
                        self._upheaval(may_kill=may_kill)
                    elif number % self._args.every == self._args.every // 2:
                        self._gap()
                    kind = due.get(number)
                    if kind and (may_kill or _STAGED_STOPS.get(kind) not in _RESTARTS):
                        self._hardship(kind, number)
                self.stops.press_planned()
                self._drain()
                _poll(self.requests.are_answered)
                if self._args.endure:
                    time.sleep(REST)
                    self.usage.count_at_rest(self._runner.pid)
                self.has_finished = True
        finally:
            for process in filter(None, (self._standby, self._runner)):
                _kill(process)

    def _warm_up(self, kinds: list[str]) -> None:
        """A crowd fills the pools. Only what a later one adds to that is growth."""
        for kind in kinds:
            self._hardship(kind, 0)

    def _drain(self) -> None:
        for left in range(len(self._cloud._operations.pending), -1, -1):
            self._wait_for_backlog(left)

    def _wait_for_backlog(self, most: int) -> None:
        def has_shrunk() -> bool:
            self.stops.free_the_thread()
            return len(self._cloud._operations.pending) <= most

        _poll(has_shrunk)

    def _send(self) -> None:
        cloud, pick = self._cloud, self._random
        pause = pick.choices([0, 0.002, 0.02, 0.15], [70, 20, 8, 2])[0]
        if pick.random() < 0.1:
            self.requests.send(pause)
            return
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
        elif pick.random() < 0.05 and operation.record["method"] == "session/prompt":
            self.stops.plan(operation, _IN_FLIGHT)
        elif pick.random() < 0.02:
            self.stops.plan(self.stops.long_prompt(), 2 * _IN_FLIGHT)

    def _upheaval(self, *, may_kill: bool) -> None:
        allowed = ["fence", "expiry", *["kill -9", "drain"] * may_kill]
        self._to_come = [kind for kind in self._to_come if kind in allowed]
        if not self._to_come:  # dealt like cards, so that a short run meets each kind too
            self._to_come = allowed
            self._random.shuffle(self._to_come)
        kind = self._to_come.pop()
        if not may_kill:
            self.usage.sample(self._runner.pid)
        if kind in ("fence", "expiry"):
            self.losses.append(time.monotonic())
            self._cloud.fence_lease() if kind == "fence" else self._cloud.expire_lease()
            self.stops.press_planned(0.3)
        else:
            kind = "takeover" if kind == "kill -9" and self._standby else kind
            needs_standby = kind == "kill -9" or (kind == "drain" and self._standby)
            with self._trouble(kind):
                self.stops.press_planned(1 if kind == "drain" else 0.3)  # a drain waits for them
            if needs_standby:  # so that every second kill is a takeover
                self._standby = self._start("--standby")
        self.upheavals[kind] += 1

    def _gap(self) -> None:
        kind = self._random.choice(GAPS)
        self.stops.open_gap(kind)
        self.stops.press_planned(0.3)
        self.upheavals[kind] += 1

    @contextlib.contextmanager
    def _trouble(self, kind: str) -> Iterator[None]:
        """Open a gap, or end the runner. After the body, another runner has taken its place."""
        if kind in GAPS:
            self.stops.open_gap(kind)
            yield
            return
        if kind == "takeover" and not self._standby:
            self._standby = self._start("--standby")
            time.sleep(_TIME_TO_STAND_BY)
        elif kind == "kill -9" and self._standby:
            _kill(self._standby)
            self._standby = None
        self.losses.append(time.monotonic())
        self._runner.terminate() if kind == "drain" else _kill(self._runner)
        yield
        _poll(lambda: self._runner.poll() is not None)
        self._runner, self._standby = self._standby or self._start(), None
        _poll(lambda: holder(self._cloud.state_dir) == self._runner.pid)

    def _hardship(self, kind: str, number: int) -> None:
        """What lasts long, and must cost no handler its text."""
        cloud, seconds = self._cloud, self._args.outage
        self.upheavals[kind] += 1
        self.stops.press_planned()
        if kind in _STAGED_STOPS:
            self.stops.stage(lambda: self._trouble(_STAGED_STOPS[kind]), _STALL)
            return
        if kind in KINDS:
            self._drain()
            self.unfairness.strike(kind, _STALL)
            return
        if kind == "busy conversation":
            self.operations += [
                cloud.prompt("2 0.01 0 plain -", conversation_id="busy") for _ in range(100)
            ]
            return
        self._wait_for_backlog(_IN_FLIGHT)
        if kind == "outage":
            began = time.monotonic()
            cloud.inject(_PATCH, status=503, times=math.inf, when=lambda r: r.at < began + seconds)
            self.outages.append((began, began + seconds))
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
        if not self._args.workers:
            own["CHAOS_ON_MAIN_THREAD"] = "1"
        if self._args.endure and not self._args.plain_malloc:
            own.update(_LITTLE_KEPT)
        command = [sys.executable, str(self._args.checkout / "cmd" / "harness_runner"), "run"]
        command += [f"{_HERE / 'agent.py'}:harness", "--renew-interval", "0.3"]
        command += ["--workers", str(self._args.workers), *flags]
        with open(self._folder / "log", "ab") as log:
            env = {**os.environ, **self._cloud.environment, **own}
            return subprocess.Popen(command, env=env, stderr=log)


def _poll(condition: Callable[[], bool]) -> None:
    """Unlike the local cloud's own wait, this does not wake at each of its changes."""
    deadline = time.monotonic() + _STALL
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.01)


def _read_starts(path: Path) -> dict[str, list[float]]:
    starts = defaultdict(list)
    for operation_id, at in map(str.split, path.read_text().splitlines()):
        starts[operation_id].append(float(at))
    return starts


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(prog="chaos", description=__doc__)
    parser.add_argument("--operations", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--workers", type=int, default=16, help="the runner's; 0 is its main thread"
    )
    parser.add_argument("--every", type=int, default=100, help="operations between upheavals")
    parser.add_argument(
        "--without", choices=["journal", "fence", "fairness", "stops"], default="", help="sabotage"
    )
    parser.add_argument("--outage", type=float, default=35, help="seconds that an outage lasts")
    parser.add_argument(
        "--endure", type=float, default=0, help="the last share of the run, with no kill (Linux)"
    )
    parser.add_argument(
        "--plain-malloc", action="store_true", help="with --endure: leave glibc as users have it"
    )
    parser.add_argument(
        "--bound",
        type=float,
        default=20,
        help="seconds that a Stop or a well conversation may wait",
    )
    parser.add_argument(
        "--checkout", type=Path, default=_HERE.parents[1], help="whose SDK and command to run"
    )
    parser.add_argument(
        "--hardship",
        action="append",
        choices=[*_STAGED_STOPS, *_LASTING, *KINDS],
        help="bring only these",
    )
    parser.add_argument("--log", type=Path, help="where to keep the runner's log if a check fails")
    args = parser.parse_args()
    if not (args.checkout / "cmd" / "harness_runner").is_dir():
        parser.error(f"--checkout: {args.checkout} has no cmd/harness_runner")
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Testbed(
            folder, lease_ttl=4, redelivery_after=1.5, realtime_history=False, realtime_token_ttl=5
        ) as cloud:
            storm = Storm(cloud, folder, args)
            storm.run(args.operations)
            starts = _read_starts(folder / "starts")
            stops, waits = storm.stops.pressed, [0.0]
            found = [*violations(cloud, storm.operations, starts, stops), *storm.usage.violations()]
            found += [
                *storm.unfairness.violations,
                *storm.requests.violations(starts, storm.losses),
            ]
            asked = storm.requests.asked
            answers = Counter(row["type"] for each in asked for row in cloud.answers(each.row))
            for prompt in (each for each in storm.operations if each.id in stops):
                stopped = stops[prompt.id]
                waits.append(wait_for_stop(prompt, stopped, storm.outages))
                found += stop_violations(prompt, stopped, starts[prompt.id], waits[-1], args.bound)
        log = (folder / "log").read_text()
    found += [("no crash", log[log.index("Traceback") :][:6000])] if "Traceback" in log else []
    found += [("no stall", "the run ended early")] * (not storm.has_finished)
    count = len(storm.operations) + len(asked)
    print(f"seed {args.seed}: {count} operations, {time.monotonic() - began:.0f} s")
    print("outcomes:", dict(Counter(operation.outcome for operation in storm.operations)))
    known = sum(each.is_findable for each in asked)
    print(f"requests: {len(asked)}, {known} in known channels; answers:", dict(answers))
    print("faults:", {**{k: fault.hits for k, fault in storm.faults.items()}, **storm.upheavals})
    print("seconds that witnesses waited:", storm.unfairness.waits)
    late = max((at - stops[name] for name in stops for at in starts[name]), default=0)
    print(f"Stops: {len(stops)}; slowest {max(waits):.1f} s; latest start {late:+.2f} s after one")
    if storm.usage.megabytes:
        print("usage:", storm.usage.change())
    for guarantee, problem in found[:10]:
        print(f"VIOLATION of {guarantee}: {problem}")
    print(f"violations: {len(found)}", dict(Counter(guarantee for guarantee, _ in found)))
    if found and args.log:
        args.log.parent.mkdir(parents=True, exist_ok=True)
        args.log.write_text(log)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
