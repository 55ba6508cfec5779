"""The manual's shell commands for vendoring and for upkeep, each run as it is written.

Those that install are in installs.py.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import beeos
from support import (
    HAS_SANDBOX,
    PATIENCE,
    ROOT,
    RUNNER,
    command_line,
    needs,
    posix_only,
    snippets,
    until,
)

pytestmark = posix_only("POSIX shell")

VENDOR = snippets("vendoring.md", "sh")[0]
BACK_UP, RESTORE, NEW_KEY, CONTAINER = snippets("upgrading.md", "sh")[1:]
RUN = "exec harness-runner run bot.py:answer"
NO_CACHES = shutil.ignore_patterns("__pycache__")


@pytest.fixture
def shell(spawn, tmp_path):
    """Start lines in `sh`, against the cloud and beside a bot.py."""
    (tmp_path / "bot.py").write_text("def answer(prompt):\n    return prompt.text.upper()\n")

    def start(*lines, **options):
        script = "\n".join(lines).replace("harness-runner", command_line(*RUNNER))
        return spawn(
            "-ec", f"export HOME={command_line(tmp_path)}\n{script}", program=["sh"], **options
        )

    return start


def serve_once(cloud, process):
    assert cloud.prompt("hi").wait().text == "HI"
    process.terminate()
    assert process.wait(PATIENCE) == 0


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in found}


def test_the_vendoring_command_copies_and_then_upgrades(cloud, shell, spawn, tmp_path):
    source, copy = tmp_path / "beeos", tmp_path / "myapp" / "_vendor" / "anyname"
    shutil.copytree(ROOT / "beeos", source, ignore=NO_CACHES)
    (source / "journal").mkdir()  # as in 0.2.0, and a package wins over a module
    (source / "journal" / "__init__.py").write_text("raise RuntimeError('old')")
    assert shell(VENDOR).wait(PATIENCE) == 0
    shutil.rmtree(source / "journal")
    said = shell(VENDOR, stdout=subprocess.PIPE, text=True).communicate(timeout=PATIENCE)[0]
    assert beeos.__version__ in said and files_in(copy) == files_in(source)

    (tmp_path / "app.py").write_text(snippets("vendoring.md")[0])
    app = spawn("-u", "app.py", program=[sys.executable], stdout=subprocess.PIPE, text=True)
    assert cloud.prompt("hi").wait().text == "You said: hi"
    assert app.stdout.readline() == f"beeos {beeos.__version__}\n"


def test_vendoring_from_the_wrong_folder_keeps_the_copy(shell, tmp_path):
    copy = tmp_path / "myapp" / "_vendor" / "anyname"
    shutil.copytree(ROOT / "beeos", copy, ignore=NO_CACHES)
    before = files_in(copy)
    assert shell(VENDOR).wait(PATIENCE) != 0 and files_in(copy) == before


def test_an_old_backup_serves_and_repeats_nothing_that_was_answered(cloud, shell, tmp_path):
    serve_once(cloud, shell(RUN))
    assert shell(BACK_UP).wait(PATIENCE) == 0
    assert (tmp_path / "beeos-state.tar").stat().st_mode & 0o077 == 0
    cloud.expire_lease()
    later = shell(RUN)
    answered = cloud.prompt("since the backup").wait()
    serve_once(cloud, later)
    shutil.rmtree(cloud.state_dir)
    cloud.expire_lease()

    bot = "def answer(prompt):\n    print(prompt.text)\n    return prompt.text.upper()\n"
    (tmp_path / "bot.py").write_text(bot)
    cloud.duplicate(answered)
    restored = shell(RESTORE, RUN, stdout=subprocess.PIPE, text=True)
    serve_once(cloud, restored)
    said = restored.stdout.read()
    assert said.endswith("\nhi\n") and "since the backup" not in said
    assert not cloud.state_dir.exists()


def test_a_backup_needs_a_folder_and_overwrites_nothing(cloud, shell, tmp_path):
    assert shell("unset BEEOS_STATE_DIR", BACK_UP).wait(PATIENCE) != 0
    assert not (tmp_path / "beeos-state.tar").exists()
    cloud.state_dir.mkdir()
    (tmp_path / "beeos-state.tar").write_text("the last one")
    assert shell(BACK_UP).wait(PATIENCE) != 0
    assert (tmp_path / "beeos-state.tar").read_text() == "the last one"


def test_a_damaged_journal_can_be_deleted(cloud, shell):
    serve_once(cloud, shell(RUN))
    (cloud.state_dir / "journal.sqlite3").write_bytes(os.urandom(8192))
    assert shell(RUN).wait(PATIENCE) == 1
    serve_once(cloud, shell('rm "$BEEOS_STATE_DIR"/journal.sqlite3*', RUN))


def test_a_new_key_serves_from_the_same_state_folder(cloud, shell, tmp_path):
    serve_once(cloud, shell(RUN))
    cloud.key_file.unlink()
    cloud._auth._key = None  # it trusts the next key that it sees, which stands for binding
    serve_once(cloud, shell(NEW_KEY, RUN))
    assert cloud._auth._key == beeos.load_key(tmp_path / ".config/beeos/new-key.json").public_key


def test_a_container_with_its_key_and_a_volume(cloud, shell, tmp_path):
    line = CONTAINER.replace("/run/secrets/key.json", command_line(str(cloud.key_file)))
    line = line.replace("/var/lib/beeos", "volume")
    inside = "export container=docker; unset BEEOS_KEY_FILE BEEOS_STATE_DIR"
    serve_once(cloud, shell(inside, f"exec {line}"))
    assert (tmp_path / "volume" / "runtime-registration-identity.json").exists()


def test_the_check_of_a_security_review(shell):
    (block,) = snippets("security.md", "sh")
    doctor = shell(block, stdout=subprocess.PIPE, text=True)
    assert "sandbox" in doctor.communicate(timeout=60)[0]
    assert (doctor.returncode == 0) == HAS_SANDBOX


def test_the_local_cloud_alone(shell, tmp_path):
    needs(shutil.which("curl"), "curl")
    with open(tmp_path / "variables", "w") as printed:
        shell("exec harness-runner cloud", stdout=printed)
    until(lambda: "BEEOS_INSTANCE_ID" in Path(printed.name).read_text())
    (block,) = snippets("testing.md", "sh")
    lines = ". ./variables", "trap 'kill $!; wait' EXIT", block
    said = shell(*lines, stdout=subprocess.PIPE, text=True).communicate(timeout=60)[0]
    assert "HELLO" in said
