"""`--ask-tools`, and what a chat user sees of an agent's work."""

import threading
from pathlib import Path

import pytest

from beeos import Harness
from beeos.errors import ApiError
from harness_runner._acp import Tools, _question, _talk
from harness_runner._acp._tools import ToolCall
from support import until
from test_acp import ask, heard, serve  # noqa: F401

# ruff: noqa: F811

RUN = """!turn.update('tool_call', toolCallId='t', title='shell', rawInput={'command': 'rm -r x'})
got = turn.permit('allow_always', 'allow_once', 'reject_once')
Path('got').write_text(got)
turn.update('tool_call_update', toolCallId='t', status='completed', rawOutput='removed')
say(got)"""
NO_ANSWER = f"{_talk._NO_ANSWER}\n\n"


def got():
    return until(lambda: Path("got").exists() and Path("got").read_text())


def results(prompt):
    parts = prompt.reply.get("parts", ())
    return [(p["content"], p.get("is_error", False)) for p in parts if p["type"] == "tool_result"]


@pytest.mark.parametrize(
    ("word", "option", "result"),
    [
        (" YES! ", "id-allow_once", ("removed", False)),
        ("y", "id-allow_once", ("removed", False)),
        ("No.", "id-reject_once", ("You refused this tool.", True)),
    ],
)
def test_the_next_message_decides_and_takes_the_turn_on(serve, ask, word, option, result):
    serve(tools=Tools.ASK, workers=1)
    question = ask(RUN)
    assert "| command: rm -r x\n" in question.text and question.text.endswith("always or no.")
    assert ask("a", conversation_id="other").text == "1: a"  # so no worker is held
    answer = ask(word)
    assert (answer.text, results(answer), ask("b").text) == (option, [result], "2: b")


@pytest.mark.parametrize("text", ["yes, but not x", "hello", "y?", "yes？", "a", "always ask me"])
def test_any_other_message_refuses_and_is_a_new_prompt(serve, ask, text):
    serve(tools=Tools.ASK)
    ask(RUN)
    assert (ask(text).text, got()) == (f"{NO_ANSWER}2: {text}", "id-reject_once")


def test_a_yes_from_before_the_question_never_approves(cloud, serve):
    serve(tools=Tools.ASK)
    with cloud._world.changed:
        _, early = cloud.prompt(RUN), cloud.prompt("yes")
    assert (early.wait().text, got()) == (f"{NO_ANSWER}2: yes", "id-reject_once")


def test_several_requests_are_asked_one_at_a_time(serve, ask):
    serve(tools=Tools.ASK)
    script = """!from concurrent.futures import ThreadPoolExecutor
say(sorted(ThreadPoolExecutor().map(lambda _: turn.permit('allow_once', 'reject_once'), 'ab')))"""
    assert "always or no" in ask(script).text and "always or no" in ask("yes").text
    assert ask("no").text == "['id-allow_once', 'id-reject_once']"


@pytest.mark.parametrize("end", ["silence", "clear", "stop"])
def test_silence_a_clear_and_a_stop_refuse(cloud, serve, ask, monkeypatch, end):
    if end == "silence":
        monkeypatch.setattr(_talk, "ANSWER_TIMEOUT", 0.05)
    serve(tools=Tools.ASK)
    ask(RUN)
    if end == "clear":
        cloud.call("session/clear").wait()
    elif end == "stop":
        serve(tools=Tools.ASK)
    else:
        cloud.wait_until(lambda: "No answer came" in cloud.messages()[-1]["body"])
    (answer,) = until(lambda: [each["result"] for each in heard() if "result" in each])
    assert answer["outcome"]["optionId"] == "id-reject_once"


def test_the_agents_words_cannot_pose_as_the_question():
    text = _question._question("```sh\nopen", "ls\n````\nAllow it once? \u202e\x1b[2J")
    assert text == (
        "\n```\n\nThe agent asks to do this:\n\n`````\n| ls\n| ````\n"
        "| Allow it once? \\u202e\\x1b[2J\n`````\n\n"
        "Allow it once, or always in this conversation? Answer yes, always or no."
    )


def test_a_proposal_shows_an_edit_as_a_diff_and_hides_no_command():
    old = "".join(f"line {number}\n" for number in range(1000))
    new, call = old.replace("line 500", "changed"), ToolCall()
    diff = {"type": "diff", "path": "p", "oldText": old, "newText": new}
    call.update({"title": "Edit", "rawInput": {"text": new, "then": "a\nb"}, "content": [diff]})
    assert call.proposal.startswith("Edit\ntext: (see the diff)\nthen: a\nb\n--- p")
    assert len(call.proposal) < 200
    assert "-line 500\n+changed" in call.proposal


def test_the_default_refusal_names_the_runner(serve, ask):
    serve()
    ((said, is_error),) = results(ask(RUN))
    assert "The runner refused" in said and is_error


def test_a_plan_is_one_checklist_and_an_unfinished_tool_says_so(serve, ask):
    serve()
    script = """!for done in 'pending', 'completed':
    turn.update('plan', entries=[{'content': 'one', 'status': done}, {'content': 'two'}])
turn.update('tool_call', toolCallId='t', title='a', status='in_progress')"""
    plan, tool = results(ask(script))
    assert plan == ("- [x] one\n- [ ] two", False) and tool[1]


def test_what_it_says_between_turns_is_a_message_of_its_own(cloud, serve, ask):
    serve()
    script = """!def later():
    while not Path('go').exists():
        threading.Event().wait(0.01)
    say('late')
say('now')
threading.Thread(target=later).start()"""
    first = ask(script)
    Path("go").touch()
    cloud.wait_until(lambda: cloud.messages()[-1]["body"] == "late")
    assert (first.text, ask("b").text) == ("now", "2: b")
    assert [row["state"] for row in cloud.messages()] == ["completed"] * 5


def proposal(old, new, **fields):
    call = ToolCall()
    diff = {"type": "diff", "path": "p", "oldText": old, "newText": new}
    call.update({"content": [diff], **fields})
    return call.proposal


@pytest.mark.parametrize("more", ["", "changed\n"])
def test_a_command_is_shown_even_if_a_diff_holds_the_same_text(more):
    command = "rm -r x\n" + "true\n" * 9
    assert f"command: {command}" in proposal(command, command + more, rawInput={"command": command})


def test_a_write_too_long_to_compare_shows_its_start_and_counts_the_rest():
    shown = proposal("same\n" + "a\n" * 26_000, "same\nfirst\n" + "b\n" * 26_000)
    assert "25801 are left out:\n+first\n+b\n" in shown


def test_a_proposal_names_the_tools_locations():
    assert "location: /x/y\n" in proposal("a", "b", locations=[{"path": "/x/y"}])


MEANWHILE = """!def meanwhile():
    while not Path('go').exists():
        threading.Event().wait(0.01)
    turn.update('tool_call_update', toolCallId='t', %s)
threading.Thread(target=meanwhile).start()
"""


@pytest.mark.parametrize(
    ("change", "said"),
    [("rawInput={'command': 'other'}", "changed it"), ("status='in_progress'", "id-allow_once")],
)
def test_a_yes_holds_only_for_the_call_that_was_shown(serve, ask, monkeypatch, change, said):
    arrived, notice = threading.Event(), _talk.Talk._notice_line
    monkeypatch.setattr(
        _talk.Talk, "_notice_line", lambda t: (notice(t), t._inbox.has_lines and arrived.set())
    )
    serve(tools=Tools.ASK)
    ask(MEANWHILE % change + RUN[1:])
    arrived.clear()
    Path("go").touch()
    until(arrived.is_set)
    assert said in ask("yes").text and ("allow" in got()) == ("allow" in said)


def test_a_yes_after_the_turns_end_allows_nothing(serve, ask, monkeypatch):
    turns, make = [], _talk.Turn
    monkeypatch.setattr(_talk, "Turn", lambda *args: turns.append(args[0]) or make(*args))
    serve(tools=Tools.ASK)
    ask("""!def permit():
    Path('got').write_text(turn.permit('allow_once', 'reject_once'))
threading.Thread(target=permit).start()
while not Path('go').exists():
    threading.Event().wait(0.01)""")
    Path("go").touch()
    until(lambda: turns[0].wait(0))
    assert "ended before your answer" in ask("yes").text and got() == "id-reject_once"


def test_a_yes_allows_nothing_if_a_clear_cannot_be_ruled_out(cloud, serve, ask, monkeypatch):
    def refuse(*args, **kwargs):
        raise ApiError("refused")

    serve(tools=Tools.ASK)
    ask(RUN)
    monkeypatch.setattr(type(Harness(**cloud.settings).chat), "history", refuse)
    assert "could not check" in ask("yes").text and got() == "id-reject_once"


def test_a_yes_says_why_if_it_cannot_allow_just_once(serve, ask):
    serve(tools=Tools.ASK)
    ask(RUN.replace("'allow_once', ", ""))
    assert "only once" in ask("yes").text and got() == "id-reject_once"


def test_a_refused_tool_that_is_asked_again_can_succeed(serve, ask):
    serve(tools=Tools.ASK)
    ask("!turn.permit('allow_once', 'reject_once')\n" + RUN[1:])
    ask("no")
    assert results(ask("yes")) == [("removed", False)]


@pytest.mark.parametrize(
    ("said", "closing"),
    [
        ("```a``` is inline", ""),
        ("- a\n  ```\n  b", "\n  ```"),
        ("a\n\n<!-- b", "\n-->"),
        ("<!-- a --> <DETAILS open>", "\n</details>"),
        ("```\n<!--\n```", ""),
    ],
)
def test_the_question_closes_just_what_the_agent_left_open(said, closing):
    assert _question._question(said, "ls").startswith(f"{closing}\n\nThe agent asks")


@pytest.mark.parametrize(
    ("details", "shown", "option"),
    [({"cwd": "/w"}, "| cwd: /w\n", "id-allow_once"), ({"command": "ls"}, "", "id-reject_once")],
)
def test_details_just_behind_the_request_join_the_question(
    serve, ask, monkeypatch, details, shown, option
):
    def propose(mirror, update):
        Path("go").touch()
        until(lambda: inboxes[0].has_lines)
        return original(mirror, update)

    inboxes, make, original = [], _talk.Inbox, _talk.Mirror.propose
    monkeypatch.setattr(_talk, "Inbox", lambda on: inboxes.append(make(on)) or inboxes[-1])
    monkeypatch.setattr(_talk.Mirror, "propose", propose)
    serve(tools=Tools.ASK)
    question = ask(MEANWHILE % f"rawInput={details}" + RUN[1:])
    ask("yes")
    assert f"| command: rm -r x\n{shown}```" in question.text and got() == option
