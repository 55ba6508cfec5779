"""The doctor, the health port and the logs."""

import errno
import json
import os
import queue
import socket
import subprocess
import threading

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from beeos import Harness, keygen
from beeos._net.server import Server
from beeos.errors import ConfigError
from support import (
    APPEND,
    IS_POSIX,
    PATIENCE,
    RUN_START,
    SANDBOX_IF_ANY,
    posix_only,
    runner,
    session,
    until,
)


@pytest.fixture
def doctor(cloud):
    return lambda *args: runner("doctor", *args, env={**os.environ, **cloud.environment})


def test_the_doctor_leaves_a_live_harness_alone(cloud, doctor):
    cloud.serve(lambda prompt: "alive")
    done = doctor(*SANDBOX_IF_ANY)
    assert done.returncode == 0 and "a harness is running" in done.stdout
    assert {line.split()[0] for line in done.stdout.splitlines()} == {"ok"}
    assert len(cloud.requests("runtimeRegister")) == 1
    assert (cloud.prompt("x").wait().text, cloud.epoch) == ("alive", 1)


@pytest.mark.cloud(clock_offset=900)
def test_the_doctor_warns_of_the_clock_and_the_keys_mode_and_writes_nothing(cloud, doctor):
    cloud.key_file.chmod(0o644)
    done = doctor()
    assert done.returncode == 0 and "warn  clock" in done.stdout
    assert ("chmod 600" in done.stdout) == IS_POSIX
    assert not cloud.state_dir.exists() and not cloud.requests("runtimeRegister")


def test_the_doctor_notices_a_misspelt_variable(doctor, monkeypatch):
    monkeypatch.setenv("BEEOS_WORKER", "2")
    assert "BEEOS_WORKER is not read; did you mean BEEOS_WORKERS?" in doctor().stdout


def test_the_doctor_says_what_to_fix(cloud, doctor, tmp_path, stack):
    cloud.serve(print).stop()  # the cloud now knows its key
    keygen(tmp_path / "other.json")
    (tmp_path / "spoilt").mkdir()
    (tmp_path / "spoilt" / "runtime-registration-identity.json").write_text("{")
    closed = stack.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    for flag, value, code, said in [
        ("--instance-id", "mine", 2, "FAIL  settings: BEEOS_INSTANCE_ID"),
        ("--key-file", tmp_path / "none", 2, "FAIL  key"),
        ("--key-file", tmp_path / "other.json", 1, "that this key is bound"),
        ("--state-dir", tmp_path / "spoilt", 1, "Repair or restore it"),
        ("--state-dir", tmp_path / "other.json" / "x", 1, "choose another"),
        ("--message-url", "http://{}:{}".format(*closed.getsockname()), 1, "Check the URL"),
        ("--message-url", cloud.gateway_url, 1, "Is this the Message Service's URL?"),
    ]:
        done = doctor(flag, value)
        assert (done.returncode, said in done.stdout) == (code, True), done.stdout + done.stderr


def get(harness, path):
    return requests.get(
        "http://{}:{}".format(*session(harness)._health.address) + path, timeout=PATIENCE
    )


def test_metrics_are_the_numbers_of_stats(cloud, gate):
    harness = cloud.serve(lambda prompt: str(prompt.text == "now" or gate.wait()), health_port=0)
    cloud.prompt("now").wait()
    cloud.prompt("later")
    until(lambda: harness.stats()["handlers_running"])
    families = text_string_to_metric_families(get(harness, "/metrics").text)
    served = {
        (s.name, *s.labels.values()): s.value
        for each in families
        if each.type != "histogram"
        for s in each.samples
    }
    expected = {}
    for name, value in harness.stats().items():
        rows = {(k,): v for k, v in value.items()} if isinstance(value, dict) else {(): value}
        expected.update({(f"beeos_{name}", *label): number for label, number in rows.items()})
    gate.set()
    assert served == expected and served["beeos_operations_total", "succeeded"] == 1
    assert session(harness)._health.address[0] == "127.0.0.1"


def test_readiness_follows_the_lease_and_liveness_does_not(cloud):
    harness = cloud.serve(print, health_port=0)
    assert [get(harness, path).status_code for path in ("/readyz/", "/x")] == [200, 404]
    refusal = cloud.inject("runtimeRegister", status=503, times=10**6)
    cloud.expire_lease()
    until(lambda: get(harness, "/readyz").status_code == 503)
    assert get(harness, "/healthz").status_code == 200
    refusal.clear()
    until(lambda: get(harness, "/readyz").ok)


def test_a_silent_or_rude_client_does_not_stop_the_probes(cloud):
    harness = cloud.serve(print, health_port=0)
    for data in (b"", b"\r\n\r\n", b"GET /\xff\r\n\r\n"):
        with socket.create_connection(session(harness)._health.address) as client:
            client.sendall(data)
            assert get(harness, "/healthz").ok


def test_a_taken_health_port_is_a_setting_to_fix(cloud):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        harness = Harness(**cloud.settings, health_port=taken.getsockname()[1])
        with pytest.raises(ConfigError, match="health port"):
            harness.start()


@posix_only("SIGTERM")
def test_json_logs_carry_the_operation_and_the_trace_shows_a_refused_shape(cloud, spawn, tmp_path):
    (tmp_path / "bot.py").write_text("def answer(prompt): 1 / 0")
    cloud.inject(RUN_START, status=422, message="unknown field runtimeRunId")
    flags = "--log-format", "JSON", "--log-level", "trace"
    with open(tmp_path / "log", "w") as log:
        process = spawn("run", "bot.py:answer", *flags, stdout=subprocess.DEVNULL, stderr=log)
    prompt = cloud.prompt("x").wait()
    process.terminate()
    assert process.wait(PATIENCE) == 0
    text = (tmp_path / "log").read_text()
    entries = [json.loads(line) for line in text.splitlines()]
    (failure,) = (entry for entry in entries if "exception" in entry)
    assert failure["operation_id"] == prompt.id and "ZeroDivisionError" in failure["exception"]
    (refused,) = (each["message"] for each in entries if "-> 422" in each["message"])
    assert prompt.params["runtimeRunId"] in refused and "unknown field" in refused
    sent = cloud.requests(APPEND)[0].headers
    assert sent["authorization"][7:] not in text and sent["x-beeos-execution-grant"] not in text


def test_a_server_pauses_while_accept_fails():
    pauses, failing = queue.Queue(), threading.Event()

    class Exhausted(socket.socket):
        def accept(self):
            failing.wait()
            raise OSError(errno.EMFILE, "Too many open files")

    server = Server("health", Exhausted(), print, 1)
    wait = server._closed.wait
    server._closed.wait = lambda seconds: pauses.put(seconds) or wait(seconds)
    failing.set()
    assert pauses.get(timeout=PATIENCE) >= 0.1
    server.close()
