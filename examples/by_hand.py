"""An agent on the plain clients alone: one loop, on one thread, that shouts each prompt back.

It keeps no journal, so a prompt that is cut short is answered again. docs/own-loop.md says what
else only a harness does.
"""

import logging
import os
import time

from beeos import BeeOSError, Transport, chat, delivery, lease, load_key
from beeos.errors import ApiError, InvalidDelivery, LeaseLost
from beeos.wire import Delivery, Invocation, MessagePatch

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


def end_reply(conversation_id: str, reply_id: str, ending: MessagePatch) -> None:
    try:
        messages.patch(conversation_id, reply_id, ending)
    except ApiError as error:
        if error.status not in (409, 410):  # it has ended, as at an earlier delivery
            raise


def answer(call: Invocation) -> None:
    prompt = call["prompt"]
    reply = call["conversationId"], prompt["replyMessageId"]
    try:
        run = messages.start_run(prompt["run"])
    except ApiError as error:
        if error.status not in (403, 409):  # it may not run, as after a clear
            raise
        end_reply(*reply, {"state": "failed", "stop_reason": "error"})
        deliveries.fail(call, "RUNTIME_EXECUTION_FAILED", "Cloud refused to start the run")
        return
    if messages.was_stopped(call):
        end_reply(*reply, {"state": "cancelled", "stop_reason": "user_stop"})
        messages.finish_run(run, "cancelled")
        deliveries.fail(call, "OPERATION_CANCELLED", "the prompt was cancelled")
        return
    text = prompt["text"].upper()  # your own work goes here
    end_reply(*reply, {"body": text, "state": "completed", "stop_reason": "end_turn"})
    messages.finish_run(run, "completed")
    deliveries.succeed(call, {"stopReason": "end_turn"})


def serve(item: Delivery) -> None:
    try:
        call = delivery.parse(item)
    except InvalidDelivery as error:
        logging.error("a delivery is malformed: %s", error)
        if error.reply:
            end_reply(*error.reply, {"state": "failed", "stop_reason": "error"})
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
