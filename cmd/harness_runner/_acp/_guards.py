"""What keeps an agent in check: the settings that make it ask, and the sandbox."""

from __future__ import annotations

import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, Iterable

from beeos.errors import ConfigError

from ._protocol import at

# The runner can refuse only what it is asked. The variables are set for every agent, because a
# command such as `npx ...` does not show which one it starts. An agent ignores those of the others.


_OPENCODE_AGENTS = ("build", "plan", "general", "explore")


def variables(*, allows_all: bool) -> dict[str, str]:
    """To add to the environment. What the operator has set there stays."""
    wanted = {
        "OPENCODE_SERVER_PASSWORD": secrets.token_hex(16),  # its port is open to all local users
        "INITIAL_AGENT_MODE": "read-only",  # codex-acp's
    }
    unset = {name: value for name, value in wanted.items() if not _given(name)}
    # Our rules beat each "deny" in OpenCode's configuration, so an automatic yes would too.
    return unset if allows_all or _given("OPENCODE_PERMISSION") else {**unset, **_opencode_rules()}


def _opencode_rules() -> dict[str, str]:
    """OpenCode merges all its rules by name, and the last that matches wins.

    So "*" loses to what follows it in a configuration file, and to the rules of one of its agents.
    "**" matches the same, but is a new name, and so comes last.
    """
    rules = {"OPENCODE_PERMISSION": '{"*":"ask"}'}
    try:
        config = json.loads(_given("OPENCODE_CONFIG_CONTENT") or "{}")
        if isinstance(at(config, "permission"), str) or at(config, "permission", "*"):
            return {}  # the operator's environment has a rule for everything
        agents = config.setdefault("agent", {})
        levels: list[Any] = [config, *(agents.setdefault(name, {}) for name in _OPENCODE_AGENTS)]
        for level in levels:
            level.setdefault("permission", {})["**"] = "ask"
    except (ValueError, TypeError, AttributeError):  # it is not made of plain JSON objects
        return rules
    return {**rules, "OPENCODE_CONFIG_CONTENT": json.dumps(config)}


def _given(name: str) -> str:
    return os.environ.get(name, "").strip()


# Under bubblewrap the agent sees the machine as it is, but for the hidden paths. In a user
# namespace of its own and with no capability, it can neither uncover them nor look into the runner
# through /proc.


_CONFINED = ["--unshare-user", "--cap-drop", "ALL", "--die-with-parent"]
_TRIAL_TIMEOUT = 20.0


def confined(command: list[str], hidden: Iterable[Path], workplace: Path) -> list[str]:
    """The command that runs this one in the sandbox. Raises ConfigError if none can be made."""
    paths = {path.resolve() for path in hidden if path.is_file() or path.is_dir()}
    paths = {path for path in paths if paths.isdisjoint(path.parents)}
    if covering := paths & {workplace, *workplace.parents}:
        raise ConfigError(
            f"the agent would work in the state folder {covering.pop()}, which is hidden from it. "
            "Work elsewhere, or move the state folder and name it with --state-dir"
        )
    sandbox = [_bubblewrap(), "--dev-bind", "/", "/", *_mounts(paths), *_CONFINED, "--"]
    try:
        trial = subprocess.run(
            [*sandbox, "/bin/sh", "-c", ":"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TRIAL_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _impossible(f"bubblewrap does not start ({error})") from None
    if trial.returncode:
        said = " ".join(trial.stderr.decode(errors="replace").split())
        raise _impossible(f"bubblewrap does not work here ({said or trial.returncode})")
    return [*sandbox, *command]


def _mounts(hidden: set[Path]) -> list[str]:
    # If the agent could rename a folder above a hidden path, its next start would find the path
    # uncovered. A mount point cannot be renamed. Outer mounts come last and cover the inner ones,
    # so that hard links and renames still work between those folders.
    above = {folder for path in hidden for folder in path.parents if folder.name}
    mounts = []
    for folder in sorted(above, reverse=True):
        mounts += ["--dev-bind", str(folder), str(folder)]
    for path in sorted(hidden):
        if path.is_dir():
            mounts += ["--tmpfs", str(path), "--remount-ro", str(path)]
        else:
            mounts += ["--ro-bind", "/dev/null", str(path)]
    return mounts


def _bubblewrap() -> str:
    program = shutil.which("bwrap")
    if not sys.platform.startswith("linux"):
        raise _impossible("that takes bubblewrap, which runs only on Linux")
    if not program:
        raise _impossible("bwrap is not on PATH; install the package bubblewrap")
    return program


def _impossible(cause: str) -> ConfigError:
    return ConfigError(
        f"the key and the state folder cannot be hidden from the --acp agent: {cause}. "
        "With --no-sandbox it runs all the same, and whoever chats with it may get them"
    )
