"""The registration identity and its file, which the vendor's SDK reads and writes too."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import socket
import time
import uuid
from pathlib import Path
from typing import NamedTuple

from .._runtime.host import expand, private_file, private_folder, replace_file, steady
from ..errors import ConfigError, ProtocolError, StateError
from ..wire._json import as_object, counter, format_time, need, parse_time

FILE_NAME = "runtime-registration-identity.json"
PLACE_NAME = "place"
_VERSION = _PLACE_VERSION = 1
_CONTAINER_VARIABLES = ("container", "KUBERNETES_SERVICE_HOST")
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")
_OPEN_ELSEWHERE = (5, 32)  # Windows' errors for replacing a file that some program has open

log = logging.getLogger("beeos.lease")


class Identity(NamedTuple):
    registrationId: str
    handlerIdentity: str
    journalStoreId: str
    journalGeneration: str

    def rolled(self, generation: int | None = None) -> Identity:
        if generation is None:
            generation = int(self.journalGeneration) + 1
        return self._replace(registrationId=str(uuid.uuid4()), journalGeneration=str(generation))


def fresh() -> Identity:
    return Identity(str(uuid.uuid4()), str(uuid.uuid4()), str(uuid.uuid4()), "1")


def derived(instance_id: str) -> Identity:
    """An identity for a machine that saves nothing: its store id is the same at every start."""
    handler, store = (
        str(uuid.uuid5(uuid.NAMESPACE_URL, f"beeos:{name}:{instance_id}"))
        for name in ("handler", "store")
    )
    return Identity(str(uuid.uuid4()), handler, store, "1")


def state_folder(
    given: str | os.PathLike[str] | None, instance_id: str, saving: bool = True
) -> Path:
    """A harness and a lone lease client share the default, and so the identity that Cloud knows."""
    home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    try:
        return Path(expand(given or Path(home, "beeos", instance_id))).absolute()
    except ConfigError:
        if given:
            raise
        if saving:
            raise ConfigError(
                "there is no home for the state folder; set BEEOS_STATE_DIR"
            ) from None
        return Path(os.devnull)  # nothing is to be found in it


def check_default_folder(folder: Path) -> None:
    """Refuse to begin an identity in a default folder that is likely to be thrown away."""
    in_container = any(map(os.environ.get, _CONTAINER_VARIABLES)) or any(
        map(os.path.exists, _CONTAINER_FILES)
    )
    if in_container and load(folder) is None:
        raise ConfigError(
            f"this is a container, where the default state folder {folder} is easily lost, and "
            "Cloud then refuses the instance until its owner resets it. Name a folder on a lasting "
            "volume with --state-dir, BEEOS_STATE_DIR or state_dir="
        )


def load(folder: Path) -> Identity | None:
    path = folder / FILE_NAME
    try:
        fields = as_object(json.loads(path.read_bytes()))
        fields = {name: str(value).strip() for name, value in fields.items() if value is not None}
        if fields.get("version", str(_VERSION)) != str(_VERSION):
            raise StateError(f"it is of version {fields['version']}, and this release reads 1")
        registration, handler, store = (need(fields, name, str) for name in Identity._fields[:3])
        return Identity(registration, handler, store, counter(fields, "journalGeneration"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Exception as error:
        cause = str(error).replace("the answer", "it")
        if isinstance(error, json.JSONDecodeError):
            cause = f"it is not valid JSON ({cause})"
        raise StateError(
            f"the identity file {path} cannot be used: {cause}. It was left untouched. Repair or "
            "restore it: with a new one, Cloud refuses the instance until its owner resets it"
        ) from None


def save(folder: Path, identity: Identity) -> None:
    """Replace the file in one step, on the disk before this returns."""
    path = folder / FILE_NAME
    document = {"version": _VERSION, **identity._asdict(), "updatedAt": format_time(time.time())}
    try:
        private_folder(folder)
        replace_file(path, json.dumps(document, indent=2) + "\n")
        note_place(folder, identity.registrationId)
    except OSError as error:
        is_busy = getattr(error, "winerror", None) in _OPEN_ELSEWHERE and path.is_file()
        message = f"the identity file {path} cannot be written: {error.strerror}"
        raise StateError(message, code="busy" if is_busy else None) from None


class IdentityStore:
    """The identity in use, which is saved before it is used unless `saving` is off.

    While a reader keeps the file from being replaced, the save is put off. That is safe: the file
    has the same store id, and Cloud tells the right generation to a start that has an old one.
    """

    def __init__(
        self,
        state_dir: str | os.PathLike[str] | None,
        instance_id: str,
        handler_identity: str | None,
        *,
        saving: bool,
    ) -> None:
        self.folder = state_folder(state_dir, instance_id, saving)
        self._is_default_folder, self._instance_id = not state_dir, instance_id
        self._handler_identity, self._saving = handler_identity, saving
        self._is_put_off = False
        self.resumed: Identity | None = None  # an earlier start's, until it has won a lease

    def open(self) -> None:
        """Continue the saved identity, or begin one."""
        if self._saving and self._is_default_folder:
            check_default_folder(self.folder)
        saved = load(self.folder)
        identity = saved or (fresh() if self._saving else derived(self._instance_id))
        if self._handler_identity not in (None, identity.handlerIdentity):
            identity = identity._replace(handlerIdentity=str(self._handler_identity))
        # A process that saves nothing holds no folder, so others may be using the same file.
        may_resume = (
            self._saving
            and identity == saved
            and is_original(self.folder / FILE_NAME, identity.registrationId)
        )
        if saved and not may_resume:
            log.info("the saved registration may be in use elsewhere, so a new one is made")
            identity = identity.rolled()
        self.resumed = saved if may_resume else None
        self._adopt(identity)

    def roll(self, generation: int | None) -> None:
        self._adopt(self.identity.rolled(generation))

    def save_if_lost(self) -> bool:
        """Save the identity again if its file was deleted, damaged or replaced."""
        if not self._saving:
            return False
        if self._is_put_off:
            self._adopt(self.identity)
            return False
        has_place = is_noted(self.folder, self.identity.registrationId)
        with contextlib.suppress(StateError):
            if has_place and load(self.folder) == self.identity:
                return False
        save(self.folder, self.identity)
        return True

    def _adopt(self, identity: Identity) -> None:
        try:
            if self._saving:
                save(self.folder, identity)
            self._is_put_off = False
        except StateError as error:
            if error.code != "busy":
                raise
            if not self._is_put_off:
                log.warning("%s. It is saved once no other program has it open", error)
            self._is_put_off = True
        self.identity = identity


# Telling the state folder in which an identity was saved from a copy of it.
#
# Replaying a saved registration resumes its lease, even while another process holds that lease. So
# only the original may replay. A copy registers anew, and Cloud then makes it wait for the other.
#
# Beside the identity, a file notes where that very registration was saved: in which folder of which
# disk, since which boot of which machine. A copy, a snapshot and a clone all differ in one of
# those.


_SAVING_TAKES = 0.25  # seconds


def note_place(folder: Path, registration_id: str) -> None:
    private_file(folder / PLACE_NAME)
    (folder / PLACE_NAME).write_bytes(_describe_place(folder, registration_id))


def is_noted(folder: Path, registration_id: str) -> bool:
    with contextlib.suppress(OSError):
        return (folder / PLACE_NAME).read_bytes() == _describe_place(folder, registration_id)
    return False


def is_original(identity_file: Path, registration_id: str) -> bool:
    """When in doubt it says no, which costs only the wait for the last lease to run out."""
    folder = identity_file.parent
    if (folder / PLACE_NAME).exists():
        return is_noted(folder, registration_id)
    # Earlier releases and the vendor's SDK note no place. But copying a file changes its ctime.
    with contextlib.suppress(OSError, KeyError, ProtocolError):
        saved_at = parse_time(str(json.loads(identity_file.read_bytes())["updatedAt"]))
        booted_at = time.time() - steady()
        return (
            saved_at > booted_at and abs(identity_file.stat().st_ctime - saved_at) < _SAVING_TAKES
        )
    return False


def _describe_place(folder: Path, registration_id: str) -> bytes:
    boot_id = Path("/proc/sys/kernel/random/boot_id")  # only Linux has it
    machine = boot_id.read_text() if boot_id.exists() else socket.gethostname()
    # The path counts too: a live harness whose folder is moved away goes on in a new one.
    status, path = folder.stat(), os.path.realpath(folder)
    facts = registration_id, machine, status.st_dev, status.st_ino, path
    digest = hashlib.sha256(ascii(facts).encode())
    return f"{_PLACE_VERSION} {digest.hexdigest()}\n".encode()
