import json
import logging
import queue
import shutil
import threading
import time

import pytest

from beeos import Key, Transport, backoff, lease, load_key
from beeos._net import http
from beeos.errors import ApiError, LeaseLost, StateError
from beeos.lease import _identity, _keeper
from support import PATIENCE, QUICK, TESTDATA, until

REGISTER, HEARTBEAT = "runtimeRegister", "runtimeHeartbeat"
short = pytest.mark.cloud(lease_ttl=2)


@pytest.fixture(autouse=True)
def quick_startup(monkeypatch):
    monkeypatch.setattr(backoff, "STARTUP", QUICK)


def hold(client):
    client.start()
    return client.wait(PATIENCE)


def saved(cloud):
    return json.loads((cloud.state_dir / _identity.FILE_NAME).read_text())


def changes(client):
    seen = queue.Queue()
    client.on_change(seen.put)
    return lambda: seen.get(timeout=PATIENCE)


@short
def test_heartbeats_rotate_the_credential_of_the_same_lease(leases):
    first = leases.current()
    until(lambda: leases.current().credential != first.credential)
    assert leases.current() == first and leases.current().expires_at > first.expires_at


def test_a_first_identity_is_saved_before_it_is_used(cloud, new_leases):
    on_disk = []
    cloud.inject(REGISTER, when=lambda request: on_disk.append(saved(cloud)))
    held = hold(new_leases())
    assert on_disk[0]["registrationId"] == held.registration_id
    assert (on_disk[0]["version"], held.journal_generation) == (1, "1")


@pytest.mark.parametrize("sample", ["vendor.json", "v1.json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_identity_is_continued(cloud, new_leases, sample, encoding):
    text = (TESTDATA / "identity" / sample).read_text().replace("\n", "\r\n")
    cloud.state_dir.mkdir()
    (cloud.state_dir / _identity.FILE_NAME).write_bytes(text.encode(encoding))
    held = hold(new_leases())
    assert (held.handler_identity, held.journal_generation) == ("host-a", "8")  # it is a copy
    assert held.journal_store_id == json.loads(text)["journalStoreId"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        ("{", "not valid JSON"),
        ("[]", "registrationId"),
        ('{"version": 2}', "version 2"),
        ('{"registrationId": "r"}', "handlerIdentity"),
    ],
)
def test_a_corrupt_identity_stops_the_start_and_is_left_alone(cloud, new_leases, text, cause):
    cloud.state_dir.mkdir()
    (cloud.state_dir / _identity.FILE_NAME).write_text(text)
    with pytest.raises(StateError, match=f"{cause}.*left untouched"):
        new_leases().start()
    assert (cloud.state_dir / _identity.FILE_NAME).read_text() == text and not cloud.requests()


def test_a_lone_client_continues_the_identity_of_a_harness(cloud, new_leases):
    harness = cloud.serve(print, state_dir=None)
    before = harness.lease.current()
    harness.stop()
    cloud.expire_lease()
    assert hold(new_leases(state_dir=None)).journal_store_id == before.journal_store_id


def test_a_restart_resumes_a_live_lease_and_rolls_past_an_expired_one(cloud, leases):
    first = leases.current()
    leases.stop()
    assert hold(leases) == first
    leases.stop()
    cloud.expire_lease()
    third = hold(leases)
    assert (third.journal_generation, third.journal_store_id) == ("2", first.journal_store_id)
    assert saved(cloud)["registrationId"] == third.registration_id != first.registration_id


@pytest.mark.parametrize("change", [{"methods": ["models/list"]}, {"handler_identity": "new"}])
def test_a_changed_offer_rolls_and_waits_for_its_predecessor(cloud, leases, new_leases, change):
    leases.stop()
    successor = new_leases(**change)
    successor.start()
    cloud.wait_until(lambda: [r.status for r in cloud.requests(REGISTER)].count(409) >= 3)
    cloud.expire_lease()
    assert successor.wait(PATIENCE).journal_generation == "2"


@pytest.mark.parametrize(
    ("hint", "generation"), [("expected=9", "9"), ("current=4", "5"), ("", "2")]
)
def test_a_generation_conflict_rolls_to_what_cloud_names(cloud, new_leases, hint, generation):
    cloud.inject(
        REGISTER, status=409, body=f"Journal generation must advance exactly once {hint}".encode()
    )
    assert hold(new_leases()).journal_generation == generation


def test_another_journal_store_is_fatal(cloud, leases, new_leases):
    leases.stop()
    shutil.rmtree(cloud.state_dir)
    with pytest.raises(ApiError, match="have the owner reset"):
        hold(new_leases())


@pytest.mark.parametrize(
    "fault",
    [
        {"status": 202, "body": {"status": "pending_activation", "retryAfterMs": 60}},
        {"status": 200, "body": {"status": "pending_activation"}},
        {"status": 200, "body": {"status": "fenced"}},
        {"status": 200, "body": b"<html>"},
        {"status": 403},
        {"status": 503},
        {"drop": True, "after_commit": True},
    ],
)
def test_the_same_registration_is_tried_again(cloud, new_leases, fault):
    cloud.inject(REGISTER, times=2, **fault)
    assert hold(new_leases()).runtime_epoch == "1"
    tries = cloud.requests(REGISTER)
    assert len(tries) == 3 and len({each.json["payloadHash"] for each in tries}) == 1


def test_a_lease_for_another_store_is_not_taken(cloud, new_leases, caplog):
    names = "instanceId leaseId journalStoreId leaseExpiresAt runtimeLeaseCredential"
    body = {"status": "active", "runtimeEpoch": 9, "journalGeneration": 1}
    cloud.inject(REGISTER, status=200, body={**body, **dict.fromkeys(names.split(), "x")})
    assert hold(new_leases()).runtime_epoch == "1"
    assert "another instance, store or generation" in caplog.text


@short
@pytest.mark.parametrize(("verb", "generation"), [("fence_lease", "1"), ("expire_lease", "2")])
def test_a_lost_lease_is_announced_and_replaced(cloud, new_leases, verb, generation):
    client = new_leases()
    next_change = changes(client)
    hold(client)
    getattr(cloud, verb)()
    first, gap, second = next_change(), next_change(), next_change()
    assert (first.runtime_epoch, gap, second.runtime_epoch) == ("1", None, "2")
    assert second.journal_generation == generation


@short
def test_a_fence_is_fatal_if_retrying_is_off(cloud, new_leases):
    client = new_leases(fenced_retry=None)
    hold(client)
    cloud.fence_lease()
    until(lambda: client._core.fatal)
    with pytest.raises(LeaseLost, match="fenced"):
        client.wait()


@pytest.mark.cloud(lease_ttl=4)
@pytest.mark.parametrize(
    "fault",
    [
        {"status": 429, "times": 3},
        {"status": 429, "headers": {"Retry-After": "600"}},
        {"status": 503, "times": 3},
        {"drop": True, "after_commit": True},
        {"delay": 600},
    ],
)
def test_failing_heartbeats_are_retried_in_time_to_keep_the_lease(cloud, leases, fault, caplog):
    first = leases.current()
    cloud.inject(HEARTBEAT, **fault)
    until(lambda: leases.current().credential != first.credential)
    assert leases.current() == first and "is lost" not in caplog.text


@pytest.mark.cloud(lease_ttl=4)
def test_retry_after_on_a_heartbeat_is_honoured(cloud, leases):
    cloud.inject(HEARTBEAT, status=429, headers={"Retry-After": "1"})
    refused, retried = cloud.wait_until(
        lambda: cloud.requests(HEARTBEAT)[1:] and cloud.requests(HEARTBEAT)
    )
    assert retried.at - refused.at >= 1


@short
@pytest.mark.parametrize("fault", [{"status": 403}, {"status": 503, "times": 1000}])
def test_a_refused_or_outlasted_heartbeat_loses_the_lease(cloud, leases, fault):
    next_change = changes(leases)
    cloud.inject(HEARTBEAT, **fault)
    until(lambda: next_change() is None)
    assert next_change() is not None


def test_a_lease_that_ran_out_during_suspend_is_not_used(leases, monkeypatch):
    monkeypatch.setattr(_keeper, "steady", lambda: http.steady() + 3600)
    with pytest.raises(LeaseLost):
        leases.current()


def test_a_lease_thread_that_outlasts_its_stop_leaves_no_thread(new_leases, gate, monkeypatch):
    monkeypatch.setattr(_keeper, "join", lambda *_: None)
    client, stopper, is_stuck = new_leases(), threading.current_thread(), threading.Event()

    def stick():
        if threading.current_thread() is not stopper:
            is_stuck.set()
            gate.wait(PATIENCE)

    client._core.watchers.append(stick)
    client.start()
    assert is_stuck.wait(PATIENCE)
    client.stop()
    gate.set()
    until(lambda: not [each for each in threading.enumerate() if each.name.startswith("beeos")])


def test_starvation_and_recovery_are_reported(cloud, new_leases):
    outage, seen = cloud.inject(REGISTER, status=503, times=10_000), queue.Queue()
    client = new_leases(starvation_after=0.1)
    client.on_starvation(lambda *report: seen.put(report))
    client.start()
    seconds, recovered = seen.get(timeout=PATIENCE)
    assert seconds >= 0.1 and not recovered
    outage.clear()
    assert seen.get(timeout=PATIENCE)[1] is True


@short
def test_a_blocked_listener_does_not_stop_heartbeats(cloud, new_leases, gate):
    client = new_leases()
    client.on_change(lambda held: gate.wait())
    hold(client)
    assert cloud.wait_until(lambda: len(cloud.requests(HEARTBEAT)) >= 2)


def test_a_signer_callback_signs_everything_and_may_fail(cloud):
    real, signed = load_key(cloud.key_file), []

    def hsm(message):
        signed.append(message)
        if len(signed) == 1:
            raise OSError("the HSM is busy")
        return real.sign(message)

    with Transport(key=Key(real.public_key, hsm), gateway_url=cloud.gateway_url) as transport:
        client = lease.Client(transport, instance_id=cloud.instance_id, state_dir=cloud.state_dir)
        with client:
            client.wait(PATIENCE)
    assert [message[:4] for message in signed] == [b"beeo", b"beeo", b"POST"]


@pytest.mark.parametrize("minutes", [-15, 15])
def test_a_wrong_clock_works_and_warns_once(cloud, minutes, caplog):
    cloud._world.clock_offset = minutes * 60
    cloud.serve(lambda prompt: "on time", grants="require")
    assert cloud.prompt("hi", deadline=30).wait().text == "on time"
    assert [r.name for r in caplog.records if r.levelno >= logging.WARNING] == ["beeos.clock"]


@short
def test_a_step_of_the_wall_clock_does_not_cost_the_lease(cloud, leases, monkeypatch):
    first, real = leases.current(), time.time
    monkeypatch.setattr(http, "time", type("Time", (), {"time": lambda: real() + 86_400}))
    seen = len(cloud.requests(HEARTBEAT))
    cloud.wait_until(lambda: [r.status for r in cloud.requests(HEARTBEAT)[seen:]].count(200) >= 2)
    assert leases.current() == first and len(cloud.requests(REGISTER)) == 1


def test_a_start_after_a_stop_that_timed_out_leaves_one_lease_thread(cloud, gate, monkeypatch):
    def slow(message):
        signing.set()
        return gate.wait() and real.sign(message)

    real, signing = load_key(cloud.key_file), threading.Event()
    with Transport(key=Key(real.public_key, slow), gateway_url=cloud.gateway_url) as transport:
        client = lease.Client(transport, instance_id=cloud.instance_id, state_dir=cloud.state_dir)
        client.start()
        assert signing.wait(PATIENCE)
        with monkeypatch.context() as patch:
            patch.setattr(_keeper, "join", lambda thread, timeout: None)
            client.stop()
        with client:
            gate.set()
            client.wait(PATIENCE)
            assert [thread.name for thread in threading.enumerate()].count("beeos-lease") == 1
    assert len(cloud.requests(REGISTER)) == 1


@pytest.mark.parametrize(
    ("source", "sent"),
    [
        (lambda: "failed", "failed"),
        (lambda: None, None),
        (lambda: "Connected", "unknown"),
        (lambda: ["connected"], "unknown"),
        (lambda: 1 / 0, "unknown"),
    ],
)
def test_a_connection_status_never_costs_a_heartbeat(cloud, new_leases, source, sent):
    leases = new_leases(connection_status=source)
    assert leases.register().credential != leases.heartbeat().credential
    assert cloud.requests("runtimeHeartbeat")[0].json.get("msConnectionStatus") == sent
