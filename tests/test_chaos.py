"""A short run of `make chaos`, and the proof that its checker can fail."""

import contextlib
import os
import random
import subprocess
import sys

import pytest

from chaos.stops import Stops
from chaos.usage import Usage
from support import PATIENCE, READ, SOURCES, posix_only

pytestmark = posix_only("SIGTERM")


def chaos(*args):
    env = {**os.environ, "PYTHONPATH": SOURCES}
    command = [sys.executable, "-m", "chaos", "--operations", "900", "--every", "50"]
    command += ["--outage", "1", *args]
    return subprocess.run(command, env=env, capture_output=True, encoding="utf-8", timeout=900)


def test_the_guarantees_hold():
    done = chaos()
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(
        fault in done.stdout
        for fault in ("kill -9", "fence", "expiry", "duplicate", "outage", "takeover", "crowd")
    )
    assert all(f"Stop in a {kind}" in done.stdout for kind in ("drain", "takeover", "token outage"))
    assert "'agent_reply':" in done.stdout


def test_the_guarantees_hold_on_the_main_thread():
    only = ["--hardship", "Stop in a drain", "--hardship", "failing conversation"]
    done = chaos("--workers", "0", "--operations", "400", *only)
    assert done.returncode == 0 and "kill -9" in done.stdout, done.stdout + done.stderr


@pytest.mark.cloud(redelivery_after=3)
def test_a_stop_is_staged_on_one_thread_though_its_first_read_is_lost(cloud):
    def endless(prompt):
        yield "."
        prompt.cancelled.wait(3 * PATIENCE)

    lost = cloud.inject(READ, drop=True, after_commit=True)
    cloud.serve(endless, workers=1, renew_interval=0.1)
    cloud.wait_until(lambda: lost.hits)
    sent, send = [], cloud.prompt

    def send_alone(*args, **options):  # so that no two share a read
        prompt = send(*args, **options)
        cloud.wait_until(lambda: prompt._ledger.handed_out)
        return prompt

    cloud.prompt = send_alone
    Stops(cloud, sent, PATIENCE, random.Random(1), workers=1).stage(
        contextlib.nullcontext, PATIENCE
    )
    assert [each.outcome for each in sent] == ["cancelled"] * 3


def test_the_checker_notices_a_missed_stop(tmp_path):
    only = ["--hardship", "Stop in a token outage", "--operations", "1"]
    done = chaos("--without", "stops", "--bound", "1.5", "--log", str(tmp_path / "log"), *only)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "holding a lease" in (tmp_path / "log").read_text()
    assert "'stopped before start'" in done.stdout and "'stopped in time'" in done.stdout


def test_the_witnesses_notice_unfairness():
    only = ["--hardship", "failing conversation", "--operations", "1"]
    done = chaos("--without", "fairness", "--bound", "1", *only)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "a new prompt waited over 1 s behind a failing conversation" in done.stdout


@pytest.mark.parametrize(("without", "broken"), [("journal", "'one start'"), ("fence", "'fence'")])
def test_the_checker_notices_a_missing_defence(without, broken):
    done = chaos("--without", without, "--hardship", "busy conversation")
    assert done.returncode == 1 and broken in done.stdout.splitlines()[-1], (
        done.stdout + done.stderr
    )


@pytest.mark.parametrize("leaking", [None, "MB", "threads", "descriptors"])
def test_a_leak_is_growth_and_a_burst_is_not(leaking):
    usage = Usage()
    for number in range(100):
        burst = 30 if number > 90 else 0
        usage.megabytes.append(70 + burst + (number / 5 if leaking == "MB" else 0))
    for name, counts in usage.at_rest.items():
        counts += [10, 19 if leaking == name else 12]
    grown = [problem.split()[0] for _, problem in usage.violations()]
    assert grown == ([leaking] if leaking else [])
