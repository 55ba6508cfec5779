"""The tools that the runner offers the agent over MCP: `send_file`, and the instance's connectors.

The agent starts `_pipe.py`, which brings each request here on a loopback connection of its own.
So the key stays in the runner. Other users can reach that port and read command lines, so its
secret lies in a private file. One thread accepts, and each request has a thread of its own.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Callable, Sequence

from beeos import BeeOSError, gateway

from .._host import IS_FROZEN, PIPE_COMMAND
from . import _pipe
from ._connection import log
from ._files import Place, open_to_send
from ._mirror import Turn
from ._protocol import MAX_LINE, NO_SUCH_METHOD, Json, at, line_of, list_at, message_in, text_at
from ._sessions import Session, Sessions

MAX_REQUESTS = 256  # at once
CLAIM_TIMEOUT = 1.0  # for the agent to report, in its session, a call that has come here
_LIST_TIMEOUT, _CALL_TIMEOUT, _SOCKET_TIMEOUT = 10.0, 600.0, 10.0
_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
_START = "import sys; sys.path.append(sys.argv.pop(1)); import _pipe; _pipe.main(*sys.argv[1:])"
_NO_TURN = "this tool works only during a turn"
_SEND_FILE = {
    "name": "send_file",
    "description": "Send a file of the working folder to the user, attached to your reply. "
    "The user cannot see your folder, so this is the only way to give them a file.",
    "inputSchema": {
        "type": "object",
        "properties": {"path": {"type": "string", "description": "The file's path."}},
        "required": ["path"],
    },
}


class Toolbox:
    """Answers MCP's requests. A `place` is the name of the session whose server was asked."""

    def __init__(
        self,
        sessions: Sessions,
        hidden: Sequence[Path],
        sends_files: bool,
        api: gateway.Client | None,
    ) -> None:
        """With `api`, it has the connectors' tools."""
        self._sessions, self._hidden, self._gateway = sessions, hidden, api
        self._sends_files = sends_files

    def answer(self, place: str, request: Json) -> Json:
        """The `result` or the `error` of the response."""
        method, params = request.get("method"), request.get("params")
        if method == "initialize":
            asked = at(params, "protocolVersion")
            version = asked if asked in _VERSIONS else _VERSIONS[-1]
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "beeos", "version": "1"}}
            return {"result": {"protocolVersion": version, **about}}
        if method == "ping":
            return {"result": {}}
        if method == "tools/list":
            return {"result": self._list(at(params, "cursor"))}
        if method != "tools/call":
            return NO_SUCH_METHOD
        try:
            return self._call(place, text_at(params, "name"), at(params, "arguments") or {})
        except BeeOSError as error:
            return {"result": _outcome(f"It failed: {error}.", is_error=True)}

    def _list(self, cursor: Any) -> Json:
        page = None
        if self._gateway:
            try:
                answer = self._pass_on("tools/list", {"cursor": cursor} if cursor else {})
                page = answer.get("result")
                if page is None:
                    raise BeeOSError(text_at(answer, "error", "message"))
            except BeeOSError as error:
                log.warning("the agent gets no connector tools in this session: %s", error)
        own = [_SEND_FILE] if self._sends_files and not cursor else []
        theirs = [each for each in list_at(page, "tools") if not self._is_own(at(each, "name"))]
        more = {"nextCursor": at(page, "nextCursor")} if at(page, "nextCursor") else {}
        return {"tools": own + theirs, **more}

    def _is_own(self, name: Any) -> bool:
        return self._sends_files and bool(name == _SEND_FILE["name"])

    def _call(self, named: str, tool: str, arguments: Any) -> Json:
        if not (self._is_own(tool) or self._gateway):
            raise BeeOSError("there is no such tool")
        session, turn = self._caller(named, tool, arguments)
        if turn.is_over:
            raise BeeOSError(_NO_TURN)
        turn.is_blank = False
        if not self._is_own(tool):
            return self._pass_on("tools/call", {"name": tool, "arguments": arguments})
        path = text_at(arguments, "path")
        if not path.strip():
            raise BeeOSError("send_file needs a path")
        with open_to_send(session.place, path, self._hidden) as file:
            turn.attach(file, Path(path).name)
        return {"result": _outcome("The file is sent.")}

    def _pass_on(self, method: str, params: Json) -> Json:
        assert self._gateway
        timeout = _LIST_TIMEOUT if method == "tools/list" else _CALL_TIMEOUT
        rpc = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        response = self._gateway.connectors.call(rpc, timeout=timeout)
        for part in ("error", "result"):
            if isinstance(at(response, part), dict):
                return {part: response[part]}
        raise BeeOSError("the connectors' answer is not MCP's")

    def _caller(self, named: str, tool: str, arguments: Any) -> tuple[Session, Turn]:
        """Whose call this is. Some agents use one session's server for all of that folder.

        So it is the turn that has reported this very call, or else the named session's. A report
        may lag behind the call, so one in a turn that has ended counts only after a wait.
        """
        deadline = time.monotonic() + CLAIM_TIMEOUT
        while True:
            turns = self._sessions.turns_near(named)
            own = next((each for each in turns if each[0].place.name == named), None)
            turns.sort(key=lambda each: (each[1].is_over, each is not own))
            is_last_look = turns == [own] or not turns or time.monotonic() > deadline
            for each in turns:
                may_claim = is_last_look or not each[1].is_over
                if may_claim and each[1].claim(tool, arguments, trusts_title=each is own):
                    return each
            if is_last_look:
                break
            time.sleep(0.02)
        for session, turn in (each for each in turns if each is not own):
            is_busy = turn.reply and not turn.is_over and turn.runs_a_tool
            is_likelier = is_busy and not (own and own[1].runs_a_tool)
            if is_likelier or (session.agent and session.agent.shares_servers):
                raise BeeOSError("it is unclear which chat this is for; a subagent cannot use it")
        if own is None:
            raise BeeOSError(_NO_TURN)
        return own


def _outcome(text: str, *, is_error: bool = False) -> Json:
    return {"content": [{"type": "text", "text": text}], "isError": is_error}


class Server:
    """Brings the pipes' requests to a toolbox. Unless it is started, sessions get no server."""

    def __init__(self) -> None:
        self._secret, self._port = secrets.token_hex(16), 0
        self._lock = threading.Lock()  # guards changes to the two below
        self._ticket: Path | None = None
        self._threads: list[threading.Thread] = []
        self._closed = threading.Event()

    def start(self, toolbox: Toolbox) -> None:
        try:
            listener = socket.create_server(("127.0.0.1", 0), backlog=MAX_REQUESTS)
        except OSError as error:
            raise BeeOSError(f"the agent's tools need a port on 127.0.0.1: {error}") from None
        self._port = listener.getsockname()[1]
        self._spawn(self._accept, listener, toolbox)

    def offer(self, place: Place) -> list[Json]:
        """A session's `mcpServers`."""
        if not self._port:
            return []
        python = ["-I", "-S", "-c", _START, os.path.dirname(os.path.abspath(_pipe.__file__))]
        start = [PIPE_COMMAND] if IS_FROZEN else python
        args = [*start, str(self._ticket_file()), place.name]
        return [{"name": "beeos", "command": sys.executable, "args": args, "env": []}]

    def close(self) -> None:
        """Call this once the harness has stopped, which ends every wait for Cloud."""
        self._closed.set()
        if self._ticket:
            self._ticket.unlink(missing_ok=True)
        deadline = time.monotonic() + 2
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _ticket_file(self) -> Path:
        with self._lock:
            if not (self._ticket and self._ticket.exists()):  # systems clean out old ones
                descriptor, name = tempfile.mkstemp(prefix="beeos-tools-")
                with open(descriptor, "w", encoding="utf-8") as file:
                    json.dump({"port": self._port, "secret": self._secret}, file)
                self._ticket = Path(name)
            return self._ticket

    def _spawn(self, work: Callable[..., None], *args: object) -> None:
        thread = threading.Thread(target=work, args=args, name="beeos-acp-mcp", daemon=True)
        with self._lock:
            thread.start()
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _accept(self, listener: socket.socket, toolbox: Toolbox) -> None:
        listener.settimeout(0.2)  # closing it would end no accept
        with listener:
            while not self._closed.is_set():
                try:
                    self._take(listener.accept()[0], toolbox)
                except socket.timeout:
                    continue
                except (OSError, RuntimeError):  # the system has no file or thread to spare
                    self._closed.wait(0.2)

    def _take(self, connection: socket.socket, toolbox: Toolbox) -> None:
        with contextlib.ExitStack() as refusing:
            refusing.enter_context(connection)
            if sum(each.is_alive() for each in self._threads) <= MAX_REQUESTS:
                self._spawn(self._serve, connection, toolbox)
                refusing.pop_all()

    def _serve(self, connection: socket.socket, toolbox: Toolbox) -> None:
        connection.settimeout(_SOCKET_TIMEOUT)
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as lines:
            if not secrets.compare_digest(lines.read(len(self._secret)), self._secret.encode()):
                return
            place = lines.readline(100).decode(errors="replace").strip()
            line = bytearray(lines.readline(MAX_LINE))
            if line.endswith(b"\n") and (request := message_in(line)) and "id" in request:
                connection.sendall(line_of({"id": request["id"], **toolbox.answer(place, request)}))
