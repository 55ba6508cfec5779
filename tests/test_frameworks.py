"""The framework examples, on the real libraries and a stand-in model.

A framework takes seconds to import, so each has one test, and only that test imports it.
"""

import asyncio
import importlib.util
import sys
import threading

import pytest

import standin
from support import PATIENCE, ROOT, needs

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="the frameworks need 3.11")

LIBRARIES = {
    "pydantic_ai_bot.py": "pydantic_ai",
    "openai_agents_bot.py": "agents",
    "langgraph_bot.py": "langgraph",
}
HOUR = 3600


@pytest.fixture
def model(stack, monkeypatch):
    server = stack.enter_context(standin.serving())
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_MODEL", "small")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")  # this spelling overrides the others
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")
    return server


@pytest.fixture
def long_timer(monkeypatch):
    """Two events: a tool has begun to sleep for an hour, and that sleep was cancelled."""
    began, cancelled, real_sleep = threading.Event(), threading.Event(), asyncio.sleep

    async def watched():
        began.set()
        try:
            await real_sleep(HOUR)
        except asyncio.CancelledError:
            cancelled.set()
            raise

    def sleep(seconds, *args, **options):
        return watched() if seconds == HOUR else real_sleep(seconds, *args, **options)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    return began, cancelled


@pytest.mark.parametrize("example", LIBRARIES)
def test_a_conversation_with_a_framework(cloud, model, long_timer, example):
    needs(importlib.util.find_spec(LIBRARIES[example]), LIBRARIES[example])
    cloud.serve(f"{ROOT / 'examples' / example}:answer", cancel_grace=HOUR)

    # Twelve turns are remembered, and reuse the shared client's connections.
    for number in range(1, 13):
        turn = cloud.prompt(f"Hé {number}").wait()
        assert turn.outcome == "succeeded"
        seen = min(number, 11)  # the 20 earlier messages hold ten prompts
        assert turn.text == f"model=small turns={seen} images=0 said=Hé {number}"
        assert turn.reply["parts"] == [
            {"type": "thinking", "text": "Thinking it over.", "state": "done"}
        ]
    assert len(model.asked) == 12 and len(model.connections) == 1
    remembered = model.asked[-1]["messages"][-2]
    assert remembered["role"] == "assistant" and standin.text_of(remembered).endswith("Hé 11")

    # A tool is shown with its arguments and its result.
    timed = cloud.prompt("TIMER 0").wait()
    use, result = (part for part in timed.reply["parts"] if part["type"] != "thinking")
    assert (use["name"], use["state"]) == ("timer", "done") and "seconds" in use["arguments"]
    assert (result["tool_use_id"], result["content"]) == (use["id"], "Time is up.")
    assert timed.text == "Calling a tool. tool said: Time is up." and "is_error" not in result

    if example == "openai_agents_bot.py":  # whose library hands a tool's exception to the model
        parts = cloud.prompt("TIMER soon").wait().reply["parts"]
        (result,) = (part for part in parts if part["type"] == "tool_result")
        assert (result["content"], result["is_error"]) == ("The tool failed.", True)

    # Stop reaches a tool that is running.
    began, cancelled = long_timer
    stopped = cloud.prompt(f"TIMER {HOUR}")
    assert began.wait(PATIENCE)
    cloud.press_stop(stopped)
    assert cancelled.wait(PATIENCE) and stopped.wait().outcome == "cancelled"
    after = cloud.prompt("next").wait()
    assert after.outcome == "succeeded" and after.text.endswith("said=next")

    # An error of the model fails one turn only.
    assert cloud.prompt("FAIL").wait().outcome == "failed"
    assert cloud.prompt("again").wait().text.endswith("said=again")
