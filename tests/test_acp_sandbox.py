"""`run --acp` hides the instance from the agent, or does not start."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from support import HAS_SANDBOX, PATIENCE, command_line, is_gone, needs, posix_only, runner, until
from test_acp import AGENT, kill, pid

pytestmark = posix_only("bubblewrap")


@pytest.fixture
def serve(spawn, tmp_path, monkeypatch):
    needs(HAS_SANDBOX, "bubblewrap")
    monkeypatch.chdir(tmp_path)  # so the key and the state folder lie in the working folder
    return lambda *flags, agent=AGENT: spawn("run", "--acp", command_line(*agent), *flags)


@pytest.fixture
def shell(cloud):
    return lambda command: cloud.prompt(f"!say('> ' + os.popen({command!r}).read())").wait().text


@pytest.mark.parametrize("flags", [[], ["--no-sandbox"]])
def test_the_key_the_state_and_the_runner_are_hidden(cloud, serve, shell, flags):
    os.symlink(cloud.key_file, "link")
    process = serve("--key-file", "link", *flags)
    for command, secret in {
        f"cat {cloud.key_file}": "privateKey",
        "cat link": "privateKey",
        f"cat /proc/{process.pid}/root{cloud.key_file}": "privateKey",
        f"grep -ao BEEOS_INSTANCE_ID /proc/{process.pid}/environ": "BEEOS",
        f"head -c 15 {cloud.state_dir}/journal.sqlite3": "SQLite",
    }.items():
        assert (secret in shell(command)) == bool(flags), command
    assert shell("echo work > notes; cat notes") == "> work\n" and Path("notes").exists()


def test_a_key_in_the_state_folder_is_hidden_with_it(cloud, serve, shell):
    cloud.state_dir.mkdir()
    serve("--key-file", shutil.move(str(cloud.key_file), str(cloud.state_dir)))
    assert shell(f"ls -A {cloud.state_dir}") == "> "


def test_with_no_disk_the_kept_attachments_are_hidden_too(cloud, serve, shell, monkeypatch):
    os.mkdir("temp")
    monkeypatch.setenv("TMPDIR", os.path.abspath("temp"))
    serve("--journal", "memory")
    cloud.prompt("keep", conversation_id="other", files={"a.txt": b"a"}).wait()
    assert list(Path("temp").rglob("a.txt")) and shell("find . -name a.txt") == "> "


def test_renaming_a_folder_uncovers_nothing_at_the_next_start(cloud, serve, shell):
    serve()
    shell("mv cloud moved")
    kill()
    assert "privateKey" not in shell("cat */key.json") and cloud.key_file.exists()


def test_an_agent_that_was_started_again_may_still_leave_in_order(serve, shell):
    script = '"$@"; sleep 0.2; touch left'
    process = serve(agent=["sh", "-c", script, "-", *AGENT])
    shell("true")
    kill()
    shell("rm left")
    process.terminate()
    assert process.wait(PATIENCE) == 0 and Path("left").exists()


def test_the_agent_dies_with_the_runner(serve, shell):
    process = serve(agent=[*AGENT, "stubborn"])
    shell("true")
    process.send_signal(signal.SIGKILL)
    assert until(lambda: is_gone(pid()))


@pytest.mark.parametrize("bwrap", [None, "#!/bin/sh\necho no namespaces for you >&2; exit 1"])
def test_with_no_sandbox_to_be_had_it_refuses(cloud, tmp_path, bwrap):
    if bwrap:
        (tmp_path / "bwrap").write_text(bwrap)
        (tmp_path / "bwrap").chmod(0o755)
    options = {"cwd": tmp_path, "env": {**os.environ, **cloud.environment, "PATH": str(tmp_path)}}
    for command in ("run", "doctor"):
        done = runner(command, "--acp", command_line(*AGENT), **options)
        said = done.stdout + done.stderr
        assert done.returncode == 2 and "--no-sandbox" in said and "bubblewrap" in said
    assert not (tmp_path / "pid").exists() and runner("doctor", **options).returncode == 0
    assert runner("chat", "--acp", command_line(*AGENT), input="a", **options).stdout == "1: a\n"


def test_it_does_not_work_inside_what_is_hidden(cloud, tmp_path):
    words = ["run", "--acp", command_line(*AGENT), "--state-dir", "."]
    done = runner(*words, cwd=tmp_path, env={**os.environ, **cloud.environment})
    assert done.returncode == 2 and "would work in the state folder" in done.stderr
