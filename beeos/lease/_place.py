"""Telling the state folder in which an identity was saved from a copy of it.

Replaying a saved registration resumes its lease, even while another process holds that lease. So
only the original may replay. A copy registers anew, and Cloud then makes it wait for the other.

Beside the identity, a file notes where that very registration was saved: in which folder of which
disk, since which boot of which machine. A copy, a snapshot and a clone all differ in one of those.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import socket
import time
from pathlib import Path

from .._runtime.clock import steady
from .._runtime.paths import private_file
from ..errors import ProtocolError
from ..wire._time import parse_time

FILE_NAME = "place"
_VERSION = 1
_SAVING_TAKES = 0.25  # seconds


def note(folder: Path, registration_id: str) -> None:
    private_file(folder / FILE_NAME)
    (folder / FILE_NAME).write_bytes(_describe(folder, registration_id))


def is_noted(folder: Path, registration_id: str) -> bool:
    with contextlib.suppress(OSError):
        return (folder / FILE_NAME).read_bytes() == _describe(folder, registration_id)
    return False


def is_original(identity_file: Path, registration_id: str) -> bool:
    """When in doubt it says no, which costs only the wait for the last lease to run out."""
    folder = identity_file.parent
    if (folder / FILE_NAME).exists():
        return is_noted(folder, registration_id)
    # Earlier releases and the vendor's SDK note no place. But copying a file changes its ctime.
    with contextlib.suppress(OSError, KeyError, ProtocolError):
        saved_at = parse_time(str(json.loads(identity_file.read_bytes())["updatedAt"]))
        booted_at = time.time() - steady()
        return (
            saved_at > booted_at and abs(identity_file.stat().st_ctime - saved_at) < _SAVING_TAKES
        )
    return False


def _describe(folder: Path, registration_id: str) -> bytes:
    boot_id = Path("/proc/sys/kernel/random/boot_id")  # only Linux has it
    machine = boot_id.read_text() if boot_id.exists() else socket.gethostname()
    # The path counts too: a live harness whose folder is moved away goes on in a new one.
    status, path = folder.stat(), os.path.realpath(folder)
    facts = registration_id, machine, status.st_dev, status.st_ino, path
    digest = hashlib.sha256(ascii(facts).encode())
    return f"{_VERSION} {digest.hexdigest()}\n".encode()
