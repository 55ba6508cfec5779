"""A scripted OpenAI-compatible model on loopback.

It reasons, then answers `model=M turns=N images=I said=LINE`. N counts the user messages, and LINE
is the last line of the last one. A word in that line asks for more: `RUN command`, `CLOCK` and
`TIMER seconds` call a tool, `STALL` goes silent, `CUT` breaks off, `LONG` stops at the token limit,
and `FAIL` gets a 400. It keeps its connections alive, as real endpoints do.
"""

import contextlib
import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOOLS = {"RUN": "bash", "CLOCK": "clock", "TIMER": "timer"}
END = b"0\r\n\r\n"  # of a chunked body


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
    found = re.search(r"\b(RUN|CLOCK|TIMER|STALL|CUT|LONG|FAIL)\b *(.*)", said) if offered else None
    word, rest = found.groups() if found else ("", "")
    if TOOLS.get(word) in offered:
        required = offered[TOOLS[word]].get("parameters", {}).get("required", ())
        given = {"command": rest, "seconds": rest}
        arguments = json.dumps({name: given.get(name, "x") for name in required})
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


def framed(data):
    """One server-sent event, as one chunk of the body."""
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.append(self.client_address)
        with contextlib.suppress(ConnectionError):  # a cancel hangs up
            super().handle()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append(request)
        word, deltas = script(request)
        self.send_response(400 if word == "FAIL" else 200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        if word == "FAIL":
            self.wfile.write(END)
        else:
            thought = {"role": "assistant", "reasoning_content": "Thinking it over."}
            self.stream(word, [thought, *deltas])

    def stream(self, word, deltas):
        for delta in deltas[:2] if word in ("STALL", "CUT") else deltas:
            self.emit([{"index": 0, "delta": delta, "finish_reason": None}])
        if word == "STALL":
            self.server.closing.wait()
            self.close_connection = True
        elif word == "CUT":
            self.wfile.write(END)
        else:
            reason = {"tool": "tool_calls", "LONG": "length"}.get(word, "stop")
            self.emit([{"index": 0, "delta": {}, "finish_reason": reason}])
            self.emit([])
            self.wfile.write(framed("[DONE]") + END)

    def emit(self, choices):
        chunk = {"id": "standin", "object": "chat.completion.chunk", "created": 0, "model": "m"}
        self.wfile.write(framed(json.dumps({**chunk, "choices": choices})))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(handler=Handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.asked, server.connections, server.closing = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], name="model").start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
