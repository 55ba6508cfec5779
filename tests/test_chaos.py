"""A short run of `make chaos`, and the proof that its checker can fail."""

import os
import subprocess
import sys

import pytest

from support import SOURCES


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
        for fault in ("kill -9", "fence", "expiry", "duplicate", "outage", "takeover")
    )


@pytest.mark.parametrize(("without", "broken"), [("journal", "'one start'"), ("fence", "'fence'")])
def test_the_checker_notices_a_missing_defence(without, broken):
    done = chaos("--without", without)
    assert done.returncode == 1 and broken in done.stdout.splitlines()[-1], (
        done.stdout + done.stderr
    )
