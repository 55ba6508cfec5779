import contextlib
import os
import signal
import subprocess
import threading

import pytest

from beeos import Harness, Transport, lease, load_key
from beeos.harness import _settings
from beeos.lease import _identity
from beeos_localcloud._testbed import Testbed
from support import IS_POSIX, PATIENCE, QUICK, RUNNER, SOURCES, session, until

pytest_plugins = ["beeos_localcloud.plugin", "pytester"]
SETTINGS = ("BEEOS_", "BRIDGE_", "AGENT_GATEWAY", "OPENCODE_", "INITIAL_AGENT_MODE")

# Under nohup or `&`, the processes that the tests signal would inherit "ignore".
for number in (signal.SIGHUP, signal.SIGINT) if IS_POSIX else ():
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch, tmp_path):
    """No setting leaks into a test, and no thread out of one."""
    for name in list(os.environ):
        if name.startswith(SETTINGS) or name.lower().endswith("proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setattr(_settings, "DEFAULT_KEY_FILE", str(tmp_path / "no-key.json"))
    for name in _identity._CONTAINER_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(_identity, "_CONTAINER_FILES", ())
    yield
    until(lambda: not [t for t in threading.enumerate() if t.name.startswith(("beeos", "local"))])


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


class TestbedWithKeys(Testbed):
    """A prompt that comes before the keys for grants waits for them, and may be overtaken."""

    def serve(self, agent, **settings):
        harness = super().serve(agent, **settings)
        dispatcher = session(harness)._dispatcher
        if dispatcher._grants != "off" and not self._has_fault("grantKeys"):
            until(lambda: dispatcher._keys._fetched or dispatcher.lacks_keys)
        return harness


@pytest.fixture
def cloud(request, stack, tmp_path):
    """A local cloud. Options come from the mark `@pytest.mark.cloud(lease_ttl=1)`."""
    mark = request.node.get_closest_marker("cloud")
    options = {"redelivery_after": 60, **(mark.kwargs if mark else {})}
    return stack.enter_context(TestbedWithKeys(tmp_path / "cloud", **options))


@pytest.fixture
def harness(cloud):
    """A harness that is not started: add handlers, then `cloud.serve(harness)`."""
    return Harness(**cloud.settings)


@pytest.fixture
def transport(cloud, stack):
    urls = {"gateway_url": cloud.gateway_url, "message_url": cloud.message_url}
    return stack.enter_context(Transport(key=load_key(cloud.key_file), **urls))


@pytest.fixture
def new_leases(cloud, transport, stack):
    def make(**options):
        options = {"state_dir": cloud.state_dir, "fenced_retry": QUICK, **options}
        client = lease.Client(transport, instance_id=cloud.instance_id, **options)
        stack.callback(client.stop)
        return client

    return make


@pytest.fixture
def leases(new_leases):
    client = new_leases()
    client.start()
    client.wait(PATIENCE)
    return client


@pytest.fixture
def gate(stack):
    """An event for handlers to wait on. It opens at the end of the test at the latest."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def spawn(cloud, stack, tmp_path):
    """Start `harness-runner`, or another program, in a real process against the cloud."""

    def start(*args, program=RUNNER, **options):
        env = {**os.environ, **cloud.environment, "PYTHONPATH": SOURCES}
        process = subprocess.Popen([*program, *args], cwd=tmp_path, env=env, **options)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    return start


@pytest.fixture
def users_pytest(pytester, monkeypatch):
    """Run a user's suite, given as modules by name, with our plugin and no other."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", SOURCES)

    def run(**modules):
        pytester.makepyfile(**modules)
        return pytester.runpytest_subprocess("-p", "beeos_localcloud.plugin", timeout=60)

    return run
