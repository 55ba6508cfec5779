"""Other agents' requests, as work of the harness."""

import threading

import pytest

from beeos import Harness, OperationError
from beeos.errors import ConfigError
from support import PATIENCE, until


@pytest.fixture
def serve(cloud):
    def start(function, **settings):
        harness = Harness(**cloud.settings, **settings)
        harness.on_request(function)
        harness.on_prompt(lambda prompt: "a reply")
        cloud.serve(harness).realtime.wait(PATIENCE)
        return harness

    return start


def answer_to(cloud, asked):
    (row,) = cloud.wait_until(lambda: cloud.answers(asked))
    return row["type"], row["content"]


def test_requests_run_side_by_side_and_are_counted(cloud, serve):
    together = threading.Barrier(5, timeout=PATIENCE)

    def echo(request):
        together.wait()
        together.wait()
        yield request.text
        return "!"

    harness = serve(echo)
    asked = [cloud.ask(str(number)) for number in range(4)]
    together.wait()
    assert [harness.stats()[name] for name in ("handlers_running", "operations_held")] == [4, 4]
    together.wait()
    assert [answer_to(cloud, each)[1]["text"] for each in asked] == ["0!", "1!", "2!", "3!"]
    until(lambda: harness.stats()["operations_total"]["succeeded"] == 4)


@pytest.mark.parametrize(
    ("function", "kind", "content"),
    [
        (lambda request: {}["secret"], "agent_reply_error", {"error": "the handler failed"}),
        (
            lambda request: "x" * (2 << 20),
            "agent_reply_error",
            {"error": "the answer is larger than Cloud accepts"},
        ),
        (lambda request: 5, "agent_reply_error", {"error": "the handler failed"}),
        (lambda request: str(request.answer("own")), "agent_reply", {"text": "own"}),
    ],
)
def test_a_request_gets_exactly_one_answer(cloud, serve, function, kind, content):
    harness = serve(function)
    asked = cloud.ask("hi")
    until(lambda: sum(harness.stats()["operations_total"].values()))
    assert answer_to(cloud, asked) == (kind, content)


def test_an_operation_error_is_told_to_the_sender(cloud, serve):
    def refuse(request):
        raise OperationError("INVALID_INVOCATION", "not today")

    serve(refuse)
    assert answer_to(cloud, cloud.ask("hi")) == ("agent_reply_error", {"error": "not today"})


def test_a_prompts_row_is_no_request(cloud, serve):
    seen = []
    harness = serve(seen.append)
    assert [cloud.prompt("hi").wait().text for _ in range(3)] == ["a reply"] * 3
    until(lambda: not harness.stats()["operations_held"])
    assert not seen and harness.stats()["operations_total"]["succeeded"] == 3


@pytest.mark.parametrize("finishes", [True, False])
def test_a_stop_drains_a_request_or_else_fails_it(cloud, serve, finishes):
    def slow(request):
        until(lambda: not harness.stats()["ready"])
        if not finishes:
            request.cancelled.wait(PATIENCE)
        return "late"

    harness = serve(slow, drain_timeout=PATIENCE if finishes else 0.05)
    asked = cloud.ask("hi")
    until(lambda: harness.stats()["handlers_running"])
    harness.stop()
    expected = {"text": "late"} if finishes else {"error": "the agent has stopped"}
    assert [row["content"] for row in cloud.answers(asked)] == [expected]


def test_a_stop_drains_a_listener_that_is_answering(cloud, harness):
    began = threading.Event()

    @harness.on_message
    def listen(message):
        request = harness.chat.request(message)
        began.set()
        until(lambda: not harness.stats()["ready"])
        cloud.inject("conversationMessageSend", delay=0.3)
        request.answer("done")

    cloud.serve(harness).realtime.wait(PATIENCE)
    asked = cloud.ask("hi")
    assert began.wait(PATIENCE)
    harness.stop()
    assert cloud.answers(asked)


def test_requests_need_the_socket(cloud):
    with pytest.raises(ConfigError, match="realtime"):
        Harness(**cloud.settings, realtime=False).on_request(print)
