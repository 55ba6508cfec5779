"""`--acp` with a scripted agent. All that we send is checked against the schema's package."""

import base64
import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from beeos import Harness, backoff
from beeos.errors import BeeOSError, StateError
from harness_runner import _acp
from harness_runner._acp import _bridge, _connection, _pairs, _sessions, _supervisor, _talk
from support import (
    IS_POSIX,
    PATIENCE,
    QUICK,
    ROOT,
    SANDBOX_IF_ANY,
    TESTDATA,
    TEXT,
    command_line,
    is_gone,
    needs,
    path_of,
    posix_only,
    runner,
    until,
)

AGENT = [sys.executable, str(ROOT / "tests" / "scripted_agent.py")]
SCHEMAS = {
    "initialize": "InitializeRequest",
    "session/new": "NewSessionRequest",
    "session/load": "LoadSessionRequest",
    "session/resume": "ResumeSessionRequest",
    "session/close": "CloseSessionRequest",
    "session/prompt": "PromptRequest",
    "session/set_mode": "SetSessionModeRequest",
    "authenticate": "AuthenticateRequest",
    "session/cancel": "CancelNotification",
    "session/set_config_option": "SetSessionConfigOptionSelectRequest",
    None: "RequestPermissionResponse",
}


def heard(method=...):
    lines = Path("heard.jsonl").read_bytes().splitlines() if Path("heard.jsonl").exists() else []
    messages = [json.loads(line) for line in lines]
    return (
        messages if method is ... else [m["params"] for m in messages if m.get("method") == method]
    )


def check_schema(message):
    from acp import schema

    assert message["jsonrpc"] == "2.0"
    if message.get("method") == "session/set_model":  # which the schema no longer has
        assert message["params"].keys() == {"sessionId", "modelId"}
    elif "error" not in message:
        sent = message.get("params", message.get("result"))
        model = getattr(schema, SCHEMAS[message.get("method")]).model_validate(sent)
        # The models put defaults in place of what is wrong, and drop what they do not know.
        assert model.model_dump(mode="json", by_alias=True, exclude_unset=True) == sent


def pid():
    return int(Path("pid").read_text() or 0)


def kill():
    victim = pid()
    os.kill(victim, signal.SIGKILL if IS_POSIX else signal.SIGTERM)
    until(lambda: pid() not in (0, victim))


@pytest.fixture
def serve(cloud, tmp_path, monkeypatch):
    """Each call is a restart of the runner."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(backoff, "RECONNECT", QUICK)

    def start(*traits, tools=False, commands=False, flags=None, **settings):
        running.close()
        harness = Harness(**cloud.settings, **settings)
        tools = _acp.Tools.ALLOW if tools is True else tools or _acp.Tools.REFUSE
        options = _acp.Options(tools, commands, **(flags or {}))
        places = harness.state_dir, [cloud.key_file, cloud.state_dir]
        running.enter_context(_acp.serve([*AGENT, *traits], options, lambda _: harness, *places))
        running.callback(harness.stop)
        cloud.serve(harness)

    with contextlib.ExitStack() as running:
        yield start
    for message in heard() if importlib.util.find_spec("acp") else ():
        check_schema(message)


@pytest.fixture
def ask(cloud):
    return lambda text, **options: cloud.prompt(text, **options).wait()


@pytest.mark.skipif(sys.version_info < (3, 10), reason="the schema's package needs Python 3.10")
def test_the_schema_check_can_fail():
    needs(importlib.util.find_spec("acp"), "agent-client-protocol")
    for params in ({"cwd": "/"}, {"cwd": "/", "mcpServers": [], "misspelt": 1}):
        with pytest.raises((ValueError, AssertionError)):
            check_schema({"jsonrpc": "2.0", "method": "session/new", "params": params})


def test_one_line_serves_it_in_chat(tmp_path):
    done = runner(
        "chat", "--acp", command_line(*AGENT), input=f"{TEXT}\nb\n/clear\nc", cwd=tmp_path
    )
    assert (done.stdout, done.returncode) == (f"1: {TEXT}\n2: b\n1: c\n", 0)


def test_conversations_run_side_by_side_in_one_process(cloud, serve, ask):
    serve()
    slow = cloud.prompt("!say('slow'); turn.cancelled.wait()", conversation_id="a")
    cloud.wait_until(lambda: slow.text)
    assert [ask(text).text for text in "xy"] == ["1: x", "2: y"]
    cloud.press_stop(slow)
    assert (slow.wait().outcome, slow.text) == ("cancelled", "slow")
    assert ask("z", conversation_id="a").text == "2: z" and len(heard("initialize")) == 1


@pytest.mark.parametrize("way", ["resume", "load"])
def test_memory_outlasts_a_crash_and_a_restart_and_no_replay_is_shown(serve, ask, way):
    serve(way)
    ask("a")
    kill()
    assert ask("b").text == "2: b"
    serve(way)
    assert ask("c").text == "3: c" and len(heard(f"session/{way}")) == 2
    assert [len(each["prompt"]) for each in heard("session/prompt")] == [1, 1, 1]


@pytest.mark.parametrize("traits", [(), ("resume",)])
def test_a_session_that_cannot_be_restored_starts_from_the_history(serve, ask, traits):
    serve(*traits)
    ask("/my secret")
    for session in Path().glob("session-*"):
        session.unlink()
    serve(*traits)
    assert [ask(text).text for text in "bc"] == ["1: b", "2: c"]
    (past, _), (_,) = (each["prompt"] for each in heard("session/prompt")[1:])
    assert re.search(r"^This.*User: /my secret\n\nAssistant: 1:", past["text"], re.DOTALL)


def test_a_clear_starts_afresh_for_good(cloud, serve, ask):
    serve("resume", "close")
    ask("a")
    assert cloud.call("session/clear").wait().result == {"cleared": True}
    assert heard("session/close")[-1]["sessionId"] == heard("session/prompt")[0]["sessionId"]
    serve("resume", "close")
    assert ask("b").text == "1: b" and len(heard("session/prompt")[-1]["prompt"]) == 1


@pytest.mark.parametrize("traits", [("resume", "close"), ("resume",)])
def test_open_sessions_are_bounded(serve, ask, monkeypatch, traits):
    for module in (_sessions, _bridge):
        monkeypatch.setattr(module, "MAX_OPEN", 2)
    serve(*traits)
    for turn in (1, 2):
        assert {ask("x", conversation_id=name).text for name in "abcdef"} == {f"{turn}: x"}
    change = {"session/new": 1, "session/resume": 1, "session/close": -1}
    count = most = 0
    for method in (message.get("method") for message in heard()):
        count = 0 if method == "initialize" else count + change.get(method, 0)
        most = max(most, count)
    assert most == (2 if "close" in traits else 5)


@pytest.mark.parametrize("saved", [lambda text: text, lambda t: "\ufeff" + t.replace("\n", "\r\n")])
@pytest.mark.parametrize("version", [1, 2])
def test_each_version_of_the_sessions_file_opens_and_we_write_the_last(tmp_path, saved, version):
    samples, path = TESTDATA / "acp-sessions", tmp_path / _pairs.FILE_NAME
    path.write_bytes(saved((samples / f"v{version}.json").read_text()).encode())
    pairs, second = _pairs.Pairs(tmp_path), _pairs.Pair("session-2", "3", has_failed=True)
    assert pairs.get("conversation-2") == (second if version == 2 else _pairs.Pair("session-2"))
    path.unlink()
    pairs.put("conversation-2", second)
    assert path.read_text() == (samples / "v2.json").read_text()


@pytest.mark.parametrize("text", ["", "[]", '{"version": 3}', '{"version": 1, "sessions": [1]}'])
def test_a_damaged_or_newer_sessions_file_is_refused_and_kept(tmp_path, text):
    (tmp_path / _pairs.FILE_NAME).write_text(text)
    with pytest.raises(StateError, match="delete it"):
        _pairs.Pairs(tmp_path)
    assert (tmp_path / _pairs.FILE_NAME).read_text() == text


def test_with_a_journal_in_memory_nothing_is_written(cloud, serve, ask):
    serve("resume", journal="memory")
    ask("a")
    kill()
    assert ask("b").text == "2: b" and not Path(cloud.state_dir).exists()


WHOLE = """!
for piece in "ab": turn.update("agent_thought_chunk", content={"type": "text", "text": piece})
say("Looking.")
turn.update("plan", entries=[])
turn.update("tool_call", toolCallId="1", title="edit", rawInput={})
turn.update("tool_call_update", toolCallId="1", title="later", rawInput={"path": "p"})
diff = {"type": "diff", "path": "p", "oldText": "x", "newText": "y"}
turn.update("tool_call_update", toolCallId="1", content=[diff])
turn.update("tool_call_update", toolCallId="1", status="completed")
big = {"type": "content", "content": {"type": "text", "text": "e" * 3_000_000}}
turn.update("tool_call", toolCallId="2", title="run", status="failed", content=[big])
say("Done")
turn.update("agent_message_chunk", content={"type": "image", "mimeType": "image/png", "data": "cG5n"})
"""  # noqa: E501


def test_the_whole_reply_is_shown(cloud, serve, ask):
    serve()
    done = ask(WHOLE)
    thought, _, _, use, result, _, failure, image = done.reply["parts"]
    assert (done.text, thought["text"]) == ("Looking.\n\nDone", "ab")
    assert (use["name"], use["arguments"], use["state"]) == ("later", {"path": "p"}, "done")
    diff = "--- p\n+++ p\n@@ -1 +1 @@\n-x\n+y"
    assert result == {"type": "tool_result", "tool_use_id": use["id"], "content": diff}
    assert failure["is_error"] and "e… (clipped)\ne" in failure["content"]
    assert (image["name"], cloud.read_file(image["url"])) == ("image.png", b"png")


def test_stop_reasons_and_errors_end_the_reply(serve, ask):
    serve()
    for script, ending in {
        "turn.reason = 'max_tokens'": ("completed", "max_tokens"),
        "turn.reason = 'max_turn_requests'": ("completed", "max_tokens"),
        "turn.reason = 'refusal'": ("refused", "refused"),
        "turn.reason = 'cancelled'": ("completed", "end_turn"),  # nobody pressed Stop
        "turn.reason = ['new']": ("completed", "end_turn"),
        "raise OSError('sk-' + 'secret')": ("failed", "error"),
    }.items():
        done = ask(f"!say('kept'); {script}")
        text = f"kept\n\n{_bridge._OTHER_FAILURE}" if "raise" in script else "kept"
        assert (done.text, done.reply["state"], done.reply["stop_reason"]) == (text, *ending)
        assert "sk-secret" not in str(done.messages)


@pytest.mark.parametrize("traits", [("image",), ()])
def test_files_go_to_it_by_its_capabilities(serve, ask, traits):
    serve(*traits)
    ask("look", files={"a.png": b"\xff\xd8", "../b #1.txt": b"text"})
    _, image, link = heard("session/prompt")[0]["prompt"]
    assert ask(f"!say(Path({str(path_of(link['uri']))!r}).read_text())").text == "text"
    assert image["type"] == ("image" if traits else "resource_link")
    assert not traits or (image["mimeType"], base64.b64decode(image["data"])) == (
        "image/jpeg",
        b"\xff\xd8",
    )


def test_models_are_the_agents_own(cloud, serve, ask):
    serve("models", "resume")
    offer = cloud.call("models/list").wait().result["models"]
    assert [(each["id"], each["name"]) for each in offer] == [
        ("small", "Small"),
        ("large", "large"),
    ]
    which = "!say(models[turn.session])"
    chosen = [ask(which, model=model).text for model in ("large", "large", None, "large")]
    assert chosen == ["large", "large", "small", "large"]
    assert [each["configId"] for each in heard("session/set_config_option")] == ["brain"] * 4
    kill()
    assert ask(which, model="large").text == "large"
    assert ask(which, model="other").code == "INVALID_INVOCATION"


@pytest.mark.parametrize(("tools", "picked"), [(False, "id-reject_once"), (True, "id-allow_once")])
def test_permission_is_chosen_by_kind(cloud, serve, ask, tools, picked):
    serve(tools=tools)
    every = "turn.permit('allow_always', 'reject_always', 'allow_once', 'reject_once')"
    assert ask(f"!say({every})").text == picked
    assert ask("!say(turn.permit('allow_always', 'reject_always'))").text == "cancelled"
    late = cloud.prompt(f"!say('x'); turn.cancelled.wait(); Path('late').write_text({every})")
    cloud.wait_until(lambda: late.text)
    cloud.cancel(late)
    assert until(lambda: Path("late").exists() and Path("late").read_text()) == "cancelled"


def test_chat_text_is_no_slash_command_unless_allowed(serve, ask):
    serve()
    for text in ("/review", " \n/review", "\ufeff\u00a0/review", "$init", "@agent", "\u200b#x"):
        assert ask(text).text.endswith(f": User: {text}")
    serve(commands=True)
    assert [ask(text).text for text in ("/review", "next")] == ["1: /review", "2: next"]
    assert [len(each["prompt"]) for each in heard("session/prompt")[-2:]] == [1, 2]


def test_our_settings_stay_out_of_its_environment(serve, ask, monkeypatch):
    monkeypatch.setenv("BEEOS_DELIVERY_KEY", "hunter2")
    monkeypatch.setenv("THEIRS", "mine")
    serve()
    seen = ask("!say(os.environ)").text
    assert "hunter2" not in seen and "'THEIRS': 'mine'" in seen


@pytest.mark.parametrize("busy", [False, True])
def test_an_agent_that_ignores_a_stop_is_replaced_and_other_turns_finish(
    cloud, serve, ask, monkeypatch, busy
):
    monkeypatch.setattr(_talk, "CANCEL_TIMEOUT", 0.2)
    serve("resume")
    ask("a")
    waiting = "!say('x')\nwhile not Path('go').exists(): turn.cancelled.wait(0.01)"
    others = [cloud.prompt(waiting, conversation_id="other")] if busy else []
    old, deaf = pid(), cloud.prompt("!say('x'); threading.Event().wait()")
    cloud.wait_until(lambda: all(each.text for each in (deaf, *others)))
    cloud.cancel(deaf)
    assert ask("b").text == ("1: b" if busy else "3: b") and pid() != old
    Path("go").touch()
    assert all(each.wait().outcome == "succeeded" for each in others)
    until(lambda: is_gone(old))


@pytest.mark.parametrize(
    ("trait", "cause"),
    [
        ("future", "protocol version 2"),
        ("login", "wants a login"),
        ("silent", "no answer to initialize"),
        ("broken", "status 1\n  my config is broken"),
    ],
)
def test_a_start_that_cannot_work_stops_with_the_cause(cloud, serve, monkeypatch, trait, cause):
    if trait == "silent":
        monkeypatch.setattr(_supervisor, "START_TIMEOUT", 0.5)
    Path(trait).touch()
    with pytest.raises(BeeOSError, match=cause):
        serve(trait)
    assert not cloud.requests() and (not Path("pid").exists() or is_gone(pid()))


def test_a_missing_command_stops_the_start():
    done = runner("chat", "--acp", "no-such-agent acp")
    assert done.returncode == 2 and re.search("--acp names .no-such-agent", done.stderr)


@pytest.mark.parametrize("death", ["os._exit(3)", "os.close(1); threading.Event().wait()"])
def test_a_death_fails_the_replies_and_it_is_started_again(cloud, serve, ask, caplog, death):
    if "close" in death and not IS_POSIX:
        pytest.skip("wine's console host keeps a child's pipes open")
    serve("resume")
    other = cloud.prompt("!say('also'); turn.cancelled.wait()", conversation_id="other")
    cloud.wait_until(lambda: other.text)
    Path("broken").touch()
    sleep = [sys.executable, "-c", "import time; time.sleep(60)"]
    helper = f"import subprocess; say(subprocess.Popen({sleep}, stdout=OUT).pid); "
    dead = ask("!" + helper.replace("OUT", "None" if "exit" in death else "2") + death)
    assert (dead.outcome, other.wait().outcome, other.text[:4]) == ("failed", "failed", "also")
    assert "The agent crashed" in other.text
    assert is_gone(int(dead.text.split()[0]))
    waiting = cloud.prompt("again")
    until(lambda: caplog.text.count("does not start") > 1)
    Path("broken").unlink()
    assert waiting.wait().text == "1: again"


@pytest.mark.parametrize("overflows", [False, True])
def test_a_reply_that_cannot_be_sent_holds_up_no_other(cloud, serve, ask, monkeypatch, overflows):
    if overflows:
        monkeypatch.setattr(_connection, "MAX_UNREAD", 3_000_000)
    serve(tools=True)
    patch = "runtimeConversationMessagePatch"
    outage = cloud.inject(patch, status=503, times=1e9, when=lambda r: "/stuck/" in r.target)
    script = "!for n in range(80): say(f'{n:<100000}')\nPath('said').touch()\n"
    script += "Path('permit').write_text(turn.permit('allow_once'))"
    stuck, agent = cloud.prompt(script, conversation_id="stuck"), pid()
    until(Path("said").exists)
    assert ask("a").text == "1: a" and not stuck.outcome
    assert bool(heard("session/cancel")) == overflows
    outage.clear()
    whole = "".join(f"{n:<100000}" for n in range(80))
    assert stuck.wait().outcome == ("failed" if overflows else "succeeded")
    kept = stuck.text.partition("\n")[0]
    assert kept and whole.startswith(kept) and (kept != whole) == overflows
    assert Path("permit").read_text() == ("cancelled" if overflows else "id-allow_once")
    assert ask("b", conversation_id="stuck").text == "2: b" and pid() == agent


def test_a_new_conversation_does_not_wait_for_an_old_session_to_close(serve, ask, monkeypatch):
    monkeypatch.setattr(_sessions, "MAX_OPEN", 1)
    serve("close")
    ask("!sys.modules['__main__'].close = lambda _: sys.modules['threading'].Event().wait()")
    assert ask("a", conversation_id="new").text == "1: a"
    until(lambda: len(heard("session/close")) == 2)  # the first was the start's sample


def test_the_sessions_file_holds_up_only_those_who_change_it(tmp_path, monkeypatch):
    pairs, writing, go = _pairs.Pairs(tmp_path), threading.Event(), threading.Event()
    pairs.put("old", _pairs.Pair("1"))
    monkeypatch.setattr(_pairs, "_write", lambda *_: (writing.set(), go.wait(PATIENCE), go.set()))
    writer = threading.Thread(target=pairs.put, args=("new", _pairs.Pair("2")))
    writer.start()
    assert writing.wait(PATIENCE)
    pairs.put("old", _pairs.Pair("1"))
    assert pairs.get("old") == _pairs.Pair("1") and not go.is_set()
    go.set()
    writer.join()


NOISE = r"""!
raw(b'Welcome!\n\xff\n[1]\n{}\n{"id": [], "result": 1}\n{"id": 999, "result": 1}\n')
raw(b"[" * 100_000 + b"\n")
send(method="session/update", params=[])
turn.update("tool_call", toolCallId=5, content=7, status={})
for _ in range(200): raw(b"x" * 1_000_000)
raw(b"\n")
for _ in range(200): os.write(2, b"flood\n" * 100_000)
say(ask("fs/write_text_file", sessionId=turn.session)["error"]["code"])
say(ask("session/request_permission", more="x" * 20_000_000)["error"]["code"])
say("y" * 5_000_000)
"""


@posix_only("ps")
def test_noise_neither_hangs_nor_grows_the_runner(cloud, spawn, tmp_path):
    with open(tmp_path / "log", "wb") as log:
        process = spawn("run", *SANDBOX_IF_ANY, "--acp", command_line(*AGENT), stderr=log)
    assert cloud.prompt(NOISE).wait(120).text == "-32601-32601" + "y" * 5_000_000
    kilobytes = subprocess.check_output(["ps", "-o", "rss=", "-p", str(process.pid)])
    assert int(kilobytes) < 180_000 and (tmp_path / "log").stat().st_size < 2_000_000


@pytest.mark.parametrize("trait", ["stubborn", "silent"])
@posix_only("SIGTERM")
def test_a_stop_leaves_none_of_its_group_behind(cloud, spawn, tmp_path, monkeypatch, trait):
    monkeypatch.chdir(tmp_path)
    command = command_line("sh", "-c", 'sleep 60 & echo $! > job; exec "$@"', "-", *AGENT, trait)
    process = spawn("run", *SANDBOX_IF_ANY, "--acp", command)
    until(heard) if trait == "silent" else cloud.prompt("hi").wait()
    process.terminate()
    assert (
        process.wait(PATIENCE) == 0 and is_gone(pid()) and is_gone(Path("job").read_text().strip())
    )
