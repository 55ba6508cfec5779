"""`--ask-tools`: the answer `always`, and how long a question stays open."""

import pytest

from beeos import Harness
from beeos.errors import ApiError
from harness_runner._acp import Tools, _bridge, _question, _sessions, _talk
from harness_runner._acp._tools import ToolCall
from support import PATIENCE, is_gone, until
from test_acp import ask, heard, kill, pid, serve  # noqa: F401
from test_acp_asking import results

# ruff: noqa: F811

TEST = {"kind": "execute", "title": "bash", "rawInput": {"command": "make test", "cwd": "/a"}}
ALLOWED, QUESTION = "id-allow_once", "yes, always or no."


def call(**changes):
    fields = {**TEST, **changes}
    return f"""!turn.update('tool_call', toolCallId='t', **{fields})
say(turn.permit('allow_always', 'allow_once', 'reject_once'))
turn.update('tool_call_update', toolCallId='t', status='completed', rawOutput='ran')"""


@pytest.fixture
def allowed(serve, ask):
    serve("resume", "close", tools=Tools.ASK)
    assert ask(call()).text.endswith(QUESTION) and ask(" Always! ").text == ALLOWED


def test_that_very_call_runs_unasked_and_is_still_shown(allowed, ask):
    again = ask(call(rawInput={"cwd": "/a", "command": "make test"}))
    assert (again.text, results(again)) == (ALLOWED, [("ran", False)])
    kill()
    assert ask(call()).text == ALLOWED


def test_any_other_call_or_conversation_is_asked_about(allowed, ask):
    assert ask(call(), conversation_id="other").text.endswith(QUESTION)
    for change in (
        {"kind": "other"},
        {"title": "ssh"},
        {"rawInput": {"command": "make test; rm x", "cwd": "/a"}},
        {"rawInput": {"command": "make test", "cwd": "/b"}},
    ):
        assert ask(call(**change)).text.endswith(QUESTION)
        ask("yes")
    assert ask(call(kind="other")).text.endswith(QUESTION)  # a yes is not kept


@pytest.mark.parametrize("end", ["clear", "clear with no delivery", "stop"])
def test_a_clear_or_a_stop_ends_it(cloud, allowed, serve, ask, end):
    if end == "clear":
        cloud.call("session/clear").wait()
    elif end == "stop":
        serve("resume", tools=Tools.ASK)
    else:
        ask("!1/0"), ask("!1/0")  # no session is left that could notice it
        cloud.clear()
    assert ask(call()).text.endswith(QUESTION)


def test_it_does_not_hold_while_a_clear_cannot_be_ruled_out(cloud, allowed, ask, monkeypatch):
    def refuse(*args, **kwargs):
        raise ApiError("refused")

    with monkeypatch.context() as patch:
        patch.setattr(type(Harness(**cloud.settings).chat), "history", refuse)
        assert ask(call()).text.endswith(QUESTION)
    ask("no")
    assert ask(call()).text == ALLOWED


def test_arguments_that_the_request_leaves_out_are_shown_and_count(serve, ask):
    def script(cwd):
        asked = {"toolCallId": "t", "rawInput": {"command": "make"}}
        return f"""!turn.update('tool_call', toolCallId='t', rawInput={{'cwd': '{cwd}'}})
options = [{{'optionId': 'ok', 'kind': 'allow_once'}}]
ask('session/request_permission', sessionId=turn.session, toolCall={asked}, options=options)"""

    serve(tools=Tools.ASK)
    assert "| cwd: /a\n| command: make\n" in ask(script("/a")).text
    ask("always")
    assert [ask(script(cwd)).text.endswith(QUESTION) for cwd in ("/a", "/b")] == [False, True]


def test_a_call_with_an_empty_input_is_allowed_once_and_the_reply_says_so(serve, ask):
    serve(tools=Tools.ASK)
    ask(call(rawInput={}))
    assert ask("always").text.startswith("It is allowed only this once")
    assert ask(call(rawInput={})).text.endswith(QUESTION)


@pytest.mark.parametrize("later", [None, {"command": "make test"}])
def test_a_title_stands_for_a_call_unless_its_input_comes_later(serve, ask, later):
    script = call(rawInput=None).replace("rawOutput='ran'", f"rawInput={later}")
    serve(tools=Tools.ASK)
    ask(script), ask("always")
    assert ask(script).text.endswith(QUESTION if later else ALLOWED)


def test_edits_that_differ_past_what_is_shown_are_different_calls():
    def fingerprint(end):
        edit = ToolCall()
        edit.update({"content": [{"type": "diff", "newText": "line\n" * 20_000 + end}]})
        return edit.fingerprint

    assert fingerprint("a") == fingerprint("a") != fingerprint("b")


def test_an_input_that_follows_the_request_joins_it_unless_the_title_changes():
    asked = ToolCall(title="send_file", arguments={})
    assert asked.revised({"rawInput": {"path": "a"}}).only_adds_to(asked)
    assert not asked.revised({"title": "rm", "rawInput": {"path": "a"}}).only_adds_to(asked)


def test_what_is_kept_is_bounded(monkeypatch):
    monkeypatch.setattr(_question, "MAX_CONVERSATIONS", 2)
    consents = _question.Consents()
    for name in "abac":
        consents.of(name, "0").extend(bytes([n]) for n in range(250))
    assert [len(consents.of(name, "0")) for name in "acb"] == [200, 200, 0]


@pytest.mark.parametrize("pressure", ["room", "idleness"])
def test_an_open_question_keeps_its_session(serve, ask, monkeypatch, pressure):
    limit = ("MAX_OPEN", 1) if pressure == "room" else ("IDLE_TIMEOUT", 0.1)
    monkeypatch.setattr(_sessions, *limit)
    serve("close", tools=Tools.ASK)
    ask(call())
    for name in "abc":
        ask("hello", conversation_id=name)
    until(lambda: len(heard("session/close")) > 2)
    assert ask("yes").text == ALLOWED


@pytest.mark.parametrize("answer", ["yes", "something else"])
def test_an_open_question_keeps_an_agent_that_is_being_replaced(serve, ask, monkeypatch, answer):
    serve("resume", tools=Tools.ASK)
    ask(call())
    old = pid()
    with monkeypatch.context() as patch:
        patch.setattr(_bridge, "MAX_OPEN", -1)
        ask("retire", conversation_id="other")
    until(lambda: pid() not in (0, old))
    assert ask(answer).text.endswith(ALLOWED if answer == "yes" else f"2: {answer}")
    until(lambda: is_gone(old))


def test_no_open_question_keeps_an_agent_that_ignores_a_stop(cloud, serve, ask, monkeypatch):
    monkeypatch.setattr(_talk, "CANCEL_TIMEOUT", 0.2)
    serve("resume", tools=Tools.ASK)
    ask(call())
    old, deaf = pid(), cloud.prompt("!say('x'); threading.Event().wait()", conversation_id="b")
    cloud.wait_until(lambda: deaf.text)
    cloud.press_stop(deaf)
    until(lambda: is_gone(old))
    assert "refused this tool" in ask("yes").text


def test_it_allows_nothing_after_a_stop(cloud, serve, ask, monkeypatch):
    said = [{"type": "content", "content": {"type": "text", "text": "about to run"}}]
    script = call(status="in_progress", content=said)
    serve(tools=Tools.ASK)
    ask(script), ask("always")
    monkeypatch.setattr(_talk, "_AT_ONCE", PATIENCE)
    stopped = cloud.prompt(script)
    cloud.wait_until(lambda: stopped.reply.get("parts"))
    cloud.press_stop(stopped)
    answers = until(lambda: [each["result"] for each in heard() if "result" in each][1:])
    assert answers == [{"outcome": {"outcome": "cancelled"}}]


def test_a_yes_after_a_crash_says_what_happened(serve, ask):
    serve("resume", tools=Tools.ASK)
    ask(call())
    kill()
    said = ask("yes").text
    assert "refused this tool" in said and "crashed" in said and ask("a").text == "2: a"


def test_open_questions_are_bounded(serve, ask, monkeypatch):
    monkeypatch.setattr(_sessions, "MAX_ASKING", 1)
    serve(tools=Tools.ASK)
    ask(call())
    refused = ask(call(), conversation_id="other")
    assert refused.text == "id-reject_once" and "too many" in results(refused)[0][0]
    assert ask("yes").text == ALLOWED
