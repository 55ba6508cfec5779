"""Clearing a conversation, the session model and cron results."""

import pytest

from beeos.errors import ConfigError
from support import PATCH, PATIENCE, session, until


def boundary_steps(cloud):
    return [r.target.rpartition("/")[2] for r in cloud.requests() if "history-boundary" in r.target]


def test_a_clear_waits_for_the_running_prompt_and_runs_inside_the_steps(cloud, harness, gate):
    harness.on_prompt(lambda prompt: gate.wait() and "answered")
    harness.on("session/clear")(lambda call: [prompt.outcome, *boundary_steps(cloud)])
    cloud.serve(harness)
    prompt, clear = cloud.prompt("hi"), cloud.call("session/clear")
    until(lambda: len(session(harness)._roster.operations()) == 2)
    gate.set()
    assert clear.wait().result == ["succeeded", "prepare", "resetting"]
    assert boundary_steps(cloud) == ["prepare", "resetting", "reset_done", "commit"]
    assert harness.chat.history(cloud.conversation_id)["messages"] == []
    assert cloud.prompt("again").wait().text == "answered"


@pytest.mark.parametrize("failing", ["the handler", "runtimeHistoryBoundaryResetting"])
def test_a_failed_clear_is_aborted(cloud, harness, failing):
    harness.on("session/clear")(lambda call: 1 / (failing != "the handler"))
    if failing != "the handler":
        cloud.inject(failing, status=409)
    cloud.serve(harness)
    assert cloud.call("session/clear").wait().outcome == "failed"
    assert boundary_steps(cloud) == ["prepare", "resetting", "abort"]
    assert harness.chat.history(cloud.conversation_id)["history_generation"] == "0"


@pytest.mark.parametrize(("proof_fits", "state"), [(True, "completed"), (False, "failed")])
def test_a_reply_that_meets_a_clear_stops_streaming_and_still_ends(cloud, proof_fits, state):
    def answer(prompt):
        with cloud._world.changed:
            clear = cloud._control.begin_clear(
                cloud._chat.conversation(prompt.conversation_id), "op"
            )
            if not proof_fits:
                clear["proof"]["activeRunRegistrationId"] = "another"
        for piece in "abc":
            yield piece
            prompt.reply.flush()

    cloud.serve(answer)
    assert cloud.prompt("hi").wait().reply["state"] == state
    assert [request.status for request in cloud.requests(PATCH)] == [409, 200]


def test_a_handler_projects_a_model_and_delivers_a_cron_result(cloud, harness):
    harness.on("session/set_model")(
        lambda call: call.chat.project_model(cloud.conversation_id, call.params)
    )
    harness.on("cron/run")(
        lambda call: call.chat.deliver_cron(cloud.conversation_id, {"text": "ran"})
    )
    cloud.serve(harness)
    assert (
        cloud.call("session/set_model", {"modelOverrideId": None}).wait().result["status"]
        == "projected"
    )
    cloud.call("cron/run").wait()
    assert cloud.messages()[-1]["body"] == "ran"


def test_those_two_need_the_delivery_key(cloud):
    with pytest.raises(ConfigError, match="BEEOS_DELIVERY_KEY"):
        cloud.serve(print, delivery_key=None).chat.deliver_cron(cloud.conversation_id, {})


@pytest.mark.cloud(lease_ttl=2)
def test_a_clear_that_is_cut_short_and_then_refused_leaves_no_lock(cloud, harness):
    harness.on_prompt(lambda prompt: "open")
    harness.on("session/clear", idempotent=True)(lambda call: call.cancelled.wait(PATIENCE))
    cloud.serve(harness)
    clear = cloud.call("session/clear")
    until(lambda: harness.stats()["handlers_running"])
    clear.record["executionDeadlineAt"] = "2020-01-01T00:00:00Z"
    cloud.fence_lease()
    assert clear.wait().outcome == "expired" and cloud.prompt("hi").wait().text == "open"
