"""Thinking, tools, files, Stop and models, as a handler uses them."""

import functools
import io
import math
import tempfile
import threading

import pytest

from beeos import Key, Transport, backoff, delivery, lease
from beeos._runtime.threads import WatchedEvent
from beeos.chat import _draft
from beeos.errors import ConfigError
from beeos.harness import _operation
from beeos.wire._json import encode
from harness_runner._console import Screen
from support import INSTANCE, KEY, PATCH, PATIENCE, runner, until


def states(prompt):
    return [(part["type"], part.get("state")) for part in prompt.reply["parts"]]


def test_thinking_is_one_part_that_is_done_once_other_output_starts(cloud, gate):
    def answer(prompt):
        for _ in range(2000):
            prompt.reply.think("think")
        yield ""
        gate.wait()
        yield "said"
        prompt.reply.flush()
        assert states(sent) == [("thinking", "done")]
        prompt.reply.think("more")

    sent = cloud.prompt("hi")
    cloud.serve(answer)
    cloud.wait_until(lambda: sent.reply.get("parts"))
    assert states(sent) == [("thinking", "streaming")]
    gate.set()
    assert [part["text"] for part in sent.wait().reply["parts"]] == ["think" * 2000, "more"]
    assert (sent.outcome, states(sent)[1]) == ("succeeded", ("thinking", "done"))
    assert sum(len(request.body) for request in cloud.requests(PATCH)) < 500_000


@pytest.mark.parametrize("seconds", [1, 20, 100])
def test_10_kb_of_thinking_in_2000_pieces_costs_under_500_kb_at_a_models_pace(seconds):
    draft, sent = _draft.Draft({"id": "m"}), 0
    for number in range(2000):
        draft.think("think")
        patch = draft.take_patch(number / 2000 * seconds)
        sent += len(encode(patch)) if patch else 0
    assert 0 < sent < 500_000


def test_a_tool_gets_its_ids_and_states_and_hides_its_exception(cloud):
    def answer(prompt):
        with prompt.reply.tool("search", {"q": "bees"}) as tool:
            tool.result({"hits": 1})
        with prompt.reply.tool("silent", object):
            pass
        with prompt.reply.tool("broken"):
            raise KeyError("hunter2")

    cloud.serve(answer)
    prompt = cloud.prompt("hi").wait()
    use, result, silent, broken, failure = prompt.reply["parts"]
    assert (use["arguments"], result["content"]) == ({"q": "bees"}, {"hits": 1})
    assert (result["tool_use_id"], failure["tool_use_id"]) == (use["id"], broken["id"])
    assert {use["state"], silent["state"], broken["state"]} == {"done"} and failure["is_error"]
    assert prompt.outcome == "failed" and "hunter2" not in str(prompt.reply)


def test_no_amount_of_thinking_and_tools_fails_a_reply(cloud):
    def answer(prompt):
        prompt.reply.think("\x01" * 2_000_000)
        for number in range(6000):
            big = "\x01" * 2_000_000 if number < 20 else "x"
            with prompt.reply.tool("t", [big]) as tool:
                tool.result(big)
        return "done"

    cloud.serve(answer)
    prompt = cloud.prompt("hi").wait(60)
    assert prompt.outcome == "succeeded" and prompt.reply["parts"][2]["content"].endswith(
        "(clipped)"
    )


@pytest.mark.cloud(lease_ttl=2)
@pytest.mark.parametrize("end", ["cancel", "fence", "refusal"])
def test_no_part_is_left_streaming(cloud, end):
    def answer(prompt):
        prompt.reply.tool("slow")
        prompt.reply.think("hm")
        prompt.reply.flush()
        if end == "refusal":
            return [{"type": "text", "text": "x" * (2 << 20)}]
        return str(prompt.cancelled.wait(PATIENCE))

    cloud.serve(answer)
    prompt = cloud.prompt("hi")
    cloud.wait_until(lambda: len(prompt.reply.get("parts", ())) == 2)
    {"cancel": lambda: cloud.cancel(prompt), "fence": cloud.fence_lease, "refusal": list}[end]()
    ended = [("tool_use", "done"), ("thinking", "done"), ("tool_result", None)]
    assert states(prompt.wait()) == ended


def test_attach_takes_what_people_have(cloud, tmp_path, stack):
    (tmp_path / "a.csv").write_bytes("é\r\n".encode())
    sources = [tmp_path / "a.csv", "é\r\n".encode(), stack.enter_context(open(tmp_path / "a.csv"))]
    for file in (
        io.BytesIO(),
        io.StringIO(newline=""),
        stack.enter_context(tempfile.SpooledTemporaryFile()),
    ):
        file.write("é\r\n" if isinstance(file, io.StringIO) else "é\r\n".encode())
        sources.append(file)
    cloud.proxy_page("agentFilePresign", 502)
    cloud.serve(lambda prompt: str([prompt.reply.attach(each, name="a.CSV") for each in sources]))
    parts = cloud.prompt("hi").wait().reply["parts"]
    assert [cloud.read_file(part["url"]) for part in parts] == ["é\r\n".encode()] * 6
    assert {(p["name"], p["mime_type"], p["size"]) for p in parts} == {("a.CSV", "text/csv", 4)}


def test_on_cancel_runs_once_off_our_threads_and_frees_the_conversation(cloud, gate):
    def answer(prompt):
        if prompt.text == "stall":
            stalled = threading.Event()
            prompt.on_cancel(gate.wait)
            prompt.on_cancel(lambda: 1 / 0)
            prompt.on_cancel(lambda: calls.append("early") or stalled.set())
            yield "x"
            stalled.wait(PATIENCE)
            prompt.on_cancel(lambda: calls.append("late"))
        else:
            prompt.on_cancel(lambda: calls.append("never"))

    calls = []
    cloud.serve(answer, cancel_grace=3600, workers=1)
    first, second = cloud.prompt("stall"), cloud.prompt("next")
    cloud.wait_until(lambda: first.text)
    cloud.press_stop(first)
    assert second.wait().outcome == "succeeded" and calls == ["early", "late"]
    gate.set()


def test_models_are_offered_and_chosen(cloud, harness):
    harness.on_prompt(lambda prompt: str(prompt.model))
    harness.offer_models(["a/small", {"id": "large", "name": "Large"}])
    harness.on("session/set_mode")(lambda call: call.conversation_id)
    cloud.serve(harness)
    assert cloud.call("models/list").wait().result["models"] == [
        {"id": "a/small", "name": "a/small", "provider": "a"},
        {"id": "large", "name": "Large", "provider": ""},
    ]
    assert cloud.prompt("hi").wait().text == "None"
    codes = [
        cloud.call("session/set_model", {"modelOverrideId": m}).wait().code for m in ("large", "x")
    ]
    assert codes == [None, "INVALID_INVOCATION"] and cloud.prompt("hi").wait().text == "large"
    assert cloud.call("session/set_mode", conversation_id="c").wait().result == "c"


def test_the_halves_of_a_pair_are_one_character(cloud):
    def answer(prompt):
        for half in ("\ud83d", "", "\udc1d"):
            prompt.reply.think(half)
        yield "a\ud83d"
        prompt.reply.flush()
        yield "\udc1d\ud83d"

    cloud.serve(answer)
    prompt = cloud.prompt("hi").wait()
    assert (prompt.text, prompt.reply["parts"][0]["text"]) == ("a🐝\ufffd", "🐝")


async def coroutine(*_):
    pass


class Awaitable:
    async def __call__(self, *_):
        pass


@pytest.mark.parametrize("wrong", [coroutine, functools.partial(coroutine), Awaitable()])
def test_every_place_that_takes_a_callback_refuses_an_async_one(harness, transport, wrong):
    client, url = harness.gateway, "http://127.0.0.1:9"
    for take in (
        harness.on_message, harness.realtime.on_gap, harness.terminal.on_state,
        harness.canvas.on_frame, harness.canvas.on_text, harness.lease.on_change,
        harness.lease.on_starvation, backoff.retry,
        lambda f: Key(bytes(32), f),
        lambda f: Transport(key=KEY, gateway_url=url, on_retry=f),
        lambda f: lease.Client(transport, instance_id=INSTANCE, connection_status=f),
        lambda f: delivery.Consumer(transport, harness.lease, f),
        lambda f: delivery.Consumer(transport, harness.lease, print, on_error=f),
        lambda f: client.signed_request("GET", "/", on_retry=f),
        lambda f: client.operation("o").download_input(url, io.BytesIO(), progress=f),
    ):  # fmt: skip
        with pytest.raises(ConfigError, match="cannot be async"):
            take(wrong)


def test_a_listener_that_only_returns_a_coroutine_is_named_in_the_log(cloud, caplog):
    cloud.serve(print).on_message(lambda message: coroutine())
    cloud.publish({"id": "m"})
    until(lambda: "cannot be async" in caplog.text)


@pytest.mark.parametrize(
    "answer",
    [
        lambda prompt: "",
        lambda prompt: iter([None, "\n"]),
        lambda prompt: prompt.reply.think("only this"),
        lambda prompt: prompt.reply.complete(),
    ],
)
def test_a_reply_with_nothing_to_show_gets_a_warning(cloud, caplog, answer):
    cloud.serve(answer)
    assert cloud.prompt("hi").wait().outcome == "succeeded" and "is empty" in caplog.text


def test_chat_shows_and_sends_all_of_it(tmp_path):
    (tmp_path / "my notes.txt").write_text("hello")
    (tmp_path / "bot.py").write_text(
        "from beeos import Harness\n"
        "harness = Harness.from_env()\n"
        "harness.accept_clear()\n"
        "harness.offer_models(['big'])\n"
        "@harness.on_prompt\n"
        "def answer(prompt):\n"
        "    prompt.reply.think('hm')\n"
        "    for file in prompt.attachments:\n"
        "        prompt.reply.tool('read', {'f': file.name}).result(file.read().decode())\n"
        "        prompt.reply.attach(b'back', name='back.txt')\n"
        "    return f'{prompt.model} {len(prompt.history())}'\n"
    )
    lines = "/attach 'my notes.txt'\n/attach nope\na\n/save\n/save new/folder\n/save\n"
    lines += "/model\n/model x\n/model big\nb\n/clear\nc\n"
    done = runner("chat", "bot.py:harness", input=lines, cwd=tmp_path)
    assert done.stdout == "None 0\nbig 2\nbig 0\n"
    for name in ("back.txt", "new/folder/back.txt", "back-2.txt"):
        assert (tmp_path / name).read_text() == "back"
    shown = ["[thinking: hm]", '[tool: read {"f": "my notes.txt"}]', "[result: hello]", "[cleared]"]
    shown += ["[file: back.txt", "on offer: big", "not on offer", "No such file"]
    assert [line for line in shown if line not in done.stderr] == []


@pytest.mark.parametrize("outcome", ["cancelled", "outcome_unknown"])
def test_an_upload_that_is_cut_is_no_failure_of_the_handler(cloud, monkeypatch, caplog, outcome):
    # The upload can hear of a Stop or a lost lease before `cancelled` is set.
    monkeypatch.setattr(
        _operation, "WatchedEvent", type("Late", (WatchedEvent,), {"set": lambda _: None})
    )
    harness = cloud.serve(lambda prompt: prompt.reply.attach(b"data", name="a") and None)
    stuck = cloud.inject("storagePut", status=503, times=math.inf)
    prompt = cloud.prompt("hi")
    until(lambda: stuck.hits)
    cloud.cancel(prompt) if outcome == "cancelled" else cloud.fence_lease()
    until(lambda: not harness.stats()["handlers_running"])
    assert prompt.wait().outcome == outcome and "handler failed" not in caplog.text


def test_chat_shows_late_arguments_as_an_update_and_not_as_more_calls(capsys):
    screen = Screen()
    for arguments in ({}, {"a": 1}, {}, {"a": 1}):
        screen.show("", [{"type": "tool_use", "name": "bash", "arguments": arguments}])
    assert capsys.readouterr().err == '[tool: bash {}]\n[updated tool: bash {"a": 1}]\n'


@pytest.mark.parametrize("step", ["storageGet", "storagePut"])
@pytest.mark.parametrize(
    "answer", [(200, b""), (200, b"<html>Log in</html>"), (302, b""), (403, b"<html>")]
)
def test_a_proxy_that_answers_for_the_storage_costs_no_file(cloud, step, answer):
    def back(prompt):
        prompt.reply.attach(prompt.attachments[0].read(), name="back")

    cloud.serve(back)
    fault = cloud.inject(step, status=answer[0], body=answer[1], times=2)
    (part,) = cloud.prompt("", files={"a": b"<the file>"}).wait().reply["parts"]
    assert cloud.read_file(part["url"]) == b"<the file>" and fault.hits == 2
    cloud.inject(step, status=answer[0], body=answer[1], times=99)
    assert cloud.prompt("", files={"a": b"<the file>"}).wait().outcome == "failed"


def test_a_tool_shows_its_arguments_and_result_as_they_were_at_the_call(cloud):
    def answer(prompt):
        arguments, hits = {"terms": ["bees"]}, [1]
        with prompt.reply.tool("search", arguments) as tool:
            arguments["terms"].append(object())
            tool.result(hits)
            hits.append("secret")

    cloud.serve(answer)
    use, result = cloud.prompt("hi").wait().reply["parts"]
    assert (use["arguments"], result["content"]) == ({"terms": ["bees"]}, [1])
