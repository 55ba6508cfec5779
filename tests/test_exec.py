"""`--exec`: any program as the agent."""

import json
import shlex
import subprocess
import sys

import pytest

from support import PATIENCE, TEXT, is_gone, runner, until


@pytest.fixture
def serve(spawn):
    def start(*words, **options):
        return spawn("run", "--exec", " ".join(map(shlex.quote, words)), **options)

    return start


def test_the_prompt_never_meets_a_shell(tmp_path):
    prompt = f"$(touch {tmp_path}/ran); `id` {TEXT}"
    assert runner("chat", "--exec", "cat", input=prompt).stdout == f"{prompt}\n"
    assert runner("chat", "--exec", "echo '$HOME  a' | b", input="x").stdout == "$HOME  a | b\n"
    assert not (tmp_path / "ran").exists()


def test_a_large_prompt_does_not_deadlock_whether_it_is_read_or_not(cloud, serve):
    text = "é🐝x" * 150_000
    serve("sh", "-c", 'if [ "$BEEOS_CONVERSATION_ID" = reads ]; then cat; else echo deaf; fi')
    assert cloud.prompt(text, conversation_id="reads").wait().text == text
    assert cloud.prompt(text).wait().text == "deaf\n"


def test_it_gets_ids_and_no_setting(cloud, serve):
    serve(sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))")
    prompt = cloud.prompt("").wait()
    assert {k: v for k, v in json.loads(prompt.text).items() if "BEEOS" in k or "GATEWAY" in k} == {
        "BEEOS_OPERATION_ID": prompt.id,
        "BEEOS_CONVERSATION_ID": cloud.conversation_id,
        "BEEOS_REPLY_ID": prompt.reply["id"],
    }


def test_a_failure_keeps_the_text_and_stderr_goes_only_to_the_log(cloud, serve):
    process = serve("sh", "-c", "printf half; printf oops >&2; exit 3", stderr=subprocess.PIPE)
    prompt = cloud.prompt("x").wait()
    assert (prompt.text, prompt.reply["state"], prompt.outcome) == ("half", "failed", "failed")
    process.terminate()
    log = process.communicate(timeout=PATIENCE)[1].decode()
    assert f"'{prompt.id}': stderr: oops" in log and "status 3" in log
    assert "oops" not in str(prompt.messages)


def test_output_streams_and_a_cancel_ends_the_whole_group(cloud, serve):
    serve("sh", "-c", "trap '' TERM; sleep 600 & echo $$ $!; wait")
    prompt = cloud.prompt("x")
    pids = cloud.wait_until(lambda: prompt.text).split()
    assert len(pids) == 2 and not any(map(is_gone, pids))
    cloud.cancel(prompt)
    assert prompt.wait().outcome == "cancelled"
    until(lambda: all(map(is_gone, pids)))


def test_a_job_left_behind_does_not_hold_the_reply_open(cloud, serve):
    serve("sh", "-c", "sleep 600 & echo $!")
    prompt = cloud.prompt("x").wait()
    assert prompt.outcome == "succeeded" and until(lambda: is_gone(int(prompt.text)))
