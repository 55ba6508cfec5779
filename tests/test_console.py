"""The console chat as a person at a terminal meets it, and what reaches terminals and logs."""

import json
import os
import select
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from beeos import Harness
from beeos.errors import ConfigError
from beeos.harness._settings import from_variables
from harness_runner._console import Keyboard
from harness_runner._escapes import printable
from support import PATIENCE, RUNNER, runner

BOT = """
import logging, os, threading, time
from beeos import Harness, OperationError

harness = Harness.from_env()

def later(conversation_id):
    while not os.path.exists("go"):
        time.sleep(0.01)
    harness.chat.send(conversation_id, "a late word")

@harness.on_prompt
def answer(prompt):
    logging.getLogger("bot").warning("heard %s", prompt.text)
    if prompt.text == "fail":
        raise OperationError("QUOTA", "You are out of credit")
    if prompt.text == "post":
        prompt.progress("reading", 1, 3)
        prompt.chat.send(prompt.conversation_id, "by the way")
        prompt.chat.send(prompt.conversation_id, ["no", "text"], type="aside")
    if prompt.text == "later":
        threading.Thread(target=later, args=[prompt.conversation_id], daemon=True).start()
    if prompt.text == "escape":
        return "a\\x1b[2Jb."
    files = [(each.name, each.read()) for each in prompt.attachments]
    return f"{prompt.text[:20]!a} {len(prompt.text)} {files}."
"""
posix = pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")


@pytest.fixture(autouse=True)
def bot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bot.py").write_text(BOT)


class Terminal:
    def __init__(self, stack, *args):
        self._ours, theirs = os.openpty()
        self._unread = b""
        stack.callback(os.close, self._ours)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        env = {**os.environ, "TERM": "xterm", "INPUTRC": os.devnull}
        process = stack.enter_context(subprocess.Popen([*RUNNER, *args], env=env, **streams))
        stack.callback(process.kill)
        stack.callback(process.wait, PATIENCE)
        stack.callback(process.terminate)
        os.close(theirs)
        self.until("> ")

    def until(self, mark):
        deadline = time.monotonic() + PATIENCE
        while mark.encode() not in self._unread:
            assert time.monotonic() < deadline, self._unread
            if select.select([self._ours], [], [], 0.1)[0]:
                self._unread += os.read(self._ours, 65536)
        shown, _, self._unread = self._unread.partition(mark.encode())
        return shown.decode()

    def type(self, keys):
        """Gives what is shown up to the next prompt."""
        typist = threading.Thread(target=os.write, args=(self._ours, f"{keys}\r".encode()))
        typist.start()
        shown = self.until("\n") + self.until("> ")
        typist.join()
        return shown


@posix
def test_lines_are_edited_recalled_and_pasted_whole(stack):
    readline = pytest.importorskip("readline")
    terminal = Terminal(stack, "chat", "bot.py:harness")
    assert "'hello' 5" in terminal.type("helo\x1b[Dl")
    assert "'hello!' 6" in terminal.type("\x1b[A!")
    assert "' 6000 " in terminal.type("x" * 6000)
    if "libedit" not in readline.__doc__:
        assert r"'one\ntwo' 7" in terminal.type("\x1b[200~one\ntwo\x1b[201~")


@posix
def test_a_terminal_gets_escapes_spelled_out_and_posts_between_turns(stack):
    terminal = Terminal(stack, "chat", "bot.py:harness")
    assert r"a\x1b[2Jb." in terminal.type("escape")
    terminal.type("later")
    Path("go").touch()
    assert "[a further message]" in terminal.until("a late word")


@posix
def test_what_was_typed_before_a_question_does_not_answer_it(monkeypatch, stack, capsys):
    ours, theirs = os.openpty()
    stack.callback(os.close, ours)
    monkeypatch.setattr("sys.stdin", stack.enter_context(open(theirs)))
    keyboard = Keyboard()
    os.write(ours, b"yes\n")
    select.select([theirs], [], [], PATIENCE)
    keyboard.forget_early_keys()
    os.write(ours, b"no\n")
    assert next(keyboard.lines()) == "no" and "not sent" in capsys.readouterr().err


def test_errors_progress_and_posts_are_shown():
    done = runner("chat", "bot.py:harness", input="fail\npost")
    assert "QUOTA: You are out of credit" in done.stderr
    assert "[progress: reading 1/3]" in done.stderr
    assert done.stdout.count("by the way") == 1
    assert done.stderr.count("[a further message]") == 2 and done.returncode == 0


def test_every_confirmed_file_is_sent_or_said_not_to_be():
    for folder in "ab":
        os.mkdir(folder)
        Path(folder, "x.txt").write_text(folder)
    lines = "/attach a/x.txt\n/attach b/x.txt\nhi\n/attach bot.py"
    done = runner("chat", "bot.py:harness", input=lines)
    assert "[('x.txt', b'a'), ('x (2).txt', b'b')]" in done.stdout
    assert "[not sent, since no message followed: bot.py]" in done.stderr


@posix
@pytest.mark.parametrize("target", ["edited.py:answer", "edited:answer"])
def test_reload_follows_edits_and_outlives_a_syntax_error(stack, target):
    source = "import words\ndef answer(p): return f'{words.WORD} after {len(p.history())}'"
    Path("edited.py").write_text(source)
    Path("words.py").write_text("WORD = 'one'")
    terminal = Terminal(stack, "chat", "--reload", target)
    assert "one after 0" in terminal.type("hi")
    Path("words.py").write_text("WORD = 'two'")
    assert "two after 2" in terminal.type("hi")
    Path("edited.py").write_text("def (")
    shown = terminal.type("hi")
    assert "SyntaxError" in shown and "two after 4" in shown
    Path("edited.py").write_text(source.replace("after", "past"))
    assert "two past 6" in terminal.type("hi")
    assert "reloaded" not in terminal.type("hi")


@posix
def test_reload_reaches_into_folders_with_no_init_file(stack):
    Path("tools/deep").mkdir(parents=True)
    Path("tools/deep/words.py").write_text("WORD = 'one'")
    Path("edited.py").write_text("from tools.deep import words\ndef answer(p): return words.WORD")
    terminal = Terminal(stack, "chat", "--reload", "edited.py:answer")
    assert "one" in terminal.type("hi")
    Path("tools/deep/words.py").write_text("WORD = 'second'")
    assert "second" in terminal.type("hi")


@posix
def test_reload_takes_new_methods_and_outlives_a_failed_start(stack):
    terminal = Terminal(stack, "chat", "--reload", "bot.py:harness")
    Path("bot.py").write_text(BOT + "harness.on('cron/run')(lambda call: {})")
    assert "[reloaded]" in terminal.type("hi")
    taken = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    Path("bot.py").write_text(BOT.replace("from_env()", f"from_env(health_port={taken})"))
    shown = terminal.type("hi")
    assert "not reloaded" in shown and "'hi' 2" in shown


@pytest.mark.skipif(sys.platform != "linux", reason="other terminals have other limits")
def test_a_line_that_the_terminal_has_cut_is_not_sent(monkeypatch, stack, capsys):
    ours, theirs = os.openpty()
    stack.callback(os.close, ours)
    monkeypatch.setattr("sys.stdin", stack.enter_context(open(theirs)))
    termios = pytest.importorskip("termios")
    modes = termios.tcgetattr(theirs)
    modes[3] &= ~termios.ECHO
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    os.write(ours, b"x" * 6000 + b"\nshort\n")
    assert next(Keyboard().lines()) == "short" and "cut" in capsys.readouterr().err


def test_reload_needs_a_target():
    done = runner("chat", "--reload")
    assert done.returncode == 2 and "--reload goes with a TARGET" in done.stderr


def test_control_characters_are_spelled_out():
    assert printable("é\t\x1b]0\x07\rb\x9b\x7f\r\n") == "é\t\\x1b]0\\x07\\rb\\x9b\\x7f\n"


def test_the_plain_log_has_no_control_characters():
    done = runner("chat", "bot.py:harness", input="a\x1b[2Jb")
    assert r"heard a\x1b[2Jb" in done.stderr and "\x1b" not in done.stderr


def test_json_lines_carry_the_operation_and_its_summary(monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "ignore")  # cryptography prints one on Python 3.8
    done = runner("chat", "bot.py:harness", "--log-format=json", "--log-level=info", input="hi")
    lines = [json.loads(line) for line in done.stderr.splitlines()]
    (own,) = [line for line in lines if line["logger"] == "bot"]
    (ended,) = [line for line in lines if "outcome" in line]
    assert own["operation_id"] == ended["operation_id"]
    assert (ended["method"], ended["outcome"]) == ("session/prompt", "succeeded")
    assert ended["wait"] <= ended["first_text"] <= ended["duration"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("agent_name", "Clerk # shown to users"),
        ("agent_name", "Clerk  #shown"),
        ("agent_name", '"Clerk" #shown'),
        ("agent_name", "Clerk\t#1"),
        ("state_dir", "state #local"),
        ("state_dir", "bob's # don't move"),
        ("state_dir", "/a #2nd disk"),
        ("agent_name", " # unset"),
        ("workers", "8 # plenty"),
        ("delivery_key", "hush # rotate it"),
    ],
)
def test_a_comment_on_a_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"BEEOS_{name.upper()}", value)
    with pytest.raises(ConfigError, match=f"BEEOS_{name.upper()} .* comment") as caught:
        Harness.from_env()
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("value", ["Agent #1", "Team #general", "C# helper", '"Clerk # 1"'])
def test_a_name_may_hold_a_hash(monkeypatch, value):
    monkeypatch.setenv("BEEOS_AGENT_NAME", value)
    assert from_variables("agent_name") == value.strip('"')


def test_a_variable_that_a_flag_overrides_is_not_read(monkeypatch):
    monkeypatch.setenv("BEEOS_WORKERS", "8 # plenty")
    assert runner("chat", "--workers", "2", input="hi").stdout == "You said: hi\n"
