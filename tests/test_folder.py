"""The state folder, when it is copied, forked over, deleted or replaced under a live harness."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from beeos import Harness, journal
from beeos.errors import StateError
from support import CAT, IS_POSIX, PATIENCE, posix_only, runner, session, until

IDENTITY = "runtime-registration-identity.json"
# The lock and the journal as the first release takes and opens them.
FIRST_RELEASE = """
import sqlite3, sys
lock = sqlite3.connect(sys.argv[1] + "/lock", timeout=0)
lock.execute("PRAGMA journal_mode = MEMORY")
lock.execute("BEGIN EXCLUSIVE")
print("held", flush=True)
sys.stdin.read()
"""
FIRST_RELEASES_DOCTOR = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1] + "/journal.sqlite3")
db.execute("SELECT * FROM operations").fetchall()
db.close()
"""


def python(code, folder):
    command = [sys.executable, "-c", code, folder]
    return subprocess.run(command, input="", capture_output=True, text=True, timeout=60)


def test_a_backup_from_inside_lets_nobody_in_and_nothing_damage_the_journal(cloud, tmp_path):
    cloud.serve(lambda prompt: "fine")
    cloud.prompt("before").wait()
    shutil.copytree(cloud.state_dir, tmp_path / "backup")
    files, env = (
        {p: p.stat().st_ino for p in cloud.state_dir.iterdir()},
        {**os.environ, **cloud.environment},
    )
    assert "in use" in runner("run", "--exec", CAT, env=env).stderr
    assert "is locked" in python(FIRST_RELEASE, cloud.state_dir).stderr
    assert "a harness is running" in runner("doctor", env=env).stdout
    assert python(FIRST_RELEASES_DOCTOR, cloud.state_dir).returncode == 0
    assert {path: path.stat().st_ino for path in cloud.state_dir.iterdir()} == files
    assert cloud.prompt("after").wait().text == "fine"


def test_the_first_release_keeps_this_one_out(cloud, spawn):
    cloud.state_dir.mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    spawn("-c", FIRST_RELEASE, cloud.state_dir, program=[sys.executable], **pipes).stdout.readline()
    with pytest.raises(StateError, match="in use"):
        Harness(**cloud.settings).start()


@posix_only("fork")
def test_a_forked_child_does_not_keep_the_folder_past_its_parents_death(cloud, spawn):
    code = (
        "import os, sys, beeos\nbeeos.Harness.from_env().start()\n"
        "if not os.fork(): print(flush=True)\nsys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    parent = spawn("-c", code, program=[sys.executable], **pipes)
    parent.stdout.readline()
    parent.kill()
    parent.wait()
    cloud.expire_lease()
    assert cloud.serve(print).stats()["ready"]


@pytest.mark.cloud(lease_ttl=2)
@pytest.mark.parametrize("how", ["emptied of its identity", *["deleted", "replaced"] * IS_POSIX])
def test_a_lost_folder_is_noticed_and_written_again(cloud, tmp_path, caplog, how):
    ran = []
    harness = cloud.serve(ran.append)
    shutil.copytree(cloud.state_dir, tmp_path / "old")
    (tmp_path / "old" / IDENTITY).write_text("{")
    first, store = cloud.prompt("one").wait(), harness.lease.current().journal_store_id
    chores = session(harness)._keeper.chores

    def lose():
        chores.remove(lose)
        if how == "emptied of its identity":
            (cloud.state_dir / IDENTITY).unlink()
        else:
            shutil.rmtree(cloud.state_dir)
        if how == "replaced":
            os.rename(tmp_path / "old", cloud.state_dir)

    # On the thread that restores the folder, which so cannot make a new one between two steps.
    chores.insert(0, lose)
    until(lambda: "the identity in" in caplog.text)
    beats = len(cloud.requests("runtimeHeartbeat"))
    cloud.wait_until(lambda: len(cloud.requests("runtimeHeartbeat")) > beats + 1)
    with pytest.raises(StateError, match="in use"):
        Harness(**cloud.settings).start()
    second = cloud.prompt("two").wait()
    harness.stop()
    assert json.loads((cloud.state_dir / IDENTITY).read_text())["journalStoreId"] == store
    kept = session(cloud.serve(harness))._services.journal
    assert [kept.find(each.id).state for each in (first, second)] == ["settled", "settled"]


@posix_only("way to delete an open file")
def test_a_folder_deleted_just_before_a_stop_still_gets_its_identity(cloud):
    harness = cloud.serve(print)
    shutil.rmtree(cloud.state_dir)
    harness.stop()
    harness.start()
    assert harness.lease.wait(PATIENCE).runtime_epoch == "1"


def test_reading_a_closed_journal_leaves_no_file_behind(cloud):
    cloud.serve(print).stop()
    before = sorted(cloud.state_dir.iterdir())
    assert journal.unsettled(cloud.state_dir) == [] and sorted(cloud.state_dir.iterdir()) == before
