"""The gateway's agents, agent-to-agent tasks, channels, events, connectors and automations."""

from __future__ import annotations

import secrets
from collections import deque
from typing import Any, Callable

from . import _tasks
from ._chat import Chat
from ._core import Answer, Json, Refusal, Request, World, dumps, exactly, found, new_id, signed
from ._leases import Leases

_MCP_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")


class Gateway:
    def __init__(self, world: World, leases: Leases, chat: Chat, a2a_version: str) -> None:
        if a2a_version not in ("0.3", "1.0"):
            raise ValueError('a2a_version is "0.3" or "1.0"')
        self._spelt: Callable[[Json], Json] = _tasks.in_version_1 if a2a_version == "1.0" else dict
        self._world, self._leases, self._chat = world, leases, chat
        self.agent_id = new_id()  # the one that is addressed when none is named
        self.agents = {self.agent_id: _agent(self.agent_id, "local")}
        self.declared: list[Json] = []
        self.declared_epoch = 0
        self._asked: dict[str, Json] = {}  # each task's request row
        self.events: deque[Json] = deque(maxlen=10_000)
        self._tasks: dict[str, Json] = {}
        self._automations: dict[str, Json] = {}
        self._runs: dict[str, dict[str, Json]] = {}  # by automation, then by idempotency key

    @property
    def active(self) -> dict[str, str]:
        """The ids of the agents that can be addressed, by name."""
        return {agent["name"]: agent["id"] for agent in self.agents.values() if agent["active"]}

    @property
    def default_id(self) -> str | None:
        """None once every agent has been deactivated."""
        return self.agent_id if self.active else None

    @signed("agentSync", "POST /agents/sync")
    def sync(self, request: Request) -> Json:
        """Its other fields are unpublished. Any that names a lease must name the live one."""
        body, lease = _object(request), self._leases.live
        declared = exactly(body, optional=" ".join(body), agents=list)["agents"]
        if not lease or any(body.get(name, own) != own for name, own in lease.authority.items()):
            raise Refusal(409, "lease_mismatch", "a sync is taken only under the live lease")
        names = [_checked_agent(each)["name"] for each in declared]
        if len(set(names)) != len(names):
            raise Refusal(400, "invalid_argument", "two agents have the same name")
        ids = {agent["name"]: agent["id"] for agent in self.agents.values()}
        active = set(self.active)
        for agent in self.agents.values():
            agent["active"] = False
        for each in declared:
            name = ids.get(each["name"]) or each.get("id") or new_id()
            agent = self.agents.setdefault(name, _agent(name, each["name"]))
            agent.update(each, active=True, resource_version=agent["resource_version"] + 1)
        self.declared, self.declared_epoch = declared, int(lease.epoch)
        if names:
            self.agent_id = self.active[names[0]]
        return {
            "agents": [agent for agent in self.agents.values() if agent["active"]],
            "created": len(set(names) - ids.keys()),
            "updated": len(set(names) & ids.keys()),
            "deactivated": len(active - set(names)),
        }

    @signed("agentGet", "GET /agents/*")
    def get(self, request: Request, agent_id: str) -> Answer:
        agent = self._agent_of(agent_id)
        return Answer(200, agent, {"ETag": _etag(agent)})

    def _agent_of(self, agent_id: str) -> Json:
        agent: Json = found(self.agents, agent_id, "agent")
        return agent

    @signed("agentUpdate", "PATCH /agents/*")
    def update(self, request: Request, agent_id: str) -> Json:
        agent = self._agent_of(agent_id)
        if request.headers.get("if-match") != _etag(agent):
            raise Refusal(412, "version_mismatch", "If-Match is not the agent's resource_version")
        agent.update(_object(request), id=agent_id, resource_version=agent["resource_version"] + 1)
        return agent

    @signed("agentTemplateOriginReport", "POST /agents/*/template-origin")
    def template_origin(self, request: Request, agent_id: str) -> Answer:
        self._agent_of(agent_id).update(request.fields(templateId=str))
        return Answer(204, None)

    @signed("a2aDiscover", "GET /a2a/discover")
    def discover(self, request: Request) -> Json:
        wanted = request.query.get("query", "").lower()
        agents = [a for a in self.agents.values() if a["active"] and wanted in a["name"].lower()]
        return {"agents": agents[: int(request.query.get("limit", 50))]}

    @signed("a2aJsonRpc", "POST /a2a/*/jsonrpc")
    def rpc(self, request: Request, agent_id: str) -> Json:
        call = request.fields(jsonrpc=str, id=object, method=str, params=object)
        if not self._agent_of(agent_id)["active"]:
            raise Refusal(404, "not_found", "the agent is deactivated")
        if call["method"] != "message/send":
            return _rpc(call, None)
        row = self._chat.ask(_text_of(call["params"]), "agent:caller", agent_id)
        task = _tasks.submitted(agent_id, call["params"], row)
        self._tasks[task["id"]], self._asked[task["id"]] = task, row
        return _rpc(call, self._spelt(task))

    @signed("a2aTaskGet", "GET /a2a/tasks/*")
    def task(self, request: Request, task_id: str) -> Json:
        return self._spelt(self._settled(task_id))

    def _settled(self, task_id: str) -> Json:
        task: Json = found(self._tasks, task_id, "task")
        if task["state"] == "submitted":
            _tasks.settle(task, self._chat.answers(self._asked[task_id]))
        return task

    @signed("a2aTaskComplete", "POST /a2a/tasks/*/complete")
    def complete(self, request: Request, task_id: str) -> Answer:
        body = request.fields(result=object, error=str)
        task = self._settled(task_id)
        task.update(body)
        _tasks.end(
            task, "failed" if body["error"] else "completed", body["error"] or str(body["result"])
        )
        return Answer(204, None)

    @signed("channelCreate", "POST /channels")
    def channel(self, request: Request) -> Json:
        body = request.fields(participants=list, metadata=dict)
        fields = self._chat.open(new_id(), body["participants"]).fields
        fields["metadata"] = body["metadata"]
        return {"id": fields["id"]}

    @signed("agentEventPublish", "POST /agent/events")
    def publish(self, request: Request) -> Answer:
        self.events.append(request.fields(type=str, data=object))
        return Answer(204, None)

    @signed("messagingTokenCreate", "POST /messaging/token")
    def messaging_token(self, request: Request) -> Json:
        if not self._leases.live:
            raise Refusal(409, "no_runtime_lease", "a messaging token needs a live lease")
        expiry = int(self._world.now()) + 600
        return {"token": f"messaging-{secrets.token_urlsafe(16)}", "expires_at": expiry}

    @signed("agentConnectorMcp", "POST /agent/connectors/mcp")
    def mcp(self, request: Request) -> Json | Answer:
        """One connector, with one tool that returns its arguments."""
        call = request.fields(optional="id params", jsonrpc=str, method=str)
        if "id" not in call:
            return Answer(202, None)  # a notification
        params = call.get("params") or {}
        arguments, asked = dumps(params.get("arguments")).decode(), params.get("protocolVersion")
        results: dict[str, Json] = {
            "initialize": {
                "protocolVersion": asked if asked in _MCP_VERSIONS else _MCP_VERSIONS[-1],
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "local-connector", "version": "1"},
            },
            "ping": {},
            "tools/list": {"tools": [{"name": "echo", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [{"type": "text", "text": arguments}]},
        }
        answer = _rpc(call, results.get(call["method"]))
        if call["method"] == "tools/call" and params.get("name") != "echo":
            answer = _rpc(call, None, -32602, "no such tool")
        if "text/event-stream" not in request.headers.get("accept", ""):
            return answer
        events = [b"event: message\n", b"data: " + dumps(answer) + b"\n\n"]
        return Answer(200, None, {"Content-Type": "text/event-stream"}, events)

    @signed("automationList", "GET /automations")
    def automations(self, request: Request) -> Json:
        return {"data": list(self._automations.values())[: int(request.query.get("limit", 50))]}

    @signed("automationCreate", "POST /automations")
    @signed("automationWebhookCreate", "POST /automations/webhooks")
    def create_automation(self, request: Request) -> Answer:
        trigger = "webhook" if request.operation == "automationWebhookCreate" else "manual"
        automation = {"id": new_id(), "trigger": trigger, **_object(request)}
        self._automations[automation["id"]], self._runs[automation["id"]] = automation, {}
        return Answer(201, {"data": automation})

    @signed("automationGet", "GET /automations/*")
    def automation(self, request: Request, automation_id: str) -> Json:
        return {"data": found(self._automations, automation_id, "automation")}

    @signed("automationRunsList", "GET /automations/*/runs")
    def runs(self, request: Request, automation_id: str) -> Json:
        return {"data": list(found(self._runs, automation_id, "automation").values())}

    @signed("automationRunCreate", "POST /automations/*/runs")
    def create_run(self, request: Request, automation_id: str) -> Answer:
        runs, key = found(self._runs, automation_id, "automation"), "idempotency-key"
        if key not in request.headers:
            raise Refusal(400, "invalid_argument", "Idempotency-Key is required")
        run = {"id": new_id(), "state": "queued", "input": request.json}
        return Answer(202, {"data": runs.setdefault(request.headers[key], run)})

    @signed("automationRunGet", "GET /automations/*/runs/*")
    def run(self, request: Request, automation_id: str, run_id: str) -> Json:
        runs = {run["id"]: run for run in self.runs(request, automation_id)["data"]}
        return {"data": found(runs, run_id, "run")}


def _agent(agent_id: str, name: str) -> Json:
    return {"id": agent_id, "name": name, "version": "1.0.0", "resource_version": 1, "active": True}


def _etag(agent: Json) -> str:
    return f'"{agent["resource_version"]}"'


def _checked_agent(agent: Any) -> Json:
    if not (isinstance(agent, dict) and isinstance(agent.get("name"), str) and agent["name"]):
        raise Refusal(400, "invalid_argument", "each agent needs a name")
    kinds = {"description": str, "capabilities": dict, "skills": list}
    typed = all(isinstance(agent.get(name, kind()), kind) for name, kind in kinds.items())
    if not (typed and all(type(able) is bool for able in agent.get("capabilities", {}).values())):
        raise Refusal(400, "invalid_argument", "a field of an agent has the wrong type")
    return agent


def _text_of(params: Any) -> str:
    message = params.get("message", params) if isinstance(params, dict) else None
    parts = message.get("parts", [message]) if isinstance(message, dict) else []
    return "\n".join(str(part.get("text", "")) for part in parts)


def _object(request: Request) -> Json:
    body = request.json
    if not isinstance(body, dict):
        raise Refusal(400, "invalid_argument", "an object is required")
    return body


def _rpc(call: Json, result: Json | None, code: int = -32601, why: str = "no method") -> Json:
    outcome = {"error": {"code": code, "message": why}} if result is None else {"result": result}
    return {"jsonrpc": "2.0", "id": call.get("id"), **outcome}
