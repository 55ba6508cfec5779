"""A Flask app that keeps its own main loop, with the agent in the background.

Run it with `python examples/flask_app.py`. What you tell the agent shows at /notes.
"""

import os
import signal
import sys
from collections import deque

from flask import Flask, Response, jsonify

from beeos import Harness, Prompt

app = Flask(__name__)
harness = Harness.from_env()
notes: "deque[str]" = deque(maxlen=100)


@harness.on_prompt
def take_note(prompt: Prompt) -> str:
    notes.append(prompt.text)
    return "Noted."


@app.get("/notes")
def list_notes() -> Response:
    return jsonify(list(notes))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # leave the `with`, so that it drains
    with harness:
        # One process holds the lease, and the reloader would start a second.
        app.run(port=int(os.environ.get("PORT", 5000)), use_reloader=False)
