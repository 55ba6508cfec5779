"""Both versions of A2A, with objects that its official library makes and reads."""

import sys

import pytest

from beeos import BeeOSError, gateway
from support import with_library

pytestmark = [
    pytest.mark.skipif(sys.version_info < (3, 10), reason="a2a-sdk needs Python 3.10"),
    with_library("a2a"),
]


@pytest.fixture(params=["1.0", "0.3", "1.0, bare"])
def as_result(request):
    """Gives the JSON of a send's result, for a task or a message of the library's own."""
    from a2a import types
    from a2a.compat.v0_3 import conversions
    from google.protobuf.json_format import MessageToDict

    def spell(value):
        kind = "task" if isinstance(value, types.Task) else "message"
        if request.param == "0.3":
            older = getattr(conversions, f"to_compat_{kind}")(value)
            return older.model_dump(mode="json", by_alias=True, exclude_none=True)
        wrapped = types.SendMessageResponse(**{kind: value})
        return MessageToDict(wrapped if request.param == "1.0" else value)

    return spell


def message(*texts, role="ROLE_AGENT"):
    from a2a import types

    parts = [types.Part(url="https://files.example/a"), *(types.Part(text=t) for t in texts)]
    return types.Message(message_id="m", role=role, parts=parts)


def task(state, said=None, **more):
    from a2a import types

    status = types.TaskStatus(state=f"TASK_STATE_{state}", message=said)
    return types.Task(id="t", context_id="c", status=status, **more)


@pytest.fixture
def ask(cloud, transport, as_result):
    def answered_by(sent, later=None):
        rpc = {"jsonrpc": "2.0", "id": "1", "result": as_result(sent)}
        cloud.inject("a2aJsonRpc", status=200, body=rpc)
        if later:
            cloud.inject("a2aTaskGet", status=200, body=as_result(later))
        return gateway.Client(transport).a2a.ask("local", "hi")

    return answered_by


def test_an_answer_is_found_wherever_it_stands(ask):
    from a2a import types

    artifacts = [types.Artifact(artifact_id="a", parts=message("ye", "s").parts)]
    history = [message("first"), message("yes"), message("hi", role="ROLE_USER")]
    assert ask(message("yes")) == "yes"
    assert ask(task("COMPLETED", message("done"), artifacts=artifacts)) == "yes"
    assert ask(task("COMPLETED", message("yes"))) == "yes"
    assert ask(task("COMPLETED", history=history)) == "yes"
    assert ask(task("WORKING"), task("COMPLETED", artifacts=artifacts)) == "yes"


def test_our_own_message_is_no_answer(ask):
    assert ask(task("COMPLETED", history=[message("hi", role="ROLE_USER")])) == ""
    with pytest.raises(BeeOSError, match="no task and no message"):
        ask(message("hi", role="ROLE_USER"))


def test_a_task_that_cannot_go_on_gives_its_reason_at_once(cloud, ask):
    codes = {"FAILED": "failed", "REJECTED": "rejected", "CANCELED": "cancelled"}
    codes.update(INPUT_REQUIRED="needs_input", AUTH_REQUIRED="needs_input")
    for state, code in codes.items():
        with pytest.raises(BeeOSError, match=r": no paper$") as caught:
            ask(task(state, message("no paper")))
        assert caught.value.code == f"task_{code}"
    assert cloud.requests("a2aTaskGet") == []


@pytest.mark.parametrize(
    "version",
    [pytest.param(each, marks=pytest.mark.cloud(a2a_version=each)) for each in ("1.0", "0.3")],
)
def test_the_library_reads_our_message_and_the_local_clouds_task(cloud, harness, version):
    from a2a import types
    from a2a.compat.v0_3 import conversions
    from a2a.compat.v0_3 import types as older
    from google.protobuf.json_format import ParseDict

    harness.on_request(lambda request: request.fail("no paper") and None)
    a2a = cloud.serve(harness).gateway.a2a
    with pytest.raises(BeeOSError, match="ended as failed: no paper"):
        a2a.ask("local", "hi")
    params = older.MessageSendParams(**cloud.requests("a2aJsonRpc")[0].json["params"])
    assert params.message.parts[0].root.text == "hi"
    found = a2a.get_task(*cloud._gateway._tasks)
    if version == "1.0":
        del found["state"], found["result"]  # the local cloud's own
        status = ParseDict(found, types.Task()).status
    else:
        status = conversions.to_core_task(older.Task(**found)).status
    assert status.state == types.TaskState.TASK_STATE_FAILED
    assert status.message.role == types.Role.ROLE_AGENT
    assert status.message.parts[0].text == "no paper"
