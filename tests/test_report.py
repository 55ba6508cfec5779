"""`doctor --report`."""

import os
import re
import subprocess

import pytest

from support import PATIENCE, RUN_FINISH, posix_only, runner


def test_a_report_says_what_cloud_took_and_holds_nothing_private(cloud, spawn, tmp_path):
    cloud.inject(RUN_FINISH, status=422, code="unknown_field", message="my-secret-words", times=99)
    process = spawn("doctor", "--report", "--agent-name", "Clerk", stdout=subprocess.PIPE)
    assert b"takes the instance's lease" in process.stdout.readline()
    cloud.wait_until(lambda: cloud._realtime.connections and cloud.agents)
    first, second = cloud.prompt("my-secret-words").wait(), cloud.prompt("more")
    cloud.wait_until(lambda: second.text)
    cloud.press_stop(second)
    second.wait()
    file_id = cloud.add_file(b"my-secret-words", "my-secret-words.txt")
    cloud.prompt("file", attachments=[{"type": "file", "blobRef": file_id}])
    assert process.wait(PATIENCE) == 0
    text = (tmp_path / "beeos-report.txt").read_text()
    found = {name: verdict for verdict, name in re.findall(r"^(\w.{8})  (.*)", text, re.M)}
    assert [name for name in found if found[name].strip() == "refused"] == ["runs/finish"]
    assert "422 unknown_field" in text and "A2A 1.0: " in text
    assert found["terminal frames"].strip() == found["U+0000 is refused"].strip() == "untried"
    # The report ends before the first heartbeat is due, unless the machine is slow.
    assert {name for name in found if found[name].strip() == "not seen"} - {
        "connection status in a heartbeat"
    } == {"history boundary", "Stop as session/cancel", "conversation by context"}
    assert not [each for each in cloud.requests("agentConnectorMcp") if b"tools/" in each.body]
    private = [*cloud._leases.latest.credentials, *first._ledger.grants, *cloud._realtime._tokens]
    assert not [each for each in [*private, "my-secret", "Clerk", "inst_"] if each in text]
    assert not re.search(r"[0-9a-f]{8}-", text)


@pytest.mark.cloud(agent_finds_inputs=False, a2a_version="0.3")
@posix_only("SIGTERM")
def test_a_less_kind_cloud_shows_in_the_report(cloud, spawn, tmp_path):
    cloud.inject("agentConnectorMcp", status=403, code="no_connector")
    cloud.inject("agentGet", status=200, body={"name": "Clerk", "version": 1})
    process = spawn("doctor", "--report")
    cloud.wait_until(lambda: cloud._realtime.connections)
    cloud.prompt("hi").wait()
    cloud.prompt("file", files={"a.txt": b"a"}).wait()
    process.terminate()
    assert process.wait(PATIENCE) == 0
    text = (tmp_path / "beeos-report.txt").read_text()
    refused = {"attachment among the agent's files", "agent's resource_version", "MCP initialize"}
    assert set(re.findall("^refused +(.*)", text, re.M)) == refused and "A2A 0.3: " in text


def test_it_refuses_beside_a_live_harness(cloud, tmp_path):
    cloud.serve(print)
    done = runner("doctor", "--report", cwd=tmp_path, env={**os.environ, **cloud.environment})
    assert done.returncode == 1 and "a harness is running" in done.stderr
    assert len(cloud.requests("runtimeRegister")) == 1


def test_a_refused_start_keeps_the_earlier_report(cloud, tmp_path):
    report = tmp_path / "beeos-report.txt"
    report.write_text("an earlier report")
    cloud.state_dir.mkdir(exist_ok=True)
    (cloud.state_dir / "runtime-registration-identity.json").write_text("damaged")
    done = runner("doctor", "--report", cwd=tmp_path, env={**os.environ, **cloud.environment})
    assert done.returncode == 1 and "left as it was" in done.stdout
    assert report.read_text() == "an earlier report"


@pytest.mark.parametrize(
    "order",
    [
        pytest.param(
            order,
            marks=pytest.mark.cloud(
                newest_first=order == "newest", latest_offset_per_page=per_page
            ),
        )
        for order, per_page in (("oldest", True), ("newest", True), ("oldest", False))
    ],
)
@posix_only("SIGTERM")
def test_the_order_of_pages_is_found_whatever_latest_offset_means(cloud, spawn, tmp_path, order):
    process = spawn("doctor", "--report")
    cloud.prompt("hi").wait()
    process.terminate()
    assert process.wait(PATIENCE) == 0
    assert f"{order} first" in (tmp_path / "beeos-report.txt").read_text()
