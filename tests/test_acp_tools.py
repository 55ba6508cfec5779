"""The MCP server that the runner offers an agent: `send_file`, and the connectors."""

import asyncio
import json
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

from harness_runner._acp import Tools, _files, _mcp, _talk
from support import (
    HAS_SANDBOX,
    PATIENCE,
    SANDBOX_IF_ANY,
    TEXT,
    command_line,
    needs,
    posix_only,
    until,
    with_library,
)
from test_acp import AGENT, ask, heard, kill, serve  # noqa: F401

# ruff: noqa: F811

SENT, MCP = "The file is sent.", "agentConnectorMcp"
NAMES = "!say([each['name'] for each in turn.mcp('tools/list')['result']['tools']])"
WAIT = "while not Path(%r).exists(): turn.cancelled.wait(0.01)\n"


def send(path):
    return f"!say(turn.tool('send_file', path={str(path)!r}))"


def report(title, **arguments):
    return f"!turn.update('tool_call', toolCallId='t', title={title!r}, rawInput={arguments})\n"


def files(cloud, row):
    parts = [part for part in row.get("parts", ()) if part["type"] == "file"]
    return {part["name"]: cloud.read_file(part["url"]) for part in parts}


@pytest.mark.parametrize(
    ("tools", "connectors", "names"),
    [
        (Tools.ASK, False, ["send_file"]),
        (Tools.ALLOW, True, ["send_file", "echo"]),
        (Tools.REFUSE, True, ["echo"]),
    ],
)
def test_each_tool_is_offered_only_with_its_flag(cloud, serve, ask, tools, connectors, names):
    serve(tools=tools, flags={"connectors": connectors})
    Path("a").touch()
    assert ask(NAMES).text == str(names)
    assert (ask(send("a")).text == SENT) == ("send_file" in names)
    assert (ask("!say(turn.tool('echo', a=1))").text == '{"a":1}') == connectors
    assert bool(cloud.requests(MCP)) == connectors


def test_by_default_there_is_no_server(serve, ask):
    serve()
    ask("hello")
    assert [each["mcpServers"] for each in heard("session/new")] == [[], []]


@pytest.mark.parametrize("way", ["resume", "load"])
def test_a_file_joins_the_reply_also_in_a_restored_session(cloud, serve, ask, way):
    serve(way, tools=True)
    Path("out").mkdir()
    Path("out", f"{TEXT}.csv").write_bytes(b"\0data")
    for path in (f"out/{TEXT}.csv", Path("out/../out", f"{TEXT}.csv").absolute()):
        done = ask(send(path))
        assert (done.text, files(cloud, done.reply)) == (SENT, {f"{TEXT}.csv": b"\0data"})
        kill()


def test_an_attachment_can_be_sent_back_by_its_own_conversation_alone(cloud, serve, ask):
    serve(tools=True)
    ask("keep", files={"a.txt": b"mine"})
    back = "!say(turn.tool('send_file', path=str(next(Path().glob('.beeos-att*/a.txt')))))\n"
    owner = cloud.prompt(back + WAIT % "go")
    cloud.wait_until(lambda: owner.text)
    assert "is hidden" in ask(back, conversation_id="other").text
    Path("go").touch()
    assert files(cloud, owner.wait().reply) == {"a.txt": b"mine"}


@posix_only("links and named pipes")
def test_what_may_not_be_sent_gets_a_clear_error(cloud, serve, ask, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(_files, "MAX_SENT", 1 << 20)
    outside = tmp_path_factory.mktemp("outside") / "secret"
    serve(tools=True)
    for path in (outside, Path(".env")):
        path.write_text("secret")
    Path("big").write_bytes(bytes((1 << 20) + 1))
    os.symlink(outside, "link"), os.symlink(outside.parent, "folder"), os.symlink("loop", "loop")
    os.symlink(cloud.key_file, "soft"), os.link(cloud.key_file, "hard"), os.mkfifo("pipe")
    for cause, paths in {
        "leads outside": [outside, os.path.relpath(outside), "link", "folder/secret"],
        "is hidden": [cloud.key_file, "soft", "hard", cloud.state_dir / "journal.sqlite3", ".env"],
        "too large; the limit is 1 MiB": ["big"],
        "not a plain file": ["pipe", "."],
        "cannot be read": ["missing", "loop", "a\0b"],
        "needs a path": [""],
    }.items():
        for path in paths:
            assert cause in ask(send(path)).text, path
    assert not cloud.requests("agentFilePresign")


@posix_only("links")
def test_a_link_that_is_swapped_in_after_the_check_is_not_followed(tmp_path, monkeypatch):
    def swap(*_):
        shutil.rmtree(tmp_path / "work/out")
        os.symlink(tmp_path, tmp_path / "work/out")

    (tmp_path / "work/out").mkdir(parents=True)
    (tmp_path / "secret").touch()
    monkeypatch.setattr(_files, "_lies_in", swap)
    with pytest.raises(_files.BeeOSError, match="cannot be read"):
        _files.open_to_send(_files.Place(tmp_path.resolve() / "work", "a"), "out/secret", [])


@pytest.mark.skipif(sys.platform != "linux", reason="/proc")
def test_an_agent_that_works_in_the_root_cannot_send_the_runners_environment(serve, ask):
    serve(tools=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_files.Places, "of", lambda *_: _files.Place(Path("/"), "a"))
        assert "is hidden" in ask(send("/proc/self/environ")).text


def test_with_workspaces_another_conversations_folder_is_outside(serve, ask):
    serve(tools=True, flags={"workspaces": "spaces"})
    ask("hello", conversation_id="other")
    (theirs,) = Path("spaces").glob("other-*")
    (theirs / "a").touch()
    assert "leads outside" in ask(send(theirs.absolute() / "a")).text


def test_where_sessions_share_a_server_the_file_goes_to_the_one_that_called(cloud, serve, ask):
    serve("one-server", tools=True)
    Path("a").write_text("for the first")
    ask("hello")
    newest = cloud.prompt("!say('busy')\n" + WAIT % "go", conversation_id="newest")
    cloud.wait_until(lambda: newest.text)
    done = ask(report("beeos_send_file", path="a") + send("a")[1:])
    assert files(cloud, done.reply) == {"a": b"for the first"}
    assert "unclear which chat" in ask(report("task") + send("a")[1:]).text
    Path("go").touch()
    assert not files(cloud, newest.wait().reply)


def test_a_shared_server_gives_a_call_after_a_stop_to_no_other_conversation(
    cloud, serve, monkeypatch
):
    monkeypatch.setattr(_talk, "CANCEL_TIMEOUT", PATIENCE)
    serve("one-server", tools=True)
    Path("a").touch()
    late = (
        report("Send File", path="a")[1:]
        + "Path('said').write_text(turn.tool('send_file', path='a'))"
    )
    stopped = cloud.prompt(f"!say('x'); turn.cancelled.wait()\n{late}")
    cloud.wait_until(lambda: stopped.text)
    newest = cloud.prompt("!say('busy')\n" + WAIT % "said", conversation_id="newest")
    cloud.wait_until(lambda: newest.text)
    cloud.press_stop(stopped)
    assert "only during a turn" in until(lambda: Path("said").exists() and Path("said").read_text())
    assert not files(cloud, newest.wait().reply)


def test_opencode_gets_one_server_for_a_folder_and_must_report_its_calls(cloud, serve, ask):
    serve("one-server", "opencode", tools=True)
    Path("a").touch()
    first = cloud.prompt(report("bash") + WAIT % "go")
    cloud.wait_until(lambda: first.reply.get("parts"))
    assert "unclear" in ask(report("task") + send("a")[1:], conversation_id="b").text
    assert ask(report("send_file", path="a") + send("a")[1:], conversation_id="b").text == SENT
    assert [len(each["mcpServers"]) for each in heard("session/new")] == [1, 1, 0]
    Path("go").touch()
    assert not files(cloud, first.wait().reply)


def test_a_call_that_awaits_its_answer_takes_and_blocks_no_other_conversations(cloud, serve, ask):
    serve(tools=Tools.ASK)
    Path("a").touch()
    ask(report("send_file", path="a") + "turn.permit('allow_once')")
    assert files(cloud, ask(send("a"), conversation_id="other").reply) == {"a": b""}
    assert len(cloud.messages()) == 2


def test_a_turn_that_has_called_a_connector_is_never_tried_again(cloud, serve, ask):
    serve("resume", "close", flags={"connectors": True})
    ask("a"), ask("!1/0"), ask("!turn.tool('echo'); 1/0")
    assert len(cloud.requests(MCP)) == 1


def test_after_its_turn_it_can_use_no_tool(cloud, serve, ask):
    serve(tools=Tools.ASK, flags={"connectors": True})
    ask("!turn.permit('allow_once')", conversation_id="other")
    Path("a").touch()
    late = "Path('said').write_text(turn.tool('send_file', path='a') + turn.tool('echo'))"
    stopped = cloud.prompt(f"!say('x'); turn.cancelled.wait(); {late}")
    cloud.wait_until(lambda: stopped.text)
    cloud.press_stop(stopped)
    said = until(lambda: Path("said").exists() and Path("said").read_text())
    assert said.count("only during a turn") == 2 and not cloud.requests(MCP)


def test_a_file_that_comes_while_a_question_is_open_is_a_message_of_its_own(cloud, serve, ask):
    serve(tools=Tools.ASK)
    Path("a").write_text("x")
    ask("!threading.Thread(target=turn.permit).start()\n" + WAIT % "go" + send("a")[1:] + "\n")
    Path("go").touch()
    cloud.wait_until(lambda: files(cloud, cloud.messages()[-1]) == {"a": b"x"})
    assert len(cloud.messages()) == 3


def test_a_connectors_errors_reach_the_agent_and_cost_it_no_other_tool(cloud, serve, ask):
    serve(tools=True, flags={"connectors": True})
    assert "no such tool" in ask("!say(turn.tool('other'))").text
    fault = cloud.inject(MCP, status=503, times=9)
    assert ask(NAMES).text == "['send_file']"
    assert "It failed" in ask("!say(turn.tool('echo'))").text and fault.hits == 2


def test_the_port_serves_nobody_who_lacks_the_private_file(serve, ask):
    serve(tools=True)
    ticket = Path(heard("session/new")[0]["mcpServers"][0]["args"][-2])
    assert os.name != "posix" or ticket.stat().st_mode & 0o777 == 0o600
    known = json.loads(ticket.read_text())
    assert known["secret"] not in json.dumps(heard())
    for secret, is_served in (("0" * 32, False), (known["secret"], True)):
        with socket.create_connection(("127.0.0.1", known["port"]), PATIENCE) as port:
            port.sendall(secret.encode() + b'a\n{"id":1,"method":"ping"}\n')
            assert bool(port.recv(100)) == is_served
    ticket.unlink()  # as a cleaner of old temporary files does
    assert ask(NAMES).text == "['send_file']"


def test_past_the_bound_a_request_is_refused(serve, ask, monkeypatch):
    serve(tools=True)
    monkeypatch.setattr(_mcp, "MAX_REQUESTS", 0)
    assert "runner is busy" in ask(send("a")).text


@pytest.mark.skipif(sys.version_info < (3, 10), reason="mcp needs Python 3.10")
@with_library("mcp")
def test_the_official_client_takes_it(serve):
    from mcp import Client, StdioServerParameters
    from mcp.client.stdio import stdio_client

    async def use(server):
        where = StdioServerParameters(command=server["command"], args=server["args"])
        async with Client(stdio_client(where), read_timeout_seconds=PATIENCE) as client:
            return await client.list_tools(), await client.call_tool("send_file", {"path": "a"})

    serve(tools=True, flags={"connectors": True})
    listed, called = asyncio.run(use(heard("session/new")[0]["mcpServers"][0]))
    assert [tool.name for tool in listed.tools] == ["send_file", "echo"] and called.is_error


@posix_only("bubblewrap")
def test_it_works_in_the_sandbox(cloud, spawn, ask, tmp_path, monkeypatch):
    needs(HAS_SANDBOX, "bubblewrap")
    monkeypatch.chdir(tmp_path)
    spawn("run", "--acp", command_line(*AGENT), "--allow-tools", "--acp-connectors")
    Path("a").write_text("x")
    assert files(cloud, ask(send("a")).reply) == {"a": b"x"}
    assert ask("!say(turn.tool('echo', a=1))").text == '{"a":1}'
    assert "is hidden" in ask(send(cloud.key_file)).text


@pytest.mark.parametrize("traits", [["image"], []])
def test_an_agent_that_takes_images_is_declared_so(cloud, spawn, traits):
    spawn("run", "--acp", command_line(*AGENT, *traits), "--agent-name", "Coder", *SANDBOX_IF_ANY)
    (agent,) = cloud.wait_until(lambda: cloud.agents, PATIENCE)
    flags = agent["capabilities"]
    assert (agent["name"], flags["streaming"], "image" in flags) == ("Coder", True, bool(traits))
