"""Two agents that talk through the local cloud: Clerk asks, and Shouter answers.

Run it with `python examples/two_agents.py`. It needs the `local` extra.
"""

import os
import tempfile

from beeos import Harness, Prompt, keygen
from beeos.chat import Request
from beeos_localcloud import LocalCloud


def answer(prompt: Prompt) -> str:
    if prompt.agent.name == "Shouter":
        return prompt.text.upper()
    return "Shouter says: " + prompt.gateway.a2a.ask("Shouter", prompt.text, timeout=20)


def serve(request: Request) -> str:
    return request.text.upper()


with tempfile.TemporaryDirectory() as folder, LocalCloud() as cloud:
    os.environ.update(cloud.environment)
    harness = Harness.from_env(
        key=keygen(f"{folder}/key.json"),
        state_dir=folder,
        agents=[{"name": "Clerk"}, {"name": "Shouter", "description": "Says it louder"}],
    )
    harness.on_prompt(answer)
    harness.on_request(serve)
    with harness:
        harness.realtime.wait(20)  # requests arrive on this socket
        print(cloud.prompt("hello", agent="Clerk").wait().text)
