"""State folders that are copied, restored from a backup, or bound to be lost with a container."""

import os
import shutil
from pathlib import Path

import pytest

from beeos import Harness, backoff
from beeos.errors import ConfigError
from beeos.lease import _identity
from support import IS_POSIX, PATIENCE, QUICK, TESTDATA, runner, until

REGISTER = "runtimeRegister"


@pytest.fixture(autouse=True)
def quick_startup(monkeypatch):
    monkeypatch.setattr(backoff, "STARTUP", QUICK)


@pytest.fixture
def start(cloud, stack):
    def begin(name, **settings):
        harness = Harness(**{**cloud.settings, **settings})
        harness.on_prompt(lambda prompt: name)
        return stack.enter_context(harness)

    return begin


def is_kept_waiting(cloud, harness):
    cloud.wait_until(lambda: [r.status for r in cloud.requests(REGISTER)].count(409) >= 3)
    return not harness.stats()["ready"]


@pytest.mark.parametrize(
    "how", ["a copy", "the identity alone", "into a used folder", "read with no disk"]
)
def test_a_copy_waits_for_the_original_and_then_takes_over(cloud, start, tmp_path, caplog, how):
    first, copy = cloud.serve(lambda prompt: "first"), tmp_path / "copy"
    if how == "into a used folder":
        _identity.save(copy, _identity.fresh())
        shutil.copy(cloud.state_dir / _identity.FILE_NAME, copy)
    else:
        shutil.copytree(cloud.state_dir, copy)
    if how == "the identity alone":
        (copy / _identity.PLACE_NAME).unlink()

        def is_copied_late_enough():
            (copy / _identity.FILE_NAME).unlink()
            path = shutil.copy(cloud.state_dir / _identity.FILE_NAME, copy)
            return not _identity.is_original(Path(path), "")

        until(is_copied_late_enough)
    settings = {"journal": "memory"} if how == "read with no disk" else {"state_dir": copy}
    second = start("second", **settings)
    assert is_kept_waiting(cloud, second) and "it must be stopped first" in caplog.text
    assert {cloud.prompt("who?").wait().text for _ in range(4)} == {"first"}
    first.stop()
    cloud.expire_lease()
    assert cloud.prompt("who?").wait().text == "second"


def test_a_moved_folder_is_a_copy_too(cloud, start, tmp_path):
    cloud.serve(lambda prompt: "first").stop()
    cloud.state_dir.rename(tmp_path / "moved")
    assert is_kept_waiting(cloud, start("moved", state_dir=tmp_path / "moved"))


def test_a_cloned_machine_is_a_copy_too(cloud, start):
    cloud.serve(lambda prompt: "first").stop()
    shutil.copyfile(TESTDATA / "identity" / "place-v1", cloud.state_dir / _identity.PLACE_NAME)
    assert is_kept_waiting(cloud, start("clone"))


@pytest.mark.parametrize("how", ["as it is", "by a link", "of a release that noted no place"])
def test_a_restart_in_the_same_folder_resumes_at_once(cloud, start, tmp_path, monkeypatch, how):
    cloud.serve(lambda prompt: "first").stop()
    folder = cloud.state_dir
    if how == "by a link" and IS_POSIX:
        os.symlink(folder, folder := tmp_path / "link")
    elif "release" in how:
        monkeypatch.setattr(_identity, "_SAVING_TAKES", PATIENCE)  # however slow this disk is
        (folder / _identity.PLACE_NAME).unlink()
    assert start("again", state_dir=folder).lease.wait(PATIENCE).runtime_epoch == "1"


@pytest.mark.parametrize("fenced_retry", [backoff.FENCED, None])
def test_a_backup_that_is_restored_over_the_folder_serves(cloud, start, tmp_path, fenced_retry):
    for number in range(3):
        cloud.serve(lambda prompt: "earlier").stop()
        cloud.expire_lease()
        if number == 0:
            shutil.copytree(cloud.state_dir, tmp_path / "backup")
    shutil.copytree(tmp_path / "backup", cloud.state_dir, dirs_exist_ok=True)
    restored = start("restored", fenced_retry=fenced_retry)
    assert cloud.prompt("who?").wait().text == "restored"
    assert restored.lease.current().journal_generation == "4"


def test_a_restart_does_not_get_round_a_fence(cloud, start):
    first = cloud.serve(lambda prompt: "first")
    first.stop()
    cloud.fence_lease(3600)
    again = start("again")
    cloud.wait_until(lambda: len(cloud.requests(REGISTER)) > 5)
    tried = {each.json["registrationId"] for each in cloud.requests(REGISTER)}
    assert len(tried) == 2 and not again.stats()["ready"]


@pytest.mark.parametrize("sign", ["container", "KUBERNETES_SERVICE_HOST", "a file"])
def test_a_container_begins_no_identity_in_the_default_folder(
    cloud, new_leases, monkeypatch, tmp_path, sign
):
    if sign == "a file":
        monkeypatch.setattr(_identity, "_CONTAINER_FILES", [__file__])
    else:
        monkeypatch.setenv(sign, "yes")
    for subject in (Harness(**{**cloud.settings, "state_dir": None}), new_leases(state_dir=None)):
        with pytest.raises(ConfigError, match="--state-dir"):
            subject.start()
    assert not cloud.requests()
    cloud.serve(print, state_dir=tmp_path / "xdg" / "beeos" / cloud.instance_id).stop()
    assert cloud.serve(print, state_dir=None).stats()["ready"]  # the identity is there now


def test_the_doctor_says_so_too(cloud):
    env = {**os.environ, **cloud.environment, "container": "podman", "BEEOS_STATE_DIR": ""}
    done = runner("doctor", env=env)
    assert done.returncode == 2 and "FAIL  state: this is a container" in done.stdout
    assert runner("doctor", "--journal", "memory", env=env).returncode == 0
