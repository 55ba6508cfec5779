"""A scripted model on loopback, behind OpenAI's two APIs, Anthropic's and Gemini's.

Agents add text of their own, so a test's prompt starts with `Q:`. The model thinks, then answers
`model=M turns=N images=I marks=WORDS said=LINE`, where WORDS are all the MARKxx that it was sent.
`Q: RUN command`, `Q: WRITE path`, `Q: SEND path` and `Q: ECHO` call a tool, `Q: SLOW` streams for a
minute, and `Q: FAIL` gets a 400.
"""

import contextlib
import json
import re
import uuid
from http.server import BaseHTTPRequestHandler

THOUGHT = "Thinking it over."
TOOLS = {
    "RUN": ("bash", "Bash", "run_shell_command", "exec_command"),
    "WRITE": ("write", "Write", "write_file", "apply_patch"),
}
MCP_TOOLS = {"SEND": "send_file", "ECHO": "echo"}
TARGETS = ("command", "cmd", "filePath", "file_path", "path")
RESULT = r'"functionResponse"|"tool_result"|_call_output"|"role": "tool"'
IMAGE = r'"type": "(?:image_url|image|input_image)"|"inlineData"'


def tools_of(request):
    """Each tool's name and the schema of its arguments."""
    for entry in request.get("tools") or ():
        for tool in entry.get("functionDeclarations") or [entry.get("function", entry)]:
            keys = ("parametersJsonSchema", "parameters", "input_schema")
            schema = next((tool[key] for key in keys if key in tool), {})
            yield tool.get("name"), schema


def script(model, request):
    """The order that applies, the pieces of text, and a tool's name and arguments or None."""
    messages = request.get("contents") or request.get("input") or request["messages"]
    kept = [each for each in messages if each.get("role") not in ("system", "developer")]
    history = "\n".join(map(json.dumps, kept))
    asked = list(re.finditer(r'Q: (\w+) ?([^"\\]*)', history))
    if not asked:
        return "", ["Nothing was asked."], None
    order, rest = asked[-1].groups()
    if re.search(RESULT, history[asked[-1].end() :]):
        return "", ["The tool is over."], None
    if order in MCP_TOOLS and request.get("tools"):
        names = (name for name, _ in tools_of(request) if str(name).endswith(MCP_TOOLS[order]))
        # Codex lists such a tool only to a model that has searched for it.
        return order, ["Calling a tool."], (next(names, MCP_TOOLS[order]), {"path": rest})
    for name, schema in tools_of(request):
        if name in TOOLS.get(order, ()):
            required = schema.get("required", ())
            arguments = {key: rest if key in TARGETS else "stand-in\n" for key in required}
            if "sandbox_permissions" in schema.get("properties", ()) and "touch" in rest:
                arguments.update(sandbox_permissions="require_escalated", justification="To write.")
            if name == "apply_patch":
                arguments = f"*** Begin Patch\n*** Add File: {rest}\n+stand-in\n*** End Patch\n"
            return order, ["Calling a tool."], (name, arguments)
    if order == "SLOW" and request.get("tools"):  # with no tools, the agent only wants a title
        return order, [f"{n} " for n in range(300)], None
    images = len(re.findall(IMAGE, history))
    marks = ",".join(sorted(set(re.findall(r"MARK[a-z]+", history))))
    counts = [f"model={model} ", f"turns={len(asked)} ", f"images={images} ", f"marks={marks} "]
    return order.replace("SLOW", ""), [*counts, f"said={order}"], None


def chat(model, pieces, call):
    def chunk(delta, reason=None):
        choices = [{"index": 0, "delta": delta, "finish_reason": reason}]
        return {"id": "s", "object": "chat.completion.chunk", "model": model, "choices": choices}

    yield chunk({"role": "assistant", "reasoning_content": THOUGHT})
    yield from (chunk({"content": piece}) for piece in pieces)
    if call:
        function = {"name": call[0], "arguments": json.dumps(call[1])}
        use = {"index": 0, "id": uuid.uuid4().hex, "type": "function", "function": function}
        yield chunk({"tool_calls": [use]})
    yield chunk({}, "tool_calls" if call else "stop")


def gemini(model, pieces, call):
    parts = [{"text": f"**Plan** {THOUGHT}", "thought": True}, *({"text": p} for p in pieces)]
    parts += [{"functionCall": {"name": call[0], "args": call[1]}}] if call else []
    for part in parts:
        end = {"finishReason": "STOP"} if part is parts[-1] else {}
        yield {"candidates": [{"content": {"role": "model", "parts": [part]}, **end}]}


def anthropic(model, pieces, call):
    name, usage = uuid.uuid4().hex, {"input_tokens": 10, "output_tokens": 5}
    message = {"id": f"msg_{name}", "type": "message", "role": "assistant", "model": model}
    yield {"type": "message_start", "message": {**message, "content": [], "usage": usage}}
    thought = {"type": "thinking_delta", "thinking": THOUGHT}
    signature = {"type": "signature_delta", "signature": "x"}
    blocks = [
        ({"type": "thinking", "thinking": ""}, [thought, signature]),
        ({"type": "text", "text": ""}, [{"type": "text_delta", "text": p} for p in pieces]),
    ]
    if call:
        use = {"type": "tool_use", "id": f"toolu_{name}", "name": call[0], "input": {}}
        blocks.append((use, [{"type": "input_json_delta", "partial_json": json.dumps(call[1])}]))
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
        yield {"type": "content_block_stop", "index": index}
    reason = "tool_use" if call else "end_turn"
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    yield {"type": "message_stop"}


def responses(model, pieces, call):
    def event(kind, **fields):
        return {"type": f"response.{kind}", **fields}

    name = uuid.uuid4().hex
    yield event("created", response={"id": name})
    item = {"type": "reasoning", "id": f"rs_{name}", "summary": []}
    yield event("output_item.added", item=item)
    yield event("reasoning_summary_text.delta", item_id=item["id"], delta=THOUGHT, summary_index=0)
    summary = [{"type": "summary_text", "text": THOUGHT}]
    yield event("output_item.done", item={**item, "summary": summary})
    item = {"type": "message", "role": "assistant", "id": f"msg_{name}", "content": []}
    yield event("output_item.added", item=item)
    yield from (event("output_text.delta", item_id=item["id"], delta=piece) for piece in pieces)
    content = [{"type": "output_text", "text": "".join(pieces)}]
    yield event("output_item.done", item={**item, "content": content})
    if call:
        item = {"type": "function_call", "arguments": json.dumps(call[1])}
        if call[0] in MCP_TOOLS.values():
            item["namespace"] = "mcp__beeos"
        if isinstance(call[1], str):
            item = {"type": "custom_tool_call", "input": call[1]}
        yield event("output_item.done", item={**item, "call_id": f"c_{name}", "name": call[0]})
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    yield event("completed", response={"id": name, "usage": usage})


APIS = {"/completions": chat, "/responses": responses, "/messages": anthropic, ":stream": gemini}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append(request)
        if re.search("count_?tokens", self.path, re.I):
            return self.answer(200, {"input_tokens": 10, "totalTokens": 10})
        if ":generateContent" in self.path:  # Gemini CLI asks which model, or who, speaks next
            choice = {"reasoning": "x", "next_speaker": "user", "model_choice": "flash"}
            choice.update(complexity_reasoning="x", complexity_score=1)
            return self.answer(200, list(gemini("", [json.dumps(choice)], None))[-1])
        model = request.get("model") or re.search(r"models/([^:]+)", self.path)[1]
        order, pieces, call = script(model, request)
        if order == "FAIL":
            error = {"code": 400, "type": "invalid_request_error", "message": "scripted failure"}
            return self.answer(400, {"type": "error", "error": error})
        if not (request.get("stream") or ":stream" in self.path):  # Claude tries a model out
            start = next(anthropic(model, pieces, None))["message"]
            return self.answer(200, {**start, "content": [{"type": "text", "text": "ok"}]})
        api = next(api for mark, api in APIS.items() if mark in self.path)
        return self.stream(api(model, pieces, call), 0.2 if order == "SLOW" else 0)

    def answer(self, status, body):
        self.begin(status, "application/json")
        self.wfile.write(json.dumps(body).encode())

    def stream(self, events, pause):
        self.begin(200, "text/event-stream")
        with contextlib.suppress(ConnectionError):  # a cancel hangs up
            for event in events:
                name = f"event: {event['type']}\n" if "type" in event else ""
                self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
                self.server.closing.wait(pause)

    def begin(self, status, kind):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def log_message(self, *_):
        pass
