import base64
import hashlib
import json
import os
import signal
import subprocess
import threading
import urllib.request

import pytest

from beeos import Harness, keygen, load_key
from beeos.errors import ConfigError
from support import (
    INSTANCE,
    PATIENCE,
    READ,
    RUNNER,
    TESTDATA,
    TEXT,
    posix_only,
    runner,
    until,
    with_library,
)

SETTINGS = {
    "AGENT_GATEWAY_URL": "http://127.0.0.1:9",  # never dialled: each case fails before that
    "BEEOS_MESSAGE_URL": "http://127.0.0.1:9",
    "BEEOS_INSTANCE_ID": INSTANCE,
    "BEEOS_KEY_FILE": str(TESTDATA / "keys" / "v1.json"),
}
BOT = """
import os, time

def answer(prompt):
    yield "echo: "
    yield prompt.text

def slow(prompt):
    yield "begun "
    while prompt.text == "wait" and not (os.path.exists("go") or prompt.cancelled.is_set()):
        time.sleep(0.01)
    yield "done"
"""


@pytest.fixture(autouse=True)
def bot(tmp_path, monkeypatch):
    (tmp_path / "bot.py").write_text(BOT)
    (tmp_path / "broken.py").write_text("\nimport not_installed")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("target", ["bot.py:answer", "bot:answer"])
def test_chat_streams_a_reply_for_each_line(target):
    done = runner("chat", target, input=f"\ufeff{TEXT}\r\n\ntwo")
    assert (done.returncode, done.stdout) == (0, f"echo: {TEXT}\necho: two\n")


def test_chat_has_a_built_in_agent_and_commands():
    lines = '/call models/list {"a": 1}\n/call x {\n/new\n/fence\n//etc\n/help\n/quit\nunread\n'
    done = runner("chat", input=lines)
    response, reply = done.stdout.splitlines()
    assert json.loads(response)["error"]["code"] == "METHOD_NOT_SUPPORTED"
    assert reply == "You said: /etc"
    assert all(said in done.stderr for said in ("not JSON", "new conversation", "epoch 2", "/call"))


@pytest.mark.parametrize("name", ["harness", "answer"])
def test_chat_never_lets_a_modules_own_settings_leave_the_local_cloud(tmp_path, name):
    (tmp_path / "own.py").write_text(
        "from beeos import Harness\n"
        "harness = Harness.from_env(gateway_url='http://127.0.0.1:9', state_dir='real')\n"
        "@harness.on_prompt\n"
        "def answer(prompt): return str(len(harness.gateway.files.list()))\n"
        "harness.run()\n"
    )
    assert runner("chat", f"own.py:{name}", input="hi").stdout == "0\n"
    assert not (tmp_path / "real").exists()


@posix_only("way to send Ctrl-C to one process")
def test_ctrl_c_in_chat_cancels_only_the_reply(spawn):
    chat = spawn("chat", "bot.py:slow", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    chat.stdin.write(b"wait\n")
    assert chat.stdout.read(6) == b"begun "
    chat.send_signal(signal.SIGINT)
    assert chat.communicate(b"again\n", PATIENCE)[0] == b"\nbegun done\n" and chat.returncode == 0


@posix_only("SIGTERM")
def test_sigterm_finishes_the_reply_and_does_not_wait_for_the_poll(cloud, spawn, tmp_path):
    prompt = cloud.prompt("wait")
    cloud.inject(READ, delay=3600, times=9, when=lambda request: cloud._operations.claimed)
    process = spawn("run", "bot.py:slow")
    cloud.wait_until(lambda: prompt.text and len(cloud.requests(READ)) == 2)
    process.terminate()
    until(cloud.requests(READ)[1].hung_up)
    (tmp_path / "go").touch()
    assert process.wait(PATIENCE) == 0
    assert (prompt.text, prompt.outcome, prompt.acknowledged) == ("begun done", "succeeded", True)


@posix_only("SIGTERM")
def test_a_second_signal_ends_the_drain(cloud, spawn):
    prompt = cloud.prompt("wait")
    process = spawn("run", "bot.py:slow", "--drain-timeout", "3600", stderr=subprocess.PIPE)
    cloud.wait_until(lambda: prompt.text)
    process.terminate()
    assert any(b"stopping" in line for line in process.stderr)
    process.terminate()
    assert process.wait(PATIENCE) == 0 and prompt.outcome == "outcome_unknown"


def test_a_fatal_refusal_exits_1(cloud):
    cloud.inject(
        "runtimeRegister",
        status=409,
        message="journal store change requires owner reset authorization",
    )
    done = runner("run", "bot.py:answer", env={**os.environ, **cloud.environment})
    assert done.returncode == 1 and "owner reset" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("args", "changed", "said"),
    [
        (["bot.py:answer"], {"AGENT_GATEWAY_URL": ""}, "set AGENT_GATEWAY_URL or --gateway-url"),
        (
            ["bot.py:answer"],
            {"BEEOS_MESSAGE_URL": "host"},
            "BEEOS_MESSAGE_URL (--message-url) must",
        ),
        (["bot.py:answer"], {"BEEOS_KEY_FILE": "nope"}, "key file nope cannot be read"),
        (["bot.py:answer"], {"BEEOS_INSTANCE_ID": "mine"}, "24 hex digits"),
        (["bot.py:answer", "--workers", "-1"], {}, "from 0 to 1024"),
        (["bot.py:answer", "--log-level", "loud"], {}, "must be one of"),
        (["bot.py"], {}, "file.py:name"),
        (["bot.py:nope"], {}, "it has answer, slow"),
        (["bot.py:os"], {}, "neither a prompt function"),
        (["missing.py:answer"], {}, "not there"),
        (["missing:answer"], {}, "No module named 'missing'"),
        (["broken.py:answer"], {}, "broken.py, line 2"),
        (["--exec", "no-such-program"], {}, "not a program on PATH"),
        ([], {}, "name the agent"),
    ],
)
def test_bad_settings_exit_2_and_say_what_to_fix(args, changed, said):
    done = runner("run", *args, env={**os.environ, **SETTINGS, **changed})
    assert done.returncode == 2 and said in done.stderr and "Traceback" not in done.stderr


def test_settings_work_as_people_type_them(monkeypatch):
    typed = {
        "AGENT_GATEWAY_URL": '"HTTP://Host/eu/"\r',
        "BEEOS_INSTANCE_ID": f" {INSTANCE.upper()} ",
        "BEEOS_KEY_FILE": "",
        "BRIDGE_KEY_FILE": SETTINGS["BEEOS_KEY_FILE"],
        "BEEOS_ALLOW_HTTP": "Yes",
        "BEEOS_GRANTS": "Require",
        "BEEOS_REALTIME": "Off",
        "BEEOS_WORKERS": "3",
        "BEEOS_DRAIN_TIMEOUT": "1.5",
    }
    for name, value in {**SETTINGS, **typed}.items():
        monkeypatch.setenv(name, value)
    given = Harness.from_env(workers=5)._core.setup.settings
    assert (given.gateway_url, given.instance_id) == ("http://host/eu", INSTANCE)
    assert (given.grants, given.realtime, given.workers, given.drain_timeout) == (
        "require",
        False,
        5,
        1.5,
    )
    with pytest.raises(ConfigError, match="try workers"):
        Harness.from_env(worker=1)


def test_a_flag_beats_its_variable(cloud, spawn, monkeypatch):
    monkeypatch.setenv("BEEOS_WORKERS", "not even a number")
    spawn("run", "bot.py:answer", "--workers", "2", "--prefetch", "1")
    assert cloud.wait_until(lambda: cloud.requests(READ))[0].json["maxCount"] == 2


def test_keygen_prints_the_public_key_and_never_overwrites():
    assert runner("keygen", "key.json").stdout.strip() in repr(load_key("key.json"))
    again = runner("keygen", "key.json")
    assert again.returncode == 2 and "already exists" in again.stderr


@with_library("cryptography")
def test_keygen_and_doctor_print_the_der_form_and_the_fingerprint(cloud):
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    made = runner("keygen", "key.json").stderr
    env = {**os.environ, **cloud.environment, "BEEOS_KEY_FILE": "key.json"}
    raw = load_key("key.json").public_key
    form = serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    der = base64.b64encode(Ed25519PublicKey.from_public_bytes(raw).public_bytes(*form)).decode()
    key_id = hashlib.sha256(raw).hexdigest()
    for said in (made, runner("doctor", env=env).stdout):
        assert f"DER form {der}\n" in said and f"{key_id} (" in said and f" {key_id[:16]})" in said


def test_keygen_with_no_path_writes_where_the_commands_look(cloud, tmp_path):
    home = dict.fromkeys(("HOME", "USERPROFILE"), str(tmp_path / "home"))
    env = {**os.environ, **cloud.environment, **home, "BEEOS_KEY_FILE": ""}
    assert "harness-runner keygen" in runner("doctor", env=env).stdout
    public = runner("keygen", env=env).stdout.strip()
    assert public in repr(load_key(tmp_path / "home/.config/beeos/key.json"))
    assert f"ok    key: public key {public}" in runner("doctor", env=env).stdout


@posix_only("SIGTERM")
def test_the_cloud_command_serves_a_harness(stack, monkeypatch):
    process = stack.enter_context(
        subprocess.Popen([*RUNNER, "cloud", "--json"], stdout=subprocess.PIPE)
    )
    stack.callback(process.kill)
    for name, value in json.loads(process.stdout.readline()).items():
        monkeypatch.setenv(name, value)
    harness = Harness.from_env(key=keygen("key.json"))
    harness.on_prompt(lambda prompt: threading.current_thread().name)
    url = os.environ["AGENT_GATEWAY_URL"] + "/local/call"
    with harness, urllib.request.urlopen(url, b'{"text": "hi"}', PATIENCE) as answer:
        assert json.load(answer)["text"] == "beeos-worker-1"
    process.terminate()
    assert process.wait(PATIENCE) == 0


def test_what_a_handler_prints_outlives_a_kill(cloud, spawn, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    (tmp_path / "bot.py").write_text("def answer(prompt): print('asked:', prompt.text)")
    process = spawn("run", "bot.py:answer", stdout=subprocess.PIPE, text=True)
    cloud.prompt("hello").wait()
    process.kill()
    assert process.communicate(timeout=PATIENCE)[0] == "asked: hello\n"


def test_a_spawned_child_sees_the_flags(cloud, spawn, tmp_path):
    (tmp_path / "bot.py").write_text("""
import concurrent.futures, multiprocessing, os, beeos
harness = beeos.Harness.from_env()
def look(): return f"{harness.state_dir} {beeos._command.settings_of(harness).agent_name}"
import beeos._command
@harness.on_prompt
def answer(prompt):
    os.makedirs("elsewhere"); os.chdir("elsewhere")
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(look).result()
""")
    spawn("run", "bot.py:harness", "--state-dir", "mine", "--agent-name", "A # b")
    cloud.wait_until(lambda: cloud.agents)
    assert cloud.prompt("hi").wait().text == f"{tmp_path / 'mine'} A # b"


def test_text_that_is_not_utf8_is_refused():
    def run(*args, data=b""):
        done = subprocess.run([*RUNNER, *args], input=data, capture_output=True, timeout=60)
        return done.returncode, done.stdout.strip(), b"not UTF-8" in done.stderr

    owed = "Zoë owes 40 €".encode("cp1252")
    assert run("chat", data=owed + b"\nnext\n") == (0, b"You said: next", True)
    if os.name == "posix":
        assert run("send", "c", "-", data=owed) == run("send", "c", owed) == (2, b"", True)
