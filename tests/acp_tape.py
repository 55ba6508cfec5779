"""`record FILE COMMAND...` stands between the runner and an agent. `replay FILE` is that agent.

Each line of the file is `{"client": MESSAGE}` or `{"agent": MESSAGE}`.
"""

import collections
import json
import subprocess
import sys
import threading
from pathlib import Path


def record(path, *command):
    def relay(side, source, sink):
        with sink:
            for line in source:
                if line.startswith(b"{"):
                    tape.write(json.dumps({side: json.loads(line)}).encode() + b"\n")
                sink.write(line)
                sink.flush()

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with open(path, "wb", buffering=0) as tape, subprocess.Popen(command, **pipes) as agent:
        sides = ["client", sys.stdin.buffer, agent.stdin]
        threading.Thread(target=relay, args=sides, daemon=True).start()
        relay("agent", agent.stdout, sys.stdout.buffer)


def cue(message):
    """A request is known by its method. An answer must be the very one that was recorded."""
    return message.get("method") or json.dumps(message, sort_keys=True)


def replay(path):
    takes, ids = collections.defaultdict(collections.deque), {}
    for entry in map(json.loads, Path(path).read_text().splitlines()):
        if "client" in entry:
            said = []
            takes[cue(entry["client"])].append((entry["client"], said))
        else:
            said.append(entry["agent"])
    for message in map(json.loads, sys.stdin.buffer):
        if not takes[cue(message)]:
            sys.exit(f"the recording has no {message}")
        recorded, said = takes[cue(message)].popleft()
        if "method" in message:
            ids[recorded.get("id")] = message.get("id")
        for each in said:
            print(json.dumps(each if "method" in each else {**each, "id": ids[each["id"]]}))
        sys.stdout.flush()


if __name__ == "__main__":
    {"record": record, "replay": replay}[sys.argv[1]](*sys.argv[2:])
