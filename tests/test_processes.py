"""Standbys, the relay, `send` and `status`, and the manual's recipes for gunicorn and cron."""

import json
import os
import re
import signal
import socket
import stat
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

import beeos
from beeos import Harness
from beeos.errors import ApiError, ConfigError, LimitError, StateError
from beeos.harness import _relay
from support import PATIENCE, ROOT, RUNNER, TEXT, posix_only, runner, until

pytestmark = posix_only("relay")

RECIPES = (ROOT / "docs" / "existing-program.md").read_text("utf-8")
CREATE = "runtimeConversationMessageCreate"


@pytest.fixture
def command(cloud):
    env = {"BEEOS_STATE_DIR": str(cloud.state_dir)}
    return lambda *args, **options: runner(*args, env=env, **options)


def test_a_standby_is_healthy_registers_nothing_and_takes_over(cloud, stack):
    live, waiting = cloud.serve(lambda prompt: "first"), Harness(**cloud.settings, standby=True)
    waiting.on_prompt(lambda prompt: "second")
    waiting.start()
    waiting.stop()
    stack.enter_context(waiting)
    assert (waiting.stats()["healthy"], waiting.stats()["ready"]) == (True, False)
    assert cloud.prompt("hi").wait().text == "first" and len(cloud.requests("runtimeRegister")) == 1
    live.stop()
    assert cloud.prompt("hi").wait().text == "second" and waiting.stats()["ready"]


def test_send_posts_once_through_a_long_path_and_a_lost_answer(cloud, tmp_path):
    folder = tmp_path / ("long" * 40)
    cloud.serve(print, relay=True, state_dir=folder)
    assert stat.S_IMODE((folder / "relay.sock").stat().st_mode) == 0o600
    cloud.inject(CREATE, drop=True, after_commit=True)
    first = beeos.send(cloud.conversation_id, TEXT, state_dir=folder)
    assert beeos.send(cloud.conversation_id, TEXT, state_dir=folder, id=first["id"])["idempotent"]
    assert [row["body"] for row in cloud.messages()] == [TEXT]
    for conversation, text, error in [
        ("nope", "x", ApiError),
        ("c", "", ConfigError),
        ("c", "x" * 2**20, LimitError),
    ]:
        with pytest.raises(error):
            beeos.send(conversation, text, state_dir=folder)


def test_send_fails_at_once_when_nobody_is_live(cloud, spawn, command):
    process = spawn("run", "--exec", "cat", "--relay")
    cloud.wait_until(lambda: cloud.epoch)
    process.kill()
    process.wait()
    with pytest.raises(StateError, match="no harness with --relay is live"):
        beeos.send("c", "x", state_dir=cloud.state_dir)
    assert command("send", "c", "x").returncode == 1 and len(cloud.requests("runtimeRegister")) == 1


def test_the_relay_outlasts_rude_clients_and_refuses_other_users(cloud, stack, monkeypatch):
    folder = cloud.serve(print, relay=True) and cloud.state_dir
    for data in (b"", b"\xff", b"[" * 99_999):
        client = stack.enter_context(socket.socket(socket.AF_UNIX))
        with _relay._address(folder) as address:
            client.connect(address)
        client.sendall(data)
    assert beeos.send(cloud.conversation_id, "x", state_dir=folder)["id"]
    monkeypatch.setattr(_relay, "_user_of", lambda client, real=_relay._user_of: real(client) + 1)
    with pytest.raises(StateError, match="only the user"):
        beeos.send(cloud.conversation_id, "x", state_dir=folder)


@pytest.mark.cloud(lease_ttl=2)
def test_the_relay_comes_back_with_a_deleted_folder(cloud):
    cloud.serve(print, relay=True)
    os.rename(cloud.state_dir, f"{cloud.state_dir}.gone")
    until((cloud.state_dir / "runtime-registration-identity.json").exists)
    until((cloud.state_dir / "relay.sock").exists)
    assert until(lambda: _can_ask(cloud.state_dir))


def _can_ask(folder):
    try:
        return _relay.ask(folder, {"do": "status"})
    except StateError:
        return None


def test_status_says_who_is_live_and_changes_nothing(cloud, command, gate):
    assert "held by: nobody" in command("status").stdout and not cloud.state_dir.exists()
    harness = cloud.serve(lambda prompt: str(gate.wait()), relay=True)
    prompt = cloud.prompt("hi")
    until(lambda: harness.stats()["handlers_running"])
    status = json.loads(command("status", "--json").stdout)
    assert (status["pid"], status["lease"]["epoch"]) == (os.getpid(), "1")
    assert [(e["operation_id"], e["state"]) for e in status["unsettled"]] == [(prompt.id, "began")]
    assert f"process {os.getpid()}\nlease: epoch 1" in command("status").stdout
    gate.set()
    harness.stop()
    before = {path: path.read_bytes() for path in cloud.state_dir.iterdir()}
    assert "nobody" in command("status").stdout
    assert {path: path.read_bytes() for path in cloud.state_dir.iterdir()} == before


def test_the_cron_recipe(cloud):
    cloud.serve(print, relay=True)
    line = re.search(r"^0 9 \* \* \* (.*)", RECIPES, re.M)[1].replace(
        "harness-runner", " ".join(RUNNER)
    )
    line = line.replace("/var/lib/beeos", str(cloud.state_dir))
    subprocess.run(
        line.replace("CONVERSATION", cloud.conversation_id), shell=True, env={}, check=True
    )
    assert cloud.messages()[-1]["body"] == "Good morning"


@pytest.mark.parametrize("flags", [[], ["--preload"]])
def test_the_gunicorn_recipe(cloud, spawn, command, stack, tmp_path, flags):
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", RECIPES, re.S):
        (tmp_path / name).write_text(code)
    with open(tmp_path / "app.py", "a") as app:
        app.write(
            "import os\napp.after_request(lambda r: r.headers.set('Pid', os.getpid()) or r)\n"
        )
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    options = {"program": [sys.executable, "-m", "gunicorn"], "pass_fds": [listener.fileno()]}
    master = spawn("-w", "3", "-b", f"fd://{listener.fileno()}", *flags, "app:app", **options)
    stack.callback(lambda: master.terminate() or master.wait(PATIENCE))
    assert cloud.prompt("one").wait().text == "You said: one"

    url, senders = (
        f"http://127.0.0.1:{listener.getsockname()[1]}/notify/{cloud.conversation_id}",
        set(),
    )
    with ThreadPoolExecutor(6) as pool:
        post = lambda _: urllib.request.urlopen(url, b"", PATIENCE).headers["Pid"]  # noqa: E731
        until(lambda: senders.update(pool.map(post, range(6))) or len(senders) == 3)
    assert len(cloud.requests("runtimeRegister")) == 1

    live = json.loads(command("status", "--json").stdout)["pid"]
    assert str(live) in senders
    os.kill(live, signal.SIGKILL)
    until(lambda: len(cloud.requests("runtimeRegister")) == 2)
    assert cloud.prompt("two").wait().text == "You said: two"
