"""What Windows does in its own way. `make windows` runs these under wine."""

import json
import logging
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from beeos import Harness, journal, process
from beeos._command import POSIX_ONLY, expand, holder
from beeos.chat._turn import create_file
from beeos.errors import ConfigError
from beeos.lease import _identity
from harness_runner._acp._pairs import FILE_NAME, Pair, Pairs
from support import PATIENCE, SOURCES, TEXT, command_line, is_gone, runner, until

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="these are for Windows")

# The console delivers a key on a thread of its own. This runner does so once `press` exists.
WITH_A_KEY = f"""
import os, signal, sys, threading, time
sys.path[:0] = {SOURCES!r}.split(os.pathsep)
from harness_runner._cli import main
def press(key):
    while not os.path.exists("press"):
        time.sleep(0.01)
    signal.raise_signal(key)
threading.Thread(target=press, args=[signal.Signals[sys.argv.pop(1)]], daemon=True).start()
sys.exit(main())
"""
both_keys = pytest.mark.parametrize("key", ["SIGINT", "SIGBREAK"])
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture
def start(spawn):
    return lambda *words: spawn(*words, program=[sys.executable, "-c", WITH_A_KEY], **PIPES)


def python(code):
    return command_line(sys.executable, "-c", code)


@both_keys
def test_a_key_drains_run(cloud, start, tmp_path, key):
    (tmp_path / "bot.py").write_text(
        "import os, time\n"
        "def answer(prompt):\n"
        "    open('press', 'w').close()\n"
        "    while not os.path.exists('go'):\n"
        "        time.sleep(0.01)\n"
        "    return 'drained'\n"
    )
    running, prompt = start(key, "run", "bot.py:answer"), cloud.prompt("x")
    assert any(b"stopping" in line for line in running.stderr)
    (tmp_path / "go").touch()
    assert running.wait(PATIENCE) == 0 and prompt.text == "drained"


@both_keys
@pytest.mark.parametrize("command", ["chat", "cloud"])
def test_a_key_ends_a_command_that_waits(start, tmp_path, key, command):
    running = start(key, command)
    running.stdin.write(b"/help\n")
    running.stdin.flush()
    assert running.stderr.readline()
    (tmp_path / "press").touch()
    assert running.wait(PATIENCE) == 0


@both_keys
def test_a_key_ends_the_start_of_a_silent_acp_agent(start, tmp_path, key):
    silent = python("import time; open('press', 'w').close(); time.sleep(600)")
    assert start(key, "run", "--no-sandbox", "--acp", silent).wait(PATIENCE) == 0


def test_ctrl_c_ends_the_doctor_in_the_middle_of_a_check(start, stack, tmp_path):
    silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    silent.settimeout(PATIENCE)
    url = f"http://127.0.0.1:{silent.getsockname()[1]}"
    running = start("SIGINT", "doctor", "--gateway-url", url)
    stack.enter_context(silent.accept()[0])
    (tmp_path / "press").touch()
    assert b"gateway:" not in running.communicate(timeout=PATIENCE)[0]


@pytest.mark.parametrize(
    "words",
    [
        ["send", "c", "text"],
        ["run", "builtins:repr", "--relay"],
        ["run", "builtins:repr", "--terminal", "bash"],
        ["doctor", "--relay"],
        ["doctor"],
    ],
)
def test_what_needs_posix_is_refused_in_the_doctors_words(cloud, words):
    done = runner(*words, env={**os.environ, **cloud.environment})
    assert POSIX_ONLY in done.stdout + done.stderr
    assert done.returncode == (0 if words == ["doctor"] else 2)


def test_status_sees_a_live_harness_without_taking_its_lock(cloud, monkeypatch):
    def is_live():
        return json.loads(runner("status", "--json", "--state-dir", cloud.state_dir).stdout)["live"]

    harness = cloud.serve(repr)
    assert is_live()
    harness.stop()
    assert not is_live()
    monkeypatch.setattr(journal, "claim", None)
    assert holder(cloud.state_dir) is None


@pytest.mark.cloud(lease_ttl=2)
def test_a_reader_of_the_identity_only_puts_its_save_off(cloud, caplog):
    cloud.serve(repr).stop()
    before = _identity.load(cloud.state_dir)
    harness = Harness(**cloud.settings, handler_identity="another")
    harness.on_prompt(lambda prompt: "served")
    with open(cloud.state_dir / _identity.FILE_NAME):
        cloud.serve(harness)
        assert cloud.prompt("x").wait().text == "served"
        assert _identity.load(cloud.state_dir) == before
    until(lambda: "another" in _text_if_free(cloud.state_dir / _identity.FILE_NAME))
    assert not [each for each in caplog.records if each.levelno >= logging.ERROR]


def _text_if_free(path):
    try:
        return path.read_text()
    except OSError:
        return ""


def test_acp_sessions_are_saved_once_their_reader_has_gone(tmp_path):
    pairs = Pairs(tmp_path)
    pairs.put("a", Pair("1"))
    with open(tmp_path / FILE_NAME):
        pairs.put("b", Pair("2"))
    pairs.put("a", Pair("1"))
    assert Pairs(tmp_path).get("b") == Pair("2")


def test_a_clear_outwaits_a_brief_reader(tmp_path, monkeypatch):
    def replace_and_let_go(*paths, replace=os.replace):
        try:
            replace(*paths)
        finally:
            reader.close()

    pairs = Pairs(tmp_path)
    pairs.put("a", Pair("1"))
    with open(tmp_path / FILE_NAME) as reader:
        monkeypatch.setattr(os, "replace", replace_and_let_go)
        pairs.put("a", None)
    assert Pairs(tmp_path).get("a") is None


@pytest.mark.parametrize(
    ("sent", "saved"),
    [
        ("NUL", "_NUL"),
        ("con.tar.gz", "_con.tar.gz"),
        ("aux .txt", "_aux.txt"),
        ("COM¹.txt", "_COM¹.txt"),
        ("CONIN$", "CONIN_"),
        ("console.txt", "console.txt"),
        ("a.txt:stream", "a.txt_stream"),
        ("C:a.txt. ", "C_a.txt"),
        ("FOLDER", "FOLDER-2"),
    ],
)
def test_a_saved_name_is_an_ordinary_files(tmp_path, sent, saved):
    (tmp_path / "folder").mkdir()
    path, file = create_file(tmp_path, sent)
    file.close()
    assert path.name == saved and saved in os.listdir(tmp_path)


def test_a_long_name_is_cut_to_fit_the_path(tmp_path):
    path, file = create_file(tmp_path / ("d" * 60), "n" * 200 + ".txt")
    file.close()
    assert len(str(path)) < 260 and path.name.endswith("nnn.txt")


def test_paths_are_read_as_typed():
    assert expand("~$a.docx") == "~$a.docx" and expand(r"~\a") == str(Path.home() / "a")
    assert "must be file.py:name" in runner("chat", r"C:\bots\bot.py").stderr


def test_a_command_is_split_and_found_by_windows_rules(tmp_path, monkeypatch):
    folder = tmp_path / "Program Files"
    folder.mkdir()
    for name in ("agent", "agent.cmd", "bot.py"):  # npm makes the first two
        (folder / name).write_text("")
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("USERPROFILE", str(folder))
    found = str(folder / "agent.cmd")
    words = process.split_command(r'agent C:\new\t "a b" it' + r"'s \"q ~\bot.py" + "\r\n")
    assert words == [found, r"C:\new\t", "a b", "it's", '"q', str(folder / "bot.py")]
    for typed in (found, f'"{found}"', f'"{folder / "agent"}"'):
        assert process.split_command(typed) == [found]
    monkeypatch.chdir(tmp_path)
    for name in ("agent.cmd", "here.cmd"):
        Path(name).write_text("")
    assert process.split_command("agent") == [found]
    for typed, cause in [
        (str(folder / "bot.py"), "interpreter"),
        ("'a b'", "double quotes"),
        ("here", r"write \.\\here"),
        ('agent "a&b"', "batch file"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            process.split_command(typed)


def test_a_program_speaks_utf_8_and_its_line_ends_are_plain(cloud, spawn):
    spawn("run", "--exec", python("import sys; print(sys.stdin.read().upper(), end='')"))
    assert cloud.prompt(f"{TEXT}\nb").wait().text == f"{TEXT.upper()}\nB\n"


def test_a_batch_file_is_a_program(cloud, spawn, tmp_path):
    (tmp_path / "my agent.cmd").write_text("@echo %~1\n")
    spawn("run", "--exec", r'".\my agent" "a b"')
    assert cloud.prompt("& echo never").wait().text == "a b\n"


def test_a_killed_runner_takes_its_programs_with_it(cloud, spawn):
    code = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
    running, prompt = spawn("run", "--exec", python(code)), cloud.prompt("x")
    cloud.wait_until(lambda: prompt.text.endswith("\n"))
    pid = prompt.text
    assert not is_gone(pid)
    running.kill()
    until(lambda: is_gone(pid))
