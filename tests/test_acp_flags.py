"""The operator's flags for `--acp`, and what holds without them."""

import json
from pathlib import Path

import pytest

from support import command_line, runner
from test_acp import AGENT, ask, heard, serve  # noqa: F401

# ruff: noqa: F811


def test_each_session_gets_the_mode_after_the_login(serve, ask):
    serve("modes", "login", flags={"mode": "plan", "auth": "key"})
    assert ask("a").text == "1: a" and heard("authenticate") == [{"methodId": "key"}]
    assert [each["modeId"] for each in heard("session/set_mode")] == ["plan"] * 2


@pytest.mark.parametrize(
    ("trait", "flags", "said"),
    [
        ("modes", ["--acp-mode", "x"], "which are: plan, edit"),
        ("login", [], "--acp-auth one of: key"),
        ("login", ["--acp-auth", "x"], "which are: key"),
        ("plain", ["--ask-tools", "--allow-tools"], "not both"),
    ],
)
def test_a_wrong_start_names_what_is_right(tmp_path, trait, flags, said):
    done = runner("chat", "--acp", command_line(*AGENT, trait), *flags, cwd=tmp_path)
    assert done.returncode and said in done.stderr


def test_each_conversation_has_a_workspace_whatever_its_id(serve, ask, tmp_path):
    serve(flags={"workspaces": "work/"})
    for name in ("a", "A", "../../x", "é" * 300, "-rf"):
        ask("hi", conversation_id=name)
    folders = [Path(each["cwd"]) for each in heard("session/new")[1:]]
    assert len({each.name.lower() for each in folders}) == 5
    assert all(each.parent == tmp_path / "work" and each.is_dir() for each in folders)


def test_a_restored_session_gets_the_mode_though_it_lists_none(serve, ask):
    for text in "ab":
        serve("modes", "resume", flags={"mode": "plan"})
        answer = ask(text)
    (resumed,) = heard("session/resume")
    assert answer.text.endswith(": b")
    assert heard("session/set_mode")[-1] == {"sessionId": resumed["sessionId"], "modeId": "plan"}


@pytest.mark.parametrize(("chosen", "mode"), [(None, "ask"), ("edit", "edit")])
def test_a_mode_that_asks_is_the_default(serve, ask, chosen, mode):
    serve("modes", "ask-mode", flags={"mode": chosen})
    ask("a")
    assert [each["modeId"] for each in heard("session/set_mode")] == [mode] * 2


@pytest.mark.parametrize(
    ("given", "tools", "permission", "mode"),
    [
        ({}, False, '{"*":"ask"}', "read-only"),
        ({"OPENCODE_PERMISSION": " ", "INITIAL_AGENT_MODE": "auto"}, False, '{"*":"ask"}', "auto"),
        ({"OPENCODE_PERMISSION": '{"*":"deny"}'}, False, '{"*":"deny"}', "read-only"),
        ({"OPENCODE_CONFIG_CONTENT": '{"permission":{"*":"deny"}}'}, False, None, "read-only"),
        ({"OPENCODE_CONFIG_CONTENT": '{"permission":{}}'}, False, '{"*":"ask"}', "read-only"),
        ({}, True, None, "read-only"),
    ],
)
def test_the_agent_is_made_to_ask(serve, ask, monkeypatch, given, tools, permission, mode):
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    serve(tools=tools)
    env = json.loads(ask("!say(json.dumps(dict(os.environ)))").text)
    assert (env.get("OPENCODE_PERMISSION"), env["INITIAL_AGENT_MODE"]) == (permission, mode)
    assert len(env["OPENCODE_SERVER_PASSWORD"]) == 32
