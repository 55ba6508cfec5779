"""`--exec`: any program as the agent."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from beeos import process
from beeos.errors import ConfigError
from harness_runner import _program
from support import PATIENCE, TEXT, command_line, is_gone, posix_only, runner, until

needs_sh = posix_only("sh")
# Starts a job that would outlive it, and prints both ids.
WITH_A_JOB = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
job = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], stdout=sys.stdout)
print(os.getpid(), job.pid, flush=True)
"""


@pytest.fixture
def serve(spawn):
    def start(*words, **options):
        return spawn("run", "--exec", command_line(*words), **options)

    return start


@needs_sh
def test_the_prompt_never_meets_a_shell(tmp_path):
    prompt = f"$(touch {tmp_path}/ran); `id` {TEXT}"
    assert runner("chat", "--exec", "cat", input=prompt).stdout == f"{prompt}\n"
    assert runner("chat", "--exec", "echo '$HOME  a' | b", input="x").stdout == "$HOME  a | b\n"
    assert not (tmp_path / "ran").exists()


def test_a_large_prompt_does_not_deadlock_whether_it_is_read_or_not(cloud, serve):
    text = "é🐝x" * 150_000
    code = "import os; print(input() if os.getenv('BEEOS_CONVERSATION_ID') == 'reads' else 'deaf')"
    serve(sys.executable, "-X", "utf8", "-c", code)
    assert cloud.prompt(text, conversation_id="reads").wait().text == text + "\n"
    assert cloud.prompt(text).wait().text == "deaf\n"


def test_it_gets_ids_and_no_setting(cloud, serve):
    serve(sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))")
    prompt = cloud.prompt("").wait()
    env = json.loads(prompt.text)
    assert env.pop("BEEOS_ATTACHMENTS_DIR")
    assert {k: v for k, v in env.items() if "BEEOS" in k or "GATEWAY" in k} == {
        "BEEOS_OPERATION_ID": prompt.id,
        "BEEOS_CONVERSATION_ID": cloud.conversation_id,
        "BEEOS_REPLY_ID": prompt.reply["id"],
    }


def test_a_failure_keeps_the_text_and_stderr_goes_only_to_the_log(cloud, serve):
    code = "import os; os.write(1, b'half'); os.write(2, b'oops'); os._exit(3)"
    running = serve(sys.executable, "-c", code, stderr=subprocess.PIPE)
    prompt = cloud.prompt("x").wait()
    assert (prompt.text, prompt.reply["state"], prompt.outcome) == ("half", "failed", "failed")
    running.terminate()
    log = running.communicate(timeout=PATIENCE)[1].decode()
    assert f"'{prompt.id}': stderr: oops" in log and "status 3" in log
    assert "oops" not in str(prompt.messages)


def test_output_streams_and_a_cancel_ends_the_whole_group(cloud, serve):
    serve(sys.executable, "-c", WITH_A_JOB + "job.wait()")
    prompt = cloud.prompt("x")
    cloud.wait_until(lambda: prompt.text.endswith("\n"))
    pids = prompt.text.split()
    assert len(pids) == 2 and not any(map(is_gone, pids))
    cloud.cancel(prompt)
    assert prompt.wait().outcome == "cancelled"
    until(lambda: all(map(is_gone, pids)))


def test_a_job_left_behind_does_not_hold_the_reply_open(cloud, serve):
    serve(sys.executable, "-c", WITH_A_JOB)
    prompt = cloud.prompt("x").wait()
    assert prompt.outcome == "succeeded" and until(lambda: is_gone(prompt.text.split()[1]))


def script(folder, content, name="my agent.sh"):
    path = folder / name
    path.write_bytes(content)
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("text", ["one\ntwo", "one\ntwo\n"])
@needs_sh
def test_a_read_loop_gets_every_line_once(cloud, serve, text):
    serve("sh", "-c", 'while read -r line; do printf "<$line>"; done')
    assert cloud.prompt(text).wait().text == "<one><two>"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"#!/bin/sh\r\ncat\r\n", "CRLF"),
        (b"#!/bin/sh -e\r\ncat\r\n", "CRLF"),
        (b"#!/usr/bin/env sh\r\ncat\r\n", "CRLF"),
        (b"\xef\xbb\xbf#!/bin/sh\ncat\n", "byte order mark"),
        ("#!/bin/sh\ncat\n".encode("utf-16"), "byte order mark"),
        (b"\n#!/bin/sh\ncat\n", "no #!"),
        (b"#!/no/such/shell -x\n", "needs /no/such/shell"),
        (b"#! /usr/bin/env no-such-python\n", "needs no-such-python"),
    ],
)
@needs_sh
def test_a_script_that_cannot_start_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(ConfigError, match=cause):
        process.split_command(str(script(tmp_path, content)))


@needs_sh
def test_a_commands_path_is_read_as_people_type_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    path = str(script(tmp_path, b"#!/usr/bin/env -S sh -e\ncat\n"))
    for typed in (f" {path}\r", f"'{path}'", "~/my agent.sh", "~/my\\ agent.sh"):
        assert process.split_command(typed) == [path]
    assert process.split_command("sh ~/my\\ agent.sh ~/none") == ["sh", path, "~/none"]
    script(tmp_path, b"#!/bin/sh\n", "here")
    with pytest.raises(ConfigError, match=r"write \./here"):
        process.split_command("here")


@needs_sh
def test_a_daemon_that_writes_on_does_not_hold_the_reply_open(cloud, serve):
    code = """import subprocess
subprocess.Popen(["sh", "-c", "while echo tick >&2; do :; done"], start_new_session=True)
print("x" * 200_000)"""
    serve(sys.executable, "-c", code, stderr=subprocess.DEVNULL)
    assert cloud.prompt("x").wait().text == "x" * 200_000 + "\n"


@needs_sh
def test_sighup_drains_and_leaves_no_program(cloud, spawn):
    command = "sh -c 'echo $$; exec sleep 600'"
    running = spawn("run", "--exec", command, "--drain-timeout", "0")
    prompt = cloud.prompt("x")
    pid = int(cloud.wait_until(lambda: prompt.text))
    running.send_signal(signal.SIGHUP)
    assert running.wait(PATIENCE) == 0 and is_gone(pid) and prompt.outcome == "outcome_unknown"


@needs_sh
def test_on_request_it_gets_history_and_attachments_and_can_send_files(cloud, spawn, tmp_path):
    code = b"""#!/bin/sh
cat "$BEEOS_HISTORY_FILE"
cp -r "$BEEOS_ATTACHMENTS_DIR/." "$BEEOS_OUTPUT_DIR"
ln -s "$0" "$BEEOS_OUTPUT_DIR/link"
echo "$BEEOS_OUTPUT_DIR" > where
"""
    spawn("run", "--exec", str(script(tmp_path, code)), "--exec-files")
    note = "\n[Of {} files, {} are attached. Links are left out, and so are files past 100.]"
    first = cloud.prompt(TEXT).wait().text
    assert first == "[]" + note.format(1, 0)
    second = cloud.prompt("again", files={"a b.txt": b"data"}).wait()
    turns = [{"role": "user", "text": TEXT}, {"role": "assistant", "text": first}]
    (part,) = second.reply["parts"]
    assert second.text == json.dumps(turns, ensure_ascii=False) + note.format(2, 1)
    assert (part["name"], cloud.read_file(part["url"])) == ("a b.txt", b"data")
    assert not Path((tmp_path / "where").read_text().strip()).exists()


def test_a_flag_of_another_kind_of_agent_is_refused():
    done = runner("chat", "--exec", "cat", "--allow-tools")
    last_line = done.stderr.splitlines()[-1]  # on Python 3.8, cryptography warns before it
    assert (done.returncode, last_line) == (2, "harness-runner: --allow-tools goes with --acp")


@needs_sh
def test_attachments_come_with_no_flag(cloud, serve):
    serve("sh", "-c", 'cd "$BEEOS_ATTACHMENTS_DIR" && ls && cat * 2>/dev/null; echo .')
    assert cloud.prompt("x", files={"a.txt": b"data"}).wait().text == "a.txt\ndata.\n"
    assert cloud.prompt("x").wait().text == ".\n"


def run_here(cloud, code):
    cloud.serve(_program.Program(["sh", "-c", code], files=False))
    return cloud.prompt("x").wait()


@needs_sh
def test_what_a_filter_writes_after_the_exit_arrives(cloud, monkeypatch):
    monkeypatch.setattr(_program, "_QUIET", PATIENCE)
    monkeypatch.setattr(_program, "_LONGEST_JOB", PATIENCE)
    assert run_here(cloud, "echo one; (sleep 0.3; echo two) &").text == "one\ntwo\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("echo banana | (sleep 1; sed s/a/X/) &", "bXnana\n"),
        ("sleep 600 | cat & echo started", "started\n"),
    ],
)
def test_a_slow_filter_is_told_from_a_job(cloud, monkeypatch, code, text):
    monkeypatch.setattr(_program, "_QUIET", 0.5)
    assert run_here(cloud, f"{code}\nsleep 0.2").text == text


@needs_sh
def test_a_job_that_writes_for_ever_is_cut_with_a_mark(cloud, monkeypatch):
    monkeypatch.setattr(_program, "_LONGEST_JOB", 0.2)
    assert run_here(cloud, "while echo tick; do sleep 0.01; done &").text.endswith("… (clipped)")


@needs_sh
def test_output_that_is_not_utf8_is_no_success(cloud):
    prompt = run_here(cloud, r"printf 'Zo\353 owes 40'")
    assert prompt.text == "Zo\ufffd owes 40" and "not UTF-8" in prompt.response["error"]["message"]
