"""One client process at a time against the cloud, measured from outside. Linux only."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Callable, Dict, Iterator

from beeos_localcloud import Operation
from beeos_localcloud._testbed import Testbed

Figures = Dict[str, float]

_MODULES = {"ours": "ours", "tuned": "peer", "default": "peer", "floor": "floor"}


class Client:
    def __init__(self, cloud: Testbed, process: subprocess.Popen[str], began: float) -> None:
        self.cloud, self.process, self.began = cloud, process, began

    def cpu(self) -> float:
        """Seconds of CPU in all its threads, from the kernel's clock for the process."""
        return time.clock_gettime(~self.process.pid << 3 | 2)

    def forget_peak(self) -> float:
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")
        return self.resident_mb()

    def resident_mb(self, field: str = "VmRSS") -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1000

    def first_read(self) -> float:
        """Seconds from the process's start to its first read."""
        reads = self.cloud.wait_until(lambda: self.cloud.requests("runtimeDeliveriesRead"))
        return reads[0].at - self.began

    def serve(self, count: int, queue: Callable[[int], Operation]) -> float:
        """Queue operations all at once, and give the CPU seconds that each cost."""
        with self.cloud._world.changed:
            operations, before = [queue(number) for number in range(count)], self.cpu()
        while self.cloud._operations.pending:  # polled, since a waiter would slow every request
            assert self.process.poll() is None, "the client has died"
            time.sleep(0.02)
        spent = self.cpu() - before
        assert all(operation.outcome == "succeeded" for operation in operations)
        assert all(each.reply.get("state", "completed") == "completed" for each in operations)
        with self.cloud._world.changed:
            self.cloud._operations.ledgers.clear()
            self.cloud._chat.conversations.clear()
        return spent / count

    def prompts(self, count: int, pieces: int = 1) -> float:
        return self.serve(count, lambda n: self.cloud.prompt(str(pieces), conversation_id=f"c{n}"))

    def tell(self, line: str) -> None:
        print(line, file=self.process.stdin, flush=True)

    def hear(self) -> None:
        assert self.process.stdout and self.process.stdout.readline(), "the client has died"


@contextlib.contextmanager
def running(
    cloud: Testbed,
    name: str,
    job: str = "harness",
    prepare: Callable[[Path], object] | None = None,
    **variables: str,
) -> Iterator[Client]:
    """Each client meets an instance that has never been registered."""
    with cloud._world.changed:
        cloud._leases.latest = None
        cloud._operations.pending.clear()
        cloud._operations.claimed.clear()
        cloud._chat.conversations.clear()
        cloud._router.requests.clear()
        cloud._router.faults.clear()
        cloud._world.changed.notify_all()
    module = "sockets" if job in ("terminal", "canvas") else _MODULES[name]
    with tempfile.TemporaryDirectory(dir=cloud.state_dir.parent) as state:
        if prepare:
            prepare(Path(state))
        env = {**os.environ, **cloud.environment, "BEEOS_STATE_DIR": state, **variables}
        command, pipe = [sys.executable, "-m", f"bench.{module}", job, name], subprocess.PIPE
        began = time.monotonic()
        with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True) as process:
            try:
                yield Client(cloud, process, began)
            finally:
                process.kill()
