import re
import shutil
import signal
import subprocess
import sys

import pytest

from beeos import terminal
from beeos.errors import BeeOSError
from support import PATIENCE, QUICK, ROOT, TEXT, is_gone, needs, posix_only, until


@pytest.fixture
def client(transport, leases, stack):
    client = terminal.Client(transport, leases, reconnect=QUICK)
    stack.callback(client.stop)
    return client


def shows(cloud, pattern):
    return cloud.wait_until(lambda: re.search(pattern, cloud.screen.decode()))


def test_text_and_bytes_go_both_ways(cloud, client):
    client.send(TEXT)
    client.start()
    client.send(b"\xff")
    cloud.wait_until(lambda: cloud.screen == TEXT.encode() + b"\xff")
    for keys in (TEXT, TEXT.encode()):
        cloud.type(keys)
        assert client.receive(PATIENCE) == TEXT.encode()
    assert client.receive(0) == b""


def test_what_is_queued_at_a_stop_still_leaves(cloud, client):
    with client:
        client.wait(PATIENCE)
        client.send("last words")
    assert shows(cloud, "last words")


def test_a_refused_auth_frame_is_reported(cloud, client):
    cloud.fence_lease(60)
    client.start()
    with pytest.raises(BeeOSError, match=r"refused the auth frame.*no live lease"):
        client.wait(PATIENCE)
    assert client.state == "failed"


def test_the_auth_timeout(cloud, transport, leases):
    cloud._terminal.serve = lambda connection: list(connection)
    with terminal.Client(transport, leases, auth_timeout=0.05) as client:
        assert until(lambda: client.error).code == "timeout"


@posix_only("terminal")
def test_a_real_shell_answers_and_sees_none_of_our_settings(cloud, monkeypatch):
    for name in ("BEEOS_DELIVERY_KEY", "BRIDGE_KEY_FILE", "KEPT"):
        monkeypatch.setenv(name, "leaked" if name != "KEPT" else "kept")
    cloud.serve(print, terminal="sh")
    cloud.type("env; test -t 0 && echo $((6*7))\n")
    shows(cloud, r"42\r\n")
    assert b"KEPT=kept" in cloud.screen and b"leaked" not in cloud.screen
    assert "terminal" in cloud.requests("runtimeRegister")[0].json["capabilities"]


def test_it_is_off_by_default(cloud):
    assert cloud.serve(print).terminal._core._thread is None
    assert "terminal" not in cloud.requests("runtimeRegister")[0].json["capabilities"]


@posix_only("terminal")
def test_a_large_paste_comes_back_whole(cloud, client):
    paste = (TEXT * 60_000).encode()[: 1 << 20].decode(errors="ignore")
    with terminal.Shell(client, ["sh", "-c", "stty raw -echo; printf ready; exec cat"]):
        shows(cloud, "ready")
        cloud.type(paste)
        cloud.wait_until(lambda: len(cloud._terminal.screen) >= 5 + len(paste.encode()))
    assert len(paste.encode()) > (1 << 20) - 4 and cloud.screen.decode() == "ready" + paste


@posix_only("terminal")
def test_a_character_split_across_reads_stays_whole(cloud, client):
    with terminal.Shell(
        client, ["sh", "-c", r"stty -echo; printf 'a\360\237'; read x; printf '\220\235'"]
    ):
        shows(cloud, "a")
        cloud.type("\n")
        assert shows(cloud, "a🐝")


@posix_only("terminal")
def test_a_job_that_ignores_sighup_is_gone_after_close(cloud, client):
    with terminal.Shell(client, "sh -i"):
        cloud.type("trap '' HUP; sleep 600 & echo job=$! shell=$$\n")
        pids = shows(cloud, r"job=(\d+) shell=(\d+)").groups()
        assert not any(map(is_gone, pids))
    assert all(map(is_gone, pids))


@pytest.mark.cloud(lease_ttl=2)
@posix_only("terminal")
def test_the_shell_outlives_a_drop_but_not_its_lease_and_starts_again(cloud, client):
    def pid(mark):
        cloud.type(f"echo {mark}=$$\n")
        return shows(cloud, rf"{mark}=(\d+)\s")[1]

    with terminal.Shell(client, "sh") as shell:
        first = pid("a")
        cloud.drop_socket("terminal")
        assert pid("b") == first
        cloud.fence_lease()
        cloud.wait_until(
            lambda: cloud._terminal.accepted == 3 and len(cloud._terminal.connections) == 1
        )
        until(lambda: is_gone(first))
        second = pid("c")
        cloud.type("exit\n")
        until(lambda: shell._raw._pty.over)
        assert pid("d") not in (first, second)


def test_importing_needs_no_pty_and_loads_no_socket_library_or_emulator():
    code = (
        "import sys; sys.modules.update(pty=None, termios=None, fcntl=None, tty=None); "
        "import beeos\n"
        "print([m for m in ('websocket', 'beeos_localcloud', 'asyncio') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "[]\n"


def test_a_close_reason_cannot_bring_the_credential_into_an_error(cloud, client, leases):
    client.start()
    client.wait(PATIENCE)
    secret = client._core._secret
    cloud.wait_until(lambda: cloud._terminal.connections)[0].close(1008, f"not {secret}")
    assert "not [hidden]" in str(until(lambda: client.error))


@posix_only("pseudo-terminal")
def test_backspace_erases_a_whole_character(cloud, client):
    with terminal.Shell(client, ["sh", "-c", "echo ready; head -n 1 | od -An -tx1; read x"]):
        shows(cloud, "ready")
        cloud.type("aé🐝\x7f\x7fb\r")
        assert shows(cloud, r"\n +([0-9a-f ]+)\r\n")[1].split() == ["61", "62", "0a"]


@posix_only("pseudo-terminal")
def test_so_it_does_in_a_shells_own_editor_whatever_our_locale(cloud, client, monkeypatch):
    needs(shutil.which("bash") and sys.platform == "linux", "Linux's bash")
    monkeypatch.setenv("LC_ALL", "C")
    monkeypatch.setenv("HISTFILE", "/dev/null")
    with terminal.Shell(client, ["env", "PS1=ready", "bash", "--norc"]):
        shows(cloud, "ready")
        cloud.type("printf aéé\x7fb | od -An -tx1\r")
        assert shows(cloud, r" (61[0-9a-f ]+)\r\n")[1].split() == ["61", "c3", "a9", "62"]


@posix_only("pseudo-terminal")
def test_ctrl_c_works_though_we_ignore_it(cloud, client, stack):
    stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN))
    with terminal.Shell(client, ["sh", "-c", "echo pid $$; exec sleep 600"]):
        pid = shows(cloud, r"pid (\d+)\r")[1]
        cloud.type("\x03")
        assert until(lambda: is_gone(pid))
