"""This SDK as shipped: the journal on disk, grants verified."""

from __future__ import annotations

import os
import sys
import tempfile
import threading
from typing import Iterator

from beeos import Harness, Prompt, delivery
from beeos._runtime import core_of
from beeos.wire import Delivery

from . import bot


def respond(item: Delivery, context: delivery.Context) -> None:
    operation_id, grant = item["message"]["payload"]["operationId"], item.get("executionGrant")
    context.client.append(operation_id, "runtime_rpc_response", bot.RESPONSE, grant=grant)


def use_features(prompt: Prompt) -> Iterator[str]:
    word, _, count = prompt.text.partition(" ")
    if word == "history":
        assert len(prompt.history(20)) == 20
    elif word == "think":
        for _ in range(int(count)):
            prompt.reply.think("think")
    elif word == "file":
        with tempfile.TemporaryDirectory() as folder:
            prompt.reply.attach(prompt.attachments[0].save(folder))
    yield "done"


if sys.argv[1] == "acp":
    command = [sys.executable, "-m", "harness_runner", "run", "--log-level", "warning"]
    os.execv(sys.executable, [*command, "--no-sandbox", "--acp", os.environ["BENCH_AGENT"]])
harness = Harness.from_env()
if sys.argv[1] == "consumer":
    with harness.lease, delivery.Consumer(core_of(harness).setup.transport, harness.lease, respond):
        threading.Event().wait()
harness.on_prompt(use_features if sys.argv[1] == "features" else lambda p: bot.pieces(p.text))
harness.run()
