"""A harness on beeos-cloud-harness-sdk, which has no run loop or chat client of its own.

Tuned: one shared httpx client, as many slots as we have workers, batched acks. Default: the SDK's
own consumer and clients, and an ack for each delivery. In both the bot runs in a thread, one patch
to a piece.
"""

from __future__ import annotations

import asyncio
import os
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import httpx
from beeos_cloud_harness_sdk import gateway, identity, lease_http, registration
from beeos_cloud_harness_sdk.runtime_delivery_port import create_runtime_delivery_port

from . import bot

SLOTS = int(os.environ.get("BEEOS_WORKERS", "8"))


class Peer:
    def __init__(self, shared: Any) -> None:
        keys = identity.load_agent_key_pair(os.environ["BEEOS_KEY_FILE"])
        path = Path(os.environ["BEEOS_STATE_DIR"], registration.IDENTITY_FILE_NAME)
        self.coordinator = registration.RuntimeRegistrationCoordinator(
            gateway.AgentGatewayClient(
                os.environ["AGENT_GATEWAY_URL"], keys, client=shared
            ).runtime,
            keys,
            registration.load_or_create_identity(path, handler_identity="peer"),
            os.environ["BEEOS_INSTANCE_ID"],
            ("session/prompt", "session/cancel"),
            ("transport", "conversation.control"),
        )
        origin = os.environ["BEEOS_MESSAGE_URL"]
        authority = SimpleNamespace(current_lease=lambda: self.coordinator.lease)
        self.http = lease_http.RuntimeLeaseHttp(origin, client=shared)
        self.port = create_runtime_delivery_port(
            service_origin=origin, authority=authority, http_client=shared
        )

    async def call(self, method: str, path: str, body: Any, headers: dict[str, str]) -> Any:
        credential = lease_http.RuntimeLeaseCredential(
            self.coordinator.lease.runtime_lease_credential
        )
        answer = await self.http.fetch(method, path, credential, json_body=body, headers=headers)
        return answer.raise_for_status().json()

    async def handle(self, item: Any) -> None:
        record, lease = item.message["payload"], self.coordinator.lease
        if record["method"] != "session/prompt":
            response = ("runtime_rpc_response", bot.RESPONSE, item.execution_grant)
            await self.port.append(record["operationId"], *response)
            return
        authority = {
            "leaseId": lease.lease_id,
            "handlerIdentity": lease.handler_identity,
            "runtimeEpoch": lease.runtime_epoch,
            "runtimeLeaseCredential": lease.runtime_lease_credential,
        }
        for step in bot.lifecycle(record, item.execution_grant, authority):
            if step:
                record.setdefault("run", (await self.call(*step)).get("activeRunRegistrationId"))
            else:
                await self.stream(record)

    async def stream(self, record: Any) -> None:
        loop = asyncio.get_running_loop()
        pieces: asyncio.Queue[str | None] = asyncio.Queue()

        def produce() -> None:
            for text in bot.pieces(bot.prompt_text(record)):
                loop.call_soon_threadsafe(pieces.put_nowait, text)
            loop.call_soon_threadsafe(pieces.put_nowait, None)

        producing = loop.run_in_executor(None, produce)
        while (text := await pieces.get()) is not None:
            await self.call(*bot.piece(record, text))
        await producing

    async def run_tuned(self) -> None:
        waiting: asyncio.Queue[Any] = asyncio.Queue(32)
        done: asyncio.Queue[str] = asyncio.Queue()
        turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # a conversation's, in order

        async def read() -> None:
            while True:
                for item in await self.port.read(max_count=32, block_ms=5000):
                    await waiting.put(item)

        async def work() -> None:
            while True:
                item = await waiting.get()
                params = item.message["payload"]["request"]["params"]
                async with turns[params.get("conversationId", item.delivery_id)]:
                    await self.handle(item)
                done.put_nowait(item.delivery_id)

        async def acknowledge() -> None:
            while True:
                first = await done.get()
                await asyncio.sleep(0.05)
                await self.port.acknowledge(
                    [first, *(done.get_nowait() for _ in range(done.qsize()))]
                )

        await asyncio.gather(read(), acknowledge(), *(work() for _ in range(SLOTS)))

    async def run_default(self) -> None:
        async def on_delivery(item: Any, consumer: Any) -> None:
            await self.handle(item)
            await consumer.acknowledge([item.delivery_id])

        self.port.consume(on_delivery=on_delivery).start()
        await asyncio.Event().wait()


async def main(tuned: bool) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(SLOTS))
    peer = Peer(httpx.AsyncClient(timeout=30) if tuned else None)
    await peer.coordinator.start()
    await (peer.run_tuned() if tuned else peer.run_default())


asyncio.run(main(sys.argv[2] == "tuned"))
