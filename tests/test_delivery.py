import queue
import threading

import pytest
import responses

from beeos import Transport, delivery
from beeos.errors import ApiError, BeeOSError, LeaseLost, ProtocolError
from support import ACK, KEY, PATIENCE, READ, RENEW, FixedLease, until

BASE = "https://message.example/api/v1/runtime"
PERSISTED = {"status": "persisted", "message": {"id": "m"}}


@pytest.fixture
def mocked():
    urls = {"gateway_url": "https://gateway.example", "message_url": "https://message.example"}
    with responses.RequestsMock() as mock, Transport(key=KEY, retry=None, **urls) as transport:
        yield mock, delivery.Client(transport, FixedLease())


@pytest.fixture
def consume(transport, leases, stack):
    return lambda handler, **options: stack.enter_context(
        delivery.Consumer(transport, leases, handler, **options)
    )


@pytest.mark.parametrize(
    ("answer", "history", "outcome"),
    [
        ({"json": {**PERSISTED, "disposition": "created"}}, None, "created"),
        ({"json": {**PERSISTED, "disposition": "reused"}}, None, "duplicate"),
        ({"status": 503}, {"json": {"terminal": True}}, "reconciled"),
        ({"body": ConnectionError()}, {"json": {"terminalSource": "final_message"}}, "reconciled"),
        ({"status": 409, "json": {"code": "OUTCOME_UNKNOWN"}}, {"json": {}}, "outcome_unknown"),
        ({"status": 504}, {"status": 404}, "outcome_unknown"),
        ({"status": 502}, {"status": 500}, "outcome_unknown"),
    ],
)
def test_the_four_outcomes_of_an_append(mocked, answer, history, outcome):
    mock, client = mocked
    appended = mock.post(f"{BASE}/operations/op/messages", **answer)
    if history:
        mock.get(f"{BASE}/operations/op/history", **history)
    assert client.append("op", "t", {})["outcome"] == outcome and appended.call_count == 1


def test_a_refused_append_raises(mocked):
    mock, client = mocked
    mock.post(f"{BASE}/operations/op/messages", status=422)
    with pytest.raises(ApiError, match="422"):
        client.append("op", "t", {})


@pytest.mark.parametrize(("status", "said"), [(404, "not_found"), (410, "expired")])
def test_missing_history(mocked, status, said):
    mock, client = mocked
    mock.get(f"{BASE}/operations/op/history", status=status)
    assert client.history("op") == {"status": said}


def test_each_delivery_is_judged_alone(mocked):
    mock, client = mocked
    items = [None, {"deliveryId": 7}, {"deliveryId": "good"}]
    mock.post(f"{BASE}/deliveries/read", json={"status": "deliveries", "deliveries": items})
    assert [each["deliveryId"] for each in client.read()] == ["good"]


def test_an_ack_of_other_ids_is_an_error(mocked):
    mock, client = mocked
    mock.post(f"{BASE}/deliveries/ack", json={"status": "acknowledged", "deliveryIds": ["a"]})
    with pytest.raises(ProtocolError):
        client.ack(["a", "b"])


@pytest.mark.cloud(redelivery_after=0.3)
def test_a_delivery_comes_back_until_its_handler_returns(cloud, consume):
    seen, errors = [], queue.Queue()

    def handle(item, context):
        seen.append(item["redelivered"])
        if len(seen) == 1:
            raise RuntimeError("not yet")

    consume(handle, renew_interval=0.05, on_error=errors.put)
    operation = cloud.call("models/list")
    cloud.wait_until(lambda: operation.acknowledged)
    assert seen == [False, True] and str(errors.get(timeout=PATIENCE)) == "not yet"


def test_intake_is_bounded_renewed_whole_and_acknowledged_in_batches(cloud, consume, gate):
    operations = [cloud.call("models/list") for _ in range(100)]
    consume(lambda *_: gate.wait(), workers=2, read_count=10, renew_interval=0.02)
    cloud.wait_until(
        lambda: [len(r.json["deliveryIds"]) for r in cloud.requests(RENEW)].count(12) > 3
    )
    assert len(cloud._operations.claimed) == 12
    gate.set()
    cloud.wait_until(lambda: all(operation.acknowledged for operation in operations))
    assert len(cloud.requests(ACK)) < 100


def test_a_lost_lease_cancels_the_handler_and_blocks_its_client(cloud, consume):
    started, blocked = threading.Event(), queue.Queue()

    def handle(item, context):
        if not item["redelivered"]:
            started.set()
            context.cancelled.wait(PATIENCE)
            cloud.wait_until(lambda: cloud.epoch == 2)
            with pytest.raises(LeaseLost) as refusal:
                context.client.append("op", "t", {})
            blocked.put(refusal.value)

    consume(handle)
    cloud.call("models/list")
    assert started.wait(PATIENCE)
    cloud.fence_lease()
    assert isinstance(blocked.get(timeout=PATIENCE), BeeOSError)


def test_an_empty_poll_is_followed_at_once_unless_it_came_back_early(cloud, consume):
    consume(print, block=0.15, idle_delay=3600)
    cloud.wait_until(lambda: len(cloud.requests(READ)) >= 3)
    empty = {"status": "deliveries", "deliveries": []}
    early = cloud.inject(READ, status=200, body=empty, times=10**6)  # some may be slow to come

    def has_paused():
        reads = early.hits
        try:
            cloud.wait_until(lambda: early.hits > reads, 0.3)
        except TimeoutError:
            return reads > 0
        return False

    until(has_paused)


def test_failed_reads_and_acks_are_reported_and_tried_again(cloud, consume):
    errors = queue.Queue()
    cloud.inject(READ, status=500)
    cloud.inject(ACK, status=503)
    operation = cloud.call("models/list")
    consume(lambda *_: None, on_error=errors.put)
    cloud.wait_until(lambda: operation.acknowledged)
    assert [errors.get(timeout=PATIENCE).status for _ in "12"] == [500, 503]


def test_a_handler_that_stops_its_consumer_is_still_acknowledged(cloud, consume):
    consumer = consume(lambda *_: consumer.stop())
    operation = cloud.call("models/list")
    assert cloud.wait_until(lambda: operation.acknowledged)
