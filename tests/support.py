"""Helpers that several test modules share."""

import importlib.util
import json
import math
import os
import re
import shlex
import shutil
import struct
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pytest

from beeos import Key, backoff, load_key
from beeos.lease import Lease

ROOT = Path(__file__).resolve().parents[1]
TESTDATA = ROOT / "testdata"
PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]}
VECTORS = json.loads((TESTDATA / "vectors.json").read_text("utf-8"))
KEY: Key = load_key(TESTDATA / "keys" / "v1.json")
INSTANCE = VECTORS["registration"]["targetInstanceId"]
NOW, NONCE = 1790000000, "00000000-0000-4000-8000-000000000001"
LEASE = Lease(INSTANCE, "host-a", "7", "lease-1", "store", "1", "r", "", 1, "example-credential")
QUICK = backoff.BackoffPolicy(float("inf"), 1, 20, 2)
RUNNER = [sys.executable, str(ROOT / "cmd" / "harness_runner")]
SOURCES = os.pathsep.join(str(ROOT / part) for part in ("", "cmd", "internal"))
TEXT = "héllo 世界 🐝"
PATIENCE = 20
IS_POSIX = os.name == "posix"

READ, RENEW, ACK = (f"runtimeDeliveries{name}" for name in ("Read", "Renew", "Ack"))
APPEND, PATCH = "runtimeOperationMessageAppend", "runtimeConversationMessagePatch"
RUN_START, RUN_FINISH = "runtimeConversationRunStart", "runtimeConversationRunFinish"


class FixedLease:
    def current(self):
        return LEASE


def until(condition):
    """Wait for something that no event announces."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return result


def golden(name, value):
    """Compare with a golden file. `make golden` rewrites it."""
    path, text = TESTDATA / "golden" / name, json.dumps(value, indent=1, ensure_ascii=False) + "\n"
    if os.environ.get("UPDATE_GOLDEN"):
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, "utf-8")
    assert text == path.read_text("utf-8")


def random_json(rng, depth=4):
    def text():
        planes = (0x20, 0x80, 0x800, 0xD800)
        high = [rng.randrange(0xE000, 0x10000), rng.randrange(0x10000, 0x110000)]
        codes = [rng.randrange(rng.choice(planes)) for _ in range(3)] + high
        return "".join(map(chr, rng.sample(codes, rng.randrange(4))))

    kind = rng.randrange(8 if depth else 6)
    if kind == 6:
        return [random_json(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == 7:
        return {text(): random_json(rng, depth - 1) for _ in range(rng.randrange(5))}
    bits = struct.unpack("d", rng.getrandbits(64).to_bytes(8, "little"))[0]
    near = round(rng.uniform(-9, 9), rng.randrange(17)) * 10.0 ** rng.randrange(-9, 24)
    whole = rng.randrange(-(2**53) + 1, 2**53) >> rng.randrange(53)
    plain = rng.choice([None, True, False, 0, -0.0])
    return (bits if math.isfinite(bits) else 1.5, near, whole, text(), plain, text())[kind]


def random_bytes(rng, count):
    return bytes(rng.getrandbits(rng.choice([7, 8])) for _ in range(count))


def runner(*args, input="", **options):
    return subprocess.run(
        [*RUNNER, *map(str, args)],
        input=input,
        capture_output=True,
        encoding="utf-8",
        timeout=60,
        **options,
    )


def read(page):
    return PAGES[page].read_text("utf-8")


def snippets(page, language="python"):
    """The code blocks of a page of the manual."""
    return re.findall(rf"^```{language}\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE)


def is_response(request):
    return request.json["type"] == "runtime_rpc_response"


def is_ending(request):
    return "state" in request.json


def is_gone(pid):
    """True once a process has ended, reaped or not."""
    if not IS_POSIX:
        return _is_gone_on_windows(int(pid))
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] in ("", "Z")


def _is_gone_on_windows(pid):
    import _winapi

    try:
        handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)
    except OSError:
        return True
    has_ended = _winapi.WaitForSingleObject(handle, 0) == _winapi.WAIT_OBJECT_0
    _winapi.CloseHandle(handle)
    return has_ended


def command_line(*words):
    return (shlex.join if IS_POSIX else subprocess.list2cmdline)(list(map(str, words)))


def posix_only(what):
    """Mark a test that uses something which Windows lacks."""
    return pytest.mark.skipif(not IS_POSIX, reason=f"Windows has no {what}")


CAT = command_line(sys.executable, "-c", "import sys; sys.stdout.write(sys.stdin.read())")


def path_of(file_url):
    return Path(url2pathname(urlsplit(file_url).path))


def with_library(name):
    """Mark a test that uses a library which `make windows` does not install."""
    is_missing = not IS_POSIX and importlib.util.find_spec(name) is None
    return pytest.mark.skipif(is_missing, reason=f"{name} is not installed")


def session(harness):
    return harness._core.latest


def _has_sandbox():
    trial = ["bwrap", "--dev-bind", "/", "/", "--unshare-user", "true"]
    return shutil.which("bwrap") and not subprocess.run(trial, capture_output=True).returncode


HAS_SANDBOX = bool(_has_sandbox())
SANDBOX_IF_ANY = [] if HAS_SANDBOX else ["--no-sandbox"]


def needs(present, what):
    """Skip a test whose tool is missing, unless everything was meant to be installed."""
    if not present:
        (pytest.fail if os.environ.get("NOTHING_IS_OPTIONAL") else pytest.skip)(f"needs {what}")
