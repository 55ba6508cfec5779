"""Which modules each use loads, and that tools still see the names that have not loaded."""

import ast
import fnmatch
import json
import modulefinder
import subprocess
import sys

import pytest

from support import PATIENCE, ROOT, TEXT, posix_only

SDK = ROOT / "beeos"
LINES = {
    path.relative_to(SDK).as_posix(): len(path.read_text("utf-8").splitlines())
    for path in SDK.rglob("*.py")
}
REPORT = """
import json, sys
ours = [each for name, each in list(sys.modules.items()) if name.split(".")[0] == "beeos"]
print(json.dumps([each.__file__ for each in ours]))
"""
LEASE = """
import os, beeos
transport = beeos.Transport(
    key=beeos.load_key(settings["key_file"]),
    gateway_url=settings["gateway_url"],
    message_url=settings["message_url"],
)
with beeos.lease.Client(transport, instance_id=settings["instance_id"], state_dir=".") as leases:
    leases.wait()
"""
ECHO = """
import beeos
harness = beeos.Harness.from_env()
harness.on_prompt(lambda prompt: prompt.text)
harness.run()
assert 'asyncio' not in __import__('sys').modules
"""

# Patterns of paths under beeos/.
BARE = ["__init__.py", "errors.py", "_runtime/__init__.py", "_runtime/lazy.py"]
FOR_A_LEASE = [*BARE, "keys.py", "backoff.py", "lease/*", "_runtime/*", "_net/*", "wire/*"]
NOT_FOR_A_LEASE = [
    "_runtime/scheduler.py", "_net/socket_loop.py", "_net/connection.py", "_net/server.py",
    "wire/_assumed.py", "wire/_assumed_grants.py", "wire/_centrifugo.py", "wire/_terminal.py",
]  # fmt: skip
FOR_AN_AGENT = [
    *FOR_A_LEASE, "harness/*", "delivery/*", "chat/*", "journal/*", "grants/*", "realtime.py",
]  # fmt: skip
NOT_FOR_AN_ECHO = [
    "harness/_relay.py", "harness/_health.py", "_net/server.py", "delivery/_consumer.py",
    "chat/_request.py", "chat/_attachment.py", "chat/_tool.py",
    "harness/_event_loop.py", "harness/_requests.py", "chat/_agent.py",
    "harness/_clear.py", "wire/_agents.py", "wire/_terminal.py",
]  # fmt: skip


def matching(paths, patterns):
    return {path for pattern in patterns for path in fnmatch.filter(paths, pattern)}


def loaded_by(process):
    said, _ = process.communicate(timeout=PATIENCE)
    return {path.rpartition("beeos")[2][1:].replace("\\", "/") for path in json.loads(said)}


def share(paths):
    return sum(LINES[path] for path in paths) / sum(LINES.values())


@pytest.fixture
def python(cloud, spawn):
    def start(code):
        settings = {name: str(value) for name, value in cloud.settings.items()}
        program = f"settings = {settings!r}\n{code}\n{REPORT}"
        return spawn("-c", program, program=[sys.executable], stdout=subprocess.PIPE)

    return start


def test_a_bare_import_loads_four_modules(python):
    assert loaded_by(python("import beeos; dir(beeos)")) == set(BARE)


def test_the_lease_client_loads_at_most_a_third(python):
    loaded = loaded_by(python(LEASE))
    assert loaded == matching(loaded, FOR_A_LEASE) - matching(loaded, NOT_FOR_A_LEASE)
    assert "lease/_keeper.py" in loaded and share(loaded) <= 1 / 3


@posix_only("SIGTERM")
def test_an_echo_agent_loads_at_most_four_fifths(cloud, python):
    prompt = cloud.prompt(TEXT)  # before the start, so the history is read for a missed Stop
    process = python(ECHO)
    assert prompt.wait().text == TEXT
    process.terminate()
    loaded = loaded_by(process)
    assert loaded == matching(loaded, FOR_AN_AGENT) - matching(loaded, NOT_FOR_AN_ECHO)
    assert share(loaded) <= 0.8


def test_every_client_imports_without_sqlite3_or_pynacl(python):
    code = """
import sys
sys.modules.update(_sqlite3=None, nacl=None)
from beeos import Key, Transport, canvas, chat, claims, delivery, gateway, grants, lease
from beeos import realtime, send, terminal
from beeos.chat import *
from beeos.delivery import *
Transport(key=Key(bytes(32), lambda message: bytes(64)), gateway_url="http://127.0.0.1:9")
"""
    assert "harness/_relay.py" in loaded_by(python(code))


def test_dir_help_and_attributes_show_what_has_not_loaded(python):
    code = """
import beeos, pydoc
assert {*beeos.__all__, "harness", "keys"} <= set(dir(beeos)) and not hasattr(beeos, "nothing")
assert beeos.keys.Key is beeos.Key and beeos.harness.Harness is beeos.Harness
for package in (beeos.chat, beeos.delivery, beeos.journal, beeos.harness, beeos):
    assert set(package.__all__) <= set(dir(package))
    shown = pydoc.plaintext.docmodule(package)
    assert [name for name in package.__all__ if name not in shown] == []
"""
    assert "canvas.py" in loaded_by(python(code))


def test_each_name_that_loads_on_use_is_also_imported_for_editors():
    checked = 0
    for path in SDK.rglob("__init__.py"):
        name = ".".join(path.parent.relative_to(ROOT).parts)
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        imported = {a.name for n in nodes if isinstance(n, ast.ImportFrom) for a in n.names}
        if "on_first_use" in imported:
            assert set(__import__(name, fromlist=["__all__"]).__all__) <= imported
            checked += 1
    assert checked >= 5


def test_a_freezer_finds_every_module_in_the_bytecode(tmp_path):
    """PyInstaller follows import instructions, as the standard library's finder does."""
    (tmp_path / "app.py").write_text("import beeos")
    finder = modulefinder.ModuleFinder(path=[str(ROOT)])
    finder.run_script(str(tmp_path / "app.py"))
    found = {module.__file__ for module in finder.modules.values()}
    assert {path for path in LINES if str(SDK / path) not in found} == {"_command.py"}
