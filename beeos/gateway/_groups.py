"""The gateway's JSON calls. Where the contract gives no shape, JSON passes through."""

from __future__ import annotations

import uuid
from typing import Any, Iterable, Mapping, cast

from .._net.caller import Caller, idempotency
from .._net.response import Response
from ..errors import ApiError, BeeOSError, ConfigError
from ..wire import _answers
from ..wire._json import as_object, decode, encode, listed, need, present
from ..wire._redact import Secretive
from ..wire._routes import ROUTES
from ..wire._types import BridgeConfig, CanvasToken, JsonObject, RpcResult
from ._question import Question


class Group:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._call = caller.call


class Agents(Group):
    def get(self, agent_id: str) -> Any:
        """One agent, with its `version`."""
        return self._call("agentGet", agent_id)

    def update(self, agent_id: str, patch: Mapping[str, Any], *, version: int | str) -> Any:
        """Change an agent, if it is still at `version`."""
        headers = {"If-Match": '"' + str(version).strip('"') + '"'}
        return self._call("agentUpdate", agent_id, body=patch, headers=headers)

    def sync(self, body: Mapping[str, Any]) -> Any:
        """Declare all of the instance's agents. Those left out are deactivated."""
        return self._call("agentSync", body=body)

    def report_template_origin(self, agent_id: str, template_id: str) -> None:
        """Record the template that an agent was made from."""
        self._call("agentTemplateOriginReport", agent_id, body={"templateId": template_id})


class A2a(Group):
    def ask(self, name: str, text: str, *, timeout: float = 60.0) -> str:
        """Send `text` once to the agent of exactly this name, and wait for the text of its answer.

        Raises `Cancelled` if the work stops, and otherwise a `BeeOSError` whose `code` says why
        there is no answer. A handler that asks no longer counts against `workers`.
        """
        if not (name and isinstance(name, str) and isinstance(text, str)):
            raise ConfigError("ask takes an agent's name and a text, both as str")
        return Question(self._caller, name, timeout).ask(text, self.rpc)

    def discover(self, query: str | None = None, *, limit: int = 50) -> Any:
        """The agents that match `query`."""
        return self._call("a2aDiscover", query={"limit": limit, "query": query})

    def rpc(
        self,
        agent_id: str,
        method: str,
        params: Any,
        *,
        id: str | None = None,
        timeout: float | None = None,
    ) -> RpcResult:
        """Call another agent. An HTTP or JSON-RPC error is returned, with `ok` false."""
        body = {"jsonrpc": "2.0", "id": id or str(uuid.uuid4()), "method": method, "params": params}
        try:
            answer = self._caller.request(
                ROUTES["a2aJsonRpc"], agent_id, body=body, timeout=timeout
            )
            status, text = answer.status, answer.read().decode(errors="replace")
        except ApiError as error:
            status, text = error.status or 0, error.body
        try:
            rpc = as_object(decode(text))
        except BeeOSError:
            rpc = {}
        ok = status < 300 and bool(rpc) and rpc.get("error") is None
        return {"ok": ok, "status": status, "body": text, "rpc": rpc}

    def get_task(self, task_id: str) -> Any:
        """A task and its state."""
        return self._call("a2aTaskGet", task_id)

    def complete_task(self, task_id: str, *, result: Any = "", error: str = "") -> None:
        """End a task with a result or an error. It is never repeated."""
        text = result if isinstance(result, str) else encode(result).decode()
        self._call("a2aTaskComplete", task_id, body={"result": text, "error": error})


class Channels(Group):
    def create(self, participants: Iterable[str], metadata: Mapping[str, str] | None = None) -> str:
        """Open a channel, and return its id."""
        body = {"participants": listed(participants), "metadata": dict(metadata or {})}
        return need(self._call("channelCreate", body=body), "id", str)


class Events(Group):
    def publish(self, type: str, data: Any) -> None:
        """Publish one event. It is never repeated."""
        self._call("agentEventPublish", body={"type": type, "data": data})


class Bridge(Group):
    def config(self, region: str | None = None) -> BridgeConfig:
        """The bridge's URL, for `region` if one is given."""
        answer = self._call("bridgeConfigGet", query={"region": region})
        url = need(answer, "url", str)
        return cast(BridgeConfig, present(url=url, region=answer.get("region")))


class Tokens(Group):
    def canvas(self) -> CanvasToken:
        """A token for the canvas relay, with the relay's URL."""
        return _answers.canvas_token(self._call("canvasTokenCreate", body={}))

    def messaging(self, body: Mapping[str, Any] | None = None) -> JsonObject:
        """A token for the Message Service."""
        return Secretive(as_object(self._call("messagingTokenCreate", body=body or {})))


class Connectors(Group):
    def call(self, rpc: Mapping[str, Any], *, timeout: float = 60.0) -> Any:
        """One MCP JSON-RPC call that is answered in JSON. It is never repeated."""
        return self._call("agentConnectorMcp", body=rpc, timeout=timeout)

    def stream(
        self, rpc: Any, *, headers: Mapping[str, str] | None = None, timeout: float = 600.0
    ) -> Response:
        """The same call with its answer unread. Use it in `with`; `timeout` covers all of it."""
        route = ROUTES["agentConnectorMcp"]._replace(accept="application/json, text/event-stream")
        return self._caller.request(route, body=rpc, headers=headers, timeout=timeout, stream=True)


class Automations(Group):
    """Answers come as Cloud sent them, often inside `data`."""

    def list(self, query: Mapping[str, Any] | None = None) -> Any:
        """The automations, filtered by your own `query`."""
        return self._call("automationList", query=query)

    def create(self, body: Mapping[str, Any]) -> Any:
        """Create an automation from your own JSON."""
        return self._call("automationCreate", body=body)

    def create_webhook(self, body: Mapping[str, Any]) -> Any:
        """Create an automation that a webhook starts."""
        return self._call("automationWebhookCreate", body=body)

    def get(self, automation_id: str) -> Any:
        """One automation."""
        return self._call("automationGet", automation_id)

    def list_runs(self, automation_id: str, query: Mapping[str, Any] | None = None) -> Any:
        """An automation's runs."""
        return self._call("automationRunsList", automation_id, query=query)

    def create_run(
        self, automation_id: str, body: Mapping[str, Any], *, idempotency_key: str | None = None
    ) -> Any:
        """Start a run. The same `idempotency_key` starts no second one."""
        headers = idempotency(idempotency_key)
        return self._call("automationRunCreate", automation_id, body=body, headers=headers)

    def get_run(self, automation_id: str, run_id: str) -> Any:
        """One run of an automation."""
        return self._call("automationRunGet", automation_id, run_id)
