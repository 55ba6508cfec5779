"""A Flask app that keeps its own main loop, with the agent in the background.

Run it with `python examples/flask_app.py`. What you tell the agent shows at /notes.
With FLASK_DEBUG=1, the agent starts again after each edit.
"""

import contextlib
import os
import signal
import sys
from collections import deque

from flask import Flask, Response, jsonify
from werkzeug.serving import is_running_from_reloader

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
    # The reloader's parent process never sees your edits, so it must not answer.
    is_parent = app.debug and not is_running_from_reloader()
    with contextlib.nullcontext() if is_parent else harness:
        app.run(port=int(os.environ.get("PORT", 5000)))
