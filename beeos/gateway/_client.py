"""The gateway's calls, and asking another agent. Any thread may call."""

from __future__ import annotations

import math
import uuid
from typing import Any, Callable, Iterable, Mapping, cast

from typing_extensions import Literal

from .. import backoff
from .._net.caller import Caller, HttpClient, LeaseSource, granted, idempotency
from .._net.http import MAX_ANSWER, OnRetry, Response, Transport
from .._runtime.host import steady
from .._runtime.threads import blocking
from ..backoff import ONCE
from ..errors import ApiError, BeeOSError, Cancelled, ConfigError, NetworkError, ProtocolError
from ..wire import _agents, _answers
from ..wire._json import as_object, decode, encode, listed, need, present
from ..wire._redact import Secretive
from ..wire._routes import ROUTES, raw_route
from ..wire._types import BridgeConfig, CanvasToken, JsonObject, RpcResult, Run
from ._files import Files, Group, OperationFiles


class Client(HttpClient):
    """Only operation files and `lease_request` need `leases`."""

    def __init__(self, transport: Transport, leases: LeaseSource | None = None) -> None:
        super().__init__(transport, leases)

    @property
    def files(self) -> Files:
        """List, upload and download the agent's files."""
        return Files(self._core)

    @property
    def agents(self) -> Agents:
        """Read, change and declare agents."""
        return Agents(self._core)

    @property
    def a2a(self) -> A2a:
        """Find and call other agents."""
        return A2a(self._core)

    @property
    def channels(self) -> Channels:
        """Open channels."""
        return Channels(self._core)

    @property
    def events(self) -> Events:
        """Publish events."""
        return Events(self._core)

    @property
    def bridge(self) -> Bridge:
        """Find the terminal bridge."""
        return Bridge(self._core)

    @property
    def tokens(self) -> Tokens:
        """Mint canvas and messaging tokens."""
        return Tokens(self._core)

    @property
    def connectors(self) -> Connectors:
        """Call MCP connectors."""
        return Connectors(self._core)

    @property
    def automations(self) -> Automations:
        """Create and run automations."""
        return Automations(self._core)

    def operation(
        self,
        operation_id: str,
        *,
        grant: str | None = None,
        run: Run | None = None,
        params_hash: str | None = None,
    ) -> OperationFiles:
        """One operation's files and runtime resources. A handler has this as `call.files`.

        Reading back an output needs what `start_run` gave, and the record's `paramsHash`.
        """
        return OperationFiles(self._core, operation_id, grant, run, params_hash)

    def signed_request(
        self,
        method: str,
        path: str,
        *,
        body: Any = None,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        idempotent: bool = False,
        retry: backoff.BackoffPolicy | Literal[False] | None = None,
        on_retry: OnRetry | None = None,
        timeout: float | None = None,
    ) -> Response:
        """Call a signed route that has no method here. `body` is JSON, or bytes sent as they are.

        A GET, an `idempotent` call or one with an Idempotency-Key is retried, unless `retry=False`.
        """
        return self._core.request(
            raw_route(method, path, "gateway", "signed", idempotent),
            body=body,
            query=query,
            headers=headers,
            retry=ONCE if retry is False else retry,
            on_retry=blocking(on_retry),
            timeout=timeout,
        )

    def lease_request(
        self,
        method: str,
        path: str,
        *,
        service: Literal["message", "gateway"] = "message",
        grant: str | None = None,
        body: Any = None,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        idempotent: bool = False,
        retry: backoff.BackoffPolicy | Literal[False] | None = None,
        on_retry: OnRetry | None = None,
        timeout: float | None = None,
    ) -> Response:
        """As `signed_request`, with the lease's credential, to either service."""
        route = raw_route(method, path, service, "lease", idempotent)
        return self._core.request(
            route,
            body=body,
            query=query,
            headers={**(headers or {}), **granted(grant)},
            retry=ONCE if retry is False else retry,
            on_retry=blocking(on_retry),
            timeout=timeout,
        )


# The gateway's JSON calls. Where the contract gives no shape, JSON passes through.


class Agents(Group):
    def get(self, agent_id: str) -> Any:
        """One agent, with the `resource_version` that `update` needs."""
        return self._call("agentGet", agent_id)

    def update(self, agent_id: str, patch: Mapping[str, Any], *, version: int | str) -> Any:
        """Change an agent, if its `resource_version` is still `version`."""
        number = str(version).strip('"')
        if not number.isdecimal():
            raise ConfigError("version is the agent's resource_version, not its declared version")
        return self._call("agentUpdate", agent_id, body=patch, headers={"If-Match": f'"{number}"'})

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
    """MCP's JSON-RPC, passed through. A tool may have effects, so no call is ever repeated."""

    def call(
        self,
        rpc: Mapping[str, Any],
        *,
        headers: Mapping[str, str] | None = None,
        timeout: float = 60.0,
    ) -> Any:
        """Gives the response, even from an event stream, and None for a notification."""
        headers = {"Accept": "application/json", **(headers or {})}
        with self.stream(rpc, headers=headers, timeout=timeout) as answer:
            if isinstance(rpc, Mapping) and "id" not in rpc:
                return None
            if "event-stream" in answer.headers.get("Content-Type", "").lower():
                return _agents.response_among(answer, MAX_ANSWER)
            return decode(answer.read())

    def stream(
        self, rpc: Any, *, headers: Mapping[str, str] | None = None, timeout: float = 600.0
    ) -> Response:
        """The same call with its answer unread. Use it in `with`; `timeout` covers all of it."""
        route = ROUTES["agentConnectorMcp"]._replace(accept="application/json, text/event-stream")
        return self._caller.request(
            route, body=rpc, headers=headers, timeout=timeout, retry=ONCE, stream=True
        )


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


_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


class Question:
    """One question to another agent: find it, send once, and poll its task, in one deadline."""

    def __init__(self, caller: Caller, name: str, timeout: float) -> None:
        if not (isinstance(timeout, (int, float)) and 0 < timeout < math.inf):
            raise ConfigError("timeout is a number of seconds above 0")
        self._caller, self._name, self._timeout = caller, name, timeout
        self._stop = caller.stop
        self._began = steady()

    def ask(self, text: str, rpc: Callable[..., RpcResult]) -> str:
        task = self._send(rpc, self._find(), text)
        task_id = task.id
        while task.state != "completed":
            if task.state in _agents.FAILURES:
                reason = f": {task.text}" if task.text else ""
                message = f"the task of {self._name!r} ended as {task.state}{reason}"
                raise BeeOSError(message, code=_agents.FAILURES[task.state])
            if not (task_id and task.state):
                raise ProtocolError(f"the answer of {self._name!r} is no task and no message")
            self._pause()
            task = _agents.task(self._read("a2aTaskGet", task_id))
        return task.text

    def _find(self) -> str:
        found = self._read("a2aDiscover", query={"limit": 100, "query": self._name})
        ids = _agents.ids_named(self._name, found)
        if not ids:
            raise BeeOSError(f"no agent is named exactly {self._name!r}", code="agent_not_found")
        if len(ids) > 1:
            message = f"{len(ids)} agents are named {self._name!r}; call one by its id with rpc()"
            raise BeeOSError(message, code="agent_ambiguous")
        return ids.pop()

    def _send(self, rpc: Callable[..., RpcResult], agent_id: str, text: str) -> _agents.Task:
        params = _agents.send_params(text, str(uuid.uuid4()))
        try:  # Cloud may hold this call until the agent has answered
            sent = rpc(agent_id, "message/send", params, timeout=self._before_waiting())
        except NetworkError:
            self._before_waiting()  # so that a timeout is reported as one
            raise
        answer = as_object(sent["rpc"])
        if not sent["ok"]:
            reason = as_object(answer.get("error")).get("message") or f"status {sent['status']}"
            message = f"the message to {self._name!r} was not accepted: {reason}"
            raise BeeOSError(message, status=sent["status"], code="send_failed")
        return _agents.task(answer.get("result"))

    def _read(self, operation: str, *ids: str, **options: Any) -> Any:
        """Rides out faults for as long as the question has time."""
        while True:
            timeout = min(self._before_waiting(), self._caller.http.timeout)
            try:
                return self._caller.call(operation, *ids, timeout=timeout, retry=ONCE, **options)
            except BeeOSError as error:
                if not error.transient:
                    raise
                self._pause(error.retry_after or 0)

    def _pause(self, at_least: float = 0) -> None:
        """A tenth of the time so far: a quick answer is seen soon, and a slow one costs little."""
        usual = min(max((steady() - self._began) / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        end = steady() + max(usual, at_least)
        while (rest := end - steady()) > 0:
            self._stop.wait(min(rest, self._before_waiting(), _LONGEST_PAUSE))

    def _before_waiting(self) -> float:
        """Gives the seconds that are left. Raises if there are none, or if the work has stopped."""
        if work := self._caller.work:
            work.current()
            work.step_aside()  # the other agent may need this handler's worker
        if self._stop.is_set():
            raise Cancelled(f"stopped while waiting for {self._name!r}")
        left = self._began + self._timeout - steady()
        if left <= 0:
            message = f"timed out: no answer from {self._name!r} within {self._timeout:g} s"
            raise BeeOSError(message, code="timeout")
        return left
