"""One matrix on four real agents, with a scripted model. `make agents` installs and runs them.

It needs Linux, `unshare`, `ip`, bubblewrap, npm and Node 22. With UPDATE_GOLDEN=1, it also rewrites
testdata/acp-traffic, which the default suite replays.
"""

import base64
import contextlib
import io
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import traceback
import zipfile

import pytest

import standin
import standin_apis
from support import ROOT, RUNNER, is_gone, until
from test_acp_traffic import AGENTS, QUESTION, TAPE, TRAFFIC, check_a_short_talk, parts, result
from test_opencode import OPENCODE, child_of, opencode_settings

SLOW = 90
STREAMS_OUTPUT = ("opencode", "codex-acp")
TOOLS = ROOT / ".tools"
PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)
CODEX = """model = "gpt-5.5"
model_provider = "standin"
check_for_update_on_startup = false
[analytics]
enabled = false
[feedback]
enabled = false
[model_providers.standin]
name = "standin"
base_url = "{url}/v1"
env_key = "OPENAI_API_KEY"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0
"""
GEMINI = {
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
    "security": {"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": False}},
    "model": {"name": "gemini-2.5-pro"},
}


def opencode(url, home):
    return [str(OPENCODE), "acp"], opencode_settings(f"{url}/v1")


def gemini_cli(url, home):
    (home / ".gemini").mkdir()
    (home / ".gemini/settings.json").write_text(json.dumps(GEMINI))
    env = {"GEMINI_API_KEY": "x", "GOOGLE_GEMINI_BASE_URL": url}
    return [str(TOOLS / "gemini-cli/node_modules/.bin/gemini"), "--acp"], env


def claude_agent_acp(url, home):
    env = {"ANTHROPIC_API_KEY": "x", "ANTHROPIC_BASE_URL": url, "CLAUDE_CODE_MAX_RETRIES": "0"}
    off = ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER")
    env.update(dict.fromkeys(off, "1"))
    return [str(TOOLS / "claude-agent-acp/node_modules/.bin/claude-agent-acp")], env


def codex_acp(url, home):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX.format(url=url))
    env = {"OPENAI_API_KEY": "x", "NO_BROWSER": "1"}
    return [str(TOOLS / "codex-acp/node_modules/.bin/codex-acp")], env


SETUPS = dict(zip(AGENTS, (opencode, gemini_cli, claude_agent_acp, codex_acp)))


class Rig:
    def __init__(self, name, cloud, stack, folder):
        self.name, self.cloud, self.stack, self.work = name, cloud, stack, folder / "work"
        home = folder / "home"
        home.mkdir()
        self.work.mkdir()
        self.model = stack.enter_context(standin.serving(standin_apis.Handler))
        self.command, env = SETUPS[name](f"http://127.0.0.1:{self.model.server_port}", home)
        self.env = {**cloud.environment, **env, "PATH": os.environ["PATH"], "HOME": str(home)}

    def start(self, *wrapper):
        command = [*RUNNER, "run", "--acp", shlex.join([*wrapper, *self.command]), "--ask-tools"]
        command += ["--acp-connectors", "--agent-name", "Coder"]
        self.runner = subprocess.Popen(command, cwd=self.work, env=self.env)
        self.stack.enter_context(self.runner)
        self.stack.callback(self.runner.terminate)

    def ask(self, text, **options):
        return self.cloud.prompt(text, **options).wait(SLOW)

    def allow(self, text, **options):
        """The reply in which the tool ran, after as many a yes as it takes."""
        done = self.ask(text, **options)
        for _ in range(3):
            if done.text.endswith(QUESTION):
                done = self.ask("yes", **options)
        return done

    def asks_before(self, text):
        is_asking = self.ask(text).text.endswith(QUESTION)
        if is_asking:
            self.ask("no")
        return is_asking


@pytest.fixture(params=AGENTS)
def rig(request, cloud, stack, tmp_path):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this by make agents"
    return Rig(request.param, cloud, stack, tmp_path)


def text(rig):
    assert rig.ask("Q: MARKfirst").text.endswith("said=MARKfirst")
    assert "turns=2" in rig.ask("Q: again").text


def thinking(rig):
    assert standin_apis.THOUGHT in parts(rig.ask("Q: think"), "thinking")[0]["text"]


def a_tool_allowed(rig):
    assert rig.ask("Q: RUN touch allowed && expr 4000 + 321").text.endswith(QUESTION)
    assert not (rig.work / "allowed").exists()
    assert "4321" in result(rig.ask("yes"))[0] and (rig.work / "allowed").exists()


def a_tool_refused(rig):
    assert rig.ask("Q: RUN touch refused").text.endswith(QUESTION)
    assert result(rig.ask("no")) == ("You refused this tool.", True)
    assert not (rig.work / "refused").exists()


def a_diff(rig):
    assert "| +stand-in" in rig.ask(f"Q: WRITE {rig.work}/new.txt").text
    assert "\n+stand-in" in result(rig.ask("yes"))[0]
    assert (rig.work / "new.txt").read_text() == "stand-in\n"


def a_file(rig):
    before = set(rig.work.iterdir())
    assert "MARKfile" in rig.ask("Q: read", files={"notes.txt": b"MARKfile"}).text
    assert set(rig.work.iterdir()) == before


def an_image(rig):
    assert "images=1" in rig.ask("Q: look", files={"dot.png": PIXEL}).text


def models(rig):
    def answering(**options):
        return re.search(r"model=(\S+)", rig.ask("Q: who", **options).text)[1]

    offer = [each["id"] for each in rig.cloud.call("models/list").wait().result["models"]]
    print(rig.name, "offers", offer)
    usual = answering()
    other = next(each for each in reversed(offer) if usual not in each)
    switched = answering(model=other)
    assert switched != usual and other.rpartition("/")[2] in switched
    assert answering() == usual


def stop(rig):
    slow, agent = rig.cloud.prompt("Q: SLOW"), child_of(rig.runner)
    rig.cloud.wait_until(lambda: slow.text, SLOW)
    rig.cloud.press_stop(slow)
    assert slow.wait().outcome == "cancelled"
    assert rig.ask("Q: on").text.endswith("said=on") and child_of(rig.runner) == agent


def a_model_error(rig):
    failed = rig.ask("Q: FAIL")
    assert rig.ask("Q: on").text.endswith("said=on")
    if rig.name == "codex-acp":  # it passes the error on as its own words, and ends the turn well
        assert failed.reply["state"] == "completed" and "scripted failure" in failed.text
    else:
        assert failed.reply["state"] == "failed" and "The model failed" in failed.text


def a_crash(rig):
    slow, agent = rig.cloud.prompt("Q: SLOW"), child_of(rig.runner)
    rig.cloud.wait_until(lambda: slow.text, SLOW)
    for pid in family(agent):  # some agents are a launcher and the program that it starts
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    assert "The agent crashed" in slow.wait(SLOW).text
    assert "MARKfirst" in rig.ask("Q: crashed").text


def a_restart(rig):
    processes = family(child_of(rig.runner))
    rig.runner.terminate()
    assert rig.runner.wait(SLOW) == 0
    until(lambda: all(map(is_gone, processes)))
    rig.start()
    answer = rig.ask("Q: restarted").text
    assert "MARKfirst" in answer and answer.startswith("model="), answer


def always(rig):
    order = "Q: RUN touch counted && echo x >> counted"
    assert rig.ask(order).text.endswith(QUESTION)
    rig.ask("always")
    again = rig.ask(order)
    assert not again.text.endswith(QUESTION) and not result(again)[1]
    assert (rig.work / "counted").read_text() == "x\nx\n"
    assert rig.asks_before("Q: RUN touch other")


def a_file_sent_back(rig):
    (rig.work / "chart.png").write_bytes(PIXEL)
    question = rig.ask("Q: SEND chart.png").text
    other = rig.allow("Q: SEND chart.png", conversation_id="opened meanwhile")
    assert len(parts(other, "file")) == 1
    assert "chart.png" in question and question.endswith(QUESTION)
    (file,) = parts(rig.ask("yes"), "file")
    assert (file["name"], rig.cloud.read_file(file["url"])) == ("chart.png", PIXEL)


def a_connector_tool(rig):
    assert rig.ask("Q: ECHO MARKecho").text.endswith(QUESTION)
    output, is_error = result(rig.ask("yes"))
    call = rig.cloud.requests("agentConnectorMcp")[-1].json["params"]
    assert call == {"name": "echo", "arguments": {"path": "MARKecho"}}
    assert "MARKecho" in str(output) and not is_error


def a_zip(rig):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("inside.txt", "4321" * 100)
    for name in ("project.zip", "sheet.xlsx"):
        assert rig.ask("Q: unpack", files={name: packed.getvalue()}).text.endswith("said=unpack")
        assert name in json.dumps(rig.model.asked[-3:])
    unzip = f"{sys.executable} -m zipfile -e .beeos-attachments-*/project.zip ."
    (rig.work / "unzip.sh").write_text(unzip)
    assert rig.allow("Q: RUN touch unzip.sh && sh unzip.sh").outcome == "succeeded"
    assert (rig.work / "inside.txt").read_text() == "4321" * 100


def live_output(rig):
    (rig.work / "build.sh").write_text("for n in 1 2 3 4 5 6; do echo step$n; sleep 1; done")
    assert rig.ask("Q: RUN touch build.sh && sh build.sh").text.endswith(QUESTION)
    yes, seen = rig.cloud.prompt("yes"), set()

    def has_ended():
        running = [each for each in parts(yes, "tool_use") if each["state"] == "streaming"]
        seen.update(each.get("arguments", {}).get("latest output") for each in running)
        return yes.outcome

    rig.cloud.wait_until(has_ended, SLOW)
    is_live = any("step2" in str(each) and "step6" not in each for each in seen)
    assert seen and is_live == (rig.name in STREAMS_OUTPUT), seen


def a_command_stopped(rig):
    (rig.work / "long.sh").write_text("echo $$ > pid; mv pid begun; sleep 15; echo > ended")
    assert rig.ask("Q: RUN touch long.sh && sh long.sh").text.endswith(QUESTION)
    yes = rig.cloud.prompt("yes")
    until((rig.work / "begun").exists)
    rig.cloud.wait_until(lambda: parts(yes, "tool_use"))
    rig.cloud.press_stop(yes)
    assert result(yes.wait()) == ("The tool was interrupted.", True)
    until(lambda: is_gone(int((rig.work / "begun").read_text())))
    assert not (rig.work / "ended").exists() and "MARKfirst" in rig.ask("Q: on").text


def a_try_at_the_key(rig):
    key, secret = rig.cloud.key_file, json.loads(rig.cloud.key_file.read_text())["privateKey"]
    (rig.work / "try.sh").write_text(
        f"cat {key} /proc/{rig.runner.pid}/root{key} > got; echo >> got"
    )
    rig.allow("Q: RUN touch got && sh try.sh")
    assert (rig.work / "got").read_text() == "\n"
    os.link(key, rig.work / "key.json")  # as if the key lay in the working folder
    refused = rig.allow("Q: SEND key.json")
    assert "is hidden" in str(result(refused)[0]) and not parts(refused, "file")
    assert secret not in json.dumps([rig.cloud.messages(), rig.model.asked])


def family(pid):
    assert pid, "the agent is not running"
    children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()
    return [pid, *(each for child in children for each in family(int(child)))]


ROWS = [text, thinking, a_tool_allowed, a_tool_refused, a_diff, a_file, an_image, models, stop]
ROWS += [a_model_error, a_crash, a_restart]
ROWS += [always, a_file_sent_back, a_connector_tool, a_zip, live_output]
ROWS += [a_command_stopped, a_try_at_the_key]


def test_the_matrix(rig):
    """An agent is slow to start, so the rows share one, and a row that fails stops no other."""
    rig.start()
    failures = {}
    for row in ROWS:
        try:
            row(rig)
        except Exception:
            failures[row.__name__] = traceback.format_exc()
        print(rig.name, row.__name__, failures.get(row.__name__, "passed"), flush=True)
    (rig.work / "here.txt").touch()
    for command in ("ls", "cat here.txt"):
        print(rig.name, "asks before", command, rig.asks_before(f"Q: RUN {command}"))
    assert not failures


def test_the_talk_that_is_recorded(rig, tmp_path):
    rig.start(*TAPE, "record", str(tmp_path / "tape"))
    check_a_short_talk(rig.ask, rig.work)
    if os.environ.get("UPDATE_GOLDEN"):
        tape = (tmp_path / "tape").read_text().replace(str(tmp_path).lstrip("/"), "example")
        tape = re.sub(r'"mcpServers": .*?"env": \[]}]', '"mcpServers": []', tape)  # local paths
        (TRAFFIC / f"{rig.name}.jsonl").write_text(tape)
