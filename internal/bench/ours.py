"""This SDK as shipped: the journal on disk, grants verified."""

from __future__ import annotations

import sys
import threading

from beeos import Harness, delivery
from beeos._face import core_of
from beeos.wire import Delivery

from . import bot


def respond(item: Delivery, context: delivery.Context) -> None:
    operation_id, grant = item["message"]["payload"]["operationId"], item.get("executionGrant")
    context.client.append(operation_id, "runtime_rpc_response", bot.RESPONSE, grant=grant)


harness = Harness.from_env()
if sys.argv[1] == "consumer":
    with harness.lease, delivery.Consumer(core_of(harness).parts.transport, harness.lease, respond):
        threading.Event().wait()
harness.on_prompt(lambda prompt: bot.pieces(prompt.text))
harness.run()
