"""Hosts that lack something: an encoding, threads, a recent library, or Linux's locks."""

import io
import os
import subprocess
import sys
import tempfile

import pytest

from beeos import gateway, journal
from beeos.errors import ConfigError
from support import SOURCES, command_line, posix_only, runner

PYTHON = command_line(sys.executable)


def test_a_narrow_stdout_gets_escapes(tmp_path):
    env = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = runner("status", "--state-dir", tmp_path / "状", env=env)
    assert done.returncode == 0 and r"\u72b6" in done.stdout


@pytest.mark.parametrize("command", ["cloud", "chat"])
def test_a_refused_thread_names_the_remedy(command):
    script = """
import sys, threading
def refuse(*_):
    raise RuntimeError("can't start new thread")
threading.Thread.start = refuse
from harness_runner._cli import main
sys.exit(main())
"""
    env, words = {**os.environ, "PYTHONPATH": SOURCES}, [sys.executable, "-c", script, command]
    done = subprocess.run(words, input=b"", capture_output=True, env=env, timeout=60)
    assert done.returncode == 1 and b"ulimit -s" in done.stderr and b"Traceback" not in done.stderr


def test_a_chat_works_with_the_names_of_an_old_typing_extensions():
    script = """
import sys, types, typing_extensions as new
old = sys.modules["typing_extensions"] = types.ModuleType("typing_extensions")
old.Literal, old.TypedDict, old.get_args = new.Literal, new.TypedDict, new.get_args
from beeos.wire import _types
assert _types.required_keys(_types.FilePart) == {"type", "url", "mime_type"}
from harness_runner._cli import main
sys.exit(main(["chat", "--no-realtime"]))
"""
    env = {**os.environ, "PYTHONPATH": SOURCES}
    said = subprocess.check_output([sys.executable, "-c", script], input=b"hi", env=env, timeout=60)
    assert said.strip() == b"You said: hi"


@posix_only("POSIX locks")
def test_off_linux_a_look_neither_takes_nor_drops_the_lock(tmp_path, monkeypatch):
    def seen_from_outside():
        script = "import os, sys; os.lockf(os.open(sys.argv[1], os.O_RDONLY), os.F_TEST, 0)"
        command = [sys.executable, "-c", script, tmp_path / "lock"]
        return subprocess.run(command, capture_output=True, timeout=60).returncode != 0

    monkeypatch.setattr(sys, "platform", "darwin")
    with journal.claim(tmp_path):
        assert journal.holder(tmp_path) == 0 and seen_from_outside()
    monkeypatch.setattr(journal, "claim", None)
    assert journal.holder(tmp_path) is None and not seen_from_outside()


LOOKER = """
import pathlib, sys
from beeos import journal
sys.platform = sys.argv[2]
while True:
    journal.holder(pathlib.Path(sys.argv[1]))
    print(flush=True)
"""


def test_no_start_is_refused_because_another_process_is_looking(tmp_path, spawn, monkeypatch):
    platform = "darwin" if sys.platform == "linux" else sys.platform
    journal.claim(tmp_path).close()
    words = "-c", LOOKER, str(tmp_path), platform
    looker = spawn(*words, program=[sys.executable], stdout=subprocess.PIPE)
    monkeypatch.setattr(sys, "platform", platform)
    for _ in range(300):
        assert looker.stdout.read1()
        journal.claim(tmp_path).close()


@pytest.mark.parametrize("library", ["websockets", "cryptography"])
@pytest.mark.parametrize("error", ["ImportError", "AttributeError", "BaseException"])
def test_a_broken_optional_library_counts_as_missing(tmp_path, library, error):
    (tmp_path / f"{library}.py").write_text(f"raise {error}('half installed')")
    done = runner("chat", input="hi", env={**os.environ, "PYTHONPATH": str(tmp_path)})
    assert (done.returncode, done.stdout) == (0, "You said: hi\n")
    assert f"{library} is broken" in done.stderr and "half installed" in done.stderr


@pytest.mark.parametrize(
    "words", [["chat"], ["run", "--acp", PYTHON], ["run", "--exec", PYTHON, "--exec-files"]]
)
def test_a_command_that_needs_a_temporary_folder_says_so(cloud, words):
    script = """
import sys, tempfile
tempfile.tempdir = "absent"
from harness_runner._cli import main
sys.exit(main())
"""
    env = {**os.environ, **cloud.environment, "PYTHONPATH": SOURCES}
    command = [sys.executable, "-c", script, *words]
    done = subprocess.run(command, input=b"", capture_output=True, env=env, timeout=60)
    assert done.returncode == 2 and b"set TMPDIR" in done.stderr


def test_a_harness_needs_no_temporary_folder(cloud, transport, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    cloud.serve(lambda prompt: prompt.text)
    assert cloud.prompt("hi").wait().text == "hi"
    with pytest.raises(ConfigError, match="set TMPDIR"):
        gateway.Client(transport).files.upload(io.StringIO("text"), file_name="a.txt")
