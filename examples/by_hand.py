"""An agent on the plain clients alone: one loop, on one thread, that shouts each prompt back.

It keeps no journal, so a prompt that is cut short is answered again. docs/existing-program.md
says what else only a harness does.
"""

from __future__ import annotations

import contextlib
import logging
import os
import time
from typing import Iterator, Literal

from beeos import BeeOSError, Transport, chat, delivery, lease, load_key
from beeos.errors import ApiError, InvalidDelivery, LeaseLost, NetworkError
from beeos.wire import Delivery, Invocation, MessagePatch

FAILED: MessagePatch = {"state": "failed", "stop_reason": "error"}
State = Literal["completed", "cancelled", "failed"]

transport = Transport(
    key=load_key(os.environ["BEEOS_KEY_FILE"]),
    gateway_url=os.environ["AGENT_GATEWAY_URL"],
    message_url=os.environ["BEEOS_MESSAGE_URL"],
)
leases = lease.Client(
    transport,
    instance_id=os.environ["BEEOS_INSTANCE_ID"],
    state_dir=os.environ.get("BEEOS_STATE_DIR"),
    methods=["session/prompt"],
)
deliveries, messages = delivery.Client(transport, leases), chat.Client(transport, leases)


@contextlib.contextmanager
def going_on() -> Iterator[None]:
    """Log an error and go on, unless a later delivery could get past it."""
    try:
        yield
    except (LeaseLost, NetworkError):
        raise
    except Exception as error:
        if isinstance(error, BeeOSError) and error.transient:
            raise
        logging.exception("a step failed")


def end_reply(reply: tuple[str, str], ending: MessagePatch) -> State:
    """Gives the state that stands, since an earlier delivery may have ended it."""
    state = ending["state"]
    try:
        messages.patch(*reply, ending)
    except ApiError as error:
        if error.status not in (409, 410):
            raise
        state = messages.get(*reply).get("state", "")
    if state == "completed":
        return "completed"
    return "cancelled" if state == "cancelled" else "failed"


def answer(call: Invocation) -> None:
    prompt = call["prompt"]
    reply, run = (call["conversationId"], prompt["replyMessageId"]), None
    state: State = "failed"
    with going_on():
        run = messages.start_run(prompt["run"])
        ending: MessagePatch = {"state": "cancelled", "stop_reason": "user_stop"}
        if not messages.was_stopped(call):
            text = prompt["text"].upper()  # your own work goes here
            ending = {"body": text, "state": "completed", "stop_reason": "end_turn"}
        state = end_reply(reply, ending)
    if state == "failed":
        with going_on():
            state = end_reply(reply, FAILED)
    if run:
        with going_on():
            messages.finish_run(run, state)
    if state == "completed":
        deliveries.succeed(call, {"stopReason": "end_turn"})
    elif state == "cancelled":
        deliveries.fail(call, "OPERATION_CANCELLED", "the prompt was cancelled")
    else:
        deliveries.fail(call, "RUNTIME_EXECUTION_FAILED", "the reply failed")


def serve(item: Delivery) -> None:
    try:
        call = delivery.parse(item)
    except InvalidDelivery as error:
        logging.error("a delivery is malformed: %s", error)
        if error.reply:
            with going_on():
                end_reply(error.reply, FAILED)
        if error.call:
            deliveries.fail(error.call, error.code, str(error))
        return
    if deliveries.begin(call)["outcome"] == "reconciled":
        return  # it was answered, and only its acknowledgement was lost
    if "prompt" in call:
        answer(call)
    else:
        deliveries.fail(call, "METHOD_NOT_SUPPORTED", f"no handler for {call['method']!r}")


def main() -> None:
    leases.register()
    while True:
        try:
            leases.heartbeat()
            for item in deliveries.read(count=1):
                serve(item)
                deliveries.ack([item["deliveryId"]])
        except LeaseLost:
            leases.register()
        except BeeOSError as error:  # what was not acknowledged comes again
            logging.warning("%s", error)
            time.sleep(error.retry_after or 1)


if __name__ == "__main__":
    main()
