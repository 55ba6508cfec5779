"""The manual's code is run, and its tables are held against the code."""

import inspect
import operator
import os
import re
import shlex
import shutil
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

import beeos
from beeos import _command
from beeos.harness import _health, _settings
from beeos.wire._routes import ROUTES
from harness_runner import _cli
from support import PAGES, PATIENCE, ROOT, TESTDATA, posix_only, read, runner, snippets


def code(page, which=slice(None)):
    return "\n\n".join(snippets(page)[which])


def first_cells(page):
    return re.findall(r"^\| (.+?) \|", read(page), re.MULTILINE)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Save a page's code as bot.py."""
    monkeypatch.chdir(tmp_path)
    return lambda *where: Path("bot.py").write_text(code(*where), "utf-8")


def test_every_snippet_has_a_test():
    """A new one needs a test below, or beside gunicorn's in test_processes.py."""
    counts = {page: len(snippets(page)) for page in PAGES if code(page)}
    once = ["README", "try-it", "testing", "vendoring", "settings", "guarantees"]
    more = {"real-agent.md": 2, "handlers.md": 3, "existing-program.md": 4, "api.md": 2}
    assert counts == {**{f"{name}.md": 1 for name in once}, **more}


def test_the_manual_is_short_and_the_readme_lists_it():
    pages = [path.name for path in (ROOT / "docs").iterdir()]
    assert len(pages) <= 16 and sum(len(read(page).split()) for page in pages) <= 18_000
    assert all(f"(docs/{page})" in read("README.md").split("## The manual")[1] for page in pages)


def test_the_readme_gives_the_size_of_the_folder():
    texts = [path.read_text("utf-8") for path in (ROOT / "beeos").rglob("*.py")]
    words = " ".join(read("README.md").split())
    said = re.search(r"(\d+) Python files and about (\S+) lines.*? (\d+) kB", words).groups()
    size = len(texts), sum(text.count("\n") for text in texts), sum(map(len, texts)) / 1000
    assert [int(number.replace(",", "")) for number in said] == pytest.approx(size, rel=0.01)


def test_the_changelog_begins_with_this_version():
    assert re.search(r"^## (.*)", read("CHANGELOG.md"), re.MULTILINE)[1] == beeos.__version__


def test_the_readme_shows_the_example_that_is_run():
    bot = snippets("README.md")[0]
    assert bot == (ROOT / "examples" / "bot.py").read_text()
    assert len([line for line in bot.splitlines() if line]) <= 8


@pytest.mark.parametrize("number, is_on_our_thread", [(0, False), (1, True)])
def test_an_existing_program(beeos_cloud, monkeypatch, number, is_on_our_thread):
    def tick():
        core.running = not beeos_cloud.requests("runtimeDeliveriesAck")

    def answer(prompt):
        return str(threading.current_thread() is ours)

    prompt, ours = beeos_cloud.prompt("hi"), threading.current_thread()
    core = SimpleNamespace(running=True, tick=tick, answer=answer)
    monkeypatch.setitem(sys.modules, "myapp", SimpleNamespace(core=core))
    exec(snippets("existing-program.md")[number], {"Harness": beeos.Harness, "core": core})
    assert prompt.text == str(is_on_our_thread)


def commands(page):
    """The arguments of each harness-runner line in its shell blocks."""
    lines = re.findall(r"harness-runner ([^&\n]*)", "".join(snippets(page, "sh")))
    return [shlex.split(line, comments=True) for line in lines if line != "--version"]


def test_every_page_opens_on_code_and_every_command_parses():
    for page in PAGES:
        assert "```" in "\n".join(read(page).splitlines()[:16]) or page == "CHANGELOG.md", page
        assert all(_cli._parser().parse_args(words).command for words in commands(page))


def test_several_agents(saved, cloud):
    Path("bot.py").write_text("from beeos import Harness\n" + snippets("handlers.md")[2])
    cloud.serve("bot.py:harness")
    assert cloud.prompt("hi", agent="Clerk").wait().text == "HI"


@pytest.mark.skipif(sys.version_info < (3, 9), reason="asyncio.to_thread needs 3.9")
def test_an_async_handler(saved, cloud):
    saved("real-agent.md", slice(1, 2))
    cloud.serve("bot.py:harness")
    assert cloud.prompt("hi").wait().text == "We have had 0 turns."


@posix_only("tr")
def test_trying_it(saved):
    saved("try-it.md")
    assert runner(*commands("try-it.md")[0], input="hi").stdout == "You said: hi\n"
    assert runner(*commands("coding-agents.md")[2], input="hi").stdout == "HI\n"


def test_checking_and_going_live(saved, cloud, spawn):
    saved("try-it.md")
    check, run = commands("getting-started.md")[-2:]
    assert spawn(*check).wait(PATIENCE) == 0
    spawn(*run)
    assert cloud.prompt("hi").wait().text == "You said: hi"


@posix_only("relay")
def test_operating(saved, cloud, spawn):
    saved("try-it.md")
    run, status = commands("operating.md")
    live = spawn(*(word.replace("8080", "0") for word in run))
    assert cloud.prompt("hi").wait().text == "You said: hi"
    assert str(live.pid) in runner(*status, env={**os.environ, **cloud.environment}).stdout


@posix_only("sleep program")
def test_the_readmes_chat_is_real(saved, monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "ignore:Python 3.8")  # cryptography's notice of its age
    saved("real-agent.md", slice(1))
    Path("notes.txt").write_text("three small words")
    lines = snippets("README.md", "console")[0].splitlines()
    typed = "\n".join(line[2:] for line in lines if line.startswith("> "))
    done = runner("chat", "bot.py:harness", input=typed)
    assert done.stderr.splitlines() == [line for line in lines if line[0] == "["]
    assert done.stdout.splitlines() == [line for line in lines if line[0] not in "[>"]


def test_the_short_snippets(beeos_cloud, monkeypatch, capsys, tmp_path):
    names = {}
    exec(code("settings.md"), names)
    assert _command.settings_of(names["harness"]).drain_timeout == 60
    shutil.copytree(TESTDATA / "state" / "killed", tmp_path / "killed")
    monkeypatch.setenv("BEEOS_STATE_DIR", str(tmp_path / "killed"))
    exec(code("guarantees.md"), {})
    assert " began None" in capsys.readouterr().out


def test_handlers(saved, cloud):
    saved("handlers.md", slice(2))
    cloud.serve("bot.py:harness")
    counted, refused = cloud.prompt("a b").wait(), cloud.prompt("password").wait()
    assert (counted.text, counted.reply["parts"][0]["type"]) == ("2 words", "thinking")
    assert (refused.text, refused.reply["state"]) == ("I can't help with that.", "refused")
    assert cloud.call("models/list").wait().result == {"models": [{"id": "small"}]}
    assert cloud.call("skills/install").wait().code == "INVALID_INVOCATION"
    assert cloud.call("skills/install", {"name": "x"}).wait().result == {"installed": "x"}


@posix_only("sleep program")
def test_a_real_agent(saved, cloud):
    saved("real-agent.md", slice(1))
    assert len([line for line in snippets("real-agent.md")[0].splitlines() if line]) <= 20
    cloud.serve("bot.py:harness")
    first = cloud.prompt("count", files={"notes.txt": b"three small words"}).wait()
    kinds = [part["type"] for part in first.reply["parts"]]
    assert kinds == ["thinking", "tool_use", "tool_result", "file"] and "3 words" in first.text
    assert cloud.read_file(first.reply["parts"][-1]["url"]) == b"THREE SMALL WORDS"
    stopped = cloud.prompt("again")
    cloud.wait_until(lambda: "count" in stopped.text)
    cloud.press_stop(stopped)
    assert stopped.wait().outcome == "cancelled"
    assert cloud.call("session/clear").wait().result == {"cleared": True}


def test_clients(saved, beeos_cloud):
    names = {}
    exec(code("api.md"), names)
    names["messages"].close()
    assert Path("copy.csv").read_bytes() == b"a,b\n1,2\n"
    assert [row["body"] for row in names["history"]] == ["Here is the report."]
    beeos_cloud.wait_until(lambda: beeos_cloud.drawn and beeos_cloud.screen == b"ready\r\n")


def test_testing(users_pytest):
    users_pytest(test_theirs=code("testing.md")).assert_outcomes(passed=1)


def test_each_call_of_the_api_page_has_just_the_arguments_that_it_needs(harness):
    call = SimpleNamespace(files=harness.gateway.operation("id"))
    names = SimpleNamespace(harness=harness, call=call, beeos=beeos, claims=beeos.claims)
    names.lease = beeos.lease
    tables = "\n".join(line for line in read("api.md").splitlines() if line.startswith("|"))
    calls = re.findall(r"`((?:harness|call|beeos|claims|lease)[\w.]+)\((.*?)\)`", tables)
    assert len(calls) > len(ROUTES)
    for name, shown in calls:
        parameters = inspect.signature(operator.attrgetter(name)(names)).parameters.values()
        needed = [
            each.name + "=" * (each.kind == each.KEYWORD_ONLY)
            for each in parameters
            if each.default is each.empty and each.name != "self" and "*" not in str(each)
        ]
        assert shown == ", ".join(needed), name


def test_the_tables_are_complete():
    operations = re.findall(r"`(\w+)`", " ".join(first_cells("api.md")))
    assert sorted(operations) == sorted(ROUTES)
    types = re.findall(r"^\| ([A-Z]\w+(?:, \w+)*) \|", read("api.md").split("## Types")[1], re.M)
    assert len(set(", ".join(types).split(", "))) == 101
    flags = {cell.strip("`") for cell in first_cells("settings.md") if "--" in cell}
    assert flags == set(map(_settings.flag, [*_settings.FIELDS, "log_level", "log_format"]))
    assert all(f"`{name}`" in read("operating.md") for name in _health._METRICS)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_names_and_links_lead_somewhere(page, harness):
    clients = {name: getattr(harness, name) for name in ("chat", "gateway")}
    call = SimpleNamespace(files=harness.gateway.operation("id"), conversation_id="c", **clients)
    public = {name: getattr(beeos, name) for name in beeos.__all__}
    names = SimpleNamespace(**{**public, "harness": harness, "call": call})
    roots = "|".join(["harness", "call", *beeos.__all__])
    for name in re.findall(rf"`((?:{roots})(?:\.\w+)+)[`(]", read(page)):
        is_file = name == "journal.sqlite3" or (ROOT / "beeos" / name).is_file()
        assert is_file or operator.attrgetter(name)(names) or name == "harness.error"
    for module in re.findall(r"`(\w+/_?\w+\.py)`", read(page)) if "assum" in page else ():
        assert (ROOT / "beeos" / module).exists()
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", read(page)):
        path = PAGES[page].parent / (target or page)
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub("[.,']", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
