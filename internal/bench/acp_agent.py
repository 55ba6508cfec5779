"""The bot as an ACP agent that needs no time to think."""

import json
import sys

from . import bot

for line in sys.stdin:
    request = json.loads(line)
    for piece in bot.pieces(request["params"].get("prompt", [{"text": "0"}])[-1]["text"]):
        update = {
            "sessionUpdate": "agent_message_chunk",
            "content": {"type": "text", "text": piece},
        }
        params = {"sessionId": "s", "update": update}
        print(json.dumps({"jsonrpc": "2.0", "method": "session/update", "params": params}))
    result = {"protocolVersion": 1, "sessionId": "s", "stopReason": "end_turn"}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
