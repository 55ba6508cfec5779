"""However a job was started, it ends with its terminal, the lease and the stop."""

import shlex
import sys

import pytest

from beeos import terminal
from support import PATIENCE, QUICK, is_gone, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="jobs are found through /proc")

# Once it is not dumpable, as ssh-agent makes itself, /proc hides its program even from its owner.
HIDDEN = "import ctypes, time; ctypes.CDLL(None).prctl(4, 0); print(flush=True); time.sleep(60)"
JOBS = f"""
set -m
nohup sleep 60 >/dev/null 2>&1 & echo $! >>pids
sleep 60 & kill -STOP $!; echo $! >>pids
(trap '' HUP TERM; while echo .; do sleep 0.1; done) & echo $! >>pids
(sleep 60 & echo $! >>pids)
nohup {shlex.quote(sys.executable)} -c '{HIDDEN}' >hidden 2>/dev/null & echo $! >>pids
disown -a
until [ -s hidden ]; do sleep 0.02; done
touch ready
read line
"""


@pytest.mark.cloud(lease_ttl=2)
@pytest.mark.parametrize("ending", ["exit", "lease", "stop"])
@pytest.mark.parametrize("framed", [True, False])
def test_jobs_end(cloud, transport, leases, stack, tmp_path, framed, ending):
    # A framed terminal replaces the raw one, so the jobs wait for a line of input.
    script = f"cd {shlex.quote(str(tmp_path))}; read line || exit; {JOBS}"
    client = terminal.Client(transport, leases, reconnect=QUICK)
    shell = stack.enter_context(terminal.Shell(client, ["bash", "-c", script]))
    client.wait(PATIENCE)
    keyboard = cloud.open_terminal() if framed else cloud
    keyboard.type("\n")
    until((tmp_path / "ready").exists)
    pids = (tmp_path / "pids").read_text().split()
    assert len(pids) == 5 and not any(map(is_gone, pids))
    {"exit": lambda: keyboard.type("\n"), "lease": cloud.fence_lease, "stop": shell.stop}[ending]()
    until(lambda: all(map(is_gone, pids)))


@pytest.mark.cloud(lease_ttl=2)
def test_a_stuck_listener_does_not_keep_a_terminal_past_the_lease(
    cloud, transport, leases, stack, gate
):
    client = terminal.Client(transport, leases, reconnect=QUICK)
    client.on_state(lambda state: state == "connected" and gate.wait())
    stack.enter_context(terminal.Shell(client, ["sh", "-c", "echo $$; sleep 60"]))
    stack.callback(gate.set)
    client.wait(PATIENCE)
    view = cloud.open_terminal()
    until(lambda: view.text.endswith("\n"))
    cloud.fence_lease()
    until(lambda: is_gone(view.text.strip()))
