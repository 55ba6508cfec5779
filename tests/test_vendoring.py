import ast
import os
import shutil
import subprocess
import sys

from support import PATIENCE, ROOT, TEXT, needs, runner

APP = """
import sys
sys.modules["beeos"] = None  # importing it by that name now fails
from myapp._vendor.anyname import Harness

harness = Harness.from_env(realtime=True)
harness.on_prompt(lambda prompt: harness.realtime.wait() or prompt.text.upper())
harness.run()
"""


def test_a_copy_of_the_folder_works_under_any_name(cloud, spawn, tmp_path):
    copy = tmp_path / "myapp" / "_vendor" / "anyname"
    shutil.copytree(ROOT / "beeos", copy, ignore=shutil.ignore_patterns("__pycache__"))
    process = spawn("-c", APP, program=[sys.executable])
    assert cloud.prompt(TEXT).wait().text == TEXT.upper() and (copy / "py.typed").exists()
    process.terminate()
    assert process.wait(PATIENCE) == 0


def test_chat_keeps_a_vendored_agent_off_the_configured_cloud(cloud, tmp_path):
    shutil.copytree(ROOT / "beeos", tmp_path / "mine", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "bot.py").write_text(
        "from mine import Harness\n"
        "harness = Harness.from_env()\n"
        "answer = harness.on_prompt(lambda prompt: harness._core.parts.settings.instance_id)\n"
    )
    options = {"cwd": tmp_path, "env": {**os.environ, **cloud.environment}}
    said = runner("chat", "bot.py:answer", input="hi", **options).stdout
    assert said.startswith("inst_") and cloud.instance_id not in said
    assert runner("chat", "bot.py:harness", input="hi", **options).stdout.startswith("inst_")


def test_the_runner_drives_a_vendored_harness_with_its_flags_and_errors(cloud, spawn, tmp_path):
    shutil.copytree(ROOT / "beeos", tmp_path / "mine", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "bot.py").write_text(
        "from mine import Harness\n"
        "harness = Harness.from_env(agent_name='Theirs')\n"
        "harness.on_prompt(lambda prompt: 'vendored')\n"
        "harness.run()\n"
    )
    spawn("run", "bot.py:harness", "--agent-name", "Ours")
    assert cloud.prompt("hi").wait().text == "vendored"
    assert cloud.wait_until(lambda: cloud.agents)[0]["name"] == "Ours"
    second = runner("run", "bot.py:harness", cwd=tmp_path, env={**os.environ, **cloud.environment})
    assert second.returncode == 1 and "in use" in second.stderr and "Traceback" not in second.stderr


def test_the_folder_holds_a_chat_on_the_systems_own_packages(cloud, spawn, tmp_path):
    python, probe = "/usr/bin/python3", "import nacl, requests, typing_extensions, websocket"
    found = (
        shutil.which(python) and subprocess.run([python, "-Ic", probe], timeout=60).returncode == 0
    )
    needs(found, "the system's python3-* packages")
    shutil.copytree(ROOT / "beeos", tmp_path / "myapp" / "_vendor" / "anyname")
    spawn("-Esc", APP, program=[python])
    assert cloud.prompt(TEXT).wait().text == TEXT.upper()


def test_the_sdk_never_names_itself_the_command_or_asyncio():
    imported = set()
    for path in (ROOT / "beeos").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    assert "requests" in imported
    assert not imported & {"beeos", "harness_runner", "beeos_localcloud", "asyncio", "websockets"}


def test_the_command_runs_from_a_checkout_that_is_not_installed():
    # -S leaves out the editable install's hook; only the dependencies are put back on the path.
    packages = os.pathsep.join(path for path in sys.path if path.endswith("-packages"))
    command = [sys.executable, "-S", str(ROOT / "cmd" / "harness_runner"), "chat"]
    env = {**os.environ, "PYTHONPATH": packages}
    done = subprocess.run(command, input=b"hi", env=env, capture_output=True, timeout=60)
    assert done.stdout == b"You said: hi\n", done.stderr
