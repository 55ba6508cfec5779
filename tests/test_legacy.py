"""At home in somebody else's process: its forks, threads, logging, paths and words."""

import gzip
import io
import os
import signal
import subprocess

import pytest

from beeos import Harness, gateway, journal, keygen, load_key
from beeos.delivery import _intake
from beeos.errors import BeeOSError, ConfigError
from beeos.lease import _keeper
from support import PATIENCE, RUNNER, posix_only


@pytest.fixture
def run(spawn, tmp_path):
    def start(code, *flags, **options):
        (tmp_path / "bot.py").write_text(code)
        return spawn("run", "bot.py:answer", *flags, **options)

    return start


@posix_only("fork")
def test_a_child_that_is_terminated_right_after_its_fork_ends(cloud, run):
    run("""
import multiprocessing, time
def answer(prompt):
    for _ in range(30):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[5])
        child.start(); child.terminate(); child.join()
        yield f"{child.exitcode} "
""")
    assert set(cloud.prompt("hi").wait().text.split()) == {"-15"}


@posix_only("PID namespaces")
def test_as_pid_1_it_leaves_no_zombie_steals_no_status_and_drains(cloud, run):
    unshare = ["unshare", "-pf", "--mount-proc", "--kill-child"]
    allowed = subprocess.run(["sh", "-c", " ".join([*unshare, "true"])], capture_output=True)
    if allowed.returncode:
        pytest.skip("needs the right to make a PID namespace")
    code = """
import os, subprocess, time
def answer(prompt):
    mine = subprocess.Popen(["sh", "-c", "true & echo $!; exit 7"], stdout=subprocess.PIPE)
    orphan = int(mine.stdout.read())
    while os.path.exists(f"/proc/{orphan}"):
        time.sleep(0.01)
    os.kill(1, 15)
    return str(mine.wait())
"""
    process = run(code, program=[*unshare, *RUNNER])
    assert cloud.prompt("hi").wait().text == "7" and process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    "stuck",
    [
        "threading.Thread(target=threading.Event().wait, daemon=False).start()",
        "concurrent.futures.ThreadPoolExecutor().submit(threading.Event().wait)",
    ],
)
@posix_only("SIGHUP")
def test_the_runner_exits_whatever_threads_are_left(cloud, run, tmp_path, stuck):
    code = """
import atexit, concurrent.futures, threading
atexit.register(lambda: open("cleaned", "w"))
def answer(prompt):
    STUCK
"""
    process = run(code.replace("STUCK", stuck))
    cloud.prompt("hi").wait()
    process.send_signal(signal.SIGHUP)
    assert process.wait(PATIENCE) == 0 and (tmp_path / "cleaned").exists()


def fail_first(monkeypatch, owner, name, times):
    real, calls = getattr(owner, name), []

    def failing(*args, **options):
        calls.append(name)
        return real(*args, **options) if len(calls) > times else 1 / 0

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize("name", ["read", "ack"])
def test_a_thread_recovers_from_an_unexpected_exception(cloud, monkeypatch, caplog, name):
    fail_first(monkeypatch, _intake.Client, name, 2)
    cloud.serve(lambda prompt: "fine")
    assert cloud.prompt("hi").wait().text == "fine" and "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(("owner", "name"), [(_intake.Client, "read"), (_keeper, "after_register")])
def test_or_else_the_harness_stops_with_the_cause(harness, monkeypatch, owner, name):
    fail_first(monkeypatch, owner, name, 999)
    with pytest.raises(BeeOSError, match="ZeroDivisionError"):
        harness.run()


LOGGING = """
import logging, logging.config, os
SET_UP
log = logging.getLogger("any.name")
def answer(prompt):
    log.info("their line")
    logging.getLogger("library").info("a library's line")
    1 / 0
"""
TO_FILE = {
    "version": 1,
    "handlers": {"f": {"class": "logging.FileHandler", "filename": "their.log"}},
}
ON_ROOT = {**TO_FILE, "root": {"handlers": ["f"], "level": "INFO"}}


@pytest.mark.parametrize(
    ("set_up", "in_file", "on_stderr"),
    [
        ("", [], ["their line", "ZeroDivision"]),
        ("os.environ['BEEOS_LOG_LEVEL'] = 'error'", [], ["ZeroDivision"]),
        ("logging.root.addHandler(logging.NullHandler())", [], ["their line", "ZeroDivision"]),
        ("logging.basicConfig(filename='their.log')", ["ZeroDivision"], []),
        (
            f"logging.config.dictConfig({ON_ROOT})",
            ["their line", "a library's line", "ZeroDivision"],
            [],
        ),
        (
            f"logging.config.dictConfig({ {**TO_FILE, 'loggers': {'any': {'handlers': ['f']}}} })",
            ["their line"],
            ["ZeroDivision"],
        ),
    ],
)
def test_a_targets_own_logging_wins(cloud, run, tmp_path, set_up, in_file, on_stderr):
    (tmp_path / "their.log").touch()
    process = run(LOGGING.replace("SET_UP", set_up), stderr=subprocess.PIPE, text=True)
    cloud.prompt("hi").wait()
    process.terminate()
    texts = (tmp_path / "their.log").read_text(), process.communicate(timeout=PATIENCE)[1]
    lines = ["their line", "a library's line", "ZeroDivision"]
    assert [[line for line in lines if line in text] for text in texts] == [in_file, on_stderr]


@pytest.mark.parametrize("word", ["false", "Off", "no", "none", False])
def test_a_word_for_off_turns_a_setting_off(cloud, word):
    names = ("terminal", "health_port", "agent_name", "delivery_key")
    settings = Harness(**{**cloud.settings, **dict.fromkeys(names, word)})._core.setup.settings
    assert [getattr(settings, name) for name in names] == [None] * 4


@pytest.mark.parametrize(
    "given",
    [
        {"terminal": "true"},
        {"terminal": "yes"},
        {"agent_name": "1"},
        {"state_dir": "false"},
        {"health_port": "on"},
    ],
)
def test_a_word_that_cannot_mean_on_or_off_is_refused(cloud, given):
    with pytest.raises(ConfigError, match=f"BEEOS_{next(iter(given)).upper()}"):
        Harness(**{**cloud.settings, **given})


@posix_only("pwd module")
def test_every_path_treats_a_tilde_alike(cloud, transport, monkeypatch, tmp_path):
    files, file_id = gateway.Client(transport).files, cloud.add_file(b"x", "x")
    (tmp_path / "program").write_text("#!/bin/sh\n")
    (tmp_path / "program").chmod(0o755)
    calls = [
        lambda: keygen("~/key"),
        lambda: load_key("~/key"),
        lambda: files.download(file_id, "~/copy"),
        lambda: files.upload("~/copy"),
        lambda: journal.unsettled("~/state"),
        lambda: Harness(**{**cloud.settings, "state_dir": "~/state"}),
        lambda: Harness(**{**cloud.settings, "state_dir": None}),
        lambda: Harness(**cloud.settings, terminal="~/program"),
    ]
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    for call in calls:
        call()
    assert (tmp_path / "copy").read_bytes() == b"x"
    monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", lambda uid: {}[uid])
    for call in calls:
        with pytest.raises(ConfigError, match="home"):
            call()
    assert Harness(**{**cloud.settings, "state_dir": None}, journal="memory")


@posix_only("/proc")
def test_ordinary_files_and_names_give_the_right_bytes_and_type(cloud, transport, tmp_path, stack):
    files = gateway.Client(transport).files
    written = stack.enter_context(open(tmp_path / "a #1?.PNG", "w+b"))
    written.write(b"data")
    part_read = io.BytesIO(b"--data")
    part_read.read(2)
    unzipped = gzip.open(io.BytesIO(gzip.compress(b"data")))
    for source, name, kind in [
        (written, None, "image/png"),
        (part_read, "a.tar.gz", "application/gzip"),
        (unzipped, "data:a.md", "text/markdown"),
        (io.TextIOWrapper(io.BytesIO(b"data")), "é", "application/octet-stream"),
    ]:
        sent = files.upload(source, file_name=name)
        assert (cloud.read_file(sent["uri"]), sent["mimeType"]) == (b"data", kind)
    assert b"Name:" in cloud.read_file(files.upload(f"/proc/{os.getpid()}/status")["uri"])
    write_only = stack.enter_context(open(tmp_path / "b", "wb"))
    written.close()
    for source, cause in ((write_only, "open to read"), (written, "it is closed")):
        with pytest.raises(ConfigError, match=cause):
            files.upload(source)
