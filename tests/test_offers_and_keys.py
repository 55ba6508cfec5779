"""Models that are not on offer, delivery keys that expire, and rows that are no turns."""

import logging

import pytest

from beeos import chat
from beeos.errors import ConfigError
from beeos.wire import _turns

MODEL = "runtimeConversationMetadataModel"


def test_a_model_that_is_not_on_offer_reaches_no_handler(cloud, harness):
    seen = []
    harness.on_prompt(lambda prompt: seen.append(prompt.model) or "ran")
    harness.offer_models(["small"])
    harness.on("session/set_model")(seen.append)
    cloud.serve(harness)
    refused = cloud.prompt("hi", model="large").wait()
    assert refused.code == "INVALID_INVOCATION" and "not on offer" in refused.text
    choice = cloud.call("session/set_model", {"modelOverrideId": "large"})
    assert choice.wait().code == "INVALID_INVOCATION"
    assert [cloud.prompt("hi", model=m).wait().text for m in ("small", None)] == ["ran", "ran"]
    assert seen == ["small", None]


def test_a_key_function_is_asked_at_each_attempt_and_never_logged(cloud, caplog):
    def answer(prompt):
        return prompt.chat.project_model(prompt.conversation_id, {"model": "m"})["status"]

    caplog.set_level(1, logging.getLogger("beeos").name)
    real = cloud.environment["BEEOS_DELIVERY_KEY"]
    keys = ["an-expired-key", real + "\n"]
    cloud.inject(MODEL, status=503, message="refused an-expired-key")
    cloud.serve(answer, delivery_key=lambda: keys.pop(0))
    assert cloud.prompt("hi").wait().outcome == "succeeded" and not keys
    assert "an-expired-key" not in caplog.text and real not in caplog.text


@pytest.mark.parametrize("key", [None, b"secret", " ", "a\nsecret"])
def test_a_key_function_must_give_one_line_of_text(cloud, transport, leases, key):
    with pytest.raises(ConfigError) as refusal:
        chat.Client(transport, leases, delivery_key=lambda: key).deliver_cron("c", {})
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("kind", _turns.ANSWERS)
def test_a_failure_row_is_no_turn(kind):
    assert _turns.role({"type": kind, "body": "Sorry", "content": {"error": "no"}}) is None
    assert _turns.role({"type": "agent_reply", "content": {"error": None}}) == "assistant"
