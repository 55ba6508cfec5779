"""A long queue in Cloud must cost this machine nothing."""

import re
import sys
from pathlib import Path

import pytest

from support import RENEW

# A start that counted as slow would make room for one more delivery.
AGENT = """
import threading
from beeos._runtime import scheduler
scheduler.SLOW_AFTER = 600
def answer(prompt): threading.Event().wait()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_50000_queued_cost_what_5000_do(cloud, spawn, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    process = spawn("run", "agent.py:answer", "--renew-interval", "0.05")
    cloud.wait_until(lambda: cloud._realtime.connections)
    prompts = [cloud.prompt("hi", conversation_id=str(number)) for number in range(100)]
    seen = []
    for queued in (5_000, 50_000):
        while len(cloud._operations.pending) < queued:
            cloud.duplicate(prompts[-1])
        cloud.wait_until(lambda: sum(bool(prompt.messages) for prompt in prompts) == 8)
        enough = len(cloud.requests(RENEW)) + 10
        cloud.wait_until(lambda: len(cloud.requests(RENEW)) > enough)  # noqa: B023
        status = Path(f"/proc/{process.pid}/status").read_text()
        threads, kilobytes = (
            int(re.search(rf"{name}:\s+(\d+)", status)[1]) for name in ("Threads", "VmRSS")
        )
        seen.append((len(cloud._operations.claimed), threads, kilobytes))
    print("claimed, threads, kB resident:", seen)
    assert seen[0][:2] == seen[1][:2] and seen[0][0] == 8 + 32
    # 8 workers, up to 8 senders, and 12 of the runner's own. A pool may also start a thread just as
    # another falls idle. A thread for each waiting prompt would make 32 more.
    assert seen[0][1] <= 8 + 8 + 12 + 6
    assert seen[1][2] - seen[0][2] < 1024
