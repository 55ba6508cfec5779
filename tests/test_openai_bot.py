"""The OpenAI example against a model that is strict, odd or silent."""

import json
import select
import threading
from http.server import BaseHTTPRequestHandler

import pytest

import standin
from support import PATIENCE, ROOT, with_library

pytestmark = with_library("openai")


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        self.server.asked.append(messages)
        if messages[-1]["content"] == "silence":
            self.server.silent.set()
            if select.select([self.connection], [], [], PATIENCE)[0]:
                self.server.hung_up.set()
            return
        sent = json.dumps(messages)
        self.send_response(400 if "image_url" in sent or "taboo" in sent or sent[9999:] else 200)
        self.end_headers()
        pieces = self.server.pieces if messages[-1]["role"] == "user" else []
        deltas = [{"tool_calls": [piece]} for piece in pieces] or [{"content": "Fine."}]
        choices = [*({"delta": delta} for delta in deltas), {"finish_reason": "stop"}]
        self.wfile.write(
            "".join(f"data: {json.dumps({'choices': [c]})}\n\n" for c in choices).encode()
        )

    def log_message(self, *_):
        pass


@pytest.fixture
def model(cloud, monkeypatch):
    with standin.serving(Model) as server:
        server.pieces = []
        server.silent, server.hung_up = threading.Event(), threading.Event()
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_MODEL", "small")
        cloud.serve(f"{ROOT / 'examples' / 'openai_bot.py'}:answer")
        yield server


def test_stop_hangs_up_before_the_first_byte(cloud, model):
    prompt = cloud.prompt("silence")
    assert model.silent.wait(PATIENCE)
    cloud.press_stop(prompt)
    assert model.hung_up.wait(PATIENCE)


@pytest.mark.parametrize(
    ("text", "files", "first"),
    [("see", {"a.png": b"?"}, "hello"), ("x" * 9999, None, "hello"), ("taboo", None, "next")],
    ids=["image", "long", "refused"],
)
def test_a_turn_that_the_model_refuses_spoils_no_later_one(cloud, model, text, files, first):
    cloud.prompt("hello").wait()
    assert cloud.prompt(text, files=files).wait().outcome == "failed"
    assert cloud.prompt("next").wait().text == "Fine."
    assert model.asked[-1][0]["content"] == first


def test_a_file_that_is_gone_is_left_out(cloud, model):
    gone = {"type": "file", "blobRef": "beeos-file://gone", "mime_type": "image/png"}
    assert cloud.prompt("", attachments=[gone]).wait().text == "Fine."
    assert cloud.prompt("next").wait().text == "Fine."


def piece(index, id, name, arguments):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


def test_odd_streams_of_tool_calls(cloud, model):
    whole, begun = ("clock", "{}"), ("clock", "{")
    for pieces, worked in [
        ([(0, "a", *whole), (0, "b", *whole)], [True, True]),
        ([(None, None, *whole)] * 2, [True, True]),
        ([(0, "a", *whole), (1, "a", *whole)], [True, True]),
        ([(0, "a", *begun), (1, "b", *begun), (0, None, "", "}"), (1, "", "", "}")], [True, True]),
        ([(0, "a", *begun), (0, "a", "clock", "}")], [True]),
        ([(0, "a", *begun), (1, "b", "other", "{}"), (2, "c", "clock", "")], [False, False, True]),
    ]:
        model.pieces = [piece(*each) for each in pieces]
        assert cloud.prompt("time?").wait().text == "Fine."
        results = [each for each in model.asked[-1] if each["role"] == "tool"]
        assert [each["content"].endswith("UTC") for each in results] == worked
        assert len({each["tool_call_id"] for each in results}) == len(worked)
