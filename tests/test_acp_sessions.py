"""`--acp`: a conversation's session through errors, clears, changes of model and idleness."""

import json
import threading
from pathlib import Path

import pytest

from harness_runner._acp import Tools, _mirror, _pairs, _sessions
from support import until
from test_acp import ask, heard, serve  # noqa: F401

# ruff: noqa: F811

WHICH = "!say(models[turn.session])"


def test_models_listed_the_older_way_are_offered_and_set(cloud, serve, ask):
    serve("older-models")
    offer = cloud.call("models/list").wait().result["models"]
    assert [each["name"] for each in offer] == ["Small", "large"]
    ask("!models[turn.session] = 'small'", model="large")
    assert [ask(WHICH, model=model).text for model in ("large", None)] == ["large", "small"]


def test_a_model_that_the_agent_changed_is_set_again(serve, ask):
    serve("models")
    ask("!turn.update('config_option_update', **options(turn.session))", model="large")
    assert ask(WHICH, model="large").text == "large"


def test_the_model_is_set_in_a_restored_session_that_tells_no_models(serve, ask):
    serve("models", "resume", "close")
    ask("!sys.modules['__main__'].resume = lambda _: {}", model="large")
    ask("!raise OSError", model="large")
    assert ask(WHICH).text == "small"


@pytest.mark.parametrize("trait", ["models", "older-models"])
def test_the_chosen_model_answers_though_the_agent_changed_it_in_silence(serve, ask, trait):
    serve(trait)
    ask("!models[turn.session] = 'large'", model="small")
    assert ask(WHICH, model="small").text == "small"


def blocks_told():
    return [len(each["prompt"]) for each in heard("session/prompt")]


def test_an_error_reopens_the_session_and_two_in_a_row_replace_it(serve, ask):
    serve("resume", "close")
    texts = [ask(text).text for text in ("a", "!1/0", "b", "!1/0", "!say(1); 1/0", "c", "d")]
    assert (texts[2], texts[5:], len(heard("session/resume"))) == ("3: b", ["1: c", "2: d"], 2)
    assert blocks_told() == [1, 1, 1, 1, 1, 2, 1]


@pytest.mark.parametrize("loss", ["error", "login", "mode", "model", "refusal", "end_turn"])
def test_a_lost_session_that_the_agent_restores_costs_one_turn_at_most(serve, ask, loss):
    traits = "resume", "close", "models", "modes", "ask-mode"
    serve(*traits)
    ask("a")
    Path("lost").write_text(json.dumps({heard("session/prompt")[0]["sessionId"]: loss}))
    for text in "bc":
        serve(*traits)
        last = ask(text, model="large")
    assert last.text == ("2: c" if loss == "mode" else "1: c")
    assert "User: a" in json.dumps(heard("session/prompt")) and ask("d").outcome == "succeeded"


@pytest.mark.parametrize("is_restored", [False, True])
def test_a_session_that_only_ends_its_turns_is_replaced_and_the_chat_is_told(
    serve, ask, is_restored
):
    serve("resume", commands=True)
    ask("a")
    Path("lost").write_text(json.dumps({heard("session/prompt")[0]["sessionId"]: "end_turn"}))
    if is_restored:
        serve("resume", commands=True)
    assert ask("/command" if is_restored else "b").text == ""
    assert "gave no answer" in ask("c").text and ask("d").text == "1: d"


def test_a_session_outlasts_a_login_that_is_needed_for_a_while(serve, ask):
    serve("resume", "close")
    ask("a")
    assert all("needs a login" in ask("!raise PermissionError").text for _ in range(3))
    assert ask("b").text == "5: b"


def test_history_is_told_once_though_the_first_turn_fails_or_is_stopped(cloud, serve, ask):
    serve()
    ask("a")
    serve()
    ask("!1/0")
    stopped = cloud.prompt("!while not turn.cancelled.wait(0.01): say('x')")
    cloud.wait_until(lambda: stopped.text)
    cloud.press_stop(stopped)
    assert ask("b").text == "2: b" and blocks_told() == [1, 2, 2, 1]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("is_cleared", [False, True])
def test_a_clear_with_no_delivery_is_noticed_after_a_restart(
    cloud, serve, ask, version, is_cleared
):
    serve("resume")
    cloud.clear()
    ask("a")
    if version == 1:
        sessions = {cloud.conversation_id: heard("session/prompt")[0]["sessionId"]}
        path = Path(cloud.state_dir, _pairs.FILE_NAME)
        path.write_text(json.dumps({"version": 1, "sessions": sessions}))
    if is_cleared:
        cloud.clear()
    serve("resume")
    assert ask("b").text == ("1: b" if is_cleared else "2: b") and blocks_told() == [1, 1]


def test_a_clear_with_no_delivery_rejects_the_question(cloud, serve, ask):
    serve(tools=Tools.ASK)
    ask("!Path('got').write_text(turn.permit('allow_once', 'reject_once'))")
    cloud.clear()
    assert ask("yes").text == "1: yes"
    assert until(lambda: Path("got").exists() and Path("got").read_text()) == "id-reject_once"


def test_an_idle_session_is_closed_and_comes_back(serve, ask, monkeypatch):
    monkeypatch.setattr(_sessions, "IDLE_TIMEOUT", 0.2)
    serve("resume", "close")
    ask("a")
    until(lambda: len(heard("session/close")) == 2)  # the first was the start's sample
    assert ask("b").text == "2: b" and len(heard("session/resume")) == 1


def test_room_is_made_with_no_thread_to_spare(serve, ask, monkeypatch):
    def start(thread, start=threading.Thread.start):
        if thread.name == "beeos-acp-closer":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start)
    monkeypatch.setattr(_sessions, "MAX_OPEN", 1)
    serve("resume")
    assert [ask("x", conversation_id=name).text for name in "aba"] == ["1: x", "1: x", "2: x"]


def test_each_cut_in_the_retold_history_is_marked(cloud, serve, ask):
    for _ in range(6):
        cloud.add_turn("user", "x" * 13_000)
    serve()
    ask("go on")
    told = heard("session/prompt")[0]["prompt"][0]["text"]
    assert told.count("x… (clipped)") == 4 and "earlier turns are left out" in told


def test_updates_that_are_left_out_leave_a_mark(serve, ask, monkeypatch):
    monkeypatch.setattr(_mirror, "_MAX_TOOLS", 1)
    serve()
    assert ask("!say('a'); say('x' * (17 << 20)); say('b')").text == "a\n… (clipped)\nb"
    tools = ask("!for n in 'abc': turn.update('tool_call', toolCallId=n, title=n)").reply["parts"]
    assert [each["name"] for each in tools if "name" in each] == ["a", "… (clipped)"]
