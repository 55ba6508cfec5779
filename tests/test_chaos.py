"""A short run of `make chaos`, and the proof that its checker can fail."""

import os
import subprocess
import sys

import pytest

from support import SOURCES, posix_only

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


def test_the_checker_notices_a_missed_stop():
    only = ["--hardship", "Stop in a token outage", "--operations", "1"]
    done = chaos("--without", "stops", "--bound", "1.5", *only)
    assert done.returncode == 1, done.stdout + done.stderr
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
