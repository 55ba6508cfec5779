"""What editors see of the SDK, and how its modules depend on each other."""

import ast
import inspect
import re
import shutil
import subprocess
import sys

import beeos
from beeos.harness._settings import Keywords, Settings
from support import ROOT, TESTDATA, with_library


@with_library("mypy")
def test_strict_mypy_finds_a_users_mistakes_and_nothing_else(tmp_path):
    text = (TESTDATA / "wrong_lines.txt").read_text()
    (tmp_path / "program.py").write_text(text)
    shutil.copytree(ROOT / "beeos", tmp_path / "beeos")
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=170).stdout
    marked = {n for n, line in enumerate(text.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"program.py:(\d+): error", said))) == marked, said


def test_every_setting_is_a_typed_keyword():
    assert Keywords.__annotations__.keys() == Settings.__dataclass_fields__.keys()


def test_every_public_call_has_a_docstring(harness):
    def calls(value):
        if inspect.ismodule(value):
            return [call for name in value.__all__ for call in calls(getattr(value, name))]
        members = inspect.getmembers(value) if inspect.isclass(value) else [("", value)]
        found = [getattr(each, "fget", each) for name, each in members if name[:1] != "_"]
        routines = filter(inspect.isroutine, found)
        return [
            each for each in routines if str(getattr(each, "__module__", "")).startswith("beeos")
        ]

    groups = [type(each) for name, each in inspect.getmembers(harness.gateway) if name[0] != "_"]
    public = [call for each in (beeos, *groups) for call in calls(each)]
    assert len(public) > 120 and [call.__qualname__ for call in public if not call.__doc__] == []


def test_exec_and_acp_use_public_names_alone():
    command = ROOT / "cmd" / "harness_runner"
    paths = [command / "_program.py", *command.glob("_child/*.py"), *command.glob("_acp/*.py")]
    lines = [
        line for path in paths for line in re.findall(r"from beeos.*", path.read_text("utf-8"))
    ]
    assert len(lines) > 8 and not [line for line in lines if re.search(r"[. ]_", line)]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                places = [base / alias.name, base]
                files = (f for p in places for f in (p.with_suffix(".py"), p / "__init__.py"))
                yield next(file for file in files if file.exists())


def test_imports_have_no_circles_even_for_type_checking():
    graph = {path: set(imports(path)) for path in (ROOT / "beeos").rglob("*.py")}
    while leaves := [path for path, needs in graph.items() if not needs & graph.keys()]:
        graph = {path: needs for path, needs in graph.items() if path not in leaves}
    assert not graph


def test_importing_and_constructing_change_nothing_global(cloud, spawn):
    code = """
import logging, signal, threading, requests
def state():
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    hooks = [h for each in loggers for name in ("filters", "handlers") for h in getattr(each, name, ())]
    return hooks, threading.enumerate(), [signal.getsignal(n) for n in signal.valid_signals()]
before = state()
import beeos, beeos._net.adapter
beeos.Harness.from_env().on_prompt(print)
assert state() == before
"""  # noqa: E501
    assert spawn("-c", code, program=[sys.executable]).wait(60) == 0
