"""The connector route, in each way that MCP may answer, and with MCP's official client."""

import asyncio
import sys

import pytest

from beeos import gateway
from beeos.errors import LimitError, NetworkError, ProtocolError
from beeos.wire._agents import response_among
from support import PATIENCE, TEXT, with_library

MCP = "agentConnectorMcp"
PING = {"jsonrpc": "2.0", "id": 7, "method": "ping"}
NOTICE = {"jsonrpc": "2.0", "method": "notifications/initialized"}
STREAM = {"Content-Type": "text/event-stream; charset=utf-8"}


@pytest.fixture
def connectors(transport):
    return gateway.Client(transport).connectors


def test_a_notification_gets_an_empty_answer(cloud, connectors):
    assert connectors.call(NOTICE) is None
    with connectors.stream(NOTICE) as answer:
        assert (answer.status, list(answer)) == (202, [])


def test_so_it_does_in_every_kind_of_handler(cloud, harness):
    def notify(work):
        with work.gateway.connectors.stream(PING) as answer:
            return f"{work.gateway.connectors.call(NOTICE)} {answer.read()[:6].decode()}"

    harness.on_prompt(notify)
    harness.on_request(notify)
    cloud.serve(harness)
    asked = cloud.ask("hi")
    assert cloud.prompt("hi").wait().text == "None event:"
    assert cloud.wait_until(lambda: cloud.answers(asked))[0]["body"] == "None event:"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_call_finds_its_response_in_a_stream(cloud, connectors, line_end):
    events = [
        ": keep-alive\n",
        "id: 1\ndata:\n",
        'data: {"jsonrpc":"2.0","method":"notifications/progress"}\n',
        'data: {"jsonrpc":"2.0","id":7,"method":"ping"}\n',
        'event: message\ndata:{"jsonrpc":"2.0","id":7,\ndata: "result":{"text":"a\u2028b"}}\n',
    ]
    body = "\n".join([*events, ""]).replace("\n", line_end).encode()
    cloud.inject(MCP, status=200, headers=STREAM, body=body)
    assert connectors.call(PING) == {"jsonrpc": "2.0", "id": 7, "result": {"text": "a\u2028b"}}


@pytest.mark.parametrize("size", [1, 7, 99])
def test_the_response_is_given_before_the_stream_ends(size):
    def chunks():
        body = b': hi\r\n\r\ndata: {"id":7,\r\ndata: "result":1}\r\n\r\n'
        yield from (body[at : at + size] for at in range(0, len(body), size))
        pytest.fail("it waited for more")

    assert response_among(chunks(), 99) == {"id": 7, "result": 1}
    with pytest.raises(LimitError):
        response_among(chunks(), 20)


def test_a_stream_that_ends_with_no_response_is_an_error(cloud, connectors):
    cloud.inject(MCP, status=200, headers=STREAM, body=b": keep-alive\n\n")
    with pytest.raises(ProtocolError, match="no response"):
        connectors.call(PING)


def test_an_empty_answer_to_a_request_is_an_error(cloud, connectors):
    cloud.inject(MCP, status=202, body=b"")
    with pytest.raises(ProtocolError):
        connectors.call(PING)


def test_the_local_connector_has_no_other_tool(connectors):
    call = {**PING, "method": "tools/call", "params": {"name": "eco"}}
    assert connectors.call(call)["error"]["code"] == -32602


@pytest.mark.parametrize("way", ["call", "stream"])
def test_the_callers_headers_are_sent_and_no_key_makes_it_repeat(cloud, connectors, way):
    cloud.inject(MCP, drop=True, after_commit=True)
    with pytest.raises(NetworkError):
        getattr(connectors, way)(PING, headers={"Mcp-Session-Id": "s", "Idempotency-Key": "k"})
    assert [each.headers["mcp-session-id"] for each in cloud.requests(MCP)] == ["s"]


@pytest.mark.skipif(sys.version_info < (3, 10), reason="mcp needs Python 3.10")
@with_library("mcp")
@pytest.mark.parametrize("streamed", [True, False])
def test_the_official_client_lists_and_calls_a_tool(cloud, connectors, streamed):
    import httpx2
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    def forward(request):
        """The client cannot sign a request, so each of its own goes through our call."""
        if request.method != "POST":
            return httpx2.Response(405)
        headers = {name: value for name, value in request.headers.items() if name[:4] == "mcp-"}
        headers["Accept"] = request.headers["accept"] if streamed else "application/json"
        with connectors.stream(request.content, headers=headers) as answer:
            kind = {"Content-Type": answer.headers.get("Content-Type", "")}
            return httpx2.Response(answer.status, headers=kind, content=answer.read())

    async def use():
        async with httpx2.AsyncClient(transport=httpx2.MockTransport(forward)) as http:
            route = streamable_http_client(cloud.gateway_url, http_client=http)
            async with Client(route, read_timeout_seconds=PATIENCE) as client:
                return await client.list_tools(), await client.call_tool("echo", {"say": TEXT})

    listed, called = asyncio.run(use())
    assert [tool.name for tool in listed.tools] == ["echo"]
    assert called.content[0].text == f'{{"say":"{TEXT}"}}'
    assert {"initialize", NOTICE["method"]} <= {each.json["method"] for each in cloud.requests(MCP)}
