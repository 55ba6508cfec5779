"""What a chat user sees of a tool while it runs, and what the console makes of that."""

from pathlib import Path

import pytest

from harness_runner._acp import Tools, _mirror
from harness_runner._acp._tools import ToolCall
from harness_runner._console import Screen
from test_acp import ask, heard, serve  # noqa: F401
from test_acp_asking import results

# ruff: noqa: F811

START = """!def text(said): return [{'type': 'content', 'content': {'type': 'text', 'text': said}}]
def more(**fields): turn.update('tool_call_update', toolCallId='t', **fields)
turn.update('tool_call', toolCallId='t', title='make', status='in_progress', rawInput=%s)
"""
WAYS = {
    "whole": "more(content=text(''.join(f'line {m}\\n' for m in range(n + 1))))",
    "in pieces": "more(_meta={'terminal_output_delta': {'data': f'line {n}\\n'}})",
}
INTERRUPTED = [("The tool was interrupted.", True)]


def use(prompt):
    return next((p for p in prompt.reply.get("parts", ()) if p["type"] == "tool_use"), {})


def latest(prompt):
    return use(prompt).get("arguments", {}).get("latest output", "")


@pytest.mark.parametrize("way", WAYS)
def test_a_running_tool_shows_its_last_lines_and_a_stop_keeps_them(cloud, serve, way):
    serve()
    script = START % {"command": "make"} + f"for n in range(500): {WAYS[way]}\n"
    running = cloud.prompt(script + "turn.cancelled.wait()")
    cloud.wait_until(lambda: latest(running).endswith("line 499"))
    assert (use(running)["state"], results(running)) == ("streaming", [])
    cloud.press_stop(running)
    lines = "\n".join(f"line {n}" for n in range(480, 500))
    assert results(running.wait()) == INTERRUPTED
    assert use(running)["arguments"] == {"command": "make", "latest output": lines}


@pytest.mark.parametrize("arguments", [None, "make", {"command": "make"}])
def test_the_result_takes_the_place_of_the_latest_output(cloud, serve, arguments):
    serve()
    script = START % repr(arguments) + "more(content=text('so far'))\n"
    script += "while not Path('go').exists(): turn.cancelled.wait(0.01)\n"
    running = cloud.prompt(script + "more(status='completed', content=text('all'))")
    cloud.wait_until(lambda: "so far" in str(use(running)))
    Path("go").touch()
    assert results(running.wait()) == [("all", False)]
    assert use(running)["arguments"] == (arguments or {})


def test_output_is_paced(cloud, serve, ask, monkeypatch):
    shown, arguments = [], _mirror._arguments
    monkeypatch.setattr(_mirror, "OUTPUT_INTERVAL", 3600)
    monkeypatch.setattr(_mirror, "_arguments", lambda c: shown.append(c.latest) or arguments(c))
    serve()
    ask(START % {} + f"for n in range(9): {WAYS['whole']}\nmore(status='completed')")
    assert [len(each.split()) // 2 for each in shown] == [0, 1, 9]


def test_a_long_result_keeps_its_end_and_loses_its_colours():
    call = ToolCall()
    for piece in ("\x1b[32mfirst\x1b[0m\n", *["middle\n"] * 20_000, "1%\r99%\r\n", "3 failed\n"):
        call.update({"_meta": {"terminal_output_delta": piece}})
    assert call.result.startswith("first\n") and call.result.endswith("middle\n99%\n3 failed")
    assert "… (clipped)" in call.result and len(call.result) < 60_000


def test_after_a_yes_the_tool_runs_and_after_a_stop_it_was_interrupted(cloud, serve, ask):
    serve(tools=Tools.ASK)
    script = "!turn.update('tool_call', toolCallId='t', title='deploy')\n"
    ask(script + "turn.permit('allow_once'); turn.cancelled.wait()")
    yes = cloud.prompt("yes")
    cloud.wait_until(lambda: use(yes))
    assert (use(yes)["name"], use(yes)["state"], results(yes)) == ("deploy", "streaming", [])
    cloud.press_stop(yes)
    assert results(yes.wait()) == INTERRUPTED


def test_the_console_prints_each_line_of_output_once(capsys):
    screen = Screen()
    for output in ("a\nb", "a\nb\nc", "b\nc\nd", "c\ndone"):
        arguments = {"command": "make", "latest output": output}
        screen.show("", [{"type": "tool_use", "name": "sh", "arguments": arguments}])
    lines = "".join(f"  | {line}\n" for line in ("a", "b", "c", "d", "done"))
    assert capsys.readouterr().err == '[tool: sh {"command": "make"}]\n' + lines


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        ("-  old\n+  new\x1b[2J\n", ["-  old", "+  new\\x1b[2J"]),
        ({"stdout": "a\nb", "code": 0}, ["stdout:", "a", "b", "code: 0"]),
        ("x\n" * 500 + "end", [*"x" * 160, "… (clipped)", *"x" * 39, "end"]),
    ],
    ids=["diff", "fields", "long"],
)
def test_the_console_prints_a_result_of_several_lines_as_lines(capsys, content, lines):
    Screen().show("", [{"type": "tool_result", "content": content}])
    assert capsys.readouterr().err == "[result]\n" + "".join(f"  | {each}\n" for each in lines)


@pytest.mark.parametrize("ending", ["", "more(status='failed')"])
def test_a_stop_closes_the_session_of_a_tool_that_goes_on(cloud, serve, ask, ending):
    serve("resume", "close")
    running = cloud.prompt(START % {} + f"turn.cancelled.wait()\n{ending}")
    cloud.wait_until(lambda: use(running))
    cloud.press_stop(running)
    assert ask("b").text == "2: b" and len(heard("session/resume")) == (0 if ending else 1)


def test_the_console_marks_output_that_it_has_missed(capsys):
    arguments = {"latest output": "\n".join(map(str, range(40, 60)))}
    Screen().show("", [{"type": "tool_use", "name": "sh", "arguments": arguments}])
    assert "  | … (clipped)\n  | 40\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fields", "end"),
    [
        ({"content": [{"type": "diff", "oldText": "a", "newText": "a\n"}]}, "feed at its end."),
        ({"content": [{"type": "diff", "path": "p", "newText": ""}]}, "p: an empty file"),
        ({"rawOutput": {"result": {"content": [{"type": "text", "text": "sent"}]}}}, "sent"),
    ],
)
def test_a_result_says_what_happened(fields, end):
    assert ToolCall().revised(fields).result.endswith(end)
