"""A user's object counts because it was given, whatever its truth value is."""

import io
import threading
from unittest import mock

import pytest
import requests

from beeos import Harness, Key, Transport, backoff, delivery, gateway, load_key
from beeos.errors import BeeOSError, Cancelled, NetworkError
from support import KEY, QUICK, TEXT, until


class Recorder:
    """A callable that is false, as an agent with an empty memory and a `__len__` is."""

    def __init__(self, answer=None):
        self.answer, self.calls = answer, []

    def __len__(self):
        return 0

    def __call__(self, *args):
        self.calls.append(args)
        return self.answer


def falsy(kind):
    return type(kind.__name__, (kind,), {"__bool__": lambda self: False})


def test_a_prompt_handler(cloud, harness):
    harness.on_prompt(Recorder(TEXT))
    cloud.serve(harness)
    assert cloud.prompt("hi").wait().text == TEXT


def test_a_key(cloud):
    settings = {**cloud.settings, "key_file": None, "key": falsy(Key)(KEY.public_key, KEY.sign)}
    assert Harness(**settings)._core.setup.transport._core.key is settings["key"]


def test_a_retrys_listener_and_its_stop_event():
    def fail():
        raise NetworkError("down", transient=True)

    heard, stop = Recorder(), falsy(threading.Event)()
    stop.set()
    with pytest.raises(Cancelled):
        backoff.retry(fail, backoff.BackoffPolicy(2, 1, 1, 1), on_retry=heard, stop=stop)
    assert len(heard.calls) == 1


def test_a_transports_session_and_its_listeners(cloud):
    session, usual, this_calls = falsy(requests.Session)(), Recorder(), Recorder()
    session.get_adapter = mock.Mock(wraps=session.get_adapter)
    options = {"session": session, "retry": QUICK, "on_retry": usual}
    with Transport(key=load_key(cloud.key_file), gateway_url=cloud.gateway_url, **options) as ours:
        for listener in (None, this_calls):
            cloud.inject("*", status=503, times=1)
            gateway.Client(ours).signed_request("GET", "/api/v1/agent/files", on_retry=listener)
    assert len(usual.calls) == len(this_calls.calls) == 1
    session.get_adapter.assert_called()


def test_a_transfers_progress(transport):
    up, down, files = Recorder(), Recorder(), gateway.Client(transport).files
    sent = files.upload(b"abc", file_name="a.txt", progress=up)
    files.download(sent["fileId"], io.BytesIO(), progress=down)
    assert up.calls[-1] == down.calls[-1] == (3, 3)


def test_a_leases_status_and_a_consumers_listener(cloud, transport, new_leases):
    status, errors = Recorder("connected"), Recorder()
    leases = new_leases(methods=["session/prompt"], connection_status=status)
    with leases, delivery.Consumer(transport, leases, lambda *_: 1 / 0, on_error=errors):
        cloud.prompt("hi")
        until(lambda: errors.calls and status.calls)
    assert isinstance(errors.calls[0][0], ZeroDivisionError)


def test_falsy_callables_are_called(cloud, transport, leases):
    on_error, on_retry = Recorder(), Recorder()
    with delivery.Consumer(transport, leases, lambda *_: 1 / 0, on_error=on_error):
        cloud.prompt("hi")
        until(lambda: on_error.calls)
    twice = backoff.BackoffPolicy(2, 0, 0, 1)
    with pytest.raises(ZeroDivisionError):
        backoff.retry(lambda: 1 / 0, twice, retryable=lambda error: True, on_retry=on_retry)
    assert len(on_retry.calls) == 1


def test_a_falsy_on_retry_of_the_transport_is_called(cloud, leases):
    on_retry, key = Recorder(), load_key(cloud.key_file)
    urls = {"gateway_url": cloud.gateway_url, "message_url": cloud.message_url}
    cloud.inject("runtimeOperationHistoryGet", status=503, times=2)
    twice = backoff.BackoffPolicy(2, 0, 0, 1)
    transport = Transport(key=key, **urls, retry=twice, on_retry=on_retry)
    with transport, pytest.raises(BeeOSError):
        delivery.Client(transport, leases).history("op")
    assert len(on_retry.calls) == 1
