import ast
import os
import re
import shutil
import subprocess
import sys

import pytest

from support import IS_POSIX, PATIENCE, ROOT, TEXT, needs, posix_only, runner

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
    assert process.wait(PATIENCE) == 0 or not IS_POSIX  # where terminate() kills


def test_chat_keeps_a_vendored_agent_off_the_configured_cloud(cloud, tmp_path):
    shutil.copytree(ROOT / "beeos", tmp_path / "mine", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "bot.py").write_text(
        "from mine import Harness\n"
        "harness = Harness.from_env()\n"
        "answer = harness.on_prompt(lambda prompt: harness._core.setup.settings.instance_id)\n"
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


@posix_only("/usr/bin/python3")
def test_the_folder_holds_a_chat_on_the_systems_own_packages(cloud, spawn, tmp_path):
    python, probe = "/usr/bin/python3", "import nacl, requests, typing_extensions, websocket"
    found = (
        shutil.which(python) and subprocess.run([python, "-Ic", probe], timeout=60).returncode == 0
    )
    needs(found, "the system's python3-* packages")
    shutil.copytree(ROOT / "beeos", tmp_path / "myapp" / "_vendor" / "anyname")
    spawn("-Esc", APP, program=[python])
    assert cloud.prompt(TEXT).wait().text == TEXT.upper()


def test_the_sdk_never_names_itself_or_the_command():
    imported = set()
    for path in (ROOT / "beeos").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    assert "requests" in imported
    assert not imported & {"beeos", "harness_runner", "beeos_localcloud", "websockets"}


def test_the_command_runs_from_a_checkout_that_is_not_installed():
    # -S leaves out the editable install's hook; only the dependencies are put back on the path.
    packages = os.pathsep.join(path for path in sys.path if path.endswith("-packages"))
    command = [sys.executable, "-S", str(ROOT / "cmd" / "harness_runner"), "chat"]
    env = {**os.environ, "PYTHONPATH": packages}
    done = subprocess.run(command, input=b"hi", env=env, capture_output=True, timeout=60)
    assert done.stdout.splitlines() == [b"You said: hi"], done.stderr


PAGE = (ROOT / "docs" / "vendoring.md").read_text("utf-8")
ALWAYS = re.findall(r"`(\S+)`", re.search(r"Every copy needs (.*?), with", PAGE, re.DOTALL)[1])
NEEDS = {
    use: (re.findall(r"`(\S+)`", parts), re.findall(r"`(\S+)`", libraries))
    for use, parts, libraries in re.findall(
        r"^\| ([^|]+) \| (`[^|]+) \|(.*)\|$", PAGE, re.MULTILINE
    )
}
AGENT = "Run a chat agent"
CONNECT = """
import mine
transport = mine.Transport(key=mine.load_key(key_file), gateway_url=gateway_url, message_url=message_url)
def held():
    methods = ["session/prompt"]
    leases = mine.lease.Client(transport, instance_id=instance_id, state_dir=".", methods=methods)
    leases.start()
    leases.wait()
    return leases
"""  # noqa: E501
USES = {
    "Hold the lease": "held().current()",
    "Call the gateway": "mine.gateway.Client(transport).files.upload(b'a', file_name='a')",
    "Send messages": "mine.chat.Client(transport, held()).stream(conversation).refuse('no')",
    "Consume deliveries": "with mine.delivery.Consumer(transport, held(), print): pass",
    "Make claims": "mine.claims.Client(transport, held())",
    "Verify grants": "mine.grants.Verifier(transport).grant_keys.provenance()",
    "Hear realtime messages": "with mine.realtime.Client(transport, held()) as it: it.wait()",
    "Serve a terminal": "it = mine.terminal.Client(transport, held())\n"
    "with mine.terminal.Shell(it, ['cat']): it.wait()",
    "Draw on a canvas": "with mine.canvas.Client(transport, held()) as it: it.wait()",
    AGENT: "with mine.Harness.from_env(realtime=True) as it: it.realtime.wait()",
}


def copy_parts(folder, parts):
    (folder / "mine").mkdir()
    for name in {*ALWAYS, *parts}:
        source = ROOT / "beeos" / name
        (shutil.copytree if source.is_dir() else shutil.copy)(source, folder / "mine" / name)


@pytest.mark.parametrize("use", sorted({*NEEDS, *USES}))
def test_each_use_needs_no_more_than_the_page_says(cloud, spawn, tmp_path, use):
    if use == "Serve a terminal" and not IS_POSIX:
        pytest.skip("Windows has no terminal")
    parts, libraries = NEEDS[use]
    copy_parts(tmp_path, parts)
    absent = dict.fromkeys({"beeos", "websocket", "sqlite3"} - set(libraries))
    given = {name: str(value) for name, value in cloud.settings.items()}
    cloud.prompt("hi")
    given["conversation"] = cloud.messages()[0]["conversation_id"]
    setup = f"import sys; sys.modules.update({absent}); globals().update({given})"
    assert spawn("-c", setup + CONNECT + USES[use], program=[sys.executable]).wait(PATIENCE) == 0


BOT = """
from mine import Harness
harness = Harness.from_env(agent_name="Slim")

@harness.on_prompt
def answer(prompt):
    try:
        exec(prompt.text)
    except ModuleNotFoundError as error:
        return str(error)
    return "fine"

if __name__ == "__main__":
    harness.run()
"""


@pytest.mark.parametrize("by_the_command", [False, True])
def test_a_slim_agent_chats_and_names_each_part_that_it_lacks(
    cloud, spawn, tmp_path, by_the_command
):
    (tmp_path / "bot.py").write_text(BOT)
    if by_the_command:
        copy_parts(tmp_path, [*NEEDS[AGENT][0], "_command.py"])
        process = spawn("run", "bot.py:harness")
    else:
        copy_parts(tmp_path, NEEDS[AGENT][0])
        process = spawn("bot.py", program=[sys.executable])
    answers = {
        "prompt.history(); harness.stats(); prompt.reply.tool('look')": "fine",
        "import mine, pydoc; pydoc.plaintext.docmodule(mine)": "fine",
        "prompt.files": "mine.gateway",
        "prompt.reply.attach(b'a')": "mine.gateway",
        "harness.gateway": "mine.gateway",
        "harness.terminal": "mine.terminal",
        "harness.canvas": "mine.canvas",
        "from mine import claims": "mine.claims",
    }
    for code, expected in answers.items():
        assert expected in cloud.prompt(code).wait().text
    assert cloud.wait_until(lambda: cloud.agents)[0]["name"] == "Slim"
    process.terminate()
    assert process.wait(PATIENCE) == 0 or not IS_POSIX  # where terminate() kills
