import contextlib
import json
import os
import re
import runpy
import signal
import sqlite3
import subprocess
import sys
import urllib.request

import pytest

import standin
from beeos import canvas
from beeos.harness import _settings
from support import PATIENCE, QUICK, ROOT, TEXT, posix_only, runner, until, with_library

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(spawn):
    return lambda name, **options: spawn(EXAMPLES / name, program=[sys.executable], **options)


@posix_only("SIGTERM")
def test_the_bot_goes_live_and_stops_cleanly(cloud, run):
    process = run("bot.py")
    assert cloud.prompt(TEXT).wait().text == f"You said: {TEXT}"
    process.terminate()
    assert process.wait(PATIENCE) == 0


@posix_only("SIGTERM")
def test_flask_keeps_its_main_loop(cloud, run, monkeypatch):
    monkeypatch.setenv("PORT", "0")
    process = run("flask_app.py", stderr=subprocess.PIPE, text=True)
    url = next(filter(None, (re.search(r"http://[\d.:]+", line) for line in process.stderr)))[0]
    assert cloud.prompt(TEXT).wait().text == "Noted."
    with urllib.request.urlopen(f"{url}/notes", timeout=PATIENCE) as answer:
        assert json.load(answer) == [TEXT]
    process.terminate()
    assert process.wait(PATIENCE) == 0


def in_own_group(spawn, stack, *args):
    """A reloader has a child process, which must end too."""
    process = spawn(*args, program=[sys.executable], start_new_session=True)
    stack.callback(os.killpg, process.pid, signal.SIGKILL)


def edit_until_reloaded(cloud, path, old, new):
    """A reloader misses an edit that comes before its first look, so save it again and again."""
    source, before = path.read_text().replace(old, new), len(cloud.requests("runtimeRegister"))
    for _ in range(5):
        path.write_text(source)
        with contextlib.suppress(TimeoutError):
            return cloud.wait_until(lambda: cloud.requests("runtimeRegister")[before:], 8)
    raise AssertionError("it was never reloaded")


@posix_only("killpg")
def test_under_flasks_reloader_the_new_code_answers(cloud, spawn, stack, tmp_path, monkeypatch):
    monkeypatch.setenv("PORT", "0")
    monkeypatch.setenv("FLASK_DEBUG", "1")
    app = tmp_path / "app.py"
    app.write_text((EXAMPLES / "flask_app.py").read_text())
    in_own_group(spawn, stack, app)
    assert cloud.prompt("hi").wait().text == "Noted."
    edit_until_reloaded(cloud, app, "Noted.", "Edited.")
    assert cloud.prompt("hi").wait().text == "Edited."


@posix_only("killpg")
def test_the_django_command_reconnects_and_reloads(cloud, spawn, stack, tmp_path, monkeypatch):
    def replace_database(users):
        database = sqlite3.connect(tmp_path / "next.db")
        with database:
            database.execute("create table auth_user (id)")
            database.executemany("insert into auth_user values (?)", [(1,)] * users)
        database.close()
        os.replace(tmp_path / "next.db", tmp_path / "site.db")  # open connections keep the old

    command = tmp_path / "shop" / "management" / "commands" / "agent.py"
    command.parent.mkdir(parents=True)
    command.write_text((EXAMPLES / "django_command.py").read_text())
    (tmp_path / "shop_settings.py").write_text(
        "SECRET_KEY = 'x'\n"
        "INSTALLED_APPS = ['django.contrib.auth', 'django.contrib.contenttypes', 'shop']\n"
        "DATABASES = {'default': {'ENGINE': 'django.db.backends.sqlite3', 'NAME': 'site.db'}}\n"
    )
    monkeypatch.setenv("BEEOS_WORKERS", "1")
    in_own_group(spawn, stack, "-m", "django", "agent", "--reload", "--settings=shop_settings")
    for users in (1, 2):
        replace_database(users)
        assert cloud.prompt("hi").wait().text == f"We have {users} users."
    edit_until_reloaded(cloud, command, "We have", "There are")
    assert cloud.prompt("hi").wait().text == "There are 2 users."


@with_library("opentelemetry")
def test_a_handlers_spans_are_under_the_operations():
    done = runner("chat", f"{EXAMPLES / 'traced_bot.py'}:harness", input="hi")
    inner, outer = map(json.loads, re.findall(r"^\{.*?^\}", done.stderr, re.DOTALL | re.MULTILINE))
    assert (inner["name"], outer["name"]) == ("look up", "session/prompt")
    assert inner["parent_id"] == outer["context"]["span_id"]
    assert outer["attributes"]["beeos.operation_id"]


def test_the_clients_work_without_a_harness(cloud, run):
    process = run("clients.py", stdin=subprocess.PIPE)
    assert cloud.call("models/list").wait().result == {"models": [{"id": "small"}]}
    process.communicate(b"\n", PATIENCE)
    assert process.returncode == 0 and cloud.events == [{"type": "online", "data": {"epoch": "1"}}]


@pytest.fixture
def model(cloud, stack, monkeypatch):
    server = stack.enter_context(standin.serving())
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_MODEL", "small")
    cloud.serve(f"{EXAMPLES / 'openai_bot.py'}:answer", cancel_grace=3600)
    return server


@with_library("openai")
def test_the_openai_bot_has_history_images_reasoning_and_a_tool(cloud, model):
    first = cloud.prompt("Hé", files={"a.png": b"PNG", "a.txt": b"text"}, model="large").wait()
    assert first.text == "model=large turns=1 images=1 said=Hé"
    second = cloud.prompt("CLOCK").wait()
    thinking, use, result, _ = second.reply["parts"]
    assert thinking == {"type": "thinking", "text": "Thinking it over.", "state": "done"}
    assert (use["name"], use["arguments"], result["content"][-3:]) == ("clock", "{}", "UTC")
    assert second.text == f"Calling a tool. tool said: {result['content']}"
    asked = model.asked[-1]["messages"]
    assert [each["role"] for each in asked] == ["user", "assistant", "user", "assistant", "tool"]
    assert asked[0]["content"][1]["image_url"]["url"] == "data:image/png;base64,UE5H"


@with_library("openai")
def test_the_openai_bot_reports_how_a_stream_ended(cloud, model):
    long, cut, failed = (cloud.prompt(text).wait() for text in ("LONG", "CUT", "FAIL"))
    assert (long.outcome, long.reply["stop_reason"]) == ("succeeded", "max_tokens")
    assert (cut.outcome, cut.text, failed.outcome) == ("failed", "model=small ", "failed")


@with_library("openai")
def test_stop_frees_the_openai_bot_from_a_stalled_model(cloud, model):
    stalled = cloud.prompt("STALL")
    cloud.wait_until(lambda: stalled.text)
    cloud.press_stop(stalled)
    assert cloud.prompt("next").wait().text.endswith("said=next") and stalled.outcome == "cancelled"


@with_library("pycrdt")
def test_two_yjs_documents_converge_across_a_dropped_socket(cloud, transport, leases, stack):
    shared_text = runpy.run_path(str(EXAMPLES / "canvas_sync.py"))["SharedText"]
    clients = [stack.enter_context(canvas.Client(transport, leases, reconnect=QUICK)) for _ in "12"]
    one, two = (shared_text(client, "notes") for client in clients)
    one.append("a")
    until(lambda: str(two) == "a")

    # The relay forgets who has joined, so these two edits are really lost on the way.
    cloud._canvas._members.clear()
    one.append("é")
    two.append("🐝")
    until(lambda: not any(client._core._outbox for client in clients))
    assert (str(one), str(two)) == ("aé", "a🐝")
    cloud.drop_socket("canvas")
    until(lambda: str(one) == str(two))
    assert sorted(str(one)) == ["a", "é", "🐝"]


@pytest.mark.parametrize("name", ["beeos-agent.service", "statefulset.yaml"])
def test_deployments_use_real_settings_and_outlast_the_drain(name):
    text = (EXAMPLES / "deploy" / name).read_text()
    known = {_settings.variables(each)[0] for each in [*_settings.FIELDS, "log_format"]}
    assert set(re.findall(r"BEEOS_\w+", text)) <= known
    drain = re.search(r"BEEOS_DRAIN_TIMEOUT\D+(\d+)", text)[1]
    grace = re.search(r"(?:TimeoutStopSec|terminationGracePeriodSeconds)\D+(\d+)", text)[1]
    assert int(grace) >= int(drain) + 15


def test_two_agents_talk(run):
    process = run("two_agents.py", stdout=subprocess.PIPE, text=True)
    assert process.communicate(timeout=PATIENCE)[0] == "Shouter says: HELLO\n"
