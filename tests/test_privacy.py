"""No secret travels or rests in the open, and chat text cannot forge a line of the log."""

import os
import shutil
import subprocess

import pytest

from beeos import Harness, Transport, gateway, terminal
from beeos._net import adapter
from beeos.errors import ConfigError
from support import KEY, PATIENCE, TESTDATA, posix_only, runner, until


@pytest.fixture
def loopback_only(monkeypatch):
    """If a guard below were missing, its test would fail here and still send nothing."""
    make = adapter.Endpoint.__init__

    def checked(endpoint, origin, session):
        assert "//127.0.0.1:" in origin
        make(endpoint, origin, session)

    monkeypatch.setattr(adapter.Endpoint, "__init__", checked)


@pytest.mark.parametrize("name", ["gateway_url", "message_url"])
@pytest.mark.parametrize("url", ["http://cloud.invalid", " HTTP://localhost.cloud.invalid:80/"])
def test_plain_http_to_another_host_needs_the_switch(cloud, name, url):
    settings = {**cloud.settings, name: url}
    with pytest.raises(ConfigError, match="--allow-http"):
        Harness(**settings)
    assert Harness(**settings, allow_http="yes").error is None


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:9", "127.0.0.2:9", "[::1]:9"])
def test_loopback_stays_free(host):
    assert Transport(key=KEY, gateway_url=f"http://{host}")


@pytest.mark.usefixtures("loopback_only")
def test_a_socket_or_a_file_that_cloud_names_is_refused_too(cloud, transport, leases):
    place = {"fileId": "f", "uploadUrl": "http://store.invalid/f?signature=s"}
    cloud.inject("agentFilePresign", status=200, body=place)
    with pytest.raises(ConfigError, match="--allow-http"):
        gateway.Client(transport).files.upload(b"x", file_name="x")
    with terminal.Client(transport, leases, url="ws://bridge.invalid") as console:
        assert "--allow-http" in str(until(lambda: console.error))


def test_the_doctor_refuses_plain_http_before_it_sends_anything(cloud):
    env = {**os.environ, **cloud.environment, "BEEOS_MESSAGE_URL": "http://cloud.invalid"}
    done = runner("doctor", env=env)
    assert done.returncode == 2 and "--allow-http" in done.stdout and not cloud.requests()


def open_to_others(folder):
    return sorted(path.name for path in folder.rglob("*") if path.stat().st_mode & 0o077)


@posix_only("modes")
@pytest.mark.parametrize("content", ["nothing", "an earlier release's files", "a project"])
def test_the_state_folder_is_private_though_it_was_there(cloud, stack, content):
    stack.callback(os.umask, os.umask(0))
    folder = cloud.state_dir
    folder.mkdir()
    if content == "a project":
        (folder / "src").mkdir()
    elif content != "nothing":
        for path in (TESTDATA / "state" / "killed").glob("[jlr]*"):
            shutil.copyfile(path, folder / path.name)
    cloud.serve(lambda prompt: "private", relay=True)
    cloud.prompt("hi").wait()
    assert len(list(folder.iterdir())) >= 6
    expected = (["src"], 0o777) if content == "a project" else ([], 0o700)
    assert (open_to_others(folder), folder.stat().st_mode & 0o777) == expected


@pytest.mark.cloud(lease_ttl=2)
def test_a_settled_replys_text_leaves_the_disk(cloud):
    cloud.serve(lambda prompt: "your diagnosis " * 1000)
    cloud.prompt("hi").wait()
    files = [cloud.state_dir / f"journal.sqlite3{end}" for end in ("", "-wal")]
    until(lambda: not any(b"diagnosis" in path.read_bytes() for path in files))


@pytest.mark.parametrize(
    ("set_up", "use"),
    [
        ("", "logging.getLogger(__name__).info('asked: %s', prompt.text)"),
        ("", "raise ValueError(prompt.text)"),
        ("", "logging.warning(prompt.text)"),
        ("logging.basicConfig()", "raise ValueError(prompt.text)"),
    ],
)
def test_chat_text_starts_no_line_of_the_log(cloud, spawn, tmp_path, set_up, use):
    (tmp_path / "bot.py").write_text(f"import logging\n{set_up}\ndef answer(prompt): {use}")
    process = spawn("run", "bot.py:answer", stderr=subprocess.PIPE)
    cloud.prompt("FORGED".join(["hello\n", "\r\n", "\r", "\u2028", "\x85", ""])).wait()
    process.kill()
    log = process.communicate(timeout=PATIENCE)[1].decode(errors="replace")
    assert log.count("FORGED") == 5
    assert not [line for line in log.splitlines() if line.lstrip().startswith("FORGED")]
