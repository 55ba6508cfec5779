import json
import re
import runpy
import subprocess
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from beeos import canvas
from beeos.harness import _settings
from support import PATIENCE, QUICK, ROOT, TEXT, until

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(spawn):
    return lambda name, **options: spawn(EXAMPLES / name, program=[sys.executable], **options)


def test_the_bot_goes_live_and_stops_cleanly(cloud, run):
    process = run("bot.py")
    assert cloud.prompt(TEXT).wait().text == f"You said: {TEXT}"
    process.terminate()
    assert process.wait(PATIENCE) == 0


def test_flask_keeps_its_main_loop(cloud, run, monkeypatch):
    monkeypatch.setenv("PORT", "0")
    process = run("flask_app.py", stderr=subprocess.PIPE, text=True)
    url = next(filter(None, (re.search(r"http://[\d.:]+", line) for line in process.stderr)))[0]
    assert cloud.prompt(TEXT).wait().text == "Noted."
    with urllib.request.urlopen(f"{url}/notes", timeout=PATIENCE) as answer:
        assert json.load(answer) == [TEXT]
    process.terminate()
    assert process.wait(PATIENCE) == 0


def test_the_clients_work_without_a_harness(cloud, run):
    process = run("clients.py", stdin=subprocess.PIPE)
    assert cloud.call("models/list").wait().result == {"models": [{"id": "small"}]}
    process.communicate(b"\n", PATIENCE)
    assert process.returncode == 0 and cloud.events == [{"type": "online", "data": {"epoch": "1"}}]


@pytest.fixture
def model(stack, monkeypatch):
    """A stand-in endpoint. It streams the next list of deltas in `script`, and keeps `asked`."""

    class Model(BaseHTTPRequestHandler):
        def do_POST(self):
            server.asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200 if self.path == "/v1/chat/completions" else 404)
            self.end_headers()
            for delta in server.script.pop(0):
                event = json.dumps({"choices": [{"delta": delta}]}, ensure_ascii=False)
                self.wfile.write(f"data: {event}\n\n".encode())
            self.wfile.write(b'data: {"choices": []}\n\ndata: [DONE]\n\n')

    server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Model))
    server.asked, server.script = [], []
    threading.Thread(target=server.serve_forever, args=[0.01], name="local-model").start()
    stack.callback(server.shutdown)
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1/")
    monkeypatch.setenv("OPENAI_MODEL", "small")
    return server


def test_the_openai_bot_has_history_and_tools(cloud, model):
    model.script = [
        [{"role": "assistant", "content": None}, {"content": "Hé"}, {"content": "llo"}],
        [
            {"tool_calls": [{"index": 0, "id": "t", "function": {"name": "clock"}}]},
            {"tool_calls": [{"index": 0, "function": {"arguments": "{"}}]},
            {"tool_calls": [{"index": 0, "function": {"arguments": "}"}}]},
        ],
        [{"content": "It is late."}],
    ]
    first, second = cloud.prompt("hi"), cloud.prompt("time?")
    cloud.serve(f"{EXAMPLES / 'openai_bot.py'}:answer")
    assert (first.wait().text, second.wait().text) == ("Héllo", "It is late.")
    use, result = second.reply["parts"]
    assert use == {"type": "tool_use", "id": "t", "name": "clock", "arguments": "{}"}
    assert [(each["role"], each["content"]) for each in model.asked[2]["messages"]] == [
        ("user", "hi"),
        ("assistant", "Héllo"),
        ("user", "time?"),
        ("assistant", ""),
        ("tool", result["content"]),
    ]
    assert len(model.asked[0]["messages"]) == 1 and result["content"].endswith("UTC")


def test_two_yjs_documents_converge_across_a_dropped_socket(cloud, transport, leases, stack):
    shared_text = runpy.run_path(str(EXAMPLES / "canvas_sync.py"))["SharedText"]
    clients = [stack.enter_context(canvas.Client(transport, leases, reconnect=QUICK)) for _ in "12"]
    one, two = (shared_text(client, "notes") for client in clients)
    one.append("a")
    until(lambda: str(two) == "a")

    # The relay forgets who has joined, so these two edits are really lost on the way.
    cloud._canvas._members.clear()
    one.append("é")
    two.append("🐝")
    until(lambda: not any(client._core._outbox for client in clients))
    assert (str(one), str(two)) == ("aé", "a🐝")
    cloud.drop_socket("canvas")
    until(lambda: str(one) == str(two))
    assert sorted(str(one)) == ["a", "é", "🐝"]


@pytest.mark.parametrize("name", ["beeos-agent.service", "statefulset.yaml"])
def test_deployments_use_real_settings_and_outlast_the_drain(name):
    text = (EXAMPLES / "deploy" / name).read_text()
    known = {_settings.variables(each)[0] for each in [*_settings.FIELDS, "log_format"]}
    assert set(re.findall(r"BEEOS_\w+", text)) <= known
    drain = re.search(r"BEEOS_DRAIN_TIMEOUT\D+(\d+)", text)[1]
    grace = re.search(r"(?:TimeoutStopSec|terminationGracePeriodSeconds)\D+(\d+)", text)[1]
    assert int(grace) >= int(drain) + 15


def test_two_agents_talk(run):
    process = run("two_agents.py", stdout=subprocess.PIPE)
    assert process.communicate(timeout=PATIENCE)[0] == b"Shouter says: HELLO\n"
