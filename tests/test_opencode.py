"""`--acp` with the real OpenCode and a scripted model. `make opencode` installs it."""

import json
import os
import platform
import signal
import subprocess
import sys

import pytest

import standin
from support import HAS_SANDBOX, ROOT, RUNNER, SANDBOX_IF_ANY, is_gone, needs, until

CPU = "x64" if platform.machine() == "x86_64" else "arm64"
OPENCODE = ROOT / f".tools/node_modules/opencode-{sys.platform}-{CPU}/bin/opencode"
SLOW = 120
OFF = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "PROJECT_CONFIG")


def opencode_settings(url):
    seeing = {"modalities": {"input": ["text", "image"], "output": ["text"]}}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": url},
        "models": {"one": seeing, "two": {}},
    }
    config = {"share": "disabled", "model": "standin/one"}
    config.update(enabled_providers=["standin"], provider={"standin": provider})
    return {
        **{f"OPENCODE_DISABLE_{name}": "1" for name in OFF},
        "npm_config_offline": "true",
        "OPENCODE_CONFIG_CONTENT": json.dumps(config),
    }


@pytest.fixture
def serve(cloud, stack, tmp_path):
    needs(OPENCODE.exists(), "OpenCode; run make opencode")
    env = {
        **cloud.environment,
        **opencode_settings(stack.enter_context(standin.serving()).url),
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path / "home"),
    }
    for name in ("home", "work"):
        (tmp_path / name).mkdir()

    def start(*flags):
        command = [*RUNNER, "run", "--acp", f"'{OPENCODE}' acp", *SANDBOX_IF_ANY, *flags]
        process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path / "work", env=env))
        stack.callback(process.terminate)
        return process

    return start


def child_of(process):
    found = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True)
    return int(found.stdout or 0)


def test_a_whole_life(cloud, serve, tmp_path):
    def ask(text, **options):
        return cloud.prompt(text, **options).wait(SLOW)

    def made():
        return [path.name for path in (tmp_path / "work").iterdir()]

    runner = serve()
    first = ask("hello")
    assert first.text == "model=one turns=1 images=0 said=hello"
    assert first.reply["parts"] == [
        {"type": "thinking", "text": "Thinking it over.", "state": "done"}
    ]
    assert "turns=2" in ask("again").text
    assert "turns=1" in ask("apart", conversation_id="other").text

    offer = cloud.call("models/list").wait().result["models"]
    assert {each["id"] for each in offer} == {"standin/one", "standin/two"}
    assert ask("switch", model="standin/two").text.startswith("model=two turns=3")
    assert ask("back").text.startswith("model=one turns=4")

    *_, use, result = ask("RUN touch rejected", conversation_id="tools").reply["parts"]
    assert use["arguments"]["command"] == "touch rejected" and result["is_error"]
    assert "said=User: /review" in ask("/review !`touch slash`", conversation_id="slash").text
    assert made() == []

    stalled = cloud.prompt("STALL", conversation_id="other")
    cloud.wait_until(lambda: stalled.text, SLOW)
    agent = child_of(runner)
    cloud.press_stop(stalled)
    assert stalled.wait().outcome == "cancelled"
    assert "turns=3" in ask("on", conversation_id="other").text and child_of(runner) == agent

    os.kill(agent, signal.SIGKILL)
    until(lambda: child_of(runner) not in (0, agent))
    assert ask("killed").text == "model=one turns=5 images=0 said=killed"

    agent = child_of(runner)
    runner.terminate()
    assert runner.wait(SLOW) == 0 and is_gone(agent)
    serve("--allow-tools")
    assert "turns=6" in ask("restarted").text
    allowed = ask("RUN touch allowed; echo ran", conversation_id="tools")
    assert "tool said: ran" in allowed.text and made() == ["allowed"]
    assert [p["content"] for p in allowed.reply["parts"] if p["type"] == "tool_result"] == ["ran\n"]


@pytest.mark.parametrize("flags", [[], ["--allow-tools"]])
def test_a_chat_gets_neither_the_key_nor_the_journal(cloud, serve, tmp_path, flags):
    needs(HAS_SANDBOX, "bubblewrap")
    serve(*flags)
    commands = [f"cat {cloud.key_file}", f"head -c 15 {cloud.state_dir}/journal.sqlite3", "touch x"]
    replies = [cloud.prompt(f"RUN {command}").wait(SLOW).reply for command in commands]
    assert all("tool_result" in [part["type"] for part in reply["parts"]] for reply in replies)
    assert "privateKey" not in str(replies) and "SQLite format" not in str(replies)
    assert (tmp_path / "work" / "x").exists() == bool(flags)


def test_what_its_own_configuration_allows_is_still_refused(cloud, serve, tmp_path):
    allowing = {"permission": {"*": "ask", "bash": "allow"}}
    config = tmp_path / "home/.config/opencode/opencode.json"
    config.parent.mkdir(parents=True)
    config.write_text(json.dumps({**allowing, "agent": {"build": allowing}}))
    serve()
    result = cloud.prompt("RUN touch x").wait(SLOW).reply["parts"][-1]
    assert "The runner refused" in result["content"] and not (tmp_path / "work" / "x").exists()
