"""An agent that speaks ACP. Its arguments are its traits, and a prompt's last block is its script.

It keeps each session in a file of the current folder, and adds all that it hears to heard.jsonl.
A prompt that starts with `!` is Python, run with this module's names. Any other gets `N: TEXT`,
where N counts the session's turns.
"""

import itertools
import json
import os
import queue
import subprocess
import sys
import threading
import uuid
from pathlib import Path

traits, lock, numbers = set(sys.argv[1:]), threading.Lock(), itertools.count()
answers, cancels, models, servers = {}, {}, {}, {}


def raw(data):
    with lock:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def send(**message):
    raw(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\r\n")


def ask(method, **params):
    name = next(numbers)
    answers[name] = queue.Queue()
    send(id=name, method=method, params=params)
    return answers[name].get()


class Turn:
    def __init__(self, session):
        self.session, self.reason, self.cancelled = session, "end_turn", threading.Event()

    def update(self, kind, /, **fields):
        update = {"sessionUpdate": kind, **fields}
        send(method="session/update", params={"sessionId": self.session, "update": update})

    def say(self, text):
        self.update("agent_message_chunk", content={"type": "text", "text": str(text)})

    def mcp(self, method, **params):
        """With the trait `one-server`, all sessions use the newest one's."""
        newest = [*filter(None, servers.values())][-1]
        (server,) = newest if "one-server" in traits else servers[self.session]
        line = json.dumps({"jsonrpc": "2.0", "id": 7, "method": method, "params": params})
        command = [server["command"], *server["args"]]
        return json.loads(subprocess.check_output(command, input=line.encode() + b"\n"))

    def tool(self, name, /, **arguments):
        answer = self.mcp("tools/call", name=name, arguments=arguments)
        return answer["result"]["content"][0]["text"] if "result" in answer else answer["error"]

    def permit(self, *kinds):
        options = [{"optionId": f"id-{kind}", "kind": kind, "name": ""} for kind in kinds]
        params = {"sessionId": self.session, "toolCall": {"toolCallId": "t"}, "options": options}
        outcome = ask("session/request_permission", **params)["result"]["outcome"]
        return outcome.get("optionId", outcome["outcome"])


def initialize(_):
    if "silent" in traits:
        threading.Event().wait(60)
    able = {name: {} for name in ("resume", "close") if name in traits}
    capabilities = {"loadSession": "load" in traits, "sessionCapabilities": able}
    capabilities["promptCapabilities"] = {
        "image": "image" in traits,
        "embeddedContext": "embed" in traits,
    }
    return {
        "protocolVersion": 2 if "future" in traits else 1,
        "agentCapabilities": capabilities,
        "agentInfo": {"name": "OpenCode" if "opencode" in traits else "scripted"},
        "authMethods": [{"id": "key", "name": "Key"}],
    }


def options(session):
    models[session] = "small"
    if "older-models" in traits:
        listed = [{"modelId": "small", "name": "Small"}, {"modelId": "large"}]
        return {"models": {"currentModelId": "small", "availableModels": listed}}
    group = {"group": "all", "options": [{"value": "small", "name": "Small"}, {"value": "large"}]}
    option = {"id": "brain", "category": "model", "currentValue": "small", "options": [group]}
    return {"configOptions": [{"id": "model", "category": "mode"}, option] * ("models" in traits)}


def new(params):
    if "login" in traits:
        raise PermissionError("Authentication required")
    session = f"session-{uuid.uuid4().hex}"
    Path(session).touch()
    servers[session] = params["mcpServers"]
    listed = [{"id": "plan"}, {"id": "edit"}, *[{"id": "ask"}] * ("ask-mode" in traits)]
    modes = {"modes": {"availableModes": listed}} if "modes" in traits else {}
    return {"sessionId": session, **options(session), **modes}


def resume(params):
    Path(params["sessionId"]).read_text()
    servers[params["sessionId"]] = params["mcpServers"]
    return options(params["sessionId"])


def load(params):
    for line in Path(params["sessionId"]).read_text().splitlines():
        Turn(params["sessionId"]).say(f"replayed {line}")
    return resume(params)


def loss_of(params):
    """The file `lost` says how each session that it has lost shows that."""
    return Path("lost").exists() and json.loads(Path("lost").read_text()).get(params["sessionId"])


def prompt(params, turn):
    if loss_of(params) in ("refusal", "end_turn"):
        return {"stopReason": loss_of(params)}
    if loss_of(params):
        raise (PermissionError if loss_of(params) == "login" else KeyError)("no such session")
    text = params["prompt"][-1].get("text", "")
    text = text.replace("User: !", "!", 1)  # the runner guards against this sign too
    with open(turn.session, "a") as file:
        print(json.dumps(text), file=file)
    if text.startswith("!"):
        exec(text[1:], {**globals(), "turn": turn, "say": turn.say})
    else:
        turn.say(f"{len(Path(turn.session).read_text().splitlines())}: {text}")
    return {"stopReason": turn.reason}


def set_config_option(params):
    assert loss_of(params) != "model"
    models[params["sessionId"]] = params["value"]
    return {"configOptions": []}


def authenticate(_):
    traits.discard("login")
    return {}


def set_mode(params):
    assert loss_of(params) != "mode"
    return {}


def set_model(params):
    models[params["sessionId"]] = params["modelId"]
    return {}


def close(_):
    return {}


def serve(message, *more):
    try:
        result = globals()[message["method"].rpartition("/")[2]](message["params"], *more)
        send(id=message["id"], result=result)
    except Exception as error:
        code = -32000 if isinstance(error, PermissionError) else -32603
        send(id=message["id"], error={"code": code, "message": str(error)})


if __name__ == "__main__":
    if Path("broken").exists():
        sys.exit("my config is broken")
    Path("pid").write_text(str(os.getpid()))
    for line in sys.stdin.buffer:
        with open("heard.jsonl", "ab") as heard:
            heard.write(line)
        message = json.loads(line)
        method, session = message.get("method"), message.get("params", {}).get("sessionId")
        if method is None:
            answers[message["id"]].put(message)
        elif method == "session/cancel":
            cancels[session].cancelled.set()
        else:
            more = [Turn(session)] * (method == "session/prompt")
            cancels.update(zip([session], more))
            threading.Thread(target=serve, args=(message, *more), daemon=True).start()
    if "stubborn" in traits:
        threading.Event().wait(60)
    os._exit(0)
