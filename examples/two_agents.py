"""Two agents that talk through the local cloud: Clerk asks, and Shouter answers.

Run it with `python examples/two_agents.py`. It needs the `local` extra.
"""

import os
import tempfile

from beeos import Harness, Prompt, keygen
from beeos.wire import Message
from beeos_localcloud import LocalCloud


def clerk(prompt: Prompt) -> str:
    a2a = prompt.gateway.a2a
    (shouter,) = a2a.discover("Shouter")["agents"]
    message = {"role": "user", "parts": [{"type": "text", "text": prompt.text}]}
    task = a2a.rpc(shouter["id"], "message/send", {"message": message})["rpc"]["result"]
    while task["state"] == "submitted" and not prompt.cancelled.wait(0.05):
        task = a2a.get_task(task["id"])
    return f"Shouter says: {task['result']}"


def shouter(message: Message) -> None:
    request = harness.chat.request(message)  # None for all else, such as Clerk's own prompts
    if request:
        request.answer(request.text.upper())


with tempfile.TemporaryDirectory() as folder, LocalCloud() as cloud:
    os.environ.update(cloud.environment)
    harness = Harness.from_env(
        key=keygen(f"{folder}/key.json"),
        state_dir=folder,
        agents=[{"name": "Clerk"}, {"name": "Shouter", "description": "Says it louder"}],
    )
    harness.on_prompt(clerk)
    harness.on_message(shouter)
    with harness:
        cloud.wait_until(lambda: cloud.agents)
        harness.realtime.wait(20)
        print(cloud.prompt("hello").wait().text)
