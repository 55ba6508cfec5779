import os
import shutil
import signal
import sqlite3
import subprocess
import sys

import pytest

from beeos import Harness, journal
from beeos.errors import StateError
from beeos.journal import Journal
from support import CAT, PATIENCE, ROOT, TESTDATA, posix_only, runner, session


@pytest.fixture
def store(tmp_path, stack):
    opened = Journal(tmp_path)
    opened.open()
    stack.callback(opened.close)
    return opened


def test_a_handler_begins_once_and_the_first_verdict_stands(store):
    assert store.begin("op", "m", None, again=False)
    assert not store.begin("op", "m", None, again=False)
    assert store.begin("op", "m", None, again=True)
    assert (
        store.finish("op", "m", None, {"n": 1})
        == store.finish("op", "m", None, {"n": 2})
        == {"n": 1}
    )
    assert not store.begin("op", "m", None, again=True)
    store.settle("op")
    assert store.find("op") == ("op", "m", "settled", 1, None, None, None)


def test_version_1_opens_whole(tmp_path, stack):
    shutil.copy(TESTDATA / "journal" / "v1.sqlite3", tmp_path / journal.FILE_NAME)
    store = Journal(tmp_path)
    store.open()
    stack.callback(store.close)
    for state in ("received", "began", "finished", "settled", "refused", "abandoned"):
        assert store.find(state).state == state
    assert store.find("began").run["activeRunRegistrationId"] == "registration-1"
    assert store.find("finished").verdict["reply"]["body"] == "héllo 🐝"
    assert len(journal.unsettled(tmp_path)) == 5


@pytest.mark.parametrize("damage", ["newer", "garbage"])
def test_a_newer_or_damaged_journal_is_left_untouched(tmp_path, damage):
    path = tmp_path / journal.FILE_NAME
    db = sqlite3.connect(path)
    db.executescript("PRAGMA user_version = 2; CREATE TABLE future (x)")
    db.close()
    if damage == "garbage":
        path.write_bytes(b"not a database" * 100)
    before = path.read_bytes()
    with pytest.raises(StateError, match="version 2" if damage == "newer" else "cannot be used"):
        Journal(tmp_path).open()
    assert path.read_bytes() == before


def test_pruning_bounds_the_journal_but_spares_unsettled_work(store):
    store._keep = 300
    store.begin("long", "m", None, again=False)
    for number in range(3000):
        store.finish(str(number), "m", None, {})
        store.settle(str(number))
    assert store._db.execute("SELECT count(*) FROM operations").fetchone()[0] <= 300 + 256 + 1
    assert store.find("long") and store.find("2700") and not store.find("0")
    for number in range(3000):
        store.set_aside(f"bad {number}", "m", "abandoned", "why")
    assert store._db.execute("SELECT count(*) FROM operations").fetchone()[0] <= 300 + 256 + 30


def test_what_was_written_before_a_kill_is_there_after_it(tmp_path):
    code = (
        "import itertools, pathlib, sys; from beeos.journal import Journal\n"
        "journal = Journal(pathlib.Path(sys.argv[1])); journal.open()\n"
        "for n in itertools.count(int(sys.argv[2])):\n"
        "    journal.begin(str(n), 'm', None, again=False)\n"
        "    journal.finish(str(n), 'm', None, {'text': 'x' * 9000}); print(n, flush=True)\n"
    )
    confirmed = []
    for turn in range(5):
        command = [sys.executable, "-c", code, tmp_path, str(turn * 10**6)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as writer:
            confirmed += [writer.stdout.readline().strip() for _ in range(1 + turn * 37)]
            writer.kill()
    finished = {e.operation_id for e in journal.unsettled(tmp_path) if e.state == "finished"}
    assert finished >= set(confirmed)


def test_a_second_harness_on_the_folder_is_refused(cloud):
    cloud.serve(lambda prompt: "first")
    with pytest.raises(StateError, match="in use"):
        Harness(**cloud.settings).start()
    other = runner("run", "--exec", CAT, env={**os.environ, **cloud.environment})
    assert other.returncode == 1 and "in use by another harness" in other.stderr
    assert cloud.prompt("hi").wait().text == "first"


def test_a_folder_that_cannot_be_written_stops_the_start(cloud):
    with pytest.raises(StateError, match="cannot be written"):
        cloud.serve(print, state_dir=cloud.key_file / "state")
    assert not cloud.requests()


def test_a_disk_that_turns_read_only_stops_new_work_but_reports_the_old(cloud, gate):
    def answer(prompt):
        yield "ran"
        gate.wait()

    harness = cloud.serve(answer)
    running, queued = cloud.prompt("one"), cloud.prompt("two")
    cloud.wait_until(lambda: running.text)
    session(harness)._services.journal._db.execute("PRAGMA query_only = 1")
    gate.set()
    session(harness)._thread.join(PATIENCE)
    assert "readonly" in str(session(harness).fatal)
    assert (running.outcome, queued.outcome, queued.text) == ("succeeded", None, "")


@posix_only("limit on a file's size")
def test_a_full_disk_ends_the_runner_with_a_clear_error(cloud, spawn):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    prompts = [cloud.prompt("hi") for _ in range(100)]
    process = spawn("run", "--exec", "cat", stderr=subprocess.PIPE, text=True, preexec_fn=limit)
    log = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 1 and "Check the disk" in log and "Traceback" not in log
    assert {(prompt.outcome, prompt.text) for prompt in prompts} == {
        ("succeeded", "hi\n"),
        (None, ""),
    }


def test_the_memory_journal_writes_nothing_and_survives_a_restart(cloud):
    runs = []
    for _ in range(2):
        harness = cloud.serve(runs.append, journal="memory")
        cloud.duplicate(prompt := cloud.prompt("hi").wait())
        prompt.wait()
        harness.stop()
        cloud.expire_lease()
    assert len(runs) == 2 and not cloud.state_dir.exists()


def test_a_dismissal_erases_a_note_and_hides_no_later_trouble(store, tmp_path):
    def listed():
        return [entry.operation_id for entry in journal.unsettled(tmp_path)]

    store.set_aside("odd", "", "abandoned", "a private text")
    store.begin("running", "cron/run", None, again=False)
    for name in listed():
        journal.dismiss(tmp_path, name)
    assert not listed() and not store.begin("running", "cron/run", None, again=False)
    assert not any(b"a private" in path.read_bytes() for path in tmp_path.glob("journal*"))
    store.finish("running", "cron/run", None, {"response": 1})
    assert listed() == ["running"]
    journal.dismiss(tmp_path, "running")
    store.count_try("running", "cron/run")
    assert listed() == ["running"]
