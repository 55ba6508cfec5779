"""What four real agents said, replayed through `--acp`. tests/real_agents.py records it."""

import sys

import pytest

from standin_apis import THOUGHT
from support import ROOT, SANDBOX_IF_ANY, TESTDATA, command_line

AGENTS = ("opencode", "gemini-cli", "claude-agent-acp", "codex-acp")
TAPE = [sys.executable, str(ROOT / "tests" / "acp_tape.py")]
TRAFFIC = TESTDATA / "acp-traffic"
QUESTION = "Answer yes, always or no."


def parts(prompt, kind):
    return [part for part in prompt.reply.get("parts", ()) if part["type"] == kind]


def result(prompt):
    (part,) = parts(prompt, "tool_result")
    return part["content"], part.get("is_error", False)


def check_a_short_talk(ask, folder):
    hello = ask("Q: hello")
    assert hello.text.startswith("model=") and hello.text.endswith(" said=hello")
    (thinking,) = parts(hello, "thinking")
    assert THOUGHT in thinking["text"] and thinking["state"] == "done"

    question = ask("Q: RUN touch allowed && expr 4000 + 321")
    assert "touch allowed && expr 4000 + 321" in question.text and question.text.endswith(QUESTION)
    allowed = ask("yes")
    output, is_error = result(allowed)
    assert output.count("4321") == 1 and not is_error and allowed.text == "The tool is over."

    question = ask(f"Q: WRITE {folder}/new.txt")
    assert "\n| +stand-in\n" in question.text and question.text.endswith(QUESTION)
    diff, is_error = result(ask("yes"))
    assert "new.txt\n@@ -0,0 +1 @@\n+stand-in" in diff and not is_error

    assert ask("Q: RUN touch refused").text.endswith(QUESTION)
    refused = ask("no")
    assert result(refused) == ("You refused this tool.", True)
    assert refused.reply["state"] == "completed"


@pytest.mark.parametrize("agent", AGENTS)
def test_a_recording_gives_the_right_parts(cloud, spawn, agent):
    command = command_line(*TAPE, "replay", str(TRAFFIC / f"{agent}.jsonl"))
    spawn("run", "--acp", command, "--ask-tools", *SANDBOX_IF_ANY)
    check_a_short_talk(lambda text: cloud.prompt(text).wait(), "/example/work")
