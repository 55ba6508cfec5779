"""A standby beside a lost state folder, and the order of a stop."""

import shutil
import sys

import pytest

from beeos import Harness
from beeos.harness import _session
from support import PATIENCE, session, until

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs open-file locks")


@pytest.fixture
def standby(cloud, monkeypatch):
    monkeypatch.setattr(_session, "_STANDBY_POLL", 0.01)
    harness = Harness(**cloud.settings, standby=True)
    harness.on_prompt(lambda prompt: "standby")
    yield harness
    harness.stop()


def identities(cloud):
    return {request.json["journalStoreId"] for request in cloud.requests("runtimeRegister")}


@on_linux
@pytest.mark.parametrize("how", ["deleted", "replaced", "without its lock"])
def test_a_lost_folder_is_left_to_the_live_harness(cloud, standby, tmp_path, monkeypatch, how):
    looks, must_wait = [], _session.Standby.must_wait
    monkeypatch.setattr(
        _session.Standby, "must_wait", lambda self: looks.append(1) or must_wait(self)
    )
    live = cloud.serve(lambda prompt: "live")
    standby.start()
    if how == "without its lock":
        (cloud.state_dir / "lock").unlink()
    else:
        cloud.state_dir.rename(tmp_path / "gone")
        if how == "replaced":
            shutil.copytree(tmp_path / "gone", cloud.state_dir)
    looks.clear()
    until(lambda: len(looks) > 3)
    assert cloud.prompt("hi").wait().text == "live"
    live.stop()
    standby.lease.wait(PATIENCE)
    assert cloud.prompt("hi").wait().text == "standby" and len(identities(cloud)) == 1


@on_linux
def test_the_identity_outlives_both_the_folder_and_the_live_harness(cloud, standby, spawn):
    live = spawn("run", "--exec", "cat")
    cloud.prompt("hi").wait()
    standby.start()
    shutil.rmtree(cloud.state_dir)
    live.kill()
    standby.lease.wait(PATIENCE)
    assert len(identities(cloud)) == 1


def test_every_part_stops_even_after_one_fails(cloud, standby, monkeypatch):
    live = cloud.serve(lambda prompt: "live")
    standby.start()
    monkeypatch.setattr(session(live)._roster, "drain", lambda *_: 1 / 0)
    live.stop()
    assert "ZeroDivisionError" in str(live.error) and live.realtime.state == "disconnected"
    assert standby.lease.wait(PATIENCE)
