"""The public surface, as one line for each thing that a program can depend on."""

import functools
import importlib
import inspect
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Generic

from typing_extensions import get_args, is_typeddict

import beeos
import beeos_localcloud
from beeos_localcloud import plugin
from beeos_localcloud._testbed import Testbed

# Only the SDK makes these, from private parts, so their constructors are no promise.
MADE_FOR_USERS = {
    "Call",
    "Prompt",
    "Context",
    "Response",
    "OperationFiles",
    "Operation",
    "Request",
    "Agent",
    "Reply",
    "Tool",
}
DUNDERS = ("__enter__", "__exit__", "__iter__")


def parameters(name, function):
    yield f"{name}()"
    required = []
    if inspect.isclass(function) and issubclass(function, Generic):  # 3.8 shows its __new__
        function = functools.partial(function.__init__, None)
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name in ("self", "cls"):
            continue
        if each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            yield f"{name}({'**' if each.kind == each.VAR_KEYWORD else '*'})"
            continue
        place = "" if each.kind == each.KEYWORD_ONLY else f"{index}: "
        yield f"{name}({place}{each.name})"
        if each.default is each.empty:
            required.append(each.name)
        elif isinstance(each.default, (str, int, float, tuple)):
            yield f"{name}({each.name}={each.default!r})"
    yield f"{name} requires ({', '.join(required)})"


def members(name, kind):
    for member in dir(kind):
        value = getattr(kind, member)
        inherited = any(hasattr(base, member) for base in kind.__mro__ if is_foreign(base))
        if member in DUNDERS or not (member.startswith("_") or inherited):
            is_call = inspect.isfunction(value) or inspect.ismethod(value)
            yield from parameters(f"{name}.{member}", value) if is_call else [f"{name}.{member}"]


def is_foreign(kind):
    return not kind.__module__.startswith("beeos")


def describe(name, value):
    yield name
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif is_typeddict(value):
        yield from (f"{name}[{key}]" for key in value.__annotations__)
    elif inspect.isclass(value):
        yield from members(name, value)
        if issubclass(value, Exception):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-1])
        if value.__name__ not in MADE_FOR_USERS:
            yield from parameters(name, value)
    elif inspect.isfunction(value):
        yield from parameters(name, value)
    else:
        yield from (f"{name} has {each!r}" for each in get_args(value) if isinstance(each, str))


def instance(name, value):
    yield from members(name, type(value))
    yield from (f"{name}.{each}" for each in vars(value) if not each.startswith("_"))


def live_objects():
    with tempfile.TemporaryDirectory() as folder, Testbed(Path(folder), grants=True) as cloud:
        prompts = []
        harness = cloud.serve(prompts.append)
        found = {"beeos_cloud": cloud, "operation": cloud.prompt("hi").wait(), "harness": harness}
        found.update(prompt=prompts[0], reply=prompts[0].reply, request=cloud.requests()[0])
        found.update(fault=cloud.inject("*", times=0), canvas=harness.canvas)
        for name, value in inspect.getmembers(harness.gateway):
            if not (name.startswith("_") or callable(value)):
                found[f"gateway.{name}"] = value
        for name, value in found.items():
            yield from instance(name, value)
        yield from (f"metric {name}" for name in harness.stats())
        for name in ("operations_total", "sockets_connected"):
            yield from (f"metric {name} {label}" for label in harness.stats()[name])
        yield from (f"local cloud variable {name}" for name in cloud.environment)
        yield from (f"local cloud route {name}" for name in cloud._router.operations)
    settings = importlib.import_module("beeos.harness._settings").Settings
    yield from (f"setting {name}" for name in settings.__dataclass_fields__)


def command_line():
    def run(*args):
        folder = Path(beeos.__file__).parents[1] / "cmd" / "harness_runner"
        command = [sys.executable, folder, *args]
        env = {"COLUMNS": "999"}
        return subprocess.run(command, capture_output=True, text=True, env=env, timeout=60)

    for command in re.findall(r"^    (\w+) ", run("--help").stdout, re.MULTILINE):
        text = run(command, "--help").stdout
        words = re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)
        words += re.findall(r"\b(?:BEEOS|BRIDGE|AGENT)_[A-Z_]+", text)
        yield from (f"harness-runner {command} {word}" for word in words)
    with tempfile.TemporaryDirectory() as folder:
        key = f"{folder}/key"
        yield f"exit code of a clean end: {run('keygen', key).returncode}"
        yield f"exit code of bad settings: {run('run').returncode}"
        nowhere = ["--gateway-url", "http://127.0.0.1:9", "--message-url", "http://127.0.0.1:9"]
        settings = [*nowhere, "--instance-id", "inst_" + "0" * 24, "--key-file", key]
        refused = run("run", "json:dumps", *settings, "--state-dir", f"{key}/state")
        yield f"exit code of a fatal refusal: {refused.returncode}"


def surface():
    lines = {*describe("beeos", beeos), *describe("beeos_localcloud", beeos_localcloud)}
    lines |= {f"fixture {name}" for name in plugin.__all__}
    return sorted({*lines, *live_objects(), *command_line()})


if __name__ == "__main__":
    path = Path(__file__).parents[1] / "testdata" / "golden" / "surface.txt"
    lines = {*path.read_text("utf-8").splitlines(), *surface()}
    path.write_text("\n".join(sorted(lines)) + "\n", "utf-8")
