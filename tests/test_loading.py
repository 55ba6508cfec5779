"""A bare import loads little, a running harness nothing, and tools still see every name."""

import ast
import json
import modulefinder
import subprocess
import sys

import pytest

import beeos
from support import PATIENCE, ROOT

SDK = ROOT / "beeos"
MODULES = [path.relative_to(SDK).as_posix() for path in SDK.rglob("*.py")]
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


def loaded_by(process):
    said, _ = process.communicate(timeout=PATIENCE)
    return {path.rpartition("beeos")[2][1:].replace("\\", "/") for path in json.loads(said)}


@pytest.fixture
def python(cloud, spawn):
    def start(code):
        settings = {name: str(value) for name, value in cloud.settings.items()}
        program = f"settings = {settings!r}\n{code}\n{REPORT}"
        return spawn("-c", program, program=[sys.executable], stdout=subprocess.PIPE)

    return start


def test_a_bare_import_loads_two_modules(python):
    assert loaded_by(python("import beeos; dir(beeos)")) == {"__init__.py", "errors.py"}


def test_the_lease_client_loads_no_other_client(python):
    parts = {path.partition("/")[0] for path in loaded_by(python(LEASE))}
    assert parts == {"lease", "wire", "_net", "_runtime"} | {
        f"{name}.py" for name in ("__init__", "errors", "keys", "backoff")
    }


EVERY_FEATURE = r"""
import sys, threading, time
import beeos

class Spy:
    def find_spec(name, *_):
        print("imported", name, flush=True)

async def later(prompt):
    loop = sys.modules["asyncio"].get_running_loop()
    return await loop.run_in_executor(None, prompt.text.upper)

def answer(prompt):
    if prompt.text == "async":
        return later(prompt)
    if prompt.text == "fail":
        raise KeyError("\ud800")
    if prompt.text == "stop":
        return harness.stop()
    prompt.reply.tool("t", {"\xe9": {1}}).result("\ud800")
    prompt.reply.attach(prompt.attachments[0].save("."))
    harness.canvas.join("c")
    harness.canvas.wait(20)
    return prompt.gateway.a2a.ask("A", str(len(prompt.messages()))) + prompt.agent.name

def main():
    threading.main_thread().join()
    with harness:
        sys.meta_path.insert(0, Spy)
        print("live", flush=True)
        while harness.stats()["healthy"] and harness._core.latest.alive:
            time.sleep(0.01)

posix = {"relay": True, "terminal": "cat"} if sys.platform != "win32" else {}
harness = beeos.Harness.from_env(agent_name="A", health_port=0, **posix)
harness.on_prompt(answer)
harness.on_request(lambda request: request.text)
harness.accept_clear()
threading.Thread(target=main).start()
"""


def test_a_harness_imports_nothing_once_started_even_after_the_main_thread(cloud, spawn):
    process = spawn("-c", EVERY_FEATURE, program=[sys.executable], stdout=subprocess.PIPE)
    assert process.stdout.readline().split() == [b"live"]
    cloud.wait_until(lambda: cloud.agents and cloud._realtime.connections)
    assert cloud.prompt("all", files={"é.txt": b"x"}).wait().text == "1A"
    assert cloud.prompt("async").wait().text == "ASYNC"
    assert cloud.prompt("fail").wait().outcome == "failed"
    assert cloud.call("session/clear").wait().outcome == "succeeded"
    cloud.prompt("stop").wait()
    assert process.communicate(timeout=PATIENCE)[0] == b""


def test_every_client_imports_without_sqlite3_or_pynacl(python):
    code = """
import sys
sys.modules.update(_sqlite3=None, nacl=None)
from beeos import Key, Transport, canvas, chat, claims, delivery, gateway, grants, lease
from beeos import realtime, terminal
from beeos.chat import *
from beeos.delivery import *
Transport(key=Key(bytes(32), lambda message: bytes(64)), gateway_url="http://127.0.0.1:9")
"""
    assert "realtime.py" in loaded_by(python(code))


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
    nodes = ast.walk(ast.parse((SDK / "__init__.py").read_text("utf-8")))
    imported = {a.name for n in nodes if isinstance(n, ast.ImportFrom) for a in n.names}
    assert set(beeos.__all__) <= imported


def test_a_freezer_finds_every_module_in_the_bytecode(tmp_path):
    """PyInstaller follows import instructions, as the standard library's finder does."""
    (tmp_path / "app.py").write_text("import beeos")
    finder = modulefinder.ModuleFinder(path=[str(ROOT)])
    finder.run_script(str(tmp_path / "app.py"))
    found = {module.__file__ for module in finder.modules.values()}
    assert {path for path in MODULES if str(SDK / path) not in found} == {"_command.py"}
