"""A consumer without a Harness: hold a lease, and answer models/list until Enter is pressed.

There is no journal here, so a delivery can be handled more than once.
"""

import os
import sys

from beeos import Transport, delivery, gateway, lease, load_key
from beeos.wire import Delivery


def handle(item: Delivery, context: delivery.Context) -> None:
    context.client.succeed(delivery.parse(item), {"models": [{"id": "small"}]})


transport = Transport(
    key=load_key(os.environ["BEEOS_KEY_FILE"]),
    gateway_url=os.environ["AGENT_GATEWAY_URL"],
    message_url=os.environ["BEEOS_MESSAGE_URL"],
)
leases = lease.Client(
    transport,
    instance_id=os.environ["BEEOS_INSTANCE_ID"],
    state_dir=os.environ.get("BEEOS_STATE_DIR"),
    methods=["models/list"],
)

with transport, leases, delivery.Consumer(transport, leases, handle):
    epoch = leases.wait(60).runtime_epoch
    gateway.Client(transport).events.publish("online", {"epoch": epoch})
    sys.stdin.readline()
