"""A declared agent, Stop, conversations by context, requests from agents, and smaller shapes."""

import io
import math
import queue

import pytest

from beeos import Harness, OperationError, backoff, chat, gateway
from beeos.errors import ApiError, ConfigError, ProtocolError, ReplyClosed
from support import CAT, PATIENCE, QUICK, golden, posix_only, runner, until

SYNC, TOKEN, LIST = "agentSync", "runtimeRealtimeTokenCreate", "runtimeConversationMessagesList"


def waiting(prompt):
    yield "so far"
    prompt.cancelled.wait(PATIENCE * (prompt.text == "wait"))


def running(cloud):
    prompt = cloud.prompt("wait")
    cloud.wait_until(lambda: prompt.text)
    return prompt


def test_no_agent_is_declared_unasked(cloud):
    cloud.serve(waiting)
    assert cloud.prompt("hi").wait() and not cloud.requests(SYNC)


def test_exactly_the_named_agent_is_declared_once_the_lease_is_active(cloud):
    harness = Harness(**cloud.settings, agent_name=" Clerk ")
    harness.on_prompt(print)
    harness.on("models/list")(print)
    cloud.proxy_page(SYNC, 404, when=lambda request: cloud.epoch)
    cloud.serve(harness)
    golden("agent_sync.json", {"agents": cloud.wait_until(lambda: cloud.agents)})


@pytest.mark.cloud(lease_ttl=8)
def test_each_new_lease_gets_one_declaration_made_for_it(cloud):
    def body(lease):
        return {"agents": [{"name": "Clerk"}], "runtimeEpoch": lease.runtime_epoch}

    harness = cloud.serve(print, agent_sync=body)
    outage = cloud.outage(SYNC)
    cloud.fence_lease()
    cloud.wait_until(lambda: outage.hits)
    assert harness.stats()["missing"]["agents"] and cloud.agents == []
    outage.clear()
    until(lambda: not harness.stats()["missing"]["agents"])
    beats = len(cloud.requests("runtimeHeartbeat"))
    cloud.wait_until(lambda: len(cloud.requests("runtimeHeartbeat")) > beats + 1)
    taken = [each.json["runtimeEpoch"] for each in cloud.requests(SYNC) if each.status == 200]
    assert taken == ["1", "2"] and cloud.agents == [{"name": "Clerk"}]


def test_a_body_that_cannot_be_made_is_logged_and_asked_for_again(cloud, caplog):
    bodies = iter([lambda: 1 / 0, lambda: None, lambda: {"agents": [{"name": "Clerk"}]}])
    cloud.serve(print, agent_sync=lambda lease: next(bodies)())
    assert cloud.wait_until(lambda: cloud.agents) and len(cloud.requests(SYNC)) == 1
    assert "lambda: 1 / 0" in caplog.text and "must give a dict, not NoneType" in caplog.text


def test_the_local_cloud_takes_a_sync_only_under_the_live_lease(cloud, transport, new_leases):
    sync = gateway.Client(transport).agents.sync
    with pytest.raises(ApiError, match="lease_mismatch"):
        sync({"agents": []})
    new_leases().register()
    with pytest.raises(ApiError, match="lease_mismatch"):
        sync({"agents": [], "runtimeEpoch": "2"})
    assert sync({"agents": [], "runtimeEpoch": "1"})["deactivated"] == 1


def test_more_fields_several_agents_or_the_whole_body(cloud):
    agents = [{"capabilities": {"image": True}}, {"name": "Two", "homepage": "h"}]
    cloud.serve(print, agent_name="One", agents=agents).lease.wait()
    one, two = cloud.wait_until(lambda: cloud.agents)
    assert (one["name"], two["homepage"]) == ("One", "h")
    assert one["capabilities"]["image"] and one["capabilities"]["streaming"]
    for wrong in ({"agents": [{}]}, {"agents": ["x"]}, {"agent_name": "x", "agent_sync": {}}):
        with pytest.raises(ConfigError, match="agent"):
            Harness(**cloud.settings, **wrong)


def test_a_list_is_no_whole_body(cloud):
    with pytest.raises(ConfigError, match="as a dict"):
        Harness(**cloud.settings, agent_sync=[{"name": "Clerk"}])


def test_a_refused_sync_is_logged_with_clouds_answer_and_stops_nothing(cloud, caplog):
    cloud.serve(waiting, agent_sync={"their": "shape"})
    until(lambda: "agents must be a list" in caplog.text)
    assert cloud.requests(SYNC)[0].json == {"their": "shape"}
    assert cloud.prompt("hi").wait().outcome == "succeeded"


def test_stop_works_with_default_settings(cloud):
    cloud.serve(waiting)
    prompt = running(cloud)
    cloud.press_stop(prompt)
    assert (prompt.wait().outcome, prompt.reply["state"]) == ("cancelled", "cancelled")


def test_an_explicit_off_wins(cloud, spawn):
    spawn("run", "--exec", CAT, "--no-realtime")
    assert cloud.prompt("hi").wait() and not cloud.requests(TOKEN)


@pytest.mark.cloud(lease_ttl=2)
def test_with_no_socket_prompts_go_on_and_the_log_says_so_once(cloud, harness, caplog):
    refusal = cloud.inject(TOKEN, status=404, times=math.inf)
    harness.realtime._core._reconnect = QUICK
    harness.on_prompt(waiting)
    cloud.serve(harness)
    (beat, *_) = cloud.wait_until(lambda: refusal.hits > 5 and cloud.requests("runtimeHeartbeat"))
    assert cloud.prompt("hi").wait().outcome == "succeeded" and harness.stats()["ready"]
    assert caplog.text.count("realtime socket") == 1 and "msConnectionStatus" not in beat.json


@pytest.mark.parametrize("spelling", ["targetMessageId", "target_message_id", None])
def test_a_cancel_finds_its_conversation_by_context(cloud, spelling):
    cloud.serve(waiting)
    prompt = running(cloud)
    params = {spelling: prompt.params["taskRequestMessageId"]} if spelling else {}
    assert cloud.call("session/cancel", params, conversation_id="other").wait().result == {
        "cancelled": False
    }
    cancel = cloud.call("session/cancel", params, conversation_id=cloud.conversation_id)
    assert (cancel.wait().result, prompt.wait().outcome) == ({"cancelled": True}, "cancelled")


@pytest.mark.parametrize(("returned", "cleared"), [(None, True), (True, True), (False, False)])
def test_a_clear_by_context_and_the_results_of_clear_and_cancel(cloud, harness, returned, cleared):
    harness.on("session/clear")(lambda call: returned)
    harness.on("session/cancel")(lambda call: None)
    cloud.serve(harness)
    assert cloud.call("session/clear", conversation_id="c").wait().result == {"cleared": cleared}
    assert harness.chat.history("c")["history_generation"] == str(int(cleared))
    assert cloud.call("session/cancel").wait().result == {"cancelled": False}


def test_a_request_is_answered_once_and_a_prompts_own_row_never(cloud, harness):
    seen = queue.Queue()
    harness.on_prompt(lambda prompt: "the handler's")
    harness.on_message(lambda message: seen.put(harness.chat.request(message)))
    cloud.serve(harness)
    assert cloud.prompt("hi").wait() and seen.get(timeout=PATIENCE) is None
    row = cloud.ask("ping")
    request = seen.get(timeout=PATIENCE)
    assert (request.text, request.sender, cloud.answers(row)) == ("ping", "agent:other", [])
    assert request.answer("pong") and request.fail("again") is None
    (answer,) = cloud.answers(row)
    assert (answer["content"], answer["sender"]) == ({"text": "pong"}, cloud.instance_id)
    assert harness.chat.request(row) is None and harness.chat.request(answer) is None


def test_only_clouds_codes_and_counts_go_on_the_wire(cloud, harness):
    @harness.on("cron/run")
    def run(call):
        call.progress("", -1, math.nan)
        raise OperationError("OUT_OF_PAPER", "tray 2")

    cloud.serve(harness)
    call = cloud.call("cron/run").wait()
    assert call.messages[1]["payload"] == {"phase": "working"}
    error = call.response["error"]
    assert (error["code"], error["message"]) == ("RUNTIME_EXECUTION_FAILED", "OUT_OF_PAPER: tray 2")
    payload = {**call.response, "error": {**error, "code": "OUT_OF_PAPER"}}
    with pytest.raises(ApiError, match="unknown code"):
        harness.delivery.append(
            call.id, "runtime_rpc_response", payload, grant=call._ledger.grants[0]
        )


def test_each_call_says_what_it_accepts(cloud, transport):
    client = gateway.Client(transport)
    client.files.download(cloud.add_file(b"x", "x"), io.BytesIO())
    client.connectors.stream({"jsonrpc": "2.0", "method": "tools/list"}).close()
    cloud.add_resource("skill", "r", b"bytes")
    client.operation(cloud.call("cron/run").id).redeem("skill", "r", {})
    accepted = [request.headers["accept"] for request in cloud.requests()]
    assert accepted == ["application/json", "*/*", "application/json, text/event-stream", "*/*"]


@pytest.fixture
def client(cloud, transport, leases):
    client = chat.Client(transport, leases)
    for number in range(5):
        client.send(cloud.conversation_id, str(number))
    return client


@pytest.mark.cloud(newest_first=True)
def test_history_is_oldest_first_within_the_limit_whatever_clouds_order(cloud, client):
    assert [row["body"] for row in client.messages(cloud.conversation_id, page_size=2)] == [
        *"01234"
    ]
    assert [len(client.history(cloud.conversation_id, limit=n)["messages"]) for n in (0, 500)] == [
        1,
        5,
    ]


def test_a_clear_between_pages_starts_the_reading_again_once(cloud, client):
    def clear(request):
        if "cursor" in request.query and len(clears) < allowed:
            clears.append(conversation.fields.update(history_generation=len(clears) + 1))
            for message in list(conversation.messages.values())[1:]:
                message.fields["history_generation"] = conversation.generation

    conversation, clears, allowed = cloud._chat.conversation(cloud.conversation_id), [], 1
    cloud.inject(LIST, when=clear)
    assert [row["body"] for row in client.messages(cloud.conversation_id, page_size=2)] == [*"1234"]
    allowed = 3
    with pytest.raises(ProtocolError, match="being cleared"):
        list(client.messages(cloud.conversation_id, page_size=2))


@pytest.mark.parametrize("state", [{"state": ""}, {}])
def test_a_row_with_no_state_is_finished_and_its_content_may_be_null(cloud, client, state):
    row = {"id": "m", "content": None, "parts": None, "body": "done", **state}
    cloud.inject("runtimeConversationMessageGet", status=200, body=row)
    with pytest.raises(ReplyClosed):
        client.reply(cloud.conversation_id, "m").write("more")


def test_agents_and_models_are_copied_when_they_are_handed_over(cloud):
    agent, model = {"name": "Clerk", "skills": []}, {"id": "small", "tags": []}
    harness = Harness(**cloud.settings, agents=[agent])
    harness.offer_models([model])
    agent["skills"].append(object())
    model["tags"].append(object())
    cloud.serve(harness)
    assert cloud.wait_until(lambda: cloud.agents)[0]["skills"] == []
    assert cloud.call("models/list").wait().result["models"][0]["tags"] == []


@posix_only("relay")
def test_a_sync_is_tried_until_it_passes_and_is_missing_until_then(cloud, monkeypatch, caplog):
    monkeypatch.setattr(backoff, "RECONNECT", QUICK)
    harness = Harness(**cloud.settings, agent_name="Clerk", relay=True)
    for method in ("cron/run", "skills/list", "session/set_model"):
        harness.on(method)(print)
    database = harness.needs("database")
    refusal = cloud.inject(SYNC, status=403, times=10_000)
    cloud.serve(harness)
    until(lambda: refusal.hits > 20)
    assert "missing: agents, database" in runner("status", "--state-dir", cloud.state_dir).stdout
    refusal.clear()
    database.set()
    until(lambda: not any(harness.stats()["missing"].values()))
    flags = {name for name, able in cloud.agents[0]["capabilities"].items() if able}
    assert flags == {"cron", "skillsList", "modelsSet"}
    assert caplog.text.count("not declared yet") == 1
