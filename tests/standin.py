"""A scripted OpenAI-compatible model on loopback.

It reasons, then answers `model=M turns=N images=I said=LINE`. N counts the user messages, and LINE
is the last line of the last one. A word in that line asks for more: `RUN command` and `CLOCK` call
a tool, `STALL` goes silent, `CUT` hangs up, `LONG` stops at the token limit, and `FAIL` gets a 400.
"""

import contextlib
import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOOLS = {"RUN": "bash", "CLOCK": "clock"}


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(p.get("text", "") for p in content)


def script(request):
    """The word that applies, and the deltas."""
    if request["messages"][-1]["role"] == "tool":
        return "", [{"content": f"tool said: {text_of(request['messages'][-1])[:200]}"}]
    users = [message for message in request["messages"] if message["role"] == "user"]
    said = text_of(users[-1]).strip().rpartition("\n")[2]
    offered = {tool["function"]["name"]: tool["function"] for tool in request.get("tools") or ()}
    found = re.search(r"\b(RUN|CLOCK|STALL|CUT|LONG|FAIL)\b *(.*)", said) if offered else None
    word, rest = found.groups() if found else ("", "")
    if TOOLS.get(word) in offered:
        required = offered[TOOLS[word]].get("parameters", {}).get("required", ())
        arguments = json.dumps({name: rest if name == "command" else "x" for name in required})
        first = {"name": TOOLS[word], "arguments": arguments[:1]}
        calls = [{"index": 0, "id": uuid.uuid4().hex, "type": "function", "function": first}]
        more = [{"index": 0, "function": {"arguments": arguments[1:]}}]
        return "tool", [
            {"content": "Calling a tool. "},
            {"tool_calls": calls},
            {"tool_calls": more},
        ]
    images = json.dumps(users[-1]).count('"type": "image_url"')
    pieces = f"model={request['model']} ", f"turns={len(users)} ", f"images={images} ", None
    return word, [{"content": piece} for piece in (*pieces, f"said={said[:200]}")]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append(request)
        word, deltas = script(request)
        self.send_response(400 if word == "FAIL" else 200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        with contextlib.suppress(ConnectionError):  # a cancel hangs up
            if word != "FAIL":
                self.stream(
                    word, [{"role": "assistant", "reasoning_content": "Thinking it over."}, *deltas]
                )

    def stream(self, word, deltas):
        for delta in deltas[:2] if word in ("STALL", "CUT") else deltas:
            self.emit([{"index": 0, "delta": delta, "finish_reason": None}])
        if word == "STALL":
            self.server.closing.wait()
        elif word != "CUT":
            reason = {"tool": "tool_calls", "LONG": "length"}.get(word, "stop")
            self.emit([{"index": 0, "delta": {}, "finish_reason": reason}])
            self.emit([])
            self.wfile.write(b"data: [DONE]\n\n")

    def emit(self, choices):
        chunk = {"id": "standin", "object": "chat.completion.chunk", "created": 0, "model": "m"}
        self.wfile.write(f"data: {json.dumps({**chunk, 'choices': choices})}\n\n".encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.closing = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], name="model").start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
