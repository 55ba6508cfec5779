"""Addressing one of several agents, and asking another one."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from beeos import BeeOSError, Harness, gateway
from beeos.errors import Cancelled, ConfigError, NetworkError, ProtocolError
from beeos_localcloud import _cloud
from support import PATIENCE, runner, until


@pytest.fixture
def serve(cloud):
    def start(on_prompt=str, on_request=str, **settings):
        harness = Harness(**cloud.settings, agents=[{"name": name} for name in "ABC"], **settings)
        harness.on_prompt(on_prompt)
        harness.on_request(on_request)
        harness.on("models/list")(lambda call: [call.agent.id, call.agent.name])
        cloud.serve(harness).realtime.wait(PATIENCE)
        return harness

    return start


@pytest.fixture
def client(transport):
    return gateway.Client(transport)


def declare(client, *names):
    client.agents.sync({"agents": [{"name": name} for name in names]})


def name_of(work):
    return str(work.agent.name)


def answer_to(cloud, asked):
    return cloud.wait_until(lambda: cloud.answers(asked))[0]["body"]


def said(*texts):
    return {"parts": [{"kind": "text", "text": text} for text in texts]}


def reply_with(cloud, result):
    cloud.inject("a2aJsonRpc", status=200, body={"jsonrpc": "2.0", "id": "1", "result": result})


def test_each_kind_of_work_knows_its_agent_which_is_looked_up_once(cloud, serve):
    serve(name_of, name_of)
    assert cloud.prompt("hi", agent="B").wait().text == "B"
    assert answer_to(cloud, cloud.ask("hi", agent="B")) == "B"
    assert cloud.call("models/list", agent="B").wait().result == [cloud.find_agent("B"), "B"]
    assert len(cloud.requests("agentGet")) == 1
    assert cloud.prompt("hi").wait().text == answer_to(cloud, cloud.ask("hi")) == "A"


def test_the_agent_is_none_where_cloud_does_not_tell(cloud, serve, client):
    serve(name_of, name_of)
    assert cloud.call("models/list").wait().result == [None, None]
    cloud.inject("agentGet", status=404, code="not_found")
    assert cloud.call("models/list", agent="C").wait().result == [cloud.find_agent("C"), None]
    declare(client)
    assert cloud.prompt("hi").wait().text == answer_to(cloud, cloud.ask("hi")) == "None"
    assert len(cloud.requests("agentGet")) == 1


def test_a_deactivated_agent_is_never_addressed(cloud, client, leases, monkeypatch):
    monkeypatch.setattr(_cloud, "DECLARATION_COMES_WITHIN", 0)
    declare(client, "A", "B")
    old = cloud.agent_id
    declare(client, "C", "B")
    assert cloud.prompt("hi").params["platformAgentId"] == cloud.find_agent("C")
    assert client.a2a.rpc(old, "message/send", {})["status"] == 404
    for send in (cloud.prompt, cloud.call, cloud.ask):
        for name in ("A", "b"):
            with pytest.raises(ValueError, match="the agents are: 'B', 'C'"):
                send("hi", agent=name)


def test_a_declaration_on_its_way_is_waited_for(cloud, client, leases):
    cloud.inject("agentSync", delay=0.1)
    with ThreadPoolExecutor() as pool:
        pool.submit(declare, client, "A", "B")
        assert cloud.prompt("hi", agent="B").params["platformAgentId"] == cloud.find_agent("B")


def test_serve_waits_for_the_declaration(cloud):
    cloud.inject("agentSync", delay=0.2)
    cloud.serve(name_of, agent_name="Clerk", realtime=False)
    assert cloud.prompt("hi").wait().text == "Clerk"


def test_chat_talks_to_the_named_agent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bot.py").write_text(
        "from beeos import Harness\n"
        "harness = Harness.from_env(agents=[{'name': 'A'}, {'name': 'B'}])\n"
        "harness.on_prompt(lambda prompt: prompt.agent.name)\n"
    )
    assert runner("chat", "bot.py:harness", "--agent", "B", input="hi").stdout == "B\n"
    done = runner("chat", "bot.py:harness", "--agent", "Z", input="hi")
    assert done.returncode == 2 and "the agents are: 'A', 'B'" in done.stderr


def test_a_chain_of_agents_needs_only_one_worker(cloud, serve):
    def pass_on(work):
        following = {"A": "B", "B": "C"}.get(work.agent.name)
        rest = work.gateway.a2a.ask(following, work.text) if following else work.text
        return work.agent.name + rest

    serve(pass_on, pass_on, workers=1)
    prompts = [cloud.prompt(str(n), conversation_id=f"c{n}") for n in range(8)]
    assert [each.wait().text for each in prompts] == [f"ABC{n}" for n in range(8)]


def test_a_handler_that_asks_from_a_thread_of_its_own_steps_aside(cloud, serve):
    def ask(prompt):
        with ThreadPoolExecutor() as pool:
            return pool.submit(prompt.gateway.a2a.ask, "B", "hi").result()

    serve(ask, name_of, workers=1)
    assert cloud.prompt("hi").wait().text == "B"


@pytest.mark.cloud(a2a_version="0.3")
def test_a_task_has_both_shapes(serve):
    a2a = serve(on_request=lambda request: request.text.upper()).gateway.a2a
    (agent,) = a2a.discover("B")["agents"]
    task = a2a.rpc(agent["id"], "message/send", {"message": said("hi")})["rpc"]["result"]
    assert task["status"]["state"] == task["state"] == "submitted"
    until(lambda: a2a.get_task(task["id"])["status"]["state"] == "completed")
    task = a2a.get_task(task["id"])
    assert task["artifacts"][0]["parts"] == said("HI")["parts"]
    assert (task["state"], task["result"]) == ("completed", "HI")


@pytest.mark.parametrize(
    ("kind", "content", "code"),
    [
        ("agent_reply_error", {"error": "not today"}, "task_failed"),
        ("agent_reply", {"error": "not today"}, "task_failed"),
        ("agent.refuse", {"reason": "policy", "message": "not today"}, "task_rejected"),
    ],
)
def test_only_an_answer_or_a_failure_row_ends_a_task(serve, kind, content, code):
    def refuse(request):
        for row in (("agent_reasoning", {"text": "hm"}), (kind, content)):
            harness.chat.send_v2(request.conversation_id, row[1], type=row[0], reply_to=request.id)

    harness = serve(on_request=refuse)
    with pytest.raises(BeeOSError, match="not today") as caught:
        harness.gateway.a2a.ask("B", "hi")
    assert caught.value.code == code


@pytest.mark.parametrize(
    "result",
    [
        {"id": "t", "status": {"state": "completed"}, "artifacts": [said("ye", "s")]},
        {"id": "t", "status": {"state": "completed", "message": said("yes")}},
        {"id": "t", "state": "completed", "result": "yes"},
        {"kind": "message", **said("yes")},
    ],
)
def test_ask_reads_each_shape_of_answer(cloud, client, result):
    reply_with(cloud, result)
    assert client.a2a.ask("local", "hi") == "yes"


@pytest.mark.parametrize(
    ("state", "code"), [("canceled", "task_cancelled"), ("input-required", "task_needs_input")]
)
def test_ask_does_not_wait_for_a_task_that_cannot_go_on(cloud, client, state, code):
    reply_with(cloud, {"id": "t", "status": {"state": state}})
    with pytest.raises(BeeOSError, match=state) as caught:
        client.a2a.ask("local", "hi")
    assert caught.value.code == code


def test_ask_refuses_what_it_cannot_use(cloud, client):
    with pytest.raises(BeeOSError, match="no agent is named exactly 'loc'"):
        client.a2a.ask("loc", "hi")
    with pytest.raises(ConfigError, match="timeout"):
        client.a2a.ask("local", "hi", timeout=0)
    assert not cloud.requests("a2aJsonRpc")
    reply_with(cloud, {"id": "t"})
    with pytest.raises(ProtocolError):
        client.a2a.ask("local", "hi")


@pytest.mark.parametrize("slow", [None, "a2aDiscover", "a2aJsonRpc", "a2aTaskGet"])
def test_the_timeout_covers_every_step(cloud, client, slow):
    if slow:
        cloud.inject(slow, delay=3600)
    with pytest.raises(BeeOSError, match=r"within 0\.2 s") as caught:
        client.a2a.ask("local", "hi", timeout=0.2)
    assert caught.value.code == "timeout"


def test_ask_repeats_its_reads_but_never_the_message(cloud, serve):
    a2a = serve(on_request=name_of).gateway.a2a
    for read in ("a2aDiscover", "a2aTaskGet"):
        cloud.inject(read, status=503, times=2)
        cloud.inject(read, drop=True)
    assert a2a.ask("C", "hi") == "C"
    cloud.inject("a2aJsonRpc", drop=True, after_commit=True)
    with pytest.raises(NetworkError):
        a2a.ask("C", "hi")
    assert len(cloud.requests("a2aJsonRpc")) == 2


@pytest.mark.parametrize("own_client", [True, False])
def test_a_cancel_ends_the_wait(cloud, serve, gate, own_client):
    ended = threading.Event()

    def ask(prompt):
        try:
            (prompt if own_client else harness).gateway.a2a.ask("B", "hi", timeout=3600)
        except Cancelled:
            ended.set()

    harness = serve(ask, lambda request: str(gate.wait()))
    prompt = cloud.prompt("hi")
    cloud.wait_until(lambda: cloud.requests("a2aTaskGet"))
    cloud.cancel(prompt)
    assert ended.wait(PATIENCE)
    gate.set()


@pytest.mark.parametrize("name", [None, "Clerk"])
def test_a_start_that_declares_no_agent_says_so_and_declares_none(cloud, caplog, name):
    harness = Harness(**cloud.settings, agent_name=name)
    harness.on_prompt(lambda prompt: "here")
    with harness:
        until(lambda: not harness.stats()["missing"]["agents"])
        cloud.prompt("hi").wait()
    assert ("--agent-name" in caplog.text, bool(cloud.agents)) == (not name, bool(name))
